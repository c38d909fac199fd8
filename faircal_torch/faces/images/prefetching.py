"""Batches of photos, decoded and copied to the device while the batch before them is in use."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import starmap
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...core.errors import InputError
from .decoding import (
    JPEG_END,
    MAX_PIXELS,
    Encoded,
    Photo,
    array_pixels,
    decode_photo,
    image_pixels,
    is_encoded,
    is_upload,
    open_photo,
    upload_bytes,
)

# A batch ends early at this many pixels, so that memory does not depend on the photos' sizes.
BATCH_PIXELS = 100_000_000
LARGEST_JPEG = 64 << 20  # bytes of a file that the GPU decodes
JPEG_START = b"\xff\xd8"


@dataclass
class Loading:
    """A photo on its way in. In the end it has `pixels`, uint8 `[3, H, W]`, or a `failure`."""

    name: str
    source: Encoded | None = None
    pixels: Tensor | None = None
    failure: str | None = None
    area: int = 0
    jpeg: Tensor | None = None  # the file's bytes, when the GPU is to decode them


def load_batches(
    photos: Iterable[tuple[str, Photo]], batch_size: int, device: torch.device
) -> Iterator[list[Loading]]:
    """Yield the named photos in order, in batches, with one further batch under way."""
    codec = _gpu_codec() if device.type == "cuda" else None
    uploader = Uploader(device, codec) if device.type == "cuda" else None
    taken = starmap(partial(_take_for_gpu, codec) if codec else _take, photos)
    decoders = ThreadPoolExecutor(min(torch.get_num_threads(), 16))
    stager = ThreadPoolExecutor(1)

    def stage(batch: list[Loading]) -> list[Loading]:
        list(decoders.map(_decode, [photo for photo in batch if photo.jpeg is None]))
        if uploader:
            uploader(batch)
        return batch

    try:
        staged = (stager.submit(stage, batch) for batch in _batches(taken, batch_size))
        current = next(staged, None)
        while current:
            following = next(staged, None)
            yield current.result()
            current = following
    finally:
        decoders.shutdown(cancel_futures=True)
        stager.shutdown(cancel_futures=True)


def _batches(photos: Iterable[Loading], batch_size: int) -> Iterator[list[Loading]]:
    batch: list[Loading] = []
    area = 0
    for photo in photos:
        if batch and area + photo.area > BATCH_PIXELS:
            yield batch
            batch, area = [], 0
        batch.append(photo)
        area += photo.area
        if len(batch) == batch_size:
            yield batch
            batch, area = [], 0
    if batch:
        yield batch


def _take(name: str, photo: Any) -> Loading:
    """Read a file's header. Photos in memory are copied, since a reader may reuse its buffer."""
    taken = Loading(name)
    photo = upload_bytes(photo) if is_upload(photo) else photo
    if isinstance(photo, np.ndarray | Tensor):
        taken.pixels = array_pixels(photo)
    elif isinstance(photo, Image.Image):
        with _noting_failure(taken):
            taken.pixels = image_pixels(photo)
    elif is_encoded(photo):
        with _noting_failure(taken), open_photo(photo) as image:
            taken.source, taken.area = photo, image.width * image.height
    else:
        raise InputError(
            "a photo must be a path, an open file, bytes, a PIL image, an array or a tensor, "
            f"not {type(photo).__name__}"
        )
    if taken.pixels is not None:
        taken.area = taken.pixels[0].numel()
    return taken


@contextmanager
def _noting_failure(photo: Loading) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many kinds, and none may stop the run
        known = isinstance(error, InputError)
        photo.failure = str(error) if known else f"cannot be decoded: {error}"


def _decode(photo: Loading) -> None:
    if photo.source is not None:
        with _noting_failure(photo):
            photo.pixels = decode_photo(photo.source)


def _gpu_codec() -> ModuleType | None:
    """nvJPEG through torchcodec, where that loads. Otherwise Pillow decodes every photo."""
    try:
        return import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError):
        return None


def _take_for_gpu(codec: ModuleType, name: str, photo: Any) -> Loading:
    """`_take`, but a plain colour JPEG is left for the GPU. Pillow's header parser is too slow."""
    photo = upload_bytes(photo) if is_upload(photo) else photo
    with suppress(OSError, RuntimeError, ValueError):  # `_take` will name the cause
        data = _jpeg_bytes(photo) if is_encoded(photo) else b""
        # nvJPEG takes only YCbCr, and would fill in the rest of a truncated file without a word.
        # Pillow applies an XMP orientation, and torchcodec does not.
        if data.endswith(JPEG_END) and b"Adobe\0" not in data and b"tiff:Orientation" not in data:
            header = codec.get_image_metadata(data)
            area = header.width * header.height
            if (header.format, header.num_channels) == ("jpeg", 3) and area <= MAX_PIXELS:
                jpeg = torch.frombuffer(bytearray(data), dtype=torch.uint8)
                return Loading(name, photo, area=area, jpeg=jpeg)
    return _take(name, photo)


def _jpeg_bytes(photo: Encoded) -> bytes:
    """The contents of a file that starts as a JPEG does and is not vast; otherwise none."""
    if isinstance(photo, bytes):
        return photo
    if not 0 < os.stat(photo).st_size <= LARGEST_JPEG:  # noqa: PTH116 (a Path takes as long again)
        return b""
    with open(photo, "rb") as file:  # noqa: PTH123
        return file.read() if file.peek().startswith(JPEG_START) else b""


class Uploader:
    """Puts batches on a GPU, on a stream of its own so that the copies overlap the model."""

    def __init__(self, device: torch.device, codec: Any) -> None:
        self.device, self.codec = device, codec
        self.consumer = torch.cuda.current_stream(device)
        self.stream = torch.cuda.Stream(device)

    def __call__(self, batch: list[Loading]) -> None:
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            self._decode_jpegs([photo for photo in batch if photo.jpeg is not None])
            for photo in batch:
                # What does not fit stays on the host, and is copied when its turn comes.
                with suppress(torch.OutOfMemoryError):
                    if photo.pixels is not None and photo.pixels.is_cpu:
                        pinned = torch.empty_like(photo.pixels, pin_memory=True).copy_(photo.pixels)
                        photo.pixels = pinned.to(self.device, non_blocking=True)
                        photo.pixels.record_stream(self.consumer)
            self.stream.synchronize()

    def _decode_jpegs(self, photos: list[Loading]) -> None:
        if not photos:
            return
        try:
            decoded = self.codec.decode_jpeg([photo.jpeg for photo in photos], device=self.device)
            for photo, pixels in zip(photos, decoded, strict=True):
                photo.pixels = pixels  # torchcodec has applied the EXIF orientation
                photo.pixels.record_stream(self.consumer)
        except RuntimeError:
            # One bad file fails the whole call. The others must still get the same decoder.
            if len(photos) == 1:
                _decode(photos[0])
            else:
                self._decode_jpegs(photos[: len(photos) // 2])
                self._decode_jpegs(photos[len(photos) // 2 :])
