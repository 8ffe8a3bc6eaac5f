"""The network and its decoding as one compiled call, spread over this host's devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, UInt8

from autoassign_jax.config.model import DecodeConfig
from autoassign_jax.guard import oom_guard
from autoassign_jax.inference.decode import decode
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.structures import Detections, HeadOutputs, Prediction

ACCELERATOR_BATCH = 8
"""Images per call and device on a GPU or TPU. A CPU is fastest with one, whose maps stay in its cache."""

_AXIS = "batch"


def images_per_device() -> int:
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH


class Runner:
    """A model's weights on some local devices, and the guarded call that detects with them."""

    def __init__(self, model: AutoAssign, config: DecodeConfig, devices: Sequence[Any]) -> None:
        mesh = Mesh(np.array(devices), (_AXIS,))
        graph, state = nnx.split(model)
        self.batch_size = len(devices) * images_per_device()
        self._rows = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._state = jax.device_put(state, NamedSharding(mesh, PartitionSpec()))

        def predict(state: nnx.State, images: Any, sizes: Array) -> Detections:
            # The mesh is the one the images are on, so the guard can move the call by moving them.
            return jax.device_get(_detect(state, images, sizes, graph, config, images.sharding.mesh))

        # No bfloat16 rung: it would round the weights, and leave the far larger activations as they are.
        self._predict = oom_guard(
            predict, split=(None, 0, 0), bfloat16=False, restore_device=False, remember=True
        )

    def __call__(
        self, images: UInt8[Any, "batch height width 3"], sizes: Int[Any, "batch 2"]
    ) -> list[Prediction]:
        """The detections of each padded image, in its pixels. The batch must divide among the devices."""
        detections = self._predict(self._state, *jax.device_put((images, sizes), self._rows))
        return [
            Prediction(*(np.asarray(x[valid]) for x in fields))
            for *fields, valid in zip(*detections, strict=True)
        ]


def rescaled(prediction: Prediction, size: Sequence[int], new_size: Sequence[int]) -> Prediction:
    """`prediction` for the same image at another height and width."""
    old, new = (np.array([width, height] * 2, np.float64) for height, width in (size, new_size))
    return prediction._replace(boxes=(prediction.boxes / old * new).astype(np.float32))


def head_outputs(model: AutoAssign, images: UInt8[Any, "batch height width 3"], sizes: Any) -> HeadOutputs:
    """`model(images, sizes)`, compiled."""
    return _forward(*nnx.split(model), images, sizes)


@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: nnx.GraphDef, state: nnx.State, images: Array, sizes: Array) -> HeadOutputs:
    model = nnx.merge(graph, state)
    model.eval()  # a custom backbone may have dropout or batch norm
    return model(images, sizes)


# At module level, so that all models of one architecture share its compilations.
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _detect(
    state: nnx.State, images: Array, sizes: Array, graph: nnx.GraphDef, config: DecodeConfig, mesh: Mesh
) -> Detections:
    def on_device(state: nnx.State, images: Array, sizes: Array) -> Detections:
        return decode(_forward(graph, state, images, sizes), sizes, config)

    # Left to partition the work itself, the compiler would move rows between devices.
    rows = PartitionSpec(_AXIS)
    everywhere = jax.shard_map(
        on_device, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows, check_vma=False
    )
    return everywhere(state, images, sizes)
