"""The model that training starts from: random, with a pretrained backbone, or a whole trained detector."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from autoassign_jax.config.fields import without_auto
from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.records import to_record, with_fields
from autoassign_jax.config.training import PACKAGED, Config
from autoassign_jax.data.classes import classes_in_use
from autoassign_jax.data.dataset import Dataset
from autoassign_jax.data.resolve import resolve_for
from autoassign_jax.errors import require
from autoassign_jax.inference.detector import Detector
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.tensors import Tensors, blank_model, check_fit, fill, shapes_of, tensors_of
from autoassign_jax.remote import place
from autoassign_jax.structures import Batch
from autoassign_jax.training.checkpoints import Checkpoint, Checkpoints, Progress
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.hosts import from_leader
from autoassign_jax.training.step import MemoryPlan, stored_weights
from autoassign_jax.training.store import record_in
from autoassign_jax.training.teaching import load_teacher
from autoassign_jax.weights.backbone import read_backbone
from autoassign_jax.weights.folder import stored_architecture
from autoassign_jax.weights.head import PretrainedHead, needs_of, packaged_heads

logger = logging.getLogger(__name__)

_HEAD_SETTINGS = ("channels", "tower_depth", "norm", "norm_groups", "objectness", "center_prior")


def build_model(config: Config, class_names: Sequence[str] | Dataset) -> AutoAssign:
    """The network with the weights that `train` would start from, for a training loop of your own.

    A pretrained backbone is downloaded and loaded, and its `frozen_stages` are no `nnx.Param`, so an
    optimiser leaves them alone. `config.init_head` adds a pretrained pyramid and head. With
    `config.init_from`, the whole detector is loaded.

    Args:
        config: Gives the `model`, the `seed`, `init_head` and `init_from`.
        class_names: The name of each class, or the training set itself. The set also decides the fields that
            are "auto", as it does for `train`. With names alone, those have their defaults.

    Returns:
        The network. Its `config` has the number of classes, and what was taken from the weights.

    Example:
        >>> build_model(load_config("quickstart"), ["cat", "dog"]).config.num_classes
        2
    """
    require(isinstance(config, Config), f"build_model takes a whole Config, not a {type(config).__name__}.")
    require(not isinstance(class_names, str), f"class_names must be a list of names, not {class_names!r}.")
    if isinstance(class_names, Dataset):
        dataset = classes_in_use(class_names, config.data)
        config, class_names = resolve_for(config, dataset), dataset.class_names
    config = without_auto(config)
    wanted = dataclasses.replace(config.model, num_classes=len(class_names))
    new = functools.partial(
        AutoAssign, rngs=nnx.Rngs(config.seed), image_shape=config.data.resize.landscape_shape
    )
    if config.init_from is not None:
        logger.info("Starting from the detector %s, whose architecture is kept.", config.init_from)
        trained = _unfinished_model(config, class_names) or Detector.load(config.init_from, config=wanted)
        model = new(_kept_architecture(trained.model.config, wanted))
        _load_trained(model, tensors_of(trained.model), trained.class_names, class_names)
    elif wanted.backbone.weights is not None:
        backbone, state = read_backbone(wanted.backbone)
        model = new(dataclasses.replace(wanted, backbone=backbone))
        _load_backbone(model, state)
    else:
        model = new(wanted.resolved())
    if config.init_head is not None and config.init_from is None:
        _load_head(model, config.init_head, class_names)
    if config.teacher is not None and config.init_from is None:
        _load_teachers_head(model, config, class_names)
    model.freeze_pretrained()
    return model


def initial_checkpoint(config: Config, class_names: Sequence[str]) -> Checkpoint:
    """The weights before the first step. The leader reads them, and the other hosts get them from it."""

    def build() -> Checkpoint:
        model = build_model(config, class_names)
        return Checkpoint(Progress(architecture=to_record(model.config)), tensors_of(model))

    return from_leader(build)


def rehearse(config: Config) -> None:
    """Load the initial weights and trace a step, which raises whatever they or the user's functions would."""
    config = dataclasses.replace(without_auto(config), batch_size=1)
    model = build_model(config, [f"class {label}" for label in range(config.model.num_classes)])
    step = CompiledStep(config, model.config, MemoryPlan(micro_batch_size=1), devices=jax.local_devices()[:1])
    step.trace(Batch.abstract(1, config.data.resize.landscape_shape, 1))


def _unfinished_model(config: Config, class_names: Sequence[str]) -> Detector | None:
    """The weights of the last intact checkpoint, if `init_from` is a run that has not finished."""
    folder = place(config.init_from or "")
    record = record_in(folder)
    checkpoint = None if record and record.is_finished else Checkpoints(folder / "checkpoints").newest()
    if checkpoint is None:
        return None
    logger.info("That run is not finished, so these are its weights of step %d.", checkpoint.progress.step)
    architecture = stored_architecture(checkpoint.progress.architecture, config.model)
    model = blank_model(architecture, config.data.resize)
    fill(model, stored_weights(checkpoint.arrays))
    names = record.class_names if record else None
    if names is None and architecture.num_classes == len(class_names):
        logger.warning("It does not name its classes, which are taken to be those of the data.")
        names = list(class_names)
    return Detector(model, names or [""] * architecture.num_classes)


