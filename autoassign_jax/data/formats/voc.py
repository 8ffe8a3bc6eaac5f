"""Pascal VOC XML, as the challenge, labelImg, CVAT, Roboflow, Label Studio and FiftyOne write it."""

import collections
import dataclasses
import functools
import io
import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from autoassign_jax.data.dataset import Dataset, Origin, Sample
from autoassign_jax.data.formats.folders import ImageIndex, base_name, find_image_folder, fold, image_stem
from autoassign_jax.data.formats.samples import class_name, image_file, make_classes, make_sample, stated_size
from autoassign_jax.data.formats.splits import STANDARD, UNNAMED, Splits, split_of_folder, split_of_name
from autoassign_jax.data.formats.text import flag, number, read_lines, read_text, sniff
from autoassign_jax.data.limits import MAX_LABEL_BYTES, MAX_LIST_BYTES, MAX_NESTING
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import InputError, require

_ROOT_TAG = re.compile(rb"<(\w+:)?annotation[\s>/]", re.IGNORECASE)
_CVAT_TAG = re.compile(rb"<annotations[\s>]")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_PER_CLASS_ROW = re.compile(r".*\s(-1|0|1)")
_UNLISTED = "unlisted"


@dataclasses.dataclass
class _Page:
    """What one XML file says."""

    file: Path
    image_names: list[str] = dataclasses.field(default_factory=list)
    """The likeliest first. Empty if the file could not be read."""
    size: tuple[int, int] | None = None
    objects: dict[int, tuple[str, list[float], bool]] = dataclasses.field(default_factory=dict)
    problems: Problems = dataclasses.field(default_factory=Problems)


def find_files(files: Sequence[Path]) -> list[Path]:
    """Every XML file of the folders that hold a VOC file, so that a ruined one is reported."""
    found = [file for file in files if file.suffix.lower() == ".xml"]
    folders = set()
    for file in found:
        if (
            file.parent not in folders
            and _ROOT_TAG.search(text := sniff(file))
            and not _CVAT_TAG.search(text)
        ):
            folders.add(file.parent)
    return [file for file in found if file.parent in folders]


def find_splits(xml_files: Sequence[Path], files: Sequence[Path], root: Path, images: Path | None) -> Splits:
    """The splits that ImageSets/Main lists, or else those that the folders' names give."""
    members: dict[str, list[Path]] = collections.defaultdict(list)
    notes: dict[str, Problems] = collections.defaultdict(Problems)
    for file in files:
        if file.suffix == ".txt" and (base := _listed_folder(file)):
            kind = split_of_name(file.stem)
            name = kind if kind in STANDARD and file.stem.isalpha() else file.stem
            if listed := _read_list(file, base, xml_files, notes[name]):
                members[name] += listed
    seen = {file for listed in members.values() for file in listed}
    for file in xml_files:
        if file not in seen:
            members[_UNLISTED if seen else split_of_folder(file.parent, root) or UNNAMED].append(file)

    # Every file is parsed whichever split is asked for, so that all splits have the same classes.
    pages = functools.cache(lambda: {file: _read_page(file) for file in xml_files})
    label_map = next((file for file in files if file.name == "labelmap.txt"), None)

    def read(name: str) -> Dataset:
        problems = Problems(notes[name])
        for file in members.get(_UNLISTED, []):
            message = "No list in ImageSets names it, so training leaves it out. Add it to train.txt."
            problems.warn("image in no split", file, "", message)
        names = _class_names(list(pages().values()), label_map, problems)
        return _dataset([pages()[f] for f in dict.fromkeys(members[name])], names, root, images, problems)

    return {name: functools.partial(read, name) for name in members}


def _listed_folder(file: Path) -> Path | None:
    """The folder whose annotations `file` lists, if it is a list."""
    folder = file.parent.parent if fold(file.parent.name) == "main" else file.parent
    return folder.parent if fold(folder.name) == "imagesets" else None


def _read_list(path: Path, base: Path, xml_files: Sequence[Path], problems: Problems) -> list[Path]:
    lines = {n: line for n, line in enumerate(read_lines(path, MAX_LIST_BYTES, problems), 1) if line}
    if "_" in path.stem and all(map(_PER_CLASS_ROW.fullmatch, lines.values())):  # such as cat_train.txt
        return []
    by_stem = collections.defaultdict(list)
    for file in xml_files:
        if file.is_relative_to(base):
            by_stem[fold(file.stem)].append(file)
    listed = []
    for line_number, line in lines.items():
        name = image_stem(line.replace("\\", "/").removesuffix(".xml"))
        found = by_stem.get(fold(base_name(name)), [])
        if len(found) > 1:
            found = [file for file in found if file.with_suffix("").as_posix().endswith(f"/{name}")]
            found = sorted(found, key=lambda file: len(file.parts))[:1]
        if not found:
            message = "It has no XML file, and is left out. An image without objects needs one too."
            problems.warn("listed image without annotations", path, f"line {line_number} ({line})", message)
        listed += found
    return listed


