"""A file in COCO's results format, as a prediction for each image of a data set.

Tools disagree on what a row's ids and the four numbers of its box mean. A flag says so, or the rows have
names, or the data set has ids of its own, or only one reading matches it; otherwise the user is asked. How
well the boxes then fit the labels may prompt a warning, but never changes what is scored.
"""

import array
import collections
import logging
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, cast

import msgspec
import numpy as np
from jaxtyping import Float, Int

from autoassign_jax.config.data import BoxFormat
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.problems import MAX_JSON_BYTES, Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.evaluation.classes import labels_by_id, labels_by_name
from autoassign_jax.evaluation.matching import MATCH_IOU, match
from autoassign_jax.evaluation.metrics import COCO_CAP, object_counts
from autoassign_jax.formats.text import parse_json, read_text
from autoassign_jax.formats.values import to_corners
from autoassign_jax.structures import Prediction

logger = logging.getLogger(__name__)

_ID_WORDING = {
    "data": "the data set's own ids",
    "names": "the files' names",
    "from-0": "the classes' places, from 0",
    "from-1": "the classes' places, from 1",
}
_BOX_WORDING = {
    layout + suffix: f"{numbers}, {unit}"
    for layout, numbers in {
        "xywh": "the top left corner and the size",
        "xyxy": "two corners",
        "cxcywh": "the centre and the size",
        "yxyx": "two corners with y first",
    }.items()
    for suffix, unit in {"": "in pixels", "-fractions": "normalised to fractions of the image"}.items()
}
"""COCO's format is the first."""
_IMAGES_TRIED = 200
_FAR_BETTER = 2
_LEAST_FIT = 0.05
"""Chance alone gives a wrong reading less."""

Places = Int[np.ndarray, " keys"]
"""For each distinct image or class of the results, its place in the data set, or -1."""


class Reading(NamedTuple):
    """What the user has said of a file, by the flags of `autoassign eval`."""

    image_ids: Literal["data", "names"] | None = None
    class_ids: Literal["data", "from-0", "from-1"] | None = None
    box_format: str | None = None


def read_results(
    path: Path, dataset: Dataset, reading: Reading = Reading(), *, has_own_ids: bool = True
) -> list[Prediction]:
    """A prediction for each image. Without `has_own_ids`, the data set's ids were made up by its reader."""
    rows = _parse(path)
    # Of each, the first is scored. Any others are only tried, for a warning.
    images = _image_readings(rows.images, dataset, reading.image_ids, has_own_ids)
    labels = _class_readings(rows.classes, dataset, reading.class_ids, has_own_ids)
    box_formats = [reading.box_format] if reading.box_format else list(_BOX_WORDING)
    meaning = _Meaning(next(iter(images.values())), next(iter(labels.values())), box_formats[0])

    tried = _some_labelled_images(rows, meaning, dataset)
    rivals = {name: meaning._replace(images=places) for name, places in images.items()}
    _warn_of_better_fit(tried, dataset, "image_id", "--image-ids", rivals)
    rivals = {name: meaning._replace(labels=places) for name, places in labels.items()}
    _warn_of_better_fit(tried, dataset, "category_id", "--class-ids", rivals)
    rivals = {name: meaning._replace(box_format=name) for name in box_formats}
    _warn_of_better_fit(tried, dataset, "bbox", "--results-format", rivals)

    predictions = _predictions(rows, meaning, dataset)
    _warn_if_cut(dataset, predictions)
    return predictions


# The file

_Size = Annotated[float, msgspec.Meta(ge=0)]


class _Row(msgspec.Struct):
    image_id: int | float | str
    category_id: int | float | str
    bbox: tuple[float, float, _Size, _Size]
    score: float
    file_name: Any = None
    category_name: Any = None


class _Column(NamedTuple):
    """What the rows call their images, or their classes. Each is listed once, and the rows point at it."""

    field: str
    flag: str
    ids: list[Any]
    names: list[str] | None
    """None unless every row has one."""
    of_row: Int[np.ndarray, " rows"]


class _Rows(NamedTuple):
    images: _Column
    classes: _Column
    numbers: Float[np.ndarray, "rows 4"]
    scores: Float[np.ndarray, " rows"]


