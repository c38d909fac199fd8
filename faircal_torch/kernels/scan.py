"""The top, or the tail, of a score matrix that is never stored.

A face with no direction, such as a failed photo, is never found. Unless faces bring a sketch, the
path depends on the size of the work alone, so a fit does not depend on what is already compiled.

The curve of an `OffsetTensors` increases and is the same for all pairs. So its scans are those of
`RAW_SCORES`, and only the results are mapped. They read no other tensor of the formula.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import bounds, dispatch, reference, self_check, tiled_scan
from .bounds import Sketch
from .formula import COSINES, RAW_SCORES, Described, Formula, OffsetTensors, Output
from .offset_formula import interpolate
from .scoring import as_default, full_precision
from .tiled_scan import Found, best_of, take

# From this many pairs, a scan is worth the wait for a kernel. Torch is quick at `above`, which it
# screens, and at cosines; it is slow at the top of a formula.
FUSED_TOP, FUSED_ABOVE = 100_000_000, 500_000_000
JOB = "scan"  # in `precompile`
# The blocks of `iterate_above`. Wide ones are faster, so they are used where few pairs pass in a
# sample of the rows. The stride is prime, so that it does not align with a periodic row order.
BLOCK_ROWS_PER_THREAD, DENSE_BLOCK_COLUMNS, SPARSE_BLOCK_COLUMNS = 1024, 2048, 16_384
SAMPLE_STRIDE = 61
RAW_SCORE_MARGIN = 1e-6  # several float32 roundings of a raw score
MAX_CHECKED_K = 256  # a larger `k` runs the same kernels
FEW_PROBES = 16  # up to which the CUDA kernel has another tile


@torch.no_grad()
def describe(formula: Formula, table: Tensor, *, often: bool = False) -> Described:
    """The lengths and states of `[N, D]` embeddings. If called `often`, a GPU's kernel is used."""

    def on(path: ModuleType) -> Described:
        return path.describe(formula, table.detach())

    def check_variant(path: ModuleType) -> None:
        def score(sample: Tensor, pairs: Tensor, output: Output) -> Tensor:
            return reference.score_pairs(formula, path.describe(formula, sample), pairs, output)

        no_pairs = table.new_empty(0, 2, dtype=torch.int64)
        self_check.check_pairs(score, formula, table.device, table, no_pairs)

    fits = table.is_cuda and table.dtype == torch.float32 and len(table) > 0
    with full_precision(table.device):
        if often and fits and formula.has_fused_states:
            variant = self_check.get_variant("describe", table.device, formula, table)
            return dispatch.fused_or_torch(on, variant, table.device, check=check_variant)
        return on(reference)


def can_sketch(formula: Formula, faces: Described) -> bool:
    """Whether the fused kernels can screen these faces by their sketch."""
    fits = faces.vectors.dtype == torch.float32 and faces.vectors.shape[1] <= bounds.WIDEST
    return fits and _is_fusable(formula, faces) and bounds.rises(formula, faces)


def sketch_of(faces: Described, centre: Tensor | None = None) -> Sketch:
    """The sketch that the kernels of these faces' device can multiply."""
    narrow = faces.vectors.is_cpu and import_module(".cpu.levels", __package__).NARROW
    with full_precision(faces.vectors.device):
        return bounds.sketch(faces, centre, narrow=narrow)


