import collections
import json
import subprocess
import sys

from PIL import Image

from autoassign_jax.cli.check_data import main
from tests.data.exports import coco, write_coco


def run_json(capsys, *arguments):
    status = main([*map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_every_export_gives_its_counts_from_its_folder(shared, capsys):
    root = shared("data/exports")
    for name, expected in json.loads((root / "expected.json").read_text()).items():
        splits = [expected, *expected.get("other_splits", {}).values()]
        status, found = run_json(capsys, root / name)
        assert status == 0, name
        assert [found[key] for key in ("images", "boxes")] == [
            sum(s[key] for s in splits) for key in ("images", "boxes")
        ]
        assert found["boxes_per_class"] == sum(
            (collections.Counter(s["boxes_per_class"]) for s in splits), collections.Counter()
        )
        assert not any(problem["kind"] == "unreadable image" for problem in found["problems"]), name


def test_counts_are_as_annotated_and_every_problem_is_listed(tmp_path, capsys):
    write_coco(tmp_path / "train.json", coco(["a.jpg", "b.jpg"], bbox=[10, 5, 400, 40]), tmp_path)
    write_coco(tmp_path / "val.json", coco(["gone.jpg"]))
    status, found = run_json(capsys, tmp_path)
    assert (status, found["images"], found["boxes_per_class"]) == (2, 3, {"cat": 3})
    kinds = [problem["kind"] for problem in found["problems"]]
    assert kinds == ["box past the edge"] * 2 + ["unreadable image", "too many unreadable images"]
    status, found = run_json(capsys, tmp_path, "--split", "train")
    assert (status, found["images"], found["box_sides"]["annotated"]["median"]) == (0, 2, 126.5)


def test_names_stay_plain_text_and_the_data_folder_is_left_alone(tmp_path, capsys, monkeypatch):
    write_coco(tmp_path / "x.json", coco(categories=[(1, "[red]猫\x1b[2J")]), tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(["."]) == 0
    printed = capsys.readouterr().out
    assert "[red]猫\\x1b[2J" in printed and "\x1b" not in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jpg", "x.json"]
    with Image.open(printed.split("Contact sheet: ")[1].strip()) as sheet:
        assert sheet.width > 400


def test_it_runs_without_jax_and_in_an_ascii_terminal(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    write_coco(tmp_path / "x.json", coco(categories=[(1, "猫")]), tmp_path)
    code = "import sys, autoassign_jax.cli.main as c; sys.exit(c.main() or 'jax' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, "check-data", tmp_path], check=True, capture_output=True
    )
    assert b"\\u732b" in done.stdout
