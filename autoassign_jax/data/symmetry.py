"""Whether a mirror or a turn would change what a data set's labels mean.

A transform is harmless for a class whose objects, once transformed, look like objects of that class again:
either each is symmetric, as a ball is, or they already face every way, as fish do. Arrows and digits do not.
"""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from autoassign_jax.data.dataset import Dataset, Sample, is_target
from autoassign_jax.data.pixels import Pixels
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


class _Sample(NamedTuple):
    objects: _Objects
    uprightness: float
    """By how many grey levels the images' tops and bottoms differ more than their sides."""


class _Description:
    """One way to describe objects, and what it says of them before any transform."""

    def __init__(self, describe: Callable[[_Objects], Descriptors], objects: _Objects) -> None:
        self.describe, self._labels = describe, objects.labels
        self.plain = describe(objects)
        likeness = self.plain @ self.plain.T
        np.fill_diagonal(likeness, -np.inf)
        self._is_like_own_class = self._labels[likeness.argmax(axis=1)] == self._labels

    def is_swapped(self, changed: Descriptors) -> Bool[np.ndarray, " objects"]:
        """Whether an object is most like one of its own class, and once transformed, like one of another."""
        nearest = (changed @ self.plain.T).argmax(axis=1)
        return self._is_like_own_class & (self._labels[nearest] != self._labels)


class Symmetry:
    """Why each kind of transform must stay off for a training set. An empty text means that it is harmless.

    It goes by the names of the classes and by a sample of the objects. Each is judged when it is asked for.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    @functools.cached_property
    def against_mirrors(self) -> str:
        return _named(self._dataset.class_names, _SIDES) or self._against(_Objects.mirrored)

    @functools.cached_property
    def against_turns(self) -> str:
        objection = (
            self.against_mirrors
            or _named(self._dataset.class_names, _HEIGHTS)
            or self._against(_Objects.upside_down)
            or self._against(_Objects.turned)
        )
        if not objection and self._sample.uprightness > UPRIGHT_GREY_LEVELS:
            return "The images have an up: their tops and bottoms differ more than their sides."
        return objection

    @functools.cached_property
    def _sample(self) -> _Sample:
        return _draw_sample(self._dataset)

    @functools.cached_property
    def _descriptions(self) -> list[_Description]:
        objects = self._sample.objects
        return [_Description(describe, objects) for describe in (_edges, _colours)]

    def _against(self, transform: Callable[[_Objects], _Objects]) -> str:
        too_few = "There are too few objects to show that their direction does not matter."
        objects = self._sample.objects
        labels = objects.labels
        if not len(labels):
            return too_few
        counts = np.bincount(labels)
        for description in self._descriptions:
            changed = description.describe(transform(objects))
            shifts = description.plain - changed
            is_swapped = description.is_swapped(changed)
            for label in np.flatnonzero(counts > 2):
                own = labels == label
                shift, is_significant = _common_shift(shifts[own])
                if is_significant and (shift > ONE_SIDED or is_swapped[own].mean() > SWAPPED_SHARE):
                    return f"The objects of the class {self._dataset.class_names[label]!r} face one way."
            is_asymmetric = np.square(shifts).sum(axis=1) > ONE_SIDED
            if (is_asymmetric & (counts[labels] < MIN_OBJECTS)).mean() > MAX_UNJUDGED_SHARE:
                return too_few
        return ""


def _named(names: Iterable[str], directions: re.Pattern[str]) -> str:
    for name in names:
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
        if directions.search(" ".join(words).lower()):
            return f"The class {name!r} is named after a direction."
    return ""


def _common_shift(shifts: Descriptors) -> tuple[float, bool]:
    """The squared length of the mean shift, without bias, and whether random signs would hardly give it."""
    products = (shifts @ shifts.T)[~np.eye(len(shifts), dtype=bool)]
    needed = min(SIGNIFICANT, UNANIMOUS * np.sqrt(len(products) / 2))
    return float(products.mean()), bool(products.sum() > needed * np.sqrt(2 * np.square(products).sum()))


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


def _draw_sample(dataset: Dataset) -> _Sample:
    """Objects of every class, from images in a random order."""
    crops: list[np.ndarray] = []
    differences: list[list[float]] = []
    log_aspects, labels = [], []
    taken: collections.Counter[int] = collections.Counter()
    wanted = max(min(OBJECTS_PER_CLASS, MOST_OBJECTS // len(dataset.class_names)), MIN_OBJECTS)
    for index in np.random.default_rng(0).permutation(len(dataset)).tolist():
        if len(differences) == MOST_IMAGES or len(crops) >= MOST_OBJECTS:
            break
        sample = dataset[index]
        rows = [row for label, own in _targets_by_class(sample) if taken[label] < wanted for row in own]
        if not rows:
            continue
        try:
            image = sample.image
        except (InputError, OSError):  # the checks name an image that cannot be read
            continue
        quarters = cv2.resize(image, (2, 2), interpolation=cv2.INTER_AREA).astype(float)
        differences.append([abs(np.diff(quarters.mean(axis=axis), axis=0)).mean() for axis in (1, 0)])
        crops += [_crop(image, box) for box in sample.boxes[rows]]
        log_aspects += [np.log((x2 - x1) / (y2 - y1)) for x1, y1, x2, y2 in sample.boxes[rows]]
        labels += sample.labels[rows].tolist()
        taken.update(sample.labels[rows].tolist())
    top_to_bottom, left_to_right = np.median(differences or [[0, 0]], axis=0)
    objects = _Objects(np.array(crops), np.array(log_aspects), np.array(labels, int))
    return _Sample(objects, float(top_to_bottom - left_to_right))


def _targets_by_class(sample: Sample) -> Iterator[tuple[int, Int[np.ndarray, " rows"]]]:
    """Each class of an image, with the rows of its first few boxes."""
    is_kept = is_target(sample)
    for label in np.unique(sample.labels[is_kept]).tolist():
        yield label, np.flatnonzero(is_kept & (sample.labels == label))[:OBJECTS_PER_CLASS_AND_IMAGE]


def _crop(image: Pixels, box: Float[np.ndarray, "4"]) -> UInt8[np.ndarray, "side side 3"]:
    low, high = box.reshape(2, 2).clip(0, image.shape[1::-1])
    width, height = np.ceil((high - low) * (1 + 2 * MARGIN)).astype(int).tolist()
    centre = (low + high - 1) / 2  # OpenCV counts from the middle of the first pixel
    patch = cv2.getRectSubPix(image, (width, height), tuple(centre.tolist()))
    return cv2.resize(patch, (CROP, CROP), interpolation=cv2.INTER_AREA)
