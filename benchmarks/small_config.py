"""The settings of benchmarks/reference/train.py, with a pretrained ResNet-18 and AdamW."""

import autoassign_jax as aa


def get_config() -> aa.Config:
    return aa.Config(
        batch_size=4,
        model=aa.ModelConfig(
            backbone=aa.BackboneConfig(weights="timm/resnet18.a1_in1k"), channels=64, tower_depth=2
        ),
        data=aa.DataConfig(default="none", resize=aa.ResizeConfig(short_side=240, long_side=320)),
        optimizer=aa.OptimizerConfig(name="adamw", learning_rate=1e-3, weight_decay=1e-4),
        schedule=aa.ScheduleConfig(steps=300, warmup_steps=50),
        runtime=aa.RuntimeConfig(evaluations=1, report=False),
    )
