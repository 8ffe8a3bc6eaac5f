"""A config for tests: the smallest network that trains, with a backbone and a box loss of its own."""

import jax.numpy as jnp
from flax import nnx

import autoassign_jax as aa


class Patches(nnx.Module):
    """Three strided linear layers."""

    def __init__(self, rngs):
        sizes = (8 * 8 * 3, 2 * 2 * 8, 2 * 2 * 8)
        self.layers = nnx.List([nnx.Linear(size, 8, use_bias=False, rngs=rngs) for size in sizes])

    def __call__(self, x):
        maps = []
        for layer, step in zip(self.layers, (8, 2, 2), strict=True):
            batch, height, width, _ = x.shape
            x = x.reshape(batch, height // step, step, width // step, -1).swapaxes(2, 3)
            maps.append(x := jnp.tanh(layer(x.reshape(*x.shape[:3], -1))))
        return maps


def relative_l1(predicted, box):
    return jnp.abs(predicted - box[None]).sum(axis=1) / (4 * (box[2:] - box[:2]).sum())


def get_config():
    return aa.Config(
        batch_size=4,
        model=aa.ModelConfig(
            backbone=aa.BackboneConfig(weights=None, build=Patches),
            channels=8,
            tower_depth=1,
            norm_groups=1,
            initial_distance=1.5,
            convolution="xla",
        ),
        loss=aa.LossConfig(box_loss=relative_l1, boxes_per_chunk=1),
        decode=aa.DecodeConfig(score_threshold=0),
        data=aa.DataConfig(resize=aa.ResizeConfig(short_side=64, long_side=64)),
        optimizer=aa.OptimizerConfig(learning_rate=0.02, average_decay=0.5),
        schedule=aa.ScheduleConfig(epochs=3, warmup_steps=2),
        runtime=aa.RuntimeConfig(evaluations=2, report=False, peer_timeout_seconds=30),
    )
