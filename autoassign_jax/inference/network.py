"""The one place where prediction calls the network: pad, batch, run over the devices, and decode."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt8

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.data.pixels import Pixels
from autoassign_jax.data.resize import Shape, batch_shape, pad_batch, resize_image
from autoassign_jax.guard import Options, guard
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.decode import decode
from autoassign_jax.models.features import KeptFeatures
from autoassign_jax.ops.compiler import one_at_a_time
from autoassign_jax.ops.process import images_per_device
from autoassign_jax.structures import Detections, HeadOutputs, Prediction

GROWTH = 4
"""The factor by which the sizes of `decode` grow for a crowd. Each size costs a compilation."""

_AXIS = "batch"
# Chunks cannot enter `shard_map`, and bfloat16 would leave the large activations as they are.
_REMEDIES = Options(
    split=(None, 0, 0),
    rows_are_independent=True,
    chunks=False,
    bfloat16=False,
    restore_device=False,
    remember=True,
)


class Input(NamedTuple):
    """An image, and its copy at the size that the network sees."""

    image: Pixels
    resized: Pixels


class _Shared(NamedTuple):
    """What is the same for every image of a batch."""

    weights: nnx.State
    wanted: Bool[Array | np.ndarray, " classes"]
    keeps_from: Float[Array | np.float32, ""]


class _Decoded(NamedTuple):
    detections: Detections
    candidates_needed: Int[Array, " batch"]
    outputs: HeadOutputs


class Network:
    """A model on some local devices. An image's result does not depend on the other images.

    The fixed sizes of `config` cut off no detection that scores `keeps_from` or more.
    """

    def __init__(
        self,
        model: AutoAssign,
        resize: ResizeConfig,
        config: DecodeConfig,
        *,
        devices: Sequence[jax.Device] | None,
        batch_size: int | None,
        keeps_from: float,
        features: KeptFeatures | None = None,
    ) -> None:
        devices = devices or jax.local_devices()[:1]
        self.batch_size = batch_size or len(devices) * images_per_device()
        self._resize, self._keeps_from, self._features = resize, keeps_from, features
        self._config = config = dataclasses.replace(config, tile=None)  # a new side then needs no compilation
        self._mesh = Mesh(np.array(devices), (_AXIS,))
        graph, weights = nnx.split(model)
        self._weights = _replicated(weights, self._mesh)

        def detect(shared: _Shared, images: Any, sizes: Any) -> _Decoded:
            # The mesh is the one that the images are on, so the guard can move the call by moving them.
            detections, needed, outputs = _detect(shared, images, sizes, graph, config, sizes.sharding.mesh)
            return _Decoded(jax.device_get(detections), jax.device_get(needed), outputs)

        self._detect = guard(detect, _REMEDIES)

    def prepare(self, image: Pixels) -> Input:
        """The work on an image that another thread can do ahead."""
        return Input(image, resize_image(image, self._resize))

    def __call__(self, inputs: Sequence[Input], wanted: Bool[np.ndarray, " classes"]) -> list[Prediction]:
        """The detections of the wanted classes in each image, in its own pixels."""
        places_by_shape = collections.defaultdict(list)
        for place, (_, resized) in enumerate(inputs):
            places_by_shape[batch_shape(resized.shape[:2], self._resize)].append(place)
        shared = _Shared(self._weights, wanted, np.float32(self._keeps_from))
        found: dict[int, Prediction] = {}
        for shape, places in places_by_shape.items():
            for start in range(0, len(places), self.batch_size):
                batch = places[start : start + self.batch_size]
                predictions = self._run_batch([inputs[place] for place in batch], shape, shared)
                found.update(zip(batch, predictions, strict=True))
        return [found[place] for place in range(len(inputs))]

    def _run_batch(self, inputs: Sequence[Input], shape: Shape, shared: _Shared) -> Iterator[Prediction]:
        devices = self._mesh.size
        rows = devices if len(inputs) <= devices else self.batch_size  # one photo is not padded to eight
        images, sizes = pad_batch([resized for _, resized in inputs], shape, rows)
        seen = self._features(images, sizes) if self._features else images
        placed = jax.device_put((seen, sizes), NamedSharding(self._mesh, PartitionSpec(_AXIS)))
        detections, needed, outputs = self._detect(shared, *placed)
        detections, needed = jax.device_get((detections, needed))
        for row, prepared in enumerate(inputs):
            own = jax.tree.map(operator.itemgetter(row), detections)
            if self._is_full(own) or needed[row] > self._config.candidates_per_level:
                own_outputs = jax.tree.map(operator.itemgetter(row), jax.device_get(outputs))
                own = self._decode_crowd(own_outputs, sizes[row], needed[row])
            yield in_own_pixels(own, prepared)

    def _is_full(self, detections: Detections) -> bool:
        """Whether even the last slot holds a detection that must be kept, so that there may be more."""
        return bool(detections.scores[-1] >= self._keeps_from)

    def _decode_crowd(self, outputs: HeadOutputs, size: Int[np.ndarray, "2"], candidates: int) -> Detections:
        """One image decoded anew, with room for so many candidates and for all that must be kept."""
        config = self._config
        while config.candidates_per_level < candidates:
            config = dataclasses.replace(config, candidates_per_level=GROWTH * config.candidates_per_level)
        while True:
            detections = jax.device_get(decode(outputs, size, config))
            if not self._is_full(detections):
                return detections
            config = dataclasses.replace(config, max_detections=GROWTH * config.max_detections)


def head_outputs(
    model: AutoAssign, images: UInt8[np.ndarray, "batch height width 3"], sizes: Int[np.ndarray, "batch 2"]
) -> HeadOutputs:
    """`model(images, sizes)`, compiled."""
    return _forward(*nnx.split(model), images, sizes)


@one_at_a_time
@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: nnx.GraphDef, weights: nnx.State, images: Array, sizes: Array) -> HeadOutputs:
    model = nnx.merge(graph, weights)
    model.eval()  # a custom backbone may have dropout or batch norm
    return model(images, sizes)


# At module level, so that all models of one architecture share its compilations.
@one_at_a_time
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _detect(
    shared: _Shared, images: Array, sizes: Array, graph: nnx.GraphDef, config: DecodeConfig, mesh: Mesh
) -> _Decoded:
    def on_device(shared: _Shared, images: Array, sizes: Array) -> _Decoded:
        outputs = _forward(graph, shared.weights, images, sizes)
        # Before NMS, so that other classes use up none of `max_detections`.
        logits = jax.tree.map(lambda level: jnp.where(shared.wanted, level, -jnp.inf), outputs.cls_logits)
        outputs = dataclasses.replace(outputs, cls_logits=logits)
        needed = _candidates_needed(outputs, shared.keeps_from, config)
        return _Decoded(decode(outputs, sizes, config), needed, outputs)

    # Left to partition the work itself, the compiler would move rows between devices.
    rows = PartitionSpec(_AXIS)
    everywhere = jax.shard_map(
        on_device, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows, check_vma=False
    )
    return everywhere(shared, images, sizes)


def _candidates_needed(outputs: HeadOutputs, least: Any, config: DecodeConfig) -> Int[Array, " batch"]:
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


def _replicated(weights: nnx.State, mesh: Mesh) -> nnx.State:
    """What is already on the one device stays as it is: placing it anew would slow every single frame."""
    devices = set(mesh.devices.flat)
    is_there = (isinstance(x, jax.Array) and x.devices() == devices for x in jax.tree.leaves(weights))
    if mesh.size == 1 and all(is_there):
        return weights
    return jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))


def in_own_pixels(found: Detections, prepared: Input) -> Prediction:
    """The valid detections of a resized image, in the pixels of the original."""
    boxes, scores, labels = (np.asarray(field)[np.asarray(found.valid)] for field in found[:3])
    boxes = boxes / _far_corner(prepared.resized) * _far_corner(prepared.image)
    return Prediction(boxes.astype(np.float32), scores, labels)


def _far_corner(image: Pixels) -> Float[np.ndarray, "4"]:
    height, width, _ = image.shape
    return np.array([width, height, width, height], np.float64)
