"""Writing a measured table into a page of the docs."""

import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmarks.workers import ROOT

Cells = tuple[str, ...]


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of an {name[1] if name else platform.machine()}, JAX {version('jax')}"


def _split(page: str, section: str) -> tuple[str, str, str]:
    """A page's text before, between and after the comments <!-- section --> and <!-- end -->."""
    start = f"<!-- {section} -->\n"
    before, rest = (ROOT / "docs" / page).read_text("utf-8").split(start)
    end = rest.index("<!-- end -->")
    return before + start, rest[:end], rest[end:]


def publish(page: str, section: str, text: str) -> None:
    """Print `text`, and make it a section of a page."""
    print(text)
    before, _, after = _split(page, section)
    (ROOT / "docs" / page).write_text(f"{before}{text}\n{after}", "utf-8")


class Table(NamedTuple):
    """A section that is one table, whose rows are measured one by one."""

    page: str
    section: str
    header: Cells
    labels: Mapping[str, Cells]
    """The first cells of each row, in order and by its name."""

    def publish_row(self, name: str, figures: Cells) -> None:
        """The table keeps its other rows."""
        label, lines = self.labels[name], _split(self.page, self.section)[1].splitlines()[2:]
        published = [tuple(cell.strip() for cell in line.split("|")[1:-1]) for line in lines]
        known = {row[: len(label)]: row for row in (*published, label + figures)}
        rows = [known[each] for each in self.labels.values() if each in known]
        publish(self.page, self.section, markdown_table(self.header, rows))
