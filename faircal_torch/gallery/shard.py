"""The faces of a gallery that one process holds, and the scans that join the processes' results."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.errors import InputError, SetupError
from ..kernels import bounds, scan
from ..kernels.formula import Described, Formula

SKETCHED = 32_768  # faces from which even one probe is worth the fused kernels
SKETCHED_PAIRS = 20_000_000  # of one search, which is worth them in any gallery
BATCH = 1 << 16  # faces that are described, or sent, at once


class Shard:
    """Described faces on one device. If `shared`, every process has one and makes the same calls.

    Rows are numbered over the whole gallery. A shard that is not shared holds them all.
    """

    def __init__(self, formula: Formula, width: int, device: torch.device, *, shared: bool) -> None:
        if shared and not (dist.is_available() and dist.is_initialized()):
            raise SetupError(
                "sharded=True needs a process group: start the program with torchrun, and call "
                "torch.distributed.init_process_group() first"
            )
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
        self.total = 0  # rows in all shards
        self._formula, self._device = formula, device
        self._size = 0
        self._centre: Tensor | None = None  # of the sketch, if there is one
        # Row numbers, the parts of a `Described`, then those of a sketch; with room to grow.
        none = torch.empty(0, width, dtype=torch.float32, device=device)
        self._columns = [none[:, 0].long(), *scan.describe(formula, none)]

    @property
    def _rows(self) -> Tensor:
        return self._columns[0][: self._size]

    @property
    def _faces(self) -> Described:
        return Described(*(column[: self._size] for column in self._columns[1:4]))

    def describe(self, table: Tensor) -> Described:
        """Embeddings as the scan reads them."""
        table = table.to(self._device, torch.float32)
        return scan.describe(self._formula, table, often=self._centre is not None)

    def add(self, table: Tensor) -> None:
        """Take this process's share of new rows. If it fails, none is added."""
        first = (self.rank - self.total) % self.count
        own, end = table[first :: self.count], self._size
        rows = torch.arange(len(own), device=self._device) * self.count + self.total + first
        self._reserve(end + len(own))
        for numbers, batch in zip(rows.split(BATCH), own.split(BATCH), strict=True):
            faces = self.describe(batch)
            if not scan.can_sketch(self._formula, faces):
                self._centre, self._columns = None, self._columns[:4]
            sketch = () if self._centre is None else scan.sketch_of(faces, self._centre)[:2]
            for column, values in zip(self._columns, (numbers, *faces, *sketch), strict=True):
                column[end : end + len(batch)] = values
            end += len(batch)
        self._size, self.total = end, self.total + len(table)

    def keep(self, kept: Tensor) -> None:
        """Drop the rows where `kept` is false, and number the others afresh."""
        kept = kept.to(self._device)
        own = kept[self._rows].nonzero()[:, 0]
        columns = [column.index_select(0, own) for column in self._columns]
        columns[0] = (kept.cumsum(0) - 1)[columns[0]]
        self._columns, self._size, self.total = columns, len(own), int(kept.sum())

    def warm_up(self) -> None:
        """Sketch the faces and compile the kernels, if there are faces enough for that."""
        if sketch := self._sketch(n_probes=1):
            probe = self.describe(self._faces.vectors[:1])
            scan.top(self._formula, probe, self._faces, 1, sketch, wait=True)

    def top(self, probes: Described, k: int) -> scan.Found:
        """`[Q, k]` log-odds and rows of each probe's best faces in the whole gallery."""
        sketch = self._sketch(len(probes.scales))
        scores, places = scan.top(self._formula, probes, self._faces, k, sketch)
        if self.count == 1:
            return scores, places
        rows = self._rows[places.clamp(min=0)].where(places >= 0, -1) if self._size else places
        marks, *parts = zip(
            *self.gather_values(_mark(probes), scores.cpu(), rows.cpu()), strict=True
        )
        if len(set(marks)) > 1:
            raise InputError("every process must search a sharded gallery for the same probes")
        scores, rows = (torch.cat(part, dim=1).to(self._device) for part in parts)
        return scan.best_of(scores, rows, k)

    def iterate_scans(self, min_log_odds: float) -> Iterator[Iterator[scan.Found]]:
        """Yield this process's scans. Over all processes, they cover each pair of rows once.

        A scan yields blocks of the pairs i < j that reach `min_log_odds`, with their log-odds, on
        the CPU. A scan may be abandoned, but every process must exhaust the outer iterator.
        """
        own_rows = self._rows.cpu()

        def scan_rows(rows: Tensor, faces: Described, others: Described | None) -> Iterator[Any]:
            for pairs, scores in scan.iterate_above(self._formula, faces, min_log_odds, others):
                if self.count > 1:
                    pairs = torch.stack([rows[pairs[:, 0]], own_rows[pairs[:, 1]]], dim=1)
                    pairs = pairs.sort(dim=1).values
                yield pairs, scores

        yield scan_rows(own_rows, self._faces, None)
        for rank, rows, vectors in self.batches() if self.count > 1 else ():
            # Of two processes, one compares their faces: each does so for half of the others.
            if rank != self.rank and (rank < self.rank) == (rank + self.rank) % 2:
                yield scan_rows(rows, self.describe(vectors), self._faces)

    def vectors(self, rows: Tensor) -> Tensor:
        """The embeddings of these rows, which must rise, on the CPU of every process."""
        own = torch.isin(self._rows, rows.to(self._device))
        parts = self.gather_values(self._rows[own].cpu(), self._faces.vectors[own].cpu())
        numbers, vectors = map(torch.cat, zip(*parts, strict=True))
        return vectors[numbers.argsort()]

    def batches(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """All faces, a batch at a time and on the CPU: their process, rows and embeddings."""
        for start in range(0, max(size for (size,) in self.gather_values(self._size)), BATCH):
            own = (part[start : start + BATCH] for part in (self._rows, self._faces.vectors))
            batches = self.gather_values(*(part.to("cpu", copy=True) for part in own))
            yield from ((rank, rows, table) for rank, (rows, table) in enumerate(batches))

    def wait(self) -> None:
        """Return once every process is here."""
        self.gather_values()

    def gather_values(self, *values: Any) -> list[Any]:
        """Every process's `values`."""
        everyone = [values] * self.count
        if self.count > 1:
            dist.all_gather_object(everyone, values)
        return everyone

    def _reserve(self, size: int) -> None:
        """Make room ahead, so that adding one face at a time seldom copies the others."""
        if size > len(self._columns[0]):
            self._columns = [
                _with_room(old[: self._size], size + size // 8) for old in self._columns
            ]

    def _sketch(self, n_probes: int) -> bounds.Sketch | None:
        if self._centre is None:
            is_large = self._size >= SKETCHED or self._size * n_probes >= SKETCHED_PAIRS
            if not (is_large and scan.can_sketch(self._formula, self._faces)):
                return None
            *parts, centre = scan.sketch_of(self._faces)
            self._columns += [_with_room(part, len(self._columns[0])) for part in parts]
            self._centre = centre
        levels, terms = (column[: self._size] for column in self._columns[4:])
        return bounds.Sketch(levels, terms, self._centre)


def _with_room(column: Tensor, size: int) -> Tensor:
    with torch.inference_mode(False):  # or it could not be written to later
        longer = torch.empty(size, *column.shape[1:], dtype=column.dtype, device=column.device)
    longer[: len(column)] = column
    return longer


def _mark(probes: Described) -> bytes:
    """Enough of the probes to tell whether two processes were given the same."""
    return probes.vectors[:, :2].cpu().numpy().tobytes()
