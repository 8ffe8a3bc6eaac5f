"""The recipe's choices follow from the images and boxes, give way to the user's, and are kept by a run."""

import json
from pathlib import Path

import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import with_fields
from autoassign_jax.data import recipe
from autoassign_jax.data.augment import plain_example
from autoassign_jax.data.plan import BatchPlan
from autoassign_jax.data.views import Views
from autoassign_jax.models.tensors import tensors_of
from autoassign_jax.structures import Extract
from autoassign_jax.training.checkpoints import Checkpoints
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.features import feature_bytes, feature_extractor
from autoassign_jax.training.opening import open_run
from autoassign_jax.training.step import MemoryPlan

AUTO = aa.load_config("finetune_auto")
SCENES = aa.generate_scenes(12, seed=0, size=64)


def data(size=(480, 640), side=50, boxes=5, count=100):
    image = np.zeros((*size, 3), np.uint8)
    corners = np.random.default_rng(0).uniform(0, min(size) - side, (boxes, 2))
    one = aa.Dataset.from_arrays([image], [np.hstack([corners, corners + side])], [[0] * boxes], ["thing"])
    return one.select([0] * count)


def fitted(dataset, config=AUTO, width=384):
    chosen = recipe.Recipe(config)
    chosen.fit_to_data(dataset)
    vit = aa.ViTConfig(blocks=12, width=width)
    chosen.fit_cache(dataset, feature_bytes(with_fields(config.model, {"backbone.vit": vit})))
    chosen.log()
    return chosen.config


def test_the_size_follows_the_objects_share_of_the_image_and_not_its_pixels():
    small, large = fitted(data()), fitted(data((1920, 2560), 200))
    assert small.data.resize == large.data.resize and small.decode.tile is large.decode.tile is None
    assert fitted(data(side=35)).data.resize.long_side > small.data.resize.long_side


def test_small_objects_in_large_images_get_tiles_in_which_they_are_large_enough():
    config = fitted(data((2000, 3000), 30))
    assert 24 <= 30 * config.data.resize.short_side / config.decode.tile <= 30


@pytest.mark.parametrize(("side", "strides"), [(6, (4, 8, 16, 32)), (50, (8, 16, 32))])
def test_tiny_objects_get_a_finer_level(side, strides):
    assert fitted(data(side=side)).model.strides == strides


def test_the_cap_on_detections_leaves_room_for_the_fullest_image():
    assert [fitted(data(boxes=n)).decode.max_detections for n in (5, 500)] == [100, 800]


def test_a_large_set_gets_more_steps_and_no_more_cache_than_allowed():
    small, large = fitted(data(count=20)), fitted(data(count=10_000))
    assert small.data.cached_views > 1 and large.data.cached_views == 0
    assert large.schedule.steps > small.schedule.steps


