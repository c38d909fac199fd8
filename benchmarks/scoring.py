"""`cal(z1, z2)`, `score_pairs` and `score_matrix`, beside their peers and `torch.compile`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import CohortCal, FairCal
from faircal_torch.calibrators import Calibrator

from .harness import Options, Row, race
from .inputs import labelled
from .peers import Compiled, Eager, ScikitRows

TOLERANCE = 1e-4
# A face that ties between two clusters, or a cosine on a bin's edge, may fall either way.
TIED_SHARE = 5e-4

METHODS: dict[str, Callable[[], Calibrator]] = {
    "CohortCal": CohortCal,
    "FairCal": partial(FairCal, 100, shrinkage=0),
}
OTHER_SETTINGS: dict[str, Callable[[], Calibrator]] = {
    "K=10": partial(FairCal, 10),
    "K=500": partial(FairCal, 500, shrinkage=0),
    "isotonic": partial(FairCal, 100, map="isotonic"),
    "binning": partial(FairCal, 100, map="binning"),
}

# Prints the seconds that the first call takes, and those until calls are fused.
FIRST_CALL = """
import sys, time, torch
from faircal_torch import load
from faircal_torch.kernels.dispatch import last_path
cal = load(sys.argv[1], device="cpu")
table, pairs = torch.randn(13_232, cal.width), torch.randint(13_232, (250_000, 2))
start = time.perf_counter()
cal.score_pairs(table, pairs)
print(time.perf_counter() - start)
while last_path() == "torch" and time.perf_counter() - start < 300:
    time.sleep(1)
    cal.score_pairs(table, pairs)
print(time.perf_counter() - start)
"""


def rows(options: Options) -> Iterator[Row]:
    on_cpu = options.device.type == "cpu"
    many = 1 if on_cpu else 20
    for name, make in METHODS.items():
        bench, narrow = (Bench(options, width, name, make()) for width in (512, 128))
        yield from bench.all_three(many)
        yield from bench.pairs(2_000_000 * many, n_faces=200_000)
        yield from bench.matrix(100, 1_000)
        yield from narrow.all_three(many) if options.full else narrow.pairs(2_000_000 * many)
        if on_cpu:
            yield first_call(bench)
            yield from teams(bench) if name == "CohortCal" else int8_screen(bench)
        if options.full:
            for count in (100, 10_000):
                yield from bench.rows(count)
                yield from bench.pairs(count)
            yield from bench.pairs(20_000_000 * many)
            yield from bench.pairs(20_000_000, n_faces=200_000)
    for name, make in OTHER_SETTINGS.items() if options.full else ():
        yield from Bench(options, 512, f"FairCal {name}", make()).all_three(many)


def first_call(bench: "Bench") -> Row:
    """The first large call on a machine: in a new process, with an empty cache."""
    with TemporaryDirectory() as folder:
        bench.cal.save(saved := Path(folder, "cal.safetensors"))
        variables = os.environ | {"NUMBA_CACHE_DIR": folder}
        printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL, saved], env=variables)
    first, fused = map(float, printed.split())
    work = f"First score_pairs on a machine, 250,000 pairs, {bench.name}"
    return Row(work, first, note=f"fused after {fused:.0f} s")


def teams(bench: "Bench") -> Iterator[Row]:
    """Whether it pays to run the loops on torch's own threads. Each call follows a torch one."""
    a, b, pairs = bench.draw(100), bench.draw(1_000), torch.randint(9_999, (100_000, 2))
    calls = {
        "score_matrix, 100 x 1,000": lambda: bench.cal.score_matrix(a, normalize(b)),
        "score_pairs, 100,000 pairs": lambda: bench.cal.score_pairs(bench.table, pairs + 1),
    }
    for work, call in calls.items():
        plain = patch("faircal_torch.kernels.cpu.threads._omp_parallel", None)(call)
        (seconds, peer_seconds), _ = race(call, plain, rounds=51)
        yield Row(f"On torch's threads: {work}", seconds, None, "a thread pool", peer_seconds)


