import numpy as np
import pytest
from PIL import Image

from autoassign_jax import InputError, draw_boxes
from autoassign_jax.viz.boxes import Mark, class_colour, contact_sheet, draw_on, draw_thumbnail, save_picture
from autoassign_jax.viz.lettering import label_picture


def lettered(text):
    return np.array(label_picture(text, 14, (255, 255, 255), max_width=500))


def test_a_box_is_drawn_where_it_is_on_a_copy():
    image = np.zeros((200, 300, 3), np.uint8)
    drawn = draw_boxes(image, [[50, 60, 250, 180]], [1], ["cat", "dog"], scores=[0.9])
    assert not image.any() and not drawn[70:170, 60:240].any() and not drawn[181:].any()
    assert {tuple(drawn[y, x]) for y, x in [(120, 50), (120, 250), (180, 150), (60, 200)]} == {
        class_colour(1)
    }
    assert drawn[45:60, 50:100].any(), "the label sits above the box"


@pytest.mark.parametrize("shape", [(1, 1), (5, 900), (1500, 2000)])
@pytest.mark.parametrize("boxes", [[], [[-50, -50, 1e9, 1e9], [3, 3, 3, 3], [9, 9, 2, np.nan]]])
def test_any_image_and_any_boxes_can_be_drawn(shape, boxes):
    drawn = draw_boxes(np.zeros((*shape, 3), np.uint8), boxes, [0] * len(boxes), ["long " * 500])
    assert drawn.shape == (*shape, 3) and drawn.any() == bool(boxes)


@pytest.mark.parametrize("text", ["<script>", "$x$", "=1+1"])
def test_markup_is_written_out_character_by_character(text):
    margins = lettered("").shape[1]
    assert abs(lettered(text).shape[1] - margins - sum(lettered(c).shape[1] - margins for c in text)) <= len(
        text
    )


def test_characters_stay_distinct_whichever_fonts_are_installed():
    assert lettered("猫").tobytes() != lettered("狗").tobytes()
    np.testing.assert_array_equal(lettered("a\nb"), lettered("a[U+000A]b"))


def test_a_contact_sheet_shows_every_picture(tmp_path):
    colours = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    pictures = [np.full((30 * n, 40, 3), colour, np.uint8) for n, colour in enumerate(colours, 1)]
    thumbnails = [draw_thumbnail(picture, [], [], []) for picture in pictures]
    save_picture(tmp_path / "new" / "sheet.png", contact_sheet(thumbnails, ["a", "b", "c"]))
    sheet = np.array(Image.open(tmp_path / "new" / "sheet.png"))
    assert all((sheet == np.array([[colour]])).all(axis=2).sum() > 10_000 for colour in colours)
    with pytest.raises(InputError, match=r"sheet\.txt"):
        save_picture(tmp_path / "sheet.txt", sheet)


def caption_of(box, image, count=1):
    """Where the captions of so many boxes in one place change the image, away from their outline."""
    named, outlined = (np.array(image) for _ in range(2))
    for picture, text in ((named, "knight 0.98"), (outlined, None)):
        draw_on(picture, [Mark(np.array(box), class_colour(1), text)] * count)
    return named, (named != outlined).any(axis=2)


def test_the_names_of_boxes_in_one_place_do_not_hide_each_other():
    one, three = (caption_of([50, 50, 150, 150], np.zeros((200, 200, 3), np.uint8), n)[1] for n in (1, 3))
    assert three.sum() > 2.5 * one.sum()


@pytest.mark.parametrize("width", [60, 90, 120])
def test_a_caption_is_about_as_wide_as_its_box_and_touches_it(width):
    rows, columns = np.nonzero(caption_of([300, 200, 300 + width, 400], np.zeros((700, 900, 3), np.uint8))[1])
    assert np.ptp(columns) == pytest.approx(width, rel=0.2) and 295 <= columns.min() <= 300
    assert rows.max() == 199


def test_the_image_shows_through_a_caption():
    box = [300, 200, 400, 400]
    (dark, where), (light, _) = (caption_of(box, np.full((700, 900, 3), x, np.uint8)) for x in (0, 255))
    assert np.median(light[where].astype(int) - dark[where]) > 64


def test_a_thumbnails_boxes_are_scaled_with_its_image():
    small, large = np.zeros((56, 112, 3), np.uint8), np.zeros((224, 448, 3), np.uint8)
    drawn = draw_thumbnail(small, np.array([[10.0, 15, 60, 45]]), [0], ["cat"])
    np.testing.assert_array_equal(drawn, draw_boxes(large, [[40, 60, 240, 180]], [0], ["cat"]), strict=True)


def test_a_path_is_drawn_as_its_pixels(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    save_picture(tmp_path / "photo.png", image)
    marks = [[5, 15, 30, 35]], [0], ["cat"]
    np.testing.assert_array_equal(draw_boxes(tmp_path / "photo.png", *marks), draw_boxes(image, *marks))
