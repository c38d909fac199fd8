"""Measuring a calibrator and a backbone on this machine."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from itertools import cycle, islice
from time import perf_counter
from typing import Any, NamedTuple

import psutil
import torch

from ..calibrators import Calibrator
from ..faces import Backbone, embed
from ..kernels import dispatch

TABLE_ROWS = 10_000  # of the table that `score_pairs` draws from
MATRIX_COLUMNS = 2_000
MAX_ROW_BYTES = 1 << 30  # the two sides of `cal(z1, z2)` are timed up to this size
MIN_SECONDS, MIN_RUNS = 0.2, 3


class Timing(NamedTuple):
    """One call at one batch size.

    Attributes:
        call: What was timed.
        batch: The pairs or images in one call.
        unit: `"pairs"` or `"images"`.
        per_second: Of those, once warm.
        latency_ms: The median time of a warm call.
        first_ms: The time of the first call, with any compiling.
        peak_mb: The most memory that the first call added: torch's on a GPU, else the process's.
        path: The code that ran.
    """

    call: str
    batch: int
    unit: str
    per_second: float
    latency_ms: float
    first_ms: float
    peak_mb: float
    path: str


def time_calibrator(cal: Calibrator, sizes: Sequence[int]) -> Iterator[Timing]:
    """The three scoring calls at each number of pairs, on random embeddings on its device."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(TABLE_ROWS, cal.width, generator=generator).to(cal.device)

    def timed(call: str, size: int, function: Callable) -> Timing:
        with dispatch.compiling_from(dispatch.LARGE):  # or a new machine would time torch
            return measure(call, size, function, "pairs", cal.device, dispatch.last_path)

    def draw(*shape: int) -> torch.Tensor:
        return torch.randint(TABLE_ROWS, shape, generator=generator).to(cal.device)

    for size in sizes:
        if 8 * size * cal.width <= MAX_ROW_BYTES * (8 if table.is_cuda else 1):
            yield timed("cal(z1, z2)", size, partial(cal, *table[draw(2, size)]))
    for size in sizes:
        yield timed("score_pairs", size, partial(cal.score_pairs, table, draw(size, 2)))
    for size in sizes:
        columns = min(size, MATRIX_COLUMNS)
        a, b = table[draw(size // columns)], table[:columns]
        yield timed("score_matrix", len(a) * len(b), partial(cal.score_matrix, a, b))


def time_backbone(
    backbone: Backbone, sizes: Sequence[int], photos: Sequence[Any], detect: bool
) -> Iterator[Timing]:
    """The model alone on random crops at each batch size, then `embed` on `photos` if any."""
    timed = partial(measure, unit="images", device=backbone.device, path=lambda: backbone.runtime)
    for size in sizes:
        crops = torch.randint(256, (size, 3, *backbone.preprocess.shape), dtype=torch.uint8)
        yield timed("backbone", size, partial(backbone, crops.to(backbone.device)))
    for size in sizes if photos else ():
        batch = list(islice(cycle(photos), size))
        run = partial(embed, backbone, batch, detect=detect, batch_size=size, progress=False)
        yield timed("embed", size, run)


def measure(
    call: str, batch: int, function: Callable, unit: str, device: torch.device, path: Callable
) -> Timing:
    """Time `function` once cold, then warm. `path()` says afterwards what code it ran."""

    def once() -> float:
        start = perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return perf_counter() - start

    first, peak = _with_peak_bytes(once, device)
    times: list[float] = []
    while len(times) < MIN_RUNS or sum(times) < MIN_SECONDS:
        times.append(once())
    warm = statistics.median(times)
    return Timing(call, batch, unit, batch / warm, 1e3 * warm, 1e3 * first, peak / 1e6, path())


def _with_peak_bytes(function: Callable[[], float], device: torch.device) -> tuple[float, int]:
    """The function's result, and the most memory that it added."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return function(), torch.cuda.max_memory_allocated(device) - before
    process = psutil.Process()
    levels = [process.memory_info().rss]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(copy_context().run, function)
        while wait([running], timeout=0.002).not_done:
            levels.append(process.memory_info().rss)
    return running.result(), max(levels) - levels[0]
