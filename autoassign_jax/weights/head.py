"""Pretrained heads: all that a detector has learned on top of its frozen backbone, the pyramid included."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.dinov2 import JOINING_LAYERS
from autoassign_jax.models.tensors import Tensors, leaves_of, tensors_of
from autoassign_jax.weights.folder import read_safetensors

FOLDER = Path(__file__).parent / "heads"
"""Has a folder for each head that comes with the package."""
WEIGHTS, DESCRIPTION = "head.safetensors", "head.json"

_SETTINGS = ("channels", "tower_depth", "norm")
"""The fields of `ModelConfig` that a model must share with a head."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedHead:
    """Weights that fit any model with the same backbone and settings, whatever its strides and classes."""

    tensors: Tensors
    """By their names in a model, but with a level's stride in place of its position."""
    class_names: list[str]
    needs: dict[str, Any]
    """The `needs_of` the model that it was trained in."""

    @classmethod
    def of(cls, model: AutoAssign, class_names: list[str]) -> Self:
        tensors = tensors_of(model)
        own = {stored: tensors[name] for name, stored in _stored_names(model).items()}
        return cls(tensors=own, class_names=class_names, needs=needs_of(model))

    @classmethod
    def read(cls, folder: Path) -> Self:
        description = json.loads((folder / DESCRIPTION).read_bytes())
        return cls(tensors=read_safetensors(folder / WEIGHTS), **description)

    def write(self, folder: Path) -> None:
        """The weights are stored in float16."""
        folder.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(
            {name: x.astype(np.float16) for name, x in self.tensors.items()}, folder / WEIGHTS
        )
        description = {"needs": self.needs, "class_names": self.class_names}
        (folder / DESCRIPTION).write_text(json.dumps(description) + "\n", "utf-8")

    def tensors_for(self, model: AutoAssign) -> Tensors:
        """Those that `model` has too, by its names. A level that the head lacks gets none."""
        names = _stored_names(model)
        return {name: self.tensors[stored] for name, stored in names.items() if stored in self.tensors}


def packaged_heads() -> Iterator[PretrainedHead]:
    return (PretrainedHead.read(path.parent) for path in sorted(FOLDER.glob(f"*/{DESCRIPTION}")))


def needs_of(model: AutoAssign) -> dict[str, Any]:
    """The backbone counts by its weights and not by their name, so a copy in a local folder fits too."""
    digest = hashlib.sha256()
    for name, x in sorted(tensors_of(model).items()):
        if _is_backbone(name):
            digest.update(x.data)
    return {"backbone": digest.hexdigest()} | {name: getattr(model.config, name) for name in _SETTINGS}


def _is_backbone(name: str) -> bool:
    return name.startswith("backbone.") and name.split(".")[1] not in JOINING_LAYERS


def _stored_names(model: AutoAssign) -> dict[str, str]:
    lists = {
        "backbone.detail_norms": model.interface.strides,
        "neck.laterals": model.neck.merged_strides,
        "neck.outputs": model.neck.output_strides,
        "head.level_scales": model.config.strides,
    }

    def stored(name: str) -> str:
        parts = name.split(".")
        if strides := lists.get(".".join(parts[:2])):
            parts[2] = f"stride_{strides[int(parts[2])]}"
        return ".".join(parts)

    return {name: stored(name) for name in leaves_of(model) if not _is_backbone(name)}
