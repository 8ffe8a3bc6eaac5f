"""Reading all the files of a format that has no list of classes, so that every split gets the same ones."""

import collections
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from autoassign_jax.data.dataset import Problem
from autoassign_jax.data.limits import MAX_BOXES_PER_IMAGE
from autoassign_jax.data.problems import FileProblems, Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.rows import (
    BoxRow,
    ClassRow,
    ImageRow,
    Reader,
    Row,
)

_NUMBER = re.compile("0|[1-9][0-9]{0,8}")

FileReader = Callable[[Path, Problems], Iterable[Row]]
"""Yields what one file holds. It raises `InputError` if the file cannot be read at all."""


def read_together(
    members: Mapping[str, Sequence[Path]],
    read: FileReader,
    *,
    declared: Sequence[ClassRow] = (),
    notes: Mapping[str, Problems] | None = None,
    keeps_numbers: bool = False,
) -> dict[str, Reader]:
    """A reader for each split in `members`, and for each that the rows name themselves.

    `notes` are the problems that were met in finding a split's files. With `keeps_numbers`, classes
    that are all called by numbers have those as their ids.
    """
    read_once = functools.cache(functools.partial(_read_file, read))
    classes = list(declared)
    rows: dict[str, list[ImageRow | BoxRow]] = collections.defaultdict(list)
    faults: dict[str, Problems] = collections.defaultdict(Problems, notes or {})
    for split, files in members.items():
        for file in dict.fromkeys(files):
            own, problems = read_once(file)
            for row in own:
                if isinstance(row, ClassRow):
                    classes.append(row)
                else:
                    image = row.image if isinstance(row, BoxRow) else row
                    rows[image.split or split].append(row)
            for name in {row.split or split for row in own if isinstance(row, ImageRow)} or {split}:
                faults[name] += problems
                rows.setdefault(name, [])

    used = {row.class_name for own in rows.values() for row in own if isinstance(row, BoxRow)}
    if keeps_numbers and all(map(_NUMBER.fullmatch, used)):
        classes = [ClassRow(name, int(name)) for name in sorted(used, key=int)]
    else:
        classes = _in_order(classes, used)

    def read_split(split: str, problems: Problems) -> list[Row]:
        problems += faults[split]
        return [*classes, *rows[split]]

    return {split: functools.partial(read_split, split) for split in rows}


def _read_file(read: FileReader, file: Path) -> tuple[list[Row], list[Problem]]:
    rows: list[Row] = []
    problems = FileProblems()
    counts: collections.Counter[ImageRow] = collections.Counter()
    try:
        for row in read(file, problems):
            rows.append(row)
            if isinstance(row, BoxRow):
                counts[row.image] += 1
                if counts[row.image] > MAX_BOXES_PER_IMAGE:
                    raise InputError(
                        f"{row.image.reference} has more than the limit of {MAX_BOXES_PER_IMAGE:,} boxes. "
                        "Cut the image into tiles."
                    )
    except InputError as error:
        fault = Problems(problems)
        fault.error("bad annotation file", file, "", str(error))
        return [], fault
    return rows, problems


def _in_order(declared: Sequence[ClassRow], used: set[str]) -> list[ClassRow]:
    """The declared classes but for an unused background, then the others by name."""
    kept = {row.name: row for row in declared if row.name in used or row.name != "background"}
    return [*kept.values(), *(ClassRow(name) for name in sorted(used - kept.keys()))]
