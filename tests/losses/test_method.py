"""What training accepts as a method, and what it hands to one."""

import collections
import functools

import jax.numpy as jnp
import pytest

from autoassign_jax import Grid, InputError, LossConfig, Normalizers, autoassign_loss, dw_loss
from autoassign_jax.losses.method import training_loss
from tests.losses.cases import random_case

OUTPUTS, PRIOR, TARGETS = random_case(0, batch=2)
OF_A_BATCH_OF_8 = Normalizers(boxes=9.0, prior_mass=30.0, images=8.0)
Pair = collections.namedtuple("Pair", "z a")


def call(method, outputs=OUTPUTS, **fields):
    return training_loss(LossConfig(method=method, **fields), "devices")(
        outputs, PRIOR, TARGETS, OF_A_BATCH_OF_8
    )


@pytest.mark.parametrize(
    ("result", "total", "terms"),
    [
        (jnp.float32(8), 2, []),
        (Pair(4.0, 8.0), 3, [("z", 1), ("a", 2)]),
        ({"z": 4.0, "a": 8.0}, 3, [("z", 1), ("a", 2)]),
        ({"total": 4.0, "accuracy": 8.0}, 1, [("accuracy", 2)]),
    ],
)
def test_a_mean_over_a_part_counts_by_the_parts_share_of_the_batch(result, total, terms):
    got_total, got_terms = call(lambda x, y: result)
    assert (got_total, list(got_terms.items())) == (total, terms)


def test_a_method_gets_what_it_names_and_is_then_trusted_with_the_normalisers():
    two_levels = random_case(0, batch=2, grid=Grid((4, 8), 0.5))[0]

    def method(outputs, targets, *, prior, strides, point_offset, normalizers, axis_name):
        assert outputs is two_levels and targets is TARGETS and prior is PRIOR and axis_name == "devices"
        return {"stride": strides[0], "offset": point_offset, "boxes": normalizers.boxes}

    _, terms = call(method, two_levels)
    assert terms == {"stride": 4, "offset": 0.5, "boxes": 9}


def test_autoassigns_own_loss_is_a_method_like_any_other():
    wanted = autoassign_loss(OUTPUTS, PRIOR, TARGETS, LossConfig(pos_weight=2), normalizers=OF_A_BATCH_OF_8)
    assert call(autoassign_loss, pos_weight=2)[0] == call(None, pos_weight=2)[0] == wanted.total
    assert call(functools.partial(autoassign_loss, config=LossConfig(pos_weight=2)))[0] == wanted.total


def test_a_second_run_sees_the_new_value_of_a_global_in_a_term():
    settings = {"factor": 1}

    def negative(scores, weights):
        return settings["factor"] * scores

    first = call(None, negative_term=negative)[1]["neg"]
    settings["factor"] = 3
    assert call(None, negative_term=negative)[1]["neg"] == pytest.approx(3 * first)


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        (lambda outputs, targets, gamma: 0.0, {}, "Give gamma a value"),
        (lambda outputs, targets: jnp.ones(2), {}, "must return a scalar"),
        (lambda outputs, targets: None, {}, "must return a scalar"),
        (dw_loss, {"pos_weight": 1}, r"loss\.pos_weight would have no effect"),
    ],
)
def test_a_method_that_does_not_fit_is_refused(method, fields, message):
    with pytest.raises(InputError, match=message):
        call(method, **fields)
