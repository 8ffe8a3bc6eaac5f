"""The public names load on first use. What must keep working is what the docs show: see test_docs.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import autoassign_jax


def test_every_name_of_the_stub_can_be_imported_and_is_listed():
    stub = Path(autoassign_jax.__file__).with_suffix(".pyi").read_text()
    names = sorted(re.findall(r"import (\w+) as \1$", stub, re.MULTILINE))
    assert autoassign_jax.__all__ == dir(autoassign_jax) == names
    assert [name for name in names if not hasattr(autoassign_jax, name)] == []


def test_another_name_is_an_import_error():
    with pytest.raises(ImportError, match="cannot import name 'Trainer'"):
        from autoassign_jax import Trainer  # noqa: F401


def test_configs_load_no_jax_and_the_guard_nothing_else():
    code = """
import sys, autoassign_jax
heavy = {"jax", "flax", "optax", "orbax", "cv2", "PIL", "matplotlib", "tensorflow_datasets"}
autoassign_jax.load_config("autoassign_1x")
print(sorted(heavy & set(sys.modules)))
autoassign_jax.oom_guard
print(sorted(heavy & set(sys.modules)))
"""
    output = subprocess.run(
        [sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert output.splitlines() == ["[]", "['jax']"]


@pytest.mark.parametrize("module", ["benchmarks.accelerator", "tests.training.test_memory"])
def test_the_checks_for_a_gpu_load_no_reader_of_data(module):
    code = f"""
import sys, {module}
print(sorted({{"cv2", "pillow_heif", "pycocotools", "tensorflow_datasets", "tyro"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1]) == b"[]\n"
