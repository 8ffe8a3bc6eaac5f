"""The names of splits: recognising them in paths, and choosing among them."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from autoassign_jax.data.dataset import Dataset
from autoassign_jax.errors import InputError
from autoassign_jax.remote import Place

UNNAMED = "all"
STANDARD = ("train", "val", "test")

_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "minival": "val",
    "test": "test",
    "testing": "test",
}
_FOLDER = re.compile(rf"(?:obj_)?({'|'.join(_WORDS)})[-_ ]?(?:\d*|set|data|images|labels|annotations)")


def split_of_name(name: str) -> str | None:
    """The kind of split that a name such as `instances_val2017` or `Validation` speaks of."""
    kinds = [_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _WORDS]
    if "train" in kinds and "val" in kinds:
        return "trainval"
    return kinds[-1] if kinds else None


def split_of_folders(names: Iterable[str]) -> str | None:
    """The kind of the innermost folder that is named as a split. `test_photos_2` is not."""
    matches = list(filter(None, (_FOLDER.fullmatch(name.lower()) for name in names)))
    return _WORDS[matches[-1][1]] if matches else None


def split_of_folder(folder: Path, root: Path) -> str | None:
    """The kind of split that `folder` lies in, going by its path from `root` on."""
    return split_of_folders((root.name, *folder.relative_to(root).parts))


def split_of_file(file: Path, root: Path) -> str | None:
    """The kind of split that an annotation file is named for, or else lies in."""
    return split_of_name(file.stem) or split_of_folder(file.parent, root)


def split_named(name: str) -> str | None:
    """The split that a file assigns an image to: the usual name of its kind, or else the name as it is."""
    return split_of_folders([name]) or name or None


def by_file(files: Sequence[Path], root: Path) -> dict[str, list[Path]]:
    """A split per file. Files of the same kind of split are told apart by their paths."""
    kinds = [split_of_file(file, root) or UNNAMED for file in files]
    counts = collections.Counter(kinds)
    return {
        kind if counts[kind] == 1 else file.relative_to(root).with_suffix("").as_posix(): [file]
        for file, kind in zip(files, kinds, strict=True)
    }


def by_folder(files: Sequence[Path], root: Path) -> dict[str, list[Path]]:
    """The files of each split, going by the names of their folders."""
    members = collections.defaultdict(list)
    kind_of = functools.cache(split_of_folder)
    for file in files:
        members[kind_of(file.parent, root) or UNNAMED].append(file)
    return members


@dataclasses.dataclass(frozen=True)
class Catalog:
    """The format and the splits of a data set."""

    path: Place
    format: str
    splits: Mapping[str, Callable[[], Dataset]]
    """A function per split that builds it once, so that only the splits in use are built."""
    root: Path | None = None
    """The folder of a data set that consists of image files."""
    images: Path | None = None
    """The image folder that the user gave."""

    def of_kind(self, kind: str) -> list[str]:
        """The splits that are named like `kind`."""
        alike = [name for name in self.splits if split_of_name(name) == kind]
        plain = [name for name in (kind, "validation") if name in alike]  # LVIS has a "minival" too
        return [kind] if kind in self.splits else plain or alike

    def find(self, wanted: str) -> str:
        """The split that the user means by `wanted`."""
        if wanted in self.splits:
            return wanted
        kind = split_of_name(wanted)
        names = self.of_kind(kind) if kind else [n for n in self.splits if n.lower() == wanted.lower()]
        if len(names) > 1:
            names = [name for name in names if wanted.lower() in name.lower()]
        if len(names) != 1:
            raise InputError(f"{self.path} has no single split {wanted!r}. Its splits: {self._listed()}.")
        return names[0]

    def training_split(self, *, besides: str | None = None) -> str:
        """The split that is named for training, or else the only one that could serve."""
        unnamed = [name for name in self.splits if split_of_name(name) is None and name != besides]
        choices = [self.of_kind("train"), self.of_kind("trainval"), unnamed, self.of_kind("val")]
        return self.only(next(filter(None, choices), list(self.splits)), "train on")

    def only(self, names: list[str], purpose: str) -> str:
        """The one name in `names`."""
        if len(names) != 1:
            raise InputError(
                f"Cannot tell which split of {self.path} to {purpose}: {self._listed()}. Give an annotation "
                "file, or name the splits (--data.train-split and --data.val-split in training)."
            )
        return names[0]

    def _listed(self) -> str:
        return ", ".join(map(repr, self.splits))
