"""What a scoring path needs to know about a calibrator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..core.errors import InputError
from .state_layout import CLUSTER_STATE_WIDTH, OFFSET_INDEX, OFFSET_STATE_WIDTH

# The pair formulas that the kernels know. COSINE leaves the cosine as it is, RAW subtracts both
# faces' offsets from it, and OFFSET maps that raw score through a calibration curve.
BETA, PIECEWISE, COSINE, RAW, OFFSET = range(5)
KNOT_COUNT = 8  # of that curve
MAX_FUSED_HIDDEN_UNITS = 127  # so that a face's projection fits one Triton tile

MAX_COSINE = 1 - 2.0**-20  # beyond this, float32 rounding would decide ln(1 - cosine)
MIN_PROBABILITY = 2.0**-20  # keeps the log-odds of a piecewise-linear map finite
SATURATED = 20.0  # beyond these log-odds, a blend of two maps moves one for one with them


class ClusterTensors(NamedTuple):
    """What the fused kernels read of a FairCal. A face has the state of its nearest centroid."""

    centroids: Tensor  # [K, D]
    states: Tensor  # [K, CLUSTER_STATE_WIDTH]
    constants: Tensor  # [2, K, M] knots of piecewise-linear maps; empty for beta maps

    @property
    def kind(self) -> int:
        return PIECEWISE if self.constants.numel() else BETA

    def shapes(self, width: int) -> list[tuple[int, ...]]:
        count, length = max(1, len(self.centroids)), self.constants.shape[-1]
        knots = (2, count, 1 << (length - 1).bit_length()) if length else (0,)
        return [(count, width), (count, CLUSTER_STATE_WIDTH), knots]


class OffsetTensors(NamedTuple):
    """The tensors of a CohortCal with H hidden units.

    Attributes:
        projection: `[1 + H, D]`. Row 0 is the linear term; the others feed the hidden units.
        biases: `[1 + H]`.
        output_weights: `[H]`.
        limits: `[2]`, the minimum and the maximum offset.
        constants: `[2, KNOT_COUNT]`, the calibration curve: raw scores and their log-odds.
    """

    projection: Tensor
    biases: Tensor
    output_weights: Tensor
    limits: Tensor
    constants: Tensor

    @property
    def kind(self) -> int:
        return OFFSET

    def shapes(self, width: int) -> list[tuple[int, ...]]:
        row_count = max(2, len(self.projection))
        return [(row_count, width), (row_count,), (row_count - 1,), (2,), (2, KNOT_COUNT)]


Fused = ClusterTensors | OffsetTensors


def require_shapes(fused: Fused, width: int) -> None:
    """Raise `InputError` unless these tensors fit each other: the kernels check no bounds."""
    for name, tensor, shape in zip(fused._fields, fused, fused.shapes(width), strict=True):
        if tensor.shape != shape:
            raise InputError(f"its {name} must have shape {list(shape)}, not {list(tensor.shape)}")


class Formula(NamedTuple):
    """How a calibrator scores.

    Attributes:
        states: Unit embeddings `[N, D]` to states `[N, S]`.
        log_odds: A cosine and two states (last axis S; all three broadcast) to log-odds.
        fused: The tensors with which the fused kernels do the same; None if they cannot.
    """

    states: Callable[[Tensor], Tensor]
    log_odds: Callable[[Tensor, Tensor, Tensor], Tensor]
    fused: Fused | None = None

    @property
    def has_fused_states(self) -> bool:
        """Whether the fused kernels can compute this formula's states."""
        if isinstance(self.fused, OffsetTensors):
            return len(self.fused.output_weights) <= MAX_FUSED_HIDDEN_UNITS
        return self.fused is not None

    @property
    def state_width(self) -> int:
        """S, the number of state columns that the fused kernels read."""
        if self is COSINES:
            return 0
        return CLUSTER_STATE_WIDTH if isinstance(self.fused, ClusterTensors) else OFFSET_STATE_WIDTH

    def for_kernels(self) -> tuple[int, Tensor]:
        """The number of the kernels' pair formula, and what it reads besides the states."""
        if self is COSINES or self is RAW_SCORES:
            return COSINE if self is COSINES else RAW, torch.empty(0, device="cpu")
        assert self.fused is not None, "only torch knows this formula"
        return self.fused.kind, self.fused.constants


class Output(NamedTuple):
    """What to return: the log-odds plus `shift`, or the probability of that."""

    log_odds: bool
    shift: float = 0.0

    def of(self, log_odds: Tensor) -> Tensor:
        """This output, in torch."""
        if self.shift:
            log_odds = log_odds + self.shift
        return log_odds if self.log_odds else log_odds.sigmoid()


class Described(NamedTuple):
    """An embedding table with everything that is worked out once per face.

    Attributes:
        vectors: `[N, D]`, of any length.
        scales: `[N]` one over each length; NaN for a vector with no direction.
        states: `[N, S]`.
    """

    vectors: Tensor
    scales: Tensor
    states: Tensor


# With these two, a path's `score_pairs` and `score_matrix` give plain cosines.
COSINES = Formula(lambda unit: unit[:, :0], lambda cosine, *_: cosine)
AS_IS = Output(log_odds=True)

# What a scan ranks by for any `OffsetTensors`. Its faces keep their own calibrator's states; the
# arbitrary offsets here serve the samples of the self-check.
RAW_SCORES = Formula(
    lambda unit: unit[:, :OFFSET_STATE_WIDTH] / 2,
    lambda cosine, first, second: cosine - (first + second)[..., OFFSET_INDEX],
)


def planes(centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Normals `[K, D]` and offsets `[K]`: the centroid nearest to z has the highest `n . z + o`.

    Measuring from the centroids' mean keeps that exact in float32 when all faces point one way.
    """
    mean = centroids.mean(0, keepdim=True)
    normals = centroids - mean
    halves = torch.linalg.vector_norm(normals, dim=1).square() * -0.5
    return normals, exact_product(-mean, normals, halves)[0]


def exact_product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b.T + bias` to the full precision of `a`, even where the program has allowed TF32."""
    work = torch.float64 if _may_round(a) else a.dtype
    if a.dtype == b.dtype == work:
        return linear(a, b, bias)
    return linear(a.to(work), b.to(work), None if bias is None else bias.to(work)).to(a.dtype)


def _may_round(a: Tensor) -> bool:
    """Whether the program lets float32 products on the device of `a` take TF32 or bfloat16."""
    if torch.compiler.is_compiling():  # which cannot read the setting
        return a.is_cuda
    backend: Any = torch.backends.cuda if a.is_cuda else torch.backends.mkldnn
    return (a.is_cuda or a.is_cpu) and backend.matmul.fp32_precision not in ("none", "ieee")
