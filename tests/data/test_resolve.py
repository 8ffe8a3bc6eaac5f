"""The choices for "auto" follow from the images and boxes, give way to the user's, and are kept by a run."""

import dataclasses
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest

import autoassign_jax as aa
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import with_fields
from autoassign_jax.data.loader import Pipeline
from autoassign_jax.data.resolve import resolve_cache
from autoassign_jax.models.tensors import tensors_of
from tests.training.runs import arrays_at, begin, record_of

AUTO = aa.load_config("finetune_auto")
SCENES = aa.generate_scenes(12, seed=0, size=64)


def data(size=(480, 640), side=50, boxes=5, count=100):
    image = np.zeros((*size, 3), np.uint8)
    corners = np.random.default_rng(0).uniform(0, min(size) - side, (boxes, 2))
    one = aa.Dataset.from_arrays([image], [np.hstack([corners, corners + side])], [[0] * boxes], ["thing"])
    return one.select([0] * count)


def fitted(dataset, config=AUTO, width=384, val=None):
    """With a frozen DINOv2 of this width, whose three taps are kept as float16."""
    return resolve_cache(aa.resolve(config, dataset), dataset, val or dataset[:20], 3 * width * 2)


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


def test_a_few_photos_and_a_second_round_get_fewer_steps():
    few, usual = (fitted(data(count=count)).schedule.steps for count in (5, 200))
    again = fitted(data(count=200), with_fields(AUTO, {"init_from": "earlier"})).schedule.steps
    assert few < usual / 2 and again == pytest.approx(usual / 2, abs=20)


def test_eight_model_labelled_images_lengthen_a_run_as_one_of_the_users_does():
    own = data(count=5)
    taught = dataclasses.replace(own[0], is_model_labelled=True)
    joined = dataclasses.replace(own, samples=[*own, *[taught] * 160])
    assert fitted(own).schedule.steps < fitted(joined).schedule.steps == fitted(data(count=25)).schedule.steps


@pytest.mark.parametrize(
    ("fields", "rate"),
    [
        ({"schedule.steps": 5400}, 1.2e-3),
        ({"schedule.steps": 240}, 1.8e-3),
        ({"schedule.steps": 20}, 2.5e-3),
        ({"schedule.steps": 20, "init_from": "earlier"}, 1.2e-3),
        ({"schedule.steps": 5400, "init_head": None}, 2.5e-3),
        ({"schedule.steps": 5400, "decode.tile": 320}, 2.5e-3),
        ({"optimizer.learning_rate": 0.01}, 0.01),
    ],
)
def test_a_short_run_and_a_random_head_get_a_higher_learning_rate(fields, rate):
    assert fitted(data(), with_fields(AUTO, fields)).optimizer.learning_rate == rate


