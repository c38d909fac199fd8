"""Feeding a scoring path in chunks, so that memory does not grow with the number of pairs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .dispatch import is_traced

HOST_CHUNK_BYTES = 64 << 20


def in_chunks(
    score: Callable[..., Tensor], inputs: Sequence[Tensor], size: int, device: torch.device
) -> Tensor:
    """`score(*inputs)` on `device`, at most `size` rows at a time."""
    first = inputs[0]
    if first.device != device:
        size = min(size, max(1, HOST_CHUNK_BYTES // (first.shape[1] * first.element_size())))
    if torch.compiler.is_compiling() or first.shape[0] <= size or is_traced(*inputs):
        return score(*[x.to(device) for x in inputs])

    scores = None
    for start in range(0, len(first), size):
        part = score(*(x[start : start + size].to(device) for x in inputs))
        if scores is None:
            scores = part.new_empty(len(first))
        scores[start : start + size] = part
    assert scores is not None
    return scores
