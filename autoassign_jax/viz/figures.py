"""The report's pictures: images with a detector's errors, doubtful labels, and plots."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.evaluation.analysis import Suspect
from autoassign_jax.evaluation.matching import match
from autoassign_jax.structures import Prediction
from autoassign_jax.viz.boxes import Mark, Picture, draw_scaled

History = Sequence[Mapping[str, float | None]]
"""The lines of a run's metrics.jsonl."""

COLOURS = {
    "hit": (0, 230, 190),
    "false": (255, 40, 110),
    "missed": (255, 215, 0),
    "labelled": (255, 255, 255),
    "detected": (255, 40, 110),
}
"""They can be told apart with any kind of colour blindness, and on water or foliage."""

_SIDE, _CROP_SIDE = 540, 340
_MOST_NAMES = 16
"""More names than this would hide the picture."""
_CONTEXT = 2.5
"""A doubtful label is shown in a square of so many times its size."""
_LEAST_CROP = 96

_MOST_MARKERS = 30
_LOG_SCALE_RATIO = 10
"""Losses that span more than this factor get a logarithmic axis."""
_SMALLEST_SHARE = 0.03
"""It ends at this share of the least total loss: `loss_neg` starts near 0, and would flatten the rest."""
_LOG_MARGIN = 1.2


def verdict_picture(dataset: Dataset, index: int, prediction: Prediction, min_score: float) -> Picture:
    """An image with its hits, false alarms and misses. Only the errors are named."""
    names = dataset.class_names
    matches = match(dataset.select([index]), [prediction])
    boxes, scores, labels = prediction
    is_shown = matches.scores >= min_score
    errors = [
        Mark(boxes[row], COLOURS["false"], f"{names[labels[row]]} {scores[row]:.2f}")
        for row in np.flatnonzero(is_shown & matches.is_false)
    ]
    errors += [
        Mark(matches.objects.corners[row], COLOURS["missed"], names[matches.objects.labels[row]])
        for row in np.flatnonzero(matches.found_at < min_score)
    ]
    if len(errors) > _MOST_NAMES:
        errors = [mark._replace(text=None) for mark in errors]
    hits = [Mark(box, COLOURS["hit"], None) for box in boxes[is_shown & matches.is_hit]]
    return draw_scaled(dataset[index].image, errors + hits, _SIDE)


def suspect_picture(dataset: Dataset, suspect: Suspect) -> Picture:
    """The surroundings of a doubtful label, with what is labelled and what the model sees."""
    sample, names = dataset[suspect.image], dataset.class_names
    marks = []
    if suspect.detected:
        box, label = suspect.detected
        marks.append(Mark(np.array(box), COLOURS["detected"], f"{names[label]} {suspect.score:.2f}"))
    if suspect.labelled:
        box, label = suspect.labelled
        marks.append(Mark(np.array(box), COLOURS["labelled"], names[label]))

    corners = np.reshape([mark.box for mark in marks], (-1, 2))
    size = np.array([sample.width, sample.height])
    side = np.minimum(max(_LEAST_CROP, _CONTEXT * np.ptp(corners, axis=0).max()), size).astype(int)
    left, top = np.clip(corners.mean(axis=0) - side / 2, 0, size - side).astype(int)
    crop = sample.image[top : top + side[1], left : left + side[0]]
    moved = [mark._replace(box=mark.box - (left, top, left, top)) for mark in marks]
    return draw_scaled(crop, moved, _CROP_SIDE)


def precision_recall(precision: Float[np.ndarray, "classes recalls"]) -> Figure:
    """The mean curve of the classes that have boxes, and the range of the middle half of them."""
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    curves = precision[precision[:, 0] >= 0]
    if len(curves):
        recall = np.linspace(0, 1, curves.shape[1])
        axes.plot(recall, curves.mean(axis=0), label="mean of the classes")
        quartiles = np.quantile(curves, [0.25, 0.75], axis=0)
        axes.fill_between(recall, *quartiles, alpha=0.2, label="middle half of the classes")
        axes.legend(frameon=False)
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.03))
    axes.grid(alpha=0.25)
    return figure


def training_curves(history: History) -> Figure:
    """The losses, AP, learning rate and speed by step. A value that is null or not finite leaves a gap."""
    terms = dict.fromkeys(key for line in history for key in line if key.startswith("loss_"))
    panels = {
        "Loss": ["loss", *terms],
        "Validation AP": ["AP", "AP50", "AP75"],
        "Learning rate": ["lr"],
        "Images per second": ["images_per_second"],
    }
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(2, 2, sharex=True).flat, panels.items(), strict=True):
        for key in keys:
            _plot_key(axes, history, key)
        low, high = axes.dataLim.intervaly
        if title == "Loss" and 0 < low * _LOG_SCALE_RATIO < high:
            _make_logarithmic(axes)
        else:
            axes.set_ylim(bottom=0)
        if len(axes.lines) > 1:
            axes.legend(frameon=False, ncols=2)
        axes.set_title(title, loc="left")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)
    figure.supxlabel("step", size="medium")
    return figure


def _plot_key(axes: Axes, history: History, key: str) -> None:
    points = [(line["step"], line[key]) for line in history if key in line]
    if points:
        steps, values = np.ma.masked_invalid(np.array(points, float)).T
        label = key.replace("$", "")  # users name their loss terms, and matplotlib would read a formula
        axes.plot(
            steps, values, label=label, lw=1.2, marker="o" if len(points) <= _MOST_MARKERS else "", ms=3
        )


def _make_logarithmic(axes: Axes) -> None:
    low, high = axes.dataLim.intervaly
    least_total = np.ma.min(axes.lines[0].get_ydata())
    axes.set_yscale("log")
    axes.set_ylim(max(low, _SMALLEST_SHARE * least_total) / _LOG_MARGIN, high * _LOG_MARGIN)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
