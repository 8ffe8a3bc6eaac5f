"""Loading a config: from a Python file with `get_config()`, or from the config.json of a run."""

import hashlib
import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path

from autoassign_jax.config.functions import CONFIG_MODULE_PREFIX
from autoassign_jax.config.records import from_record, functions_of, nested, with_fields
from autoassign_jax.config.training import CODE_FIELDS, Config
from autoassign_jax.errors import InputError, require
from autoassign_jax.remote import Place, is_url, place


def load_config(source: str | os.PathLike[str]) -> Config:
    """Run a config file and return its `get_config()`.

    Args:
        source: A Python file, the config.json of a run, or the name of a config that comes with the
            package, such as "quickstart".

    Returns:
        The config. It is frozen: `dataclasses.replace` gives a changed copy.

    Example:
        >>> load_config("quickstart").batch_size
        8
    """
    if is_url(source) and os.fspath(source).endswith(".json"):
        return stored_config(place(source))
    path = _find(os.fspath(source))
    if path.suffix.lower() == ".json":
        return stored_config(path)
    # Each file gets a module of its own, so that the classes it defines can find their module.
    name = CONFIG_MODULE_PREFIX + hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    module = sys.modules[name] = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, loader))
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        require(hasattr(module, "get_config"), "it must define get_config(), which returns a Config.")
        config = module.get_config()
    except Exception as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else str(path)
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        advice = " `autoassign train --help-all` lists the fields." if isinstance(error, TypeError) else ""
        raise InputError(f"{where}: {kind}{str(error).rstrip('.')}.{advice}") from error
    require(isinstance(config, Config), f"{path}: get_config() must return a Config, not {config!r}.")
    return config


def stored_config(path: Place, code: Config | None = None) -> Config:
    """The config of a run, with all its choices made. `code` brings the functions that it names."""
    # These import JAX, which a config file does without.
    from autoassign_jax.losses.dw import dw_loss
    from autoassign_jax.training.store import read_record

    fields = read_record(path).fields
    named = {name: fields[name] for name in CODE_FIELDS if fields[name]}
    functions = functions_of(code) if code else {}
    if named.get("loss.method") == "autoassign_jax.dw_loss":  # ours, and so no code of the user's
        functions["loss.method"] = dw_loss
    missing = [f"{name} is {text}" for name, text in named.items() if name not in functions]
    require(
        not missing,
        f"The run of {path} has code of its own ({'; '.join(missing)}), which is never imported from a "
        "stored name. Give the config file that defines it: --config FILE.",
    )
    try:
        plain = from_record(Config, nested(fields | dict.fromkeys(named)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return with_fields(plain, {name: functions[name] for name in named})


def _find(source: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {path.stem: path for path in sorted(folder.glob("*.py"))}
    require(
        source in shipped,
        f"There is no config file {source}. Give the path of one, or one of: {', '.join(shipped)}.",
    )
    return shipped[source]
