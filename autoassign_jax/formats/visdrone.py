"""VisDrone's text files, one per image: left, top, width, height, score, class, truncation, occlusion."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from autoassign_jax.data.file_names import fold
from autoassign_jax.data.problems import Problems
from autoassign_jax.errors import require
from autoassign_jax.formats.folders import LABEL_FOLDERS, whole_folders
from autoassign_jax.formats.rows import BoxRow, ClassRow, ImageRow, Reader, Row, read_together
from autoassign_jax.formats.splits import UNNAMED, split_of_folder, split_of_name
from autoassign_jax.formats.text import read_box_lines, sniff
from autoassign_jax.formats.values import number

_LINE = re.compile(
    rb"\A(# .*|[,;\s])*+([-+.e\d]+ *[,;\t] *){4}[01]( *[,;\t] *-?\d+){3}[,; \t]*([\r\n\x1a]|$)"
)
_NAMES = "pedestrian people bicycle car van truck tricycle awning-tricycle bus motor"
_CLASSES: dict[float, str] = dict(enumerate(_NAMES.split(), 1))
_IGNORED_REGION, _OTHERS = 0, 11
"""VisDrone's toolkit scores nothing within the first, and reads past the second."""


def find_files(files: Sequence[Path]) -> list[Path]:
    """The VisDrone files among `files`."""
    return whole_folders(files, ".txt", lambda file: _LINE.search(sniff(file).replace(b'"', b"")))


def find_splits(files: Sequence[Path], root: Path) -> dict[str, Reader]:
    """The splits that folders such as VisDrone2019-DET-train give."""
    members = collections.defaultdict(list)
    for file in files:
        folder = file.parent.parent if fold(file.parent.name) in LABEL_FOLDERS else file.parent
        kind = split_of_folder(file.parent, root) or split_of_name(folder.name)
        members[kind or UNNAMED].append(file)
    return read_together(members, _read, declared=[ClassRow(name) for name in _CLASSES.values()])


def _read(file: Path, problems: Problems) -> Iterator[Row]:
    image = ImageRow(reference=file.stem, file=file, noun="line", has_own_file=True)
    yield image
    for line_number, line in read_box_lines(file, problems):
        words = re.findall(r'[^,;"\s]+', line)
        if not words or words[0] == "#":
            continue
        with problems.catching("bad annotation", file, f"line {line_number}"):
            require(len(words) == 8, "A line must be left,top,width,height,score,class,truncation,occlusion.")
            x, y, width, height, score, category = map(number, words[:6])
            corners = x, y, x + width, y + height
            image.is_unlabelled = True  # if no box remains, it still shows objects
            if category == _IGNORED_REGION:
                image.ignored_regions += (corners,)
            elif category != _OTHERS:
                require(category in _CLASSES, f"VisDrone has no class {category:g}. Its classes are 0 to 11.")
                yield BoxRow(image, line_number, _CLASSES[category], corners, score == 0)
