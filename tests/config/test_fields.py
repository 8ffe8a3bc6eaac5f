import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from autoassign_jax import Config, InputError, LossConfig
from autoassign_jax.config.records import flatten, to_record, with_fields

WRONG_VALUES = {
    "data.resize.": {
        "short_side": [0, 800.0, 2000],
        "long_side": ["1333", 799],
        "pad_multiple": [0, True],
    },
    "data.augment.": {
        "transform": ["flip"],
        **{name: [2] for name in ("quarter_turn_probability", "mosaic_probability", "mosaic_until")},
        "flip_probability": [50, "half"],
        "vertical_flip_probability": [-0.1],
        "scale_range": [1.5, (0, 1), (2, 1), (1, 2, 3), ("1", "2"), (1, float("inf"))],
        "brightness": [float("nan")],
        "contrast": [1.5],
        "saturation": ["0.5"],
        "hue": [0.6],
    },
    "data.": {
        "path": ["", 3],
        "images": [["a", "b"]],
        "unlabelled": ["clip.mp4", [3]],
        "max_unlabelled": [0],
        "default": ["voc"],
        "train_split": [2017],
        "val_split": [""],
        "val_fraction": [1, 0, -0.1, "0.2"],
        "max_train_images": [0],
        "max_val_images": [1.5],
        "keep_empty_images": ["no"],
        "min_image_size": [-1],
        "max_shapes": [0],
        "workers": [-1],
        "rename": [("cat",), ("cat", ""), ("cat", "pet", "cat", "dog")],
        "classes": ["cat", [1]],
        "cached_side": [0],
        "canvas": [32, 100],
        "cached_views": [-1],
        "cache_gib": [-1],
        "box_format": ["ltrb"],
        "resize": [(800, 1333)],
        "augment": [None],
    },
    "": {
        "out": ["", None],
        "seed": [-1, 2**31],
        "batch_size": [0, 2.0, "16"],
        "init_from": [""],
        "init_head": [""],
        "teacher": [""],
        "keep": ["first"],
        "min_images_per_step": [0, "auto"],
        "model": [{"channels": 64}],
        "loss": [LossConfig],
    },
    "model.": {
        "num_classes": [0],
        "strides": [(2, 4), (16, 8), (8, 12), (), 8],
        "point_offset": [-0.5, 2],
        "channels": [0, 100],
        "tower_depth": [0],
        "norm": ["batch"],
        "norm_groups": [0, 3],
        "norm_epsilon": [0],
        "head_init_std": [-0.01],
        "initial_class_probability": [0, 1],
        "initial_distance": [0],
        "initial_prior_mean": [float("nan")],
        "initial_prior_sigma": [0],
        "center_prior": [None, "learned"],
        "objectness": [0],
        "convolution": ["winograd"],
        "dtype": ["float16", np.float32],
        "matmul_precision": ["high", None],
    },
    "model.backbone.": {
        "weights": [True],
        "family": ["vgg"],
        "depth": [152, "50"],
        "width": [0],
        "style": ["torch"],
        "frozen_stages": [-2, 5],
        "build": ["my_module.Backbone"],
    },
    "model.backbone.vit.": {
        "trained_blocks": [-1],
        "detail_weights": [""],
        "blocks": [0, 12],
        "width": [100, 384],
        "swiglu": ["yes"],
    },
    "loss.": {
        **{name: [-1] for name in ("pos_weight", "neg_weight", "center_weight", "box_weight", "focal_gamma")},
        **{name: ["l1"] for name in ("method", "positive_term", "negative_term", "box_loss")},
        **{name: [0] for name in ("topk", "epsilon", "boxes_per_chunk")},
        "confidence_gain": [float("inf")],
        "confidence": ["objectness"],
        "force_topk": [9],
        "log_floor": [-float("inf")],
    },
    "decode.": {
        "score_threshold": [5],
        "threshold_on": ["objectness"],
        "tile": [8, -1],
        "class_agnostic": ["yes"],
        "voting_iou": [-0.1, 1.5],
        "candidates_per_level": [-1],
        "iou_threshold": [60],
        "max_detections": [None],
    },
    "optimizer.": {
        **{name: [1.5] for name in ("momentum", "beta2", "average_decay")},
        "name": ["adam"],
        "build": ["optax.lion"],
        "learning_rate": [0, "1e-3"],
        "backbone_rate_factor": [-1],
        "weight_decay": [-1e-4],
        "clip_norm": [0],
    },
    "schedule.": {
        **{name: [0, 1e3] for name in ("epochs", "steps", "usual_steps", "min_steps", "max_steps")},
        **{name: [-1] for name in ("warmup_steps", "min_warmup_steps")},
        "warmup_start_factor": [2],
        "decay": ["linear"],
        "drops": [(8, 11), [0], 0.5],
        "drop_factor": [10],
    },
    "runtime.": {
        **{name: [0] for name in ("micro_batch_size", "log_every", "evaluations", "max_skipped_steps")},
        **{name: ["no"] for name in ("remat", "precision_fallback", "report")},
        "checkpoint_minutes": [-1],
        "keep_checkpoints": [1],
        "coordinator": [1234],
        "num_processes": [0],
        "process_id": [-1],
        "peer_timeout_seconds": [0],
    },
}


def test_a_wrong_value_of_any_field_is_refused_with_its_dotted_name():
    wrong = {
        prefix + name: values for prefix, fields in WRONG_VALUES.items() for name, values in fields.items()
    }
    assert set(wrong) >= set(dict(flatten(to_record(Config()))))
    for name, values in wrong.items():
        for value in values:
            with pytest.raises(InputError) as caught:
                with_fields(Config(), {name: value})
            assert name in str(caught.value)
            assert repr(value) in str(caught.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"model.backbone.depth": 152},
            "model.backbone.depth must be one of 18, 34, 50, 101 or None, not 152.",
        ),
        ({"batch_size": 2.5}, 'batch_size must be a whole number, or "auto", not 2.5.'),
        ({"decode.iou_threshold": 60}, "decode.iou_threshold must be between 0 and 1, not 60."),
        ({"model.backbone.build": dict}, "set model.backbone.weights to None"),
        ({"runtime.coordinator": "localhost:1"}, "go together"),
        ({"runtime.coordinator": "a:1", "runtime.num_processes": 2, "runtime.process_id": 2}, "count from 0"),
    ],
)
def test_a_message_says_what_would_be_right(fields, message):
    with pytest.raises(InputError) as caught:
        with_fields(Config(), fields)
    assert message in str(caught.value)


def test_paths_lists_and_numpy_numbers_become_plain_values():
    names = "data.path", "data.augment.scale_range", "seed", "model.backbone.depth", "loss.box_weight"
    loose, plain = (
        with_fields(Config(), dict(zip(names, values, strict=True)))
        for values in (
            (Path("export"), [0.5, 2], np.int32(3), np.int64(18), np.float32(2)),
            ("export", (0.5, 2.0), 3, 18, 2.0),
        )
    )
    assert {loose, plain, Config()} == {plain, Config()}
    assert json.dumps(to_record(loose)) == json.dumps(to_record(plain))


def test_every_section_is_frozen():
    for prefix in WRONG_VALUES:
        section = Config()
        for name in prefix.split(".")[:-1]:
            section = getattr(section, name)
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(section, dataclasses.fields(section)[0].name, 1)
