"""Reading a text file, plain or compressed, and the limit on what any file unpacks to."""

import gzip
import zlib
from codecs import BOM_UTF8
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

from ..core.errors import InputError


def read_text(path: Path) -> bytes:
    """A UTF-8 file, plain or gzip, with "\\n" for every kind of line end.

    It stays bytes, which polars reads without a further copy.
    """
    text = _unpack(path) if path.suffix.lower() == ".gz" else path.read_bytes()
    text = text.removeprefix(BOM_UTF8)
    if b"\r" in text:
        text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        if not text.isascii():
            text.decode()
    except UnicodeDecodeError as error:
        line = text.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save the table as CSV UTF-8."
        ) from error
    return text


def escape_surrogates(text: str) -> str:
    """`text` as valid Unicode. Python holds a file name's non-UTF-8 bytes as lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


def _unpack(path: Path) -> bytes:
    unpacked = BytesIO()
    try:
        with gzip.open(path) as file:
            while unpacked.write(file.read(2**20)):
                _check_unpacked_size(path, unpacked.tell())
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated or is not a gzip file: {error}") from error
    return unpacked.getvalue()


def check_zip_size(path: Path) -> None:
    """Refuse an archive that grows far more than real data does, before it fills memory."""
    with ZipFile(path) as archive:
        _check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))


def _check_unpacked_size(path: Path, size: int) -> None:
    if size > max(2**26, 200 * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to over 200 times its size. If it is sound, give it uncompressed."
        )
