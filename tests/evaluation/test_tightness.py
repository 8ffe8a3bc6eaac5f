"""Why boxes are loose, on detections whose errors are made to order."""

import numpy as np
import pytest

from tests.evaluation.cases import cluttered_case, results_of, scored, truth_of, write_truth

FREE, SMALL, CUT = (50, 50, 150, 150), (200, 200, 220, 220), (300, 0, 400, 100)
PAIR = (50, 250, 150, 350), (120, 250, 220, 350)


def narrowed(box, share):
    """Its IoU with `box` is 1 - share."""
    x1, y1, x2, y2 = box
    return x1, y1, x2 - share * (x2 - x1), y2


def loose_boxes(objects, detections):
    write_truth(truth_of(*([(box, 0) for box in image] for image in objects)))
    result = scored(results_of(*([(box, 0, 0.9) for box in image] for image in detections)))
    return result["AP50"] - result["AP"], result["errors"]["loose_boxes"]


@pytest.mark.parametrize(
    ("loose", "cause"), [(SMALL, "small"), (PAIR[0], "overlapping"), (CUT, "cut_off"), (FREE, "other")]
)
def test_the_gap_goes_to_the_kind_of_object_whose_box_is_loose(loose, cause):
    boxes = [FREE, SMALL, CUT, *PAIR]
    gap, found = loose_boxes([boxes], [[narrowed(box, 0.28 * (box == loose)) for box in boxes]])
    assert gap > 0.05
    assert {name: x for name, x in found["ap_lost"].items() if x} == {cause: pytest.approx(gap)}


def test_boxes_that_are_all_too_narrow_have_an_offset():
    gap, found = loose_boxes([[FREE]] * 12, [[narrowed(FREE, 0.22)]] * 12)
    assert gap == pytest.approx(0.4)  # an IoU of 0.78 misses four of the ten thresholds
    assert found["ap_lost"]["offset"] == pytest.approx(gap) and found["median_iou"] == pytest.approx(0.78)


def test_errors_to_both_sides_are_no_offset():
    gap, found = loose_boxes([[FREE]] * 12, [[np.add(FREE, shift)] for shift in (-6, 6) * 6])
    assert found["ap_lost"]["other"] == pytest.approx(gap) and found["edge_error"] == pytest.approx(6)


@pytest.mark.parametrize("seed", range(3))
def test_the_causes_add_up_to_the_gap(seed):
    truth, results = cluttered_case(seed)
    write_truth(truth)
    result = scored(results)
    parts = result["errors"]["loose_boxes"]["ap_lost"].values()
    assert min(parts) >= 0 and sum(parts) == pytest.approx(result["AP50"] - result["AP"])


def test_without_a_hit_there_is_nothing_to_measure():
    _, found = loose_boxes([[FREE]], [[CUT]])
    assert not any(found["ap_lost"].values()) and found["median_iou"] is found["edge_error"] is None
