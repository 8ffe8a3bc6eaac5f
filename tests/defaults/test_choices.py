"""No augmentation changes what a label means, and no choice of the recipe overrules a flag."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import autoassign_jax as aa
from tests.defaults.sets import Item, planned, scenes, write_coco

ARROW = np.array([(0, 0.5), (0.55, 0), (0.55, 0.33), (1, 0.33), (1, 0.67), (0.55, 0.67), (0.55, 1)])
DINOV2 = Path(__file__).parents[1] / "golden/tiny_dinov2.safetensors"
SMALL_NETWORK = (
    *("--backbone", DINOV2, "--model.backbone.vit.detail-weights", "None", "--model.backbone.depth", 18),
    *("--model.backbone.width", 4, "--model.channels", 8, "--model.norm-groups", 1, "--model.tower-depth", 1),
    *("--model.convolution", "xla"),
)


def arrow(degrees, size=1.0, disc=None):
    def draw(_):
        layer = Image.new("RGBA", (96, 96))
        ImageDraw.Draw(layer).ellipse((0, 0, 95, 95), fill=disc or (0, 0, 0, 0))
        ImageDraw.Draw(layer).polygon((48 + 95 * size * (ARROW - 0.5)).ravel().tolist(), fill="black")
        return layer.rotate(degrees)

    return draw


def glyph(text):
    def draw(rng):
        layer, font = Image.new("RGBA", (120, 120)), ImageFont.load_default(90)
        ImageDraw.Draw(layer).text((10, 5), text, "black", font, stroke_width=int(rng.integers(3)))
        return layer

    return draw


def either(*kinds):
    return lambda rng: kinds[rng.integers(len(kinds))](rng)


def bar(width, height):
    return lambda _: Image.new("RGBA", (width, height), "grey")


def pictures(*classes, count=16):
    """Four objects in each, of random classes and sizes, a little askew and loosely boxed."""
    rng, items = np.random.default_rng(0), []
    for number in range(count):
        image = Image.new("RGB", (128, 128), tuple(rng.integers(180, 250, 3).tolist()))
        boxes, labels = [], rng.integers(len(classes), size=4)
        for label, corner in zip(labels, itertools.product((4, 68), repeat=2), strict=True):
            layer = classes[label](rng).rotate(rng.uniform(-6, 6), expand=True)
            layer = layer.crop(layer.getbbox())
            layer.thumbnail((int(rng.integers(30, 56)),) * 2)
            image.paste(layer, corner, layer)
            boxes.append(np.array([*corner, *np.add(corner, layer.size)]) + rng.uniform(-1, 1, 4))
        items.append(Item(f"{number}.png", np.asarray(image), np.array(boxes), labels))
    return items


def chosen_flips(dataset, caplog):
    """The probabilities of a mirror, a vertical flip and a turn, as the log of `batches` gives them."""
    caplog.set_level("INFO", "autoassign_jax")
    aa.batches(dataset, aa.load_config("finetune_auto"))
    words = caplog.text.split()
    flags = ("flip", "vertical-flip", "quarter-turn")
    return tuple(float(words[words.index(f"--data.augment.{flag}-probability") + 1]) for flag in flags)


def as_dataset(items, class_names="abcdef"):
    _, images, boxes, labels = zip(*items, strict=True)
    return aa.Dataset.from_arrays(images, boxes, labels, list(class_names))


NOTHING, MIRROR, ALL = (0, 0, 0), (0.5, 0, 0), (0.5, 0.5, 0.5)
CASES = {
    "arrows to the left and right": ([arrow(0), arrow(180)], NOTHING),
    "arrows of one direction": ([arrow(0)], NOTHING),
    "round signs with small arrows": ([arrow(0, 0.4, "yellow"), arrow(180, 0.4, "yellow")], NOTHING),
    "digits": ([glyph(digit) for digit in "2357"], NOTHING),
    "b and d among symmetric letters": ([glyph(letter) for letter in "bdOXH"], NOTHING),
    "arrows up and down": ([arrow(90), arrow(270)], MIRROR),
    "lying and standing bars": ([bar(80, 25), bar(25, 80)], MIRROR),
    "one class that faces both sides": ([either(arrow(0), arrow(180))], MIRROR),
    "one class that faces every way": ([either(*map(arrow, range(0, 360, 30)))], ALL),
    "discs and squares": ([arrow(0, 0, "black"), bar(60, 60)], ALL),
}


@pytest.mark.parametrize(("classes", "expected"), CASES.values(), ids=CASES)
def test_only_harmless_mirrors_and_turns_are_chosen(classes, expected, caplog):
    assert chosen_flips(as_dataset(pictures(*classes)), caplog) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("LeftHand", NOTHING), ("eye_r", NOTHING), ("thumbs-down", MIRROR), ("bright cup", ALL)],
)
def test_a_class_that_is_named_after_a_direction_is_not_flipped_that_way(name, expected, caplog):
    assert chosen_flips(as_dataset(pictures(bar(60, 60)), [name]), caplog) == expected


def test_too_few_objects_leave_a_mirror_off(caplog):
    assert chosen_flips(as_dataset(pictures(*map(glyph, "234567"), count=1)), caplog) == NOTHING


@pytest.mark.slow
@pytest.mark.parametrize(("name", "turns"), [("chess", 0), ("chess_5", 0), ("aquarium", 0), ("bccd", 0.5)])
def test_real_sets_are_turned_only_if_they_have_no_up(shared, name, turns, caplog):
    assert chosen_flips(aa.open_dataset(shared(f"data/{name}")), caplog)[1:] == (turns, turns)


@pytest.mark.parametrize("name", ["quickstart", "finetune", "finetune_coco", "autoassign_1x", "dw_1x"])
def test_of_the_other_configs_only_the_coco_recipes_mirror_arrows(name, caplog):
    caplog.set_level("INFO", "autoassign_jax")
    config = aa.load_config(name)
    aa.batches(as_dataset(pictures(arrow(0), arrow(180))), config)
    is_recipe = name.endswith("_1x")
    assert (config.data.augment.flip_probability == 0.5) == is_recipe
    assert ("--data.augment.flip-probability 0.0" in caplog.text) != is_recipe


@pytest.fixture
def data():
    write_coco("data/train.json", scenes(16, 5, size=128))
    write_coco("data/val.json", scenes(4, 6, "held", size=128))
    return "--data", "data", *SMALL_NETWORK


@pytest.mark.slow
@pytest.mark.parametrize(("config", "epochs"), [("finetune_auto", 3), ("finetune_auto", 12), ("finetune", 3)])
def test_a_number_of_epochs_is_obeyed(data, config, epochs):
    log = planned(*data, "--schedule.epochs", epochs, "--batch-size", 2, config=config).log
    assert f"Training for {8 * epochs} steps" in log


@pytest.mark.slow
def test_batches_has_the_canvas_of_train_and_the_configs_classes(data):
    plan, config = planned(*data, config="finetune_auto"), aa.load_config("finetune_auto")
    assert "Warning" not in plan.log
    assert (
        next(aa.batches(aa.open_dataset("data"), config)).images.shape[1:3]
        == (plan.config["data"]["canvas"],) * 2
    )
    squares = dataclasses.replace(config, data=dataclasses.replace(config.data, classes=("square",)))
    targets = [x.targets for x in itertools.islice(aa.batches(aa.open_dataset("data"), squares), 8)]
    assert {label for x in targets for label in x.labels[x.valid].tolist()} == {0}


def test_the_batch_is_shared_by_all_devices(monkeypatch):
    monkeypatch.setattr("jax.device_count", lambda: 8)
    assert len(next(aa.batches(aa.generate_scenes(8, seed=0), aa.load_config("finetune_auto"))).images) == 8
