"""The one path from images to detections: tile, resize, pad, batch, and run the network over the devices."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, UInt8

from autoassign_jax.config.decode import DecodeConfig
from autoassign_jax.data.prefetch import prefetched
from autoassign_jax.data.resize import Shape, pad_batch, resize_image
from autoassign_jax.data.shapes import batch_shape
from autoassign_jax.errors import InputError
from autoassign_jax.guard.options import Options
from autoassign_jax.guard.wrapper import guard
from autoassign_jax.inference.ahead import one_ahead
from autoassign_jax.inference.scale import tile_short_side, warn_if_shrunk
from autoassign_jax.inference.tiles import merge_tiles, tile_windows
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.decode import decode
from autoassign_jax.models.saved import SavedModel
from autoassign_jax.ops.threads import one_at_a_time
from autoassign_jax.structures import Detections, HeadOutputs, Prediction

ACCELERATOR_BATCH = 8
"""Images per call and device on a GPU or TPU. A CPU is fastest with one, whose maps stay in its cache."""
BATCHES_PER_WINDOW = 4
"""So many batches' worth of images are taken at once, so that those of one shape can share a batch."""

_AXIS = "batch"

Pixels = UInt8[np.ndarray, "_ _ 3"]
_State = tuple[nnx.State, Bool[Array, " classes"] | None]
"""The weights, and which classes are looked for."""


class Found(NamedTuple):
    """An image with its detections."""

    image: Pixels
    prediction: Prediction


class _Loaded(NamedTuple):
    image: Pixels
    resized: Pixels


def images_per_device() -> int:
    return 1 if jax.default_backend() == "cpu" else ACCELERATOR_BATCH


class Runner:
    """Detects with a model on some local devices. An image's result does not depend on the other images."""

    def __init__(
        self,
        saved: SavedModel,
        devices: Sequence[Any],
        *,
        batch_size: int | None = None,
        labels: Sequence[int] | None = None,
    ) -> None:
        """With `labels`, only those classes are looked for."""
        mesh = Mesh(np.array(devices), (_AXIS,))
        graph, state = nnx.split(saved.model)
        self._batch_size = batch_size or len(devices) * images_per_device()
        self._saved, self._resize, self._decode = saved, saved.resize, saved.decode
        config = dataclasses.replace(saved.decode, tile=None)  # so that it causes no compilation of its own
        wanted = None if labels is None else np.isin(np.arange(len(saved.class_names)), labels)
        self._rows = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._state = _replicated(state, mesh), _replicated(wanted, mesh)

        def predict(state: _State, images: Any, sizes: Array) -> Detections:
            # The mesh is the one the images are on, so the guard can move the call by moving them.
            return jax.device_get(_detect(state, images, sizes, graph, config, images.sharding.mesh))

        # Chunks cannot enter `shard_map`, and bfloat16 would leave the large activations as they are.
        remedies = Options(
            split=(None, 0, 0),
            rows_are_independent=True,
            chunks=False,
            bfloat16=False,
            restore_device=False,
            remember=True,
        )
        self._predict = guard(predict, remedies)

    def __call__(
        self, readers: Iterable[Callable[[], Pixels]], *, workers: int = 0
    ) -> Generator[Found | InputError | OSError, None, None]:
        """For each function that reads an image, in order: what was found, or why it cannot be read.

        Images are read as they are needed, so any number of them fits in memory. A single worker reads them
        in turn, as the frames of a video must be.
        """
        window_size = 1 if self._batch_size == 1 else BATCHES_PER_WINDOW * self._batch_size
        if self._decode.tile:  # such an image may be huge, and takes far longer to search than to read
            window_size, workers = 1, 0
        if workers == 1:
            loaded = one_ahead(map(self._load, readers))
        else:
            loaded = prefetched(self._load, readers, workers=workers)
        with contextlib.closing(loaded):
            while window := list(itertools.islice(loaded, window_size)):
                yield from map(self._with_tiles, self._run_window(window))
                del window  # before the next images are read

    def _with_tiles(self, whole: Found | InputError | OSError) -> Found | InputError | OSError:
        if isinstance(whole, Exception):
            return whole
        height, width, _ = whole.image.shape
        warn_if_shrunk(self._saved, height, width)
        windows = tile_windows(height, width, self._decode.tile, tile_short_side(self._saved))
        if not len(windows):
            return whole
        tiles: list[Prediction] = []
        for start in range(0, len(windows), self._batch_size):
            crops = (
                whole.image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows[start : start + self._batch_size]
            )
            batch = [_Loaded(crop, resize_image(crop, self._resize)) for crop in crops]
            tiles += [found.prediction for found in self._run_window(batch)]
        merged = merge_tiles(whole.prediction, tiles, windows, class_agnostic=self._decode.class_agnostic)
        return Found(whole.image, merged)

    def _load(self, read: Callable[[], Pixels]) -> _Loaded | InputError | OSError:
        try:
            image = read()
        except (InputError, OSError) as error:
            return error
        return _Loaded(image, resize_image(image, self._resize))

    def _run_window(self, window: list[Any]) -> list[Any]:
        places_by_shape = collections.defaultdict(list)
        for place, item in enumerate(window):
            if isinstance(item, _Loaded):
                places_by_shape[batch_shape(item.resized.shape[:2], self._resize)].append(place)
        results = list(window)
        for shape, places in places_by_shape.items():
            for start in range(0, len(places), self._batch_size):
                batch = places[start : start + self._batch_size]
                for place, found in zip(
                    batch, self._run_batch([window[i] for i in batch], shape), strict=True
                ):
                    results[place] = found
        return results

    def _run_batch(self, items: Sequence[_Loaded], shape: Shape) -> Iterator[Found]:
        inputs = pad_batch([item.resized for item in items], shape, self._batch_size)
        detections = self._predict(self._state, *jax.device_put(inputs, self._rows))
        for item, boxes, scores, labels, valid in zip(items, *map(np.asarray, detections), strict=False):
            seen, original = (np.array(x.shape[1::-1] * 2, np.float64) for x in (item.resized, item.image))
            boxes = (boxes[valid] / seen * original).astype(np.float32)
            yield Found(item.image, Prediction(boxes, scores[valid], labels[valid]))


