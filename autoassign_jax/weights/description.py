"""All that a file says about a detector, besides its tensors."""

import dataclasses

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.model import DecodeConfig, ModelConfig
from autoassign_jax.errors import require


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    """The architecture, the classes, and how images go in and detections come out."""

    architecture: ModelConfig
    class_names: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    resize: ResizeConfig
    decode: DecodeConfig

    def __post_init__(self) -> None:
        count = self.architecture.num_classes
        require(
            len(self.class_names) == count and all(isinstance(name, str) for name in self.class_names),
            f"class_names must hold a text for each of the model's {count} classes.",
        )
        require(
            len(self.category_ids) == count and all(isinstance(i, int | str) for i in self.category_ids),
            f"category_ids must hold a whole number or a text for each of the model's {count} classes.",
        )
