"""Decoding an image anew with more room, where the fixed sizes of `decode` would cut off objects."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from autoassign_jax.config.decode import DecodeConfig
from autoassign_jax.models.decode import decode
from autoassign_jax.structures import Detections, HeadOutputs

GROWTH = 4
"""Each size costs a compilation, so the sizes lie far apart."""


def candidates_needed(outputs: HeadOutputs, least: Array, config: DecodeConfig) -> Int[Array, " batch"]:
    """How many candidates a level must pass to NMS, so that all those which score `least` are among them."""
    counts, axes = [], (1, 2, 3)
    for logits, objectness in zip(outputs.cls_logits, outputs.objectness_logits, strict=True):
        scores = jax.nn.sigmoid(logits) * jax.nn.sigmoid(objectness)
        ranking = scores if config.threshold_on == "score" else logits
        confidences = scores if config.threshold_on == "score" else jax.nn.sigmoid(logits)
        is_wanted = (scores >= least) & (confidences > config.score_threshold)
        last = ranking.min(axes, where=is_wanted, initial=jnp.inf, keepdims=True)
        counts.append((ranking >= last).sum(axes))
    return jnp.stack(counts).max(axis=0)


def is_full(detections: Detections, least: float) -> Bool[np.ndarray, "*batch"]:
    """Whether even the last slot holds a detection that scores `least`, so that there may be more."""
    return np.asarray(detections.scores)[..., -1] >= least


def decode_crowd(
    outputs: HeadOutputs, size: Int[np.ndarray, "2"], config: DecodeConfig, *, candidates: int, least: float
) -> Detections:
    """The detections of one image, with room for so many candidates and for all that score `least`."""
    while config.candidates_per_level < candidates:
        config = dataclasses.replace(config, candidates_per_level=GROWTH * config.candidates_per_level)
    while is_full(detections := jax.device_get(decode(outputs, size, config)), least):
        config = dataclasses.replace(config, max_detections=GROWTH * config.max_detections)
    return detections
