"""Where an image has specks that shrinking would wipe out. It costs no pass through the network."""

from typing import NamedTuple, Self

import cv2
import numpy as np
from jaxtyping import Float, Int, UInt8

from autoassign_jax.data.resize import scaled_size

CELL = 8
"""The side of a cell in the network's pixels. Noise and fine texture average out over it."""
_SURROUNDINGS = 15
"""The side in cells of a median filter, which removes small objects and keeps the edges of large ones."""
_BLANK = 2
"""The contrast in grey levels that rounding and compression leave on an even surface."""
_EXPLAINED = 0.1
"""The weight of the contrast within an object that is already found."""


class Detail(NamedTuple):
    """By how many grey levels each cell of an image differs from its surroundings."""

    contrast: Float[np.ndarray, "rows columns"]
    size: Int[np.ndarray, "2"]
    """The image's width and height."""

    @classmethod
    def of(cls, image: UInt8[np.ndarray, "height width 3"], scale: float) -> Self:
        """The detail that the network sees if the image is resized by `scale`."""
        height, width, _ = image.shape
        rows, columns = scaled_size((height, width), scale / CELL)
        cells = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_AREA)
        contrast = cv2.absdiff(cells, cv2.medianBlur(cells, _SURROUNDINGS)).max(axis=2)
        return cls(contrast.astype(np.float32), np.array([width, height]))

    def is_blank(self, window: Int[np.ndarray, "4"]) -> bool:
        return bool(self.contrast[self._cells(window)].max() <= _BLANK)

    def likeliest_windows(
        self, sides: Int[np.ndarray, "2"], found: Float[np.ndarray, "boxes 4"], count: int
    ) -> Int[np.ndarray, "_windows 4"]:
        """Up to `count` windows of this width and height, around the starkest specks that `found` leaves."""
        weights = np.ones_like(self.contrast)
        for box in found:
            weights[self._cells(box)] = _EXPLAINED
        left = weights * self.contrast
        windows: list[np.ndarray] = []
        while len(windows) < count and left.max() > _BLANK:
            cell = np.array(np.unravel_index(left.argmax(), left.shape))
            centre = ((cell + 0.5) / left.shape)[::-1] * self.size
            windows.append(windows_around(centre[None], sides, self.size)[0])
            left[self._cells(windows[-1])] = 0
        return np.array(windows, int).reshape(-1, 4)

    def _cells(self, box: np.ndarray) -> tuple[slice, slice]:
        low, high = box.reshape(2, 2) / self.size * self.contrast.shape[::-1]
        (left, top), (right, bottom) = np.floor(low).astype(int), np.ceil(high).astype(int)
        return slice(top, bottom), slice(left, right)


def windows_around(
    centres: Float[np.ndarray, "windows 2"], sides: Int[np.ndarray, "2"], size: Int[np.ndarray, "2"]
) -> Int[np.ndarray, "windows 4"]:
    """Windows of this width and height, as near these centres as an image of `size` allows."""
    corners = np.clip(centres - sides / 2, 0, size - sides).astype(int)
    return np.hstack([corners, corners + sides])
