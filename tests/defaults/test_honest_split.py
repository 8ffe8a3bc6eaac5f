"""The reported AP is that of images that training has not seen."""

import cProfile
import io
import json
import pstats
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.commands import run_command
from tests.defaults.sets import TINY, Item, names, planned, problems, scenes, split_of, write_coco, write_yolo

SCENES, HELD = scenes(60, 1), scenes(6, 2, "held")


def brightened(item, name):
    return item._replace(name=name, image=(0.85 * item.image + 10).astype(np.uint8))


def mirrored(item, name):
    boxes = item.boxes.copy()
    boxes[:, [0, 2]] = item.image.shape[1] - boxes[:, [2, 0]]
    return item._replace(name=name, image=item.image[:, ::-1], boxes=boxes)


def turned(item, name):
    x1, y1, x2, y2 = item.boxes.T
    return item._replace(
        name=name, image=np.rot90(item.image), boxes=np.column_stack([y1, 64 - x2, y2, 64 - x1])
    )


def shifted(item, name):
    return item._replace(
        name=name, image=np.roll(item.image, 1, axis=1), boxes=item.boxes + np.array([1, 0, 1, 0])
    )


def saved_again(item, name):
    file = io.BytesIO()
    Image.fromarray(item.image).resize((128, 128)).save(file, "JPEG", quality=90)
    return item._replace(name=name, image=np.asarray(Image.open(file)), boxes=2 * item.boxes)


