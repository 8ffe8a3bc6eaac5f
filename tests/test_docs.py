"""The docs stay true: links lead somewhere, commands parse, examples run, and the reference is current.

The `python` blocks of a page run in order, in an empty folder, with the files of tests/examples.py. Code that
needs a package which the tests lack, such as mmdetection, is fenced as `py`, and is only compiled.
"""

import ast
import dataclasses
import functools
import importlib
import json
import re
import shlex
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import tyro
from markdown_it import MarkdownIt

import autoassign_jax as aa
from autoassign_jax.cli.main import COMMANDS
from autoassign_jax.cli.train import parse_config
from autoassign_jax.config.records import functions_of, to_record
from autoassign_jax.structures import Batch
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.step import MemoryPlan
from docs import reference
from tests import examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
STORED_RUN = ROOT / "tests/release_2/finished"
COMMAND = re.compile(r"(?:^|&& |srun )\s*(autoassign |python train\.py )([^&|;\n]*)", re.MULTILINE)
SHELL_WORDS = {"FILE": "quickstart", "CONFIG": "quickstart", "N": "1", "PIXELS": "128", "$id": "0"}
"""What a reader puts in place of these words of a command."""
REQUIRED = {
    "export": "MODEL --format onnx --out PATH",
    "eval": "MODEL --data PATH",
    "predict": "MODEL FILES",
    "check-data": "PATH",
}
"""What a sentence may leave out of a command whose flag it mentions."""


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@functools.cache
def tokens(page):
    """The Markdown tokens of a page or of a notebook's prose, each followed by its inline ones."""
    text = page.read_text("utf-8")
    if page.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    blocks = MarkdownIt().enable("table").parse(text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    found = tokens(page)
    headings = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def fenced(page, language):
    fences = [token for token in tokens(page) if token.type == "fence"]
    return [fence.content for fence in fences if fence.info.split()[:1] == [language]]


def shell_text(page):
    """All code of a page that may be a command or a flag."""
    indented = [token.content for token in tokens(page) if token.type == "code_block"]
    inline = [token.content for token in tokens(page) if token.type == "code_inline"]
    for command, required in REQUIRED.items():
        inline = [
            code.replace(f"autoassign {command} -", f"autoassign {command} {required} -") for code in inline
        ]
    return "\n".join([*fenced(page, "sh"), *indented, *inline]).replace("\\\n", " ")


def commands(page):
    """The arguments of each `autoassign` command, of which train.py is one."""
    for program, rest in COMMAND.findall(shell_text(page)):
        words = [SHELL_WORDS.get(word, word) for word in shlex.split(rest, comments=True)]
        yield words if program == "autoassign " else ["train", *words]


def parse(command, *arguments):
    """Read a command's arguments as the command does, and run nothing."""
    if command in ("--help", "--version"):
        return
    assert command in COMMANDS
    if not arguments or arguments[0].startswith("--help"):
        return
    if command == "train":
        parse_config(arguments)
    else:
        module = importlib.import_module(f"autoassign_jax.cli.{command.replace('-', '_')}")
        tyro.cli(module.Arguments, args=arguments)


def field_names(config, prefix=""):
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        yield prefix + field.name
        if dataclasses.is_dataclass(value):
            yield from field_names(value, f"{prefix}{field.name}.")


def check_config(config):
    """It can be stored, and its own network, loss and optimiser fit the training step."""
    to_record(config)
    if functions_of(config):
        step = CompiledStep(config, config.model, MemoryPlan(micro_batch_size=1))
        step.trace(Batch.abstract(step.config.batch_size, (64, 96), 8))


@each([*PAGES, *NOTEBOOKS, ROOT / "CHANGELOG.md"])
def test_relative_links_lead_to_a_file_and_a_heading(page):
    links = [token.attrs[key] for token in tokens(page) for key in ("href", "src") if key in token.attrs]
    broken = []
    for link in map(urlsplit, links):
        target = page.parent / link.path if link.path else page
        if link.scheme:
            continue
        if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


def test_the_readme_leads_to_every_page():
    links = {token.attrs.get("href") for token in tokens(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= links


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_what_the_docstrings_give(name):
    committed = (ROOT / "docs" / name).read_text("utf-8")
    assert committed == reference.PAGES[name](), "Run `python -m docs.reference`."


def test_the_reference_lists_every_public_name():
    assert set(aa.__all__) <= set(re.findall(r"`(\w+)[`(]", reference.api_page()))


@each([page for page in PAGES if list(commands(page))])
def test_the_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.refuse_network(monkeypatch)
    shutil.copytree(ROOT / "configs", "configs")
    for words in commands(page):
        if "--resume" in words[:-1]:
            words[words.index("--resume") + 1] = str(STORED_RUN)
        print("autoassign", *words)  # names the command that fails
        parse(*words)


def test_every_dotted_flag_is_a_field_of_the_config():
    text = "\n".join(map(shell_text, PAGES))
    flags = set(re.findall(r"--([a-z]+\.[a-z.-]+)", text)) - {"a.b"}  # which stands for any flag
    names = {flag.replace(".no-", ".").replace("-", "_") for flag in flags}
    assert names and names <= set(field_names(aa.Config()))


def test_the_examples_for_other_environments_compile():
    for page in PAGES:
        for code in fenced(page, "py"):
            ast.parse(code, page.name)


@pytest.mark.slow
@each([page for page in PAGES if fenced(page, "python")])
def test_the_python_examples_run(page, untrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples.keep_small(monkeypatch)
    examples.refuse_network(monkeypatch)
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(fenced(page, "python"), start=1):
        examples.write_placeholders(code, untrained)
        exec(compile(examples.with_small_arrays(code), f"example {number} of {page.name}", "exec"), namespace)
        if "get_config" in namespace:
            check_config(namespace.pop("get_config")())
