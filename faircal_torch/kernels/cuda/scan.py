"""The top of a scan in Triton: sketches give each pair a ceiling, and the highest are scored.

Its formulas are those of FairCal, `COSINES` and `RAW_SCORES`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import bounds
from ..bounds import Sketch
from ..formula import AS_IS, PIECEWISE, Described, Formula
from .blocks import cosines, lanes
from .formulas import OFFSET_INDEX, RAW, finish
from .loops import kernel
from .path import Finishing, finishing, launch

STEP, OFFSET, ERROR, LENGTH, SLACK = map(
    tl.constexpr, (bounds.STEP, bounds.OFFSET, bounds.ERROR, bounds.LENGTH, bounds.SLACK)
)
TERM_COUNT = tl.constexpr(bounds.TERM_COUNT)
NOTHING = tl.constexpr(float("-inf"))

LARGEST_K = 128
TILE = {"ROWS": 64, "COLUMNS": 64, "DEPTH": 128, "num_warps": 4}  # probes by faces
FEW_PROBES = {"ROWS": 16, "COLUMNS": 128, "DEPTH": 128, "num_warps": 4}
SMALL_TILE = {"ROWS": 16, "COLUMNS": 32, "DEPTH": 128, "num_warps": 4}  # for want of registers
CHOICE = {"SLOTS": 64, "DEPTH": 128, "num_warps": 8}
FACES, CEILINGS = 1 << 20, 1 << 28  # that are held at once; 1 GiB


class Side(NamedTuple):
    """Probes or faces: the parts of a `Described`, then those of their `Sketch`."""

    vectors: Tensor
    scales: Tensor
    states: Tensor
    levels: Tensor
    terms: Tensor


def top(
    formula: Formula, probes: Described, faces: Described, sketch: Sketch, k: int
) -> tuple[Tensor, Tensor]:
    """`scan.top`, for `k` up to `LARGEST_K`. Nothing here waits for the device."""
    last, n_probes = finishing(formula, AS_IS), len(probes.scales)
    tile = SMALL_TILE if last.KIND.value == PIECEWISE else FEW_PROBES if n_probes <= 16 else TILE
    size = min(len(faces.scales), FACES)
    height = CEILINGS // triton.next_power_of_2(size)  # which keeps each band's address aligned
    scores = probes.scales.new_empty(n_probes, k)
    rows = torch.empty_like(scores, dtype=torch.int64)
    bands = _runs((*_sketched(probes, sketch.centre), scores, rows), height)
    for _, (*band, best, best_rows) in bands:
        for start, stretch in _runs((*faces, sketch.levels, sketch.terms), size):
            _improve(Side(*band), Side(*stretch), last, tile, (best, best_rows, k, start))
    return scores, rows


def _improve(probes: Side, faces: Side, last: Finishing, tile: dict[str, int], kept: tuple) -> None:
    """Take a stretch of faces into what is `kept`: the last four arguments of `keep_best`."""
    n_probes, n_faces, columns = len(probes.scales), len(faces.scales), tile["COLUMNS"]
    down, across = -(-n_probes // tile["ROWS"]), -(-n_faces // columns)
    peaks = faces.scales.new_empty(n_probes, across)
    shared = peaks.new_empty(n_probes, across, columns), peaks, n_probes, n_faces, last
    rough = probes.levels, probes.terms, probes.states, faces.levels, faces.terms, faces.states
    launch(find_ceilings, down * across, *rough, *shared, **tile)
    sizes = CHOICE | {"COLUMNS": columns, "KEPT": max(16, triton.next_power_of_2(kept[2]))}
    launch(keep_best, n_probes, *probes[:3], *faces[:3], *shared, *kept, **sizes)


def _sketched(faces: Described, centre: Tensor) -> Side:
    """`bounds.sketch`, in one step."""
    count, width = faces.vectors.shape
    levels = faces.scales.new_empty(count, width, dtype=torch.int8)
    made = levels, faces.scales.new_empty(count, bounds.TERM_COUNT)
    given = centre, bounds.rounding(width)
    launch(round_off, count, *faces[:2], *made, *given, DEPTH=triton.next_power_of_2(width))
    return Side(*faces, *made)


def _runs(parts: tuple[Tensor, ...], size: int) -> list[tuple[int, tuple[Tensor, ...]]]:
    """The first row and the parts of each run of `size` rows."""
    if len(parts[0]) <= size:  # slicing would take longer than the search for one probe
        return [(0, parts)]
    starts = range(0, len(parts[0]), size)
    return [(start, tuple(part[start : start + size] for part in parts)) for start in starts]


@triton.jit
def round_off(
    table: tl.tensor, scales: tl.tensor, levels: tl.tensor, terms: tl.tensor, centre: tl.tensor,
    rounding: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The sketch of one face."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, DEPTH)
    middle = tl.load(centre + columns, columns < WIDTH, 0.0)
    rest = tl.load(table + row * WIDTH + columns, columns < WIDTH, 0.0) * tl.load(scales + row)
    rest = tl.where(rest == rest, rest - middle, 0.0)
    step = tl.maximum(tl.max(tl.abs(rest)), 1e-20) / 127
    rounded = tl.floor(rest / step + 0.5)
    tl.store(levels + row * WIDTH + columns, rounded.to(tl.int8), columns < WIDTH)
    lost = rest - rounded * step
    error = tl.sqrt_rn(tl.sum(lost * lost))
    terms += row * TERM_COUNT
    tl.store(terms + STEP, step + 0 * tl.load(scales + row))  # NaN with no direction
    tl.store(terms + OFFSET, tl.sum((rest + middle / 2) * middle) + rounding)
    tl.store(terms + ERROR, error)
    tl.store(terms + LENGTH, tl.sqrt_rn(tl.sum(rest * rest)) + error)


@kernel
def find_ceilings(
    a: tl.tensor, a_terms: tl.tensor, a_states: tl.tensor,
    b: tl.tensor, b_terms: tl.tensor, b_states: tl.tensor,
    ceilings: tl.tensor, peaks: tl.tensor, n_rows: tl.tensor, n_columns: tl.tensor,
    finishing: tl.tuple,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The most that each probe of `a` can score with each face of `b`, and each block's peak.

    That is the formula at the limit that `Sketch` sets on the cosine, from an int8 product.
    """
    down = tl.cdiv(n_rows, ROWS)
    block = tl.program_id(0) // down
    rows, row_exists = lanes(tl.program_id(0) % down, n_rows, ROWS)
    columns, column_exists = lanes(block, n_columns, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, WIDTH, DEPTH):
        along = start + tl.arange(0, DEPTH)[None, :]
        inside = (along < WIDTH) | (WIDTH % DEPTH == 0)
        left = tl.load(a + rows[:, None] * WIDTH + along, inside, 0)
        right = tl.load(b + columns[:, None] * WIDTH + along, inside, 0)
        sums = tl.dot(left, tl.trans(right), sums, out_dtype=tl.int32)
    probe, face = a_terms + rows[:, None] * TERM_COUNT, b_terms + columns[None, :] * TERM_COUNT
    first = a_states + rows[:, None] * finishing.STATE_WIDTH
    second = b_states + columns[None, :] * finishing.STATE_WIDTH
    probe_offset, face_offset = tl.load(probe + OFFSET), tl.load(face + OFFSET)
    if finishing.KIND == RAW:
        probe_offset -= tl.load(first + OFFSET_INDEX)
        face_offset -= tl.load(second + OFFSET_INDEX)
    scores = sums.to(tl.float32) * tl.load(face + STEP) * tl.load(probe + STEP)
    scores += face_offset + probe_offset
    scores += tl.load(face + ERROR) * tl.load(probe + LENGTH)
    scores += tl.load(face + LENGTH) * tl.load(probe + ERROR)
    if finishing.KIND != RAW:
        scores = finish(scores, first, second, finishing)
    scores = tl.where(column_exists[None, :] & (scores == scores), scores, NOTHING)
    blocks = rows * tl.cdiv(n_columns, COLUMNS) + block
    places = blocks[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(ceilings + places, scores, row_exists[:, None])
    tl.store(peaks + blocks, tl.max(scores, 1), row_exists)


@triton.jit(do_not_specialize=["n_rows", "n_columns", "k", "first_row"])
def keep_best(
    a: tl.tensor, a_scales: tl.tensor, a_states: tl.tensor,
    b: tl.tensor, b_scales: tl.tensor, b_states: tl.tensor,
    ceilings: tl.tensor, peaks: tl.tensor, n_rows: tl.tensor, n_columns: tl.tensor,
    finishing: tl.tuple, scores: tl.tensor, rows: tl.tensor, k: tl.tensor, first_row: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SLOTS: tl.constexpr, KEPT: tl.constexpr,
) -> None:  # fmt: skip
    """One probe's best `k`, among these faces and what was kept of those before `first_row`.

    Blocks are dealt out to slots. In each round, every slot scores its face with the highest
    ceiling and strikes it out, until no ceiling reaches the `k`th best score.
    """
    probe, n_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(n_columns, COLUMNS)
    peaks, ceilings = peaks + probe * n_blocks, ceilings + probe * n_blocks * COLUMNS
    ranks, within = tl.arange(0, KEPT), tl.arange(0, COLUMNS)[None, :]
    was_kept = ranks < tl.where(first_row > 0, k, 0)
    best = tl.load(scores + probe * k + ranks, was_kept, NOTHING)
    best_rows = tl.load(rows + probe * k + ranks, was_kept, -1)
    blocks, is_open = _open_blocks(peaks, n_blocks, best, k, SLOTS)
    while tl.max(is_open.to(tl.int32)) > 0:
        limits = tl.load(ceilings + blocks[:, None] * COLUMNS + within, is_open[:, None], NOTHING)
        place = tl.min(tl.where(limits == tl.max(limits, 1)[:, None], within, COLUMNS), 1)
        faces = tl.where(is_open, blocks * COLUMNS + place, 0).to(tl.int64)
        tl.store(ceilings + faces, NOTHING, is_open)
        tl.store(
            peaks + blocks, tl.max(tl.where(within == place[:, None], NOTHING, limits), 1), is_open
        )

        own = probe + tl.zeros([1], tl.int64)
        cosine = cosines(a, a_scales, own, b, b_scales, faces, WIDTH, DEPTH)
        found = finish(
            cosine,
            a_states + own * finishing.STATE_WIDTH,
            b_states + faces * finishing.STATE_WIDTH,
            finishing,
        )
        found = tl.where(is_open & (found == found), found, NOTHING)
        best, best_rows = _merge(best, best_rows, found, faces + first_row)
        tl.debug_barrier()  # what one thread struck out, another reads
        blocks, is_open = _open_blocks(peaks, n_blocks, best, k, SLOTS)
    tl.store(scores + probe * k + ranks, best, ranks < k)
    tl.store(rows + probe * k + ranks, tl.where(best > NOTHING, best_rows, -1), ranks < k)


@triton.jit
def _open_blocks(
    peaks: tl.tensor, n_blocks: tl.tensor, best: tl.tensor, k: tl.tensor, SLOTS: tl.constexpr
) -> tuple:
    """Each slot's block with the highest peak, and whether that could be among the best."""
    steps: tl.constexpr = 4096 // SLOTS
    deal = tl.arange(0, steps)[:, None] * SLOTS + tl.arange(0, SLOTS)[None, :]
    highest, where = tl.full(deal.shape, NOTHING, tl.float32), deal
    for start in range(0, n_blocks, steps * SLOTS):
        peak = tl.load(peaks + start + deal, start + deal < n_blocks, NOTHING)
        highest, where = tl.maximum(peak, highest), tl.where(peak > highest, start + deal, where)
    top = tl.max(highest, 0)
    floor = tl.max(tl.where(tl.arange(0, best.shape[0]) == k - 1, best, NOTHING))
    blocks = tl.min(tl.where(highest == top[None, :], where, n_blocks), 0)
    return blocks, top > floor - SLACK


@triton.jit
def _merge(best: tl.tensor, best_rows: tl.tensor, new: tl.tensor, new_rows: tl.tensor) -> tuple:
    """The sorted `best` and their rows, with new scores taken in. Ties go to the lower row."""
    ranks = tl.arange(0, best.shape[0])
    old_at = (ranks + _count_ahead(new, new_rows, best, best_rows))[:, None] == ranks[None, :]
    ahead = _count_ahead(new, new_rows, new, new_rows) + _count_ahead(
        best, best_rows, new, new_rows
    )
    new_at = (ahead[:, None] == ranks[None, :]) & (new > NOTHING)[:, None]
    scores = tl.maximum(_placed(old_at, best, NOTHING), _placed(new_at, new, NOTHING))
    return scores, tl.maximum(_placed(old_at, best_rows, -1), _placed(new_at, new_rows, -1))


@triton.jit
def _count_ahead(
    rivals: tl.tensor, rival_rows: tl.tensor, scores: tl.tensor, rows: tl.tensor
) -> tl.tensor:
    wins_tie = (rivals[None, :] == scores[:, None]) & (rival_rows[None, :] < rows[:, None])
    return tl.sum(((rivals[None, :] > scores[:, None]) | wins_tie).to(tl.int32), 1)


@triton.jit
def _placed(at: tl.tensor, values: tl.tensor, EMPTY: tl.constexpr) -> tl.tensor:
    return tl.max(tl.where(at, values[:, None], EMPTY), 0)
