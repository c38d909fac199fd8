"""Cosine similarity of pairs of rows."""

from functools import partial
from types import ModuleType

from torch import Tensor

from ..core.checks import ArrayLike, as_embeddings, as_pairs
from . import dispatch, reference, self_check
from .formula import AS_IS, COSINES, Output
from .streaming import in_chunks


def pair_cosines(embeddings: ArrayLike, pairs: ArrayLike) -> Tensor:
    """`[P]` float32 cosines, on the embeddings' device. A NaN or zero row gives NaN.

    Args:
        embeddings: `[N, D]`, of any length.
        pairs: `[P, 2]` row numbers.
    """
    table = as_embeddings(embeddings, "embeddings").detach().float()
    pairs = as_pairs(pairs, len(table))

    def score_inputs(path: ModuleType) -> Tensor:
        return _compute_cosines(path, table, pairs, AS_IS).clamp_(-1, 1)

    def check_variant(path: ModuleType) -> None:
        self_check.check_pairs(partial(_compute_cosines, path), COSINES, table.device, table, pairs)

    # By size alone, so that a fit does not depend on which kernels are already compiled.
    if len(pairs) < dispatch.HUGE or dispatch.is_traced(table):
        return score_inputs(reference)
    variant = self_check.get_variant("cosines", table.device, COSINES, table, pairs)
    return dispatch.fused_or_torch(score_inputs, variant, table.device, check=check_variant)


def _compute_cosines(path: ModuleType, table: Tensor, pairs: Tensor, output: Output) -> Tensor:
    cosines = partial(path.score_pairs, COSINES, reference.stateless(table), output=output)
    return in_chunks(cosines, [pairs], path.pair_chunk_size(table), table.device)
