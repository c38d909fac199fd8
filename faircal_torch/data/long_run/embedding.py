"""Embedding a folder into a file: resumable, incremental, in flat memory, on one process or many.

Rows go to a journal as they are made, and the file is written from the journal at the end. A row
is reused, from the journal or from an earlier file, only for the same bytes and the same setup.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, compress
from pathlib import Path
from zipfile import BadZipFile

from tqdm import tqdm

from ...core.errors import InputError
from ...core.faces import DegradedCopies, Faces
from ...core.files import StrPath, check_output
from ...core.version import __version__
from ...faces import Backbone
from ...faces.images.decoding import MAX_BYTES
from ...faces.images.folders import list_folder
from ...faces.pipeline import NO_FACE, embed_and_sample, resolve_batch_size
from ...faces.quality.sampling import (
    CropReservoir,
    embed_copies,
    resolve_copy_count,
    select_source_rows,
    stack_copies,
)
from .. import npz
from ..embeddings_file import VERSION, require_npz
from ..insightface_bin import read_bin
from .degraded import read_reusable_copies
from .distributed import Processes
from .journal import Row, Setup, open_journal
from .records import rows_of_batch, rows_of_file, write_from_journal
from .replacing import EMBEDDINGS_FILE, require_little_loss

DIGEST_SIZE = 16
UNREAD = bytes(DIGEST_SIZE)  # the digest of a file that cannot be read, or is too large to be

PhotosByName = Mapping[str, str | bytes]  # by name, a path or a file's bytes


@dataclass(frozen=True)
class Outcome:
    """What `embed_to_file` did.

    Attributes:
        photos: The rows in the file.
        reused: Those that an earlier run had made.
        failed: The reason for each photo with no embedding, by name.
        turned: The degrees anticlockwise that made a photo upright, by name.
        several: The photos with several faces.
        unclear: Those of them in which no face is clearly the main one.
        skipped: The folder's files that were not taken for photos.
    """

    photos: int
    reused: int
    failed: dict[str, str]
    turned: dict[str, int]
    several: list[str]
    unclear: list[str]
    skipped: list[str]


def embed_to_file(
    backbone: Backbone,
    source: StrPath,
    output: StrPath,
    *,
    detect: bool = True,
    batch_size: int | None = None,
    degraded_count: int | None = None,
    force: bool = False,
    model_files: Sequence[Path] = (),
    processes: Processes | None = None,
) -> Outcome | None:
    """Embed a folder of photos, or the crops in an insightface .bin, into an .npz file.

    Args:
        detect, batch_size, degraded_count: As for `embed`. The crops of a .bin skip detection.
        force: Replace an embeddings file from elsewhere, or one that loses most of its rows.
        model_files: Files whose every change must start the work afresh, even a change that the
            backbone's fingerprint does not show.
        processes: The processes that share the work. Its workers return None.

    Example:
        >>> first = embed_to_file(Backbone("sface"), "photos/", "photos.npz")
        >>> embed_to_file(Backbone("sface"), "photos/", "photos.npz").reused == first.photos
        True
    """
    require_npz(output)
    source, output, processes = Path(source), Path(output).resolve(), processes or Processes()
    photos: PhotosByName
    skipped: list[str] = []
    if source.suffix.lower() == ".bin" and not source.is_dir():
        photos, detect = read_bin(source)[0], False
    else:
        names, skipped = list_folder(source)
        photos = {name: f"{source}{os.sep}{name}" for name in names}
    check_output(output, EMBEDDINGS_FILE, source, *model_files)
    if not force:
        require_little_loss(output, photos)
    # Only process 0 decides on the copies, so the others' reservoirs must suit its count.
    degraded_count = processes.broadcast(degraded_count)
    reservoir = CropReservoir(resolve_copy_count(degraded_count, len(photos)))
    batch_size = resolve_batch_size(backbone, batch_size)
    embedder = _Embedder(backbone, photos, detect, batch_size, reservoir, processes)
    setup = _setup(backbone, detect, model_files)
    _require_agreement(processes, setup, photos)
    bar = partial(tqdm, unit="photo", disable=None if processes.is_leader else True)

    hashed = processes.collect(_digests(photos, processes.share(list(photos))))
    if not processes.is_leader:
        # A worker's streams yield nothing here: they run to the leader.
        list(hashed)
        todo: list[int] = processes.broadcast([])
        list(embedder.embed_rows(todo))
        embedder.embed_degraded(processes.broadcast([]), todo)
        return None

    folder = work_folder(output)
    with open_journal(folder, setup) as journal:
        digests = dict(
            bar(chain.from_iterable(hashed), desc="checking", total=len(photos), leave=False)
        )
        # An earlier file that is absent, damaged or not ours only means more work.
        with suppress(BadZipFile):
            journal.add(row for row in rows_of_file(output, setup) if _is_current(row, digests))
        names = list(photos)
        todo = processes.broadcast(
            [row for row, name in enumerate(names) if not _is_current(journal.get(name), digests)]
        )
        reused = len(photos) - len(todo)
        with bar(desc="embedding", total=len(photos), initial=reused) as progress:
            for faces in embedder.embed_rows(todo):
                journal.add(rows_of_batch(faces, digests))
                progress.update(len(faces))
        journal.commit()
        valid_rows = [row for row, entry in enumerate(journal.rows(names)) if not entry.failure]
        source_rows = select_source_rows(valid_rows, degraded_count)
        source_digests = [digests[names[row]] for row in source_rows]
        saved = read_reusable_copies(output, setup, source_rows, source_digests)
        degraded = embedder.embed_degraded(processes.broadcast([] if saved else source_rows), todo)
        failed, details = write_from_journal(
            folder / output.name, journal, names, setup, backbone.origin, saved or degraded
        )
        if failed and not force:
            require_little_loss(output, photos.keys() - failed.keys())
        (folder / output.name).replace(output)
    turned = {names[row]: int(details["turns"][row]) for row in details["turns"].nonzero()[0]}
    several = list(compress(names, details["face_counts"] > 1))
    unclear = list(compress(names, details["unclear"]))
    return Outcome(len(photos), reused, failed, turned, several, unclear, skipped)


@dataclass(frozen=True)
class _Embedder:
    """The work that all processes share. Each calls the same methods; process 0 gets the result."""

    backbone: Backbone
    photos: PhotosByName
    detect: bool
    batch_size: int
    reservoir: CropReservoir
    processes: Processes

    def embed_rows(self, rows: list[int]) -> Iterator[Faces]:
        """Embed the images at `rows`, and keep a sample of their crops."""
        return self.processes.collect(self._embed_partition(rows))

    def embed_degraded(
        self, source_rows: list[int], embedded_rows: list[int]
    ) -> DegradedCopies | None:
        """Embed the copies of `source_rows`. Those not in `embedded_rows` are cropped again."""
        if not source_rows:
            return None
        for _ in self._embed_partition(sorted(set(source_rows).difference(embedded_rows))):
            pass
        copies = embed_copies(self.backbone, self.reservoir.crops, source_rows, self.batch_size)
        return stack_copies(chain.from_iterable(self.processes.collect([list(copies)])))

    def _embed_partition(self, rows: list[int]) -> Iterator[Faces]:
        rows, names = self.processes.share(rows), list(self.photos)
        return embed_and_sample(
            self.backbone,
            {names[row]: self.photos[names[row]] for row in rows},
            rows=rows,
            reservoir=self.reservoir,
            detect=self.detect,
            batch_size=self.batch_size,
        )


def work_folder(output: Path) -> Path:
    """Where the rows of an unfinished run wait."""
    return Path(f"{output.resolve()}.unfinished")


def _setup(backbone: Backbone, detect: bool, model_files: Sequence[Path]) -> Setup:
    settings = {
        "release": __version__,
        "format": VERSION,
        "width": backbone.width,
        "preprocess": backbone.origin.preprocess,
        "detect": detect,
        "runtime": backbone.runtime,
        "device": backbone.device.type,  # a GPU decodes JPEGs a little differently
        "files": [_file_digest(file).hex() for file in model_files],
    }
    return Setup(settings, backbone.origin.fingerprint)


def _require_agreement(processes: Processes, setup: Setup, photos: PhotosByName) -> None:
    names = _digest(os.fsencode("\0".join(photos)))
    leaders_setup, leaders_names = processes.broadcast((setup.to_json(), names))
    if not setup.matches(leaders_setup):
        raise InputError(
            f"process {processes.rank} has another model or other settings than process 0"
        )
    if names != leaders_names:
        raise InputError(f"process {processes.rank} sees other photos in the folder than process 0")


def _digests(photos: PhotosByName, names: list[str]) -> Iterator[list[tuple[str, bytes]]]:
    with ThreadPoolExecutor(8) as pool:
        for chunk in batched(names, npz.CHUNK_ROWS):
            yield list(zip(chunk, pool.map(_digest, map(photos.get, chunk)), strict=True))


def _digest(photo: str | bytes) -> bytes:
    """Contents, since copying and unpacking can change a file and keep its size and date."""
    if isinstance(photo, bytes):
        return hashlib.sha256(photo).digest()[:DIGEST_SIZE]
    with suppress(OSError):
        if (path := Path(photo)).is_file() and path.stat().st_size <= MAX_BYTES:
            return _file_digest(path)
    return UNREAD


def _file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:DIGEST_SIZE]


def _is_current(row: Row | None, digests: Mapping[str, bytes]) -> bool:
    # Other failures may have been the disk's or the network's, and are quick to try again.
    if row is None or row.failure not in (None, NO_FACE):
        return False
    return row.digest == digests.get(row.name) != UNREAD
