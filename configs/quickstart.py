"""A small detector on generated scenes of circles, squares and triangles. It downloads nothing.

    python train.py --config configs/quickstart.py

Cost: about 75 seconds on two CPU cores, with compilation.
Expected: AP 0.96 and AP50 1.00 on scenes that it has not seen.
"""

from autoassign_jax import (
    AUTO,
    BackboneConfig,
    Config,
    DataConfig,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    ResizeConfig,
    RuntimeConfig,
    ScheduleConfig,
)


def get_config() -> Config:
    return Config(
        out="runs/quickstart",
        batch_size=8,
        model=ModelConfig(
            backbone=BackboneConfig(weights=None, depth=18, width=16),
            channels=32,
            tower_depth=1,
            norm_groups=4,
        ),
        loss=LossConfig(force_topk=AUTO),
        data=DataConfig(default="scenes", resize=ResizeConfig(short_side=128, long_side=128)),
        optimizer=OptimizerConfig(name="adamw", learning_rate=4e-3, clip_norm=10.0),
        schedule=ScheduleConfig(epochs=2, warmup_steps=30, decay="cosine"),
        runtime=RuntimeConfig(evaluations=1),
    )