def test_a_gpu_gets_a_larger_batch_and_a_longer_run(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    on_cpu = fitted(data(count=200))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    on_gpu = fitted(data(count=200))
    assert (on_cpu.batch_size, on_gpu.batch_size) == (2, 8)
    assert (
        on_gpu.schedule.steps > on_cpu.schedule.steps and on_gpu.data.cached_views > on_cpu.data.cached_views
    )


def test_a_validation_set_whose_features_cannot_be_kept_is_evaluated_less_often():
    assert [fitted(data(), val=data(count=count)).runtime.evaluations for count in (100, 10_000)] == [3, 1]


@pytest.mark.parametrize("width", [384, 768, 1536])
def test_the_views_fill_the_cache_without_overflowing_it_for_a_backbone_of_any_width(width, caplog):
    dataset = data(count=20)
    config = fitted(
        dataset, with_fields(AUTO, {"data.cache_gib": 0.3, "data.workers": 0, "schedule.steps": 2000}), width
    )
    assert config.data.cached_views == pytest.approx(0.3 * 2**30 / 20 / (24 * 21 * 6 * width), rel=0.35)

    class Zeros:
        batch_size, replaces_pixels = 1, True

        def abstract(self, shape):
            return jax.ShapeDtypeStruct((shape[0], shape[1] // 16, shape[2] // 16, 3 * width), np.float16)

        def __call__(self, images):
            return [np.zeros((len(x) // 16, x.shape[1] // 16, 3 * width), np.float16) for x in images]

    pipeline = Pipeline(dataset, config, Zeros())
    copies = 20 * config.data.cached_views
    assert [pipeline.copies_to_fill(steps) for steps in (3, 2000)] == [0, copies]
    assert sum(pipeline.fill_cache()) == copies and not pipeline.copies_to_fill(2000)
    assert len(list(itertools.islice(pipeline.batches(), 20))) == 20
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
    assert parse_config(["--config", "finetune_auto", *flags]) == config


def test_a_value_is_obeyed_even_if_it_is_the_default():
    config = fitted(data(boxes=500), with_fields(AUTO, {"schedule.epochs": 12, "decode.max_detections": 100}))
    assert (config.schedule.steps, config.decode.max_detections) == (None, 100)


def test_steps_of_none_ask_for_the_epochs():
    schedule = fitted(data(), parse_config(["--data", "any", "--schedule.steps", "None"])).schedule
    assert (schedule.epochs, schedule.steps) == (12, None)


def test_a_set_without_boxes_is_refused_although_nothing_can_be_chosen_from_it(tmp_path):
    with pytest.raises(aa.InputError, match="usable box"):
        aa.train(with_fields(AUTO, {"out": tmp_path}), train_data=data(boxes=0, count=4))


def test_resolving_again_changes_nothing():
    config = aa.resolve(AUTO, data())
    assert aa.resolve(config, data(side=6, boxes=500)) == config


def test_train_and_build_model_make_the_choices_of_resolve(tmp_path):
    config, sets = tiny_config(tmp_path), {"train_data": SCENES[:8], "val_data": SCENES[8:]}
    resolved = aa.resolve(config, SCENES[:8])
    begin(config, **sets)
    stored = aa.load_config(tmp_path / "config.json")
    assert stored == with_fields(resolved, {"data.cached_views": stored.data.cached_views})
    assert (
        aa.build_model(config, SCENES[:8]).config.strides == stored.model.strides != aa.ModelConfig().strides
    )


def test_the_sections_of_an_unresolved_config_have_their_defaults():
    config = tiny_config("run")
    detector = aa.Detector(aa.build_model(config, ["a"]), ["a"], resize=AUTO.data.resize, decode=AUTO.decode)
    counts = {"tile": None, "max_detections": 100, "candidates_per_level": 1000}
    assert (detector.resize, detector.decode) == (aa.ResizeConfig(), with_fields(AUTO.decode, counts))
    assert detector.model.config.strides == aa.ModelConfig().strides


def tiny_config(out):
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


def with_frozen_resnet(out):
    """As in the shipped config, a step then sees no pixels."""
    detail = {
        "vit.detail_weights": Path(__file__).parents[1] / "golden/tiny_pytorch.pth",
        "frozen_stages": 2,
        "width": None,
    }
    return with_fields(tiny_config(out), {f"model.backbone.{name}": x for name, x in detail.items()})


@pytest.mark.slow
def test_evaluations_on_kept_features_give_the_ap_of_the_saved_model(tmp_path):
    config = with_fields(with_frozen_resnet(tmp_path), {"schedule.steps": 120, "runtime.evaluations": "auto"})
    aps, val = [], SCENES[8:]
    aa.train(config, train_data=SCENES[:8], val_data=val, callbacks=[lambda _, x: aps.append(x.get("AP"))])
    aps = [ap for ap in aps if ap is not None]
    assert len(aps) == 3 and aps[-1] > 0
    assert aa.evaluate(aa.Detector.load(tmp_path), val).metrics["AP"] == pytest.approx(aps[-1], abs=1e-3)


@pytest.mark.slow
def test_a_run_trains_the_transformers_last_block_on_request(tmp_path):
    config = with_fields(tiny_config(tmp_path), {"model.backbone.vit.trained_blocks": 1, "schedule.steps": 2})
    aa.train(config, train_data=SCENES[:8], val_data=SCENES[8:])
    models = aa.build_model(config, SCENES.class_names), aa.Detector.load(tmp_path).model
    before, after = (tensors_of(model.backbone.vit) for model in models)
    moved = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "blocks.1.qkv.kernel" in moved and all(name.startswith(("blocks.1", "norm")) for name in moved)


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_broken_run_keeps_its_choices_under_other_rules_and_ends_bit_for_bit(
    tmp_path, monkeypatch, is_frozen
):
    def end(step, metrics):
        if step == 3:
            raise StopIteration

    def tiny(out):
        return with_frozen_resnet(out) if is_frozen else tiny_config(out)

    sets = {"train_data": SCENES[:8], "val_data": SCENES[8:]}
    monkeypatch.setattr("autoassign_jax.data.resolve.CROPS_PER_VIEW", 1)
    aa.train(tiny(tmp_path / "whole"), **sets)
    with pytest.raises(StopIteration):
        aa.train(tiny(tmp_path / "broken"), **sets, callbacks=[end])
    monkeypatch.setattr("autoassign_jax.data.resolve.MAX_VIEWS", 1)
    begin(tiny(tmp_path / "new"), **sets)
    new, stored = (record_of(tmp_path / name)["config"]["data"]["cached_views"] for name in ("new", "broken"))
    assert new == 1 < stored
    aa.train(tiny(tmp_path / "broken"), **sets)
    np.testing.assert_equal(arrays_at(6, tmp_path / "broken"), arrays_at(6, tmp_path / "whole"))
