"""Cutting a detected face out of its photo, the way the model was trained."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtimes.cores import on_each_core

# The ArcFace template: eyes, nose and mouth corners in a 112-pixel crop, as x + iy.
TEMPLATE = np.array(
    [
        38.2946 + 51.6963j,
        73.5318 + 51.5014j,
        56.0252 + 71.7366j,
        41.5493 + 92.3655j,
        70.7299 + 92.2041j,
    ]
)
BOX_MARGIN = 7 / 146  # on each side: 14 of FaceNet's 160 pixels are margin
MAX_STEP = 1.5  # photo pixels per crop pixel; past this, bilinear sampling would alias


def in_parts[Result](
    function: Callable[[slice], Result], photos: Sequence[Tensor], count: int
) -> list[Result]:
    """`function` of each run of `count` photos, in order. On the CPU each core takes its own."""
    parts = [slice(start, start + count) for start in range(0, len(photos), count)]
    if parts and photos[0].is_cpu:
        return on_each_core(function, parts)
    return list(map(function, parts))


def resize(photos: Tensor, shape: tuple[int, int]) -> Tensor:
    """Antialiased bilinear resizing of uint8 `[3, H, W]` or `[B, 3, H, W]`, as Pillow does it."""
    if photos.shape[-2:] == shape:
        return photos
    if photos.ndim == 3:
        return resize(photos[None], shape)[0]
    if photos.is_cpu:
        return F.interpolate(photos, shape, mode="bilinear", antialias=True)
    # The CUDA kernel takes no bytes, and its filter must fit in shared memory.
    pixels = photos.float()
    steps = [max(1, old // new // 16) for old, new in zip(photos.shape[2:], shape, strict=True)]
    if max(steps) > 1:
        pixels = F.avg_pool2d(pixels, steps, ceil_mode=True)
    return F.interpolate(pixels, shape, mode="bilinear", antialias=True).round_().to(torch.uint8)


def fit_within(photos: Tensor, side: int) -> tuple[Tensor, np.ndarray]:
    """`resize` to a longer side of `side`, and the old pixels per new one along x and y."""
    size = np.array([photos.shape[-1], photos.shape[-2]])
    width, height = np.maximum(1, np.rint(size * side / size.max())).astype(int).tolist()
    return resize(photos, (height, width)), size / (width, height)


def box_crops(
    photos: Sequence[Tensor], boxes: np.ndarray, turns: np.ndarray, shape: tuple[int, int]
) -> Tensor:
    """Float32 crops `[N, 3, H, W]` of boxes `[N, 4]` with a small margin, turned anticlockwise."""
    margins = BOX_MARGIN * (boxes[:, 2:] - boxes[:, :2])
    low, high = _within(photos, boxes[:, :2] - margins, boxes[:, 2:] + margins)
    sides = np.array(shape[::-1])
    sizes = np.minimum(high - low, np.where(turns[:, None] % 180, sides[::-1], sides))
    across = 1j ** (turns // 90)  # where the crop's rows run in the photo
    axes = sizes[:, :, None] * _as_xy(np.stack([across, 1j * across], axis=1)).mT / sides
    starts = sizes / 2 - axes @ (sides - 1) / 2
    return _sample(photos, low, high, sizes, axes, starts, shape, max(shape), inside=True)


def aligned_crops(
    photos: Sequence[Tensor], landmarks: np.ndarray, shape: tuple[int, int]
) -> Tensor:
    """Float32 crops `[N, 3, H, W]` that put the landmarks `[N, 5, 2]` on the template."""
    # As complex numbers a similarity transform is z -> step * z + shift, fitted by least squares.
    height, width = shape
    template = TEMPLATE * height / 112 + (width - height) / 2
    found = landmarks[..., 0] + 1j * landmarks[..., 1]
    spread = found - found.mean(1, keepdims=True)
    step = np.vecdot(spread, spread) / np.vecdot(spread, template - template.mean())
    shift = found.mean(1) - step * template.mean()

    corners = _as_xy(step[:, None] * [0, width, 1j * height, width + 1j * height] + shift[:, None])
    reach = abs(step)[:, None] + 2
    low, high = _within(photos, corners.min(1) - reach, corners.max(1) + reach)
    shrinking = np.minimum(1, MAX_STEP / abs(step))[:, None]
    sizes = np.maximum(1, np.rint((high - low) * shrinking)).astype(int)
    scales = sizes / (high - low)
    axes = scales[:, :, None] * _as_xy(np.stack([step, 1j * step], axis=1)).mT
    starts = scales * (_as_xy(shift) + 0.5 - low)  # the template counts from a pixel's centre
    tile = math.ceil(MAX_STEP * math.hypot(*shape)) + 10
    return _sample(photos, low, high, sizes, axes, starts, shape, tile, inside=False)


def _as_xy(points: np.ndarray) -> np.ndarray:
    return np.stack([points.real, points.imag], axis=-1)


def _within(
    photos: Sequence[Tensor], low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Corners `[N, 2]` as whole pixels inside their photos, at least one pixel apart."""
    sizes = np.array([(photo.shape[2], photo.shape[1]) for photo in photos])
    low = np.clip(low, 0, sizes - 1).astype(int)
    return low, np.clip(high, low + 1, sizes).astype(int)


def _sample(
    photos: Sequence[Tensor],
    low: np.ndarray,
    high: np.ndarray,
    sizes: np.ndarray,
    axes: np.ndarray,
    starts: np.ndarray,
    shape: tuple[int, int],
    tile: int,
    *,
    inside: bool,
) -> Tensor:
    """Copy each photo's region to a black tile, shrunk to its size, then sample all tiles at once.

    A crop's pixel (x, y) is read at `axes @ (x, y) + starts`, and with `inside` within the region.
    """
    places = np.hstack([low, high, sizes]).tolist()
    # grid_sample spans -1 to 1.
    terms = np.dstack([axes, starts - tile / 2, sizes - 0.5 - tile / 2]) * (2 / tile)
    sent = torch.from_numpy(terms).to(photos[0].device, torch.float32)
    y, x = (torch.arange(side, dtype=torch.float32, device=sent.device) for side in shape)

    def sample(part: slice) -> Tensor:
        tiles = photos[0].new_zeros(len(places[part]), tile, tile, 3).permute(0, 3, 1, 2)
        for row, (left, top, right, bottom, width, height) in enumerate(places[part]):
            region = photos[part.start + row][:, top:bottom, left:right]
            tiles[row, :, :height, :width] = resize(region, (height, width))
        across, down, start, last = sent[part, :, None, None].unbind(-1)
        grid = x * across + (y[:, None] * down + start)
        if inside:
            grid = grid.clamp_(min=1 / tile - 1).minimum(last)
        return F.grid_sample(tiles.float(), grid.permute(0, 2, 3, 1), align_corners=False)

    return torch.cat(in_parts(sample, photos, 4 if sent.is_cpu else 256))
