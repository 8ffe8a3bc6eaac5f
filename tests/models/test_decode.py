from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autoassign_jax import DecodeConfig, Detector, Grid, HeadOutputs, InputError, ModelConfig, decode
from tests.losses.cases import recorded_outputs

GOLDEN = Path(__file__).parents[1] / "golden"
SHAPES = ((6, 7), (3, 4), (2, 2), (1, 1), (1, 1))
CONFIGS = (
    DecodeConfig(candidates_per_level=9, max_detections=12),
    DecodeConfig(score_threshold=0.3, iou_threshold=0.27, max_detections=200),
    DecodeConfig(score_threshold=0, candidates_per_level=20, iou_threshold=1, max_detections=70),
    DecodeConfig(iou_threshold=0.27, voting_iou=0.3137, max_detections=40),
)


def assert_matches_reference(detections, reference):
    np.testing.assert_array_equal(detections.valid, reference["det_valid"])
    np.testing.assert_array_equal(detections.labels, reference["det_labels"])
    np.testing.assert_allclose(detections.scores, reference["det_scores"], atol=1e-5, rtol=0)
    boxes = np.asarray(detections.boxes) / np.tile(reference["scale_factor"], 2)[:, None]
    np.testing.assert_allclose(boxes, reference["det_boxes"], atol=1e-2, rtol=0)


def check_cases(folder):
    paths = sorted(folder.glob("decode_*.npz"))
    assert paths
    for path in paths:
        case = np.load(path)
        assert_matches_reference(decode(recorded_outputs(case), case["image_shape"]), case)


def test_the_committed_cases_match_mmdetection():
    check_cases(GOLDEN)


def test_all_cases_match_mmdetection(shared):
    check_cases(shared("golden"))


@pytest.mark.slow
@pytest.mark.parametrize("convolution", ["xla", "matmul"])
def test_a_checkpoint_matches_mmdetection_from_pixels_to_detections(shared, convolution):
    case = np.load(shared("golden/model_small.npz"))
    model = Detector.load(shared("golden/model_small.pth"), config=ModelConfig(convolution=convolution)).model
    assert model.config.convolution == convolution
    images = np.pad(case["image"], [(0, -side % 32) for side in case["image"].shape[:2]] + [(0, 0)])[None]
    detect = jax.jit(lambda model, images, sizes: decode(model(images, sizes), sizes))
    assert_matches_reference(detect(model, images, case["image_shape"]), case)


def plain_decode(outputs, size, config):
    """The rules one at a time, for one image: a list of (score, label, box)."""

    def sigmoid(x):
        return 1 / (1 + np.exp(-np.float64(x)))

    def overlap(a, b):
        shared = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    candidates = []
    levels = zip(outputs.cls_logits, outputs.box_distances, outputs.objectness_logits, strict=True)
    for level, (logits, distances, objectness) in enumerate(levels):
        places = [at for at in np.ndindex(logits.shape) if sigmoid(logits[at]) > config.score_threshold]
        for row, column, label in sorted(places, key=lambda at: -logits[at])[: config.candidates_per_level]:
            point = np.array([column, row] * 2) * 8 * 2**level
            box = np.clip(point + distances[row, column] * [-1, -1, 1, 1], 0, np.tile(size[::-1], 2))
            score = sigmoid(logits[row, column, label]) * sigmoid(objectness[row, column, 0])
            if box[2] > box[0] and box[3] > box[1] and not np.isnan(score):
                candidates.append((score, label, box))
    kept = []
    for score, label, box in sorted(candidates, key=lambda candidate: -candidate[0]):
        if all(other != label or overlap(box, better) <= config.iou_threshold for _, other, better in kept):
            kept.append((score, label, box))

    def voted(label, box):
        if config.voting_iou is None:
            return box
        voters = [
            (s**2, b) for s, other, b in candidates if other == label and overlap(box, b) > config.voting_iou
        ]
        total = sum(weight for weight, _ in voters)
        return sum(weight * b for weight, b in voters) / total if total else box

    return [(score, label, voted(label, box)) for score, label, box in kept[: config.max_detections]]


