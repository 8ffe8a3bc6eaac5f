"""An exported ONNX file as a detector. onnxruntime takes the network's place, and all else stays the same."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Bool

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.prefetch import usable_cores
from autoassign_jax.data.resize import Shape, pad_batch, resize_to, resized_size, scaled_size
from autoassign_jax.errors import InputError, require
from autoassign_jax.inference.detector import Detector
from autoassign_jax.inference.network import Input, in_own_pixels
from autoassign_jax.inference.selection import DEFAULT_MIN_SCORE, selected
from autoassign_jax.remote import local_copy, place
from autoassign_jax.structures import Detections, Prediction
from autoassign_jax.weights.folder import exported_fields

logger = logging.getLogger(__name__)

INPUT_NAMES = ("images", "image_sizes")

Feed = dict[str, np.ndarray]


class OnnxDetector(Detector):
    """What `Detector.load` gives for an .onnx file. Its input's shape and its decoding are fixed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = place(path)
        require(self._path.is_file(), f"There is no file {self._path}. `autoassign export` writes one.")
        with local_copy(self._path) as file:
            self._session = _open(file)
        try:
            vars(self).update(exported_fields(self._session.get_modelmeta().custom_metadata_map))
        except InputError as error:
            raise InputError(f"Cannot load {self._path}: {error}") from None
        self._fixed = self.decode

    @property
    def model(self) -> NoReturn:  # type: ignore[override]
        raise InputError(
            f"{self._path} is an ONNX file, which can only predict and be scored. Give the run or the saved "
            "model that it was exported from."
        )

    def save(self, path: str | os.PathLike[str]) -> NoReturn:
        raise InputError(f"{self._path} is an ONNX file, and no model to save. Copy the file itself.")

    def _network(self, config: DecodeConfig, *, keeps_from: float, **_: Any) -> "OnnxNetwork":  # type: ignore[override]
        fixed, free = self._fixed, {"tile", "candidates_per_level", "max_detections"}
        changed = [
            name for name, value in vars(fixed).items() if name not in free and getattr(config, name) != value
        ]
        changed += ["max_detections"] * (config.max_detections > fixed.max_detections)
        require(
            not changed,
            f"The decoding of {self._path} is fixed, and with it decode.{' and '.join(changed)}. Set that on "
            "the model that it was exported from, and export it again.",
        )
        return OnnxNetwork(self._session, self.resize, config.max_detections, keeps_from)


class OnnxNetwork:
    """As `Network`. An image that the file's input cannot hold at its usual size is shrunk to fit."""

    def __init__(self, session: Any, resize: ResizeConfig, max_detections: int, keeps_from: float) -> None:
        self._session, self._resize = session, resize
        self._max_detections, self._keeps_from = max_detections, keeps_from
        batch, height, width, _ = session.get_inputs()[0].shape
        self.batch_size, self._shape = batch if isinstance(batch, int) else 1, (height, width)

    def prepare(self, image: Pixels) -> Input:
        return Input(image, _fitted(image, self._resize, self._shape))

    def __call__(self, inputs: Sequence[Input], wanted: Bool[np.ndarray, " classes"]) -> list[Prediction]:
        predictions = []
        for start in range(0, len(inputs), self.batch_size):
            batch = inputs[start : start + self.batch_size]
            feed = feed_of([resized for _, resized in batch], self._shape, self.batch_size)
            rows = zip(*self._session.run(Detections._fields, feed), strict=True)
            for own, row in zip(batch, rows, strict=False):
                detections = Detections(*row)
                self._warn_if_full(detections)
                found = in_own_pixels(detections, own)
                predictions.append(
                    selected(found, np.flatnonzero(wanted[found.labels])[: self._max_detections])
                )
        return predictions

    def _warn_if_full(self, detections: Detections) -> None:
        if detections.scores[-1] >= max(self._keeps_from, DEFAULT_MIN_SCORE):
            self._keeps_from = math.inf
            logger.warning(
                "An image has more objects than the %d that this ONNX file holds. Use --tile, or export it "
                "again with a higher --max-detections.",
                len(detections.scores),
            )


def _fitted(image: Pixels, resize: ResizeConfig, shape: Shape) -> Pixels:
    """The image at its usual size, or smaller if `shape` cannot hold that."""
    size = image.shape[0], image.shape[1]
    usual = resized_size(*size, resize)
    fits = usual[0] <= shape[0] and usual[1] <= shape[1]
    return resize_to(image, usual if fits else scaled_size(size, min(shape[0] / size[0], shape[1] / size[1])))


def feed_of(images: Sequence[Pixels], shape: Shape, batch_size: int) -> Feed:
    return dict(zip(INPUT_NAMES, pad_batch(images, shape, batch_size), strict=True))


def _open(file: Path) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError(f"{file} needs another package: pip install onnxruntime") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()  # or it starts one for each core that a container lacks
    try:
        return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no common class
        raise InputError(
            f"Cannot load {file}: it is damaged, or no ONNX file. Copy or export it again. "
            f"onnxruntime says: {error}"
        ) from None
