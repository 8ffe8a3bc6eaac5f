"""What a saved model tells whoever it is passed on to: a model card, and no local folder or secret."""

import json
import os
import re
from typing import Any

from autoassign_jax.config.training import CODE_FIELDS, PACKAGED
from autoassign_jax.data.problems import printable
from autoassign_jax.files import write_text
from autoassign_jax.remote import Place
from autoassign_jax.weights.hub import is_hub_name

CARD = "README.md"
_NOTICE = "<!-- Saving the model writes this card anew. To keep changes of your own, delete this line. -->"
_MARKUP = re.compile(r"[\\`*_{}\[\]()<>#+!|&$~:@.-]")
_NO_VALUE = "\N{EN DASH}"

LOCAL = "(a local path)"
_PLACES = ("init_from", "init_head", "teacher", "weights", "detail_weights")
_FUNCTIONS = tuple(name.rpartition(".")[2] for name in CODE_FIELDS)
_SECRETS_OF_URL = re.compile(r"(?<=//)[^/]*@|\?[^#]*")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")


def without_private_places(value: Any, field: str = "") -> Any:
    """A config's record, or the value of one of its fields, as it may be published."""
    if isinstance(value, dict):
        return {name: without_private_places(item, name) for name, item in value.items()}
    if isinstance(value, str) and field in _PLACES:
        return _public(value)
    if isinstance(value, str) and field in _FUNCTIONS:  # their parameters may be paths
        return _QUOTED.sub(_public_parameter, value)
    return value


def _public_parameter(quoted: re.Match[str]) -> str:
    is_path = "/" in quoted[0] or "\\" in quoted[0]
    return repr(_public(quoted[0][1:-1])) if is_path else quoted[0]


def _public(place: str) -> str:
    if place.startswith(("http://", "https://")):
        return _SECRETS_OF_URL.sub("", place)
    is_on_disk = os.path.exists(place.partition("/")[0])  # noqa: PTH110 (it never raises)
    return place if place in ("coco", PACKAGED) or (is_hub_name(place) and not is_on_disk) else LOCAL


def write_card(folder: Place, index: dict[str, Any]) -> None:
    """Describe the model whose model.json is `index` as the hub shows it, unless the README is the user's."""
    path = folder / CARD
    if not path.exists() or _NOTICE.encode() in path.read_bytes():
        write_text(path, _card(index))


def _card(index: dict[str, Any]) -> str:
    training = index.get("training") or {}
    aps = training.get("ap_per_class") or [None] * len(index["class_names"])
    classes = [
        f"| {label} | {_plain(name)} | {_plain(key)} | {_figure(ap)} |"
        for label, (name, key, ap) in enumerate(
            zip(index["class_names"], index["category_ids"], aps, strict=False)
        )
    ]
    settings = {key: index[key] for key in ("architecture", "resize", "decode")}
    config = json.dumps(training.get("config") or settings, indent=2).replace("`", "\\u0060")
    return f"""---
library_name: autoassign-jax
pipeline_tag: object-detection
tags: [autoassign, jax]
---
{_NOTICE}

# An AutoAssign object detector

To use it, give `Detector.load` this folder, or the model's name on the Hugging Face hub.

```python
from autoassign_jax import Detector

detector = Detector.load("path/to/this/folder")
boxes, scores, labels = detector.predict("photo.jpg")
```

Its score threshold, `min_score`, is {index["min_score"]:g}.

## Metrics

{_metrics(training)}

## Classes

| Label | Name | Category id | AP |
|---|---|---|---|
{chr(10).join(classes)}

## Config

```json
{config}
```
"""


def _metrics(training: dict[str, Any]) -> str:
    metrics = training.get("metrics")
    if not metrics:
        return "None were recorded with this model."
    about = (
        f"Training measured these at step {training['step']:,}, on {training['images']:,} validation images, "
        f"counting up to {training['max_detections']:,} detections in each. AP is the mAP over IoU 0.5 to "
        "0.95."
    )
    rows = map(_plain, metrics), ["---"] * len(metrics), map(_figure, metrics.values())
    return "\n".join([about, "", *(f"| {' | '.join(row)} |" for row in rows)])


def _figure(value: float | None) -> str:
    return _NO_VALUE if value is None or value < 0 else f"{value:.3f}"


def _plain(text: object) -> str:
    """Markdown that shows just this text."""
    return _MARKUP.sub(r"\\\g<0>", printable(str(text)))
