# TEMPORARY: use AutoAssign.feature_extractor, and models.dinov2.feature_bytes
# ruff: noqa
import numpy as np

from autoassign_jax.models.dinov2 import feature_bytes
from autoassign_jax.models.tensors import blank_model, with_weights


def caches_features(config, architecture):  # type: ignore
    return bool(config.data.cached_views and feature_bytes(architecture))


def feature_extractor(architecture, state, *, batch_size):  # type: ignore
    weights = {name: np.array(x.addressable_data(0)) for name, x in (state.buffers | state.params).items()}
    return with_weights(blank_model(architecture), weights).feature_extractor()
