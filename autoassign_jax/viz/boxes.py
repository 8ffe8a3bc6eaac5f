"""Labelled boxes drawn on an image, contact sheets of such pictures, and saving them."""

import colorsys
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from jaxtyping import Float, UInt8
from numpy.typing import ArrayLike
from PIL import Image

from autoassign_jax.errors import InputError, require
from autoassign_jax.files import atomic_path
from autoassign_jax.inference.sources import AnyImage, pixels_of
from autoassign_jax.remote import Place
from autoassign_jax.viz.lettering import Colour, label_picture

_GOLDEN_RATIO = 0.618034
_SMALLEST_TEXT = 8
_TEXT_PER_PIXEL = 1 / 126, 1 / 42
"""The least and the most size of a caption, for each pixel of the picture's side."""
_LETTER_WIDTH = 0.58
"""The mean width of a letter, over the size of the text."""
_LINE_PER_TEXT, _LINE_PER_SIDE = 1 / 6, 1 / 20
_COST_OF_OBJECT, _COST_OF_CAPTION = 1, 8
"""How bad it is for a caption to cover a pixel of each."""
_JPEG_QUALITY = 92
_LONGEST_JPEG_SIDE = 65_500
_ROWS_AT_ONCE = 256
_THUMBNAIL_SIDE = 448
_GAP = 8
_CAPTION_SIZE = 13
_CAPTION_HEIGHT = 20
_PAPER = (255, 255, 255)

Picture = UInt8[np.ndarray, "_ _ 3"]


class Mark(NamedTuple):
    """A box to draw."""

    box: Float[np.ndarray, "4"]
    colour: Colour
    text: str | None


def class_colour(label: int) -> Colour:
    """A bright colour that differs clearly from those of the neighbouring labels."""
    red, green, blue = colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.8, 0.95)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: AnyImage,
    boxes: ArrayLike,
    labels: ArrayLike,
    class_names: Sequence[str],
    scores: ArrayLike | None = None,
) -> UInt8[np.ndarray, "height width 3"]:
    """Draw labelled boxes on a copy of an image. Captions are sized to their boxes, and the first is on top.

    Args:
        image: A path, the bytes of a file, a PIL image or an RGB array, as for `Detector.predict`.
        boxes: Rows of x1, y1, x2, y2 in its pixels.
        labels: The class of each box, which decides its colour.
        class_names: The name of each class.
        scores: Numbers to write beside the names.

    Returns:
        The RGB picture.

    Example:
        >>> scenes = generate_scenes(1, seed=7)
        >>> draw_boxes(scenes[0].image, scenes[0].boxes, scenes[0].labels, scenes.class_names).shape
        (128, 128, 3)
    """
    picture = np.array(pixels_of(image))
    draw_on(picture, named_marks(boxes, labels, class_names, scores))
    return picture


def named_marks(
    boxes: ArrayLike, labels: ArrayLike, class_names: Sequence[str], scores: ArrayLike | None = None
) -> list[Mark]:
    """Boxes in the colour and with the name of their class."""
    indices = np.asarray(labels, int).tolist()
    texts = [class_names[label] for label in indices]
    if scores is not None:
        texts = [f"{text} {score:.2f}" for text, score in zip(texts, np.asarray(scores), strict=True)]
    corners = np.asarray(boxes, float).reshape(-1, 4)
    return [Mark(*fields) for fields in zip(corners, map(class_colour, indices), texts, strict=True)]


def draw_on(
    picture: UInt8[np.ndarray, "height width 3"], marks: Sequence[Mark], *, tile: int | None = None
) -> None:
    """Draw into `picture`, the first mark on top. With `tile`, lines and text suit a tile, not the whole."""
    height, width, _ = picture.shape
    side = min((width * height) ** 0.5, tile or math.inf)
    least, most = (max(_SMALLEST_TEXT, round(side * share)) for share in _TEXT_PER_PIXEL)
    corners = np.nan_to_num(np.array([mark.box for mark in marks], float)).reshape(-1, 2, 2)
    corners = np.sort(corners, axis=1).clip(0, np.array([width - 1, height - 1])).round().astype(int)
    drawn = list(zip(corners.reshape(-1, 4).tolist(), marks, strict=True))

    taken = np.zeros((height, width), np.uint8)
    for (left, top, right, bottom), mark in drawn[::-1]:
        inside = picture[top : bottom + 1, left : right + 1]
        line = max(1, round(min(min(inside.shape[:2]) * _LINE_PER_SIDE, most * _LINE_PER_TEXT)))
        inside[:line] = inside[-line:] = inside[:, :line] = inside[:, -line:] = mark.colour
        taken[top : bottom + 1, left : right + 1] = _COST_OF_OBJECT
    # After all the lines, so that none crosses out a name.
    tags = []
    for box, mark in drawn:
        if mark.text is not None:
            fitting = (box[2] - box[0]) / (_LETTER_WIDTH * (len(mark.text) + 1))
            tag = label_picture(
                mark.text, min(max(round(fitting), least), most), mark.colour, max_width=width
            )
            tags.append((tag, _claim_place(taken, box, *tag.size)))
    for tag, (x, y) in tags[::-1]:
        under = picture[y : y + tag.height, x : x + tag.width]
        blended = Image.fromarray(under)
        blended.paste(tag, mask=tag)
        under[...] = np.asarray(blended)


