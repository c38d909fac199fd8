"""An ONNX graph of common layers as a PyTorch module, so that it can be tuned as one."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from onnx import GraphProto, TensorProto, helper, numpy_helper
from torch import Tensor, fx, nn

from .onnx_graphs import INPUT, OUTPUT
from .torch_model import Uninitialised

Value = Tensor | fx.Node | None  # a constant, what depends on the image, or an omitted input


def to_torch(source: GraphProto) -> fx.GraphModule:
    """A standardised graph as a module. One with other layers raises, any kind of error.

    Only the usual attributes of each operator are read, so the caller must check the results.
    """
    root, graph = nn.Module(), fx.Graph()
    values: dict[str, Value] = {tensor.name: _tensor(tensor) for tensor in source.initializer}
    values |= {"": None, INPUT: graph.placeholder("pixels")}

    def as_node(value: Value, name: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        root.register_buffer(name, value)
        return graph.get_attr(name)

    for number, node in enumerate(source.node):
        inputs = [values[name] for name in node.input]
        options = {option.name: helper.get_attribute_value(option) for option in node.attribute}
        name, result = f"{node.op_type.lower()}_{number}", node.output[0]
        if node.op_type in ("Cast", "Dropout", "Identity"):  # all numbers are float32 here
            values[result] = inputs[0]
        elif not any(isinstance(value, fx.Node) for value in inputs):
            values[result] = _FUNCTIONS[node.op_type](*inputs, **options)
        elif node.op_type in _LAYERS:
            with Uninitialised():
                root.add_module(name, _LAYERS[node.op_type](*inputs[1:], **options))
            values[result] = graph.call_module(name, (inputs[0],))
        else:
            arguments = tuple(as_node(value, f"{name}_{at}") for at, value in enumerate(inputs))
            values[result] = graph.call_function(_FUNCTIONS[node.op_type], arguments, options)
    graph.output(values[OUTPUT])
    return fx.GraphModule(root, graph).eval()


def _tensor(stored: TensorProto) -> Tensor:
    tensor = torch.from_numpy(numpy_helper.to_array(stored).copy())
    return tensor.float() if tensor.is_floating_point() else tensor


def _filled(layer: nn.Module, **tensors: Tensor | None) -> nn.Module:
    for name, tensor in tensors.items():
        trained = name in ("weight", "bias") and tensor is not None
        setattr(layer, name, nn.Parameter(tensor, requires_grad=False) if trained else tensor)  # type: ignore[arg-type]
    return layer


def _convolution(weight: Tensor, bias: Tensor | None = None, **options: Any) -> nn.Module:
    made, given, height, width = weight.shape
    groups, padding = options.get("group", 1), options.get("pads", [0, 0])[:2]
    stride, dilation = options.get("strides", 1), options.get("dilations", 1)
    layer = nn.Conv2d(given * groups, made, (height, width), stride, padding, dilation, groups)
    return _filled(layer, weight=weight, bias=bias)


def _norm(weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, **options: Any) -> nn.Module:
    layer = AnyBatchNorm(len(weight), options.get("epsilon", 1e-5))
    return _filled(layer, weight=weight, bias=bias, running_mean=mean, running_var=var)


def _linear(weight: Tensor, bias: Tensor | None = None, **options: Any) -> nn.Module:
    weight = weight if options.get("transB") else weight.T.contiguous()
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    return _filled(layer, weight=weight, bias=bias)


class AnyBatchNorm(nn.BatchNorm2d):
    """ONNX has one batch norm for images and for vectors."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def _dequantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, axis: int = 1, block_size: int = 0
) -> Tensor:
    def spread(values: Tensor) -> Tensor:
        if block_size:
            return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
        return values.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim else values

    return x.float().sub_(0 if zero is None else spread(zero)).mul_(spread(scale))


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())])


def _flatten(x: Tensor, axis: int = 1) -> Tensor:
    return x.reshape(x.shape[:axis].numel(), -1)


def _transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm)


def _concatenate(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat(parts, axis)


# Operators whose first input depends on the image, and whose others are weights.
_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "BatchNormalization": _norm,
    "Conv": _convolution,
    "Gemm": _linear,
    "GlobalAveragePool": partial(nn.AdaptiveAvgPool2d, 1),
    "MatMul": _linear,
    "MaxPool": lambda kernel_shape, strides=1, pads=(0, 0), ceil_mode=0, **_: nn.MaxPool2d(
        kernel_shape, strides, pads[:2], ceil_mode=bool(ceil_mode)
    ),
    "PRelu": lambda slope: _filled(nn.PReLU(slope.numel()), weight=slope.flatten()),
    "Relu": nn.ReLU,
    "Sigmoid": nn.Sigmoid,
}
# Operators that are worked out at once where all their inputs are constants.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": operator.add,
    "Concat": _concatenate,
    "Constant": lambda value: _tensor(value),
    "DequantizeLinear": _dequantise,
    "Div": operator.truediv,
    "Flatten": _flatten,
    "Mul": operator.mul,
    "Reshape": _reshape,
    "Sub": operator.sub,
    "Transpose": _transpose,
}
