"""Rewriting ONNX graphs, in place: one interface, a free batch size, and speed on the CPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...core.errors import InputError
from ..preprocess import Preprocess
from .outputs import Output, choose_output, is_vector, unclear

INPUT, OUTPUT = "faircal/pixels", "faircal/features"


def standardise(model: ModelProto, shape: tuple[int, int], output: Output) -> int | None:
    """Make the graph take float32 `[B, 3, H, W]` and give `output` as float32 `[B, D]`.

    Returns the batch size that the graph was fixed to, if any.
    """
    graph = model.graph
    # Old exporters list the weights as inputs too, which stops them being folded as constants.
    stored = {tensor.name for tensor in graph.initializer}
    used = {name for node in graph.node for name in node.input}
    inputs = [value for value in graph.input if value.name in used - stored]
    if len(inputs) != 1 or not graph.output:
        names = [value.name for value in inputs]
        raise InputError(f"a face model must have one input, the image, but this has {names}")
    name, kind = inputs[0].name, inputs[0].type.tensor_type
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim] or [None] * 4
    last = dims[-1] == 3
    wanted = [*shape, 3] if last else [3, *shape]
    if len(dims) != 4 or any(d not in (None, w) for d, w in zip(dims[1:], wanted, strict=True)):
        raise InputError(f"the model takes {dims}, but the preprocessing makes crops of {wanted}")

    nodes = [helper.make_node("Transpose", [INPUT], ["faircal/last"], perm=[0, 2, 3, 1])] * last
    nodes += [
        helper.make_node("Cast", ["faircal/last" if last else INPUT], [name], to=kind.elem_type),
        *graph.node,
        helper.make_node(
            "Cast", [_embeddings(graph, output)], ["faircal/float"], to=TensorProto.FLOAT
        ),
        helper.make_node("Flatten", ["faircal/float"], [OUTPUT]),
    ]
    _replace(graph.node, nodes)
    _declare(graph, (INPUT, [dims[0] or "batch", 3, *shape]), (OUTPUT, [None, None]))
    model.ir_version = max(model.ir_version, 4)  # the first where weights need not be inputs
    return dims[0]


def _embeddings(graph: GraphProto, output: Output) -> str:
    """The name of the chosen output, which must not be declared as tokens or a feature map."""
    shapes = {
        value.name: [dim.dim_value or "?" for dim in value.type.tensor_type.shape.dim]
        for value in graph.output
    }
    name = list(shapes)[choose_output(list(shapes), output)]
    if len(shapes[name]) > 2 and not is_vector(shapes[name][1:]):
        raise unclear(shapes)
    return name


def free_batch(graph: GraphProto, fixed: int) -> None:
    """Let a standardised graph take any batch size. The caller must check the outcome."""
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    constants = _constants(graph)
    batched = {INPUT}
    for node in graph.node:
        if batched.isdisjoint(node.input):
            continue
        batched.update(node.output)
        if node.op_type == "Reshape" and node.input[1] in constants:
            target = numpy_helper.to_array(constants[node.input[1]])
            if target.size > 1 and target[0] == fixed:
                # A zero copies the input's size.
                node.input[1] = _store(graph, f"{node.output[0]}/shape", np.r_[0, target[1:]])
                _replace(node.attribute, [])


def split_prelus(graph: GraphProto) -> None:
    """Write PRelu(x) as x + (1 - slope) * Relu(-x), which fuses into two depthwise convolutions.

    On the CPU, onnxruntime keeps convolutions and Relu in a blocked memory layout, but leaves it
    for each PRelu, whose kernel is slow too. That took two thirds of SFace's time.
    """
    constants = _constants(graph)
    nodes = []
    for node in graph.node:
        slope = constants.get(node.input[1]) if node.op_type == "PRelu" else None
        dims = list(slope.dims) if slope else []
        per_channel = len(dims) > 2 and dims[-2:] == [1, 1] and dims[-3] == np.prod(dims) > 1
        if slope is None or not per_channel or slope.data_type != TensorProto.FLOAT:
            nodes.append(node)
            continue
        x, y = node.input[0], node.output[0]
        slopes = numpy_helper.to_array(slope).reshape(-1, 1, 1, 1)
        negate = _store(graph, f"{y}/negate", -np.ones_like(slopes))
        weigh = _store(graph, f"{y}/weigh", 1 - slopes)
        nodes += [
            helper.make_node("Conv", [x, negate], [f"{y}/negated"], group=len(slopes)),
            helper.make_node("Relu", [f"{y}/negated"], [f"{y}/below"]),
            helper.make_node("Conv", [f"{y}/below", weigh], [f"{y}/lift"], group=len(slopes)),
            helper.make_node("Add", [f"{y}/lift", x], [y]),
        ]
    _replace(graph.node, nodes)


def add_preprocessing(graph: GraphProto, preprocess: Preprocess, width: int) -> None:
    """Make a standardised graph go from `crops` in 0..255 to unit-length `embeddings`."""
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"model/{n}" if n in taken & {"crops", "embeddings"} else n for n in names]

    def step(op: str, source: str, value: Any, target: str, **attributes: Any) -> NodeProto:
        operand = _store(graph, f"{target}/operand", np.asarray(value))
        return helper.make_node(op, [source, operand], [target], **attributes)

    order = [2, 1, 0] if preprocess.channels == "bgr" else [0, 1, 2]
    mean, std = np.array([preprocess.mean, preprocess.std], np.float32)[..., None, None]
    nodes = [
        step("Gather", "crops", order, "faircal/ordered", axis=1),
        step("Sub", "faircal/ordered", mean, "faircal/centred"),
        step("Div", "faircal/centred", std, INPUT),
        *graph.node,
        helper.make_node("LpNormalization", [OUTPUT], ["embeddings"], axis=1),
    ]
    _replace(graph.node, nodes)
    _declare(graph, ("crops", ["batch", 3, *preprocess.shape]), ("embeddings", ["batch", width]))


def _constants(graph: GraphProto) -> dict[str, TensorProto]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    return constants


def _store(graph: GraphProto, name: str, value: np.ndarray) -> str:
    graph.initializer.append(numpy_helper.from_array(value, name))
    return name


def _declare(graph: GraphProto, source: tuple[str, list], result: tuple[str, list]) -> None:
    for values, (name, shape) in [(graph.input, source), (graph.output, result)]:
        _replace(values, [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)])
    _replace(graph.value_info, [])  # shapes recorded inside hold the old batch size


def _replace(field: Any, items: Iterable[Any]) -> None:
    del field[:]
    field.extend(items)
