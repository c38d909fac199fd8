"""Oracle: FairCal with the true groups in place of clusters."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ..calibrators.maps import fit_maps
from ..core.pairs import shared_group
from .base import ScoreComparator


class Oracle(ScoreComparator):
    """One calibration map per group. Needs groups to fit and to score.

    A pair from two groups blends their maps, by the groups' numbers of calibration pairs. A face
    with no known group uses the map of all pairs. The score is the log-odds itself.
    """

    def adjust(self, scores: Tensor, groups: Tensor) -> Tensor:
        log_odds = self._maps().log_odds(scores, self._map_of(groups[:, 0]))
        mixed = (groups[:, 0] != groups[:, 1]).nonzero()[:, 0]
        maps = self._map_of(groups[mixed].T)
        sides = torch.stack([log_odds[mixed], self._maps().log_odds(scores[mixed], maps[1])])
        log_sizes = self.map_sizes.to(scores).clamp(min=1).log()[maps]
        genuine, impostor = (
            torch.logaddexp(*(log_sizes + logsigmoid(sign * sides))) for sign in (1, -1)
        )
        # Rounding in the blend would split the ties of a binning or isotonic map.
        log_odds[mixed] = sides[0].where(sides[0] == sides[1], genuine - impostor)
        return log_odds

    def _fit_adjustment(self, scores: Tensor, same: Tensor, groups: Tensor) -> None:
        # One map more than there are groups: it has no pairs, so it is the map of all pairs.
        shared, n_maps = shared_group(groups)[:, None].expand(-1, 2), len(self.group_names) + 1
        maps = fit_maps(self.map, scores, same, shared, n_maps, self.n_bins)
        self._store(map_parameters=maps.parameters, map_sizes=maps.sizes)

    def _map_of(self, groups: Tensor) -> Tensor:
        return groups.where(groups >= 0, len(self.group_names))

    def _fit_map(self, scores: Tensor, same: Tensor) -> None:
        """The score is calibrated already."""

    def calibrate(self, scores: Tensor) -> Tensor:
        return scores
