"""numpy's .npz, read and written a few rows at a time. numpy itself does only whole arrays."""

import math
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike

CHUNK_ROWS = 1024


def write_rows(
    archive: ZipFile, key: str, shape: tuple[int, ...], dtype: DTypeLike, chunks: Iterable[object]
) -> None:
    """Add an array, given as consecutive chunks of rows."""
    header = {"descr": npy.dtype_to_descr(np.dtype(dtype)), "fortran_order": False, "shape": shape}
    # ZipInfo's fixed default date keeps equal contents equal files.
    with archive.open(ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
        npy.write_array_header_1_0(member, header)
        for chunk in chunks:
            member.write(np.asarray(chunk, dtype).tobytes())


def write_array(archive: ZipFile, key: str, array: np.ndarray) -> None:
    """Add a whole array."""
    write_rows(archive, key, array.shape, array.dtype, [array])


def write_strings(archive: ZipFile, key: str, strings: list[str]) -> None:
    """Add text, which numpy pads to the longest item at four bytes a character."""
    dtype = f"<U{max([1, *map(len, strings)])}"
    write_rows(archive, key, (len(strings),), dtype, batched(strings, CHUNK_ROWS))


def read_rows(archive: ZipFile, key: str) -> Iterator[Any]:
    """Yield each row of an array that `write_rows` wrote; in a flat array, each item."""
    with archive.open(f"{key}.npy") as member:
        npy.read_magic(member)
        shape, fortran_order, dtype = npy.read_array_header_1_0(member)
        if fortran_order:
            raise ValueError(f"{key} is not stored by rows")
        while data := member.read(CHUNK_ROWS * math.prod(shape[1:]) * dtype.itemsize):
            yield from np.frombuffer(data, dtype).reshape(-1, *shape[1:])
