"""The docs stay true: links lead somewhere, the reference pages match the code, and the examples run.

The Python blocks of a page run in order, in a folder that holds a model at runs/quickstart. A block is only
checked for its syntax and imports if it has a "path/to/" to fill in, or if its fence is "```python slow".
"""

import ast
import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import autoassign_jax as aa
from autoassign_jax.config.records import flatten, to_record

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def prose(path):
    if path.suffix == ".ipynb":
        cells = json.loads(path.read_bytes())["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return BLOCK.sub("", path.read_text("utf-8"))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def python_blocks(page):
    return [
        (fence, code) for fence, code in BLOCK.findall(page.read_text("utf-8")) if fence.startswith("python")
    ]


def table_rows(text):
    return [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in text.splitlines()
        if line.startswith("| `")
    ]


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name
)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"(?:\]\(|src=\")(?!\w+:)([^)\"\s]+)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_configuration_page_has_every_field_with_its_default():
    documented = {}
    for section in prose(ROOT / "docs/configuration.md").split("\n### ")[1:]:
        prefix = section.split("`")[1] + "." if section.startswith("`") else ""
        for names, default, _ in table_rows(section):
            documented |= {prefix + name: default for name in re.findall(r"`(\w+)`", names)}
    defaults = dict(flatten(to_record(aa.Config())))
    assert documented.keys() == defaults.keys()
    del documented["model.backbone.weights"]  # given in words
    for name, text in documented.items():
        assert json.dumps(eval(text.strip("`"))) == json.dumps(defaults[name]), name


def test_the_api_page_has_every_public_name_with_its_parameters_or_fields():
    named = set()
    for names, description in table_rows(prose(ROOT / "docs/api.md")):
        for name, parameters in re.findall(r"`([\w.]+)(?:\((.*?)\))?`", names):
            path = "AutoAssign.__call__" if name == "model" else name
            value = functools.reduce(getattr, path.split("."), aa)
            named.add(path.split(".")[0])
            if parameters:
                signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
                assert re.findall(r"\w+", parameters) == [p for p in signature.parameters if p != "self"], (
                    name
                )
            assert all(f"`{field}`" in description for field in getattr(value, "_fields", ())), name
    assert named == set(aa.__all__)


@pytest.fixture(scope="module")
def untrained():
    config, names = aa.load_config("quickstart"), aa.generate_scenes(1, seed=0).class_names
    # XLA's own convolution is the quicker to compile.
    model = dataclasses.replace(config.model, num_classes=len(names), convolution="xla")
    return aa.Detector(aa.AutoAssign(model, rngs=nnx.Rngs(0)), names, resize=config.data.resize)


def check_config(config):
    """It can be stored, and its own network and loss terms fit the package's."""
    to_record(config)
    targets = aa.Targets(np.ones((1, 1, 4), np.float32), np.zeros((1, 1), int), np.ones((1, 1), bool))

    def loss(model):
        return aa.autoassign_loss(model(np.zeros((1, 64, 96, 3))), model.prior, targets, config.loss).total

    if config.loss != aa.LossConfig() or config.model.backbone.build:
        jax.eval_shape(loss, aa.AutoAssign(config.model, rngs=nnx.Rngs(0)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::autoassign_jax.OutOfMemoryWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if python_blocks(page)], ids=lambda page: page.name)
def test_the_python_examples_run(page, untrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    untrained.save("runs/quickstart/model")
    namespace = {"__name__": "__main__"}
    for fence, code in python_blocks(page):
        module = ast.parse(code)
        if fence == "python slow" or "path/to/" in code:
            module.body = [x for x in module.body if isinstance(x, ast.Import | ast.ImportFrom)]
        exec(compile(module, f"an example of {page.name}", "exec"), namespace)
        if "get_config" in namespace:
            check_config(namespace.pop("get_config")())
