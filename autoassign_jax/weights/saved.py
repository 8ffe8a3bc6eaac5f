"""Save a trained detector, and load one from any of the places where it may be."""

import dataclasses
import numbers
import os
from pathlib import Path

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.model import DecodeConfig, ModelConfig
from autoassign_jax.config.training import Config
from autoassign_jax.errors import InputError, require
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.weights.description import Description
from autoassign_jax.weights.folder import INDEX, read_folder, write_folder
from autoassign_jax.weights.mmdet_checkpoint import read_checkpoint
from autoassign_jax.weights.tensors import resolved, tensors_of

_KINDS = "Give a run folder, a saved model's folder or an mmdetection .pth file."


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A network with all that prediction needs."""

    model: AutoAssign
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    resize: ResizeConfig
    decode: DecodeConfig

    @property
    def description(self) -> Description:
        """All but the tensors."""
        return Description(
            architecture=resolved(self.model.config),
            class_names=tuple(self.class_names),
            category_ids=tuple(int(i) if isinstance(i, numbers.Integral) else i for i in self.category_ids),
            resize=self.resize,
            decode=self.decode,
        )


def save_model(path: str | os.PathLike[str], saved: SavedModel) -> None:
    """Write the folder `path`. A saved model that is there is replaced, all of it or none."""
    write_folder(Path(path).expanduser(), tensors_of(saved.model), saved.description)


def load_model(path: str | os.PathLike[str], *, config: Config | ModelConfig | None = None) -> SavedModel:
    """Load a run folder's model, a saved model or an mmdetection checkpoint.

    Args:
        path: The folder or file.
        config: Gives a custom backbone's code, the `convolution` and `dtype` to compute with, and the
            settings that a checkpoint without a config of its own leaves open. Otherwise the file wins.
    """
    require(
        isinstance(config, Config | ModelConfig | None),
        f"config must be a Config or a ModelConfig, not {config!r}. load_config reads one from a file.",
    )
    config = Config(model=config) if isinstance(config, ModelConfig) else config
    path = Path(path).expanduser()
    try:
        folder = _model_folder(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if folder is None:
        model, about = read_checkpoint(path, config or Config())
    else:
        model, about = read_folder(folder, config.model if config else None)
    return SavedModel(model, about.class_names, about.category_ids, about.resize, about.decode)


def _model_folder(path: Path) -> Path | None:
    """The saved model that `path` stands for, or None if it is some other file."""
    require(path.exists(), f"There is no {path}. {_KINDS}")
    if not path.is_dir() and path.suffix not in (".json", ".safetensors"):
        return None
    for folder in (path, path / "model") if path.is_dir() else (path.parent,):
        if (folder / INDEX).is_file():
            return folder
    require(
        not (path / "checkpoints").is_dir(),
        f"The run in {path} has not saved its model yet. Run its training command again to finish it.",
    )
    raise InputError(f"{path} is not a saved model: there is no {INDEX}. {_KINDS}")