def _class_names(pages: Sequence[_Page], label_map: Path | None, problems: Problems) -> list[str]:
    """The classes of CVAT's label map in its order, then the others by name."""
    used = {name for page in pages for name, _, _ in page.objects.values()}
    rows = read_lines(label_map, MAX_LABEL_BYTES, problems) if label_map else []
    declared = [class_name(row.rsplit(":", 3)[0]) for row in rows if row and not row.startswith("#")]
    return list(dict.fromkeys([n for n in declared if n in used or n != "background"] + sorted(used)))


def _dataset(
    pages: Sequence[_Page], names: Sequence[str], root: Path, images: Path | None, problems: Problems
) -> Dataset:
    classes = make_classes(dict(enumerate(names, 1)), root, problems)
    label_of = {name: label for label, name in enumerate(names)}
    wanted = collections.defaultdict(list)
    for page in pages:
        wanted[page.file.parent].append(page.image_names)
    given = ImageIndex(images) if images else None
    indices = {
        folder: given or find_image_folder(folder, root, split_of_folder(folder, root), image_names)
        for folder, image_names in wanted.items()
    }
    samples: list[Sample] = []
    for page in pages:
        problems += page.problems
        if not page.image_names:
            continue
        index, objects = indices[page.file.parent], page.objects.values()
        found = index.find([f"{page.file.parent.name}/{name}" for name in page.image_names])
        image = image_file(page.image_names[-1], found, index.folder, page.size, problems)
        samples.append(
            make_sample(
                base_name(image.path),
                len(samples) + 1,
                image,
                boxes=np.array([box for _, box, _ in objects], np.float64).reshape(-1, 4),
                labels=np.array([label_of[name] for name, _, _ in objects], np.int32),
                crowd=np.array([difficult for _, _, difficult in objects], bool),
                origin=Origin(str(page.file), "object", list(page.objects)),
                problems=problems,
            )
        )
    return Dataset(
        samples=samples, class_names=classes.names, category_ids=classes.ids, problems=(*problems,)
    )


def _read_page(file: Path) -> _Page:
    page = _Page(file)
    try:
        root = _parse(file, page.problems)
        if root.tag != "annotation":
            page.problems.warn("other XML file", file, "", "Its root is not <annotation>, so it is left out.")
            return page
        page.size = stated_size(_text(root, "size/height"), _text(root, "size/width"))
    except InputError as error:
        page.problems.error("bad annotation file", file, "", str(error))
        return page
    # The XML file's own name comes first: <filename> goes stale when the pair is renamed.
    stated = base_name(_text(root, "filename")) or file.stem
    page.image_names = [stated] if fold(image_stem(stated)) == fold(file.stem) else [file.stem, stated]
    for position, element in enumerate(root.findall("object") + root.findall("objects/object"), 1):
        try:
            name = class_name(_text(element, "name"))
            require(name, "It has no <name>.")
            corners = [_text(element, f"bndbox/{corner}") for corner in _CORNERS]
            require(all(corners), "It needs a <bndbox> with <xmin>, <ymin>, <xmax> and <ymax>.")
            page.objects[position] = name, list(map(number, corners)), flag(_text(element, "difficult"))
        except InputError as error:
            page.problems.error("bad annotation", file, f"object {position}", str(error))
    return page


def _parse(file: Path, problems: Problems) -> Element:
    """The root element, with tags in lower case and without namespaces."""
    depth = 0
    text = read_text(file, MAX_LABEL_BYTES, problems).lstrip()
    try:
        for event, element in iterparse(io.StringIO(text), events=("start", "end")):
            if event == "end":
                depth -= 1
                element.tag = element.tag.rpartition("}")[2].lower()
            elif (depth := depth + 1) > MAX_NESTING:
                raise InputError(f"It is nested deeper than the limit of {MAX_NESTING} levels.")
    except DefusedXmlException:
        raise InputError(
            "It declares XML entities, which are never expanded. Write their text out."
        ) from None
    except (ParseError, UnicodeError) as error:
        raise InputError(f"It is not valid XML ({error}). Correct it, or export it again.") from None
    return element


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
