"""Write the reference numbers by running mmdetection. ../README.md has the command and the arrays."""

import argparse
from pathlib import Path

import mmdet_peer as peer  # must precede mmdet

# isort: split
import numpy as np
import torch
from decoding import write_decodes
from inputs import Rng
from losses import write_losses
from networks import random_detector, write_checkpoint, write_outputs
from recipe import write_resizes, write_state_dict_listing
from training import write_train_steps

COMMITTED_LOSSES = (
    "typical", "no_boxes", "box_without_points", "box_with_one_point", "edges_on_grid", "same_class_overlap",
    "logits_pm100", "force_topk", "learned_prior", "junk_in_padding",
)  # fmt: skip
COMMITTED_DECODES = ("typical", "low_objectness", "more_than_nms_pre", "heavy_overlap", "clipping", "rescale")


def write_small_model(weights: Rng, images: Rng, batches: Rng, out: Path) -> None:
    model = random_detector(
        weights, peer.config(base_channels=4, channels=64, stacked_convs=2, num_classes=3)
    )
    write_checkpoint(model, out / "model_small.pth")
    write_checkpoint(model, out / "model_small_legacy.pth", legacy=True)
    write_outputs(images, model, out / "model_small.npz", (181, 203))
    write_train_steps(batches, model, out / "train_steps.npz", [(181, 203), (150, 224)])


def write_tiny_models(rng: Rng, out: Path) -> None:
    for style, depth, width in (("caffe", 50, 2), ("pytorch", 18, 3)):
        cfg = peer.config(depth, channels=16, stacked_convs=1, num_classes=3, base_channels=width)
        cfg.model.bbox_head.norm_cfg = {"type": "GN", "num_groups": 2}
        if style == "pytorch":
            cfg.model.backbone.style = style
            cfg.model.data_preprocessor.update(peer.IMAGENET_PIXELS)
        model = random_detector(rng, cfg)
        model.bbox_head.conv_reg.bias.data[0] -= 0.6  # so that some distances clamp, even on a small map
        write_checkpoint(model, out / f"tiny_{style}.pth", cfg=cfg)
        write_outputs(rng, model, out / f"tiny_{style}.npz", (90, 117))
        if style == "pytorch":
            write_train_steps(rng, model, out / f"tiny_{style}_steps.npz", [(90, 117), (75, 128)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--full", action="store_true", help="write the full set, not the committed one")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # with more, same-class overlaps race for the negative weight
    losses, decodes, weights, images, batches, tiny = np.random.default_rng(args.seed).spawn(6)
    write_losses(losses, args.out, only=None if args.full else COMMITTED_LOSSES)
    write_decodes(decodes, args.out, only=None if args.full else COMMITTED_DECODES)
    if args.full:
        write_small_model(weights, images, batches, args.out)
    else:
        write_tiny_models(tiny, args.out)
    write_state_dict_listing(args.out)
    write_resizes(args.out)


if __name__ == "__main__":
    main()
