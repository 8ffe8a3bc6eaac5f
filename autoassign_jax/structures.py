"""The pytrees that the parts of the package hand to each other."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

Features = Float[np.ndarray, "rows columns channels"]


class Extract(NamedTuple):
    """From images of any sizes to what a frozen backbone gives for them."""

    compute: Callable[[Sequence[UInt8[np.ndarray, "_ _ 3"]]], list[Features]]
    batch_size: int


class HeadOutputs(NamedTuple):
    """The network's predictions. Each field is a tuple with an NHWC map for each level, finest first.

    Attributes:
        cls_logits: The logit of each class.
        box_distances: The pixels from the point to the left, top, right and bottom edge of its box.
        objectness_logits: The logit that the point lies on an object.

    Example:
        >>> model = build_model(load_config("quickstart"), ["cat", "dog"])
        >>> [x.shape for x in jax.eval_shape(model, jnp.zeros((1, 128, 128, 3))).cls_logits[:2]]
        [(1, 16, 16, 2), (1, 8, 8, 2)]
    """

    cls_logits: tuple[Float[Array, "batch _h _w classes"], ...]
    box_distances: tuple[Float[Array, "batch _h _w 4"], ...]
    objectness_logits: tuple[Float[Array, "batch _h _w 1"], ...]


class CenterPrior(NamedTuple):
    """Each class's Gaussian over a box, as (x, y) and in strides.

    Attributes:
        mean: Its offset from the box's centre.
        sigma: Its width.

    Example:
        >>> prior = CenterPrior(mean=jnp.zeros((80, 2)), sigma=jnp.ones((80, 2)))  # as training starts
    """

    mean: Float[Array, "classes 2"]
    sigma: Float[Array, "classes 2"]


class Targets(NamedTuple):
    """The ground truth of a batch, padded to one number of boxes.

    Attributes:
        boxes: x1, y1, x2, y2 in the pixels of the network's input.
        labels: The class of each box, counted from 0.
        valid: Which slots hold a box. The others are ignored, wherever they are and whatever they hold.

    Example:
        >>> boxes = np.float32([[[8, 8, 40, 24], [0, 0, 0, 0]]])  # one image, one box and one empty slot
        >>> targets = Targets(boxes, labels=np.array([[2, 0]]), valid=np.array([[True, False]]))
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

    Example:
        >>> Losses(pos=1.0, neg=0.5, center=0.25).total
        1.75
    """

    pos: Float[Array, ""]
    neg: Float[Array, ""]
    center: Float[Array, ""]

    @property
    def total(self) -> Float[Array, ""]:
        """What training minimises."""
        return self.pos + self.neg + self.center


class Normalizers(NamedTuple):
    """What the terms of a loss are divided by. Those of the parts of a batch add up to those of the whole.

    Attributes:
        boxes: The number of boxes.
        prior_mass: The sum of the centre prior over all boxes and points.
        images: The number of images.

    Example:
        >>> jax.tree.map(lambda a, b: a + b, Normalizers(3, 9.5, 2), Normalizers(1, 2.5, 2))
        Normalizers(boxes=4, prior_mass=12.0, images=4)
    """

    boxes: Float[Array, ""]
    prior_mass: Float[Array, ""]
    images: Float[Array, ""]


class Detections(NamedTuple):
    """A fixed number of detections for each image, best first, as `decode` gives them.

    Attributes:
        boxes: x1, y1, x2, y2 in the pixels of the network's input.
        scores: From 0 to 1.
        labels: The class of each box.
        valid: Which slots hold a detection. The others hold zeros.

    Example:
        >>> found = Detections(np.ones((2, 4)), np.array([0.9, 0]), np.array([3, 0]), np.array([True, False]))
        >>> found.labels[found.valid]
        array([3])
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

    Example:
        >>> boxes, scores, labels = Detector.load("runs/quickstart").predict(np.zeros((96, 96, 3), np.uint8))
        >>> confident = boxes[scores >= 0.5]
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


class Batch(NamedTuple):
    """Resized RGB images, padded at the bottom and right to one shape, with their ground truth."""

    images: UInt8[Array | np.ndarray, "batch height width 3"]
    image_sizes: Int[Array | np.ndarray, "batch 2"]
    """The height and width before padding."""
    targets: Targets
    indices: Int[Array | np.ndarray, " batch"]
    """Each image's place among those that are trained on."""
    features: Float[Array | np.ndarray, "batch rows columns channels"] | None = None
    """What a frozen backbone gives for the images, where training has cached that."""
