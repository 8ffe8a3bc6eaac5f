"""What a run stores about itself in config.json. See docs/file-formats.md."""

import importlib.metadata
import platform
from pathlib import Path
from typing import Any, Literal

import msgspec

from autoassign_jax.config.records import flatten, to_record
from autoassign_jax.config.training import Config

Status = Literal["running", "finished"]

FORMAT_VERSION = 2
TEACHING = ("teacher", "data.unlabelled")
DATA_PLACES = ("data.path", "data.images", *TEACHING)
LENGTH = ("schedule.steps", "schedule.epochs", "schedule.min_steps", "schedule.max_steps")
_MAY_CHANGE = ("out", "min_images_per_step", "runtime.", "data.workers", "data.cache_gib")
"""The fields, and sections, that do not change what a run computes once it has begun."""
_LIBRARIES = ("autoassign-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for library in _LIBRARIES:
        try:
            versions[library] = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:  # run from a checkout
            versions[library] = None
    return versions


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A run's resolved config, its data and its status."""

    format_version: int = FORMAT_VERSION
    status: Status
    config: dict[str, Any]
    chosen: list[str]
    """The fields that were "auto", and so were decided by the data."""
    selection: int
    """The version of the rules that chose the run's images."""
    data_digest: str
    class_names: list[str] | None
    working_directory: str = msgspec.field(default_factory=lambda: str(Path.cwd()))
    versions: dict[str, str | None] = msgspec.field(default_factory=_versions)

    @property
    def is_finished(self) -> bool:
        return self.status == "finished"

    @property
    def fields(self) -> dict[str, Any]:
        """The config's values by their dotted names."""
        return dict(flatten(self.config))

    @property
    def identity(self) -> dict[str, Any]:
        """What all copies of one run have in common, wherever they lie and however far each has come."""
        others = _MAY_CHANGE + DATA_PLACES + LENGTH
        return {name: value for name, value in self.fields.items() if not name.startswith(others)}

    def differences(self, config: Config) -> dict[str, str]:
        """For each field that would make `config` another run, a line that says how it differs."""
        before = self.fields
        return {
            name: f"{name}: {before[name]!r} there, {value!r} now"
            for name, value in flatten(to_record(config))
            if not name.startswith(_MAY_CHANGE) and value != before[name]
        }
