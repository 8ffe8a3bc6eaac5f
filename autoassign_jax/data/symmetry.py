"""Whether a mirror or a turn would change what a data set's labels mean.

A transform is harmless for a class whose objects, once transformed, look like objects of that class again:
either each is symmetric, as a ball is, or they already face every way, as fish do. Arrows and digits do not.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.subset import is_target
from autoassign_jax.errors import InputError

CROP, CELLS, MARGIN = 32, 8, 0.1
"""An object is cut out with this margin, scaled to a square of `CROP` pixels, and described on a grid."""
MOST_IMAGES, OBJECTS_PER_CLASS, OBJECTS_PER_CLASS_AND_IMAGE, MOST_OBJECTS = 300, 100, 8, 3000
MIN_OBJECTS, MAX_UNJUDGED_SHARE = 5, 0.2
"""A class with fewer objects cannot show that they face every way. So many may be of such a class."""
SIGNIFICANT, UNANIMOUS = 2.5, 0.9
"""In standard deviations of what chance would give, or for a few objects, as a share of the most possible."""
ONE_SIDED = 0.15
"""The squared distance that a transform moves a class's mean descriptor, of length 1, when it matters."""
SWAPPED_SHARE = 0.6
UPRIGHT_GREY_LEVELS = 6
"""Sky and ground make an image's top and bottom differ by so much more than its left and right."""

_SIDES = re.compile(r"left|clockwise|\b(right|cw|ccw|east|west)\b|\w [lr]$|^[lr] \w")
_HEIGHTS = re.compile(r"\b(up|down|upper|lower|top|bottom|upright|inverted|fallen|horizontal|vertical)\b")

Crops = UInt8[np.ndarray, "objects side side 3"]
Descriptors = Float[np.ndarray, "objects features"]


class Symmetry(NamedTuple):
    """Why each kind of transform must stay off. An empty text means that it is harmless."""

    against_mirrors: str
    against_turns: str


class _Objects(NamedTuple):
    crops: Crops
    log_aspects: Float[np.ndarray, " objects"]
    labels: Int[np.ndarray, " objects"]

    def mirrored(self) -> "_Objects":
        return self._replace(crops=self.crops[:, :, ::-1])

    def upside_down(self) -> "_Objects":
        return self._replace(crops=self.crops[:, ::-1])

    def turned(self) -> "_Objects":
        return self._replace(crops=np.rot90(self.crops, axes=(1, 2)), log_aspects=-self.log_aspects)


def symmetry_of(dataset: Dataset) -> Symmetry:
    """Judge a training set by the names of its classes, and by a sample of its objects."""
    objects, uprightness = _sample(dataset)
    names = dataset.class_names
    against_mirrors = _named(names, _SIDES) or _objection(objects, names, [_Objects.mirrored])
    is_upright = uprightness > UPRIGHT_GREY_LEVELS
    against_turns = (
        against_mirrors
        or _named(names, _HEIGHTS)
        or _objection(objects, names, [_Objects.upside_down, _Objects.turned])
        or (
            "The images have an up: their tops and bottoms differ more than their sides."
            if is_upright
            else ""
        )
    )
    return Symmetry(against_mirrors, against_turns)


def _named(names: Iterable[str], directions: re.Pattern[str]) -> str:
    for name in names:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        if directions.search(" ".join(words).lower()):
            return f"The class {name!r} is named after a direction."
    return ""


def _objection(
    objects: _Objects, names: tuple[str, ...], transforms: Iterable[Callable[[_Objects], _Objects]]
) -> str:
    too_few = "There are too few objects to show that their direction does not matter."
    if not len(objects.labels):
        return too_few
    counts = np.bincount(objects.labels)
    for transform in transforms:
        for describe in (_edges, _colours):
            plain, changed = describe(objects), describe(transform(objects))
            is_swapped = _is_swapped(plain, changed, objects.labels)
            for label in np.flatnonzero(counts > 2):
                own = objects.labels == label
                shift, is_significant = _common_shift(plain[own] - changed[own])
                if is_significant and (shift > ONE_SIDED or is_swapped[own].mean() > SWAPPED_SHARE):
                    return f"The objects of the class {names[label]!r} face one way."
            is_asymmetric = np.square(plain - changed).sum(axis=1) > ONE_SIDED
            if (is_asymmetric & (counts[objects.labels] < MIN_OBJECTS)).mean() > MAX_UNJUDGED_SHARE:
                return too_few
    return ""


