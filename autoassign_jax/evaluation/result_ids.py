"""Which image and which class each row of a results file means.

Rows with names go by those. Bare ids can be read in several ways, since most formats have no ids and each
tool makes up its own. A wrong reading puts boxes on the wrong image or class, so the labels can tell.
"""

import collections
import logging
import reprlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from jaxtyping import Int

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import InputError, require
from autoassign_jax.evaluation.classes import match_classes
from autoassign_jax.evaluation.matching import MATCH_IOU, Pairs, match
from autoassign_jax.evaluation.result_boxes import COCO_FORMAT, read_as, warn_of_other_format
from autoassign_jax.evaluation.results_file import Key, Results
from autoassign_jax.structures import Prediction

logger = logging.getLogger(__name__)

_WORDING = {
    "data": "the data set's own ids",
    "names": "the files' names",
    "from-0": "the classes' places, from 0",
    "from-1": "the classes' places, from 1",
}
_CLEARLY_BETTER = 2
"""Another reading overturns the plain one if so many times as many objects agree with it."""

Places = Int[np.ndarray, " keys"]
"""For each key of the results, its place in the data set, or -1."""


def as_predictions(
    dataset: Dataset,
    results: Results,
    *,
    has_own_ids: bool = True,
    image_ids: str | None = None,
    class_ids: str | None = None,
    classes_by_id: bool = False,
    box_format: str | None = None,
) -> list[Prediction]:
    """The results as a prediction for each image. `image_ids` and `class_ids` are keys of `_WORDING`."""
    sizes = np.array([(sample.width, sample.height) for sample in dataset], float)

    def grouped(images: Places, labels: Places) -> list[Prediction]:
        boxes = read_as(results.boxes, box_format or COCO_FORMAT, sizes[images[results.images]])
        return _grouped(results._replace(boxes=boxes), images, labels, len(dataset))

    def on_objects(images: Places) -> tuple[Pairs, np.ndarray, np.ndarray]:
        """Each object's best-scoring detection of any class, with the labels of both sides."""
        matches = match(dataset, grouped(images, np.arange(len(results.class_keys))))
        pairs = matches.pairs.where(matches.pairs.ious >= MATCH_IOU).one_to_one()
        return pairs, matches.objects.labels[pairs.objects], matches.detections.labels[pairs.detections]

    def image_fits(readings: Sequence[Places]) -> list[int]:
        return [len(on_objects(reading)[0].ious) for reading in readings]

    def class_fits(readings: Sequence[Places]) -> list[int]:
        _, true, keys = on_objects(images)
        return [int((reading[keys] == true).sum()) for reading in readings]

    if image_ids is None and _all_named(results.image_keys):
        images = _by_file_name(results.image_keys, dataset)
    else:
        field = _Field("image_id", "--image-ids", results.image_keys, results.images)
        images = field.choose(_image_readings(dataset), image_ids, image_fits, has_own_ids=has_own_ids)
    if class_ids is None and _all_named(results.class_keys):
        ids: list[Any] = [key.id for key in results.class_keys]
        labels = match_classes(
            [key.name or "" for key in results.class_keys], ids, dataset, by_id=classes_by_id
        )
    else:
        field = _Field("category_id", "--class-ids", results.class_keys, results.classes)
        given = class_ids or ("data" if classes_by_id else None)
        labels = field.choose(_class_readings(dataset), given, class_fits, has_own_ids=has_own_ids)
    predictions = grouped(images, labels)
    if box_format is None:
        warn_of_other_format(dataset, predictions)
    return predictions


def _all_named(keys: Sequence[Key]) -> bool:
    return bool(keys) and all(key.name is not None for key in keys)


def _image_readings(dataset: Dataset) -> dict[str, Mapping[Any, int]]:
    places = collections.defaultdict(list)
    for place, sample in enumerate(dataset):
        path = _path(sample.name)
        for key in {path.name, path.stem, int(path.stem) if path.stem.isdecimal() else path.stem}:
            places[key].append(place)
    by_name = {key: found[0] for key, found in places.items() if len(found) == 1}
    return {"data": {sample.image_id: place for place, sample in enumerate(dataset)}, "names": by_name}


