"""Beta calibration (Kull, Silva Filho and Flach, 2017), for all clusters at once.

With x = (1 + score) / 2, the log-odds are `a ln x - b ln(1 - x) + d`, and a, b >= 0.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ...kernels.formula import MAX_COSINE
from .members import Members

NODES = 512  # fits run on a histogram; its error in a probability is about 1e-4
RIDGE = 1e-3  # on the standardised slopes: keeps separable clusters finite, barely moves the others
TOLERANCE = 1e-6  # on the expected fall of a cluster's summed loss
MAX_STEPS = 100


def features(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`ln x` and `ln(1 - x)`, both to full precision where the scores are all near 1."""
    rest = torch.rsub(scores.clamp(-MAX_COSINE, MAX_COSINE), 0.5, alpha=0.5)
    return rest.neg().log1p(), rest.log()


def log_odds(logs: tuple[Tensor, Tensor], a: Tensor, b: Tensor, d: Tensor) -> Tensor:
    """The map with these coefficients, at scores whose `features` are `logs`."""
    return torch.addcmul(torch.addcmul(d, a, logs[0]), b, logs[1], value=-1)


def fit(scores: Tensor, same: Tensor, members: Members, shrinkages: Tensor) -> Tensor:
    """`[S, K, 3]` coefficients (a, b, d), one set for each shrinkage.

    A cluster is shrunk by mixing the histogram of all pairs into its own.
    """
    nodes, below, upper_part = _grid(scores, same)
    slot = below + NODES * same
    everyone = _histogram(slot, upper_part, 1)
    own = _histogram(
        slot[members.pair] + 2 * NODES * members.cluster,
        upper_part[members.pair],
        len(members.counts),
    )

    log_x, log_rest = features(nodes)
    raw = torch.stack([log_x, -log_rest], dim=1)
    mass = everyone.sum((0, 1)) / len(scores)
    mean = mass @ raw
    spread = (mass @ (raw - mean).square()).sqrt().clamp(min=1e-9)
    design = torch.cat([(raw - mean) / spread, torch.ones_like(nodes)[:, None]], dim=1)

    overall = _newton(design, everyone, design.new_zeros(1, 3))
    share = members.own_share(shrinkages)
    theta = overall.repeat(*share.shape, 1)
    if len(members.counts) > 1 or len(members.pair) < len(scores):
        which, cluster = share.nonzero().T
        borrowed = members.counts.sum(1)[cluster] * (1 / share[which, cluster] - 1) / len(scores)
        mixed = torch.addcmul(own[cluster], borrowed[:, None, None], everyone)
        theta[which, cluster] = _newton(design, mixed, theta[which, cluster])
    slopes = theta[..., :2] / spread
    return torch.cat([slopes, (theta[..., 2] - slopes @ mean)[..., None]], dim=-1)


def _grid(scores: Tensor, same: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Nodes; and for each score, the node below it and its part of the way to the next.

    Nodes are spaced in atanh(score), where the features are smooth, and are closest where the two
    classes meet, so neither a narrow range nor an outlier costs resolution.
    """
    angle = scores.clamp(-MAX_COSINE, MAX_COSINE).atanh()
    centre = (angle[same].mean() + angle[~same].mean()) / 2
    scale = angle.std().clamp(min=1e-9)
    warped = ((angle - centre) / scale).asinh()
    low, high = warped.aminmax()
    step = (high - low).clamp(min=1e-3) / (NODES - 1)
    nodes = (low + step * torch.arange(NODES)).sinh() * scale + centre
    below = ((warped - low) / step).long().clamp(max=NODES - 2)
    return nodes.tanh(), below, (angle - nodes[below]) / nodes.diff()[below]


def _histogram(slot: Tensor, upper_part: Tensor, n_clusters: int) -> Tensor:
    """`[K, 2, NODES]` counts by cluster, class and node. A pair is shared between its two nodes."""
    size = n_clusters * 2 * NODES
    upper = slot.bincount(upper_part, minlength=size)
    return (
        (slot.bincount(minlength=size) - upper + upper.roll(1)).double().view(n_clusters, 2, NODES)
    )


def _newton(design: Tensor, counts: Tensor, start: Tensor) -> Tensor:
    """Minimise each row's logistic loss with both slopes at or above zero."""
    ridge = design.new_tensor([RIDGE, RIDGE, 0.0])
    outer = (design[:, :, None] * design[:, None, :]).flatten(1)
    total, genuine_sum = counts.sum(1), counts[:, 1] @ design

    best, best_loss = start.clone(), start.new_full((len(start),), torch.inf)
    trial, live = start, torch.arange(len(start))
    for _ in range(MAX_STEPS):
        if not len(live):
            break
        eta = trial @ design.T
        loss = torch.linalg.vecdot(total, softplus(eta, threshold=36)) + (
            trial * (ridge * trial / 2 - genuine_sum)
        ).sum(1)
        better = loss <= best_loss[live]
        best[live[better]], best_loss[live[better]] = trial[better], loss[better]

        p = eta.sigmoid_()
        expected = total * p
        gradient = expected @ design - genuine_sum + ridge * trial
        hessian = (torch.addcmul(expected, expected, p, value=-1) @ outer).view(-1, 3, 3)
        step, gain = _bounded_step(trial, gradient, hessian + (ridge + 1e-10).diag())
        # A step that raised the loss is halved.
        trial = torch.where(better[:, None], trial + step, (trial + best[live]) / 2)
        going = ~better | (gain > TOLERANCE)
        if not going.all():
            best[live[~going]] = trial[~going]
            trial, live = trial[going], live[going]
            total, genuine_sum = total[going], genuine_sum[going]
    return best


def _bounded_step(theta: Tensor, gradient: Tensor, hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The exact bounded Newton step and its gain: the best of four ways to pin slopes at zero."""
    free = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 1], [0, 0, 1]], dtype=torch.bool)[:, None]
    system = hessian.where(free[..., None], torch.eye(3, dtype=hessian.dtype))
    steps = torch.linalg.solve(system, -gradient.where(free, theta)[..., None])[..., 0]
    steps = steps.where(free, -theta)
    gains = -(steps * (gradient + (hessian * steps[..., None, :]).sum(-1) / 2)).sum(-1)
    gain, choice = gains.where((theta + steps)[..., :2].ge(0).all(-1), -torch.inf).max(0)
    return steps[choice, torch.arange(len(theta))], gain
