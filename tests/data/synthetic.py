"""Small data sets held in memory, for tests of what comes after the readers."""

import numpy as np

from autoassign_jax import Dataset, Sample


def make_sample(height=48, width=64, boxes=((8, 8, 24, 24),), **fields):
    """A black picture with its boxes painted white. `fields` replace those of the sample."""
    boxes = np.array(boxes, np.float64).reshape(-1, 4)

    def paint():
        image = np.zeros((height, width, 3), np.uint8)
        for left, top, right, bottom in boxes.clip(0).astype(int):
            image[top:bottom, left:right] = 255
        return image

    defaults = {
        "name": "picture.png",
        "image_id": 1,
        "labels": np.arange(len(boxes)) % 3,
        "crowd": np.zeros(len(boxes), bool),
        "areas": (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]),
        "read_image": paint,
    }
    return Sample(height=height, width=width, boxes=boxes, **(defaults | fields))


def make_dataset(samples, category_ids=(1, 2, 3)):
    return Dataset(samples=list(samples), class_names=("a", "b", "c"), category_ids=category_ids)
