"""Embeddings and labelled pairs to time on: LFW where it is supplied, else synthetic ones."""

from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch.core.faces import DegradedCopies
from faircal_torch.kernels.formula import KNOT_COUNT, RAW_SCORES, Formula, OffsetTensors
from faircal_torch.kernels.offset_formula import compute_offsets, interpolate
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

LFW_FILES = {512: "facenet-webface.npz", 128: "sface.npz"}


class Labelled(NamedTuple):
    source: str
    table: Tensor
    pairs: Tensor
    same: Tensor
    train: Tensor  # folds 1 to 4


@cache
def labelled(lfw: Path | None, width: int) -> Labelled:
    """About 13,000 float32 embeddings and 250,000 pairs."""
    if lfw is None:
        faces = synthetic_faces(n_people=4400, photos=3, width=width)
        pairs, same, folds = synthetic_pairs(faces, impostors=240_000)
        return Labelled("synthetic", faces.embeddings, pairs, same, folds < 5)
    from faircal_torch.data import read_faces, read_pairs  # needs polars

    listed = read_pairs(lfw / "pairs-lookalike.csv.gz", read_faces(lfw / LFW_FILES[width]))
    table = listed.faces.embeddings.float().clone()
    return Labelled("LFW", table, listed.pairs, listed.same, listed.folds < 5)


def create_offset_formula(
    width: int, hidden_count: int = 63, device: torch.device | str = "cpu"
) -> Formula:
    """CohortCal's formula on random tensors. Some offsets reach each limit."""
    generator = torch.Generator().manual_seed(hidden_count)
    draw = partial(torch.randn, generator=generator)
    projection, biases = draw(1 + hidden_count, width), draw(1 + hidden_count)
    output_weights = draw(hidden_count) / (20 * hidden_count**0.5)
    projection[0] /= 50
    inputs = torch.linspace(-0.4, 0.65, KNOT_COUNT)
    outputs = (0.5 + 8 * torch.rand(KNOT_COUNT, generator=generator)).cumsum(0) - 25
    limits, curve = torch.tensor([-torch.inf, torch.inf]), torch.stack([inputs, outputs])
    unlimited = OffsetTensors(projection, biases, output_weights, limits, curve)
    offsets = compute_offsets(unlimited, normalize(draw(500, width)))
    biases[0] += 0.05 - offsets.mean()
    limits = (offsets - offsets.mean()).quantile(torch.tensor([0.1, 0.9])) + 0.05
    fused = OffsetTensors(*(x.to(device) for x in unlimited._replace(limits=limits)))
    return Formula(
        lambda unit: compute_offsets(fused, unit)[:, None],
        lambda *pair: interpolate(fused.constants, RAW_SCORES.log_odds(*pair)),
        fused,
    )


def create_degraded_copies(table: Tensor, count: int, type_count: int = 3) -> DegradedCopies:
    """Synthetic copies of random rows of `table`, each pulled toward its type's one direction."""
    generator = torch.Generator().manual_seed(0)
    directions = normalize(torch.randn(type_count, table.shape[1], generator=generator))
    rows = torch.randint(len(table), (count,), generator=generator)
    strengths = 0.5 + 2 * torch.rand(count, 1, generator=generator)
    type_ids = torch.arange(count) % type_count
    embeddings = normalize(normalize(table[rows].float()) + strengths * directions[type_ids])
    return DegradedCopies(embeddings, rows, type_ids)
