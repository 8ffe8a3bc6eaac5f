"""An exported ONNX file in each runtime, behind the interface of an onnxruntime session."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np

from autoassign_jax.data.prefetch import usable_cores

Run = Callable[[Sequence[str], dict[str, np.ndarray]], Sequence[np.ndarray]]


def onnxruntime(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run


def openvino(path: Path) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import reports to its makers
    import openvino

    # On a CPU that has bfloat16, OpenVINO would use that unasked.
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    def run(names: Sequence[str], feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        results = model(feed)
        return [results[name] for name in names]

    return run


def opencv(path: Path) -> Run:
    net = cv2.dnn.readNetFromONNX(str(path))

    def run(names: Sequence[str], feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        for name, value in feed.items():
            net.setInput(value, name)
        return net.forward(list(names))

    return run


RUNTIMES = {"onnxruntime": onnxruntime, "OpenVINO": openvino, "OpenCV": opencv}