def int8_screen(bench: "Bench") -> Iterator[Row]:
    """Whether it pays to find a face's cluster in int8, beside our own float32 products alone."""
    from faircal_torch.kernels.cpu import nearest, offsets, simd  # needs numba

    if not simd.HAS_INT8:
        return
    table, (centroids, cells, _) = bench.table.numpy(), bench.cal.formula().fused
    screen = nearest.build_screen(centroids.numpy(), cells.numpy())
    zeros = np.zeros(len(centroids), np.float32)  # an offset model has the same products
    model = offsets.pack_offset_model(centroids.numpy(), zeros, zeros[1:], zeros[:2])
    arrays = (
        table,
        1 / np.linalg.norm(table, axis=1),
        np.empty((len(table), cells.shape[1]), np.float32),
    )
    ours = partial(nearest.nearest_states, screen)
    plain = partial(offsets.compute_offset_states, model)
    times, _ = race(partial(ours, *arrays), partial(plain, *arrays), clock=time.thread_time)
    yield Row(
        "Nearest of 100 centroids in int8, one thread", times[0], len(table), "float32", times[1]
    )


class Bench:
    """One fitted calibrator, timed on random pairs of its embedding table."""

    def __init__(self, options: Options, width: int, name: str, cal: Calibrator) -> None:
        data = labelled(options.lfw, width)
        self.name = f"{data.source} {width}-d {name}"
        self.table = data.table.to(options.device)
        self.cal = cal.to(options.device).fit(
            self.table, data.pairs[data.train], data.same[data.train]
        )
        self.eager = Eager(self.cal.warm_up())
        self.generator = torch.Generator().manual_seed(0)

    def all_three(self, many: int) -> Iterator[Row]:
        yield from self.rows(200_000 * min(many, 10))
        yield from self.pairs(2_000_000 * many)
        yield from self.matrix(4_000, 8_000)

    def rows(self, count: int) -> Iterator[Row]:
        z1, z2 = self.draw(count), self.draw(count)
        if z1.is_cuda:
            peers = {"eager torch": lambda: self.eager.rows(z1, z2)}
        elif isinstance(self.cal, FairCal) and self.cal.map == "beta":
            peers = {"scikit-learn + numpy": partial(ScikitRows(self.cal), z1.numpy(), z2.numpy())}
        else:
            parts = z1.split(1024), z2.split(1024)
            peers = {"chunked eager torch": lambda: torch.cat([*map(self.eager.rows, *parts)])}
        compiled = partial(Compiled(self.eager).score_rows, z1, z2, count if z1.is_cuda else 1024)
        return self._race("cal(z1, z2)", count, lambda: self.cal(z1, z2), peers, compiled)

    def pairs(self, count: int, n_faces: int | None = None) -> Iterator[Row]:
        table = self.table if n_faces is None else self.draw(n_faces)
        pairs = torch.randint(len(table), (count, 2), generator=self.generator).to(table.device)
        chunk = (1 << 27 if pairs.is_cuda else 1 << 19) // self.table.shape[1]
        peers = {"chunked eager torch": partial(self.eager.pairs, table, pairs, chunk)}
        compiled = partial(Compiled(self.eager).score_pairs, table, pairs)
        ours = partial(self.cal.score_pairs, table, pairs)
        return self._race(f"score_pairs of {len(table):,} faces", count, ours, peers, compiled)

    def matrix(self, m: int, n: int) -> Iterator[Row]:
        a, b = self.draw(m), self.draw(n)
        peers = {"eager torch": partial(self.eager.matrix, a, b)}
        compiled = partial(Compiled(self.eager).score_matrix, a, b)
        ours = partial(self.cal.score_matrix, a, b)
        return self._race("score_matrix", m * n, ours, peers, compiled)

    def draw(self, count: int) -> Tensor:
        return self.table[torch.randint(len(self.table), (count,), generator=self.generator)]

    def _race(
        self, call: str, count: int, ours: Callable, peers: dict[str, Callable], compiled: Callable
    ) -> Iterator[Row]:
        peers = peers | {"torch.compile": compiled}
        rounds = 3 if count > 1_000_000 else 5 if count > 100_000 else 51
        (seconds, *times), (scores, *results) = race(ours, *peers.values(), rounds=rounds)
        for peer, taken, result in zip(peers, times, results, strict=True):
            apart = int(((scores - torch.as_tensor(result)).abs() > TOLERANCE).sum())
            if apart > TIED_SHARE * count:
                raise AssertionError(f"{call}: {apart} of {count} scores differ from {peer}'s")
            note = f"all but {apart} ties within 1e-4" if apart else "all within 1e-4"
            yield Row(f"{call}, {count:,} pairs, {self.name}", seconds, count, peer, taken, note)
