"""The three shapes of scoring, on whichever path suits the call."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from . import reference, self_check
from .dispatch import is_traced, on_best_path
from .formula import Formula, Output
from .streaming import in_chunks

ENTRIES_PER_PAIR = 16  # an entry of a matrix costs about this much less than a listed pair


def score_rows(
    formula: Formula, z1: Tensor, z2: Tensor, output: Output, device: torch.device
) -> Tensor:
    """`[B]` scores of the rows of `z1` with the rows of `z2`."""

    def run(path: ModuleType, z1: Tensor, z2: Tensor, output: Output) -> Tensor:
        score = partial(path.score_rows, formula, output=output)
        size = path.chunk_size(z1.shape[1], device)
        size += -size % self_check.ALIGNMENT_BYTES  # so that all chunks run one variant
        return in_chunks(score, [z1, z2], size, device)

    with full_precision(device):
        return on_best_path(
            "score_rows", run, self_check.check_rows, z1.shape[0], device, formula, (z1, z2), output
        )


def score_pairs(
    formula: Formula, table: Tensor, pairs: Tensor, output: Output, device: torch.device
) -> Tensor:
    """`[P]` scores of pairs of rows of `table`."""
    traced = is_traced(table)
    if not traced and 2 * len(pairs) < len(table):  # describe only the faces in use
        rows, pairs = pairs.unique(return_inverse=True)
        table = table.index_select(0, rows.to(table.device))

    def run(path: ModuleType, table: Tensor, pairs: Tensor, output: Output) -> Tensor:
        faces = path.describe(formula, table.to(device))
        score = partial(path.score_pairs, formula, faces, output=output)
        if traced:
            return score(pairs.to(device))
        return in_chunks(score, [pairs], path.pair_chunk_size(faces.vectors), device)

    with full_precision(device):
        return on_best_path(
            "score_pairs",
            run,
            self_check.check_pairs,
            pairs.shape[0],
            device,
            formula,
            (table, pairs),
            output,
        )


def score_matrix(
    formula: Formula, a: Tensor, b: Tensor, output: Output, device: torch.device
) -> Tensor:
    """`[M, N]` scores of every row of `a` with every row of `b`."""
    work = (a.shape[0] * b.shape[0] + ENTRIES_PER_PAIR - 1) // ENTRIES_PER_PAIR
    common = torch.promote_types(a.dtype, b.dtype)

    def run(path: ModuleType, a: Tensor, b: Tensor, output: Output) -> Tensor:
        first, second = (path.describe(formula, table.to(device, common)) for table in (a, b))
        return path.score_matrix(formula, first, second, output)

    with full_precision(device):
        return on_best_path(
            "score_matrix", run, self_check.check_matrix, work, device, formula, (a, b), output
        )


def log_odds_of_cosines(
    formula: Formula, unit: Tensor, pairs: Tensor, cosine: Tensor, device: torch.device
) -> Tensor:
    """`[P]` float32 log-odds of pairs of rows of `unit` whose cosines are already known."""
    states = reference.describe(formula, unit.to(device)).states

    def score(pairs: Tensor, cosine: Tensor) -> Tensor:
        first, second = (states.index_select(0, rows) for rows in pairs.unbind(1))
        return formula.log_odds(cosine, first, second)

    return in_chunks(score, [pairs, cosine.float()], 1 << 16, device)


def as_default(device: torch.device) -> AbstractContextManager:
    """Make `device` the default, unless it is: torch's way of doing so slows every call."""
    return nullcontext() if torch.get_default_device() == device else device


def full_precision(device: torch.device) -> AbstractContextManager:
    """Suspend autocast: bfloat16 products would pick other clusters."""
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
