"""Export as StableHLO, which JAX alone can run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import jax

from autoassign_jax.export.function import InputShape, detection_function, input_types, metadata
from autoassign_jax.models.saved import SavedModel

PLATFORMS = ("cpu", "cuda", "tpu")
_FRAMES_IN_LOCATIONS = "jax_traceback_in_locations_limit"


def export_stablehlo(saved: SavedModel, shape: InputShape, path: Path, metadata_path: Path) -> None:
    """Write the file that `jax.export.deserialize` reads, and the metadata as JSON."""
    with _without_tracebacks():
        export = jax.export.export(jax.jit(detection_function(saved)), platforms=PLATFORMS)
        path.write_bytes(export(*input_types(shape)).serialize())
    metadata_path.write_text(json.dumps(metadata(saved, shape), indent=2) + "\n", encoding="utf-8")


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """JAX notes the source lines behind each operation, and their paths name the user's folders."""
    before = getattr(jax.config, _FRAMES_IN_LOCATIONS)
    jax.config.update(_FRAMES_IN_LOCATIONS, 0)
    try:
        yield
    finally:
        jax.config.update(_FRAMES_IN_LOCATIONS, before)