def _parse(path: Path) -> _Rows:
    """Rows are decoded and packed one at a time, since there may be millions."""
    expected = "a results file, which is a JSON list of objects with image_id, category_id, bbox and score"
    data = read_text(path, MAX_JSON_BYTES, Problems()).encode()  # a misread name is refused later
    raw_rows = parse_json(data, path, shape=list[msgspec.Raw], expected=expected)
    decoder = msgspec.json.Decoder(_Row)
    images: dict[tuple[Any, str | None], int] = {}
    classes: dict[tuple[Any, str | None], int] = {}
    packed = array.array("d")
    for number, raw in enumerate(raw_rows, 1):
        try:
            row = decoder.decode(raw)
        except msgspec.ValidationError as error:
            raise InputError(f"Row {number} of {path} is not a COCO result: {error}.") from None
        image = images.setdefault((row.image_id, _name(row.file_name)), len(images))
        label = classes.setdefault((row.category_id, _name(row.category_name)), len(classes))
        packed.extend((image, label, row.score, *row.bbox))
    table = np.frombuffer(packed).reshape(-1, 7)

    def column(field: str, flag: str, keys: Mapping[tuple, int], of_row: np.ndarray) -> _Column:
        ids, names = [key for key, _ in keys], [name for _, name in keys]
        return _Column(field, flag, ids, names if None not in names else None, of_row.astype(int))

    return _Rows(
        images=column("image_id", "--image-ids", images, table[:, 0]),
        classes=column("category_id", "--class-ids", classes, table[:, 1]),
        numbers=table[:, 3:],
        scores=table[:, 2],
    )


def _name(value: object) -> str | None:
    return value if isinstance(value, str) else None


# Its ids


def _image_readings(
    column: _Column, dataset: Dataset, given: str | None, has_own_ids: bool
) -> dict[str, Places]:
    if column.names and not given:
        return {"names": _by_file_name(column.names, dataset)}
    namesakes = collections.defaultdict[str | int, list[int]](list)
    for place, sample in enumerate(dataset):
        path = _path(sample.name)
        for key in {path.name, path.stem, int(path.stem) if path.stem.isdecimal() else path.stem}:
            namesakes[key].append(place)
    tables = {
        "data": {sample.image_id: place for place, sample in enumerate(dataset)},
        "names": {key: places[0] for key, places in namesakes.items() if len(places) == 1},
    }
    return _settle(column, tables, [sample.name for sample in dataset], given, has_own_ids)


def _class_readings(
    column: _Column, dataset: Dataset, given: str | None, has_own_ids: bool
) -> dict[str, Places]:
    if column.names and not given:
        return {"names": labels_by_name(column.names, column.ids, dataset)}
    if column.names and given == "data":
        return {"data": labels_by_id(column.names, column.ids, dataset)}
    labels = range(len(dataset.category_ids))
    tables: dict[str, dict[Any, int]] = {
        "data": dict(zip(dataset.category_ids, labels, strict=True)),
        "from-0": {label: label for label in labels},
        "from-1": {label + 1: label for label in labels},
    }
    return _settle(column, tables, dataset.class_names, given, has_own_ids)


def _settle(
    column: _Column,
    tables: Mapping[str, Mapping[Any, int]],
    names: Sequence[str],
    given: str | None,
    has_own_ids: bool,
) -> dict[str, Places]:
    """The reading that holds. After a data set's own ids come the other readings that would match too."""
    places = {
        name: np.array([table.get(key, -1) for key in column.ids], int) for name, table in tables.items()
    }
    matching: dict[str, Places] = {}
    for name in [given] if given else tables:
        is_new = not any(np.array_equal(places[name], earlier) for earlier in matching.values())
        if is_new and (places[name] >= 0).all():
            matching[name] = places[name]
    hints = _hints(column, matching, names)

    usual = given or "data"
    if not matching or (has_own_ids and usual not in matching):
        row = int(np.argmax(places[usual][column.of_row] < 0))
        unknown = reprlib.repr(column.ids[column.of_row[row]])
        raise InputError(
            f"Row {row + 1} of the results has the {column.field} {unknown}, which the data set lacks: "
            f"it has {reprlib.repr(list(tables[usual]))}. "
            + (hints or "Were the results made for this data set and split?")
        )
    require(
        has_own_ids or len(matching) == 1,
        f"The results' {column.field} values match this data set in more than one way. {hints}",
    )
    if usual not in matching:
        logger.info("The results' %s values are read as %s.", column.field, _ID_WORDING[next(iter(matching))])
    return matching


def _hints(column: _Column, readings: Mapping[str, Places], names: Sequence[str]) -> str:
    """The flag of each reading, with what it makes of an id on which they differ."""
    if not (readings and column.ids):
        return ""
    key = int(np.argmax(np.ptp(list(readings.values()), axis=0) > 0))
    return " ".join(
        f"If they are {_ID_WORDING[name]}, so that {column.ids[key]!r} is {names[places[key]]!r}, "
        f"pass {column.flag} {name}."
        for name, places in readings.items()
    )


