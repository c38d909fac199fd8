"""Running a network on chunks of one fixed size.

Convolution libraries pick their algorithm by the batch size, so a row's last bits would otherwise
depend on how many rows came with it. One shape also means one algorithm search, not many.
"""

from collections.abc import Callable, Sequence
from threading import Lock

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.errors import SetupError
from .cores import on_each_core

CPU_CHUNK, GPU_CHUNK = 8, 128  # the crops that a face model takes at a time


class Chunked:
    """`function`, applied to `size` rows at a time. Running out of memory halves the size."""

    def __init__(self, function: Callable[[Tensor], Tensor], size: int) -> None:
        self.function = function
        self.size = size

    def __call__(self, rows: Tensor) -> Tensor:
        while True:
            try:
                return torch.cat([self._padded(chunk) for chunk in rows.split(self.size)])
            except torch.OutOfMemoryError:
                self.size = halved(self.size)
            torch.cuda.empty_cache()  # out here, the traceback no longer holds the tensors

    def _padded(self, chunk: Tensor) -> Tensor:
        return self.function(padded(chunk, self.size))[: len(chunk)]


class CpuBatches:
    """`function` on single rows, or on chunks of eight once those prove to give the same bits.

    One photo then costs no more than one, and many get the speed of batches.

    Args:
        function: From rows to as many rows.
        parallel: Whether each core may call it at the same time.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], parallel: bool) -> None:
        self.function, self.parallel = function, parallel
        self.chunked = Chunked(function, CPU_CHUNK)
        self.chunks_agree: bool | None = None
        self.turn = Lock()

    def __call__(self, rows: Tensor) -> Tensor:
        worth_it = CPU_CHUNK // 2  # the rows that repay the padding of a chunk
        cores = torch.get_num_threads() if self.parallel else 1
        if self.chunks_agree is False or len(rows) <= worth_it * cores:
            return torch.cat(self._map(rows.split(1)))
        if self.chunks_agree is None:
            first = rows[:CPU_CHUNK]
            together, *singles = self._map([first, *first.split(1)])
            self.chunks_agree = torch.equal(together, torch.cat(singles))
            rest = rows[CPU_CHUNK:]
            return torch.cat([*singles, self(rest)] if len(rest) else singles)
        *chunks, last = rows.split(CPU_CHUNK)
        return torch.cat(
            self._map([*chunks, *([last] if len(last) >= worth_it else last.split(1))])
        )

    def _map(self, parts: Sequence[Tensor]) -> list[Tensor]:
        def run(part: Tensor) -> Tensor:
            return self.function(part) if len(part) == 1 else self.chunked(part)

        if self.parallel:
            return on_each_core(run, parts)
        with self.turn:
            return [run(part) for part in parts]


def padded(rows: Tensor, count: int) -> Tensor:
    """`rows` with blank ones up to `count`, in the same layout, which picks the algorithm too."""
    missing = count - len(rows)
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, missing)) if missing > 0 else rows


def halved(size: int) -> int:
    """The next batch size to try after running out of memory."""
    if size == 1:
        raise SetupError(
            "the GPU ran out of memory on a single photo. Free some, or use the device cpu."
        )
    return size // 2
