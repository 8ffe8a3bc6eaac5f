import pickle
import sys
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import InputError
from autoassign_jax.mmdet.pth import Placeholder, read_pth, write_pth

CHECKPOINTS = Path(__file__).with_name("checkpoints")  # written by PyTorch: see generate.py there
both_formats = pytest.mark.parametrize("name", ["zip.pth", "legacy.pth"])


def rewrite(path, change):
    """Pass each member of a zip archive through `change(name, data)`."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name.removeprefix("archive/"), data))


@both_formats
def test_views_parameters_and_dtypes_read_as_pytorch_wrote_them(name):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = {
        "grid": grid,
        "transposed": grid.T,
        "window": grid[1:3, 2::2],
        "expanded": np.array([[18, 19]] * 3, np.float32),
        "scalar": np.array(13, np.float32),
        "empty": grid[:0],
        "parameter": grid / 4,
        "tagged": np.ones(2, np.float32),
        "half": (grid / 4).astype(np.float16),
        "bfloat16": (grid / 4).astype(jnp.bfloat16),
        "bool": grid > 10,
    }
    tensors = read_pth(CHECKPOINTS / name)["tensors"]
    assert list(tensors) == list(expected)
    for key, array in expected.items():
        np.testing.assert_array_equal(tensors[key], array, strict=True, err_msg=key)
    assert np.shares_memory(tensors["grid"], tensors["window"])


@both_formats
def test_objects_of_other_libraries_become_placeholders(name):
    checkpoint = read_pth(CHECKPOINTS / name)
    assert checkpoint["meta"]["classes"] == ("cat", "Bär")
    assert checkpoint["state_dict"]["running_var"].tolist() == [1, 1]
    assert isinstance(checkpoint["meta"]["cfg"], Placeholder)
    assert isinstance(checkpoint["meta"]["seed"], Placeholder)
    assert "HistoryBuffer" in repr(checkpoint["message_hub"]["log_scalars"]["train/loss"])


def test_both_formats_of_an_mmdetection_checkpoint_agree(shared):
    new = read_pth(shared("golden/model_small.pth"))
    old = read_pth(shared("golden/model_small_legacy.pth"))
    assert new["state_dict"]["backbone.conv1.weight"].shape == (4, 3, 7, 7)
    np.testing.assert_equal(new, old)


def test_nothing_that_the_file_names_is_imported_or_run(tmp_path, monkeypatch):
    (tmp_path / "users_plugin.py").write_text("def hook(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    marker = tmp_path / "marker"
    program = f"(cos\nmkdir\n(V{marker.as_posix()}\ntRcusers_plugin\nhook\n)Rl.".encode()
    write_pth(tmp_path / "a.pth", {})
    rewrite(tmp_path / "a.pth", lambda name, data: program if name == "data.pkl" else data)

    assert [isinstance(item, Placeholder) for item in read_pth(tmp_path / "a.pth")] == [True, True]
    assert not marker.exists()
    assert "users_plugin" not in sys.modules


@both_formats
def test_a_file_cut_short_anywhere_is_refused(name, tmp_path):
    data = (CHECKPOINTS / name).read_bytes()
    for length in [*range(0, len(data), 53), len(data) - 1]:
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(InputError, match=name):
            read_pth(tmp_path / name)


def test_a_view_past_its_storage_is_refused(tmp_path):
    write_pth(tmp_path / "a.pth", {"x": np.zeros(77, np.float32)})
    rewrite(tmp_path / "a.pth", lambda _, data: data.replace(b"(K\x4dt", b"(K\x4et"))  # shape 77 to 78
    with pytest.raises(InputError, match="past the end of its storage"):
        read_pth(tmp_path / "a.pth")


def test_a_file_from_a_big_endian_machine_reads_the_same(tmp_path):
    write_pth(tmp_path / "a.pth", {"x": np.array([1.5, -2], np.float32)})
    swapped = {"byteorder": b"big", "data/0": np.array([1.5, -2], ">f4").tobytes()}
    rewrite(tmp_path / "a.pth", swapped.get)
    assert read_pth(tmp_path / "a.pth")["x"].tolist() == [1.5, -2]


def test_foreign_and_missing_files_are_refused_with_the_cause(tmp_path):
    (tmp_path / "page.pth").write_text("<html>Not found</html>")
    (tmp_path / "pickle.pth").write_bytes(pickle.dumps({"a": 1}))
    np.savez(tmp_path / "arrays.npz", a=np.zeros(3))
    causes = {
        "page.pth": "does not start like one",
        "pickle.pth": "torch.save did not write",
        "arrays.npz": "zip archive of something else",
        "missing.pth": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_pth(tmp_path / name)


def test_what_is_written_reads_back(tmp_path):
    random = np.random.default_rng(0)
    checkpoint = {
        "state_dict": {
            "transposed": random.normal(size=(2, 3, 4)).astype(np.float32).transpose(2, 0, 1),
            "reversed": np.arange(5)[::-1],
            "bfloat16": random.normal(size=3).astype(jnp.bfloat16),
            "scalar": np.array(7),
            "empty": np.zeros((0, 4), np.float16),
        },
        "meta": {"classes": ("cat", "Bär"), "list": [1, -2.5, 2**70, None, True], "nothing": {}},
    }
    write_pth(tmp_path / "a.pth", checkpoint)
    read = read_pth(tmp_path / "a.pth")
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), read, checkpoint)


def test_a_value_that_cannot_be_written_leaves_no_file(tmp_path):
    with pytest.raises(TypeError, match="cannot hold"):
        write_pth(tmp_path / "a.pth", {"x": object()})
    assert not list(tmp_path.iterdir())
