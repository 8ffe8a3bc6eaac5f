"""The pytrees that the parts of the package hand to each other."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Real, UInt8

from autoassign_jax.errors import require
from autoassign_jax.geometry import Grid, LevelShapes, Points, assumed_grid, fit_strides

Scalar = Float[Array, ""]
Features = Float[np.ndarray, "rows columns channels"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadOutputs:
    """The network's predictions, as a tuple of NHWC maps for each field, with the grid of their points.

    It is a pytree whose `grid` is static, so `jit`, `grad`, `jax.tree.map` and `dataclasses.replace` keep it.

    Attributes:
        cls_logits: The logit of each class: a (batch, height, width, classes) map per level, finest first.
        box_distances: The pixels from the point to the left, top, right and bottom edge of its box.
        objectness_logits: The logit that the point lies on an object, in one channel.
        grid: Where the points lie. Without one, AutoAssign's is assumed, with a warning.
        points: The `x`, `y` and `stride` of every point of all levels, in one list.
        boxes: The box that each of those points predicts, as a (batch, points, 4) array.
        scores: Their scores, as a (batch, points, classes) array.
    """

    cls_logits: tuple[Float[Array, "*batch _h _w classes"], ...]
    box_distances: tuple[Float[Array, "*batch _h _w 4"], ...]
    objectness_logits: tuple[Float[Array, "*batch _h _w 1"], ...]
    grid: Grid = dataclasses.field(default_factory=assumed_grid, kw_only=True, metadata={"static": True})

    @property
    def level_shapes(self) -> LevelShapes:
        """The height and width of each level. Maps that do not fit the grid are refused."""
        shapes = [level.shape[-3:-1] for level in self.cls_logits]
        require(
            fit_strides(shapes, self.grid.strides),
            f"The outputs have {len(shapes)} levels of the sizes {shapes}, which do not fit the strides "
            f"{self.grid.strides}. Build them with their own grid: HeadOutputs(..., grid=model.grid).",
        )
        for maps in (self.box_distances, self.objectness_logits):
            others = [level.shape[-3:-1] for level in maps]
            require(others == shapes, f"The outputs' fields have levels of other sizes: {shapes}, {others}.")
        return shapes

    @property
    def points(self) -> Points:
        """The `x`, `y` and `stride` of every point, in pixels: finest level first, and row by row."""
        return self.grid.points(self.level_shapes)

    @property
    def boxes(self) -> Float[Array, "*batch points 4"]:
        """The box that each of the `points` predicts, as x1, y1, x2, y2. It is not clipped to the image."""
        points = self.points
        left, top, right, bottom = jnp.unstack(_joined(self.box_distances), axis=-1)
        x, y = jnp.broadcast_to(points.x, left.shape), jnp.broadcast_to(points.y, top.shape)
        return jnp.stack([x - left, y - top, x + right, y + bottom], axis=-1)

    @property
    def scores(self) -> Float[Array, "*batch points classes"]:
        """sigmoid(class) * sigmoid(objectness), at each of the `points`."""
        return jax.nn.sigmoid(_joined(self.cls_logits)) * jax.nn.sigmoid(_joined(self.objectness_logits))


def _joined(maps: Sequence[Float[Array, "*batch _h _w channels"]]) -> Float[Array, "*batch points channels"]:
    rows = [jax.lax.collapse(jnp.asarray(x), x.ndim - 3, x.ndim - 1) for x in maps]
    return jnp.concatenate(rows, axis=-2, dtype=jnp.float32)


class CenterPrior(NamedTuple):
    """Each class's Gaussian over a box, as (x, y) and in strides.

    Attributes:
        mean: Its offset from the box's centre, as a (classes, 2) array.
        sigma: Its width, in the same shape.
    """

    mean: Float[Array, "*classes 2"]
    sigma: Float[Array, "*classes 2"]

    def of_class(self, label: Int[Array, ""]) -> Self:
        return self._replace(mean=self.mean[label], sigma=self.sigma[label])


class Targets(NamedTuple):
    """The ground truth of a batch, padded to one number of boxes.

    Attributes:
        boxes: x1, y1, x2, y2 in the pixels of the network's input, as a (batch, slots, 4) array.
        labels: The class of each box, from 0. That it is below the number of classes is not checked.
        valid: Which slots hold a box. The others are ignored, wherever they are and whatever they hold.
    """

    boxes: Float[Array | np.ndarray, "*batch boxes 4"]
    labels: Int[Array | np.ndarray, "*batch boxes"]
    valid: Bool[Array | np.ndarray, "*batch boxes"]


class Losses(NamedTuple):
    """The three terms of AutoAssign's loss, with their weights applied.

    Attributes:
        pos: What the boxes cost.
        neg: What the points cost as background.
        center: The term that keeps the centre prior from collapsing.
        total: Their sum, which training minimises.
    """

    pos: Scalar
    neg: Scalar
    center: Scalar

    @property
    def total(self) -> Scalar:
        """What training minimises."""
        return self.pos + self.neg + self.center


class Normalizers(NamedTuple):
    """What the terms of a loss are divided by. Those of the parts of a batch add up to those of the whole.

    Attributes:
        boxes: The number of boxes.
        prior_mass: The sum of the centre prior over all boxes and points.
        images: The number of images.
    """

    boxes: Scalar
    prior_mass: Scalar
    images: Scalar


class Detections(NamedTuple):
    """A fixed number of detections for each image, best first, as `decode` gives them.

    Attributes:
        boxes: x1, y1, x2, y2 in the pixels of the network's input, as a (batch, slots, 4) array.
        scores: From 0 to 1.
        labels: The class of each box.
        valid: Which slots hold a detection. The others hold zeros.
    """

    boxes: Float[Array, "*batch detections 4"]
    scores: Float[Array, "*batch detections"]
    labels: Int[Array, "*batch detections"]
    valid: Bool[Array, "*batch detections"]


class Prediction(NamedTuple):
    """The detections of one image, best first, as NumPy arrays without padding.

    Attributes:
        boxes: x1, y1, x2, y2 in the original image's pixels.
        scores: From 0 to 1.
        labels: Indices into the detector's `class_names` and `category_ids`.
    """

    boxes: Float[np.ndarray, "detections 4"]
    scores: Float[np.ndarray, " detections"]
    labels: Int[np.ndarray, " detections"]

    def to_supervision(self, class_names: Sequence[str] | None = None) -> Any:
        """The same detections for the `supervision` library, which draws, counts and tracks them.

        Args:
            class_names: The detector's, so that each detection also has its `class_name`.

        Returns:
            A `supervision.Detections`. The library must be installed.

        Example:
            >>> found = Prediction(np.float32([[8, 8, 40, 24]]), np.float32([0.9]), np.int32([1]))
            >>> found.to_supervision().area
            array([512.], dtype=float32)
        """
        import supervision

        data: dict[str, Any] = (
            {} if class_names is None else {"class_name": np.array(class_names)[self.labels]}
        )
        return supervision.Detections(self.boxes, confidence=self.scores, class_id=self.labels, data=data)


class WithFeatures(NamedTuple):
    """Images that come with what a frozen backbone gives for them. The network takes them like any others."""

    pixels: Real[Array | np.ndarray, "batch height width 3"]
    features: Float[Array | np.ndarray, "batch rows columns channels"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape


class Batch(NamedTuple):
    """Resized RGB images, padded at the bottom and right to one shape, with their ground truth."""

    images: UInt8[Array | np.ndarray, "batch height width 3"] | WithFeatures
    image_sizes: Int[Array | np.ndarray, "batch 2"]
    """The height and width before padding."""
    targets: Targets
    indices: Int[Array | np.ndarray, " batch"]
    """Each image's place among those that are trained on."""

    @classmethod
    def abstract(cls, batch_size: int, shape: Sequence[int], boxes: int) -> Self:
        """The shapes and dtypes alone, for images padded to `shape` with `boxes` slots each."""

        def rows(dtype: Any, *rest: int) -> Any:
            return jax.ShapeDtypeStruct((batch_size, *rest), dtype)

        targets = Targets(rows(np.float32, boxes, 4), rows(np.int32, boxes), rows(bool, boxes))
        return cls(rows(np.uint8, *shape, 3), rows(np.int32, 2), targets, rows(np.int32))