def random_outputs(seed, *, faults=0.0, batch=2):
    """Few distinct values, so that ties are common, and whole pixels, so that no IoU is in doubt."""
    rng = np.random.default_rng(seed)

    def maps(values, channels):
        for shape in SHAPES:
            x = rng.choice(np.float32(values), (batch, *shape, channels))
            odd = rng.choice(np.float32([np.nan, np.inf, -np.inf]), x.shape)
            yield np.where(rng.random(x.shape) < faults, odd, x)

    logits = rng.choice([-6, -3, -1.5, -0.5, 0.25, 1, 2.5], rng.integers(1, 6))
    fields = maps(logits, 3), maps([0, 3, 11, 17], 4), maps([-4, 0.7], 1)
    return HeadOutputs(*map(tuple, fields), grid=Grid())


@pytest.mark.slow
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(0, 2**32), st.sampled_from(CONFIGS), st.sampled_from([0, 0.05, 0.5]))
def test_it_equals_the_plain_rules_with_ties_and_non_finite_values(seed, config, faults):
    outputs, sizes = random_outputs(seed, faults=faults), np.array([[48, 56], [29, 41]])
    for image, found in enumerate(zip(*jax.device_get(decode(outputs, sizes, config)), strict=True)):
        boxes, scores, labels, valid = found
        wanted = plain_decode(jax.tree.map(lambda x, at=image: x[at], outputs), sizes[image], config)
        wanted_count = len(wanted)
        wanted += [(0, 0, np.zeros(4))] * (config.max_detections - wanted_count)
        np.testing.assert_array_equal(valid, np.arange(config.max_detections) < wanted_count)
        np.testing.assert_allclose(scores, [score for score, _, _ in wanted], atol=1e-6)
        np.testing.assert_array_equal(labels, [label for _, label, _ in wanted])
        rounding = 1e-4 if config.voting_iou else 0
        np.testing.assert_allclose(boxes, [box for _, _, box in wanted], rtol=0, atol=rounding)


def test_it_works_under_vmap_and_gives_float32_for_bfloat16():
    outputs, sizes = random_outputs(1), np.array([[48, 56], [29, 41]])
    outputs = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), outputs)
    mapped = jax.jit(jax.vmap(lambda *image: decode(*image, CONFIGS[0])))(outputs, sizes)
    assert mapped.valid.any() and mapped.boxes.dtype == mapped.scores.dtype == np.float32
    wanted = decode(jax.tree.map(lambda x: x.astype(np.float32), outputs), sizes, CONFIGS[0])
    jax.tree.map(np.testing.assert_array_equal, mapped, wanted)


def test_it_lowers_for_accelerators_with_nms_inside():
    exported = jax.export.export(jax.jit(decode), platforms=["cuda", "tpu"])
    module = exported(random_outputs(0), np.zeros((2, 2), np.int32)).mlir_module()
    assert "stablehlo.while" in module


def test_sizes_that_do_not_match_the_batch_are_refused():
    with pytest.raises(InputError, match=r"\(2, 2\), not \(2,\)"):
        decode(random_outputs(0), np.array([48, 56]))


def test_dws_threshold_applies_to_the_class_times_the_objectness():
    logits = np.float32([[[[0], [-1]]]])  # 0.5 * 0.047 and 0.27 * 0.95
    distances, objectness = np.full((1, 1, 2, 4), 3, np.float32), np.float32([[[[-3], [3]]]])
    outputs = HeadOutputs((logits,), (distances,), (objectness,), grid=Grid((8,), 0.5))
    by_class = decode(outputs, np.array([[8, 16]]))
    by_score = decode(outputs, np.array([[8, 16]]), DecodeConfig(threshold_on="score"))
    assert by_class.boxes[by_class.valid].tolist() == [[9, 1, 15, 7], [1, 1, 7, 7]]
    assert by_score.boxes[by_score.valid].tolist() == [[9, 1, 15, 7]]
    np.testing.assert_allclose(by_score.scores[0, 0], by_class.scores[0, 0], rtol=1e-6)
