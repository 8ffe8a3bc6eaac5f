"""How far images are shrunk for the network. Objects far smaller than those in training are not found."""

import math
from typing import NamedTuple

import numpy as np

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.decode import MIN_TILE
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.resize import resized_size, scale_in_prediction
from autoassign_jax.models.saved import SavedModel

_FAR = 1.5
"""An image that is shrunk so many times more than those in training may have lost objects."""
_MOST_ZOOM = 3.2
"""A network knows its objects over about this range of sizes, so no two views lie further apart."""
_NARROWEST = 0.74
"""In a tile that is narrower than 4:3, too many objects lie on a seam."""
_ODD_SHARE = 0.1
"""So many of the largest images of a data set are taken for exceptions."""


class View(NamedTuple):
    """Tiles with these sides, which are resized by `scale`."""

    long_side: int
    short_side: int
    scale: float
    coarse_pixel: float
    """How many of the image's pixels make one of the network's in the view before this."""


def tile_short_side(saved: SavedModel) -> int | None:
    """A model that learned from whole images gets tiles that are as narrow as those were.

    The resize limits the shorter side, so a square of 640 would be shrunk more than a photo of 640 x 480.
    """
    side, training, resize = saved.decode.tile, saved.training, saved.resize
    if not side or not training or training.config.get("decode", {}).get("tile"):
        return side
    narrowest = side * resize.short_side / resize.long_side
    return max(1, round(np.clip(resize.short_side / training.scale, narrowest, side)))


def usual_scale(dataset: Dataset, resize: ResizeConfig, tile: int | None) -> float:
    """The factor of a data set's larger images."""
    scales = [scale_in_prediction((sample.height, sample.width), resize, tile) for sample in dataset]
    return float(np.quantile(scales, _ODD_SHARE, method="higher"))


def finer_views(saved: SavedModel, height: int, width: int) -> list[View]:
    """The steps from the whole image to the scale of training. There are none if `decode.tile` is set.

    A model without a record of its training is taken to know its objects in their own pixels.
    """
    resize, whole = saved.resize, scale_in_prediction((height, width), saved.resize, None)
    finest = min(saved.training.scale if saved.training else 1.0, resize.long_side / MIN_TILE)
    if saved.decode.tile is not None or finest < _FAR * whole:
        return []
    steps = math.ceil(math.log(finest / whole, _MOST_ZOOM))
    zoom = (finest / whole) ** (1 / steps)
    # Tiles of the image's own proportions need no compilation of their own.
    short, long = sorted(resized_size(height, width, resize))
    short = short if short >= _NARROWEST * long else min(resize.short_side, long)
    scales = [whole * zoom**step for step in range(1, steps + 1)]
    return [View(round(long / x), max(1, round(short / x)), x, zoom / x) for x in scales]
