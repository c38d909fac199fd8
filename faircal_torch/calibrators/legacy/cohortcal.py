"""CohortCal's formula in formats 1 and 2: eight numbers per face, summed over a pair.

They are the impostor quantile, the impostor standard deviation, the log-odds at that quantile, and
the slopes of five linear segments. With W rows of `kinds` there are H = 8 + W heads:

    projection  [H + A + K, D]  the heads' linear terms, A principal axes and K centroids
    offsets     [H + A + K]     added to that product
    mixing      [H, A + K + 3]  from the A squares, K posteriors and 3 log densities to the heads
    limits      [2, 8]          the minimum and maximum state
    kinds       [W, 8]          the out-of-distribution offset, then each latent group's; optional
    bounds      [3, 5]          each segment's lower end, upper end and point nearest to zero
"""

import torch
from torch import Tensor, nn

from ...kernels.formula import exact_product
from ..fitted_module import require

STATE_SIZE, SEGMENT_COUNT = 8, 5
QUANTILE_INDEX, STD_INDEX, INTERCEPT_INDEX = range(3)
SLOPES = slice(3, STATE_SIZE)
AXIS_COUNT = 24  # twice as many with more than two rows of `kinds`


def compute_states(module: nn.Module, unit: Tensor) -> Tensor:
    """`[N, 8]` states of unit-length embeddings `[N, D]`, from the buffers of `module`."""
    projection, offsets, mixing, limits, kinds, _ = _get_tensors(module)
    products = exact_product(unit, projection, offsets)
    head_count, axis_count = mixing.shape[0], _count_axes(kinds)
    coordinates = products[:, head_count : head_count + axis_count]
    similarities = products[:, head_count + axis_count :]

    # The lower clamps keep the weights clear of denormal numbers, which are slow.
    maximum = similarities.amax(1, keepdim=True)
    wide = (similarities - maximum).clamp(min=-20).exp()
    medium = wide * wide
    totals = [kernel.sum(1, keepdim=True) for kernel in (wide, medium, medium * medium)]
    densities = [total.log() + 2**index * maximum for index, total in enumerate(totals)]
    features = torch.cat([coordinates * coordinates, medium / totals[1], *densities], dim=1)
    heads = products[:, :head_count] + exact_product(features, mixing)

    low, high = limits.to(products.dtype).unbind()
    if not kinds.shape[0]:
        return heads.clamp(low, high)
    states, ood_logit, logits = heads.split_with_sizes([STATE_SIZE, 1, kinds.shape[0] - 1], dim=1)
    posteriors = (logits - logits.amax(1, keepdim=True)).clamp(min=-40).softmax(1)
    weights = torch.cat([ood_logit.clamp(min=-40).sigmoid(), posteriors], dim=1)
    return (states.clamp(low, high) + exact_product(weights, kinds.T)).clamp(low, high)


def compute_log_odds(module: nn.Module, cosine: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Log-odds from cosines `[...]` and two faces' states `[..., 8]`."""
    pair = first + second
    normalized = (cosine - pair[..., QUANTILE_INDEX]) / pair[..., STD_INDEX]
    low, high, start = module.get_buffer("bounds").to(normalized.dtype).unbind()
    lengths = normalized[..., None].clamp(low, high) - start
    return pair[..., INTERCEPT_INDEX] + (pair[..., SLOPES] * lengths).sum(-1)


def validate_tensors(module: nn.Module) -> None:
    """Raise `InputError` unless the log-odds are defined and increase with the cosine.

    The products check the other shapes when a face is scored.
    """
    projection, offsets, _, limits, kinds, bounds = _get_tensors(module)
    shapes = offsets.shape, limits.shape, kinds.shape[1:], bounds.shape
    expected = projection.shape[:1], (2, STATE_SIZE), (STATE_SIZE,), (3, SEGMENT_COUNT)
    require(shapes == expected, "offsets, limits, kinds or bounds has the wrong shape")
    is_ordered = (limits[0] <= limits[1]).all() and (bounds[0] <= bounds[1]).all()
    require(is_ordered, "the lower ends in limits and bounds must not exceed the upper ones")
    is_positive = limits[0, STD_INDEX] > 0 and (limits[0, SLOPES] > 0).all()
    require(is_positive, "limits must keep standard deviations and slopes positive")


def _get_tensors(module: nn.Module) -> list[Tensor]:
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    buffers.setdefault("kinds", buffers["limits"][:0])  # format 1 has none
    names = "projection", "offsets", "mixing", "limits", "kinds", "bounds"
    return [buffers[name] for name in names]


def _count_axes(kinds: Tensor) -> int:
    return 2 * AXIS_COUNT if kinds.shape[0] > 2 else AXIS_COUNT
