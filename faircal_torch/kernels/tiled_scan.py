"""The scan without int8 screening: one tile of the score matrix at a time, on any backend."""

from collections.abc import Iterator
from itertools import product
from types import ModuleType

import torch
from torch import Tensor

from . import bounds, reference
from .formula import AS_IS, COSINES, RAW_SCORES, Described, Formula, exact_product
from .state_layout import OFFSET_INDEX

TILES = {"cpu": 1 << 19, "cuda": 1 << 25}  # pairs that are scored at once
ENCODED_VALUE_COUNT = 1 << 24  # of the embeddings that `_encode_faces` copies at once

Found = tuple[Tensor, Tensor]


def take(faces: Described, rows: Tensor | slice) -> Described:
    """Some of these faces."""
    return Described(*(part[rows] for part in faces))


def best_of(scores: Tensor, rows: Tensor, k: int) -> Found:
    """The best `k` columns of each probe's scores and rows, in order. Ties go to the lower row."""
    rows, order = rows.sort(dim=1)
    scores, order = scores.gather(1, order).sort(dim=1, descending=True, stable=True)
    scores, rows = scores[:, :k].contiguous(), rows.gather(1, order[:, :k])
    return scores, rows.masked_fill(scores == -torch.inf, -1)


def find_above(
    backend: ModuleType, formula: Formula, a: Described, b: Described, min_score: float
) -> Iterator[Found]:
    """Yield the pairs that reach `min_score`, with their scores. If `a is b`, only those i < j."""
    if formula is COSINES or (formula is RAW_SCORES and backend is reference):
        find = _find_products_above(formula, a, b, min_score)
    else:
        find = _find_scores_above(backend, formula, a, b, min_score)
    for rows, columns, scores in find:
        pairs = torch.stack([rows, columns], 1)
        if a is b:
            (upper,) = (rows < columns).nonzero(as_tuple=True)
            pairs, scores = pairs.index_select(0, upper), scores.index_select(0, upper)
        yield pairs.cpu(), scores.cpu()


def find_top(
    backend: ModuleType, formula: Formula, probes: Described, faces: Described, k: int
) -> Found:
    """`[Q, k]` scores and rows of each probe's best faces, best first."""
    scores = probes.scales.new_full((len(probes.scales), k), -torch.inf)
    rows = torch.full_like(scores, -1, dtype=torch.int64)
    if formula is COSINES:  # a plain product needs no kernel
        backend = reference
    for band, columns in _iterate_tiles(probes, faces, max(k, 1)):
        tile = backend.score_matrix(formula, take(probes, band), take(faces, columns), AS_IS)
        tile.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
        best, indices = tile.topk(min(k, tile.shape[1]))
        both = (
            torch.cat([scores[band], best], 1),
            torch.cat([rows[band], indices + columns.start], 1),
        )
        scores[band], rows[band] = best_of(*both, k)
    return scores, rows


def _iterate_tiles(
    a: Described, b: Described, min_columns: int = 1, *, is_upper: bool = False
) -> Iterator[tuple[slice, slice]]:
    """The rows and columns of each tile. With `is_upper`, they need cover only the pairs i < j."""
    size = TILES.get(a.scales.device.type, TILES["cpu"])
    height = max(1, min(len(a.scales), int((size / 2) ** 0.5), size // min_columns))
    width = max(size // height, min_columns)
    for row in range(0, len(a.scales), height):
        for column in range(row if is_upper else 0, len(b.scales), width):
            yield slice(row, row + height), slice(column, column + width)


def _find_products_above(
    formula: Formula, a: Described, b: Described, min_score: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Rows, columns and scores for `COSINES` or `RAW_SCORES`: one product and one comparison."""
    size = max(1, ENCODED_VALUE_COUNT // a.vectors.shape[1])
    for top, left in product(range(0, len(a.scales), size), range(0, len(b.scales), size)):
        if a is b and left < top:
            continue
        first, second = take(a, slice(top, top + size)), take(b, slice(left, left + size))
        probes = _encode_faces(formula, first, is_probe=True)
        stored = _encode_faces(formula, second, is_probe=False)
        for rows, columns in _iterate_tiles(first, second, is_upper=a is b and left == top):
            i, j, scores = _select_entries(exact_product(probes[rows], stored[columns]), min_score)
            yield i + (top + rows.start), j + (left + columns.start), scores


def _encode_faces(formula: Formula, faces: Described, *, is_probe: bool) -> Tensor:
    """Vectors such that the inner product of a probe's and a stored face's is their score."""
    unit = faces.vectors * faces.scales[:, None]
    if formula is COSINES:
        return unit
    negated = -faces.states[:, OFFSET_INDEX, None].to(unit.dtype)
    ones = torch.ones_like(negated)
    return torch.cat([unit, negated, ones] if is_probe else [unit, ones, negated], dim=1)


def _find_scores_above(
    backend: ModuleType, formula: Formula, a: Described, b: Described, min_score: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Rows, columns and scores for any formula. In torch, a FairCal's cosines are screened."""
    is_screened = backend is reference and bounds.rises(formula, a) and bounds.rises(formula, b)
    if is_screened:
        row_limits = bounds.find_min_cosines(formula, a, min_score)
        column_limits = row_limits if a is b else bounds.find_min_cosines(formula, b, min_score)
    for rows, columns in _iterate_tiles(a, b, is_upper=a is b):
        first, second = take(a, rows), take(b, columns)
        if is_screened:
            unit = first.vectors * first.scales[:, None]
            tile = exact_product(unit, second.vectors).mul_(second.scales)
            limits = torch.minimum(row_limits[rows, None], column_limits[columns])
            i, j, cosines = _select_entries(tile, limits)
            scores = formula.log_odds(cosines, first.states[i], second.states[j])
            is_kept = scores >= min_score
            i, j, scores = i[is_kept], j[is_kept], scores[is_kept]
        else:
            tile = backend.score_matrix(formula, first, second, AS_IS)
            i, j, scores = _select_entries(tile, min_score)
        yield i + rows.start, j + columns.start, scores


def _select_entries(tile: Tensor, limits: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    """The rows, columns and values of the entries of `tile` that reach `limits`."""
    if tile.is_cpu:  # numpy compares, and finds a few entries, several times faster
        is_selected = tile.numpy() >= torch.as_tensor(limits, dtype=tile.dtype).numpy()
        indices = torch.from_numpy(is_selected.ravel().nonzero()[0])
    else:
        indices = (tile >= limits).flatten().nonzero()[:, 0]
    return indices // tile.shape[1], indices % tile.shape[1], tile.take(indices)
