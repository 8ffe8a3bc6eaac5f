"""Fine-tune a real-time detector on your own images: `finetune_auto` on a small convolutional backbone.

    autoassign train --config finetune --data path/to/export --teacher runs/finetune_auto

Cost and expected: see docs/deployment.md.
"""

import dataclasses

from autoassign_jax import BackboneConfig, Config, load_config

BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"


def get_config() -> Config:
    large, replace = load_config("finetune_auto"), dataclasses.replace
    return replace(
        large,
        out="runs/finetune",
        min_images_per_step=4,
        model=replace(large.model, backbone=BackboneConfig(weights=BACKBONE, frozen_stages=1)),
        optimizer=replace(large.optimizer, backbone_rate_factor=0.3),
        schedule=replace(large.schedule, usual_steps=700),
    )