def _common_shift(shifts: Descriptors) -> tuple[float, bool]:
    """The squared length of the mean shift, without bias, and whether random signs would hardly give it."""
    products = (shifts @ shifts.T)[~np.eye(len(shifts), dtype=bool)]
    needed = min(SIGNIFICANT, UNANIMOUS * np.sqrt(len(products) / 2))
    return float(products.mean()), bool(products.sum() > needed * np.sqrt(2 * np.square(products).sum()))


def _is_swapped(
    plain: Descriptors, changed: Descriptors, labels: Int[np.ndarray, " objects"]
) -> Bool[np.ndarray, " objects"]:
    """Whether an object is most like one of its own class, and once transformed, like one of another."""
    before, after = plain @ plain.T, changed @ plain.T
    np.fill_diagonal(before, -np.inf)
    return (labels[before.argmax(axis=1)] == labels) & (labels[after.argmax(axis=1)] != labels)


def _edges(objects: _Objects) -> Descriptors:
    """Which way the edges run in each cell, whichever of their sides is the lighter, and the box's shape."""
    down, across = np.gradient(objects.crops.mean(axis=-1, dtype=np.float32), axis=(1, 2))
    gradient = across + 1j * down
    doubled = gradient**2 / (abs(gradient) + 1e-6)  # opposite gradients get the same angle
    cells = _pooled(np.stack([doubled.real, doubled.imag], axis=-1))
    return _unit(np.column_stack([cells, objects.log_aspects]))


def _colours(objects: _Objects) -> Descriptors:
    """Where an object is lighter, darker or of another colour than on average."""
    return _pooled(objects.crops - objects.crops.mean(axis=(1, 2), keepdims=True, dtype=np.float32))


def _pooled(maps: Float[np.ndarray, "objects side side channels"]) -> Descriptors:
    """Gaussian cells, so that a box that is a pixel off changes little."""
    step = CROP / CELLS
    distances = (np.arange(CELLS)[:, None] + 0.5) * step - (np.arange(CROP) + 0.5)
    weights = np.exp(-0.5 * np.square(distances / (0.6 * step)), dtype=np.float32)
    cells = np.einsum("yi,xj,oijc->oyxc", weights, weights, maps, optimize=True)
    return _unit(cells.reshape(len(maps), -1))


def _unit(rows: Descriptors) -> Descriptors:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-6)


def _sample(dataset: Dataset) -> tuple[_Objects, float]:
    """Objects of every class, and by how many grey levels the images' halves say that they have an up."""
    crops: list[np.ndarray] = []
    halves: list[list[float]] = []
    log_aspects, labels = [], []
    taken: collections.Counter[int] = collections.Counter()
    wanted = max(min(OBJECTS_PER_CLASS, MOST_OBJECTS // len(dataset.class_names)), MIN_OBJECTS)
    for index in np.random.default_rng(0).permutation(len(dataset)).tolist():
        sample, keep = dataset[index], is_target(dataset[index])
        rows = [
            row
            for label in np.unique(sample.labels[keep]).tolist()
            if taken[label] < wanted
            for row in np.flatnonzero(keep & (sample.labels == label))[:OBJECTS_PER_CLASS_AND_IMAGE]
        ]
        if len(halves) == MOST_IMAGES or len(crops) >= MOST_OBJECTS:
            break
        with contextlib.suppress(InputError, OSError):  # the checks name an image that cannot be read
            if rows:
                image = sample.image
                quarters = cv2.resize(image, (2, 2), interpolation=cv2.INTER_AREA).astype(float)
                halves.append([abs(np.diff(quarters.mean(axis=axis), axis=0)).mean() for axis in (1, 0)])
                crops += [_crop(image, box) for box in sample.boxes[rows]]
                log_aspects += [np.log((x2 - x1) / (y2 - y1)) for x1, y1, x2, y2 in sample.boxes[rows]]
                labels += sample.labels[rows].tolist()
                taken.update(sample.labels[rows].tolist())
    top_to_bottom, left_to_right = np.median(halves or [[0, 0]], axis=0)
    objects = _Objects(np.array(crops), np.array(log_aspects), np.array(labels, int))
    return objects, float(top_to_bottom - left_to_right)


def _crop(
    image: UInt8[np.ndarray, "height width 3"], box: Float[np.ndarray, "4"]
) -> UInt8[np.ndarray, "side side 3"]:
    low, high = box.reshape(2, 2).clip(0, image.shape[1::-1])
    width, height = np.ceil((high - low) * (1 + 2 * MARGIN)).astype(int).tolist()
    centre = (low + high - 1) / 2  # OpenCV counts from the middle of the first pixel
    patch = cv2.getRectSubPix(image, (width, height), tuple(centre.tolist()))
    return cv2.resize(patch, (CROP, CROP), interpolation=cv2.INTER_AREA)