@torch.no_grad()
def above(
    formula: Formula,
    faces: Described,
    floor: float,
    others: Described | None = None,
    *,
    sketches: tuple[Sketch, Sketch] | None = None,
    wait: bool = False,
) -> Found:
    """All pairs that score `floor` or more: `[T, 2]` rows in rising order, and `[T]` log-odds.

    A pair is a row of `faces` and a row of `others`; with no `others`, two rows i < j of `faces`.
    The results are on the CPU. `sketches` are those of both sides, if the caller has them. With
    `wait`, even a small scan waits for the kernels.
    """
    if isinstance(formula.fused, OffsetTensors):
        curve = formula.fused.constants.cpu()
        min_raw = _compute_min_raw_score(curve, floor)
        pairs, raw = above(RAW_SCORES, faces, min_raw, others, sketches=sketches, wait=wait)
        scores = interpolate(curve, raw)
        (kept,) = (scores >= floor).nonzero(as_tuple=True)
        return pairs.index_select(0, kept), scores.index_select(0, kept)
    a, b = faces, faces if others is None else Described(*others)  # `a is b` means no others

    def run(
        path: ModuleType,
        a: Described,
        b: Described,
        floor: float,
        sketches: tuple[Sketch, Sketch] | None,
    ) -> list[Found]:
        if path.NAME == "numba" and can_sketch(formula, a) and can_sketch(formula, b):
            return _kernels(path).above(formula, a, b, sketches or _sketch_sides(a, b), floor)
        return list(tiled_scan.find_above(path, formula, a, b, floor))

    def check_variant(path: ModuleType) -> None:
        def find_above(first: Tensor, second: Tensor, min_score: float) -> Found:
            parts = run(path, describe(formula, first), describe(formula, second), min_score, None)
            pairs, scores = map(torch.cat, zip(*parts, strict=True))
            return pairs, scores

        self_check.check_above(find_above, formula, a.vectors, b.vectors)

    scan = partial(run, a=a, b=b, floor=floor, sketches=sketches)
    work = len(a.scales) * len(b.scales) // (1 + (a is b))
    wait = wait or work >= FUSED_ABOVE
    parts = _on_path(scan, check_variant, "above", formula, a, b, wait=wait) if work else []
    parts.append((torch.empty(0, 2, dtype=torch.int64, device="cpu"), a.scales[:0].cpu()))
    pairs, scores = map(torch.cat, zip(*parts, strict=True))
    order = (pairs[:, 0] * len(b.scales) + pairs[:, 1]).argsort()
    return pairs[order], scores[order]


def _compute_min_raw_score(curve: Tensor, min_log_odds: float) -> float:
    """A raw score below which `curve` stays under `min_log_odds`, despite float32 rounding."""
    lowered = torch.tensor(min_log_odds - bounds.SLACK, dtype=torch.float64, device="cpu")
    return float(interpolate(curve.flip(0), lowered)) - RAW_SCORE_MARGIN


def iterate_above(
    formula: Formula, faces: Described, min_log_odds: float, others: Described | None = None
) -> Iterator[Found]:
    """Yield the result of `above` block by block, so that memory is bounded if most pairs pass."""
    a, b = faces, faces if others is None else Described(*others)
    row_count, column_count = len(a.scales), len(b.scales)
    is_large = row_count * column_count // (1 + (a is b)) >= FUSED_ABOVE
    sketches = None
    if is_large and a.vectors.is_cpu and can_sketch(formula, a) and can_sketch(formula, b):
        sketches = _sketch_sides(a, b)

    def scan_block(rows: slice, columns: slice) -> Found:
        sides = sketches and (_slice_sketch(sketches[0], rows), _slice_sketch(sketches[1], columns))
        first, second = take(a, rows), take(b, columns)
        pairs, scores = above(formula, first, min_log_odds, second, sketches=sides, wait=is_large)
        pairs[:, 0].mul_(rows.step or 1).add_(rows.start)
        pairs[:, 1] += columns.start
        if a is b and columns.start < rows.stop:
            is_upper = pairs[:, 0] < pairs[:, 1]
            return pairs[is_upper], scores[is_upper]
        return pairs, scores

    height = BLOCK_ROWS_PER_THREAD * (torch.get_num_threads() if a.vectors.is_cpu else 16)
    for row in range(0, row_count, height):
        rows = slice(row, row + height)
        for start in range(row if a is b else 0, column_count, SPARSE_BLOCK_COLUMNS):
            stop = min(start + SPARSE_BLOCK_COLUMNS, column_count)
            width = DENSE_BLOCK_COLUMNS
            if stop - start > width:
                sample, _ = scan_block(slice(row, row + height, SAMPLE_STRIDE), slice(start, stop))
                if len(sample) * SAMPLE_STRIDE < height * width // 8:
                    width = SPARSE_BLOCK_COLUMNS
            for column in range(start, stop, width):
                yield scan_block(rows, slice(column, min(column + width, stop)))


