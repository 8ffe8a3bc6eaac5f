"""The reference recipe: ResNet-50 on COCO 2017 for 12 epochs, as mmdetection trains it.

    python train.py --config configs/autoassign_1x.py

Cost: 88,000 steps of 16 images, meant for eight GPUs or a TPU slice (docs/scaling.md). Without --data it
reads COCO from your TFDS directory, and downloads it first if it is not there.
Expected: mmdetection reports 40.4 AP on val2017 for this recipe. Ours is not measured.
"""

from autoassign_jax import (
    AugmentConfig,
    BackboneConfig,
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
    ScheduleConfig,
)


def get_config() -> Config:
    return Config(
        out="runs/autoassign_1x",
        batch_size=16,
        model=ModelConfig(backbone=BackboneConfig(depth=50)),
        data=DataConfig(default="coco", keep_empty_images=False, augment=AugmentConfig(flip_probability=0.5)),
        optimizer=OptimizerConfig(name="sgd", learning_rate=0.01, momentum=0.9, weight_decay=1e-4),
        schedule=ScheduleConfig(epochs=12, warmup_steps=1000, drops=(8 / 12, 11 / 12)),
    )
