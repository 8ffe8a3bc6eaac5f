"""A trained model with all that it takes to use it: class names, image size and decoding."""

import contextlib
import itertools
import numbers
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

import numpy as np
from jaxtyping import UInt8

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.method import DecodeConfig, LossConfig
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.augment import plain_example, resized
from autoassign_jax.data.dataset import Sample
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.resize import batch_shape, pad_batch, resized_size
from autoassign_jax.errors import require
from autoassign_jax.inference.live import Camera
from autoassign_jax.inference.network import Network, head_outputs
from autoassign_jax.inference.predictor import Outcome, Predictor
from autoassign_jax.inference.selection import DEFAULT_MIN_SCORE, at_least, checked_count, checked_min_score
from autoassign_jax.inference.sources import AnyImage, images_in, open_video, pixels_of
from autoassign_jax.losses.assignment import Assignment, assign
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.structures import Prediction, Targets
from autoassign_jax.weights.folder import Training, write_folder
from autoassign_jax.weights.load import read_detector


class _Options(TypedDict, total=False):
    min_score: float | None
    classes: Sequence[str] | None
    tile: int | None
    max_detections: int | None


class Detector:
    """Finds objects in images. Each argument is also an attribute, which may be assigned to.

    Args:
        model: The network.
        class_names: The name of each label.
        category_ids: The id that the training data gave each label. By default, the labels themselves.
        resize: The size at which the network sees an image. It should be the size that it was trained at.
        decode: The thresholds and counts of its detections.
        min_score: The least score that `predict` returns. Training stores the one with the best F1.
        training: What training noted about the model: its metrics, its config and the scale of its images.

    Example:
        >>> config = load_config("quickstart")
        >>> model = build_model(config, ["cat", "dog"])
        >>> detector = Detector(model, ["cat", "dog"], resize=config.data.resize, decode=config.decode)
    """

    def __init__(
        self,
        model: AutoAssign,
        class_names: Sequence[str],
        *,
        category_ids: Sequence[int | str] | None = None,
        resize: ResizeConfig = ResizeConfig(),
        decode: DecodeConfig = DecodeConfig(),
        min_score: float = DEFAULT_MIN_SCORE,
        training: Training | None = None,
    ) -> None:
        classes = model.config.num_classes
        self.model = model
        self.class_names = tuple(class_names)
        self.category_ids = tuple(range(classes) if category_ids is None else category_ids)
        self.resize = resize
        self.decode = decode
        self.min_score = checked_min_score(min_score)
        self.training = training
        for field, values in (("class_names", self.class_names), ("category_ids", self.category_ids)):
            require(len(values) == classes, f"The model has {classes} classes, but {len(values)} {field}.")

    def __setattr__(self, name: str, value: Any) -> None:
        """A section of a shipped config may leave fields to the data, and a detector has none."""
        super().__setattr__(name, without_auto(value) if name in ("resize", "decode") else value)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, config: Config | ModelConfig | None = None) -> Self:
        """Load a trained detector.

        Args:
            path: A run folder, a saved model, an mmdetection `.pth` file, or a saved model's name on the
                Hugging Face hub. "coco" is mmdetection's published model, which is downloaded once. An
                exported `.onnx` file runs in onnxruntime, and can only predict and be evaluated.
            config: Brings the code of a custom backbone, and sets the `dtype`, `convolution` and
                `matmul_precision` to use.

        Example:
            >>> Detector.load("runs/quickstart").class_names
            ('circle', 'square', 'triangle')
        """
        if os.fspath(path).lower().endswith(".onnx"):
            from autoassign_jax.inference.onnx import OnnxDetector  # which is built on this class

            return OnnxDetector(path)  # type: ignore[return-value]
        return cls(**read_detector(path, config))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder that `load` reads, with a model card.

        Args:
            path: A new or empty folder, or a saved model to replace.
        """
        write_folder(path, vars(self))

    @overload
    def predict(
        self, images: list[Any] | tuple[Any, ...], **options: Unpack[_Options]
    ) -> list[Prediction]: ...
    @overload
    def predict(self, images: AnyImage, **options: Unpack[_Options]) -> Prediction: ...
    def predict(  # type: ignore[misc]
        self,
        images: Any,
        *,
        min_score: float | None = None,
        classes: Sequence[str] | None = None,
        tile: int | None = None,
        max_detections: int | None = None,
    ) -> Prediction | list[Prediction]:
        """Find the objects in one image, or in each of a list or a folder.

        Args:
            images: A path, the bytes of a file, a PIL image or an RGB array of shape (height, width, 3); or a
                list of them; or a folder, whose images are taken by name, before those of its subfolders.
            min_score: Leave out the detections that score less. By default it is `detector.min_score`, the
                best value that training found. 0 also gives the weak detections, which mAP needs.
            classes: The names of the classes to look for. By default, all.
            tile: Search overlapping tiles with this side in pixels, or with 0 none. By default it is
                `decode.tile`, and without that an image is tiled if its objects would vanish in the resize.
            max_detections: Keep only so many in an image, or with a given `tile` in a tile. By default all
                that reach the threshold are kept.

        Returns:
            The image's detections, best first and in its own pixels. For a list or a folder, a list of those.

        Example:
            >>> detector, image = Detector.load("runs/quickstart"), generate_scenes(1, seed=7)[0].image
            >>> boxes, scores, labels = detector.predict(image)
            >>> names = [detector.class_names[label] for label in labels]
        """
        if _is_folder(images):
            images = images_in(_expanded(images))
        is_one = not isinstance(images, list | tuple)
        listed = [images] if is_one else images
        least = self._threshold(min_score)
        predictor = Predictor(
            self, min_score=least, classes=classes, tile=tile, max_detections=max_detections
        )
        found = list(_predictions(predictor.each(listed, pixels_of, workers=int(len(listed) > 1)), least))
        return found[0] if is_one else found

    def stream(
        self,
        frames: Iterable[AnyImage] | str | os.PathLike[str] | int,
        *,
        every: int = 1,
        min_score: float | None = None,
        classes: Sequence[str] | None = None,
        tile: int | None = None,
        max_detections: int | None = None,
    ) -> Iterator[Prediction]:
        """Find the objects in each of any number of frames, such as those of a video or a camera.

        While the network works on one frame, a thread takes the next from `frames`, and no more. A
        camera or a live stream never falls behind: it skips to its newest frame.

        Args:
            frames: Any iterable of what `predict` takes as an image, which may be endless. Or the path of a
                video file or a folder, a stream's address, or a camera's number.
            every: Take only the first of so many frames.
            min_score, classes, tile, max_detections: As for `predict`.

        Returns:
            An iterator with the prediction of each frame that is taken, in order.

        Example:
            >>> frames = (scene.image for scene in generate_scenes(3, seed=7))
            >>> len([prediction.boxes for prediction in Detector.load("runs/quickstart").stream(frames)])
            3
        """
        least = self._threshold(min_score)
        predictor = Predictor(
            self, min_score=least, classes=classes, tile=tile, max_detections=max_detections
        )
        images, is_live = _frames_of(frames, checked_count(every, "--every"))
        # A live frame that was read ahead would be old by its turn.
        return _predictions(
            predictor.each(images, _own_pixels, workers=int(not is_live), one_by_one=True), least
        )

    def _network(self, config: DecodeConfig, **options: Any) -> Network:
        """What a `Predictor` calls."""
        return Network(self.model, self.resize, config, **options)

    def _threshold(self, min_score: float | None) -> float:
        return checked_min_score(self.min_score if min_score is None else min_score)

    def assign(
        self, sample: Sample, config: LossConfig = LossConfig()
    ) -> tuple[UInt8[np.ndarray, "height width 3"], Assignment]:
        """How the loss would weigh the points of a labelled image, for each of its boxes.

        Args:
            sample: The image and its boxes.
            config: The constants of the loss. With `method=dw_loss`, the weights are DW's.

        Returns:
            The image at the network's size, and its assignment. `draw_assignment` takes both.

        Example:
            >>> image, assignment = Detector.load("runs/quickstart").assign(generate_scenes(1, seed=7)[0])
            >>> len(assignment.positive_weights)  # one map for each level
            5
        """
        require(
            np.all(sample.labels < len(self.class_names)),
            f"{sample.name!r} has a class beyond the model's {len(self.class_names)}. "
            "Take a sample with the classes that the model was trained on.",
        )
        size = resized_size(sample.height, sample.width, self.resize)
        image, boxes, labels = resized(plain_example(sample), size)
        outputs = head_outputs(self.model, *pad_batch([image], batch_shape(size, self.resize), batch_size=1))
        targets = Targets(boxes[None].astype(np.float32), labels[None], np.ones((1, len(labels)), bool))
        return image, assign(outputs, self.model.prior, targets, config)


def _frames_of(source: Any, every: int) -> tuple[Iterable[AnyImage], bool]:
    """The frames of what `stream` takes, and whether they are live."""
    if _is_folder(source):
        return images_in(_expanded(source))[::every], False
    is_camera = isinstance(source, numbers.Integral) and not isinstance(source, bool)
    if is_camera or isinstance(source, str | os.PathLike):
        video = Camera(int(source), every=every) if is_camera else open_video(_expanded(source), every=every)
        return (pixels for pixels, _ in video), video.is_live
    is_one_image = isinstance(source, bytes) or getattr(source, "shape", ())[2:] == (3,)
    require(
        isinstance(source, Iterable) and not is_one_image,
        "stream takes an iterable of images, a video file, a folder, an address or a camera's number. For "
        "one image, use predict.",
    )
    return itertools.islice(source, 0, None, every), False


def _predictions(
    outcomes: Generator[tuple[Any, Outcome], None, None], min_score: float
) -> Iterator[Prediction]:
    with contextlib.closing(outcomes):
        for _, outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            prediction = outcome.prediction
            del _, outcome  # the image, before the next is read
            yield at_least(prediction, min_score)


def _own_pixels(frame: AnyImage) -> Pixels:
    """A camera may fill its array with the next frame while tiles are still cut from this one."""
    return pixels_of(frame.copy() if isinstance(frame, np.ndarray) else frame)


def _expanded(path: Any) -> str:
    return os.path.expanduser(path)  # noqa: PTH111


def _is_folder(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isdir(_expanded(value))  # noqa: PTH112