def _load_backbone(model: AutoAssign, pretrained: Tensors) -> None:
    """DINOv2 leaves the later stages of its ResNet unused, and the layers that join the two are new."""
    tensors = tensors_of(model.backbone)
    tensors |= {name: x for name, x in pretrained.items() if name in tensors}
    check_fit(tensors, shapes_of(model.backbone), "The backbone's weights do not fit its architecture.")
    fill(model.backbone, tensors)


def _kept_architecture(trained: ModelConfig, wanted: ModelConfig) -> ModelConfig:
    """The trained detector's, but for what only concerns the training that follows."""
    has_other_strides = wanted.strides not in (trained.strides, ModelConfig().strides)
    if has_other_strides or wanted.point_offset not in (trained.point_offset, ModelConfig().point_offset):
        logger.warning(
            "The detector keeps its strides %s and its point offset %g, in place of the config's.",
            trained.strides,
            trained.point_offset,
        )
    changes = {
        "num_classes": wanted.num_classes,
        "backbone.frozen_stages": wanted.backbone.frozen_stages,
        "backbone.vit.trained_blocks": wanted.backbone.vit.trained_blocks,
        "dtype": wanted.dtype,
        "convolution": wanted.convolution,
        "matmul_precision": wanted.matmul_precision,
        "head_init_std": wanted.head_init_std,
        "initial_class_probability": wanted.initial_class_probability,
    }
    return with_fields(trained, changes)


def _load_head(model: AutoAssign, source: str, class_names: Sequence[str]) -> None:
    needs = needs_of(model)
    if source == PACKAGED:
        head = next((head for head in packaged_heads() if head.needs == needs), None)
        if head is None:
            logger.info(
                "No pretrained head comes with the package for this backbone and these settings of the "
                "model, so the pyramid and the head start from random weights. They need more --steps."
            )
            return
    else:
        trained = Detector.load(source, config=model.config)
        head = PretrainedHead.of(trained.model, list(trained.class_names))
        require(
            head.needs == needs,
            f"init_head: the head of {source} does not fit this model, since they differ in their "
            f"{' and '.join(name for name in needs if needs[name] != head.needs[name])}. Give this model the "
            "same, or start from that whole detector, with --init-from.",
        )
    logger.info("The pyramid and the head start from pretrained weights (%s).", source)
    _load_trained(model, head.tensors_for(model), head.class_names, class_names)


def _load_teachers_head(model: AutoAssign, config: Config, class_names: Sequence[str]) -> None:
    """The pyramid stays the model's own, and learns to give the head what the teacher's gave it."""
    teacher = load_teacher(config, class_names)
    others = [x for x in _HEAD_SETTINGS if getattr(teacher.model.config, x) != getattr(model.config, x)]
    if others:
        note = (
            f"The teacher's head does not fit this model, since they differ in their {' and '.join(others)}."
        )
        require(config.data.unlabelled, f"{note} Give this model the same, or give it --unlabelled to label.")
        logger.info("%s It only labels images.", note)
        return
    head = PretrainedHead.of(teacher.model, list(teacher.class_names))
    tensors = {name: x for name, x in head.tensors_for(model).items() if name.startswith(("head.", "prior"))}
    logger.info("The head starts from the teacher's.")
    _load_trained(model, tensors, head.class_names, class_names)


def _load_trained(
    model: AutoAssign, trained: Tensors, trained_classes: Sequence[str], class_names: Sequence[str]
) -> None:
    """What `trained` lacks keeps its new weights, and so do the rows of classes that it does not know."""
    fresh = tensors_of(model)
    tensors = fresh | trained
    if tuple(class_names) != tuple(trained_classes):
        class_axes = {"head.classes.kernel": -1, "head.classes.bias": 0}
        if model.config.center_prior == "per_class":
            class_axes |= {"prior_mean": 0, "prior_sigma": 0}
        old_rows = {name: row for row, name in enumerate(trained_classes)}
        kept = {row: old_rows[name] for row, name in enumerate(class_names) if name in old_rows}
        for name, axis in class_axes.items():
            old, new = tensors[name], fresh[name].copy()
            np.moveaxis(new, axis, 0)[list(kept)] = np.moveaxis(old, axis, 0)[list(kept.values())]
            tensors[name] = new
        logger.info(
            "The classes differ, so these tensors are replaced: %s. %d of the %d classes keep their trained "
            "rows, because their names match.",
            ", ".join(class_axes),
            len(kept),
            len(class_names),
        )
    fill(model, tensors)
