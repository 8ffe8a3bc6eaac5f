"""What can be wrong with a data set: the limits that it must keep, and its problems, collected and worded."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Literal

from autoassign_jax.errors import InputError

MEBIBYTE = 2**20

# Full COCO and LVIS are within these limits. docs/data-formats.md states them.
MAX_IMAGE_PIXELS = 175_000_000
MAX_IMAGE_BYTES = 1024 * MEBIBYTE
MAX_BOXES_PER_IMAGE = 10_000
MAX_CLASSES = 100_000
MAX_ERRORS_PER_FILE = 10_000
MAX_JSON_BYTES = 2048 * MEBIBYTE
MAX_LIST_BYTES = 256 * MEBIBYTE
"""A text file that lists the images of a split."""
MAX_TABLE_BYTES = 128 * MEBIBYTE
"""A CSV, CVAT, JSON Lines or JSON file other than COCO's. These are parsed whole."""
MAX_LABEL_BYTES = 16 * MEBIBYTE
"""The XML or text file of one image."""
MAX_YAML_BYTES = 2 * MEBIBYTE
MAX_NESTING = 100
"""Levels of an XML or YAML file. JSON is bounded by Python's recursion limit."""
MAX_COORDINATE = 1e9
MAX_FOLDER_DEPTH = 6
MAX_SEARCHED_FILES = 2_000_000
"""Files and folders looked at under one folder, so that a wrong path such as / is soon refused."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """Something wrong with a data set. An error stops training; a warning does not."""

    severity: Literal["error", "warning"]
    kind: str
    file: str
    entry: str
    message: str
    """What is wrong, what is done about it, and how to fix it."""


class TooManyErrors(InputError):
    """A file has so many errors that listing more of them would only fill the memory."""


class Problems(list[Problem]):
    """The problems found so far. Readers go on after one, so that the user sees them all at once."""

    def warn(self, kind: str, file: object, entry: str, message: str) -> None:
        self.append(Problem(severity="warning", kind=kind, file=str(file), entry=entry, message=message))

    def error(self, kind: str, file: object, entry: str, message: str) -> None:
        self.append(Problem(severity="error", kind=kind, file=str(file), entry=entry, message=message))

    @contextlib.contextmanager
    def catching(self, kind: str, file: object, entry: str) -> Iterator[None]:
        """Record an `InputError` from the block as an error, and go on after the block."""
        try:
            yield
        except TooManyErrors:
            raise
        except InputError as error:
            self.error(kind, file, entry, str(error))


class FileProblems(Problems):
    """The problems of one file. Raises `TooManyErrors` past a limit."""

    errors = 0

    def error(self, kind: str, file: object, entry: str, message: str) -> None:
        self.errors += 1
        if self.errors > MAX_ERRORS_PER_FILE:
            raise TooManyErrors(f"It has over {MAX_ERRORS_PER_FILE:,} errors, and was read no further.")
        super().error(kind, file, entry, message)


def printable(text: str) -> str:
    """`text` with escapes in place of the characters that would steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def summarize(problems: Iterable[Problem], *, examples: int | None = 3) -> list[str]:
    """A paragraph per kind of problem, errors first: the count, the message and the first examples."""
    groups = collections.defaultdict(list)
    for problem in dict.fromkeys(problems):
        groups[problem.severity, problem.kind].append(problem)
    paragraphs = []
    for (_, kind), group in sorted(groups.items()):
        shown = group[:examples]
        same = all(problem.message == shown[0].message for problem in shown)
        lines = [f"{kind} ({len(group):,})" + (f": {shown[0].message}" if same else "")]
        for problem in shown:
            place = f"{problem.file}, {problem.entry}" if problem.entry else problem.file
            lines.append(f"  {place}" if same else f"  {place}: {problem.message}")
        if len(group) > len(shown):
            lines.append(f"  and {len(group) - len(shown):,} more, which `autoassign check-data --all` lists")
        paragraphs.append("\n".join(map(printable, lines)))
    return paragraphs


def raise_errors(problems: Iterable[Problem]) -> None:
    """Raise one `InputError` for all the errors among `problems`, if there is any."""
    paragraphs = summarize(problem for problem in problems if problem.severity == "error")
    if paragraphs:
        raise InputError("\n".join(["The data set has errors.", *paragraphs]))
