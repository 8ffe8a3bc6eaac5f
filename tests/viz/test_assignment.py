import dataclasses
import io

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import Assignment, Grid, InputError, draw_assignment

IMAGE = np.full((90, 120, 3), (10, 60, 200), np.uint8)


def make_assignment(grid=Grid()):
    """The second box has all its positive weight on one point of P4, which by default is x = 48, y = 32."""
    zeros, weights = ([np.zeros((2, -(-96 // s), -(-128 // s))) for s in grid.strides] for _ in range(2))
    weights[grid.strides.index(16)][1, 2, 3] = 1
    boxes = np.array([[0, 0, 2, 2], [20, 10, 100, 70]])
    return Assignment(boxes, np.zeros(2, int), zeros, zeros, weights, zeros, grid=grid)


def pixel_at(figure, panel, x, y):
    picture = np.array(Image.open(io.BytesIO(figure._repr_png_())).convert("RGB"), int)
    column, row = figure.axes[panel].transData.transform((x, y))
    return picture[len(picture) - 1 - int(row), int(column)]


def is_yellow(colour):
    return min(colour[:2]) > colour[2] + 100


def test_a_weight_is_a_dot_on_its_point_and_the_object_shows_around_it():
    figure = draw_assignment(IMAGE, make_assignment(), box=1)
    assert is_yellow(pixel_at(figure, 2 * 5 + 1, 48, 32))
    assert not is_yellow(pixel_at(figure, 1 * 5 + 1, 48, 32))
    np.testing.assert_array_equal(pixel_at(figure, 2 * 5 + 1, 56, 40), IMAGE[0, 0])
    assert "100%" in figure.axes[1].get_title()


def test_the_dots_follow_the_strides_and_the_offset_of_the_assignment():
    figure = draw_assignment(IMAGE, make_assignment(Grid((16, 32), 0.5)), box=1)
    assert is_yellow(pixel_at(figure, 2 * 2, 56, 40))
    assert figure.axes[0].get_title().startswith("P4, stride 16")


def test_a_box_without_points_is_drawn_and_one_that_is_not_there_is_refused():
    assert "0%" in draw_assignment(IMAGE, make_assignment()).axes[0].get_title()
    with pytest.raises(InputError, match="no box 2: the image has 2"):
        draw_assignment(IMAGE, make_assignment(), box=2)


def test_maps_that_do_not_fit_their_grid_are_refused():
    with pytest.raises(InputError, match="do not fit the strides"):
        draw_assignment(IMAGE, dataclasses.replace(make_assignment(), grid=Grid((8, 16))))
