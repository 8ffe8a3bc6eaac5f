"""Pretrain the pyramid and the head of `finetune_auto` or `finetune`, on many ordinary photos such as COCO's.

    autoassign train --config pretrain --data path/to/coco
    autoassign train --data path/to/export --init-head runs/pretrain

Cost and expected: see the card of the packaged heads, in autoassign_jax/weights/heads.
"""

import dataclasses

from autoassign_jax import (
    AUTO,
    AugmentConfig,
    Config,
    DataConfig,
    LossConfig,
    OptimizerConfig,
    ResizeConfig,
    RuntimeConfig,
    ScheduleConfig,
    load_config,
)


def get_config() -> Config:
    model = load_config("finetune_auto").model
    frozen = dataclasses.replace(
        model.backbone, frozen_stages=4
    )  # a head must fit the backbone as the hub has it
    return Config(
        out="runs/pretrain",
        batch_size=AUTO,
        min_images_per_step=4,
        model=dataclasses.replace(model, backbone=frozen, strides=(8, 16, 32, 64)),
        loss=LossConfig(force_topk=True),
        data=DataConfig(
            default="none",
            canvas=384,
            cached_views=AUTO,
            cached_side=384,
            cache_gib=12,
            resize=ResizeConfig(short_side=512, long_side=512),
            augment=AugmentConfig(
                flip_probability=0.5,
                scale_range=(0.7, 1.5),
                mosaic_probability=0.5,
                brightness=0.2,
                contrast=0.2,
                saturation=0.2,
            ),
        ),
        optimizer=OptimizerConfig(
            name="muon", learning_rate=2e-3, weight_decay=0.1, clip_norm=10.0, average_decay=0.998
        ),
        schedule=ScheduleConfig(epochs=13, warmup_steps=100, decay="cosine"),
        runtime=RuntimeConfig(evaluations=4, checkpoint_minutes=5),
    )
