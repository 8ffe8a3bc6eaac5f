"""COCO JSON, as COCO, LVIS, CVAT, Roboflow, Label Studio and FiftyOne write it."""

import contextlib
import functools
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from autoassign_jax.data.problems import MAX_JSON_BYTES, Problems
from autoassign_jax.errors import InputError, require
from autoassign_jax.formats.rows import BoxRow, ClassRow, ImageRow, Reader, Row, warn_of_rotation
from autoassign_jax.formats.splits import by_file, split_of_name
from autoassign_jax.formats.text import parse_json, read_text, sniff, sniff_json, with_lower_case_keys
from autoassign_jax.formats.values import Corners, around_rotated, class_name, flag, number, stated_size

_COCO_KEY = re.compile(rb'"(images|annotations)"\s*:\s*\[|"(image_id|file_name|coco_url)"\s*:')
_CAPITAL_KEY = re.compile(rb'"(Images|IMAGES)"\s*:\s*\[\s*\{|"(Image_[Ii]d|IMAGE_ID)"\s*:')
_OTHER_TASKS = ("captions_", "image_info", "labels_", "panoptic_", "person_keypoints_", "stuff_")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_ID_TYPES = (int, str)
_BACKGROUND = "background"
_NOT_SET = ("0", "0.0", "false", "False", "no")


# The fields are Any, so that a wrong one is reported with its entry, together with all the others.
class _ImageEntry(msgspec.Struct, gc=False):
    id: Any = None
    file_name: Any = None
    coco_url: Any = None
    height: Any = None
    width: Any = None
    neg_category_ids: Any = None
    not_exhaustive_category_ids: Any = None
    annotated: Any = None


class _Annotation(msgspec.Struct, gc=False):
    id: Any = None
    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = None
    ignore: Any = None
    attributes: Any = None
    segmentation: msgspec.Raw = msgspec.Raw(b"null")


class _CategoryEntry(msgspec.Struct, gc=False):
    id: Any = None
    name: Any = None
    supercategory: Any = None


class Document(msgspec.Struct):
    """The few fields of a COCO file that detection needs. Masks, most of the file, stay unparsed."""

    images: list[_ImageEntry]
    annotations: list[_Annotation] | None = None
    categories: list[_CategoryEntry] | None = None


def find_files(files: Sequence[Path]) -> list[Path]:
    """The COCO detection files among `files`, judged without parsing them."""
    found = [file for file in files if file.suffix.lower() == ".json"]
    with_instances = {file.parent for file in found if file.name.startswith("instances")}
    other_tasks = {
        file for file in found if file.parent in with_instances and file.name.startswith(_OTHER_TASKS)
    }
    return [file for file in found if file not in other_tasks and _looks_like_coco(file)]


def _looks_like_coco(file: Path) -> bool:
    text = sniff_json(file)
    if text.startswith(b"["):  # predictions, Label Studio or Create ML
        return False
    # A ruined val.json must be reported, not taken for the lack of a validation split.
    is_ruined = not (text.startswith(b"{") and text.rstrip().endswith(b"}"))
    is_named = split_of_name(file.stem) is not None or "annotations" in file.stem
    return bool(_COCO_KEY.search(text) or _CAPITAL_KEY.search(text)) or (is_ruined and is_named)


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """A split per file."""
    return {name: functools.partial(_read, file) for name, [file] in by_file(files, root).items()}


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    document = parse(_content(file, problems), file)
    used = _used_categories(document)
    names = category_names(document, file, problems)
    if not document.categories and used:
        problems.warn("no class names", file, "", 'It has no "categories", so the ids serve as names.')
        names = {key: str(key) for key in sorted(used, key=lambda key: (isinstance(key, str), key))}
    if 0 in names and 0 not in used and _is_placeholder(names[0], document):
        del names[0]
    used_names = {name for key, name in names.items() if key in used}
    yield from (ClassRow(name, key) for key, name in names.items() if key in used or name not in used_names)
    yield from read_rows(document, names, file, problems)


