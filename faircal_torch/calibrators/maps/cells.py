"""Cluster maps in FairCal's saved form, `cells` and `tables`, and the blend of two of them."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from . import Maps, beta, piecewise


def build_cells(maps: Maps) -> tuple[Tensor, Tensor]:
    """Return the `cells` and `tables` that hold these maps."""
    sizes = maps.sizes.where(maps.sizes > 0, 1)[:, None]  # two empty clusters still have a blend
    if maps.kind == "beta":
        return torch.cat([sizes, maps.parameters], dim=1).float(), torch.empty(0)
    rows = torch.arange(len(sizes))[:, None]
    return pad(torch.cat([sizes, rows], dim=1), (0, 2)).float(), maps.parameters.float()


def blend_log_odds(tables: Tensor, cosine: Tensor, state1: Tensor, state2: Tensor) -> Tensor:
    """Return the log-odds of the weighted mean probability of two rows of `cells`."""
    (n1, *map1), (n2, *map2) = state1.unbind(-1), state2.unbind(-1)
    if tables.numel():
        p1, p2 = (piecewise.probability(cosine, tables, row) for row in (map1[0], map2[0]))
        return ((n1 * p1 + n2 * p2) / (n1 * (1 - p1) + n2 * (1 - p2))).log()

    logs = beta.features(cosine)
    l1, l2 = beta.log_odds(logs, *map1), beta.log_odds(logs, *map2)
    w1, w2, log_p1, log_p2 = n1.log(), n2.log(), logsigmoid(l1), logsigmoid(l2)
    genuine = torch.logaddexp(w1 + log_p1, w2 + log_p2)
    return genuine - torch.logaddexp(w1 + (log_p1 - l1), w2 + (log_p2 - l2))
