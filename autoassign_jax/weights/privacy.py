"""Saved models are passed on, so what they record names no local folder, password or token."""

import os
import re
from typing import Any

from autoassign_jax.config.stored import CODE_FIELDS

LOCAL = "(a local path)"
_PLACES = ("init_from", "weights", "detail_weights")
_FUNCTIONS = tuple(name.rpartition(".")[2] for name in CODE_FIELDS)
_SECRETS_OF_URL = re.compile(r"(?<=//)[^/]*@|\?[^#]*")
_PUBLIC_NAME = re.compile(r"coco|\w[\w.-]*/[\w.-]+(?<!\.pth)(?<!\.pt)(?<!\.safetensors)(@[\w./-]+)?")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")


def without_private_places(value: Any, field: str = "") -> Any:
    """A config's record, or the value of one of its fields, as it may be published."""
    if isinstance(value, dict):
        return {name: without_private_places(item, name) for name, item in value.items()}
    if isinstance(value, str) and field in _PLACES:
        return _public(value)
    if isinstance(value, str) and field in _FUNCTIONS:  # their parameters may be paths
        return _QUOTED.sub(lambda x: repr(_public(x[0][1:-1])) if re.search(r"[/\\]", x[0]) else x[0], value)
    return value


def _public(place: str) -> str:
    if place.startswith(("http://", "https://")):
        return _SECRETS_OF_URL.sub("", place)
    is_on_disk = place != "coco" and os.path.exists(place.partition("/")[0])  # noqa: PTH110 (it never raises)
    return place if _PUBLIC_NAME.fullmatch(place) and not is_on_disk else LOCAL
