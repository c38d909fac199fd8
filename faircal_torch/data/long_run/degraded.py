"""Reusing the degraded copies in the file of an earlier run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch

from ...core.faces import DegradedCopies
from .. import npz
from ..embeddings_file import DEGRADED_ARRAYS
from .journal import Setup


def read_reusable_copies(
    path: Path, setup: Setup, source_rows: Sequence[int], source_digests: Sequence[bytes]
) -> DegradedCopies | None:
    """Return the copies in `path` if it has this `setup` and each has the same source bytes."""
    # A file that is absent, damaged or has no copies only means that they are made again.
    with suppress(Exception), ZipFile(path) as archive:
        if setup.matches(next(npz.read_rows(archive, "setup"))):
            embeddings, saved_rows, type_ids, digests = (
                np.array(list(npz.read_rows(archive, key))) for key in (*DEGRADED_ARRAYS, "digests")
            )
            if digests[saved_rows].tobytes() == b"".join(source_digests):
                columns = embeddings, np.array(source_rows), type_ids
                return DegradedCopies(*map(torch.from_numpy, columns))
    return None