def _by_file_name(names: Sequence[str], dataset: Dataset) -> Places:
    """Where the data set has several images of one name, the folders decide."""
    advice = "Predict on the images of the split that is evaluated, and on no others."
    paths = [_path(sample.name) for sample in dataset]
    namesakes = collections.defaultdict(list)
    for place, path in enumerate(paths):
        namesakes[path.name].append(place)
    owners: dict[int, str] = {}
    places = []
    for name in names:
        path = _path(name)
        found = namesakes[path.name]
        if len(found) > 1:
            found = [place for place in found if path.parts[-len(paths[place].parts) :] == paths[place].parts]
        require(
            len(found) == 1,
            f"The results name {name!r}, and the data set has no single image of that name. {advice}",
        )
        other = owners.setdefault(found[0], name)
        require(
            other == name,
            f"The results name both {other!r} and {name!r}, but the data set has one such image. {advice}",
        )
        places.append(found[0])
    return np.array(places, int)


def _path(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


# Its boxes


class _Meaning(NamedTuple):
    images: Places
    labels: Places
    box_format: str


def _predictions(rows: _Rows, meaning: _Meaning, dataset: Dataset) -> list[Prediction]:
    places, labels = meaning.images[rows.images.of_row], meaning.labels[rows.classes.of_row]
    layout, _, unit = meaning.box_format.partition("-")
    if layout == "yxyx":
        boxes = rows.numbers[:, [1, 0, 3, 2]]
    else:
        boxes = to_corners(rows.numbers, cast(BoxFormat, layout))
    boxes = np.hstack([boxes[:, :2], np.maximum(boxes[:, :2], boxes[:, 2:])])
    if unit == "fractions":
        boxes *= np.array([(sample.width, sample.height) * 2 for sample in dataset])[places]
    order = np.lexsort((-rows.scores, places))
    order = order[labels[order] >= 0]
    of_image = np.split(order, np.searchsorted(places[order], np.arange(1, len(dataset))))
    return [Prediction(boxes[own], rows.scores[own], labels[own]) for own in of_image]


def _some_labelled_images(rows: _Rows, meaning: _Meaning, dataset: Dataset) -> _Rows:
    """Enough of the rows to try a reading on."""
    keys = np.flatnonzero(object_counts(dataset)[meaning.images])[:_IMAGES_TRIED]
    kept = np.isin(rows.images.of_row, keys)
    images = rows.images._replace(of_row=rows.images.of_row[kept])
    classes = rows.classes._replace(of_row=rows.classes.of_row[kept])
    return _Rows(images, classes, rows.numbers[kept], rows.scores[kept])


def _warn_of_better_fit(
    rows: _Rows, dataset: Dataset, field: str, flag: str, meanings: Mapping[str, _Meaning]
) -> None:
    """Name the reading under which the boxes fit the labels far better than under the first, if any."""

    def fit(name: str) -> float:
        """From 0 for no box on an object, to 1 for an exact one on each."""
        predictions = _predictions(rows, meanings[name], dataset)
        counts = np.minimum(object_counts(dataset), [len(found.scores) for found in predictions])
        places = np.flatnonzero(counts).tolist()
        if not places:
            return 0
        pairs = match(dataset.select(places), [predictions[place] for place in places]).pairs
        pairs = pairs.where(pairs.ious >= MATCH_IOU)
        if field == "category_id":  # otherwise any class will do, so that one mistake hides no other
            pairs = pairs.where(pairs.same_class)
        return float((pairs.one_to_one().ious - MATCH_IOU).sum() / (1 - MATCH_IOU) / counts.sum())

    used, *others = meanings
    needed = max(_FAR_BETTER * fit(used), _LEAST_FIT) if others else 1
    if needed >= 1:
        return
    fits = {name: fit(name) for name in others}
    best = max(fits, key=fits.__getitem__)
    if fits[best] > needed:
        wording = _ID_WORDING | _BOX_WORDING
        logger.warning(
            "The results' %s values fit the labels far better as %s. They are scored as %s. "
            "To score them as they fit, pass %s.",
            *(field, wording[best], wording[used], f"{flag} {best}"),
        )


def _warn_if_cut(dataset: Dataset, predictions: Sequence[Prediction]) -> None:
    """Say so if the results seem to stop at a cap that is too low for the data."""
    lengths = np.array([len(prediction.scores) for prediction in predictions])
    most = lengths.max(initial=0)
    cut = np.count_nonzero((lengths == most) & (object_counts(dataset) > most))
    if cut and most >= COCO_CAP:
        logger.warning(
            "The results stop at %d detections in an image, and %d of those images have more objects. That "
            "lowers the AP. Raise the cap of the tool that made them.",
            *(most, cut),
        )
