"""Shifting the offsets so that the groups' impostor tails agree on held-out identities.

The objective equalizes each face against its own impostors, and only in sample. This step removes
what differences remain between whole groups. A face gets each group's shift in proportion to its
posterior for that group, which is linear in the network's activations, so scoring needs no labels.
"""

import torch
from torch import Tensor

from ..groups import EqualizedGroup
from ..impostors import Impostors, Tail
from .network import Networks

RATES = (1e-2, 1e-3, 1e-4)  # at which the tails are matched
TAIL_SAMPLE_SIZE = 5_000
POSTERIOR_RIDGE = 0.01  # relative to each activation's variance
SHIFT_PRECISION = 3.0  # of the prior on a shift, against equations of about unit weight each
ITERATION_COUNT = 4


def equalize_groups(
    networks: Networks,
    embeddings: Tensor,
    network_indices: Tensor,
    indicators: Tensor,
    groups: list[EqualizedGroup],
    impostors: Impostors,
) -> Networks:
    """`networks`, with shifts under which the groups of each partition have equal tails.

    Args:
        embeddings: `[N, D]`, the calibration faces.
        network_indices: `[N]`, the network that has not seen each face's identity.
        indicators: `[N, G]`, 1 where a face is in one of `groups`, and 0 otherwise.
        impostors: The tails of the raw scores under those networks.
    """
    regressions, posteriors = [], torch.empty_like(indicators)
    for index in range(len(networks.coefficients)):
        activations = networks.compute_activations(embeddings, index)
        is_held_out = network_indices == index
        regressions.append(_fit_ridge(activations[~is_held_out], indicators[~is_held_out]))
        posteriors[is_held_out] = activations[is_held_out] @ regressions[-1]
    tails = [impostors(group.faces) for group in groups]
    shifts = solve_shifts(groups, tails, posteriors.cpu().double())
    return networks.add_coefficients(torch.stack(regressions) @ shifts.to(indicators))


def solve_shifts(groups: list[EqualizedGroup], tails: list[Tail], posteriors: Tensor) -> Tensor:
    """`[G]` shifts, by Gauss-Newton iterations on each tail's quantiles at `RATES`.

    Each partition has a free common quantile per rate: finer groups have higher tails in any case.
    """
    group_count = len(tails)
    levels = torch.eye((groups[-1].partition_id + 1) * len(RATES), dtype=torch.float64)
    precisions = levels.new_full((group_count + len(levels),), 1e-9)
    precisions[:group_count] = SHIFT_PRECISION
    samples = []
    for tail, group in zip(tails, groups, strict=True):
        if tail.count:
            indices, weights = tail.thinned(TAIL_SAMPLE_SIZE)
            design = posteriors[tail.pairs[indices]].sum(1)
            samples.append((group, tail.count, tail.log_odds[indices], design, weights))

    shifts = levels.new_zeros(group_count)
    for _ in range(ITERATION_COUNT):
        normal_matrix, right_side = precisions.diag(), torch.zeros_like(precisions)
        for group, pair_count, scores, design, weights in samples:
            size, level_rows = int(group.faces.sum()), levels[group.partition_id * len(RATES) :]
            order = (scores - design @ shifts).argsort(descending=True, stable=True)
            rates = weights[order].cumsum(0)
            for rate, level in zip(RATES, level_rows, strict=False):
                near = order[(rates >= rate / 2) & (rates <= 2 * rate)]
                if len(near) and rate * pair_count >= 5:
                    # The variance of a log rate: from counting errors, from sampling faces, and a
                    # floor that is higher for the rates that matter less.
                    weight = 1 / (4 / (rate * pair_count) + 5 / size + 0.01 + 10 * rate)
                    row = torch.cat([design[near].mean(0), level])
                    normal_matrix += weight * row.outer(row)
                    right_side += weight * row * scores[near].mean()
        shifts = torch.linalg.solve(normal_matrix, right_side)[:group_count]
    return shifts


def _fit_ridge(activations: Tensor, indicators: Tensor) -> Tensor:
    """`[H + F, G]` weights that predict the centered `indicators`. The last activation is 1."""
    means = activations.mean(0)
    centered = activations - means
    covariance = (centered.T @ centered).double() / len(centered)
    covariance += (POSTERIOR_RIDGE * covariance.diag() + 1e-6).diag()
    weights = torch.linalg.solve(covariance, (centered.T @ indicators).double() / len(centered))
    weights[-1] = -means.double() @ weights
    return weights.float()
