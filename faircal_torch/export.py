"""A calibrator, alone or behind its backbone, as one ONNX model."""

import copy
import json
from dataclasses import asdict
from typing import Any

import onnx
import torch
from onnx import compose, helper
from onnxscript import opset21 as op
from torch import Tensor, nn

from .calibrators import Calibrator
from .core.files import ONNX_EXPORT, StrPath, atomic_path, check_output
from .core.origin import Origin
from .faces.runtimes.onnx_export import trace_to_onnx
from .verifier import FaceVerifier


def export_onnx(
    model: Calibrator | FaceVerifier,
    path: StrPath,
    *,
    fpr: float | None = None,
    prior: float | None = None,
) -> None:
    """Write `model` as ONNX, for any batch size.

    A calibrator takes `z1` and `z2`, float32 `[batch, D]`. A verifier takes `images1` and
    `images2`, float32 `[batch, 3, H, W]`: ready crops in RGB 0..255, since detection is not
    exported. The outputs are `probability` and `log_odds`, both `[batch]`.

    Args:
        model: A fitted calibrator, or a `FaceVerifier`.
        path: The file to write, atomically. An existing file is replaced only if it is an export.
        fpr: Adds the boolean output `accept`, the decision at this false positive rate.
        prior: The share of genuine pairs to assume.

    Example:
        >>> embeddings, people, _ = synthetic_faces()
        >>> export_onnx(Baseline().fit(embeddings, identities=people), "cal.onnx", fpr=1e-3)
    """
    check_output(path, ONNX_EXPORT)
    calibrator = model.calibrator if isinstance(model, FaceVerifier) else model
    calibrator(*torch.ones(2, 1, calibrator.width), prior=prior)  # tracing would bury its errors
    threshold = None if fpr is None else calibrator.threshold(fpr, log_odds=True, prior=prior)
    head = _Head(copy.deepcopy(calibrator).cpu(), threshold, prior).eval()
    origin: Origin | None
    if isinstance(model, FaceVerifier):
        exported = _behind(model.backbone.to_onnx(), head)
        origin = model.backbone.origin
    else:
        exported, origin = _trace(head, ["z1", "z2"]), calibrator.origin
    record = calibrator.summary() | {
        "fpr": fpr,
        "prior": prior,
        "origin": origin and asdict(origin),
    }
    helper.set_model_props(exported, {"faircal": json.dumps(record)})
    with atomic_path(path, private=True) as scratch:
        scratch.write_bytes(exported.SerializeToString())


class _Head(nn.Module):
    """The exported outputs, from the two sides' embeddings, or from one stack of both."""

    def __init__(
        self, calibrator: Calibrator, threshold: float | None, prior: float | None
    ) -> None:
        super().__init__()
        self.calibrator, self.threshold, self.prior = calibrator, threshold, prior

    def forward(self, z1: Tensor, z2: Tensor | None = None) -> tuple[Tensor, ...]:
        if z2 is None:
            z1, z2 = z1.reshape(2, -1, z1.shape[1]).unbind()
        log_odds = self.calibrator(z1, z2, log_odds=True, prior=self.prior)
        decision = () if self.threshold is None else (log_odds >= self.threshold,)
        # onnxruntime's Sigmoid is an approximation that is coarse near 0.
        return 1 / (1 + (-log_odds).exp()), log_odds, *decision


def _trace(head: _Head, inputs: list[str], **options: Any) -> onnx.ModelProto:
    return trace_to_onnx(
        head,
        {name: torch.ones(6, head.calibrator.width) for name in inputs},
        ["probability", "log_odds", *["accept"] * (head.threshold is not None)],
        custom_translation_table={
            torch.ops.aten.log_sigmoid.default: _log_sigmoid,
            torch.ops.aten.logaddexp.default: _logaddexp,
        },
        **options,
    )


# The exporter's own forms of these two overflow, which would make extreme log-odds infinite.
def _log_sigmoid(x: Any) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _logaddexp(x: Any, y: Any) -> Any:
    return op.Add(op.Max(x, y), op.Softplus(op.Neg(op.Abs(op.Sub(x, y)))))


def _behind(backbone: onnx.ModelProto, head: _Head) -> onnx.ModelProto:
    """Both sides go through one copy of the backbone, as one batch."""
    traced = _trace(head, ["both"], dynamic_shapes=({0: 2 * torch.export.Dim("batch")},))
    opset = next(o.version for o in backbone.opset_import if o.domain in ("", "ai.onnx"))
    if opset > op.version:
        traced = onnx.version_converter.convert_version(traced, opset)
    backbone.ir_version = traced.ir_version = max(backbone.ir_version, traced.ir_version)
    del backbone.metadata_props[:], backbone.graph.value_info[:]
    backbone = compose.add_prefix(backbone, "backbone/")
    merged = compose.merge_models(backbone, traced, [("backbone/embeddings", "both")])

    graph, sides = merged.graph, ["images1", "images2"]
    (crops,) = graph.input
    shape = ["batch", *(dim.dim_value for dim in crops.type.tensor_type.shape.dim[1:])]
    graph.node.insert(0, helper.make_node("Concat", sides, [crops.name], axis=0))
    del graph.input[:]
    graph.input.extend(
        helper.make_tensor_value_info(s, onnx.TensorProto.FLOAT, shape) for s in sides
    )
    return merged
