"""Files such as classes.txt, which list the class names of YOLO's label files, one a line."""

import collections
import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from autoassign_jax.data.corrections import SEVERAL_CLASS_LISTS
from autoassign_jax.data.limits import MAX_LABEL_BYTES
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.folders import fold
from autoassign_jax.formats.rows import class_name
from autoassign_jax.formats.splits import split_of_folder
from autoassign_jax.formats.text import read_lines


def find_name_files(files: Sequence[Path]) -> list[Path]:
    """The lists of class names among `files`."""
    return [f for f in files if fold(f.name) == "classes.txt" or f.suffix in (".names", ".labels")]


def read_names(file: Path, problems: Problems) -> dict[int, str]:
    """The names by class number."""
    lines = read_lines(file, MAX_LABEL_BYTES, problems)
    names = dict(enumerate(class_name(line) for line in lines if line))
    require(names, f"{file} is empty. List the class names in it, one a line.")
    last = max(position for position, line in enumerate(lines) if line)
    require(last < len(names), f"{file} has an empty line, which leaves the class numbers in doubt.")
    return names


class ClassLists:
    """The lists that may serve one split. Where exports were put together, each keeps its own."""

    def __init__(self, files: Sequence[Path], split: str, root: Path, problems: Problems) -> None:
        kinds = {file: split_of_folder(file.parent, root) for file in files}
        by_depth = sorted(files, key=lambda file: len(file.parts))
        self._main = next((file for file in by_depth if kinds[file] == split), by_depth[0])
        self._problems = problems
        self.main_names = read_names(self._main, problems)
        self._first_under: dict[Path, Path] = {}
        self._by_folder = collections.defaultdict(list)
        for file in dict.fromkeys([self._main, *(file for file in by_depth if kinds[file] in (split, None))]):
            self._by_folder[file.parent].append(file)
            for folder in file.parents:
                self._first_under.setdefault(folder, file)

    def nearest(self, folder: Path) -> Path:
        """The list that shares most of its path with `folder`."""
        lists = (self._first_under.get(above) for above in (folder, *folder.parents))
        return next(filter(None, lists), self._main)

    def names_for(self, folder: Path) -> dict[int, str]:
        """The class names of the label files in `folder`."""
        file = self.nearest(folder)
        names = self.main_names if file == self._main else read_names(file, self._problems)
        if names != self.main_names:
            message = f"It differs from {self._main}. The label files nearest to it are read with it."
            self._problems.warn(SEVERAL_CLASS_LISTS, file, "", message)
        for other in self._by_folder[file.parent]:
            if other != file:
                warn_if_different(other, file, names, self._problems)
        return names


def warn_if_different(file: Path, used: Path, names: Mapping[int, str], problems: Problems) -> None:
    """Name a list that is passed over although it gives some class number another name."""
    with contextlib.suppress(InputError):  # a list that cannot be read contradicts nothing
        if any(names.get(key, name) != name for key, name in read_names(file, Problems()).items()):
            message = f"It differs from {used}, which is used. If this one is right, give it as the data set."
            problems.warn("unused class list", file, "", message)
