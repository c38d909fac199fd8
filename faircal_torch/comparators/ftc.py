"""FTC: a network that compares two embeddings, with a penalty on unequal treatment of groups."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot

from ..core.pairs import LabelledPairs, shared_group
from .trained import TrainedComparator, train

EPOCHS = 50
HIDDEN = (1024, 2048, 2048)
DROPOUT = 0.3
BATCH = 200
FAIRNESS_WEIGHT = 0.5
SCORING_BATCH = 4096
STATISTICS_PAIRS = 10_000


class FTC(TrainedComparator):
    """Fair template comparison. Needs groups to fit.

    The score is the network's own probability of "same person". `epochs` is 50 as published.
    """

    score_range = (0.0, 1.0)
    centre: Tensor
    scale: Tensor

    def _network(self, width: int) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((width, *HIDDEN)):
            layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(DROPOUT)]
        return nn.Sequential(*layers, nn.Linear(HIDDEN[-1], 2)).to(self.device)

    def _train(self, data: LabelledPairs, groups: Tensor) -> None:
        unit, group, labels = data.embeddings, shared_group(groups), data.same.long()
        self.network = self._network(unit.shape[1])
        sample = _difference(unit, data.pairs[:STATISTICS_PAIRS])
        self._store(centre=sample.mean(0), scale=sample.std().clamp(min=1e-12))

        def loss(batch: Tensor) -> Tensor:
            logits = self._logits(unit, data.pairs[batch])
            unfairness = group_penalty(logits, labels[batch], group[batch], len(self.group_names))
            return cross_entropy(logits, labels[batch]).lerp(unfairness, FAIRNESS_WEIGHT)

        optimiser = torch.optim.Adam(self.network.parameters(), 1e-3, weight_decay=1e-3, fused=True)
        self.losses += train(optimiser, loss, len(labels), BATCH, self.epochs or EPOCHS)

    def _scores(self, unit: Tensor, pairs: Tensor, groups: Tensor) -> Tensor:
        self.network.eval()
        logits = [self._logits(unit, batch) for batch in pairs.split(SCORING_BATCH)]
        return torch.cat(logits).double().softmax(1)[:, 1]

    def _logits(self, unit: Tensor, pairs: Tensor) -> Tensor:
        return self.network((_difference(unit, pairs) - self.centre) / self.scale)


def group_penalty(logits: Tensor, labels: Tensor, group: Tensor, n_groups: int) -> Tensor:
    """The mean, over every two groups, of how far apart the logits of like-labelled pairs are.

    Args:
        logits: `[B, 2]`.
        labels: `[B]`, 1 for a genuine pair.
        group: `[B]`, -1 for a pair in no one group.
    """
    members = one_hot(group + 1, n_groups + 1)[:, 1:].to(logits.dtype)
    sizes = members.sum(0)
    share = (members / sizes.clamp(min=1)).sum(1) / (sizes > 0).sum().clamp(min=1)
    weights = one_hot(labels, 2).T * share
    # The double sum of w_i w_j |u_i - u_j|^2, from weighted moments in place of a B x B table.
    squares, sums = weights @ logits.square().sum(1), weights @ logits
    return 2 * (weights.sum(1) * squares - sums.square().sum(1)).sum()


def _difference(unit: Tensor, pairs: Tensor) -> Tensor:
    first, second = unit[pairs.T]
    return (first - second).abs()
