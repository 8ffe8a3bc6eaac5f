"""The embedded data set: pictures of circles, squares and triangles, made on demand from a seed."""

import functools
import random
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from autoassign_jax.data.dataset import Dataset, Sample
from autoassign_jax.errors import require

CLASS_NAMES = ("circle", "square", "triangle")
MIN_SIZE = 32
SIDE_RANGE = (0.16, 0.5)
"""A figure's side as a share of the picture's: 20 to 64 pixels of 128."""
FIGURE_COUNTS = (2, 3, 4, 5)
PLACING_ATTEMPTS = 30
GAP = 2
"""The fewest pixels between two boxes."""
COLOURS = (
    (214, 64, 69),
    (226, 116, 40),
    (200, 146, 16),
    (62, 150, 81),
    (20, 140, 150),
    (48, 104, 196),
    (122, 82, 186),
    (204, 72, 146),
    (52, 66, 94),
)
COLOUR_JITTER = 16
BACKGROUND_RANGE = (212, 248)
"""The background blends a 3 x 3 grid of colours from this range, all far lighter than `COLOURS`."""
GRAIN_LEVELS = 7


class _Figure(NamedTuple):
    label: int
    left: int
    top: int
    side: int
    colour: tuple[int, ...]

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.left, self.top, self.left + self.side, self.top + self.side

    def gap_to(self, left: int, top: int, side: int) -> int:
        """The pixels between its box and another square."""
        x1, y1, x2, y2 = self.box
        return max(x1 - left - side, left - x2, y1 - top - side, top - y2)


def generate_scenes(count: int, *, seed: int, size: int = 128) -> Dataset:
    """A data set of circles, squares and triangles, for trying things without a download.

    Args:
        count: The number of pictures.
        seed: The same seed gives the same pictures. The quickstart trains on 1 and validates on 2.
        size: Their height and width in pixels.

    Returns:
        The data set. A picture is drawn whenever it is asked for.

    Example:
        >>> generate_scenes(4, seed=7, size=64)[0].image.shape
        (64, 64, 3)
    """
    require(size >= MIN_SIZE, f"Scenes must be at least {MIN_SIZE} pixels wide, not {size}.")
    rng = random.Random(seed)  # for single numbers, ten times as quick as NumPy's
    samples = []
    for index in range(count):
        figures = _place_figures(rng, size)
        samples.append(
            Sample(
                name=f"scene_{index:05d}.png",
                image_id=index + 1,
                height=size,
                width=size,
                boxes=np.array([figure.box for figure in figures], float),
                labels=np.array([figure.label for figure in figures], np.int32),
                crowd=np.zeros(len(figures), bool),
                areas=np.array([figure.side**2 for figure in figures], float),
                read_image=functools.partial(_draw, figures, size, rng.getrandbits(64)),
            )
        )
    return Dataset(samples=samples, class_names=CLASS_NAMES, category_ids=(1, 2, 3))


def _place_figures(rng: random.Random, size: int) -> list[_Figure]:
    figures: list[_Figure] = []
    wanted = rng.choice(FIGURE_COUNTS)
    for _ in range(PLACING_ATTEMPTS):
        side = round(size * rng.uniform(*SIDE_RANGE))
        left, top = rng.randint(0, size - side), rng.randint(0, size - side)
        if all(figure.gap_to(left, top, side) >= GAP for figure in figures):
            base = rng.choice(COLOURS)
            colour = tuple(value + rng.randint(-COLOUR_JITTER, COLOUR_JITTER) for value in base)
            figures.append(_Figure(rng.randrange(len(CLASS_NAMES)), left, top, side, colour))
            if len(figures) == wanted:
                break
    return figures


def _draw(figures: list[_Figure], size: int, seed: int) -> UInt8[np.ndarray, "size size 3"]:
    rng = np.random.default_rng(seed)
    image = cv2.resize(rng.integers(*BACKGROUND_RANGE, (3, 3, 3), np.uint8), (size, size))
    grain = cv2.cvtColor(rng.integers(0, GRAIN_LEVELS, (size, size), np.uint8), cv2.COLOR_GRAY2RGB)
    image = cv2.add(image, grain)
    for label, left, top, side, colour in figures:
        patch = image[top : top + side, left : left + side]
        cover = _coverage(CLASS_NAMES[label], side)
        paint = cv2.resize(np.array([[colour]], np.uint8), (side, side), interpolation=cv2.INTER_NEAREST)
        patch[:] = cv2.blendLinear(paint, patch, cover, 1 - cover)
    return image


def _coverage(name: str, side: int) -> Float[np.ndarray, "side side"]:
    """How much of each pixel of its box a figure covers, from the pixel's depth inside the outline."""
    if name == "square":
        return np.ones((side, side), np.float32)
    x = np.arange(side, dtype=np.float32)[None, :] - (side - 1) / 2
    y = x.T
    if name == "circle":
        depth = side / 2 - np.sqrt(x**2 + y**2)
    else:  # the apex is at the top, and the sides have a slope of 2
        depth = (y + side / 2 - 2 * np.abs(x)) / 5**0.5
    return np.clip(depth + 0.5, 0, 1)
