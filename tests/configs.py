"""Changing a config as a user does, with `dataclasses.replace`."""

import dataclasses


def with_fields(config, values):
    """A copy of `config` with the fields of these dotted names replaced, all at once."""
    changes = {name: value for name, value in values.items() if "." not in name}
    for section in {name.partition(".")[0] for name in values if "." in name}:
        prefix = f"{section}."
        inner = {name.removeprefix(prefix): x for name, x in values.items() if name.startswith(prefix)}
        changes[section] = with_fields(changes.get(section, getattr(config, section)), inner)
    return dataclasses.replace(config, **changes)
