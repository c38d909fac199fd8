"""The `guard` of format 2: `[J, D + 1]` hyperplanes beyond which degraded images embed.

The last column of a face's state is its distance beyond them. The product of two faces' distances
is subtracted from their cosine before the calibrator's own formula is applied.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...kernels.formula import exact_product


def compute_guarded_states(
    face_states: Callable[..., Tensor], module: nn.Module, unit: Tensor
) -> Tensor:
    """`[N, S + 1]`: the states from the unbound method `face_states`, then the distances."""
    guard = module.get_buffer("guard")
    excess = exact_product(unit, guard[:, :-1], guard[:, -1]).relu()
    distances = torch.linalg.vector_norm(excess, dim=1)  # unlike sqrt, it has a gradient at zero
    return torch.cat([face_states(module, unit), distances[:, None]], dim=1)


def compute_guarded_log_odds(
    pair_log_odds: Callable[..., Tensor],
    module: nn.Module,
    cosine: Tensor,
    first: Tensor,
    second: Tensor,
) -> Tensor:
    """The unbound method `pair_log_odds`, applied to the penalized cosine."""
    penalized = cosine - first[..., -1] * second[..., -1]
    return pair_log_odds(module, penalized, first[..., :-1], second[..., :-1])