def _replicated(tree: Any, mesh: Mesh) -> Any:
    """What is already on the one device stays as it is: placing it anew would slow every single frame."""
    devices = set(mesh.devices.flat)
    is_there = (isinstance(x, jax.Array) and x.devices() == devices for x in jax.tree.leaves(tree))
    if mesh.size == 1 and all(is_there):
        return tree
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def head_outputs(model: AutoAssign, images: UInt8[Any, "batch height width 3"], sizes: Any) -> HeadOutputs:
    """`model(images, sizes)`, compiled."""
    return _forward(*nnx.split(model), images, sizes)


@one_at_a_time
@functools.partial(jax.jit, static_argnums=0)
def _forward(graph: nnx.GraphDef, state: nnx.State, images: Array, sizes: Array) -> HeadOutputs:
    model = nnx.merge(graph, state)
    model.eval()  # a custom backbone may have dropout or batch norm
    return model(images, sizes)


# At module level, so that all models of one architecture share its compilations.
@one_at_a_time
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _detect(
    state: _State, images: Array, sizes: Array, graph: nnx.GraphDef, config: DecodeConfig, mesh: Mesh
) -> Detections:
    def on_device(state: _State, images: Array, sizes: Array) -> Detections:
        weights, wanted = state
        outputs = _forward(graph, weights, images, sizes)
        if wanted is not None:  # before NMS, so that other classes use up none of `max_detections`
            logits = tuple(jnp.where(wanted, level, -jnp.inf) for level in outputs.cls_logits)
            outputs = outputs._replace(cls_logits=logits)
        return decode(outputs, sizes, config)

    # Left to partition the work itself, the compiler would move rows between devices.
    rows = PartitionSpec(_AXIS)
    everywhere = jax.shard_map(
        on_device, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows, check_vma=False
    )
    return everywhere(state, images, sizes)
