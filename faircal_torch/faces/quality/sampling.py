"""Sampling the crops of a run, and embedding degraded copies of them."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from numbers import Integral
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.errors import InputError
from ...core.faces import DegradedCopies
from ..backbone import Backbone
from .degradations import DegradedCrop, degrade_crop

DEFAULT_COPY_COUNT = 1250  # under 15% of the CPU time of 10,000 images, even without detection
MIN_FACE_COUNT = 200  # by default, a smaller run is not a calibration set and gets no copies
MAX_COPIES_PER_FACE = 3
_FIBONACCI_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 divided by the golden ratio


class EmbeddedCopy(NamedTuple):
    """One row of `DegradedCopies`. Copies sort by their unique `copy_index`."""

    copy_index: int
    embedding: np.ndarray
    source_row: int
    type_id: int


def resolve_copy_count(degraded_count: int | None, face_count: int | None) -> int:
    """Return the number of copies for a run of `face_count` faces; if that is None, the maximum."""
    if degraded_count is not None:
        is_integer = isinstance(degraded_count, Integral) and not isinstance(degraded_count, bool)
        if not is_integer or degraded_count < 0:
            raise InputError(
                f"degraded_count must be a non-negative integer or None, not {degraded_count!r}"
            )
        return int(degraded_count)
    if face_count is None:
        return DEFAULT_COPY_COUNT
    if face_count < MIN_FACE_COUNT:
        return 0
    return min(DEFAULT_COPY_COUNT, MAX_COPIES_PER_FACE * face_count)


def select_source_rows(valid_rows: Sequence[int], degraded_count: int | None) -> list[int]:
    """Return the source row of each copy. A row repeats only once all `valid_rows` are used."""
    copy_count = resolve_copy_count(degraded_count, len(valid_rows))
    rows = sorted(heapq.nlargest(copy_count, valid_rows, key=_compute_priority))
    return [rows[index % len(rows)] for index in range(copy_count)] if rows else []


def _compute_priority(row: int) -> int:
    """Fibonacci hashing: the rows of highest priority are evenly spread over a run of any size."""
    return row * _FIBONACCI_MULTIPLIER % 2**64


class CropReservoir:
    """The crops of the `capacity` rows of highest priority, whatever their order of arrival.

    It therefore holds every row that it was offered and that `select_source_rows` returns.

    Attributes:
        crops: uint8 `[H, W, 3]` by row of the run.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.crops: dict[int, np.ndarray] = {}
        self._heap: list[tuple[int, int]] = []

    def add_crops(self, crops: Tensor, indices: Mapping[int, int]) -> None:
        """Offer float32 `crops` `[M, 3, H, W]`. `indices` maps rows of the run to their indices."""
        for row in indices:
            heapq.heappush(self._heap, (_compute_priority(row), row))
        evicted = {heapq.heappop(self._heap)[1] for _ in range(len(self._heap) - self.capacity)}
        for row in evicted:
            self.crops.pop(row, None)
        if rows := [row for row in indices if row not in evicted]:
            selected = crops[[indices[row] for row in rows]].round_().byte()
            # Copies, since a view would keep the whole batch in memory.
            pixels = map(np.ascontiguousarray, selected.cpu().contiguous().permute(0, 2, 3, 1))
            self.crops.update(zip(rows, pixels, strict=True))


def embed_copies(
    backbone: Backbone, crops: Mapping[int, np.ndarray], source_rows: Sequence[int], batch_size: int
) -> Iterator[EmbeddedCopy]:
    """Yield the copies whose entry of `source_rows` is in `crops`, less those that embed as NaN."""

    def degrade_source(copy_index: int) -> DegradedCrop:
        return degrade_crop(crops[source_rows[copy_index]], copy_index)

    batches = list(batched((i for i, row in enumerate(source_rows) if row in crops), batch_size))
    with ThreadPoolExecutor(min(torch.get_num_threads(), 16)) as pool:
        # `map` submits at once, so the next batch is degraded while the model runs on this one.
        submitted = (pool.map(degrade_source, batch) for batch in batches)
        pending = next(submitted, iter(()))
        for batch in batches:
            copies, pending = list(pending), next(submitted, iter(()))
            pixels = torch.from_numpy(np.stack([copy.pixels for copy in copies]))
            inputs = pixels.to(backbone.device).permute(0, 3, 1, 2).float()
            embeddings = backbone.embed_crops(inputs).cpu().numpy()
            for index, copy, embedding in zip(batch, copies, embeddings, strict=True):
                if np.linalg.norm(embedding) > 0.5:
                    yield EmbeddedCopy(index, embedding, source_rows[index], copy.type_id)


def stack_copies(copies: Iterable[EmbeddedCopy]) -> DegradedCopies | None:
    """Return `copies` in the order of their indices, or None if there are none."""
    if not (ordered := sorted(copies)):
        return None
    _, *columns = zip(*ordered, strict=True)
    return DegradedCopies(*(torch.from_numpy(np.array(column)) for column in columns))
