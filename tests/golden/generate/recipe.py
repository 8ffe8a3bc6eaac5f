"""Facts of the official recipe, which need no seed."""

import json
from pathlib import Path

import mmdet_peer as peer  # must precede mmdet

# isort: split
import numpy as np
from mmdet.registry import TRANSFORMS


def write_state_dict_listing(out: Path) -> None:
    state = peer.MODELS.build(peer.config().model).state_dict()
    (out / "official_state_dict.txt").write_text("".join(f"{k} {list(v.shape)}\n" for k, v in state.items()))


def write_resizes(out: Path) -> None:
    sizes = [
        (480, 640), (640, 480), (427, 640), (640, 427), (426, 640), (375, 500), (500, 375), (333, 500),
        (612, 612), (360, 640), (384, 640), (385, 640), (383, 640), (800, 1333), (1333, 800), (800, 800),
        (801, 1334), (799, 1332), (720, 1280), (1080, 1920), (3024, 4032), (145, 640), (640, 111), (51, 72),
        (1, 1), (2, 3), (10, 2000), (1600, 1601), (1600, 1605), (1001, 2666), (1003, 2666), (320, 321),
    ]  # fmt: skip
    resize = TRANSFORMS.build(next(t for t in peer.config().test_pipeline if t.type == "Resize"))
    rows = []
    for size in sizes:
        r = resize({"img": np.zeros((*size, 3), np.uint8)})
        rows.append(
            json.dumps(
                {"original_hw": size, "resized_hw": r["img_shape"], "scale_factor_xy": r["scale_factor"]}
            )
        )
    (out / "resize.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
