"""Reading embeddings in any format, and writing them in ours."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError, SetupError
from ..core.faces import PHOTO_FIELDS, DegradedCopies, Faces
from ..core.files import StrPath, atomic_path
from ..core.origin import Origin
from . import npz
from .embedding_arrays import READERS, as_strings, embeddings_and_names
from .suffixes import TABLE_SUFFIXES
from .text import read_text

VERSION = 3
DEGRADED_ARRAYS = {
    "degraded_embeddings": "embeddings",
    "degraded_source_rows": "source_rows",
    "degraded_type_ids": "type_ids",
}
# The format version that introduced each optional array. In an older file the name is the user's.
OPTIONAL_ARRAYS = {
    **dict.fromkeys(("face_counts", "boxes", "turns", "unclear", "guard"), 2),
    **dict.fromkeys(("poorness", *DEGRADED_ARRAYS), 3),
}
NO_EMBEDDING = "no embedding"


def read_faces(path: StrPath, *, columns: Mapping[str, str] | None = None) -> Faces:
    """Read embeddings from arrays (.npz, .npy, .pt, .safetensors), JSON or a table.

    No file can run code. A file without names takes them from `STEM.names.txt` beside it, one a
    line; failing that, its rows are named "0", "1" and so on.

    Args:
        path: The file.
        columns: The file's own column or array for `name` and `embedding`, where it is unclear.

    Example:
        >>> np.savez("two.npz", embeddings=[[0.6, 0.8], [1.0, 0.0]], names=["a.jpg", "b.jpg"])
        >>> read_faces("two.npz")
        Faces(2 photos, 2-d, 0 failed)
    """
    path = Path(path)
    if path.suffix.lower() not in (suffixes := (*READERS, *TABLE_SUFFIXES)):
        raise InputError(
            f"{path} is not an embeddings file: those end in {', '.join(suffixes)}. "
            "`faircal embed` makes one from photos."
        )
    path.open("rb").close()  # a missing or forbidden file is not a damaged one
    try:
        faces = _check(_read(path, columns or {}))
    except InputError as error:
        raise InputError(f"{error}" if str(path) in str(error) else f"{path}: {error}") from error
    except (ImportError, SetupError):  # neither means a damaged file
        raise
    except MemoryError as error:
        raise InputError(f"{path} is damaged, or too large for the memory: {error}") from error
    # The libraries raise a dozen kinds of error for a damaged file.
    except Exception as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which could run code when loaded. "
                "Save the names as numpy.array(names, dtype=str) and the embeddings as floats."
            ) from error
        raise InputError(f"{path} is truncated or is not a {path.suffix} file: {error}") from error
    if faces.failed:
        faces.embeddings[~faces.found] = torch.nan  # whatever a user's file has there
    return faces


def write_faces(faces: Faces, path: StrPath) -> None:
    """Write an .npz atomically, for its owner alone, with the embeddings in float32.

    Example:
        >>> write_faces(Faces(torch.eye(2), ["a.jpg", "b.jpg"]), "two.npz")
    """
    _check(faces)
    chunks = (rows.float().numpy(force=True) for rows in faces.embeddings.split(npz.CHUNK_ROWS))
    known = {field: getattr(faces, field) for field in (*PHOTO_FIELDS, "guard")}
    arrays = {key: values.numpy(force=True) for key, values in known.items() if values is not None}
    width = faces.embeddings.shape[1]
    write_embeddings(
        path, faces.names, width, chunks, faces.failed, faces.origin, arrays, faces.degraded
    )


def require_npz(path: StrPath) -> None:
    """Refuse an output name that `read_faces` would take for another format."""
    if Path(path).suffix.lower() != ".npz":
        raise InputError(f"embeddings are written as .npz, so {path} must end in that")


def write_embeddings(
    path: StrPath,
    names: list[str],
    width: int,
    chunks: Iterable[np.ndarray],
    failed: dict[str, str],
    origin: Origin | None,
    arrays: Mapping[str, np.ndarray],
    degraded: DegradedCopies | None,
) -> None:
    """Write an embeddings file from chunks of rows, with these further `arrays`."""
    require_npz(path)
    with atomic_path(path, private=True) as scratch, ZipFile(scratch, "w") as archive:
        npz.write_rows(archive, "embeddings", (len(names), width), np.float32, chunks)
        npz.write_strings(archive, "names", names)
        npz.write_strings(archive, "failed_names", list(failed))
        npz.write_strings(archive, "failed_reasons", list(failed.values()))
        npz.write_array(archive, "faircal_version", np.array(VERSION))
        if origin is not None:
            npz.write_array(archive, "origin", np.array(json.dumps(asdict(origin))))
        for key, array in arrays.items():
            npz.write_array(archive, key, array)
        if degraded is not None:
            for key, field in DEGRADED_ARRAYS.items():
                npz.write_array(archive, key, getattr(degraded, field).numpy(force=True))


def _read(path: Path, columns: Mapping[str, str]) -> Faces:
    if path.suffix.lower() not in READERS:
        from .embedding_tables import read_embedding_table  # imports polars

        faces = _named(path, *read_embedding_table(path, columns))
        empty = faces.embeddings.isnan().all(1).tolist()
        faces.failed = dict.fromkeys(compress(faces.names, empty), NO_EMBEDDING)
        return faces
    saved = READERS[path.suffix.lower()](path)
    version = int(saved.get("faircal_version", 0))
    if version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade faircal-torch."
        )
    faces = _named(path, *embeddings_and_names(saved, columns))
    failed, reasons = (as_strings(saved.get(key, [])) for key in ("failed_names", "failed_reasons"))
    faces.failed = dict(zip(failed, reasons or [NO_EMBEDDING] * len(failed), strict=True))
    if version and "origin" in saved:
        faces.origin = Origin(**json.loads(saved["origin"].item()))
    known = {
        key: torch.from_numpy(saved[key])
        for key, first_version in OPTIONAL_ARRAYS.items()
        if version >= first_version and key in saved
    }
    if copies := {field: known.pop(key) for key, field in DEGRADED_ARRAYS.items() if key in known}:
        if missing := [key for key, field in DEGRADED_ARRAYS.items() if field not in copies]:
            raise InputError(f"the degraded copies lack the array {missing[0]!r}")
        faces.degraded = DegradedCopies(**copies)
    return replace(faces, **known)  # type: ignore[arg-type]


def _named(path: Path, embeddings: Tensor, names: list[str] | None) -> Faces:
    if names is None and (sidecar := path.with_suffix(".names.txt")).exists():
        names = read_text(sidecar).decode().rstrip("\n").split("\n")
    elif names is None:
        names = [str(row) for row in range(len(embeddings) if embeddings.ndim else 0)]
    return Faces(embeddings, names)


def _check(faces: Faces) -> Faces:
    if not faces.embeddings.numel():
        raise InputError(f"embeddings must have values, not {tuple(faces.embeddings.shape)}")
    name, count = Counter(faces.names).most_common(1)[0]
    if count > 1:
        raise InputError(f"each photo needs a name of its own, but {count} are {name!r}")
    return faces
