"""Export as ONNX: jax2onnx converts the network with its decoding, and onnxruntime tidies the graph."""

import contextlib
import functools
import json
import logging
import operator
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnx_ir
import onnxruntime
from jax.extend.core import jaxpr_as_fun
from jaxtyping import Array
from onnx_ir.passes import common

from autoassign_jax.config.data import ResizeConfig
from autoassign_jax.config.method import DecodeConfig
from autoassign_jax.errors import InputError
from autoassign_jax.export import operators
from autoassign_jax.export.padding import Extent
from autoassign_jax.inference.onnx import INPUT_NAMES, feed_of
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.decode import decode_image
from autoassign_jax.structures import Detections

OPSET = 21
_BATCH = "batch"
_TRIAL_BATCH = 2
_ERRORS = 3
"""The level of onnxruntime's log that leaves out warnings."""


def to_onnx(
    model: AutoAssign, resize: ResizeConfig, config: DecodeConfig, inputs: tuple[jax.ShapeDtypeStruct, ...]
) -> onnx.ModelProto:
    """The float32 graph from `INPUT_NAMES` of these types to the fields of `Detections`."""
    nms = functools.partial(operators.nms, classes=1 if config.class_agnostic else model.config.num_classes)

    def detect(images: Array, sizes: Array) -> tuple[Array, ...]:
        sides = sizes.astype(jnp.float32)
        extent = Extent.of(sides, (images.shape[1], images.shape[2]), resize)
        batch = extent.without_padding(operators.with_operators(model, extent)(images, sizes)), sides
        rows = [jax.tree.map(operator.itemgetter(row), batch) for row in range(len(images))]
        found = [decode_image(*row, config=config, nms=nms) for row in rows]
        return tuple(map(jnp.stack, zip(*found, strict=True)))

    # Traced first, because jax2onnx would trace with stand-ins for jax.numpy that promote types differently.
    program = jax.make_jaxpr(detect)(*inputs)
    with _explained(), _only_errors_logged("onnx_ir", "jax2onnx"):
        converted = jax2onnx.to_onnx(
            jaxpr_as_fun(program),
            list(inputs),
            model_name="autoassign",
            opset=OPSET,
            input_names=INPUT_NAMES,
            output_names=Detections._fields,
            return_mode="ir",
        )
        _name_relus(converted.graph)
        common.RemoveUnusedNodesPass()(converted)
        simplified = onnx_ir.from_proto(_simplified(onnx_ir.to_proto(converted)))
        _shrink_fills(simplified.graph)
        common.RemoveUnusedNodesPass()(simplified)
        return onnx_ir.to_proto(simplified)


def finished(proto: onnx.ModelProto, metadata: dict[str, Any], *, takes_any_batch: bool) -> bytes:
    """The file's bytes, once they have run in onnxruntime. For any batch, the graph must take one image."""
    with _explained():
        model = onnx_ir.from_proto(proto)
        # The converter can put tracebacks there, with local paths.
        common.ClearMetadataAndDocStringPass()(model)
        common.RemoveUnusedOpsetsPass()(model)
        if takes_any_batch:
            model.graph = _for_any_batch(model.graph)
        model.metadata_props.clear()
        model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
        data = onnx_ir.to_proto(model).SerializeToString()
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        batch, height, width, _ = session.get_inputs()[0].shape
        session.run(None, feed_of([], (height, width), _TRIAL_BATCH if takes_any_batch else batch))
    return data


def _name_relus(graph: onnx_ir.Graph) -> None:
    """JAX's ReLU is a maximum with 0. Under its own name, runtimes fuse it with the convolution before."""
    for node in graph:
        other = _last_constant(node) if node.op_type == "Max" else np.empty(0)
        if other.size == 1 and other.dtype == np.float32 and other == 0:
            node.op_type = "Relu"
            node.resize_inputs(1)


def _shrink_fills(graph: onnx_ir.Graph) -> None:
    """`jnp.where` broadcasts its last value. Folded, that can be larger than the weights, and one will do."""
    for node in graph:
        fill = _last_constant(node) if node.op_type == "Where" else np.empty(0)
        if fill.size > 1 and (fill == fill.flat[0]).all():
            one = onnx_ir.tensor(np.full((1,) * fill.ndim, fill.flat[0]))
            value = onnx_ir.val(f"{node.outputs[0].name}_fill", one.dtype, [1] * fill.ndim, const_value=one)
            graph.register_initializer(value)
            node.replace_input_with(2, value)


def _last_constant(node: onnx_ir.Node) -> np.ndarray:
    """The value of a node's last input. It is empty unless that is a constant."""
    last = node.inputs[-1]
    tensor = None if last is None else onnx_ir.convenience.get_const_tensor(last)
    return np.empty(0) if tensor is None else tensor.numpy()


def _simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """With constants folded and transposes cancelled. At this level, every operator is a standard one."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = _ERRORS
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        onnxruntime.InferenceSession(
            model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["MatMulAddFusion"],
        )
        return onnx.load(options.optimized_model_filepath)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a custom backbone may use what the converter or the runtime lacks
        raise InputError(
            f"This model does not convert to ONNX ({type(error).__name__}: {error}). Export it as stablehlo."
        ) from error


def _for_any_batch(body: onnx_ir.Graph) -> onnx_ir.Graph:
    """A graph that scans a batch with `body`, which takes one image. jax2onnx needs the batch as a number."""

    def outer(value: onnx_ir.Value) -> onnx_ir.Value:
        name, value.name = value.name, f"{value.name}_of_one"
        assert value.shape is not None
        return onnx_ir.Value(name=name, type=value.type, shape=onnx_ir.Shape([_BATCH, *value.shape[1:]]))

    inputs, outputs = list(map(outer, body.inputs)), list(map(outer, body.outputs))
    tape = onnx_ir.tape.Tape()
    axis = tape.op("Constant", [], {"value_ints": [1]})
    rows = [tape.op("Unsqueeze", [value, axis]) for value in inputs]
    results = tape.op_multi_out(
        "Scan", rows, {"body": body, "num_scan_inputs": len(rows)}, num_outputs=len(outputs)
    )
    for result, output in zip(results, outputs, strict=True):
        tape.op("Squeeze", [result, axis], output=output)
    for number, value in enumerate((axis, *rows, *results)):
        value.name = f"scan_{number}"  # none of the body's names
    return onnx_ir.Graph(
        inputs, outputs, nodes=tape.nodes, opset_imports=dict(body.opset_imports), name="any_batch"
    )


@contextlib.contextmanager
def _only_errors_logged(*names: str) -> Iterator[None]:
    """The converter warns of each intermediate value whose type it leaves to the runtime."""
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
