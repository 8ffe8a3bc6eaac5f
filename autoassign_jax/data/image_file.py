"""The image file behind a sample, and the rule that squares its pixels with the annotated size."""

import dataclasses
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
from jaxtyping import UInt8

from autoassign_jax.data.images import Header, decode_image, read_header, read_image_bytes
from autoassign_jax.errors import InputError


@dataclasses.dataclass(frozen=True, slots=True)
class ImageFile:
    """A sample's `read_image`: it returns exactly `height` x `width` pixels, or raises `InputError`."""

    path: str
    height: int
    width: int
    fault: str = ""
    """Why the file cannot be used, where that was clear when the data set was opened."""

    def __call__(self) -> UInt8[np.ndarray, "height width 3"]:
        if self.fault:
            raise InputError(f"Cannot read the image {self.path}: {self.fault}")
        data = read_image_bytes(Path(self.path))
        fit = self.fit(read_header(data, name=self.path))
        pixels = decode_image(data, name=self.path, upright=fit != "stored")
        if pixels.shape[:2] == (self.height, self.width):
            return pixels
        interpolation = cv2.INTER_AREA if pixels.shape[1] > self.width else cv2.INTER_LINEAR
        return cv2.resize(pixels, (self.width, self.height), interpolation=interpolation)

    def fit(self, header: Header) -> Literal["upright", "stored", "resized"]:
        """Which view of the image the boxes were drawn on, going by the annotated size."""
        height, width = header.size
        if (height, width) == (self.height, self.width):
            return "upright"
        if header.stored_size == (self.height, self.width):
            return "stored"
        # The same ratio, up to a rounding of one pixel in the smaller of the two sizes.
        if abs(height * self.width - width * self.height) <= max(height, width, self.height, self.width):
            return "resized"
        raise InputError(
            f"Cannot read the image {self.path}: it is {width}x{height} but was annotated as "
            f"{self.width}x{self.height}, so its boxes would not fit. Restore the image that was labelled, "
            "or correct the annotation."
        )


def cause_of(error: InputError, path: str) -> str:
    """An image's error message without the opening that names the file."""
    return str(error).removeprefix(f"Cannot read the image {path}: ")
