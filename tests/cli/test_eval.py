import json
from pathlib import Path

import pytest
from PIL import Image

from autoassign_jax import Detector, build_model, load_config
from tests.commands import run_command
from tests.inference.finder import COLOURS, RESIZE, make_detector, rectangles

CUSTOM_BACKBONE = """
from flax import nnx
from autoassign_jax import BackboneConfig, Config, ModelConfig

class Strided(nnx.Module):
    def __init__(self, rngs):
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return [self.dropout(x[:, ::stride, ::stride]) for stride in (8, 16, 32)]

def get_config():
    backbone = BackboneConfig(weights=None, build=Strided)
    small = {"channels": 4, "norm_groups": 1, "tower_depth": 1, "convolution": "xla"}
    return Config(model=ModelConfig(backbone=backbone, initial_class_probability=0.5, **small))
"""


@pytest.fixture(autouse=True)
def _data(monkeypatch, tmp_path):
    """Rectangles in COCO's format, with another order and other ids than the detector's."""
    monkeypatch.chdir(tmp_path)
    Path("data/images").mkdir(parents=True)
    categories = [{"id": 3 - label, "name": name} for label, name in enumerate(COLOURS)]
    document = {"images": [], "annotations": [], "categories": categories}
    for sample in rectangles([(96, 128)] * 4):
        Image.fromarray(sample.image).save(f"data/images/{sample.name}")
        left, top, right, bottom = sample.boxes[0].tolist()
        box = {"category_id": 3 - int(sample.labels[0]), "bbox": [left, top, right - left, bottom - top]}
        document["images"].append(
            {"id": sample.image_id, "file_name": sample.name, "height": 96, "width": 128}
        )
        document["annotations"].append({"id": sample.image_id, "image_id": sample.image_id, **box})
    Path("data/val.json").write_text(json.dumps(document))
    Path("data/train.json").write_text(json.dumps(document | {"annotations": []}))


@pytest.fixture
def use(monkeypatch):
    return lambda detector: monkeypatch.setattr(Detector, "load", lambda *_, config: detector)


def run_json(*arguments, status=0):
    return json.loads(run_command("eval", *arguments, "--json", status=status).stdout)


def refusal(*arguments):
    return run_command("eval", *arguments, status=2).stderr


def words(done):
    """The lines that were printed, without their alignment."""
    return {" ".join(line.split()) for line in done.stdout.splitlines()}


def test_a_model_is_scored_on_the_validation_split_with_classes_matched_by_name(use):
    use(make_detector(("red", "green", "violet")))
    figures = run_json("model", "--data", "data")
    assert figures["ap_per_class"] == pytest.approx({"red": 1, "green": 1, "blue": 0})
    assert (figures["AP"], figures["split"], figures["images"]) == (pytest.approx(2 / 3), "val", 4)
    lines = run_command("eval", "model", "--data", "data").stdout.splitlines()
    assert {"AP50   0.667", "APs        -", "blue   0.000"} <= set(lines)


def test_other_names_are_refused_unless_ids_are_to_match(use):
    use(make_detector(("rot", "grün", "blau"), (3, 2, 1)))
    assert "share no name" in refusal("model", "--data", "data")
    assert run_json("model", "--data", "data", "--match-ids")["AP"] == pytest.approx(1)


def test_an_unreadable_image_lowers_the_score_and_fails_the_command(use):
    use(make_detector())
    Path("data/images/1.png").write_bytes(Path("data/images/1.png").read_bytes()[:100])
    figures = run_json("model", "--data", "data", status=2)
    assert figures["unreadable"] == ["1.png"] and figures["ap_per_class"]["green"] == 0


def test_the_flags_set_a_models_cap_and_threshold(use):
    use(make_detector())
    figures = run_json("model", "--data", "data", "--errors", "--max-detections", 150, "--min-score", 0.75)
    assert (figures["max_detections"], figures["errors"]["min_score"]) == (150, 0.75)


def test_a_split_without_boxes_is_refused():
    assert "no boxes to score" in refusal("model", "--data", "data", "--split", "train")


