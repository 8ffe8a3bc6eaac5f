"""Why a detector fails, at IoU 0.5: its misses and confusions, what they cost, and doubtful labels."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.evaluation.matching import BACKGROUND_IOU, MATCH_IOU, Boxes, Matches, match
from autoassign_jax.evaluation.tightness import Tightness, tightness_of
from autoassign_jax.inference.selection import DEFAULT_MIN_SCORE
from autoassign_jax.structures import Prediction

_KINDS = ("class", "location", "both", "duplicate", "background", "missed")
"""The kinds of error of TIDE (Bolya et al., 2020)."""
_CLASS, _LOCATION, _BOTH, _DUPLICATE, _BACKGROUND, _MISSED = range(len(_KINDS))
_NO_ERROR = -1
_RECALLS = np.arange(101) / 100

_THRESHOLD_DIGITS = range(2, 10)
_MOST_SUSPECTS = 12
_APART_IOU = 0.2
"""A detection that overlaps no box by more than this shows something else than they do."""

Confusion = dict[tuple[int | None, int | None], int]
"""How often each true label met each predicted one. None is the background."""


class Counts(NamedTuple):
    """Hits, false alarms and misses, for each image or for each class."""

    found: Int[np.ndarray, " groups"]
    false: Int[np.ndarray, " groups"]
    missed: Int[np.ndarray, " groups"]

    def precision(self) -> Float[np.ndarray, " groups"]:
        """NaN where there is no detection."""
        return np.ma.divide(self.found, self.found + self.false).filled(np.nan)

    def recall(self) -> Float[np.ndarray, " groups"]:
        """NaN where there is no object."""
        return np.ma.divide(self.found, self.found + self.missed).filled(np.nan)

    def ranking(self) -> list[int]:
        """Those that have an object or a detection, from the best F1 to the worst."""
        errors = self.false + self.missed
        f1 = 2 * self.found / np.maximum(2 * self.found + errors, 1)
        order = np.lexsort((errors - self.found, -f1))
        return order[(self.found + errors)[order] > 0].tolist()


class LabelledBox(NamedTuple):
    box: list[float]
    label: int


class Suspect(NamedTuple):
    """A label, or the lack of one, that a person should look at."""

    kind: Literal["missing box", "wrong class", "misplaced box", "box on nothing"]
    image: int
    evidence: float
    """How firmly the model disagrees, on the scale of its scores."""
    labelled: LabelledBox | None = None
    detected: LabelledBox | None = None
    score: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Analysis:
    """The errors at IoU 0.5. The counts and the suspects concern the detections from `min_score` up."""

    min_score: float
    best_min_score: float
    ap_lost: dict[str, float]
    per_class: Counts
    per_image: Counts
    confusion: Confusion
    suspects: list[Suspect]
    tightness: Tightness
    loosest: list[Suspect]

    def as_record(self, class_names: Sequence[str], dataset: Dataset) -> dict[str, Any]:
        """Plain values, with names for labels and images. docs/evaluation.md has the keys."""
        names: dict[int | None, str | None] = {None: None}
        names.update(enumerate(class_names))

        def by_name(values: np.ndarray) -> dict[str, float | None]:
            return dict(zip(class_names, np.ma.masked_invalid(values).tolist(), strict=True))

        def named(found: LabelledBox | None) -> dict[str, Any] | None:
            return None if found is None else {"class": names[found.label], "box": found.box}

        return {
            "min_score": self.min_score,
            "best_min_score": self.best_min_score,
            "ap50_lost": self.ap_lost,
            "loose_boxes": self.tightness.as_record(),
            "precision": by_name(self.per_class.precision()),
            "recall": by_name(self.per_class.recall()),
            "confusion": [
                {"true": names[true], "predicted": names[predicted], "count": count}
                for (true, predicted), count in self.confusion.items()
            ],
            "suspects": [
                {
                    "kind": suspect.kind,
                    "image": dataset[suspect.image].name,
                    "score": suspect.score,
                    "labelled": named(suspect.labelled),
                    "detected": named(suspect.detected),
                }
                for suspect in self.suspects
            ],
        }


def analyse(
    dataset: Dataset, predictions: Sequence[Prediction], min_score: float | None, *, gap: float
) -> Analysis:
    """Without `min_score`, the threshold is the one of the highest F1. `gap` is AP50 less the AP."""
    matches = match(dataset, predictions)
    errors = _classify(matches)
    best = _best_min_score(matches)
    threshold = best if min_score is None else min_score
    is_shown = matches.scores >= threshold

    def counts(of_detection: np.ndarray, of_object: np.ndarray, groups: int) -> Counts:
        return Counts(
            found=np.bincount(of_detection[is_shown & matches.is_hit], minlength=groups),
            false=np.bincount(of_detection[is_shown & matches.is_false], minlength=groups),
            missed=np.bincount(of_object[matches.found_at < threshold], minlength=groups),
        )

    classes = len(dataset.class_names)
    suspects = _contradicted_labels(matches, errors, threshold) + _boxes_on_nothing(matches, threshold)
    tightness = tightness_of(dataset, matches, gap)
    return Analysis(
        min_score=threshold,
        best_min_score=best,
        ap_lost=_ap_lost(matches, errors, classes),
        per_class=counts(matches.detections.labels, matches.objects.labels, classes),
        per_image=counts(matches.detections.images, matches.objects.images, len(dataset)),
        confusion=_confusion(matches, is_shown),
        suspects=sorted(suspects, key=lambda suspect: -suspect.evidence)[:_MOST_SUSPECTS],
        tightness=tightness,
        loosest=[_misplaced(matches, *pair) for pair in tightness.loosest],
    )


def _best_min_score(matches: Matches) -> float:
    """The threshold with the highest F1 over all classes."""
    if not matches.is_hit.any():
        return DEFAULT_MIN_SCORE
    counted = matches.is_hit | matches.is_false
    scores, hits = matches.scores[counted], matches.is_hit[counted]
    order = np.lexsort((hits, -scores))  # hits last among equal scores, which a cut cannot separate
    f1 = 2 * hits[order].cumsum() / (np.arange(1, len(order) + 1) + len(matches.found_at))
    lowest = float(scores[order[f1.argmax()]])
    # Any cut between this score and the next does as well here, and the middle best on other images.
    below = float(scores[scores < lowest].max(initial=0))
    rounded = (round((lowest + below) / 2, digits) for digits in _THRESHOLD_DIGITS)
    return next((cut for cut in rounded if below < cut <= lowest), lowest)


def _confusion(matches: Matches, is_shown: Bool[np.ndarray, " detections"]) -> Confusion:
    """Pair objects with detections: first those of the same class, then the others, each by falling IoU."""
    pairs = matches.pairs
    pairs = pairs.where(is_shown[pairs.detections] & (pairs.ious >= MATCH_IOU))
    pairs = pairs.where(pairs.same_class | ~matches.is_excused[pairs.detections])
    pairs = pairs.where(np.lexsort((-pairs.ious, ~pairs.same_class))).one_to_one()
    true, predicted = matches.objects.labels, matches.detections.labels
    is_stray = is_shown & ~matches.is_excused
    is_stray[pairs.detections] = False

    cells = collections.Counter[tuple[int | None, int | None]]()
    cells.update(zip(true[pairs.objects].tolist(), predicted[pairs.detections].tolist(), strict=True))
    cells.update((label, None) for label in np.delete(true, pairs.objects).tolist())
    cells.update((None, label) for label in predicted[is_stray].tolist())
    return dict(cells)


# The AP that each kind of error costs


class _Errors(NamedTuple):
    kinds: Int[np.ndarray, " detections"]
    targets: Int[np.ndarray, " detections"]
    """For an error of class or location, the object that it was aimed at. Else -1."""


def _classify(matches: Matches) -> _Errors:
    pairs, count = matches.pairs, len(matches.scores)
    same_iou, same_object = pairs.where(pairs.same_class).closest(count)
    other_iou, other_object = pairs.where(~pairs.same_class).closest(count)
    first_that_applies = {
        _NO_ERROR: matches.is_hit,
        _LOCATION: (same_iou >= BACKGROUND_IOU) & (same_iou <= MATCH_IOU),
        _CLASS: other_iou >= MATCH_IOU,
        _DUPLICATE: same_iou >= MATCH_IOU,
        _BACKGROUND: np.maximum(same_iou, other_iou) <= BACKGROUND_IOU,
    }
    kinds = np.select(list(first_that_applies.values()), list(first_that_applies), _BOTH)
    return _Errors(kinds, np.select([kinds == _LOCATION, kinds == _CLASS], [same_object, other_object], -1))


def _ap_lost(matches: Matches, errors: _Errors, classes: int) -> dict[str, float]:
    """The gain in AP at IoU 0.5 when each kind of error alone is put right.

    An error of location is moved onto its object, and one of class gets its class. Any other false detection
    is removed, and so is a missed object.
    """
    kinds, targets = errors
    objects = matches.objects.labels
    is_unfound = np.isneginf(matches.found_at)
    # Of the errors that aim at one unfound object, the best becomes a hit. The others just vanish.
    aimed = np.flatnonzero(targets >= 0)
    aimed = aimed[is_unfound[targets[aimed]]]
    reachable, first = np.unique(targets[aimed], return_index=True)
    repairs = aimed[first]
    is_missed = is_unfound.copy()
    is_missed[reachable] = False

    def ap_without(kind: int) -> float:
        repaired = repairs[kinds[repairs] == kind]
        labels, is_hit = matches.detections.labels.copy(), matches.is_hit.copy()
        labels[repaired] = objects[targets[repaired]]
        is_hit[repaired] = True
        kept = np.flatnonzero(is_hit | (matches.is_false & (kinds != kind)))
        kept = kept[np.argsort(matches.is_hit[kept], kind="stable")]  # TIDE's order among equal scores
        sought = objects[~is_missed] if kind == _MISSED else objects
        return _mean_ap(labels[kept], matches.scores[kept], is_hit[kept], sought, classes)

    counted = matches.is_hit | matches.is_false
    present = _mean_ap(
        matches.detections.labels[counted], matches.scores[counted], matches.is_hit[counted], objects, classes
    )
    return {name: max(ap_without(kind) - present, 0.0) for kind, name in enumerate(_KINDS)}


def _mean_ap(
    labels: Int[np.ndarray, " n"],
    scores: Float[np.ndarray, " n"],
    is_hit: Bool[np.ndarray, " n"],
    object_labels: Int[np.ndarray, " objects"],
    classes: int,
) -> float:
    """Unlike in COCO's AP, a class with detections and no objects counts, with an AP of 0."""
    objects = np.bincount(object_labels, minlength=classes)
    detections = np.bincount(labels, minlength=classes)
    by_class = np.split(is_hit[np.lexsort((-scores, labels))], detections.cumsum()[:-1])
    aps = []
    for label in np.flatnonzero(objects + detections):
        found = by_class[label].cumsum()
        recall = found / max(objects[label], 1)
        precision = found / np.arange(1, len(found) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        aps.append(np.append(envelope, 0)[np.searchsorted(recall, _RECALLS)].mean())
    return float(np.mean(aps)) if aps else 0.0


# The likeliest labelling mistakes


def _contradicted_labels(matches: Matches, errors: _Errors, min_score: float) -> list[Suspect]:
    """False detections. The evidence is their score, less that of any which agrees with the label."""
    kinds, targets = errors
    overlap, _ = matches.pairs.closest(len(kinds))
    is_apart = overlap <= _APART_IOU
    support = np.append(matches.found_at, 0).clip(0)[targets]
    evidence = np.select([is_apart, targets >= 0], [matches.scores, matches.scores - support], -np.inf)
    # A near miss is more often the model's own.
    evidence *= np.where(~is_apart & (kinds == _LOCATION), 1 - overlap / 2, 1)
    evidence[~matches.is_false] = -np.inf

    suspects: list[Suspect] = []
    for row in np.argsort(-evidence, kind="stable").tolist():
        if evidence[row] < min_score or len(suspects) == _MOST_SUSPECTS:
            break
        suspect = Suspect(
            kind="missing box",
            image=int(matches.detections.images[row]),
            evidence=float(evidence[row]),
            detected=_box_at(matches.detections, row),
            score=float(matches.scores[row]),
        )
        if not is_apart[row]:
            suspect = suspect._replace(
                kind="wrong class" if kinds[row] == _CLASS else "misplaced box",
                labelled=_box_at(matches.objects, targets[row]),
            )
        if not any(_is_same_place(suspect, other) for other in suspects):
            suspects.append(suspect)
    return suspects


def _boxes_on_nothing(matches: Matches, min_score: float) -> list[Suspect]:
    """Boxes that no detection touches. The evidence is the mean score of their class's other objects."""
    images, _, labels = matches.objects
    usual_score = np.bincount(labels, matches.found_at.clip(0)) / np.maximum(np.bincount(labels) - 1, 1)
    evidence = usual_score[labels]
    evidence[matches.pairs.objects] = -np.inf
    return [
        Suspect("box on nothing", int(images[row]), float(evidence[row]), _box_at(matches.objects, row))
        for row in np.argsort(-evidence, kind="stable")[:_MOST_SUSPECTS].tolist()
        if evidence[row] >= min_score
    ]


def _misplaced(matches: Matches, detection: int, target: int) -> Suspect:
    image, score = int(matches.objects.images[target]), float(matches.scores[detection])
    boxes = _box_at(matches.objects, target), _box_at(matches.detections, detection)
    return Suspect("misplaced box", image, score, *boxes, score)


def _box_at(boxes: Boxes, row: int) -> LabelledBox:
    return LabelledBox(boxes.corners[row].tolist(), int(boxes.labels[row]))


def _is_same_place(one: Suspect, other: Suspect) -> bool:
    """Whether both concern one label, or the centre of one's detection lies in the other's."""
    if one.image != other.image or one.detected is None or other.detected is None:
        return False
    if one.labelled or other.labelled:
        return one.labelled == other.labelled
    centre = np.reshape(one.detected.box, (2, 2)).mean(axis=0)
    low, high = np.reshape(other.detected.box, (2, 2))
    return bool(((low < centre) & (centre < high)).all())
