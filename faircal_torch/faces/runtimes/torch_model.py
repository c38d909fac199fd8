"""Making a faster copy of a PyTorch model."""

import copy
import operator
from collections import Counter
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from .chunks import CPU_CHUNK, padded
from .int16_layer import Int16Convolution, Stage, has_kernel, is_separable

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
ACTIVATIONS = (nn.ReLU, nn.PReLU)  # that the int16 kernels apply

Layers = dict[fx.Node, nn.Module]


class Uninitialised(TorchFunctionMode):
    """Layers made within the block get no random weights. The meta device takes 0.4 s to load."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def reduced_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this hardware multiplies natively, if there is one."""
    if device.type == "cuda":
        return torch.float16
    has = torch.cpu.get_capabilities().get
    if has("avx512_bf16") and _has_onednn(device):
        return torch.bfloat16
    return torch.int16 if has("avx2") and _has_onednn(device) else None


def float_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the tensors in a model tuned for `dtype`. Only its products are in int16."""
    return dtype if dtype.is_floating_point else torch.float32


def light_copy(model: nn.Module) -> nn.Module:
    """A copy that shares the weights' memory, until they are replaced or converted."""
    shared: dict[int, Tensor] = {id(b): b.detach() for b in model.buffers()}
    shared |= {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, shared)