def _content(file: Path, problems: Problems) -> bytes:
    """As UTF-8, which for a large file can take a quarter of the memory of its text."""
    data = read_text(file, MAX_JSON_BYTES, problems).encode()
    return with_lower_case_keys(data) if _CAPITAL_KEY.search(sniff(file)) else data


def parse(data: bytes, file: Path) -> Document:
    """The content of a COCO file, which is given as UTF-8."""
    expected = 'a COCO annotation file, an object with the lists "images", "annotations" and "categories"'
    return parse_json(data, file, shape=Document, expected=expected)


def category_names(document: Document, file: Path, problems: Problems) -> dict[int | str, str]:
    """The name of every category, by its id."""
    names: dict[int | str, str] = {}
    for position, category in enumerate(document.categories or []):
        with problems.catching("bad category", file, f"categories[{position}]"):
            key = id_key(category.id, "id")
            require(type(category.name) in (str, int) and str(category.name).strip(), 'It needs a "name".')
            name = class_name(str(category.name))
            require(names.setdefault(key, name) == name, f"Id {key!r} is also called {names[key]!r}.")
    return names


def _used_categories(document: Document) -> set[int | str]:
    written = {a.category_id for a in document.annotations or [] if type(a.category_id) in (int, str, float)}
    return {id_key(int(key) if isinstance(key, float) else key, "category_id") for key in written}


def _is_placeholder(name: str, document: Document) -> bool:
    """Whether category 0 is the background, or the parent that Roboflow gives all the others."""
    categories = document.categories or []
    roots = [category.name for category in categories if category.supercategory == "none"]
    own = [root for root in roots if isinstance(root, str) and root.strip() and class_name(root) == name]
    is_parent = any(category.supercategory in own for category in categories)
    return is_parent or name.strip("_").lower() == _BACKGROUND


def read_rows(
    document: Document, names: Mapping[int | str, str], file: Path, problems: Problems
) -> Iterator[ImageRow | BoxRow]:
    """The images, then the boxes. Each annotation is taken out of `document`, to free its memory early."""
    images = _image_rows(document.images, names, file, problems)
    yield from images.values()
    annotations = document.annotations or []
    annotations.reverse()
    for position in range(1, len(annotations) + 1):
        annotation = annotations.pop()
        entry = annotation.id if type(annotation.id) in _ID_TYPES else f"number {position}"
        try:  # not `problems.catching`, which is too slow for a million rows
            box = _box(annotation, entry, images, names, file, problems)
        except InputError as error:
            problems.error("bad annotation", file, f"annotation {entry}", str(error))
        else:
            if box:
                yield box


def _box(
    annotation: _Annotation,
    entry: object,
    images: Mapping[int | str, ImageRow],
    names: Mapping[int | str, str],
    file: Path,
    problems: Problems,
) -> BoxRow | None:
    """None for an annotation that is left out."""
    image = images.get(id_key(annotation.image_id, "image_id"))
    name = names.get(id_key(annotation.category_id, "category_id"))
    corners = _corners(annotation)
    if name is None:
        raise InputError(f'Category {annotation.category_id!r} is not in "categories". Add it there.')
    if image is None:
        message = f'Image {annotation.image_id!r} is not in "images", so the box is left out.'
        problems.warn("box without an image", file, f"annotation {entry}", message)
        return None
    if corners is None:
        image.is_unlabelled = True
        message = 'It has neither a "bbox" nor a polygon, and is left out.'
        problems.warn("annotation without a box", file, f"annotation {entry}", message)
        return None
    crowd = flag(annotation.iscrowd) if annotation.iscrowd else False
    box = BoxRow(image, entry, name, corners, crowd, number(annotation.area or 0.0))
    if annotation.ignore or annotation.attributes:
        _apply_extras(box, annotation, problems)
    return box