def test_what_predict_writes_is_scored_by_its_names(use):
    use(make_detector())
    run_command("predict", "model", "data/images", "--no-pictures")
    assert run_json("predictions/predictions.json", "--data", "data")["AP"] == pytest.approx(1)
    for other, message in (("1.png", "both 'data/images/1.png' and '1.png'"), ("9.png", "no single image")):
        Path(other).write_bytes(Path("data/images/1.png").read_bytes())
        run_command("predict", "model", "data/images", other, "--no-pictures", "--overwrite")
        assert message in refusal("predictions/predictions.json", "--data", "data")


def test_a_plain_results_file_is_scored_by_its_ids():
    truth = json.loads(Path("data/val.json").read_text())["annotations"]
    Path("results.json").write_text(json.dumps([truth[1] | {"score": 0.5}]))
    figures = run_json("results.json", "--data", "data/val.json")
    assert figures["ap_per_class"] == pytest.approx({"red": 0, "green": 1, "blue": 0})
    Path("results.json").write_text(json.dumps([row | {"score": 0.5} for row in truth]))
    assert "confusions" not in run_command("eval", "results.json", "--data", "data", "--errors").stdout


@pytest.mark.slow
def test_both_commands_load_a_custom_backbone_given_its_config():
    Path("custom.py").write_text(CUSTOM_BACKBONE)
    Detector(build_model(load_config("custom.py"), COLOURS), COLOURS, resize=RESIZE).save("model")
    assert "config" in refusal("model", "--data", "data")
    direct = run_json("model", "--data", "data", "--config", "custom.py")
    run_command("predict", "model", "data/images", "--config", "custom.py")
    assert direct["AP50"] > 0 and run_json("predictions/predictions.json", "--data", "data") == direct


def test_models_and_results_are_set_side_by_side_with_their_errors(use):
    use(make_detector(("green", "red", "blue")))
    truth = json.loads(Path("data/val.json").read_text())["annotations"]
    Path("results.json").write_text(json.dumps([row | {"score": 0.5} for row in truth]))
    swapped, perfect = run_json("model", "results.json", "--data", "data", "--report", "out/page.html")
    assert (swapped["model"], perfect["AP"]) == ("model", pytest.approx(1))
    assert swapped["errors"]["ap50_lost"]["class"] == pytest.approx(2 / 3)
    assert swapped["errors"]["recall"] == {"red": 0, "green": 0, "blue": 1}
    assert {"true": "red", "predicted": "green", "count": 2} in swapped["errors"]["confusion"]
    assert "Side by side" in Path("out/page.html").read_text("utf-8")
    lines = words(run_command("eval", "model", "results.json", "--data", "data", "--errors"))
    assert {"model results.json", "AP50 0.333 1.000", "class 0.667 0.000", "red -> green 2 0"} <= lines
    assert "is left alone" in refusal("model", "--data", "data", "--report", "data/val.json")


def test_names_are_printed_whole_and_as_they_are(monkeypatch):
    names = ["[bold]:cat:[/]", "long " * 60 + "name", "\x1b[2Jwipe"]
    document = json.loads(Path("data/val.json").read_text())
    categories = [{"id": key, "name": name} for key, name in enumerate(names, 1)]
    Path("data/val.json").write_text(json.dumps(document | {"categories": categories}))
    Path("[red]a.json").write_text("[]")
    monkeypatch.setenv("COLUMNS", "20")
    lines = words(run_command("eval", "[red]a.json", "[red]a.json", "--data", "data"))
    assert {"[red]a.json [red]a.json", *(f"{name} 0.000 0.000" for name in names[:2])} <= lines
    assert "\\x1b[2Jwipe 0.000 0.000" in lines


def test_the_only_split_is_scored_whole_with_a_warning_unless_a_run_tells_what_it_trained_on(use):
    use(make_detector())
    Path("data/train.json").unlink()
    Path("data/val.json").rename("data/all.json")
    done = run_command("eval", "model", "--data", "data", "--json")
    assert json.loads(done.stdout)["images"] == 4 and "says nothing about new ones" in done.stderr
