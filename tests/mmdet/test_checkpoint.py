import numpy as np
import pytest

from autoassign_jax import BackboneConfig, DecodeConfig, Detector, InputError, ModelConfig, ResizeConfig
from tests.weights.detectors import GOLDEN, edited_checkpoint

VERSION_2_CONFIG = """
img_norm_cfg = dict(mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True)
test_pipeline = [dict(type='LoadImageFromFile'), dict(type='MultiScaleFlipAug', img_scale=(640, 480))]
norm_cfg = dict(type='GN', num_groups=4)
model = dict(
    backbone=dict(type='ResNet', depth=18),
    bbox_head=dict(norm_cfg=norm_cfg),
    test_cfg=dict(nms_pre=-1, score_thr=0.2, nms=dict(type='nms', iou_threshold=0.5), max_per_img=7))
"""
PYTORCH_STYLE = ModelConfig(backbone=BackboneConfig(style="pytorch"))


def with_config_change(folder, old, new, source="tiny_caffe.pth"):
    def edit(checkpoint):
        assert old in checkpoint["meta"]["cfg"]
        checkpoint["meta"]["cfg"] = checkpoint["meta"]["cfg"].replace(old, new)

    return edited_checkpoint(folder, edit, source)


def test_the_checkpoints_config_gives_what_shapes_cannot(caplog):
    saved = Detector.load(GOLDEN / "tiny_pytorch.pth")
    assert (saved.model.config.backbone.style, saved.model.config.norm_groups) == ("pytorch", 2)
    assert (saved.class_names, saved.category_ids) == (("ant", "bee", "cat"), (0, 1, 2))
    assert (saved.resize, saved.decode) == (ResizeConfig(), DecodeConfig())
    assert not caplog.records


def test_a_checkpoint_of_mmdetection_2_is_read_and_its_config_is_not_run(tmp_path):
    def edit(checkpoint):
        text = f"{VERSION_2_CONFIG}\nmark = open({str(tmp_path / 'ran')!r}, 'w')"
        checkpoint["meta"] = {"config": text, "CLASSES": ["a", "b", "c"]}
        checkpoint["state_dict"] = {
            f"module.{k}": x.astype(np.float16) for k, x in checkpoint["state_dict"].items()
        }

    saved = Detector.load(edited_checkpoint(tmp_path, edit))
    assert (saved.model.config.backbone.style, saved.model.config.norm_groups) == ("pytorch", 4)
    assert saved.class_names == ("a", "b", "c") and saved.model.prior.mean.dtype == np.float32
    assert saved.resize == ResizeConfig(short_side=480, long_side=640)
    assert saved.decode == DecodeConfig(score_threshold=0.2, iou_threshold=0.5, max_detections=7)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "style", "order"), [(None, "caffe", "BGR"), (PYTORCH_STYLE, "pytorch", "RGB")]
)
def test_without_a_config_the_log_says_which_style_is_guessed(tmp_path, caplog, config, style, order):
    saved = Detector.load(edited_checkpoint(tmp_path, lambda c: c.pop("meta")), config=config)
    assert saved.model.config.backbone.style == style
    assert (f"{style} style, with {order}" in caplog.text) == (config is None)
    assert saved.class_names == ("0", "1", "2")


def test_80_unnamed_classes_are_cocos(tmp_path):
    def edit(checkpoint):
        state = checkpoint["state_dict"]
        state |= {
            k: np.resize(x, (80, *x.shape[1:])) for k, x in state.items() if "conv_cls" in k or "prior" in k
        }

    saved = Detector.load(edited_checkpoint(tmp_path, edit))
    assert (saved.class_names[0], saved.class_names[-1]) == ("person", "toothbrush")
    assert (saved.category_ids[0], saved.category_ids[11], saved.category_ids[-1]) == (1, 13, 90)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("style='caffe'", "style='pytorch'", "normalisation that is not supported"),
        ("102.9801", "103.53", "normalisation that is not supported"),
        ("bgr_to_rgb=False", "bgr_to_rgb=True", "takes RGB pixels"),
        ("relu_before_extra_convs=True", "relu_before_extra_convs=False", "relu_before_extra_convs"),
        ("num_groups=2", "num_groups=2, eps=0.1", "num_groups or eps"),
        ("score_thr=0.05", "score_thr='low'", "score_threshold"),
    ],
)
def test_a_config_that_computes_something_else_is_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"edited.pth.*{message}"):
        Detector.load(with_config_change(tmp_path, old, new))


def test_a_style_that_contradicts_the_checkpoint_is_refused():
    with pytest.raises(InputError, match="its own config says that it has the caffe style"):
        Detector.load(GOLDEN / "tiny_caffe.pth", config=PYTORCH_STYLE)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: s.pop("bbox_head.center_prior.mean"), "missing: bbox_head.center_prior.mean"),
        (lambda s: s.pop("bbox_head.conv_cls.weight"), "no convolution bbox_head.conv_cls.weight"),
        (lambda s: s.update({"roi_head.weight": np.ones(2)}), "not expected: roi_head.weight"),
        (lambda s: s.update({"backbone.bn1.bias": np.ones(2)}), r"backbone.bn1.bias is \[2\], not \[3\]"),
        (lambda s: s.update({"backbone.layer3.2.conv1.weight": np.ones(2)}), r"\(2, 2, 3, 2\) blocks"),
        (lambda s: [s.pop(k) for k in list(s) if "bbox_head" in k], "--backbone"),
        (lambda s: s.clear(), "no state_dict"),
    ],
)
def test_tensors_that_do_not_fit_are_named(tmp_path, edit, message):
    with pytest.raises(InputError, match=message):
        Detector.load(edited_checkpoint(tmp_path, lambda checkpoint: edit(checkpoint["state_dict"])))
