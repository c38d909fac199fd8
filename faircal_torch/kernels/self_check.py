"""The comparison of a compiled kernel variant with the float64 reference, on a small sample.

A sample has the width, dtype and alignment of a call's inputs, so it runs the same variant. Its
rows are the call's own valid embeddings, completed with random ones, so that neither NaN nor
constant input makes the comparison vacuous. A check that fails raises `KernelMismatchError`.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from . import bounds, reference
from .formula import AS_IS, COSINES, PIECEWISE, RAW_SCORES, ClusterTensors, Formula, Output, planes

ROW_COUNT = 150  # more than one tile of every kernel, and a multiple of none
ALIGNMENT_BYTES = 16  # Triton compiles another variant for an address that is not a multiple
LOG_ODDS_TOLERANCE = 1e-3  # absolute, and relative to the log-odds
PROBABILITY_TOLERANCE = 2.0**-21  # a few float32 roundings of a probability near 1
TIE_MARGIN = 1e-4  # between the two nearest centroids, relative to the centroids' spread
# Fractions of the largest rounding error of a cosine. A binning map is not monotonic, so its
# extremes in that interval need not be at the ends.
COSINE_OFFSETS = (0, *(sign / 8**power for power in range(4) for sign in (-1, 1)))
OUTPUTS = AS_IS, Output(log_odds=False, shift=-1.0)


class KernelMismatchError(RuntimeError):
    """A kernel's result differs from the reference by more than rounding can explain."""


class Interval(NamedTuple):
    """The lowest and highest log-odds that a correct kernel can give. NaN for an invalid row."""

    lower: Tensor
    upper: Tensor


def get_variant(
    call: Hashable, device: torch.device, formula: Formula, *inputs: Tensor
) -> Hashable:
    """A key that differs whenever `call` is compiled separately."""
    tensors = formula.fused or ()
    shapes = tuple(tensor.shape for tensor in tensors)
    layouts = ((x.dtype, x.shape[1], _get_misalignment(x, device)) for x in inputs)
    return call, device, type(tensors).__name__, formula is RAW_SCORES, shapes, *layouts


def check_rows(
    score: Callable[..., Tensor], formula: Formula, device: torch.device, z1: Tensor, z2: Tensor
) -> None:
    """Check `score(z1, z2, output)`, which scores each row of `z1` with that of `z2`."""
    first, second = create_samples(z1, z2, device)
    rows = torch.arange(ROW_COUNT, device=device)
    _check_outputs(score, (first, second), formula, first, second, rows, rows)


def check_pairs(
    score: Callable[..., Tensor],
    formula: Formula,
    device: torch.device,
    table: Tensor,
    pairs: Tensor,
) -> None:
    """Check `score(table, pairs, output)`, which scores `[P, 2]` pairs of rows."""
    sample = _copy_layout(torch.cat(create_samples(table, table, device)), table, device)
    rows = torch.arange(2 * ROW_COUNT, device=device)
    columns = torch.cat([rows[ROW_COUNT:], rows[:ROW_COUNT].flip(0)])
    sample_pairs = _copy_layout(torch.stack([rows, columns], dim=1), pairs, device)
    _check_outputs(score, (sample, sample_pairs), formula, sample, sample, rows, columns)


