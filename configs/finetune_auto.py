"""Fine-tune a detector on your own images, from a frozen DINOv2 and a pretrained head, as the data suggests.

    autoassign train --data path/to/export

Cost and expected: see docs/finetune.md, which also explains each choice.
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
        out="runs/finetune_auto",
        batch_size=AUTO,
        init_head="packaged",
        model=ModelConfig(
            backbone=BackboneConfig(weights="facebook/dinov2-small", frozen_stages=2),
            strides=AUTO,
            point_offset=0.5,
            channels=96,
            tower_depth=2,
            norm="layer",
            initial_distance=2.0,
        ),
        loss=LossConfig(force_topk=True),
        decode=DecodeConfig(
            score_threshold=0.01,
            threshold_on="score",
            iou_threshold=0.5,
            voting_iou=0.7,
            tile=AUTO,
            max_detections=AUTO,
            candidates_per_level=AUTO,
        ),
        data=DataConfig(
            default="none",
            canvas=AUTO,
            cached_views=AUTO,
            cached_side=384,
            resize=ResizeConfig(short_side=AUTO, long_side=AUTO),
            augment=AugmentConfig(
                vertical_flip_probability=AUTO,
                quarter_turn_probability=AUTO,
                scale_range=(0.7, 1.4),
                mosaic_probability=0.5,
                brightness=0.2,
                contrast=0.2,
                saturation=0.2,
            ),
        ),
        optimizer=OptimizerConfig(
            name="muon", learning_rate=AUTO, weight_decay=0.05, clip_norm=10.0, average_decay=0.995
        ),
        schedule=ScheduleConfig(epochs=AUTO, warmup_steps=20, decay="cosine"),
        runtime=RuntimeConfig(evaluations=AUTO, checkpoint_minutes=2, log_every=5),
    )