def fixed_camera(count, prefix, seed=0):
    """One busy background, with a small object in another place in each frame."""
    background = np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    items = []
    for at, cell in enumerate(np.random.default_rng(0).permutation(400)[seed:][:count].tolist()):
        image, x, y = background.copy(), 6 * (cell % 20), 6 * (cell // 20)
        image[y : y + 10, x : x + 10] = 255
        items.append(Item(f"{prefix}{at}.png", image, np.array([[x, y, x + 10, y + 10]]), np.array([0])))
    return items


def share_with_a_neighbour(held, trained):
    def frame(name):
        video, number = re.fullmatch(r"(.*?)(\d+)\.\w+", name).groups()
        return video, int(number)

    order = sorted(held | trained, key=frame)
    pairs = [(a, b) for a, b in zip(order, order[1:], strict=False) if frame(a)[0] == frame(b)[0]]  # noqa: RUF007
    return len({x for pair in pairs for x in pair if x in held and set(pair) & trained}) / len(held)


@pytest.mark.parametrize("copy", [brightened, mirrored, turned, shifted, saved_again])
def test_copies_stay_on_one_side_whatever_their_names(copy):
    copies = [copy(item, f"other{59 - at}.png") for at, item in enumerate(SCENES)]
    write_coco("data/all.json", SCENES + copies)
    plan = planned("--data", "data")
    assert 12 <= len(plan.val) <= 36 and len(plan.train) + len(plan.val) == 120
    assert [item.name in plan.val for item in SCENES] == [item.name in plan.val for item in copies]


def test_roboflows_copies_stay_on_one_side_however_unlike_they_look():
    items = [x._replace(name=f"photo{at // 3}_jpg.rf.{at:032x}.png") for at, x in enumerate(SCENES)]
    write_coco("data/all.json", items)
    plan = planned("--data", "data")
    sources = [{name.partition("_")[0] for name in side} for side in (plan.train, plan.val)]
    assert all(sources) and not sources[0] & sources[1]


@pytest.mark.parametrize("frames", [15, 200])
def test_the_frames_of_one_video_are_held_out_in_stretches(frames):
    write_coco("data/all.json", fixed_camera(frames, "frame"))
    plan = planned("--data", "data")
    assert 0.07 < len(plan.val) / frames < 0.38
    assert share_with_a_neighbour(plan.val, plan.train) <= (0.25 if frames > 100 else 2 / 3)


@pytest.mark.slow
def test_few_held_out_aerial_frames_have_a_neighbour_in_training(shared):
    plan = planned("--data", shared("data/aerial_cars/train.json"))
    assert len(plan.val) >= 5 and share_with_a_neighbour(plan.val, plan.train) <= 0.25


def test_no_image_changes_sides_when_images_are_added_before_or_after_it():
    held = []
    for items in (SCENES[20:40], SCENES):
        write_coco("data/all.json", items)
        held.append(planned("--data", "data").val)
    assert held[0] == held[1] & names(SCENES[20:40]) and 10 <= len(held[1]) <= 14
    assert planned("--data", "data", "--seed", 1).val != held[1]


@pytest.mark.slow
def test_a_run_and_one_that_starts_from_it_keep_its_split_under_new_names():
    write_coco("data/all.json", SCENES[:20])
    run_command("train", "--config", TINY, "--data", "data", "--steps", 1, "--out", "run")
    trained, held = split_of("run")
    scored = run_command("eval", "run", "--config", TINY, "--data", "data", "--json")
    assert json.loads(scored.stdout)["images"] == len(held) and "Warning" not in scored.stderr
    new_names = {item.name: f"renamed{7 * at}.png" for at, item in enumerate(SCENES)}
    write_coco("more/all.json", [item._replace(name=new_names[item.name]) for item in SCENES])
    second = planned("--data", "more", "--init-from", "run", "--seed", 5)
    run_command("train", "--resume", "run", "--config", TINY, "--data", "more", "--steps", 2)
    for now_trained, now_held in (split_of("run"), (second.train, second.val)):
        assert {new_names[x] for x in trained} < now_trained and {new_names[x] for x in held} < now_held


def test_a_class_with_one_image_stays_in_training():
    rare = [item._replace(labels=np.full_like(item.labels, at == 3)) for at, item in enumerate(SCENES[:6])]
    write_coco("data/all.json", rare)
    for seed in range(4):
        plan = planned("--data", "data", "--seed", seed, "--data.val-fraction", 0.5)
        assert rare[3].name in plan.train and plan.val and not plan.val & plan.train


def test_a_single_image_serves_both_splits_with_a_warning():
    write_coco("data/all.json", SCENES[:1])
    plan = planned("--data", "data")
    assert plan.train == plan.val == {"scene0.png"} and "says nothing about new images" in plan.log


def test_training_leaves_out_the_validation_images_under_any_name_and_size():
    copies = [HELD[0], HELD[1]._replace(name="again.png"), saved_again(HELD[2], "larger.png")]
    write_coco("data/train.json", SCENES[:8] + copies)
    write_coco("data/val.json", HELD)
    plan = planned("--data", "data")
    assert (plan.train, plan.val) == (names(SCENES[:8]), names(HELD))
    assert all(name in problems("data")["same image in two splits"] for name in names(copies))


def test_a_validation_split_that_is_the_training_split_gives_way_to_a_held_out_one():
    write_yolo("data", SCENES[:20])
    Path("data/data.yaml").write_text("train: images\nval: images\nnames: [circle, square, triangle]")
    plan = planned("--data", "data")
    assert plan.val and not plan.val & plan.train and plan.val | plan.train == names(SCENES[:20])


def test_check_data_names_near_copies_and_not_the_other_photos_of_a_fixed_camera():
    copies = [
        copy(SCENES[at], f"copy{at}.png") for at, copy in enumerate([brightened, mirrored, turned, shifted])
    ]
    write_coco("data/train.json", SCENES + fixed_camera(20, "monday"))
    write_coco("data/val.json", HELD + copies + fixed_camera(20, "tuesday", seed=20))
    found = problems("data")
    named = found.get("near-copies in two splits", "") + found.get("same image in two splits", "")
    assert set(re.findall(r"(?:copy|held|tuesday)\d+\.png", named)) == names(copies)


@pytest.mark.slow
def test_the_work_of_check_data_is_linear_even_where_all_photos_look_alike():
    calls = []
    for count in (50, 50, 200):
        write_coco(f"data{len(calls)}/train.json", fixed_camera(count, "a"))
        write_coco(f"data{len(calls)}/val.json", fixed_camera(count, "b", seed=count))
        with cProfile.Profile() as profile:
            problems(f"data{len(calls)}")
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] < 4.4 * calls[1]


def test_check_data_judges_by_the_config_that_train_would_use():
    tiny = [
        item._replace(boxes=np.array([[12, 12, 15, 15]]), labels=np.array([0]))
        for item in scenes(4, 1, size=1024)
    ]
    write_coco("data/all.json", tiny)
    assert "box too small" in problems("data", "--config", "autoassign_1x")
    assert "box too small" not in problems("data")
