"""One photo, in whatever form, to upright RGB pixels: a uint8 tensor `[3, H, W]`."""

import os
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from ...core.errors import InputError
from ...core.files import StrPath

Encoded = StrPath | bytes
Photo = Encoded | BinaryIO | Image.Image | np.ndarray | Tensor

MAX_PIXELS = 175_000_000  # just under the count that Pillow itself refuses
MAX_BYTES = 2**30
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
JPEG_END = b"\xff\xd9"
# For each EXIF orientation, the `Image.Transpose` that undoes it.
_UPRIGHT = dict(enumerate(map(Image.Transpose, [0, 3, 1, 5, 4, 6, 2]), start=2))


def is_encoded(photo: object) -> bool:
    """Whether `photo` is a file or the bytes of one."""
    return isinstance(photo, str | os.PathLike | bytes)


def is_upload(photo: object) -> bool:
    """Whether `photo` is an open file, a web framework's wrapper of one, or a buffer."""
    return hasattr(photo, "read") or isinstance(photo, bytearray | memoryview)


def upload_bytes(upload: Any) -> bytes:
    """All of an upload, wherever its position is. One that can seek is left as it was."""
    if not hasattr(upload, "read"):
        return bytes(upload)
    file = getattr(upload, "file", upload)  # Starlette's own `read` is a coroutine
    if isinstance(file.read(0), str):
        raise InputError('a photo\'s file must be opened in binary mode: open(path, "rb")')
    if not (hasattr(file, "seekable") and file.seekable()):
        return file.read(MAX_BYTES + 1)
    position, end = file.tell(), file.seek(0, os.SEEK_END)
    file.seek(0)
    data = file.read(min(end, MAX_BYTES + 1))
    file.seek(position)
    return data


def file_bytes(photo: Encoded) -> bytes:
    """The contents of a photo's file."""
    return photo if isinstance(photo, bytes) else Path(photo).read_bytes()


def decode_photo(photo: Encoded) -> Tensor:
    """The pixels of a file. A JPEG that lacks only its end marker is read too."""
    with open_photo(photo) as image:
        try:
            return image_pixels(image)
        except OSError:
            if image.format != "JPEG":
                raise
            # If no part of the picture is missing, filling before the marker changes no pixel.
            ended, filled = (
                image_pixels(open_photo(file_bytes(photo) + filling + JPEG_END))
                for filling in (b"", bytes(range(1, 255)))
            )
            if not torch.equal(ended, filled):
                raise
            return ended


def open_photo(photo: Encoded) -> Image.Image:
    """Read a file's header and check the limits. Nothing is decoded yet."""
    if not isinstance(photo, bytes) and not Path(photo).is_file():
        raise InputError("no such file")
    size = len(photo) if isinstance(photo, bytes) else Path(photo).stat().st_size
    if size > MAX_BYTES:
        raise InputError(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
    too_large = f"the photo is over the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        image = _open(BytesIO(photo) if isinstance(photo, bytes) else photo)
    except UnidentifiedImageError:
        raise InputError(f"not an image in a supported format ({', '.join(FORMATS)})") from None
    except Image.DecompressionBombError:
        raise InputError(too_large) from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise InputError(too_large)
    return image


def _open(file: StrPath | BytesIO) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS[:-1])
    except UnidentifiedImageError:
        header = file.getvalue() if isinstance(file, BytesIO) else np.fromfile(file, "B", 8)
        if bytes(header[4:8]) != b"ftyp":  # the first box of every HEIF file
            raise
    from pillow_heif import register_heif_opener  # slow to import

    register_heif_opener()
    return Image.open(file, formats=FORMATS[-1:])


def image_pixels(image: Image.Image) -> Tensor:
    """The pixels of a PIL image as a viewer shows them. The image is left as it was."""
    is_deep = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    image.load()  # this already turns a TIFF upright, and clears its orientation
    # Not ImageOps.exif_transpose, which also rewrites the metadata and fails if that is damaged.
    with suppress(Exception):  # there is no orientation, or none that can be read
        image = image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    if is_deep:  # Pillow would clip these at 255, not scale them
        return array_pixels((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        return array_pixels(np.asarray(image))
    if image.has_transparency_data:
        return array_pixels(np.asarray(image.convert("RGBA")).transpose(2, 0, 1))
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return torch.from_numpy(np.array(rgb)).permute(2, 0, 1)


def array_pixels(array: np.ndarray | Tensor) -> Tensor:
    """A copy of `[H, W]`, `[H, W, C]` or `[C, H, W]` values in 0..255, with C of 1, 3 or 4."""
    if isinstance(array, np.ndarray):
        pixels = torch.from_numpy(array.astype(np.uint8 if array.dtype == np.uint8 else np.float32))
    else:
        pixels = array.detach().clone()
    if pixels.ndim == 2:
        pixels = pixels[None]
    elif pixels.ndim == 3 and pixels.shape[0] not in (1, 3, 4):
        pixels = pixels.permute(2, 0, 1)
    if pixels.ndim != 3 or pixels.shape[0] not in (1, 3, 4) or not pixels.numel():
        raise InputError(
            "a photo must have the shape [H, W], [H, W, C] or [C, H, W] with 1, 3 or 4 channels, "
            f"not {list(array.shape)}"
        )
    if pixels.dtype != torch.uint8:
        pixels = pixels.float()
        check_range(pixels[None])
    if len(pixels) == 4:  # what is transparent shows white
        colour, alpha = pixels[:3], pixels[3]
        pixels = colour if alpha.min() == 255 else 255 - (255 - colour) * (alpha / 255)
    if pixels.is_floating_point():
        pixels = pixels.round().to(torch.uint8)
    return pixels.expand(3, -1, -1)


def out_of_range(images: Tensor) -> Tensor:
    """`[B]`, true for the images that are not on the scale 0..255, such as those in 0..1."""
    low, high = images.amin((1, 2, 3)), images.amax((1, 2, 3))
    return ~((low > -0.5) & (high < 255.5)) | ((high > 0) & (high <= 1))


def check_range(images: Tensor) -> None:
    """Refuse images on another scale, which would give plausible wrong scores or no face."""
    if (wrong := out_of_range(images)).any():
        low, high = images[wrong][0].detach().aminmax()
        raise InputError(
            f"images must be RGB in 0..255, but one runs from {low:.3g} to {high:.3g}. "
            "Multiply 0..1 values by 255, and leave normalising to the backbone."
        )
