"""What the three comparators that train a network share."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.pairs import LabelledPairs
from ..core.seeds import as_seed
from .base import Comparator


class TrainedComparator(Comparator):
    """A comparator whose score comes from a network.

    Args:
        epochs: The length of training. The default is the published one.
        max_pairs: Use at most this many of the calibration pairs, drawn at random.
        map: The map from the score to a probability: beta, isotonic or binning.
        n_bins: The number of bins of a binning map.
        seed: Fixes the weights, the batches and the drawn pairs.

    Attributes:
        losses: The network's mean training loss in each epoch.
    """

    fits_with_groups = True

    def __init__(
        self,
        *,
        epochs: int | None = None,
        max_pairs: int | None = None,
        map: str = "beta",
        n_bins: int = 25,
        seed: int = 0,
    ) -> None:
        super().__init__(map=map, n_bins=n_bins)
        for name, value in (("epochs", epochs), ("max_pairs", max_pairs)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}")
        self.epochs, self.max_pairs, self.seed = epochs, max_pairs, as_seed(seed)
        self.losses: list[float] = []

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        if self.width is not None:
            self.network = self._network(self.width)

    def _select(self, data: LabelledPairs) -> LabelledPairs:
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(self.seed))
        return data.take_pairs(order[: self.max_pairs])

    def _fit(self, data: LabelledPairs, groups: Tensor) -> Tensor:
        # Layers and dropout draw from torch's global generators, which belong to the caller.
        gpus = [self.device.index] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices=gpus), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(self.seed)
            self.losses = []
            self._train(data, groups)
        return self._scores(data.embeddings, data.pairs, groups)

    @abstractmethod
    def _network(self, width: int) -> torch.nn.Module:
        """The untrained network, on the device, for embeddings of this width."""

    @abstractmethod
    def _train(self, data: LabelledPairs, groups: Tensor) -> None:
        """Make and train `self.network`."""


def train(
    optimiser: torch.optim.Optimizer,
    loss_of: Callable[[Tensor], Tensor],
    n_rows: int,
    batch_size: int,
    epochs: int,
) -> Iterator[float]:
    """Minimise `loss_of(rows)` over shuffled batches, and yield each epoch's mean loss."""
    parameters = optimiser.param_groups[0]["params"]
    for _ in range(epochs):
        total = torch.zeros((), device=parameters[0].device)
        for batch in torch.randperm(n_rows, device=total.device).split(batch_size):
            loss = loss_of(batch)
            optimiser.zero_grad()
            loss.backward(inputs=parameters)
            optimiser.step()
            total += loss.detach() * len(batch)
        yield float(total) / n_rows
