"""Smaller ONNX files, whose weights are stored in float16 or int8. The arithmetic stays float32."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

INT8_MAX = 127
MIN_WEIGHTS = 8192
"""Smaller tensors stay float32. They are mostly the first and last layers, and the depthwise ones, whose
rounding costs most."""
_OUTPUT_AXES = {"Conv": 0, "MatMul": -1}


def with_narrow_weights(model: onnx.ModelProto, dtype: str) -> onnx.ModelProto:
    """The kernels in "float16" or "int8". A runtime widens them again as it loads the file."""
    graph = model.graph
    axes = {node.input[1]: _OUTPUT_AXES[node.op_type] for node in graph.node if node.op_type in _OUTPUT_AXES}
    tensors, nodes = [], []
    for tensor in graph.initializer:
        name, kernel = tensor.name, numpy_helper.to_array(tensor)
        if name not in axes or kernel.size < MIN_WEIGHTS or kernel.dtype != np.float32:
            tensors.append(numpy_helper.from_array(kernel, name))
        elif dtype == "float16":
            tensors.append(numpy_helper.from_array(kernel.astype(np.float16), f"{name}_narrow"))
            nodes.append(helper.make_node("Cast", [f"{name}_narrow"], [name], to=onnx.TensorProto.FLOAT))
        else:
            inputs = tuple(np.delete(range(kernel.ndim), axes[name]))
            step = np.maximum(abs(kernel).max(inputs, keepdims=True) / INT8_MAX, np.finfo(np.float32).tiny)
            tensors.append(numpy_helper.from_array(np.round(kernel / step).astype(np.int8), f"{name}_narrow"))
            tensors.append(numpy_helper.from_array(step, f"{name}_step"))
            nodes.append(
                helper.make_node("Cast", [f"{name}_narrow"], [f"{name}_wide"], to=onnx.TensorProto.FLOAT)
            )
            nodes.append(helper.make_node("Mul", [f"{name}_wide", f"{name}_step"], [name]))
    narrow = onnx.ModelProto()
    narrow.CopyFrom(model)
    del narrow.graph.initializer[:], narrow.graph.node[:]
    narrow.graph.initializer.extend(tensors)
    narrow.graph.node.extend([*nodes, *graph.node])
    return narrow
