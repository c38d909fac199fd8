"""AGENDA and PASS: a projection that keeps the identity and hides the group from adversaries."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from ..core.errors import InputError
from ..core.pairs import LabelledPairs
from ..kernels.cosines import pair_cosines
from .trained import TrainedComparator, train

PROJECTED_WIDTH = 256
BATCH = 400
DEBIAS_WEIGHT = 10
ADVERSARY_RATE = 1e-3
ROUNDS = 100
EPOCHS_PER_ROUND = 5
ROUNDS_PER_RESTART = 10
VALIDATION_SHARE = 0.2


class Adversarial(TrainedComparator):
    """The training that AGENDA and PASS share. The score is the projections' cosine.

    `epochs` is the length of the first stage, and the other stages follow in proportion.
    """

    # The published settings of one method.
    hidden: ClassVar[tuple[int, ...]]
    n_adversaries: ClassVar[int]
    identity_epochs: ClassVar[int]
    restart_epochs: ClassVar[int]
    identity_rate: ClassVar[float]
    debias_rate: ClassVar[float]
    accuracy_limit: ClassVar[float]

    def project(self, embeddings: Tensor) -> Tensor:
        """`[N, D]` to `[N, 256]`: the embeddings with the group hidden."""
        self._require_fitted()
        with torch.no_grad():
            return self.network(_standardise(torch.as_tensor(embeddings).to(self.device)))

    def _network(self, width: int) -> nn.Module:
        return nn.Sequential(nn.Linear(width, PROJECTED_WIDTH), nn.PReLU()).to(self.device)

    def _scores(self, unit: Tensor, pairs: Tensor, groups: Tensor) -> Tensor:
        return pair_cosines(self.network(_standardise(unit)), pairs)

    def _train(self, data: LabelledPairs, groups: Tensor) -> None:
        epochs = self.epochs or self.identity_epochs
        share = epochs / self.identity_epochs
        (faces, identities, groups), validation = _split_faces(data, groups)
        self.network = self._network(faces.shape[1])
        head = nn.Linear(PROJECTED_WIDTH, int(identities.max()) + 1)
        recogniser = nn.ModuleList([self.network, head]).to(self.device)
        adversaries = nn.ModuleList()

        def stage(
            model: nn.Module, rate: float, epochs: int, loss: Callable[[Tensor], Tensor]
        ) -> Iterable[float]:
            optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
            return train(optimiser, loss, len(faces), BATCH, epochs)

        def recogniser_loss(batch: Tensor) -> Tensor:
            projected = self.network(faces[batch])
            loss = cross_entropy(head(projected), identities[batch])
            if not adversaries:
                return loss
            certainty = [-adversary(projected).log_softmax(1).mean() for adversary in adversaries]
            return loss + DEBIAS_WEIGHT * torch.stack(certainty).max()

        def train_adversaries(chosen: nn.ModuleList, epochs: int) -> Iterable[float]:
            projected = self.network(faces).detach()

            def loss(batch: Tensor) -> Tensor:
                losses = [cross_entropy(one(projected[batch]), groups[batch]) for one in chosen]
                return torch.stack(losses).sum()

            return stage(chosen, ADVERSARY_RATE, epochs, loss)

        @torch.no_grad()
        def is_accurate(adversary: nn.Module) -> bool:
            guesses = adversary(self.network(validation[0])).argmax(1)
            return float((guesses == validation[2]).float().mean()) > self.accuracy_limit

        self.losses += stage(recogniser, self.identity_rate, epochs, recogniser_loss)
        for turn in range(math.ceil(ROUNDS * share)):
            if turn % ROUNDS_PER_RESTART == 0:
                adversaries = nn.ModuleList(
                    _adversary(self.hidden, len(self.group_names))
                    for _ in range(self.n_adversaries)
                ).to(self.device)
                list(train_adversaries(adversaries, math.ceil(self.restart_epochs * share)))
            self.losses += stage(recogniser, self.debias_rate, EPOCHS_PER_ROUND, recogniser_loss)
            chosen = adversaries[turn % self.n_adversaries]
            if not is_accurate(chosen):
                for _ in train_adversaries(nn.ModuleList([chosen]), EPOCHS_PER_ROUND):
                    if is_accurate(chosen):
                        break


class AGENDA(Adversarial):
    """Adversarial debiasing against one adversary. Needs groups to fit."""

    hidden, n_adversaries = (128,), 1
    identity_epochs, restart_epochs = 50, 25
    identity_rate, debias_rate = 1e-3, 1e-3
    accuracy_limit = 0.9


class PASS(Adversarial):
    """Adversarial debiasing against an ensemble. Needs groups to fit."""

    hidden, n_adversaries = (128, 64), 2
    identity_epochs, restart_epochs = 100, 100
    identity_rate, debias_rate = 1e-2, 1e-4
    accuracy_limit = 0.95


def _standardise(embeddings: Tensor) -> Tensor:
    # The layers' initial weights assume coordinates of about unit size.
    return normalize(embeddings.float()) * math.sqrt(embeddings.shape[1])


def _adversary(hidden: tuple[int, ...], n_groups: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise((PROJECTED_WIDTH, *hidden)):
        layers += [nn.Linear(inputs, outputs), nn.SELU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], n_groups))


def _split_faces(data: LabelledPairs, sides: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The faces that have a group, split by person: (faces, identities, groups) for each part."""
    groups = torch.full_like(data.people, -1)
    groups.scatter_reduce_(0, data.pairs.flatten(), sides.flatten(), "amax")
    rows = (groups >= 0).nonzero()[:, 0]
    distinct, people = data.people[rows].unique(return_inverse=True)
    if len(distinct) < 2:
        raise InputError("training needs the faces of at least two people who have a group")
    rank = torch.randperm(len(distinct)).to(rows.device)[people]
    is_training = rank < int((1 - VALIDATION_SHARE) * len(distinct))
    return [
        (_standardise(data.embeddings[rows[part]]), rank[part], groups[rows[part]])
        for part in (is_training, ~is_training)
    ]
