"""The strictly increasing, piecewise-linear map from raw scores to log-odds."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...kernels.offset_formula import KNOT_COUNT

# In standard deviations of the impostors' raw scores, from their mean. The outer two only set the
# slopes beyond the others.
KNOTS = (0.0, 1.0, 2.0, 2.75, 3.5, 4.5, 6.0, 7.0)
BIN_WIDTH = 0.02  # in the same unit; the pairs of one bin share a row of the regression
MIN_SLOPE = 0.1  # log-odds per standard deviation
SMOOTHNESS = 1.0  # the precision of the prior on the difference between adjacent slopes


def fit_curve(scores: Tensor, same: Tensor) -> Tensor:
    """`[2, KNOT_COUNT]` raw scores and their log-odds, by logistic regression on `[P]` pairs.

    The targets are Platt's, so the slopes stay finite where the classes are separable.
    """
    from scipy.optimize import minimize

    scores = scores.double()
    mean = scores[~same].mean()
    std = scores[~same].std(correction=0).maximum(scores.std() / 20).clamp(min=1e-5)
    bins, indices = ((scores - mean) / (std * BIN_WIDTH)).round().unique(return_inverse=True)
    genuine_count, impostor_count = int(same.sum()), int((~same).sum())
    targets = torch.where(same, (genuine_count + 1) / (genuine_count + 2), 1 / (impostor_count + 2))
    counts, positives = indices.bincount().double(), indices.bincount(targets.double())
    knots = torch.tensor(KNOTS, dtype=torch.float64)
    design = _build_design(bins * BIN_WIDTH, knots)
    differences = torch.eye(KNOT_COUNT, dtype=torch.float64)[1:].diff(dim=0)
    penalty = SMOOTHNESS * differences.T @ differences

    def compute_loss_and_gradient(values: object) -> tuple[float, object]:
        weights = torch.as_tensor(values)
        log_odds = design @ weights
        loss = counts @ softplus(log_odds) - positives @ log_odds + weights @ penalty @ weights / 2
        gradient = (counts * log_odds.sigmoid() - positives) @ design + penalty @ weights
        return float(loss), gradient.numpy()

    bounds = [(None, None), *[(MIN_SLOPE, None)] * (KNOT_COUNT - 1)]
    result = minimize(
        compute_loss_and_gradient, [0.0, *[1.0] * (KNOT_COUNT - 1)], jac=True, bounds=bounds
    )
    log_odds = _build_design(knots, knots) @ torch.from_numpy(result.x)
    return torch.stack([mean + std * knots, log_odds]).float()


def _build_design(scores: Tensor, knots: Tensor) -> Tensor:
    """`[N, KNOT_COUNT]`: 1, then the length of each segment between the middle knot and a score."""
    low, high = knots[:-1].clone(), knots[1:].clone()
    low[0], high[-1] = -torch.inf, torch.inf
    lengths = scores[:, None].clamp(low, high) - knots[KNOT_COUNT // 2].clamp(low, high)
    return torch.column_stack([torch.ones_like(scores), lengths])
