import io

import numpy as np
import pytest
from PIL import Image

from autoassign_jax import Assignment, InputError
from autoassign_jax.structures import STRIDES
from autoassign_jax.viz.assignment import draw_assignment

IMAGE = np.zeros((90, 120, 3), np.uint8)


def make_assignment():
    """The second box has all its positive weight on P4's point at x = 48, y = 32."""
    zeros, weights = ([np.zeros((2, -(-96 // s), -(-128 // s))) for s in STRIDES] for _ in range(2))
    weights[1][1, 2, 3] = 1
    return Assignment(
        np.array([[0, 0, 2, 2], [20, 10, 100, 70]]), np.zeros(2, int), zeros, zeros, weights, zeros
    )


def test_a_weight_is_drawn_around_its_point_in_its_row_and_column():
    figure = draw_assignment(IMAGE, make_assignment(), box=1)
    picture = np.array(Image.open(io.BytesIO(figure._repr_png_())).convert("RGB"), int)

    def is_yellow(row, column, x, y):
        x, y = figure.axes[5 * row + column].transData.transform((x, y))
        red, green, blue = picture[len(picture) - 1 - int(y), int(x)]
        return min(red, green) > blue + 100

    assert all(is_yellow(2, 1, 48 + dx, 32 + dy) for dx in (-6, 6) for dy in (-6, 6))
    assert not any(is_yellow(*at) for at in [(2, 1, 58, 32), (2, 1, 48, 42), (1, 1, 48, 32), (2, 0, 48, 32)])
    assert "100%" in figure.axes[1].get_title()


def test_a_box_without_points_is_drawn_and_one_that_is_not_there_is_refused():
    assert "0%" in draw_assignment(IMAGE, make_assignment()).axes[0].get_title()
    with pytest.raises(InputError, match="no box 2: the image has 2"):
        draw_assignment(IMAGE, make_assignment(), box=2)
