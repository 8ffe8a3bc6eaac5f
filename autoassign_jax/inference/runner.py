"""The one path from images to detections: tile, resize, pad, batch, and run the network over the devices."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt8

from autoassign_jax.config.decode import DecodeConfig
from autoassign_jax.data.prefetch import prefetched
from autoassign_jax.data.resize import Shape, pad_batch, resize_image
from autoassign_jax.data.shapes import batch_shape
from autoassign_jax.errors import InputError
from autoassign_jax.guard.options import Options
from autoassign_jax.guard.wrapper import guard
from autoassign_jax.inference.ahead import one_ahead
from autoassign_jax.inference.crowds import candidates_needed, decode_crowd, is_full
from autoassign_jax.inference.scale import finer_views, tile_short_side
from autoassign_jax.inference.selection import selected
from autoassign_jax.inference.tiles import merge_tiles, tile_windows
from autoassign_jax.inference.zoom import Windows, zoom_in
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.decode import decode
from autoassign_jax.models.saved import DEFAULT_MIN_SCORE, SavedModel
from autoassign_jax.ops.threads import one_at_a_time
from autoassign_jax.structures import Detections, HeadOutputs, Prediction

ACCELERATOR_BATCH = 8
"""Images per call and device on a GPU or TPU. A CPU is fastest with one, whose maps stay in its cache."""
BATCHES_PER_WINDOW = 4
"""So many batches' worth of images are taken at once, so that those of one shape can share a batch."""

_AXIS = "batch"

Pixels = UInt8[np.ndarray, "_ _ 3"]


class Found(NamedTuple):
    """An image with its detections."""

    image: Pixels
    prediction: Prediction
    tile: int | None = None
    """The side of the tiles in which it was searched, if any."""


class _State(NamedTuple):
    weights: nnx.State
    wanted: Bool[Array, " classes"] | None
    """Which classes are looked for."""
    least: Float[Array, ""]
    """No detection with this score or more is cut off."""


