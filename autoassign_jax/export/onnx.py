"""Export as ONNX: jax2onnx converts the very function that JAX runs, with decoding and NMS."""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax2onnx
import numpy as np
import onnx_ir
import onnxruntime
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, RemoveUnusedNodesPass

from autoassign_jax.errors import InputError
from autoassign_jax.structures import Detections

OPSET = 21
INPUT_NAMES = ("images", "image_sizes")
_BATCH = "batch"
_TRIAL_BATCH = 2


def to_onnx(program: ClosedJaxpr, metadata: dict[str, Any], *, takes_any_batch: bool) -> bytes:
    """The file's bytes, once they have run in onnxruntime. For any batch, `program` must take one image."""
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.in_avals]
    try:
        with _only_errors_logged("onnx_ir", "jax2onnx"):
            model = jax2onnx.to_onnx(
                jaxpr_as_fun(program),
                inputs,
                model_name="autoassign",
                opset=OPSET,
                input_names=INPUT_NAMES,
                output_names=Detections._fields,
                return_mode="ir",
            )
            _pool_in_two_dimensions(model.graph)
            RemoveUnusedNodesPass()(model)
            _remove_unused_constants(model.graph)
            ClearMetadataAndDocStringPass()(model)  # the converter can put tracebacks there, with local paths
            if takes_any_batch:
                model.graph = _for_any_batch(model.graph)
            model.metadata_props.update({k: json.dumps(v) for k, v in metadata.items()})
            data = onnx_ir.to_proto(model).SerializeToString()
        batch = _TRIAL_BATCH if takes_any_batch else inputs[0].shape[0]
        named = zip(INPUT_NAMES, inputs, strict=True)
        blanks = {name: np.zeros((batch, *x.shape[1:]), x.dtype) for name, x in named}
        onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"]).run(None, blanks)
    except Exception as error:  # a custom backbone may use what the converter or the runtime lacks
        raise InputError(
            f"This model does not convert to ONNX ({type(error).__name__}: {error}). Export it as stablehlo."
        ) from error
    return data


def _pool_in_two_dimensions(graph: onnx_ir.Graph) -> None:
    """jax2onnx pools an NHWC map as a 1 x 1 x N x H x W x C one, which no runtime can. Pool it as NCHW."""
    for pool in [node for node in graph if node.op_type == "MaxPool"]:
        sizes = {
            name: tuple(attribute.value)
            for name, attribute in pool.attributes.items()
            if attribute.type == onnx_ir.AttributeType.INTS
        }
        if len(sizes["kernel_shape"]) != 4 or sizes["kernel_shape"][::3] != (1, 1):
            continue
        # `pads` has eight entries: four starts, then four ends.
        spatial = {name: values[1:3] + values[5:7] for name, values in sizes.items()}
        tape = onnx_ir.tape.Tape()
        axes = tape.op("Constant", [], {"value_ints": [0, 1]})
        x = tape.op("Transpose", [tape.op("Squeeze", [pool.inputs[0], axes])], {"perm": [0, 3, 1, 2]})
        x = tape.op("Transpose", [tape.op("MaxPool", [x], spatial)], {"perm": [0, 2, 3, 1]})
        x = tape.op("Unsqueeze", [x, axes])
        onnx_ir.convenience.replace_nodes_and_values(graph, pool, [pool], tape.nodes, pool.outputs, [x])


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


def _remove_unused_constants(graph: onnx_ir.Graph) -> None:
    """onnxruntime warns of each whenever it opens the file. `Value.uses` still counts nodes that are gone."""
    used = {value for node in graph.all_nodes() for value in node.inputs}
    for part in (graph, *graph.subgraphs()):
        for name, value in list(part.initializers.items()):
            if value not in used and not value.is_graph_output():
                del part.initializers[name]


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