def _claim_place(
    taken: UInt8[np.ndarray, "height width"], box: Sequence[int], width: int, height: int
) -> tuple[int, int]:
    """Where a caption goes: on its box's top edge, or on the bottom one if it hides less there."""
    left, top, right, bottom = box
    x = max(0, min(left, (left + right - width) // 2, taken.shape[1] - width))
    rows = [y for y in (top - height, top, bottom + 1 - height, bottom + 1) if 0 <= y <= len(taken) - height]
    y = min(rows, key=lambda y: taken[y : y + height, x : x + width].sum(), default=0)
    taken[y : y + height, x : x + width] = _COST_OF_CAPTION
    return x, y


def draw_scaled(image: Picture, marks: Sequence[Mark], side: int) -> Picture:
    """The image with a longer side of `side`, marked after scaling so that the names stay sharp."""
    height, width, _ = image.shape
    size = [max(1, round(length * side / max(height, width))) for length in (width, height)]
    picture = np.array(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS, reducing_gap=3))
    scale = np.tile(np.divide(size, (width, height)), 2)
    draw_on(picture, [mark._replace(box=mark.box * scale) for mark in marks])
    return picture


def draw_thumbnail(
    image: Picture,
    boxes: ArrayLike,
    labels: ArrayLike,
    class_names: Sequence[str],
    scores: ArrayLike | None = None,
) -> Picture:
    """`draw_boxes` at the size of a contact sheet's pictures."""
    return draw_scaled(image, named_marks(boxes, labels, class_names, scores), _THUMBNAIL_SIDE)


def contact_sheet(thumbnails: Sequence[Picture], captions: Sequence[str]) -> Picture:
    """A grid of pictures from `draw_thumbnail`, each with its caption below."""
    columns = max(1, math.ceil(math.sqrt(len(thumbnails))))
    rows = math.ceil(len(thumbnails) / columns)
    step_x = _THUMBNAIL_SIDE + _GAP
    step_y = max(map(len, thumbnails), default=0) + _CAPTION_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * step_x + _GAP, rows * step_y + _GAP), _PAPER)
    for position, (thumbnail, caption) in enumerate(zip(thumbnails, captions, strict=True)):
        row, column = divmod(position, columns)
        x, y = _GAP + column * step_x, _GAP + row * step_y
        lettering = label_picture(caption, _CAPTION_SIZE, _PAPER, max_width=_THUMBNAIL_SIDE)
        sheet.paste(Image.fromarray(thumbnail), (x, y))
        sheet.paste(lettering, (x, y + len(thumbnail) + 1), mask=lettering)
    return np.array(sheet)


def save_photo(path: Path, rgb: UInt8[np.ndarray, "height width 3"]) -> None:
    """Write a JPEG without a copy of the pixels, of which there may be very many. They are left as BGR."""
    require(
        max(rgb.shape) <= _LONGEST_JPEG_SIDE,
        f"Cannot write the picture {path}: a JPEG's side is at most {_LONGEST_JPEG_SIDE:,} pixels.",
    )
    for rows in np.array_split(rgb, math.ceil(len(rgb) / _ROWS_AT_ONCE)):
        rows[...] = cv2.cvtColor(rows, cv2.COLOR_RGB2BGR)
    data = cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    try:
        with atomic_path(path) as temporary:
            temporary.write_bytes(data.data)
    except OSError as error:
        raise InputError(f"Cannot write the picture {path}: {error.strerror}.") from error


def save_picture(path: Place, rgb: UInt8[np.ndarray, "height width 3"]) -> None:
    """Write a picture, whole or not at all, in the format that the extension names."""
    try:
        with atomic_path(path) as temporary:
            Image.fromarray(rgb).save(temporary, quality=_JPEG_QUALITY)
    except (ValueError, KeyError) as error:
        raise InputError(f"Cannot write the picture {path}: end its name in .jpg or .png.") from error
    except OSError as error:
        raise InputError(f"Cannot write the picture {path}: {error.strerror or error}.") from error
