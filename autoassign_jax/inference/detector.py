"""A trained model with all that it takes to use it: class names, image size and decoding."""

import collections
import os
from collections.abc import Sequence
from typing import Any, Self, overload

import jax
import numpy as np
from jaxtyping import UInt8

from autoassign_jax.config.data import AugmentConfig, DataConfig, ResizeConfig
from autoassign_jax.config.model import DecodeConfig, LossConfig, ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.data.augment import training_example
from autoassign_jax.data.dataset import Sample
from autoassign_jax.data.resize import resize_image, resized_size
from autoassign_jax.errors import require
from autoassign_jax.inference.inputs import ImageLike, as_rgb, batch_shape, pad_batch
from autoassign_jax.inference.runner import Runner, head_outputs, rescaled
from autoassign_jax.losses.assignment import Assignment, assign
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.structures import Prediction, Targets
from autoassign_jax.weights.saved import SavedModel, load_model, save_model


class Detector:
    """Finds objects in images.

    Attributes:
        model: The network.
        class_names: The name of each label.
        category_ids: The id that the training data gave each label. Without any, the labels themselves.
        resize: The size at which the network sees an image.
        decode: The thresholds and counts of its detections.
    """

    def __init__(
        self,
        model: AutoAssign,
        class_names: Sequence[str],
        *,
        category_ids: Sequence[int | str] | None = None,
        resize: ResizeConfig = ResizeConfig(),
        decode: DecodeConfig = DecodeConfig(),
    ) -> None:
        classes = model.config.num_classes
        self.model, self.resize, self.decode = model, resize, decode
        self.class_names = tuple(class_names)
        self.category_ids = tuple(range(classes) if category_ids is None else category_ids)
        for field, values in (("class_names", self.class_names), ("category_ids", self.category_ids)):
            require(len(values) == classes, f"The model has {classes} classes, but {len(values)} {field}.")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, config: Config | ModelConfig | None = None) -> Self:
        """Load a run folder, a saved model or an mmdetection `.pth`. A custom backbone needs its `config`."""
        saved = load_model(path, config=config)
        return cls(
            saved.model,
            saved.class_names,
            category_ids=saved.category_ids,
            resize=saved.resize,
            decode=saved.decode,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the folder that `load` reads."""
        save_model(
            path, SavedModel(self.model, self.class_names, self.category_ids, self.resize, self.decode)
        )

    @overload
    def predict(self, images: ImageLike) -> Prediction: ...
    @overload
    def predict(self, images: list[Any] | tuple[Any, ...]) -> list[Prediction]: ...
    def predict(self, images: Any) -> Prediction | list[Prediction]:
        """The detections of an image in its own pixels, best first; for a list of images, a list of them.

        An image is a path, a PIL image, or an array of shape (height, width, 3) in RGB.
        """
        if not isinstance(images, list | tuple):
            return self.predict([images])[0]
        runner = Runner(self.model, self.decode, jax.local_devices()[:1])
        batch_size = runner.batch_size if len(images) > 1 else 1
        results: dict[int, Prediction] = {}
        # Images wait, resized, until a batch of their shape is full: a long list is never in memory at once.
        waiting: dict[tuple[int, int], list[tuple]] = collections.defaultdict(list)

        def run(shape: tuple[int, int]) -> None:
            places, originals, resized = zip(*waiting.pop(shape), strict=True)
            found = runner(*pad_batch(resized, shape, batch_size))
            for place, original, image, prediction in zip(places, originals, resized, found, strict=False):
                results[place] = rescaled(prediction, image.shape[:2], original)

        for place, image in enumerate(map(as_rgb, images)):
            resized = resize_image(image, self.resize)
            shape = batch_shape(resized.shape[:2], self.resize)
            waiting[shape].append((place, image.shape[:2], resized))
            if len(waiting[shape]) == batch_size:
                run(shape)
        for shape in list(waiting):
            run(shape)
        return [results[place] for place in range(len(images))]

    def assign(
        self, sample: Sample, config: LossConfig = LossConfig()
    ) -> tuple[UInt8[np.ndarray, "height width 3"], Assignment]:
        """A sample's image at the network's size, and how the loss would weigh its points for each box."""
        require(
            np.all(sample.labels < len(self.class_names)),
            f"{sample.name!r} has a class beyond the model's {len(self.class_names)}. "
            "Take a sample with the classes that the model was trained on.",
        )
        shape = batch_shape(resized_size(sample.height, sample.width, self.resize), self.resize)
        unchanged = DataConfig(resize=self.resize, augment=AugmentConfig(flip_probability=0))
        image, boxes, labels = training_example(sample, shape, unchanged, np.random.default_rng(0))
        outputs = head_outputs(self.model, *pad_batch([image], shape, batch_size=1))
        targets = Targets(boxes[None].astype(np.float32), labels[None], np.ones((1, len(labels)), bool))
        return image, assign(outputs, self.model.prior, targets, config)
