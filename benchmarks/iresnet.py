"""An ONNX file of the form of insightface's w600k_r50, whose weights are for research only."""

from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

Value = tuple[str, Tensor]  # a name in the graph, and its activations on the sample

RESNET_50 = ((64, 3), (128, 4), (256, 14), (512, 3))  # each stage's channels and blocks


def write_iresnet(path: Path, pixels: Tensor, stages: tuple = RESNET_50, width: int = 512) -> Path:
    """Write an IResNet with random weights, and a trained one's layers and scale of activations.

    Every batch norm has the statistics of `pixels`, scaled crops `[B, 3, H, W]`, so different
    faces get embeddings that lie far apart. Norms after a convolution are folded into it, as in
    the published file.
    """
    generator = torch.Generator().manual_seed(0)
    nodes, stored = [], []

    def node(op: str, sources: list[str], *weights: Tensor, **attributes: object) -> str:
        name = f"{op}_{len(nodes)}"
        tensors = [numpy_helper.from_array(w.numpy(), f"{name}.{i}") for i, w in enumerate(weights)]
        stored.extend(tensors)
        inputs = [*sources, *(tensor.name for tensor in tensors)]
        nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def draw(*shape: int, mean: float = 0, std: float = 1) -> Tensor:
        return mean + std * torch.randn(shape, generator=generator)

    def conv(x: Value, channels: int, side: int, stride: int = 1, gain: float = 1) -> Value:
        weight = draw(channels, x[1].shape[1], side, side)
        std, mean = torch.std_mean(F.conv2d(x[1], weight, None, stride, side // 2), (0, 2, 3))
        scale = gain * draw(channels, mean=1, std=0.2) / std
        weight, bias = weight * scale.view(-1, 1, 1, 1), draw(channels, std=0.2) - mean * scale
        geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        name = node("Conv", [x[0]], weight, bias, **geometry)
        return name, F.conv2d(x[1], weight, bias, stride, side // 2)

    def norm(x: Value) -> Value:
        var, mean = torch.var_mean(x[1].transpose(0, 1).flatten(1), 1)
        gain, shift = draw(len(mean), mean=1, std=0.2), draw(len(mean), std=0.1)
        name = node("BatchNormalization", [x[0]], gain, shift, mean, var)
        return name, F.batch_norm(x[1], mean, var, gain, shift)

    def prelu(x: Value) -> Value:
        slope = draw(x[1].shape[1], mean=0.25, std=0.2)
        return node("PRelu", [x[0]], slope.view(-1, 1, 1)), F.prelu(x[1], slope)

    x = prelu(conv(("input.1", pixels), stages[0][0], 3))
    for channels, blocks in stages:
        for stride in [2] + [1] * (blocks - 1):
            branch = conv(prelu(conv(norm(x), channels, 3)), channels, 3, stride, gain=0.4)
            skip = conv(x, channels, 1, stride) if stride == 2 else x
            x = node("Add", [branch[0], skip[0]]), branch[1] + skip[1]
    name, flat = norm(x)
    dense = draw(width, flat[0].numel(), std=flat[0].numel() ** -0.5)
    name = node("Gemm", [node("Flatten", [name])], dense, draw(width, std=0.1), transB=1)
    name, _ = norm((name, flat.flatten(1) @ dense.T))

    ends = [("input.1", ["None", *pixels.shape[1:]]), (name, ["None", width])]
    source, result = (helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in ends)
    graph = helper.make_graph(nodes, "iresnet", [source], [result], stored)
    opset = helper.make_opsetid("", 11)
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=6), path)
    return path
