"""How the loss weighs the points of one box, drawn over the image."""

import io

import numpy as np
from jaxtyping import Float, UInt8
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from autoassign_jax.data.augment import LUMA
from autoassign_jax.errors import require
from autoassign_jax.losses.assignment import Assignment
from autoassign_jax.structures import STRIDES

_PANEL_INCHES = 1.6
_MARGIN = 0.3
"""How much of the image is shown on each side of the box, as a share of its longer side."""
_OPACITY = 0.75


class _NotebookFigure(Figure):
    """Notebooks know how to show a plain `Figure` only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


def draw_assignment(
    image: UInt8[np.ndarray, "height width 3"], assignment: Assignment, box: int = 0
) -> Figure:
    """One box's centre prior, confidence, and positive and negative weights, on each level.

    Each point inside the box colours the cell around it. A row shares one scale.

    Args:
        image: The RGB image at the size that the network saw, as `Detector.assign` returns it.
        assignment: The weights of its boxes.
        box: Which of them to draw.
    """
    count = len(assignment.boxes)
    require(0 <= box < count, f"There is no box {box}: the image has {count}, counted from 0.")
    corners = np.asarray(assignment.boxes[box], float)
    grey = np.asarray(image) @ np.array(LUMA, np.float32)
    inside = [
        _inside(corners, np.asarray(prior[box]), stride)
        for prior, stride in zip(assignment.center_prior, STRIDES, strict=True)
    ]
    rows = {
        "centre prior": assignment.center_prior,
        "confidence": assignment.confidence,
        "positive weight": assignment.positive_weights,
        "negative weight": assignment.negative_weights,
    }
    size = _PANEL_INCHES * (len(STRIDES) + 0.75), _PANEL_INCHES * (len(rows) + 0.3)
    figure = _NotebookFigure(figsize=size, dpi=90, layout="compressed")
    grid = figure.subplots(len(rows), len(STRIDES))
    for panels, (name, levels) in zip(grid, rows.items(), strict=True):
        maps = [np.ma.array(np.asarray(x[box]), mask=~mask) for x, mask in zip(levels, inside, strict=True)]
        top = max(np.nan_to_num(values.filled(0)).max() for values in maps) or 1
        for axes, values, stride in zip(panels, maps, STRIDES, strict=True):
            height, width = values.shape
            extent = tuple(stride * (edge - 0.5) for edge in (0, width, height, 0))
            cells = axes.imshow(
                values, extent=extent, vmin=0, vmax=top, alpha=_OPACITY, interpolation="nearest", zorder=1
            )
            _draw_scene(axes, grey, corners)
        panels[0].set_ylabel(name)
        figure.colorbar(cells, ax=panels, pad=0.01, aspect=12, format="%.2g")
    for level, (stride, weights) in enumerate(zip(STRIDES, assignment.positive_weights, strict=True)):
        share = float(np.asarray(weights[box]).sum())
        grid[0, level].set_title(f"P{level + 3}, stride {stride}\n{share:.0%} of positive weight", size=9)
    return figure


def _inside(corners: Float[np.ndarray, "4"], prior: Float[np.ndarray, "h w"], stride: int) -> np.ndarray:
    """The box's points. Far from the centre the prior rounds to 0, and `force_topk` adds points outside."""
    y, x = np.indices(prior.shape) * stride
    return (x > corners[0]) & (y > corners[1]) & (x < corners[2]) & (y < corners[3]) | (prior > 0)


def _draw_scene(axes: Axes, grey: Float[np.ndarray, "height width"], corners: Float[np.ndarray, "4"]) -> None:
    """The box, and a square of the image around it."""
    low, high = corners[:2], corners[2:]
    size = np.array(grey.shape[::-1])
    side = np.minimum((1 + 2 * _MARGIN) * max(*(high - low), 2 * STRIDES[0]), size)
    start = ((low + high - side) / 2).clip(0, size - side)
    (left, top), (right, bottom) = (
        np.floor(start).astype(int),
        np.ceil(start + side).astype(int).clip(0, size),
    )
    extent = (left, right, bottom, top)
    axes.imshow(grey[top:bottom, left:right], cmap="gray", vmin=0, vmax=255, extent=extent, zorder=0)
    axes.add_patch(Rectangle(tuple(low), *(high - low), fill=False, edgecolor="red", zorder=2))
    axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[])
