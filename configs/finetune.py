"""Fine-tune a small detector on your own images: COCO JSON, Pascal VOC or YOLO.

    python train.py --config configs/finetune.py --data path/to/export

Cost: about 10 minutes on two CPU cores for up to 260 images. Larger sets get 8 epochs, up to 40,000 steps.
Expected: AP 0.60 on BCCD. docs/finetune.md says what to change for more.
"""

from autoassign_jax import (
    AUTO,
    AugmentConfig,
    BackboneConfig,
    Config,
    DataConfig,
    DecodeConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    ResizeConfig,
    RuntimeConfig,
    ScheduleConfig,
)


def get_config() -> Config:
    return Config(
        out="runs/finetune",
        batch_size=AUTO,
        keep="best",
        model=ModelConfig(
            backbone=BackboneConfig(weights="timm/resnet18.a1_in1k", depth=18),
            channels=96,
            tower_depth=2,
            norm_groups=16,
        ),
        loss=LossConfig(force_topk=AUTO),
        decode=DecodeConfig(iou_threshold=0.65),
        data=DataConfig(
            default="none",
            max_shapes=2,
            resize=ResizeConfig(short_side=384, long_side=640),
            augment=AugmentConfig(scale_range=(0.85, 1.15), brightness=0.2, contrast=0.2, saturation=0.2),
        ),
        optimizer=OptimizerConfig(
            name="adamw",
            learning_rate=1.5e-3,
            backbone_rate_factor=0.5,
            weight_decay=0.05,
            clip_norm=10.0,
            average_decay=0.995,
        ),
        schedule=ScheduleConfig(epochs=8, min_steps=1050, max_steps=40_000, warmup_steps=50, decay="cosine"),
        runtime=RuntimeConfig(evaluations=4),
    )
