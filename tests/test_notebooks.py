"""The notebooks run from top to bottom, and are committed with small pictures and clean outputs.

notebooks/refresh.py renews those outputs.
"""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"

# Follows the cell that is tagged "parameters". XLA's own convolution is the quicker to compile.
FEW_STEPS = """
EARLY_STEPS = LATER_STEPS = 2
config = replace(
    config,
    batch_size=2,
    model=replace(config.model, convolution="xla"),
    data=replace(config.data, max_train_images=4, max_val_images=8),
    schedule=replace(config.schedule, steps=2),
)
"""


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def count_pictures(notebook):
    return sum(
        bool({"image/png", "image/jpeg"} & set(output.get("data", ()))) for output in outputs(notebook)
    )


def execute(name, folder):
    notebook = nbformat.read(FOLDER / name, as_version=4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source += FEW_STEPS
    return NotebookClient(notebook, timeout=None, startup_timeout=600).execute(cwd=folder)


@pytest.fixture(autouse=True)
def _private_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pictures"), [("1_train_and_predict.ipynb", 2), ("2_assignment.ipynb", 5)])
def test_a_training_notebook_runs_and_draws_its_pictures(name, pictures, tmp_path):
    assert count_pictures(execute(name, tmp_path)) == pictures


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps memory with RLIMIT_DATA")
def test_the_memory_notebook_reaches_each_rung_that_it_describes(tmp_path):
    text = "".join(output.get("text", "") for output in outputs(execute("3_out_of_memory.ipynb", tmp_path)))
    assert "Out of memory: True" in text
    assert re.findall(r"Rung: (\w+)", text) == ["chunks", "chunks", "bfloat16", "retry"]
    assert re.search(r"  bfloat16: .*beyond the tolerance", text)
    assert re.search(r"  cpu: .*Out of memory", text)


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_committed_as_run_in_order_small_and_without_local_paths(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert count_pictures(notebook) and path.stat().st_size < 400_000
    for output in outputs(notebook):
        assert output.output_type != "error"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w.])/\w+/|\x1b", text), text