def _class_readings(dataset: Dataset) -> dict[str, Mapping[Any, int]]:
    labels = range(len(dataset.category_ids))
    counted = {f"from-{first}": {first + label: label for label in labels} for first in (0, 1)}
    return {"data": dict(zip(dataset.category_ids, labels, strict=True)), **counted}


class _Field:
    """The image ids or the category ids of the results."""

    def __init__(self, name: str, flag: str, keys: Sequence[Key], rows: Int[np.ndarray, " rows"]) -> None:
        self._name, self._flag, self._keys, self._rows = name, flag, keys, rows

    def choose(
        self,
        readings: Mapping[str, Mapping[Any, int]],
        given: str | None,
        fits: Callable[[Sequence[Places]], list[int]],
        *,
        has_own_ids: bool,
    ) -> Places:
        """A data set's own ids always hold, as in pycocotools. Else the reading that the labels bear out."""
        places = {
            name: np.array([reading.get(key.id, -1) for key in self._keys], int)
            for name, reading in readings.items()
        }
        possible = {name: own for name, own in places.items() if (own >= 0).all()}
        plain = given or "data"
        if plain not in possible and (given or has_own_ids or not possible):
            raise self._refusal(places[plain], readings[plain], [name for name in possible if not given])
        if given or len({own.tobytes() for own in possible.values()} | {places[plain].tobytes()}) == 1:
            return places[plain]

        agreeing = dict(zip(possible, fits(list(possible.values())), strict=True))
        best = max(agreeing, key=agreeing.__getitem__)
        if plain in possible and agreeing[best] <= (_CLEARLY_BETTER if has_own_ids else 1) * agreeing[plain]:
            return places[plain]
        used, other = (plain, best) if has_own_ids else (best, plain)
        logger.warning(
            "The results' %s values fit the labels best as %s. They are scored as %s.%s",
            *(self._name, _WORDING[best], "such" if used == best else _WORDING[used]),
            f" To score them as {_WORDING[other]}, pass {self._flag} {other}." if other in possible else "",
        )
        return places[used]

    def _refusal(self, places: Places, known: Mapping[Any, int], others: Sequence[str]) -> InputError:
        row = int(np.argmax(places[self._rows] < 0))
        value = reprlib.repr(self._keys[self._rows[row]].id)
        hints = [f" If they are {_WORDING[name]}, pass {self._flag} {name}." for name in others]
        return InputError(
            f"Row {row + 1} of the results has the {self._name} {value}, "
            f"which the data set lacks: it has {reprlib.repr(list(known))}."
            + ("".join(hints) or " Were the results made for this data set and split?")
        )


def _grouped(results: Results, images: Places, labels: Places, count: int) -> list[Prediction]:
    places, classes = images[results.images], labels[results.classes]
    order = np.lexsort((-results.scores, places))
    order = order[classes[order] >= 0]
    parts = np.split(order, np.searchsorted(places[order], np.arange(1, count)))
    return [Prediction(results.boxes[rows], results.scores[rows], classes[rows]) for rows in parts]


def _by_file_name(keys: Sequence[Key], dataset: Dataset) -> Places:
    """Where the data set has several images of one name, the folders decide."""
    by_name = collections.defaultdict(list)
    for place, sample in enumerate(dataset):
        by_name[_path(sample.name).name].append((place, _path(sample.name).parts))
    owners: dict[int, str | None] = {}
    places = []
    for key in keys:
        path = _path(key.name or "")
        found = by_name[path.name]
        if len(found) > 1:
            found = [(place, parts) for place, parts in found if path.parts[-len(parts) :] == parts]
        advice = "Predict on the images of the split that is evaluated, and on no others."
        require(
            len(found) == 1,
            f"The results name the file {key.name!r}, and the data set has no single image of that name. "
            + advice,
        )
        places.append(found[0][0])
        other = owners.setdefault(places[-1], key.name)
        require(
            other == key.name,
            f"The results name both {other!r} and {key.name!r}, but the data set has one image of that name. "
            + advice,
        )
    return np.array(places, int)


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))
