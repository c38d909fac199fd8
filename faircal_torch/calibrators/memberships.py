"""Telling a new face's kind from its embedding, by weights that hold no one's face."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from ..core.people import person_means, rank_within, thin

N_AXES = 24
MOST_DIRECTIONS = 128
PHOTOS_PER_PERSON = 3
MOST_FACES = 6_000
RIDGE = 2e-3
STEPS = 30


class Memberships(NamedTuple):
    """The log-odds of M kinds: linear in a face, and in its squares along A axes.

    Kinds differ less in where they lie than in the directions in which they vary.

    Attributes:
        linear: `[M, D]`.
        offsets: `[M]`.
        axes: `[A, D]`.
        axis_offsets: `[A]`, added before squaring.
        quadratic: `[M, A]`, the weights of the squares.
    """

    linear: Tensor
    offsets: Tensor
    axes: Tensor
    axis_offsets: Tensor
    quadratic: Tensor

    def of(self, unit: Tensor) -> Tensor:
        """`[N, M]` shares that sum to one, for unit-length embeddings."""
        squares = (unit @ self.axes.T + self.axis_offsets).square()
        return (unit @ self.linear.T + self.offsets + squares @ self.quadratic.T).softmax(1)


def fit_memberships(unit: Tensor, people: Tensor, kind: Tensor) -> Memberships:
    """Fit on faces `[N, D]`, their people `[N]` and their kinds `[N]`, numbered from 0."""
    count = int(kind.max()) + 1
    rows = (rank_within(people, torch.arange(len(people))) < PHOTOS_PER_PERSON).nonzero()[:, 0]
    rows = rows[thin(len(rows), MOST_FACES)]
    unit, people, kind = unit[rows], people[rows].unique(return_inverse=True)[1], kind[rows]
    target = one_hot(kind, count).float()

    means = normalize(person_means(unit, people))
    average = means.mean(0)
    whiten = whitening(means - average)[:, :MOST_DIRECTIONS]
    axes = _telling_axes((means - average) @ whiten, person_means(target, people)) @ whiten.T
    faces = unit - average
    features = torch.cat([faces @ whiten, (faces @ axes.T).square()], dim=1)
    centre = features.mean(0)
    weights = _softmax_regression(pad(features - centre, (0, 1), value=1.0), target)

    on_faces, quadratic, constant = weights.split([whiten.shape[1], len(axes), 1], dim=1)
    linear = on_faces @ whiten.T
    offsets = constant[:, 0] - weights[:, :-1] @ centre - linear @ average
    return Memberships(linear, offsets, axes, -axes @ average, quadratic)


def whitening(centred: Tensor, floor: float = 0.1) -> Tensor:
    """`[D, D]`: principal directions as columns, strongest first, scaled to about unit variance.

    `floor`, a share of the mean variance, keeps the faintest from being blown up.
    """
    variances, axes = torch.linalg.eigh((centred.T @ centred).double() / len(centred))
    spreads = (variances.clamp(min=0) + floor * variances.mean() + 1e-20).sqrt()
    return (axes / spreads).flip(1).float()


def _telling_axes(white: Tensor, target: Tensor) -> Tensor:
    """`[N_AXES, R]`: where some kind's variance differs most from that of everyone."""
    contrast = (target - target.mean(0)) / target.std(0).clamp(min=1e-6)
    contrast = contrast[:, 1:] if target.shape[1] > 1 else contrast  # the rest imply the first
    strengths, axes = torch.linalg.eigh((white.T * contrast.T[:, None]) @ white)
    order = strengths.abs().flatten().argsort(descending=True, stable=True)[:N_AXES]
    return pad(axes.mT.flatten(0, 1)[order], (0, 0, 0, N_AXES - len(order)))


def _softmax_regression(features: Tensor, target: Tensor) -> Tensor:
    """`[M, F]` weights, with a ridge on all but the last."""
    weights = features.new_zeros(target.shape[1], features.shape[1])
    ridge = pad(features.new_full((features.shape[1] - 1,), RIDGE), (0, 1))

    # scipy's L-BFGS, since importing torch's optimisers takes seconds.
    from scipy.optimize import minimize

    def loss_and_gradient(flat: object) -> tuple[float, object]:
        trial = torch.as_tensor(flat).float().view_as(weights)
        logs = (trial @ features.T).log_softmax(0)
        loss = (ridge * trial.square()).sum() / 2 - (logs * target.T).sum() / len(target)
        gradient = (logs.exp() - target.T) @ features / len(target) + ridge * trial
        return float(loss), gradient.double().flatten().numpy()

    start, options = weights.flatten().double().numpy(), {"maxiter": STEPS}
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    return torch.from_numpy(found.x).float().view_as(weights)
