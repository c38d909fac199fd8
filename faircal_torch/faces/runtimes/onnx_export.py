"""Writing a PyTorch or an ONNX model as ONNX of one opset, for any batch size."""

import copy
import warnings
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from ..preprocess import Preprocess
from .onnx_graphs import add_preprocessing

OPSET = 21  # the first with block-quantised weights
IR_VERSION = 10


def with_preprocessing(
    model: onnx.ModelProto, preprocess: Preprocess, width: int
) -> onnx.ModelProto:
    """A copy of a standardised model, from `crops` to unit `embeddings`, at OPSET or later."""
    model = copy.deepcopy(model)
    add_preprocessing(model.graph, preprocess, width)
    if any(o.domain in ("", "ai.onnx") and o.version < OPSET for o in model.opset_import):
        model = onnx.version_converter.convert_version(model, OPSET)
    model.ir_version = max(model.ir_version, IR_VERSION)
    return model


def trace_to_onnx(
    module: nn.Module, inputs: dict[str, Tensor], outputs: list[str], **options: Any
) -> onnx.ModelProto:
    """`torch.onnx.export` on these named example inputs, quietly, at OPSET."""
    options = {"dynamic_shapes": ({0: torch.export.Dim("batch")},) * len(inputs)} | options
    options |= {"input_names": list(inputs), "output_names": outputs, "opset_version": OPSET}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(module, tuple(inputs.values()), verbose=False, **options)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model
