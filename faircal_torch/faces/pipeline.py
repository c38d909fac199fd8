"""Photos to embeddings, as a stream of batches."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ..core.errors import InputError
from ..core.faces import PHOTO_FIELDS, Faces
from .backbone import Backbone
from .cutting import Cut, cut_faces
from .images.decoding import Photo, is_encoded, is_upload
from .images.folders import find_photos, list_folder
from .images.prefetching import Loading, load_batches
from .quality.sampling import (
    CropReservoir,
    embed_copies,
    resolve_copy_count,
    select_source_rows,
    stack_copies,
)
from .runtimes.chunks import halved

Photos = Photo | Iterable[Photo] | Mapping[str, Photo]

NO_FACE = "no face found"


def embed(
    backbone: Backbone,
    photos: Photos,
    *,
    detect: bool = True,
    batch_size: int | None = None,
    progress: bool | None = None,
    degraded_count: int | None = None,
) -> Faces:
    """Embed the main face of each photo, on the backbone's device.

    Args:
        backbone: The face model.
        photos: A folder, one photo, any iterable of photos, or a mapping of names to photos.
            A photo is a path, an open file or its bytes, a PIL image, or an array or tensor of RGB
            values in 0..255, `[H, W, C]` or `[C, H, W]`. Sizes may differ.
        detect: False if the photos are ready crops, which are then only resized.
        batch_size: The photos in one step; by default 64, or 256 on a GPU. No result depends on it.
        progress: Whether to show a progress bar; by default only on a terminal.
        degraded_count: The number of degraded copies of these crops to embed for calibration, in
            `.degraded`. By default 3 per face up to 1,250, and none for fewer than 200 faces.

    Returns:
        One row per photo, in order: unit-length float32 on the CPU, or NaN for a photo that is
        broken or has no face, with the reason in `.failed`. A photo's name is its path (relative
        to the folder, if one was given), its key, or else its position. `Faces` lists what else is
        recorded.

    Example:
        >>> faces = embed(Backbone("sface"), "photos/")
        >>> faces.embeddings.shape[1], faces.failed
        (128, {})
    """
    batch_size = resolve_batch_size(_checked(backbone), batch_size)
    named, total = name_photos(photos)
    reservoir = CropReservoir(resolve_copy_count(degraded_count, total))
    batches = _stream(backbone, named, total, detect, batch_size, progress)
    faces = join_batches(backbone, _sample_crops(batches, count(), reservoir))
    if isinstance(photos, str | os.PathLike) and Path(photos).is_dir():
        faces.skipped = list_folder(photos)[1]
    valid_rows = faces.embeddings[:, 0].isfinite().nonzero()[:, 0].tolist()
    if source_rows := select_source_rows(valid_rows, degraded_count):
        copies = embed_copies(backbone, reservoir.crops, source_rows, batch_size)
        faces.degraded = stack_copies(copies)
    return faces


def join_batches(backbone: Backbone, batches: Iterable[Faces]) -> Faces:
    """The batches of `embed_batches` as one `Faces`."""
    # One growing buffer: thousands of small tensors would pin the freed memory between them.
    columns = {"embeddings": (np.float32, (backbone.width,))} | PHOTO_FIELDS
    buffers = {name: bytearray() for name in columns}
    names, failed = [], dict[str, str]()
    for batch in batches:
        for name, buffer in buffers.items():
            buffer += getattr(batch, name).numpy().tobytes()
        names += batch.names
        failed |= batch.failed
    tensors: dict[str, Any] = {
        name: torch.from_numpy(np.frombuffer(buffers[name], dtype).reshape(-1, *row))
        for name, (dtype, row) in columns.items()
    }
    return Faces(names=names, failed=failed, origin=backbone.origin, **tensors)


def embed_batches(
    backbone: Backbone,
    photos: Photos,
    *,
    detect: bool = True,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Iterator[Faces]:
    """`embed`, yielding consecutive batches in order. Memory does not grow with their number.

    The batches have no degraded copies.
    """
    batch_size = resolve_batch_size(_checked(backbone), batch_size)
    for faces, _ in _stream(backbone, *name_photos(photos), detect, batch_size, progress):
        yield faces


def embed_and_sample(
    backbone: Backbone,
    photos: Photos,
    *,
    rows: Iterable[int],
    reservoir: CropReservoir,
    detect: bool,
    batch_size: int,
) -> Iterator[Faces]:
    """`embed_batches` of the images at `rows` of a larger run; their crops go to `reservoir`."""
    batches = _stream(backbone, *name_photos(photos), detect, batch_size, progress=False)
    return _sample_crops(batches, iter(rows), reservoir)


def resolve_batch_size(backbone: Backbone, batch_size: int | None) -> int:
    """Return `batch_size`, or the default for the backbone's device if it is None."""
    if batch_size is None:
        return 64 if backbone.device.type == "cpu" else 256
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")
    return batch_size