def _sketch_sides(a: Described, b: Described) -> tuple[Sketch, Sketch]:
    second = sketch_of(b)
    return second if a is b else sketch_of(a, second.centre), second


def _slice_sketch(sketch: Sketch, rows: slice) -> Sketch:
    return sketch._replace(levels=sketch.levels[rows], terms=sketch.terms[rows])


@torch.no_grad()
def top(
    formula: Formula,
    probes: Described,
    faces: Described,
    k: int,
    sketch: Sketch | None = None,
    *,
    wait: bool = False,
) -> Found:
    """The `k` best faces for each probe, best first: `[Q, k]` log-odds and `[Q, k]` rows.

    Where there are fewer, the rest have minus infinity and row -1. Faces that are searched often
    can bring their `sketch`, if they and all probes `can_sketch`; then the kernels serve even one,
    once they have compiled. With `wait`, even a small scan waits for them.
    """
    if isinstance(formula.fused, OffsetTensors):
        raw, rows = top(RAW_SCORES, probes, faces, k, sketch, wait=wait)
        return interpolate(formula.fused.constants, raw), rows

    def run(
        path: ModuleType, probes: Described, faces: Described, k: int, sketch: Sketch | None
    ) -> Found:
        sides = (probes, faces) if sketch is None else ()  # looking makes the host wait for a GPU
        screens = path is not reference and 0 < 8 * k <= len(faces.scales)
        screens = screens and probes.vectors.dtype == torch.float32
        if screens and all(can_sketch(formula, side) for side in sides):
            kernels, second = _kernels(path), sketch or sketch_of(faces)
            if path.NAME == "numba":
                sketches = sketch_of(probes, second.centre), second
                scores, rows = kernels.top(formula, probes, faces, sketches, k)
                return best_of(scores, rows, k)
            if k <= kernels.LARGEST_K:
                return kernels.top(formula, probes, faces, second, k)
        return tiled_scan.find_top(path, formula, probes, faces, k)

    sample_k, is_screened = min(max(k, 1), MAX_CHECKED_K), 0 < 8 * k <= len(faces.scales)

    def check_variant(path: ModuleType) -> None:
        def find_top(first: Tensor, second: Tensor) -> Found:
            return run(path, describe(formula, first), describe(formula, second), sample_k, None)

        probe_count = min(max(len(probes.scales), 4), 2 * FEW_PROBES + 1)
        face_count = 8 * sample_k + self_check.ROW_COUNT if is_screened else 7 * sample_k
        self_check.check_top(
            find_top, formula, probes.vectors, faces.vectors, (probe_count, face_count)
        )

    call: tuple = "top", is_screened
    if faces.vectors.is_cuda:
        call += sample_k, len(probes.scales) <= FEW_PROBES
    scan = partial(run, probes=probes, faces=faces, k=k, sketch=sketch)
    work = len(probes.scales) * len(faces.scales)
    wait = work > 0 and (wait or work >= FUSED_TOP * (5 if formula is COSINES else 1))
    return _on_path(
        scan, check_variant, call, formula, probes, faces, wait=wait, if_ready=bool(work and sketch)
    )


def _on_path(
    scan: Callable[[ModuleType], Any],
    check: dispatch.Check,
    call: Hashable,
    formula: Formula,
    a: Described,
    b: Described,
    *,
    wait: bool,
    if_ready: bool = False,
) -> Any:
    device = a.scales.device
    with full_precision(device), as_default(device):
        if (wait or if_ready) and _is_fusable(formula, a) and _is_fusable(formula, b):
            kernel = self_check.get_variant(call, device, formula, a.vectors, b.vectors)
            run = dispatch.fused_or_torch if wait else dispatch.fused_when_ready
            return run(scan, kernel, device, JOB, check)
        return dispatch.in_torch(scan)


def _is_fusable(formula: Formula, faces: Described) -> bool:
    if any(part.dtype != torch.float32 for part in faces[1:]):
        return False
    if formula.fused is None and formula is not RAW_SCORES:
        return formula is COSINES
    return faces.states.shape[1] == formula.state_width  # the kernels check no bounds


def _kernels(path: ModuleType) -> ModuleType:
    return import_module(".scan", path.__package__)