class _Decoded(NamedTuple):
    detections: Detections
    candidates_needed: Int[Array, " batch"]
    outputs: HeadOutputs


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
        min_score: float = 0.0,
        is_capped: bool = False,
    ) -> None:
        """With `labels`, only those classes are looked for.

        It leaves out no detection for its score. The cap of `saved.decode` gives way to all that reach
        `min_score`, the model's threshold or the default one, unless it `is_capped` as in COCO's benchmark.
        """
        mesh = Mesh(np.array(devices), (_AXIS,))
        graph, state = nnx.split(saved.model)
        self._batch_size = batch_size or len(devices) * images_per_device()
        self._saved, self._resize, self._decode = saved, saved.resize, saved.decode
        self._config = config = dataclasses.replace(saved.decode, tile=None)  # which needs no compilation
        thresholds = [score for score in (min_score, saved.min_score, DEFAULT_MIN_SCORE) if score > 0]
        self._least = math.inf if is_capped else min(thresholds)
        self._labels = labels
        wanted = None if labels is None else np.isin(np.arange(len(saved.class_names)), labels)
        self._rows = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._state = _State(*(_replicated(x, mesh) for x in (state, wanted, np.float32(self._least))))

        def predict(state: _State, images: Any, sizes: Array) -> _Decoded:
            # The mesh is the one the images are on, so the guard can move the call by moving them.
            *small, outputs = _detect(state, images, sizes, graph, config, images.sharding.mesh)
            return _Decoded(*jax.device_get(small), outputs)  # type: ignore[call-arg]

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
                yield from map(self._with_tiles, self._run_window(window, self._state))
                del window  # before the next images are read

    def _with_tiles(self, whole: Found | InputError | OSError) -> Found | InputError | OSError:
        if isinstance(whole, Exception):
            return whole
        return self._in_given_tiles(whole) if self._decode.tile else self._in_needed_tiles(whole)

    def _in_given_tiles(self, whole: Found) -> Found:
        height, width, _ = whole.image.shape
        windows = tile_windows(height, width, self._decode.tile, tile_short_side(self._saved))
        prediction = self._limited(whole.prediction)
        if len(windows):
            tiles = list(map(self._limited, self._in_windows(whole.image, self._state, windows)))
            prediction = merge_tiles(prediction, tiles, windows, class_agnostic=self._decode.class_agnostic)
        return Found(whole.image, prediction, self._decode.tile)

    def _in_needed_tiles(self, whole: Found) -> Found:
        image, prediction, _ = whole
        height, width, _ = image.shape
        if not finer_views(self._saved, height, width):
            return Found(image, self._limited(prediction))
        # With all classes, so that a filter does not change whether the image is tiled.
        detect = functools.partial(self._in_windows, image, self._state._replace(wanted=None))
        of_all = prediction if self._labels is None else detect(np.array([[0, 0, width, height]]))[0]
        tiled, tile = zoom_in(self._saved, image, of_all, detect)
        if tile:
            prediction = (
                tiled if self._labels is None else selected(tiled, np.isin(tiled.labels, self._labels))
            )
        return Found(image, self._limited(prediction), tile)

    def _limited(self, prediction: Prediction) -> Prediction:
        return selected(prediction, slice(self._saved.limit))

    def _in_windows(self, image: Pixels, state: _State, windows: Windows) -> list[Prediction]:
        predictions: list[Prediction] = []
        for start in range(0, len(windows), self._batch_size):
            crops = (image[y1:y2, x1:x2] for x1, y1, x2, y2 in windows[start : start + self._batch_size])
            batch = [_Loaded(crop, resize_image(crop, self._resize)) for crop in crops]
            predictions += [found.prediction for found in self._run_window(batch, state)]
        return predictions

    def _load(self, read: Callable[[], Pixels]) -> _Loaded | InputError | OSError:
        try:
            image = read()
        except (InputError, OSError) as error:
            return error
        return _Loaded(image, resize_image(image, self._resize))

    def _run_window(self, window: list[Any], state: _State) -> list[Any]:
        places_by_shape = collections.defaultdict(list)
        for place, item in enumerate(window):
            if isinstance(item, _Loaded):
                places_by_shape[batch_shape(item.resized.shape[:2], self._resize)].append(place)
        results = list(window)
        for shape, places in places_by_shape.items():
            for start in range(0, len(places), self._batch_size):
                batch = places[start : start + self._batch_size]
                for place, found in zip(
                    batch, self._run_batch([window[i] for i in batch], shape, state), strict=True
                ):
                    results[place] = found
        return results

    def _run_batch(self, items: Sequence[_Loaded], shape: Shape, state: _State) -> Iterator[Found]:
        devices = self._rows.mesh.size
        rows = devices if len(items) <= devices else self._batch_size  # one photo is not padded to eight
        images, sizes = pad_batch([item.resized for item in items], shape, rows)
        detections, needed, outputs = self._predict(state, *jax.device_put((images, sizes), self._rows))
        detections, needed = jax.device_get((detections, needed))
        is_crowded = is_full(detections, self._least) | (needed > self._config.candidates_per_level)
        for row, item in enumerate(items):
            boxes, scores, labels, valid = (field[row] for field in detections)
            if is_crowded[row]:
                own = jax.tree.map(operator.itemgetter(row), jax.device_get(outputs))
                boxes, scores, labels, valid = decode_crowd(
                    own, sizes[row], self._config, candidates=needed[row], least=self._least
                )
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
) -> _Decoded:
    def on_device(state: _State, images: Array, sizes: Array) -> _Decoded:
        outputs = _forward(graph, state.weights, images, sizes)
        wanted = state.wanted
        if wanted is not None:  # before NMS, so that other classes use up none of `max_detections`
            logits = jax.tree.map(lambda level: jnp.where(wanted, level, -jnp.inf), outputs.cls_logits)
            outputs = outputs._replace(cls_logits=logits)
        return _Decoded(
            decode(outputs, sizes, config), candidates_needed(outputs, state.least, config), outputs
        )

    # Left to partition the work itself, the compiler would move rows between devices.
    rows = PartitionSpec(_AXIS)
    everywhere = jax.shard_map(
        on_device, mesh=mesh, in_specs=(PartitionSpec(), rows, rows), out_specs=rows, check_vma=False
    )
    return everywhere(state, images, sizes)