def _sample_crops(
    batches: Iterable[tuple[Faces, Cut]], rows: Iterator[int], reservoir: CropReservoir
) -> Iterator[Faces]:
    for faces, cut in batches:
        if reservoir.capacity:
            run_rows = list(islice(rows, len(faces)))
            is_valid = faces.embeddings[:, 0].isfinite().tolist()
            indices = {run_rows[row]: index for index, row in enumerate(cut.rows) if is_valid[row]}
            reservoir.add_crops(cut.crops, indices)
        yield faces


def _checked(backbone: Backbone) -> Backbone:
    if not isinstance(backbone, Backbone):
        raise InputError(f"wrap the {type(backbone).__name__} first: Backbone(model, ...)")
    return backbone


def _stream(
    backbone: Backbone,
    named: Iterable[tuple[str, Photo]],
    total: int | None,
    detect: bool,
    batch_size: int,
    progress: bool | None,
) -> Iterator[tuple[Faces, Cut]]:
    hidden = None if progress is None else not progress
    step = batch_size
    with tqdm(total=total, unit="photo", disable=hidden, delay=0 if progress else 1) as bar:
        for waiting in load_batches(named, batch_size, backbone.device):
            while waiting:
                try:
                    faces, cut = _embed_batch(backbone, waiting[:step], detect)
                except torch.OutOfMemoryError:
                    step = halved(min(step, len(waiting)))
                    continue
                del waiting[:step]
                bar.update(len(faces))
                yield faces, cut


def name_photos(photos: Any) -> tuple[Iterable[tuple[str, Photo]], int | None]:
    """Whatever `embed` takes as pairs of name and photo, and their number if it is known."""
    if isinstance(photos, str | os.PathLike):
        if Path(photos).is_dir():
            names = find_photos(photos)
            return ((name, Path(photos, name)) for name in names), len(names)
        if not Path(photos).exists():
            raise InputError(f"{photos} does not exist")
    if isinstance(photos, Mapping):
        return ((str(name), photo) for name, photo in photos.items()), len(photos)
    is_array = isinstance(photos, Tensor) or (
        isinstance(photos, np.ndarray) and photos.dtype.kind in "biuf"
    )
    is_file = is_encoded(photos) or is_upload(photos)
    if is_file or isinstance(photos, Image.Image) or (is_array and photos.ndim < 4):
        photos = [photos]
    if not isinstance(photos, Iterable):
        raise InputError(f"photos must be a folder or photos, not {type(photos).__name__}")
    named = (
        (os.fspath(photo) if isinstance(photo, str | os.PathLike) else str(row), photo)
        for row, photo in enumerate(photos)
    )
    return named, len(photos) if isinstance(photos, Sized) else None


def _embed_batch(backbone: Backbone, batch: list[Loading], detect: bool) -> tuple[Faces, Cut]:
    photos = [
        photo.pixels if photo.pixels is None else photo.pixels.to(backbone.device)
        for photo in batch
    ]
    cut = cut_faces(backbone, photos, detect=detect)
    embeddings = torch.full((len(batch), backbone.width), torch.nan, dtype=torch.float32)
    embeddings[cut.rows] = backbone.embed_crops(cut.crops).cpu()
    unusable = ~(embeddings.norm(dim=1) > 0.5)
    embeddings[unusable] = torch.nan
    failed = {}
    for row in unusable.nonzero()[:, 0].tolist():
        cause = "the model gave a NaN or zero embedding" if row in cut.rows else NO_FACE
        failed[batch[row].name] = batch[row].failure or cause
    names = [photo.name for photo in batch]
    return Faces(embeddings, names, failed, backbone.origin, **cut.fields), cut
