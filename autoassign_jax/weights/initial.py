"""The model that training starts from: random, with a pretrained backbone, or a whole trained detector."""

import dataclasses
import logging

import numpy as np
from flax import nnx

from autoassign_jax.config.model import ModelConfig
from autoassign_jax.config.records import with_fields
from autoassign_jax.config.training import Config
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.weights.backbone import read_backbone
from autoassign_jax.weights.mmdet import from_mmdet
from autoassign_jax.weights.saved import SavedModel, load_model
from autoassign_jax.weights.tensors import fill, resolved, shapes_of, tensors_of

logger = logging.getLogger(__name__)


def initial_model(config: Config, class_names: tuple[str, ...]) -> AutoAssign:
    """The model for these classes before the first step. Its `config` leaves nothing to a default."""
    wanted = dataclasses.replace(config.model, num_classes=len(class_names))
    rngs = nnx.Rngs(config.seed)
    if config.init_from is not None:
        logger.info("Starting from the detector %s, whose architecture is kept.", config.init_from)
        trained = load_model(config.init_from, config=wanted)
        return _from_detector(trained, wanted, class_names, rngs)
    if wanted.backbone.weights is None:
        return AutoAssign(resolved(wanted), rngs=rngs)

    backbone, state = read_backbone(wanted.backbone)
    model = AutoAssign(dataclasses.replace(wanted, backbone=backbone), rngs=rngs)
    shapes = {name: shape for name, shape in shapes_of(model).items() if name.startswith("backbone.")}
    problem = f"The backbone's weights are not those of a plain ResNet-{backbone.depth} with batch norm."
    fill(model, tensors_of(model) | from_mmdet(state, shapes, model.config, problem))
    return model


def _from_detector(
    trained: SavedModel, wanted: ModelConfig, class_names: tuple[str, ...], rngs: nnx.Rngs
) -> AutoAssign:
    """The trained detector, with new rows for the classes whose names it does not know."""
    changes = {
        "num_classes": len(class_names),
        "backbone.frozen_stages": wanted.backbone.frozen_stages,
        "head_init_std": wanted.head_init_std,
        "initial_class_probability": wanted.initial_class_probability,
    }
    model = AutoAssign(with_fields(trained.model.config, changes), rngs=rngs)
    tensors = tensors_of(trained.model)
    if tuple(class_names) != trained.class_names:
        class_axes = {"head.classes.kernel": -1, "head.classes.bias": 0}
        if model.config.center_prior == "per_class":
            class_axes |= {"prior_mean": 0, "prior_sigma": 0}
        old_rows = {name: row for row, name in enumerate(trained.class_names)}
        kept = {row: old_rows[name] for row, name in enumerate(class_names) if name in old_rows}
        fresh = tensors_of(model)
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
    return model
