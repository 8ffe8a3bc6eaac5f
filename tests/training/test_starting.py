"""What is refused before a download."""

import os

import jax
import pytest

from autoassign_jax import InputError, load_config, train
from autoassign_jax.config.records import with_fields
from autoassign_jax.structures import Batch
from autoassign_jax.training.compiled_step import CompiledStep
from autoassign_jax.training.step import MemoryPlan
from tests.file_server import serving
from tests.training.runs import TINY


def wrong_shape(boxes, box):
    return boxes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model.backbone.build": None, "model.backbone.weights": "missing.pth"}, "no backbone weights"),
        ({"init_from": "runs/missing"}, "There is no runs/missing"),
        ({"loss.box_loss": wrong_shape}, "must return the shape"),
        ({"out": f"{os.devnull}/run"}, "as a run folder"),
        ({}, "Cannot download"),
    ],
)
def test_faults_are_found_before_coco_is_fetched(tmp_path, monkeypatch, fields, message):
    with serving() as server:
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("AUTOASSIGN_COCO_URL", server.url)
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
        with pytest.raises(InputError, match=message):
            train(with_fields(load_config(TINY), {"out": tmp_path / "run", "data.default": "coco"} | fields))
    assert bool(server.requests) == (not fields)


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_precision_reaches_every_convolution_of_a_gpus_step(precision):
    config = with_fields(
        load_config(TINY), {"model.matmul_precision": precision, "model.convolution": "auto"}
    )
    step = CompiledStep(config, config.model, MemoryPlan(micro_batch_size=1))
    with jax.default_matmul_precision(None):
        traced = step.trace(Batch.abstract(config.batch_size, (64, 64), 8))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert {"HIGHEST" in line for line in convolutions} == {precision == "highest"}
