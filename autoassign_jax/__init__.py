"""AutoAssign in JAX, and `oom_guard`, an out-of-memory fallback for any JAX code.

The names below are the public interface; every submodule is private. Each is imported on first use, so
that `oom_guard` loads nothing but JAX, and the command line starts quickly.
"""

import importlib
from typing import TYPE_CHECKING, Any

_EXPORTS = {
    "config.data": ("AugmentConfig", "DataConfig", "ResizeConfig"),
    "config.files": ("load_config",),
    "config.model": ("BackboneConfig", "DecodeConfig", "LossConfig", "ModelConfig"),
    "config.training": ("Config", "OptimizerConfig", "RuntimeConfig", "ScheduleConfig"),
    "data.dataset": ("Dataset", "Sample"),
    "data.open": ("open_dataset",),
    "data.scenes": ("generate_scenes",),
    "errors": ("InputError",),
    "guard": ("oom_guard",),
    "inference.decode": ("decode",),
    "inference.detector": ("Detector",),
    "losses.assignment": ("Assignment", "assign"),
    "losses.loss": ("Normalizers", "autoassign_loss", "loss_normalizers"),
    "models.autoassign": ("AutoAssign",),
    "structures": ("CenterPrior", "Detections", "HeadOutputs", "Losses", "Prediction", "Targets"),
    "training.loop": ("TrainResult", "train"),
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
