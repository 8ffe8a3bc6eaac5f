"""The images of a data set that its training and validation splits do not hold: to be used, or named."""

import collections
import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from autoassign_jax.data.dataset import Dataset, path_of
from autoassign_jax.data.file_names import base_name, folder_of, image_stem
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError
from autoassign_jax.formats.folders import images_under, is_file
from autoassign_jax.formats.splits import Catalog, split_of_name

_KEPT_APART = re.compile(
    r"test|\bval|eval|\bdev\b|hold|held|backup|\bold\b|reject|trash|predict", re.IGNORECASE
)
"""A folder with such a name may be meant to stay out of training, so it is only named."""
_NOT_PHOTOS = re.compile(r"test|mask|segment|panoptic|depth|thumb|preview", re.IGNORECASE)
_OUR_FILES = ("config.json", "predictions.json")
_REPORTED = "image in no split"
"""The readers name these images, or their label files, themselves."""
_NAMED_IMAGES = 3


def further_training_splits(catalog: Catalog, used: Collection[str]) -> dict[str, Dataset]:
    """The labelled folders that lie beside the `used` splits and have no split's name, such as `batch2/`."""
    names = [name for name in catalog.splits if name not in used and split_of_name(name) is None]
    if not names or catalog.root is None:
        return {}
    named = [dataset for name, dataset in _readable(catalog, catalog.splits) if name not in names]
    taken = {folder_of(path_of(sample)) for dataset in named for sample in dataset}
    classes = {name for dataset in named for name in dataset.class_names}
    found = {}
    for name, dataset in _readable(catalog, names):
        folders = list(map(folder_of, map(path_of, dataset)))
        free = {x for x in set(folders) - taken if not _KEPT_APART.search(_words(x, catalog.root))}
        if free and classes & set(dataset.class_names) and not _KEPT_APART.search(name.replace("_", " ")):
            found[name] = dataset.select(at for at, folder in enumerate(folders) if folder in free)
            taken |= free
    return found


def report_unused(catalog: Catalog, used: Iterable[Dataset], problems: Problems) -> None:
    """Add a problem for each folder with images that neither `used` nor a test split holds."""
    if catalog.root is None:
        return
    seen = {path_of(sample) for dataset in used for sample in dataset}
    splits = dict(_readable(catalog, catalog.splits))
    seen |= {x.file for dataset in splits.values() for x in dataset.problems if x.kind == _REPORTED}
    seen |= {path_of(x) for name in splits if split_of_name(name) == "test" for x in splits[name]}
    for name, dataset in splits.items():
        paths = {path_of(x) for x in dataset if not (x.origin and x.origin.file in seen)} - seen
        remedy = (
            f"They are in the split {name!r}. Move them into the training split, or give --data.train-split."
        )
        _report(paths, "unused labelled images", remedy, problems)
        seen.update(map(path_of, dataset))

    folders, stems = set(map(folder_of, seen)), set(map(image_stem, seen))
    unlisted = {path for path in _photos(catalog, folders) if image_stem(path) not in stems}
    remedy = (
        "The labels that are read do not list them. To use them, add them to the training split's labels: "
        "with no boxes, they are background."
    )
    _report(unlisted, "images that no split lists", remedy, problems)


def _readable(catalog: Catalog, names: Iterable[str]) -> Iterator[tuple[str, Dataset]]:
    """A split that was not asked for does not stop training. Its images are then among the unlisted."""
    for name in names:
        with contextlib.suppress(InputError):
            dataset = catalog.splits[name]()
            if not any(problem.severity == "error" for problem in dataset.problems):
                yield name, dataset


def _photos(catalog: Catalog, folders: set[str]) -> list[str]:
    """The images that belong to the data set, of which `folders` are known to hold some."""
    path, root = Path(catalog.path), catalog.root
    assert root
    if is_file(path) and catalog.format != "YOLO":
        has_siblings = len(list(root.glob(f"*{path.suffix}"))) > 1  # which list the other images
        return [] if has_siblings else [x for folder in folders for x in images_under(Path(folder), depth=0)]
    by_folder = collections.defaultdict(list)
    for image in images_under(catalog.images or root):
        by_folder[folder_of(image)].append(image)

    def holds_photos(folder: str) -> bool:
        places = (Path(folder), *Path(folder).parents[:2])
        is_ours = any(is_file(x / name) for x in places if root in x.parents for name in _OUR_FILES)
        return not (folder == str(root) or is_ours or _NOT_PHOTOS.search(_words(folder, root)))

    return [x for folder in by_folder if folder in folders or holds_photos(folder) for x in by_folder[folder]]


def _report(paths: Iterable[str], kind: str, remedy: str, problems: Problems) -> None:
    by_folder = collections.defaultdict(list)
    for path in sorted(paths):
        by_folder[folder_of(path)].append(base_name(path))
    for folder, names in by_folder.items():
        examples = ", ".join(names[:_NAMED_IMAGES]) + ", ..." * (len(names) > _NAMED_IMAGES)
        count = "1 image" if len(names) == 1 else f"{len(names):,} images"
        problems.warn(kind, folder, f"{count} ({examples})", f"They are not used. {remedy}")


def _words(folder: str, root: Path) -> str:
    """The folder's path within the data set, as words."""
    inside = folder.removeprefix(str(root)) if Path(folder).is_relative_to(root) else base_name(folder)
    return re.sub(r"[\W\d_]+", " ", inside)
