"""The scan in numba: sketches give each pair a ceiling, and the few that pass are scored.

Its formulas are those of FairCal, `COSINES` and `RAW_SCORES`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..bounds import SLACK, TERM_COUNT, Sketch
from ..formula import AS_IS, BETA, PIECEWISE, RAW, Described, Formula
from . import path
from .ceilings import limit_beta_scores, limit_cosines, subtract_offsets
from .formulas import BLOCK, broadcast_state, copy_row, copy_state, finish
from .jit import inline, kernel
from .levels import COLUMNS, ROWS, as_tiles, as_words, multiply, pack
from .simd import LINE, f32, prefetch
from .threads import share_out
from .vectors import Array, aligned, dot

BAND = 4 * ROWS  # probes whose products with a block of faces are held together
FEW = 3  # probes: too few to repay the packing of the faces
BATCH_BYTES = 1 << 18  # of the probes of one job, which stay in the L2 cache
JOB = 1 << 28  # pairs, after which Ctrl-C is noticed

Side = tuple[Array, Array, Array, Array, Array, Array]  # a `Described`, then levels, terms, words


def top(
    formula: Formula, probes: Described, faces: Described, sketches: tuple[Sketch, Sketch], k: int
) -> tuple[Tensor, Tensor]:
    """`[Q, k or more]` log-odds and rows, in no order, among which are each probe's best `k`."""
    first, second = _side(formula, probes, sketches[0]), _side(formula, faces, sketches[1])
    finishing, batches, n_faces = path.finishing(formula, AS_IS), _batches(probes), len(second[0])
    splits = max(-(-torch.get_num_threads() // len(batches)), batches.step * n_faces // JOB)
    scores = np.full((splits, len(first[0]), k), -np.inf, f32)
    rows = np.full(scores.shape, -1, np.int64)

    def job(start: int, split: int) -> None:
        some = slice(start, start + batches.step)
        span = n_faces * split // splits, n_faces * (split + 1) // splits
        heaps = scores[split, some], rows[split, some]
        _scan(finishing, *_batch(first, some), second, *span, *heaps, *_room(0))

    _run(job, [(start, split) for start in batches for split in range(splits)])
    scores, rows = (np.concatenate(list(part), axis=1) for part in (scores, rows))
    return torch.from_numpy(scores), torch.from_numpy(rows)


def above(
    formula: Formula, a: Described, b: Described, sketches: tuple[Sketch, Sketch], floor: float
) -> list[tuple[Tensor, Tensor]]:
    """Pairs that reach `floor` and their log-odds, in parts. If `a is b`, only those of i < j."""
    first, second = _side(formula, a, sketches[0]), _side(formula, b, sketches[1])
    finishing, batches, found = path.finishing(formula, AS_IS), _batches(a), []

    def job(start: int) -> None:
        batch = _batch(first, slice(start, start + batches.step))
        floors = np.full((batches.step, 1), floor, f32), np.empty((0, 0), np.int64)
        pairs, scores = _room(2 * batches.step * BLOCK)
        left, end = start if a is b else 0, len(b.scales)
        while left < end:
            stop = min(end, left + JOB // batches.step)
            left, count = _scan(finishing, *batch, second, left, stop, *floors, pairs, scores)
            pairs[:count, 0] += start
            kept = np.flatnonzero((pairs[:count, 0] < pairs[:count, 1]) | (a is not b))
            found.append((torch.from_numpy(pairs[kept]), torch.from_numpy(scores[kept])))

    _run(job, [(start,) for start in batches])
    return found


def _side(formula: Formula, faces: Described, sketch: Sketch) -> Side:
    faces = faces._replace(states=faces.states[:, : formula.state_width])  # COSINES ignores states
    vectors, scales, states, levels, terms = (
        part.contiguous().numpy() for part in (*faces, sketch.levels, sketch.terms)
    )
    return vectors, scales, states, levels, terms, as_words(levels)


def _batches(probes: Described) -> range:
    """Where each job's probes start. The jobs are of about one size."""
    count, width = probes.vectors.shape
    most = max(BAND, min(1024, BATCH_BYTES // width))
    return range(0, count, -(-count // -(-count // most)))


def _batch(probes: Side, some: slice) -> tuple[tuple, Array]:
    return tuple(part[some] for part in probes), as_tiles(probes[5][some])


def _room(n_pairs: int) -> tuple[Array, Array]:
    return np.empty((n_pairs, 2), np.int64), np.empty(n_pairs, f32)


def _run(job: Callable[..., None], arguments: list[Any]) -> None:
    waiting = iter(arguments)

    def work(_: Array) -> None:
        try:
            for each in waiting:
                job(*each)
        finally:
            list(waiting)  # after an error or Ctrl-C, the other threads stop too

    threads = min(torch.get_num_threads(), len(arguments))
    share_out(threads, work, np.arange(threads))


@kernel
def _scan(
    finishing: tuple, probes: Side, tiles: Array, faces: Side, start: int, stop: int,
    best: Array, rows: Array, pairs: Array, scores: Array,
) -> tuple[int, int]:  # fmt: skip
    """Scan the faces from `start` to `stop`, for the pairs that reach their probe's `best[:, 0]`.

    `best` and `rows` hold a heap for each probe. If `rows` is empty, what is found goes into
    `pairs` and `scores` instead, while they have room.

    Returns:
        The first face that was not scanned, and the number of pairs.
    """
    count, n_parts, depth = len(probes[0]), faces[2].shape[1], tiles.shape[1] * (tiles.shape[2] - 1)
    panels = aligned(BLOCK // COLUMNS * depth, COLUMNS).view(np.int32).reshape(-1, depth, COLUMNS)
    sums = aligned(BAND, BLOCK).view(np.int32)
    probe_terms, terms = aligned(TERM_COUNT, count), aligned(TERM_COUNT, BLOCK)
    own, block = aligned(n_parts, count), aligned(n_parts, BLOCK)
    first, second = aligned(n_parts, BLOCK), aligned(n_parts, BLOCK)
    cosines, ceilings = aligned(1, BLOCK)[0], aligned(1, BLOCK)[0]
    queue, limits = np.empty((2 * BLOCK, 2), np.int64), aligned(1, 2 * BLOCK)[0]
    kind, n_found, waiting = finishing[0], 0, 0
    is_mapped = kind in (BETA, PIECEWISE)  # otherwise `limit_cosines` bounds the score itself
    for probe in range(count):
        copy_state(probes[2], probe, own, probe)
        copy_row(probes[4], probe, probe_terms, probe, TERM_COUNT)
    if kind == RAW:
        subtract_offsets(probe_terms, own)

    for left in range(start, stop, BLOCK):
        if not len(rows) and n_found + count * BLOCK > len(scores):
            return left, n_found
        size = min(BLOCK, stop - left)
        out = (ceilings if is_mapped else cosines)[:size]
        for i in range(size):
            copy_state(faces[2], left + i, block, i)
            copy_row(faces[4], left + i, terms, i, TERM_COUNT)
            if count <= FEW:  # the rest of the work then hides in the wait for memory
                _multiply_one(probes[3], faces[3], left + i, sums, i)
        if kind == RAW:
            subtract_offsets(terms, block)
        if count > FEW:
            pack(faces[5], left, size, panels)
        for probe in range(count):
            if count > FEW and probe % BAND == 0:
                _multiply_band(tiles, probe // ROWS, panels, size, sums)
            limit_cosines(probe_terms, probe, terms, sums[probe % BAND], cosines)
            if kind == BETA:
                limit_beta_scores(cosines, own, probe, block, out)
            elif kind == PIECEWISE:  # not from an `inline` function, where it could not allocate
                broadcast_state(probes[2], probe, first)
                finish(finishing, cosines, first, block, out)
            cut = best[probe, 0] - f32(SLACK)
            waiting = _enqueue(out, cut, cosines, probe, left, queue, limits, waiting)

            # A map itself gives a lower ceiling. What passes that too is scored in full.
            while waiting >= BLOCK or (waiting and probe == count - 1):
                some = queue[: min(waiting, BLOCK)]
                _gather(probes[2], faces[2], some, first, second)
                if is_mapped:
                    finish(finishing, limits, first, second, ceilings[: len(some)])
                _recheck(probes, faces, some, ceilings if is_mapped else limits, best, cosines)
                finish(finishing, cosines, first, second, ceilings[: len(some)])
                n_found = _keep(some, ceilings, best, rows, pairs, scores, n_found)
                waiting -= len(some)
                for i in range(waiting):
                    queue[i, 0], queue[i, 1] = queue[BLOCK + i, 0], queue[BLOCK + i, 1]
                    limits[i] = limits[BLOCK + i]
    return stop, n_found


@inline
def _multiply_band(tiles: Array, top: int, panels: Array, size: int, sums: Array) -> None:
    for first in range(0, size, COLUMNS):
        for tile in range(top, min(top + BAND // ROWS, len(tiles))):
            multiply(
                tiles[tile], panels[first // COLUMNS], sums, (tile - top) * ROWS * BLOCK + first
            )


@inline
def _multiply_one(probes: Array, faces: Array, face: int, sums: Array, column: int) -> None:
    width, row = probes.shape[1], np.uint64(face)
    for ahead in range(0, width, 4 * LINE):
        prefetch(faces, (face + 12) * width + ahead)
    for r in range(len(probes)):
        total = np.int32(0)
        for d in range(width):
            total = np.int32(total + np.int32(probes[r, d]) * np.int32(faces[row, d]))
        sums[r, column] = total


@inline
def _enqueue(
    ceilings: Array, cut: np.float32, cosines: Array, probe: int, left: int, queue: Array,
    limits: Array, waiting: int,
) -> int:  # fmt: skip
    """Add the pairs whose ceilings reach `cut` to the queue, and return its new length."""
    passing = np.int32(0)
    for i in range(len(ceilings)):
        passing = np.int32(passing + (ceilings[i] >= cut))
    end, i = waiting + int(passing), 0
    while waiting < end:
        if ceilings[i] >= cut:
            queue[waiting, 0], queue[waiting, 1], limits[waiting] = probe, left + i, cosines[i]
            waiting += 1
        i += 1
    return end


@inline
def _gather(probes: Array, faces: Array, pairs: Array, first: Array, second: Array) -> None:
    for i in range(len(pairs)):
        copy_state(probes, pairs[i, 0], first, i)
        copy_state(faces, pairs[i, 1], second, i)


@inline
def _recheck(
    probes: Side, faces: Side, pairs: Array, ceilings: Array, best: Array, out: Array
) -> None:
    """The float32 cosines of these pairs; NaN for one that its ceiling rules out."""
    for i in range(len(pairs)):
        probe, face = pairs[i, 0], pairs[i, 1]
        if not ceilings[i] >= best[probe, 0] - f32(SLACK):
            out[i] = np.nan
        else:
            out[i] = dot(probes[0], probe, faces[0], face) * probes[1][probe] * faces[1][face]


@inline
def _keep(
    some: Array, found: Array, best: Array, rows: Array, pairs: Array, scores: Array, count: int
) -> int:
    for i in range(len(some)):
        probe, face = some[i, 0], some[i, 1]
        if len(rows) and found[i] > best[probe, 0]:
            _replace_worst(best, rows, probe, found[i], face)
        elif not len(rows) and found[i] >= best[probe, 0]:
            pairs[count, 0], pairs[count, 1], scores[count] = probe, face, found[i]
            count += 1
    return count


@inline
def _replace_worst(best: Array, rows: Array, probe: int, score: np.float32, row: int) -> None:
    """Put a face in place of the worst of a probe's heap. In a tie, the later row is worse."""
    place, size = 0, best.shape[1]
    while 2 * place + 1 < size:
        child, other = 2 * place + 1, min(2 * place + 2, size - 1)
        if (best[probe, other], -rows[probe, other]) < (best[probe, child], -rows[probe, child]):
            child = other
        if best[probe, child] >= score:
            break
        best[probe, place], rows[probe, place] = best[probe, child], rows[probe, child]
        place = child
    best[probe, place], rows[probe, place] = score, row
