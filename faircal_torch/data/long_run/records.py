"""A photo's row on its way from a batch or an earlier file, through the journal, to the new file.

In the journal its embedding and its `PHOTO_FIELDS` are the bytes of one numpy record.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np

from ...core.faces import PHOTO_FIELDS, DegradedCopies, Faces
from ...core.origin import Origin
from .. import npz
from ..embeddings_file import write_embeddings
from .journal import Journal, Row, Setup

DETAILS = np.dtype([(field, dtype, shape) for field, (dtype, shape) in PHOTO_FIELDS.items()])
FIELDS = (*PHOTO_FIELDS, "embeddings")  # in the order of their bytes


def rows_of_batch(faces: Faces, digests: Mapping[str, bytes]) -> Iterator[Row]:
    """The rows of a batch from `embed_batches`."""
    columns = [getattr(faces, field).numpy() for field in FIELDS]
    for name, *values in zip(faces.names, *columns, strict=True):
        yield Row(name, digests[name], _record(values), faces.failed.get(name))


def rows_of_file(path: Path, setup: Setup) -> Iterator[Row]:
    """The rows of an earlier run with this setup. A file without them raises `BadZipFile`."""
    try:
        with ZipFile(path) as archive:
            column = partial(npz.read_rows, archive)
            if not setup.matches(next(column("setup"))):
                return
            failed = dict(zip(column("failed_names"), column("failed_reasons"), strict=True))
            rows = zip(*map(column, ("names", "digests", *FIELDS)), strict=True)
            for name, digest, *values in rows:
                yield Row(str(name), digest.tobytes(), _record(values), failed.get(name))
    # One kind of error, which cannot be mistaken for a failure of the journal.
    except Exception as error:
        raise BadZipFile(path) from error


def write_from_journal(
    path: Path,
    journal: Journal,
    names: list[str],
    setup: Setup,
    origin: Origin,
    degraded: DegradedCopies | None,
) -> tuple[dict[str, str], np.ndarray]:
    """Write these photos' embeddings file. Return why some failed, and the `DETAILS` of all."""
    failed, details, digests = {}, bytearray(), bytearray()
    for row in journal.rows(names):
        details += row.record[: DETAILS.itemsize]
        digests += row.digest
        if row.failure:
            failed[row.name] = row.failure
    records = np.frombuffer(details, DETAILS)
    arrays = {field: records[field] for field in PHOTO_FIELDS}
    arrays["digests"] = np.frombuffer(digests, np.uint8).reshape(len(names), -1)
    arrays["setup"] = np.array(setup.to_json())
    vectors = (
        np.frombuffer(row.record, "f4", offset=DETAILS.itemsize) for row in journal.rows(names)
    )
    write_embeddings(
        path, names, setup.settings["width"], vectors, failed, origin, arrays, degraded
    )
    return failed, records


def _record(values: list[np.ndarray]) -> bytes:
    *details, embedding = values
    return np.array(tuple(details), DETAILS).tobytes() + embedding.tobytes()
