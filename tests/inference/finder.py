"""A stand-in for the network whose right answer is known: it finds the one red, green or blue rectangle."""

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from autoassign_jax import CenterPrior, Dataset, Detector, Grid, HeadOutputs, ModelConfig, ResizeConfig
from autoassign_jax.weights.folder import Training
from tests.data.synthetic import make_sample

COLOURS = ("red", "green", "blue")
RESIZE = ResizeConfig(short_side=96, long_side=160)
GRID = Grid((8, 16, 32))
"""What `finetune_auto` chooses for most data. Code that assumes the default grid fails on it."""
GRIDS = {
    "finetune_auto": GRID,
    "finetune_auto for tiny and huge objects": Grid((4, 8, 16, 32, 64)),
    "autoassign_1x": Grid(),
    "DW": Grid(offset=0.5),
}


class Finder(nnx.Module):
    """Every point predicts the rectangle, with a score that follows its brightness."""

    def __init__(self, classes=3, grid=GRID):
        self.config = ModelConfig(num_classes=classes, strides=grid.strides, point_offset=grid.offset)
        self.gain = nnx.Param(np.float32(10))
        self.prior = nnx.data(CenterPrior(np.zeros((classes, 2), "f4"), np.ones((classes, 2), "f4")))

    def __call__(self, images, image_sizes):
        batch, height, width, _ = images.shape
        bright = (images > 127).any(axis=-1)
        rows, columns = bright.any(axis=2), bright.any(axis=1)
        right, bottom = width - columns[:, ::-1].argmax(1), height - rows[:, ::-1].argmax(1)
        box = jnp.stack([columns.argmax(1), rows.argmax(1), right, bottom], axis=-1)[:, None, None]
        logits = self.gain[...] * (images.max(axis=(1, 2), keepdims=True) / 255 - 0.5)
        levels, grid = [], Grid(self.config.strides, self.config.point_offset)
        for stride in grid.strides:
            shape = -(-height // stride), -(-width // stride)
            y, x = (np.indices(shape) + grid.offset) * stride
            distances = (box - np.stack([x, y, x, y], axis=-1)[None]) * np.float32([[[[-1, -1, 1, 1]]]])
            levels.append(
                (jnp.broadcast_to(logits, (batch, *shape, 3)), distances, jnp.full((batch, *shape, 1), 30.0))
            )
        return HeadOutputs(*zip(*levels, strict=True), grid=grid)


def make_detector(names=COLOURS, category_ids=(7, 3, 11), grid=GRID):
    return Detector(Finder(len(names), grid), names, category_ids=category_ids, resize=RESIZE)


def trained_at(scale, tile=None):
    detector, figures = make_detector(), {"metrics": {}, "ap_per_class": [], "max_detections": 100}
    detector.training = Training(scale=scale, step=1, images=1, config={"decode": {"tile": tile}}, **figures)
    return detector


def paint(height, width, box, label=0, brightness=255):
    image = np.zeros((height, width, 3), np.uint8)
    image[box[1] : box[3], box[0] : box[2], label] = brightness
    return image


def moving_rectangle(frames):
    return [
        paint(96, 128, (10 + 4 * number, 20, 60 + 4 * number, 70), number % 3) for number in range(frames)
    ]


def write_video(path, frames):
    """Without loss, at 10 frames a second."""
    writer = cv2.VideoWriter(
        str(path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"FFV1"), 10, frames[0].shape[1::-1]
    )
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()


def assert_same(got, wanted):
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def rectangles(sizes, names=COLOURS, category_ids=(7, 3, 11)):
    """A data set of one rectangle per image, each in another place."""
    samples = []
    for index, (height, width) in enumerate(sizes):
        box, label = (4 + index, 6, width - 10, height - 3 - index), index % 3
        image = paint(height, width, box, label)
        fields = {"name": f"{index}.png", "image_id": 100 + index, "labels": np.array([label])}
        samples.append(make_sample(height, width, [box], read_image=image.copy, **fields))
    return Dataset(samples=samples, class_names=names, category_ids=category_ids)
