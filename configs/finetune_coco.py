"""Fine-tune the detector that mmdetection trained on COCO, on your own images. It is meant for a GPU.

    python train.py --config configs/finetune_coco.py --data path/to/export

It downloads the ready model once. Classes that share a name with one of COCO's start from its weights.
Cost: 12 epochs, and at least 1,500 steps, of the full-size ResNet-50 detector. On a CPU that takes hours.
Expected: not measured, since neither a GPU nor the published checkpoint was within reach.
"""

from autoassign_jax import (
    AUTO,
    AugmentConfig,
    Config,
    DataConfig,
    LossConfig,
    OptimizerConfig,
    RuntimeConfig,
    ScheduleConfig,
)


def get_config() -> Config:
    return Config(
        out="runs/finetune_coco",
        init_from="coco",
        batch_size=AUTO,
        min_images_per_step=8,
        keep="best",
        loss=LossConfig(force_topk=AUTO),
        data=DataConfig(
            default="none",
            max_shapes=2,
            augment=AugmentConfig(scale_range=(0.7, 1.3), brightness=0.2, contrast=0.2, saturation=0.2),
        ),
        optimizer=OptimizerConfig(
            name="adamw",
            learning_rate=1e-4,
            backbone_rate_factor=0.1,
            weight_decay=0.05,
            clip_norm=10.0,
            average_decay=0.995,
        ),
        schedule=ScheduleConfig(epochs=12, min_steps=1500, warmup_steps=100, decay="cosine"),
        runtime=RuntimeConfig(evaluations=6),
    )