def tune(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Convert a model for inference in `dtype`, in place. A traced one also has its layers fused.

    The caller must check its results.
    """
    if isinstance(model, fx.GraphModule):
        _fuse_convolutions(model, device, dtype)
    if dtype == torch.int16 and not any(type(m) is Int16Convolution for m in model.modules()):
        raise TypeError("the model has no layer for the int16 kernels")
    for name, layer in list(model.named_modules()):
        # A norm's mean may be far larger than its spread, and it takes 16-bit inputs as it is.
        kept = torch.float32 if isinstance(layer, NORMS) else float_dtype(dtype)
        for tensor in chain(layer.parameters(recurse=False), layer.buffers(recurse=False)):
            tensor.data = tensor.to(device, kept if tensor.is_floating_point() else tensor.dtype)
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
        elif type(layer) is nn.Linear and _has_onednn(device):
            model.set_submodule(name, PackedLinear(layer))
    return model


def _fuse_convolutions(model: fx.GraphModule, device: torch.device, dtype: torch.dtype) -> None:
    calls = model.graph.find_nodes(op="call_module")
    layers = {node: model.get_submodule(node.target) for node in calls}
    uses = Counter(layers.values())
    convolutions = {
        node: layer
        for node, layer in layers.items()
        if type(layer) is nn.Conv2d and uses[layer] == 1
        if layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    }
    for node, layer in convolutions.items():
        _fold(node, layer, layers, float_dtype(dtype))
    if _has_onednn(device):
        for node, layer in reversed(convolutions.items()):  # so that one can take in the one before
            if node.users:
                model.set_submodule(node.target, _fuse(node, layer, layers, convolutions, dtype))
    model.delete_all_unused_submodules()
    model.recompile()


def _fold(node: fx.Node, convolution: nn.Conv2d, layers: Layers, dtype: torch.dtype) -> None:
    """Move a batch norm and a constant factor that follow a convolution into its weights."""
    scale = torch.ones(convolution.out_channels, device=convolution.weight.device)
    bias = 0 * scale if convolution.bias is None else convolution.bias.float()
    if (after := _follower(node)) and isinstance(norm := layers.get(after), nn.BatchNorm2d):
        assert norm.running_mean is not None and norm.running_var is not None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        bias = (bias - norm.running_mean) * scale + (norm.bias if norm.affine else 0)
        _absorb(node, after)
    if (after := _follower(node)) and isinstance(factor := _operand(node, operator.mul), float):
        scale, bias = scale * factor, bias * factor
        _absorb(node, after)
    weight = convolution.weight * scale.view(-1, 1, 1, 1)
    convolution.weight = nn.Parameter(weight.to(dtype, memory_format=torch.channels_last), False)
    convolution.bias = nn.Parameter(bias.to(dtype), False)


def _fuse(
    node: fx.Node, layer: nn.Conv2d, layers: Layers, convolutions: dict, dtype: torch.dtype
) -> nn.Module:
    """A CPU convolution that applies a residual sum and an activation as it writes each output.

    Those are taken out of the graph, as is a depthwise convolution before one in int16.
    """
    after, other = _follower(node), _operand(node, operator.add)
    if after and isinstance(other, fx.Node) and other < node and other.op != "get_attr":
        _absorb(node, after)
        node.args = (*node.args, other)
    in_int16 = dtype == torch.int16 and has_kernel(layer)
    activation = layers.get(after) if (after := _follower(node)) else None
    if after and type(activation) in (ACTIVATIONS if in_int16 else [nn.ReLU]):
        _absorb(node, after)
    else:
        activation = None
    if not in_int16:
        return PackedConvolution(layer, activation)
    return Int16Convolution(Stage(layer, activation), _take_depthwise(node, layers, convolutions))


def _take_depthwise(node: fx.Node, layers: Layers, convolutions: dict) -> Stage | None:
    """The depthwise stage that feeds only this convolution, which is taken out of the graph."""
    steps, activation = node.all_input_nodes[:1], None
    if type(layers.get(steps[0])) in ACTIVATIONS:
        steps, activation = steps + steps[0].all_input_nodes, layers[steps[0]]
    first = convolutions.get(steps[-1])
    is_private = all(map(_follower, steps)) and node.args.count(steps[0]) == 1
    if not (first and is_private and is_separable(first, convolutions[node])):
        return None
    for step in steps:
        _absorb(step.all_input_nodes[0], step)
    return Stage(first, activation)


def _follower(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _absorb(node: fx.Node, after: fx.Node) -> None:
    after.replace_all_uses_with(node)
    node.graph.erase_node(after)


def _operand(node: fx.Node, function: object) -> object:
    """What `function` combines a node with, if a call of it is all that follows."""
    if (after := _follower(node)) and after.target is function and not after.kwargs:
        return after.args[after.args[0] is node]
    return None


def _has_onednn(device: torch.device) -> bool:
    """Whether `PackedConvolution` can run. Its operators are not public, and may go."""
    return device.type == "cpu" and hasattr(torch.ops.mkldnn, "_convolution_pointwise")


class PackedConvolution(nn.Module):
    """A oneDNN convolution with its sum and ReLU, whose weights are laid out only once.

    These are the operators that `torch.compile` would emit, without its C++ compiler.
    """

    def __init__(self, convolution: nn.Conv2d, relu: nn.Module | None) -> None:
        super().__init__()
        assert convolution.bias is not None
        self.weight, self.bias = convolution.weight.detach(), convolution.bias.detach()
        self.geometry = (
            convolution.padding,
            convolution.stride,
            convolution.dilation,
            convolution.groups,
        )
        self.activation = "relu" if relu else None

    def forward(self, x: Tensor, other: Tensor | None = None) -> Tensor:
        ops, weight = torch.ops.mkldnn, self.weight
        if not weight.is_mkldnn:
            self.weight = weight = ops._reorder_convolution_weight(weight, *self.geometry, x.shape)
        convolve, common = ops._convolution_pointwise, (weight, self.bias, *self.geometry)
        if other is None:
            return convolve.default(x, *common, self.activation or "none", [], None)
        return convolve.binary(x, other, *common, "add", None, self.activation, [], None)


class PackedLinear(nn.Module):
    """A oneDNN linear layer that always multiplies a whole chunk, so a row's bits never vary.

    Reading the weights takes most of the time, so the blank rows cost little.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # attention layers read them directly
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), CPU_CHUNK)

    def forward(self, x: Tensor) -> Tensor:
        rows = padded(x, CPU_CHUNK) if x.ndim == 2 else x
        product = torch.ops.mkldnn._linear_pointwise(rows, self.packed, self.bias, "none", [], "")
        return product[: len(x)]
