"""The flags that `predict` and `eval` share: how to load a model, and what to change about it."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from autoassign_jax.config.method import MIN_TILE
from autoassign_jax.errors import require

if TYPE_CHECKING:
    from autoassign_jax.inference.detector import Detector

_LONGEST_SIDE = 16_384
_MOST_DETECTIONS = 100_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags:
    tile: Annotated[int | None, tyro.conf.arg(metavar="PIXELS")] = None
    """Search overlapping tiles with this side, or with 0 none. By default, images that need it are tiled."""
    size: Annotated[tuple[int, int] | None, tyro.conf.arg(metavar="SHORT LONG")] = None
    """The most that the shorter and the longer side may be after resizing, in place of the model's."""
    max_detections: Annotated[int | None, tyro.conf.arg(metavar="N")] = None
    """Keep only so many detections in an image, or with --tile in a tile, whatever they score."""
    class_agnostic: Annotated[bool | None, tyro.conf.DisallowNone] = None
    """Let NMS drop a box that a better one of any class overlaps, in place of the model's setting."""
    config: Annotated[str | None, tyro.conf.arg(metavar="FILE-or-NAME")] = None
    """The config that the model was trained with. Only a custom backbone needs it."""

    def check(self, min_score: float | None) -> None:
        require(0 <= (min_score or 0) <= 1, f"--min-score must be from 0 to 1, not {min_score}.")
        require(
            not self.tile or self.tile >= MIN_TILE,
            f"--tile must be at least {MIN_TILE} pixels, or 0 for no tiles, not {self.tile}.",
        )
        require(
            all(1 <= side <= _LONGEST_SIDE for side in self.size or ()),
            f"--size takes two sides from 1 to {_LONGEST_SIDE:,} pixels. For more detail, use --tile.",
        )
        require(
            self.max_detections is None or 1 <= self.max_detections <= _MOST_DETECTIONS,
            f"--max-detections must be from 1 to {_MOST_DETECTIONS:,}, not {self.max_detections}.",
        )

    def load(self, model: Path) -> "Detector":
        """The detector as the flags change it. `max_detections` is left for the `Predictor`."""
        from autoassign_jax.inference.detector import Detector
        from autoassign_jax.training.config_files import load_config

        detector = Detector.load(model, config=load_config(self.config) if self.config else None)
        changes: dict[str, Any] = {"tile": self.tile, "class_agnostic": self.class_agnostic}
        if self.size:
            short, long = sorted(self.size)
            detector.resize = dataclasses.replace(detector.resize, short_side=short, long_side=long)
            if self.tile is None and detector.decode.tile is None:
                changes["tile"] = 0  # tiles that nobody asked for would undo a size that was chosen for speed
        given = {name: value for name, value in changes.items() if value is not None}
        detector.decode = dataclasses.replace(detector.decode, **given)
        return detector
