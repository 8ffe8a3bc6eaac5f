"""The points at which the network predicts: one for each cell of each pyramid level."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from autoassign_jax.config.model import STRIDES, check_strides
from autoassign_jax.errors import require
from autoassign_jax.structures import HeadOutputs

LevelShapes = Sequence[tuple[int, ...]]


class Points(NamedTuple):
    """The points of all levels in one list, row by row. All three are in pixels."""

    x: Float[np.ndarray, " points"]
    y: Float[np.ndarray, " points"]
    stride: Float[np.ndarray, " points"]


class Grid(NamedTuple):
    """Where the points lie: at (index + offset) * stride on each level. The default is AutoAssign's."""

    strides: tuple[int, ...] = STRIDES
    offset: float = 0.0

    def points(self, shapes: LevelShapes) -> Points:
        """The points of levels of these heights and widths."""
        levels = []
        for shape, stride in zip(shapes, self.strides, strict=True):
            y, x = (np.indices(shape, np.float32).reshape(2, -1) + self.offset) * stride
            levels.append([x, y, np.full_like(x, stride)])
        return Points(*np.concatenate(levels, axis=1))

    def shapes(self, image_shape: Sequence[int]) -> LevelShapes:
        """The height and width of each level for a padded image."""
        return [tuple(math.ceil(side / stride) for side in image_shape) for stride in self.strides]

    def levels(self, maps: Iterable[Any]) -> tuple[Any, ...]:
        """A tuple of maps that remembers this grid, unless it is the default one."""
        return tuple(maps) if self == Grid() else Levels(maps, self)


@jax.tree_util.register_pytree_node_class
class Levels(tuple):
    """One map per level, with their grid. Shapes alone cannot tell strides 4 to 64 from 8 to 128."""

    grid: Grid

    def __new__(cls, maps: Iterable[Any], grid: Grid = Grid()) -> Self:
        levels = super().__new__(cls, maps)
        levels.grid = grid
        return levels

    def tree_flatten(self) -> tuple[tuple[Any, ...], Grid]:
        return tuple(self), self.grid

    @classmethod
    def tree_unflatten(cls, grid: Grid, maps: Iterable[Any]) -> Self:
        return cls(maps, grid)


def stated_grid(strides: Sequence[int] | None, offset: float | None, default: Grid = Grid()) -> Grid:
    """The grid of a public function's `strides` and `point_offset` arguments."""
    if strides is not None:
        check_strides(strides, "strides")
        default = default._replace(strides=tuple(map(int, strides)))
    return default if offset is None else default._replace(offset=float(offset))


def grid_of(outputs: HeadOutputs, strides: Sequence[int] | None, offset: float | None) -> Grid:
    """The grid of `outputs`: as stated, or else as they remember it. Maps that do not fit it are refused."""
    remembered = next((maps.grid for maps in outputs if isinstance(maps, Levels)), None)
    grid = stated_grid(strides, offset, remembered or Grid())
    if remembered:
        require(
            grid == remembered,
            f"These outputs come from a model with the strides {remembered.strides} and the point offset "
            f"{remembered.offset:g}, not {grid.strides} and {grid.offset:g}. Leave out strides and "
            "point_offset, which are then taken from the outputs.",
        )
    shapes = level_shapes(outputs)
    require(
        len(shapes) == len(grid.strides) and of_one_image(shapes, grid.strides),
        f"The outputs have {len(shapes)} levels of the sizes {shapes}, which do not fit the strides "
        f"{grid.strides}. Pass the strides of these maps, such as strides=model.config.strides.",
    )
    return grid


def level_shapes(outputs: HeadOutputs) -> LevelShapes:
    return [level.shape[-3:-1] for level in outputs.cls_logits]


def of_one_image(shapes: LevelShapes, strides: Sequence[int]) -> bool:
    """Whether some image size gives these shapes, divided by the strides and rounded either way."""
    cells, steps = np.array(shapes), np.array(strides)[:, None]
    return bool((((cells - 1) * steps).max(axis=0) < ((cells + 1) * steps).min(axis=0)).all())
