"""The names and layouts of mmdetection's tensors, to and from ours. Its ResNet's are torchvision's."""

import re
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from autoassign_jax.config.model import Depth, ModelConfig
from autoassign_jax.errors import InputError, require
from autoassign_jax.models.autoassign import AutoAssign
from autoassign_jax.models.fpn import level_name
from autoassign_jax.models.resnet import BLOCKS_PER_STAGE, BOTTLENECK_DEPTHS
from autoassign_jax.models.tensors import Shapes, Tensors, check_fit, tensors_of

_MODULES = {
    r"neck\.laterals\.(\d+)": r"neck.lateral_convs.\1.conv",
    r"neck\.outputs\.(\d+)": r"neck.fpn_convs.\1.conv",
    r"head\.class_tower": "bbox_head.cls_convs",
    r"head\.box_tower": "bbox_head.reg_convs",
    r"head\.classes": "bbox_head.conv_cls",
    r"head\.distances": "bbox_head.conv_reg",
    r"head\.objectness": "bbox_head.conv_centerness",
    r"head\.level_scales\.(\d+)": r"bbox_head.scales.\1.scale",
    r"prior_(mean|sigma)": r"bbox_head.center_prior.\1",
}
_VARIABLES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_BATCH_COUNT = "num_batches_tracked"
_TO_OIHW, _TO_HWIO = (3, 2, 0, 1), (2, 3, 1, 0)


def mmdet_name(name: str, config: ModelConfig) -> str:
    """What mmdetection calls our tensor `name`."""
    *path, variable = name.split(".")
    path.append(_VARIABLES.get(variable, variable))
    norm = "bn" if config.backbone.has_batch_norm else "gn"
    match path:
        case ["backbone", "stem", kind, variable]:
            return f"backbone.{norm if kind == 'norm' else kind}1.{variable}"
        case ["backbone", "stages", stage, block, "layers", layer, kind, variable]:
            module = f"{norm if kind == 'norm' else kind}{int(layer) + 1}"
            return f"backbone.layer{int(stage) + 1}.{block}.{module}.{variable}"
        case ["backbone", "stages", stage, block, "downsample", kind, variable]:
            return f"backbone.layer{int(stage) + 1}.{block}.downsample.{int(kind == 'norm')}.{variable}"
        case ["neck", level, variable]:
            return f"neck.fpn_convs.{list(map(level_name, config.strides)).index(level)}.conv.{variable}"
    name = ".".join(path).replace(".norm.", ".gn.")
    for ours, theirs in _MODULES.items():
        name = re.sub(f"^{ours}", theirs, name)
    return name


def to_mmdet(model: AutoAssign) -> Tensors:
    """The model's `state_dict` in mmdetection."""
    require(
        model.config.backbone.build is None,
        "mmdetection cannot hold a backbone of your own. Export the model as stablehlo or onnx.",
    )
    require(
        not model.config.backbone.vit.blocks,
        "mmdetection has no DINOv2 backbone with a ResNet beside it. Export the model as stablehlo or onnx.",
    )
    require(
        model.config.backbone.family == "resnet",
        "mmdetection has no MobileNetV4 backbone. Export the model as stablehlo or onnx.",
    )
    state = {
        mmdet_name(name, model.config): np.asarray(x.transpose(_TO_OIHW) if x.ndim == 4 else x, order="C")
        for name, x in tensors_of(model).items()
    }
    batch_norms = [name.removesuffix("running_var") for name in state if name.endswith("running_var")]
    return state | {prefix + _BATCH_COUNT: np.zeros((), np.int64) for prefix in batch_norms}


def from_mmdet(state: Tensors, shapes: Shapes, config: ModelConfig, problem: str) -> Tensors:
    """Our tensors of these `shapes`, from a `state_dict` that must hold just those; see `check_fit`."""
    names = {name: mmdet_name(name, config) for name in shapes}
    expected = {
        names[name]: tuple(shape[axis] for axis in _TO_OIHW) if len(shape) == 4 else shape
        for name, shape in shapes.items()
    }
    check_fit({name: x for name, x in state.items() if not name.endswith(_BATCH_COUNT)}, expected, problem)
    tensors = {ours: state[theirs] for ours, theirs in names.items()}
    return {name: x.transpose(_TO_HWIO) if x.ndim == 4 else x for name, x in tensors.items()}


def state_dict_of(checkpoint: Any, source: object) -> Tensors:
    """The tensors of a checkpoint, without the wrapping that training libraries put around them."""
    for key in ("state_dict", "model"):
        if isinstance(checkpoint, Mapping) and isinstance(checkpoint.get(key), Mapping):
            checkpoint = checkpoint[key]
    items = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    state = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", str(k)): x for k, x in items if isinstance(x, np.ndarray)
    }
    require(state, f"{source} holds no state_dict. In PyTorch, save model.state_dict(), not the model.")
    return state


def resnet_size(state: Tensors, source: object) -> tuple[Depth, int]:
    """The depth and width of the ResNet whose tensors are named "backbone.*"."""
    blocks = {match.groups() for name in state if (match := re.match(r"backbone\.layer(\d)\.(\d+)\.", name))}
    counts = tuple(sum(stage == str(index) for stage, _ in blocks) for index in (1, 2, 3, 4))
    has_bottlenecks = any(".conv3." in name for name in state)
    for depth, expected in BLOCKS_PER_STAGE.items():
        if counts == expected and has_bottlenecks == (depth in BOTTLENECK_DEPTHS):
            return cast(Depth, depth), output_channels(state, "backbone.conv1.weight", source)
    found = f"its stages have {counts} blocks" if blocks else f"its tensors have names like {min(state)!r}"
    raise InputError(f"{source} holds no ResNet-{', -'.join(map(str, BLOCKS_PER_STAGE))}: {found}.")


def output_channels(state: Tensors, name: str, source: object) -> int:
    """How many channels the convolution with the kernel `name` gives."""
    require(
        name in state and state[name].ndim == 4 and state[name].size,
        f"{source} is not the network that was expected: it has no convolution {name}.",
    )
    return len(state[name])