def check_matrix(
    score: Callable[..., Tensor], formula: Formula, device: torch.device, a: Tensor, b: Tensor
) -> None:
    """Check `score(a, b, output)`, which scores every row of `a` with every row of `b`."""
    first, second = create_samples(a, b, device, (ROW_COUNT, ROW_COUNT // 2))
    _check_outputs(score, (first, second), formula, first, second, *_index_matrix(first, second))


def check_top(
    find_top: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    formula: Formula,
    probes: Tensor,
    faces: Tensor,
    row_counts: tuple[int, int],
) -> None:
    """Check `find_top(probes, faces)`, which gives each probe's `[Q, k]` best log-odds and rows."""
    first, second = create_samples(probes, faces, faces.device, row_counts)
    scores, rows = find_top(first, second)
    interval = compute_interval(formula, first, second, *_index_matrix(first, second))
    is_found = rows >= 0
    _require(rows < len(second), "rows are out of range")
    counts = torch.zeros_like(interval.lower).scatter_add_(1, rows.clamp(min=0), is_found.double())
    _require(counts <= 1, "rows are repeated")
    selected = Interval(*(limit.gather(1, rows.clamp(min=0))[is_found] for limit in interval))
    _require_within(scores[is_found], selected, AS_IS)
    _require(scores[:, :-1] >= scores[:, 1:], "scores are out of order")
    _require((counts > 0) | ~(interval.lower > scores[:, -1:]), "higher scores are missing")


def check_above(
    find_above: Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor]],
    formula: Formula,
    a: Tensor,
    b: Tensor,
) -> None:
    """Check `find_above(a, b, min_score)`, which gives the pairs that reach it and their scores."""
    first, second = create_samples(a, b, b.device, (ROW_COUNT, ROW_COUNT // 2))
    interval = compute_interval(formula, first, second, *_index_matrix(first, second))
    min_score = float(interval.lower.nan_to_num(torch.nan, neginf=-1e30).nanquantile(0.9))
    pairs, scores = find_above(first, second, min_score)  # on the CPU
    rows, columns = pairs.unbind(1)
    interval = Interval(*(limit.cpu() for limit in interval))
    _require_within(scores, Interval(*(limit[rows, columns] for limit in interval)), AS_IS)
    is_missing = interval.lower >= min_score
    is_missing[rows, columns] = False
    _require(~is_missing, "pairs above the threshold are missing")


def create_samples(
    first: Tensor,
    second: Tensor,
    device: torch.device,
    row_counts: tuple[int, int] = (ROW_COUNT, ROW_COUNT),
) -> tuple[Tensor, Tensor]:
    """Two samples on `device`, with the layouts of `first` and `second`.

    Rows with one index have cosines from that of an impostor pair to nearly 1. The lengths vary,
    and each sample has one NaN row.
    """
    count, generator = max(ROW_COUNT, *row_counts), torch.Generator().manual_seed(0)
    settings: dict = {"dtype": torch.float32, "device": "cpu"}
    unit = normalize(torch.randn(count, first.shape[1], generator=generator, **settings))
    own = first.detach()[:: len(first) // count + 1].to(**settings)
    own = own * reference.inverse_lengths(own)[:, None]
    own = own[own.isfinite().all(1)][: 3 * count // 4]
    unit[: len(own)] = own
    weights = 0.1 + 0.9 * torch.rand(count, 1, generator=generator, **settings)
    samples = []
    for index, rows in enumerate((unit, unit.lerp(unit.roll(1, 0), weights))):
        rows = rows * 10 ** (2 * torch.rand(count, 1, generator=generator, **settings) - 0.5)
        rows[3 + index] = torch.nan
        samples.append(_copy_layout(rows[: row_counts[index]], (first, second)[index], device))
    return samples[0], samples[1]


@torch.no_grad()
def compute_interval(
    formula: Formula, first: Tensor, second: Tensor, rows: Tensor, columns: Tensor
) -> Interval:
    """The interval for the pairs of `first[rows]` and `second[columns]`; the indices broadcast.

    It covers the rounding of the cosine, which a steep map magnifies. It is unbounded for an
    embedding that ties between two clusters.
    """
    a, b = (reference.describe(formula, table.double()) for table in (first, second))
    units = [faces.vectors * faces.scales[:, None] for faces in (a, b)]
    cosine = (units[0] @ units[1].T)[rows, columns]
    max_error = bounds.rounding(first.shape[1])
    states = a.states[rows], b.states[columns]
    values = [formula.log_odds(cosine + offset * max_error, *states) for offset in COSINE_OFFSETS]
    lower, upper = torch.stack(values).aminmax(dim=0)
    if formula is not COSINES and formula is not RAW_SCORES:
        lower = lower - LOG_ODDS_TOLERANCE * (1 + lower.abs())
        upper = upper + LOG_ODDS_TOLERANCE * (1 + upper.abs())
    if isinstance(formula.fused, ClusterTensors):
        if formula.fused.kind == PIECEWISE:  # these maps hold float32 probabilities
            lower = (lower.sigmoid() * (1 - PROBABILITY_TOLERANCE)).logit()
            upper = (upper.sigmoid() * (1 + PROBABILITY_TOLERANCE)).clamp(max=1).logit()
        ties = [_find_ties(formula.fused.centroids, unit) for unit in units]
        is_tied = (ties[0][rows] | ties[1][columns]) & ~cosine.isnan()
        lower, upper = lower.masked_fill(is_tied, -torch.inf), upper.masked_fill(is_tied, torch.inf)
    return Interval(lower, upper)


def _find_ties(centroids: Tensor, unit: Tensor) -> Tensor:
    """`[N]`: whether float32 rounding could assign an embedding to either of two centroids."""
    normals, offsets = planes(centroids.double())
    products = unit @ normals.T + offsets
    margin = TIE_MARGIN * normals.norm(dim=1).max() + 2.0**-22
    return (products >= products.amax(1, keepdim=True) - margin).sum(1) > 1


def _check_outputs(
    score: Callable[..., Tensor], inputs: tuple[Tensor, Tensor], formula: Formula, *pairs: Tensor
) -> None:
    """Check each output of `score(*inputs, output)`. `pairs` are as for `compute_interval`."""
    if formula.fused is not None and formula.log_odds is COSINES.log_odds:
        return  # the placeholder of `precompile` has no reference, and its scores are discarded
    interval = compute_interval(formula, *pairs)
    for output in (AS_IS,) if formula is COSINES else OUTPUTS:
        _require_within(score(*inputs, output), interval, output)


def _require_within(scores: Tensor, interval: Interval, output: Output) -> None:
    lower, upper = map(output.of, interval)
    tolerance = 0 if output.log_odds else PROBABILITY_TOLERANCE
    is_within = (scores >= lower - tolerance) & (scores <= upper + tolerance)
    _require(is_within | (scores.isnan() & lower.isnan()), "scores differ from the reference")


def _require(is_correct: Tensor, problem: str) -> None:
    if count := int((~is_correct).sum()):
        raise KernelMismatchError(f"in a sample of {is_correct.numel()}, {count} {problem}")


def _index_matrix(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = (torch.arange(len(table), device=table.device) for table in (first, second))
    return rows[:, None], columns[None]


def _get_misalignment(tensor: Tensor, device: torch.device) -> int:
    """1 if Triton gets `tensor` at an unaligned address, else 0. A copy is always aligned."""
    is_used_in_place = tensor.is_cuda and tensor.device == device and tensor.is_contiguous()
    return int(is_used_in_place and tensor.data_ptr() % ALIGNMENT_BYTES != 0)


def _copy_layout(values: Tensor, template: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`, with the dtype and the alignment of `template`."""
    offset = _get_misalignment(template, device)
    buffer = torch.empty(offset + values.numel(), dtype=template.dtype, device=device)
    return buffer[offset:].view(values.shape).copy_(values)