@pytest.mark.parametrize("width", [384, 768, 1536])
def test_the_views_fill_the_cache_without_overflowing_it_for_a_backbone_of_any_width(width, caplog):
    dataset = data(count=20)
    config = fitted(dataset, with_fields(AUTO, {"data.cache_gib": 0.4, "data.workers": 0}), width)
    assert config.data.cached_views == pytest.approx(
        0.4 * 2**30 / 20 / (28 * 21 * (6 * width + 768)), rel=0.35
    )
    plan = BatchPlan(dataset, config.data, batch_size=2, seed=0)

    def zeros(images):
        return [np.zeros((len(x) // 16, x.shape[1] // 16, 3 * width), np.float16) for x in images]

    views = Views(plan, lambda index, _: plain_example(dataset[index]), Extract(zeros, 1))
    for seed in range(1000):
        views(seed % 20, np.random.default_rng(seed))
    assert "cache is full" not in caplog.text


def test_a_flag_or_a_changed_field_wins_even_with_the_default_value():
    crowded = data(boxes=500, side=10)
    flags = "--data", "any", "--decode.max-detections=100", "--steps", "7", "--decode.tile", "0"
    config = fitted(crowded, parse_config(flags))
    assert (config.decode.max_detections, config.schedule.steps, config.decode.tile) == (100, 7, 0)
    config = fitted(crowded, with_fields(AUTO, {"data.resize.short_side": 200}))
    assert (config.data.resize, config.decode.tile) == (aa.ResizeConfig(short_side=200), None)


def test_each_choice_is_logged_as_its_flag(caplog):
    caplog.set_level("INFO", "autoassign_jax")
    config = fitted(data((2000, 3000), 30))
    flags = [word for line in caplog.text.splitlines() if line.startswith("  --") for word in line.split()]
    assert parse_config(["--config", "finetune_auto", *flags]) == with_fields(
        config, {"auto": ["batch_size"]}
    )


def test_an_unknown_field_is_refused():
    with pytest.raises(aa.InputError, match=r"auto names data\.size"):
        fitted(data(), with_fields(AUTO, {"auto": ["data.size"]}))


def tiny(out):
    vit = aa.ViTConfig(detail_weights=None)
    weights = Path(__file__).parents[1] / "golden/tiny_dinov2.safetensors"
    changes = {
        "out": out,
        "model.backbone": aa.BackboneConfig(weights=weights, depth=18, width=4, vit=vit),
        "model.channels": 8,
        "model.norm_groups": 1,
        "model.tower_depth": 1,
        "model.convolution": "xla",
        "data.resize": aa.ResizeConfig(short_side=64, long_side=64),
        "schedule.steps": 6,
        "runtime": aa.RuntimeConfig(checkpoint_minutes=0, evaluations=1, report=False),
    }
    return with_fields(AUTO, changes)


@pytest.mark.slow
def test_views_of_any_sizes_get_their_own_features_in_one_batch(tmp_path):
    with open_run(tiny(tmp_path), SCENES[:8], SCENES[8:]) as run:
        architecture = aa.build_model(run.config, SCENES.class_names).config
        state = run.last_good_state(CompiledStep(run.config, architecture, MemoryPlan(micro_batch_size=1)))
    images = [SCENES[0].image, SCENES[1].image[:32], SCENES[2].image[:, :48]]
    alone, together = (feature_extractor(architecture, state, batch_size=n).compute(images) for n in (1, 4))
    for got, want in zip(together, alone, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-3, atol=1e-4)


@pytest.mark.slow
def test_a_run_trains_the_transformers_last_block_on_request(tmp_path):
    config = with_fields(tiny(tmp_path), {"model.backbone.vit.trained_blocks": 1, "schedule.steps": 2})
    aa.train(config, train_data=SCENES[:8], val_data=SCENES[8:])
    models = aa.build_model(config, SCENES.class_names), aa.Detector.load(tmp_path).model
    before, after = (tensors_of(model.backbone.vit) for model in models)
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "blocks.1.qkv.kernel" in moved and all(name.startswith(("blocks.1", "norm")) for name in moved)


@pytest.mark.slow
def test_a_broken_run_keeps_its_choices_under_other_rules_and_ends_bit_for_bit(tmp_path, monkeypatch):
    def end(step, metrics):
        if step == 3:
            raise StopIteration

    sets = {"train_data": SCENES[:8], "val_data": SCENES[8:]}
    aa.train(tiny(tmp_path / "whole"), **sets)
    with pytest.raises(StopIteration):
        aa.train(tiny(tmp_path / "broken"), **sets, callbacks=[end])
    stored = json.loads((tmp_path / "broken/config.json").read_text())["config"]["data"]["cached_views"]
    monkeypatch.setattr(recipe, "MAX_VIEWS", 1)
    with open_run(tiny(tmp_path / "new"), *sets.values()) as new:
        assert new.config.data.cached_views == 1 < stored
    aa.train(tiny(tmp_path / "broken"), **sets)
    got, want = (
        Checkpoints(tmp_path / x / "checkpoints", keep=2).read(6).arrays for x in ("broken", "whole")
    )
    np.testing.assert_equal(got, want)
