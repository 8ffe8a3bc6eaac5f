"""Writing a measured table into a page of the docs."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.workers import ROOT


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{os.cpu_count()} cores of an {name[1] if name else platform.machine()}, JAX {version('jax')}"


def publish(page: str, section: str, text: str) -> None:
    """Print `text`, and put it between the comments <!-- section --> and <!-- end --> of a page."""
    print(text)
    path, start = ROOT / "docs" / page, f"<!-- {section} -->\n"
    before, rest = path.read_text("utf-8").split(start)
    path.write_text(f"{before}{start}{text}\n{rest[rest.index('<!-- end -->') :]}", "utf-8")