def _image_rows(
    images: Sequence[_ImageEntry], names: Mapping[int | str, str], file: Path, problems: Problems
) -> dict[int | str, ImageRow]:
    is_federated = any(image.neg_category_ids is not None for image in images)
    rows: dict[int | str, ImageRow] = {}
    for position, image in enumerate(images):
        try:
            key = id_key(image.id, "id")
            name = image.file_name
            if name is None and isinstance(image.coco_url, str):  # LVIS
                name = "/".join(image.coco_url.split("/")[-2:])
            require(isinstance(name, str) and name.strip(), 'It needs a "file_name".')
            row = ImageRow(
                reference=name.strip(),
                file=file,
                noun="annotation",
                size=stated_size(image.height, image.width),
                name=name.strip(),
                id=image.id if isinstance(image.id, str) else key,
                is_unlabelled=image.annotated is False,  # as COCO Annotator marks it
            )
            if is_federated:
                row.absent_classes = _listed_classes(image, "neg_category_ids", names)
                row.partial_classes = _listed_classes(image, "not_exhaustive_category_ids", names)
            first = rows.setdefault(key, row)
            if (first.name, first.size, first.id) != (row.name, row.size, row.id):
                raise InputError(f"Id {key!r} also belongs to {first.name}. Give each image its own.")
        except InputError as error:
            problems.error("bad image entry", file, f"images[{position}]", str(error))
    return rows


def _listed_classes(image: _ImageEntry, field: str, names: Mapping[int | str, str]) -> tuple[str, ...]:
    """The classes in one of LVIS's lists. A subset of LVIS may still list the categories that it dropped."""
    listed = getattr(image, field) or []
    require(isinstance(listed, list), f'"{field}" must be a list of category ids.')
    keys = (id_key(value, field) for value in listed)
    return tuple(names[key] for key in keys if key in names)


def _apply_extras(box: BoxRow, annotation: _Annotation, problems: Problems) -> None:
    """Apply the fields that other tools add to COCO's: mmdetection's `ignore` and CVAT's rotation."""
    if not box.crowd and annotation.ignore and annotation.ignore not in _NOT_SET:
        box.crowd = True
        message = 'A box with "ignore" set is treated as a crowd: it is neither trained on nor scored.'
        problems.warn("ignored boxes", box.image.file, "", message)
    degrees = _rotation(annotation.attributes)
    if degrees and not bytes(annotation.segmentation).startswith(b"{"):  # a mask's box is upright already
        outline = _polygon_box(annotation.segmentation)
        box.corners = _from_size(outline) if outline else around_rotated(box.corners, degrees)
        warn_of_rotation(box.image.file, problems)


def _rotation(attributes: object) -> float:
    """In degrees."""
    if isinstance(attributes, dict):
        with contextlib.suppress(InputError):  # a user's own attribute of that name
            return number(attributes.get("rotation") or 0.0)
    return 0.0


def _corners(annotation: _Annotation) -> Corners | None:
    """From `bbox`, or else from the polygons."""
    box = annotation.bbox or _polygon_box(annotation.segmentation)
    if box is None:
        return None
    if type(box) is not list or len(box) != 4:
        raise InputError(f'"bbox" must be [x, y, width, height], not {reprlib.repr(box)}.')
    return _from_size(box)


def _from_size(box: Sequence[object]) -> Corners:
    x, y = number(box[0]), number(box[1])
    return x, y, x + number(box[2]), y + number(box[3])


def _polygon_box(segmentation: msgspec.Raw) -> list[float] | None:
    try:
        polygons = msgspec.json.decode(segmentation, type=list[list[float]])
    except (msgspec.DecodeError, UnicodeDecodeError):  # absent, or a run-length mask
        return None
    xs = [number(x) for polygon in polygons for x in polygon[0::2]]
    ys = [number(y) for polygon in polygons for y in polygon[1::2]]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)] if ys else None


def id_key(value: object, field: str) -> int | str:
    """An id in the form in which 7, 7.0 and "7" are equal."""
    if type(value) is int:
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        raise InputError(f'"{field}" must be a whole number or a string, not {reprlib.repr(value)}.')
    return int(value) if _WHOLE_NUMBER.fullmatch(value.strip()) else value.strip()
