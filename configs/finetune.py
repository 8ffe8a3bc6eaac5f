"""Fine-tune a small detector on your own images.

python train.py --config configs/finetune.py --data path/to/export
"""

from autoassign_jax import (
    AugmentConfig,
    BackboneConfig,
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    ResizeConfig,
    RuntimeConfig,
    ScheduleConfig,
)


def get_config() -> Config:
    return Config(
        out="runs/finetune",
        batch_size=4,
        keep="best",
        model=ModelConfig(
            backbone=BackboneConfig(weights="timm/resnet18.a1_in1k"),
            channels=64,
            tower_depth=2,
            norm_groups=16,
        ),
        data=DataConfig(
            default="none",
            resize=ResizeConfig(short_side=320, long_side=512),
            augment=AugmentConfig(
                scale_range=(0.75, 1.25), brightness=0.2, contrast=0.2, saturation=0.2, hue=0.02
            ),
        ),
        optimizer=OptimizerConfig(
            name="adamw", learning_rate=1e-3, weight_decay=0.05, clip_norm=10.0, average_decay=0.99
        ),
        schedule=ScheduleConfig(epochs=12, min_steps=900, max_steps=20_000, warmup_steps=50, decay="cosine"),
        runtime=RuntimeConfig(evaluations=6),
    )
