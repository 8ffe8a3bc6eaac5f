"""The inputs that both sides of a comparison get. It needs NumPy alone."""

import numpy as np

HEIGHT, WIDTH, CLASSES, BATCH = 800, 1344, 80, 2
STRIDES = (8, 16, 32, 64, 128)
FULL_SIZE = HEIGHT, WIDTH
TYPICAL_BOXES = 7
"""COCO's mean per image."""
FIRST_RATE = 1e-5
"""The recipe's first learning rate. The full one diverges on random weights."""


def images(batch: int, shape: tuple[int, int] = FULL_SIZE) -> np.ndarray:
    """Noise, as (batch, height, width, 3) bytes."""
    return np.random.default_rng(0).integers(0, 256, (batch, *shape, 3), np.uint8)


def normalized_square() -> np.ndarray:
    """A transformer's input of 32 x 32 patches."""
    return np.random.default_rng(0).standard_normal((1, 448, 448, 3), np.float32)


def ground_truth(batch: int, count: int, shape: tuple[int, int] = FULL_SIZE) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and labels. The sides are log-uniform from 3% to 60% of the image's."""
    rng, extent = np.random.default_rng(0), np.array(shape[::-1])
    size = np.exp(rng.uniform(np.log(0.03), np.log(0.6), (batch, count, 2))) * extent
    corner = rng.random(size.shape) * (extent - size)
    boxes = np.concatenate([corner, corner + size], -1).astype(np.float32)
    return boxes, rng.integers(0, CLASSES, (batch, count), np.int32)


def head_outputs(batch: int, class_logit: float = -3.9) -> tuple[list[np.ndarray], ...]:
    """NHWC class logits, distances and objectness logits, near their initial values."""
    rng = np.random.default_rng(0)

    def noise(channels: int, mean: float, stride: int) -> np.ndarray:
        shape = batch, -(-HEIGHT // stride), -(-WIDTH // stride), channels
        return mean + 0.3 * rng.standard_normal(shape, np.float32)

    return (
        [noise(CLASSES, class_logit, stride) for stride in STRIDES],
        [noise(4, 4, stride) * stride for stride in STRIDES],
        [noise(1, 0, stride) for stride in STRIDES],
    )
