"""Listing the photos in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import InputError
from ...core.files import StrPath

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".bmp", ".tif", ".tiff", ".gif", ".jp2", ".j2k", ".jpf", ".jpx", ".pgm", ".ppm", ".pnm"),
)
# Hidden files, and the thumbnails and resource forks that NAS boxes and macOS archives add.
_STRAY_PREFIXES = (".", "@eaDir", "__MACOSX")


def find_photos(folder: StrPath) -> list[str]:
    """The photos at any depth under `folder`, as sorted POSIX paths relative to it.

    Extensions match in any case, links are followed, and hidden or other files are ignored.
    """
    return list_folder(folder)[0]


def list_folder(folder: StrPath) -> tuple[list[str], list[str]]:
    """The names that `find_photos` gives, and those of the other files that are not hidden."""
    if not Path(folder).is_dir():
        raise InputError(f"{folder} is not a folder")
    photos: list[str] = []
    skipped: list[str] = []
    for name in sorted(_walk(Path(folder), "", ())):
        (photos if name.lower().endswith(SUFFIXES) else skipped).append(name)
    if not photos:
        raise InputError(f"{folder} holds no photos ({', '.join(SUFFIXES)})")
    return photos, skipped


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    real = folder.resolve()
    if real in above:  # a link back up the tree
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(_STRAY_PREFIXES):
                continue
            if os.path.isdir(entry):  # noqa: PTH112 (never raises, even for a link to itself)
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
            else:
                yield prefix + entry.name
