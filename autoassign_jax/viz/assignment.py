"""How the loss weighs the points of one box, drawn as dots on the image."""

import io

import numpy as np
from jaxtyping import Bool, Float, UInt8
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from autoassign_jax.errors import require
from autoassign_jax.geometry import Points, fit_strides, level_name
from autoassign_jax.losses.assignment import Assignment

_PANEL_INCHES = 1.6
_MARGIN = 0.3
"""How much of the image is shown on each side of the box, as a share of its longer side."""
_LARGEST_DOT = 9.0
"""Its diameter in typographic points."""
_DOT_PER_CELL = 0.55
"""The widest dot, as a share of the distance to the next, so that the object shows between them."""
_SMALLEST_AREA = 0.12
"""The area of the dot of a weight of 0, as a share of the largest's."""


class _NotebookFigure(Figure):
    """Notebooks know how to show a plain `Figure` only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def draw_assignment(
    image: UInt8[np.ndarray, "height width 3"], assignment: Assignment, box: int = 0
) -> Figure:
    """Draw one box's centre prior, confidence, and positive and negative weights on each level.

    Each point inside the box is a dot, whose colour and size show its value. A row shares one scale.

    Args:
        image: The RGB image at the size that the network saw, as `Detector.assign` returns it.
        assignment: The weights of its boxes.
        box: Which of them to draw.

    Returns:
        A matplotlib figure, which a notebook shows.
    """
    count = len(assignment.boxes)
    require(0 <= box < count, f"There is no box {box}: the image has {count}, counted from 0.")
    corners, grid = np.asarray(assignment.boxes[box], float), assignment.grid
    shapes = [level.shape[1:] for level in assignment.center_prior]
    require(
        fit_strides(shapes, grid.strides),
        f"The assignment's maps of the sizes {shapes} do not fit the strides {grid.strides} of its grid.",
    )
    points = grid.points(shapes)
    maps = {
        "centre prior": assignment.center_prior,
        "confidence": assignment.confidence,
        "positive weight": assignment.positive_weights,
        "negative weight": assignment.negative_weights,
    }
    rows = {
        name: np.nan_to_num(np.concatenate([np.ravel(level[box]) for level in levels]))
        for name, levels in maps.items()
    }
    # Far from the centre the prior rounds to 0, and `force_topk` adds points outside the box.
    is_drawn = np.asarray(points.inside(corners)) | (rows["centre prior"] > 0)  # type: ignore[arg-type]

    size = _PANEL_INCHES * (len(grid.strides) + 0.75), _PANEL_INCHES * (len(rows) + 0.3)
    figure = _NotebookFigure(figsize=size, dpi=90, layout="compressed")
    table = figure.subplots(len(rows), len(grid.strides), squeeze=False)
    for panels, (name, values) in zip(table, rows.items(), strict=True):
        top = values[is_drawn].max(initial=0) or 1
        for axes, stride in zip(panels, grid.strides, strict=True):
            _draw_scene(axes, np.asarray(image), corners, least_side=2 * grid.strides[0])
            dots = _draw_dots(axes, points, values, is_drawn & (points.stride == stride), stride, top)
        panels[0].set_ylabel(name)
        figure.colorbar(dots, ax=panels, pad=0.01, aspect=12, format="%.2g")
    weights = rows["positive weight"]
    for axes, stride in zip(table[0], grid.strides, strict=True):
        share = weights[points.stride == stride].sum() / (weights.sum() or 1)
        axes.set_title(
            f"{level_name(stride).upper()}, stride {stride}\n{share:.0%} of positive weight", size=9
        )
    return figure


def _draw_dots(
    axes: Axes,
    points: Points,
    values: Float[np.ndarray, " points"],
    chosen: Bool[np.ndarray, " points"],
    stride: int,
    top: float,
) -> PathCollection:
    shown_pixels = max(np.ptp(axes.get_xlim()), np.ptp(axes.get_ylim()))
    cell = stride / shown_pixels * _PANEL_INCHES * 72
    largest_area = min(_DOT_PER_CELL * cell, _LARGEST_DOT) ** 2
    areas = largest_area * (_SMALLEST_AREA + (1 - _SMALLEST_AREA) * values[chosen] / top)
    style = {"edgecolors": "white", "linewidths": 0.4, "zorder": 3}
    x, y = points.x[chosen], points.y[chosen]
    return axes.scatter(x, y, areas, values[chosen], vmin=0, vmax=top, **style)  # type: ignore[arg-type]


def _draw_scene(
    axes: Axes,
    image: UInt8[np.ndarray, "height width 3"],
    corners: Float[np.ndarray, "4"],
    *,
    least_side: int,
) -> None:
    """The box, and a square of the image around it."""
    low, high = corners[:2], corners[2:]
    size = np.array(image.shape[1::-1])
    side = np.minimum((1 + 2 * _MARGIN) * max(*(high - low), least_side), size)
    start = ((low + high - side) / 2).clip(0, size - side)
    left, top = np.floor(start).astype(int)
    right, bottom = np.ceil(start + side).astype(int).clip(0, size)
    axes.imshow(image[top:bottom, left:right], extent=(left, right, bottom, top), zorder=0)
    axes.add_patch(Rectangle(tuple(low), *(high - low), fill=False, edgecolor="red", zorder=2))
    axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[])
