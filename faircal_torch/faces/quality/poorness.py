"""`Faces.poorness`: how degraded a face image is, measured from the pixels of its crop.

No measure uses absolute brightness or contrast, which depend on skin tone.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..images.crops import in_parts

_SIDE = 112  # crops are measured at this size, in pixels
_STEP = 2  # of the finite differences, in pixels
# The inner face, without hair and background, and a margin of `_STEP` for the differences.
_ROWS, _COLUMNS = slice(22, 102), slice(20, 92)
_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))
_EPSILON = 1e-6

# Each measure maps linearly to poorness: 0 at the first value and 1 at the second.
_BLUR_RANGE = (0.4, 1.0)
_NOISE_RANGE = (0.2, 0.5)
_FLAT_FRACTION_RANGE = (0.1, 0.6)
_FACE_SIZE_RANGE = (40, 8)  # pixels of the source image


def measure_poorness(crops: Tensor, boxes: np.ndarray) -> np.ndarray:
    """Return `[N]` in 0..1: the worst of blur, noise, flat area and small face size.

    Args:
        crops: float32 `[N, 3, H, W]` in 0..255, with N at least 1.
        boxes: `[N, 4]`, the faces' boxes in their source images.
    """
    part_size = 8 if crops.is_cpu else 256  # on the CPU, a part fits in the cache
    parts = in_parts(lambda part: _measure_pixels(crops[part]), crops, part_size)  # type: ignore[arg-type]
    face_sizes = np.sqrt(np.abs(boxes[:, 2:] - boxes[:, :2]).prod(1))
    measures = np.column_stack([torch.cat(parts).numpy(force=True), face_sizes])
    low, high = np.transpose([_BLUR_RANGE, _NOISE_RANGE, _FLAT_FRACTION_RANGE, _FACE_SIZE_RANGE])
    # Rounding removes the effect of the summation order, which may depend on the batch.
    return ((measures - low) / (high - low)).max(1).clip(0, 1).round(3)


def _measure_pixels(crops: Tensor) -> Tensor:
    """Return `[N, 3]`: blur, noise and flat fraction."""
    gray = crops.round().sum(1, keepdim=True)
    if gray.shape[2:] != (_SIDE, _SIDE):
        gray = F.interpolate(gray, (_SIDE, _SIDE), mode="bilinear", antialias=True)
    gray = gray[:, 0].round().double()  # float64 is unaffected by autocast and TF32
    pixels, fine, coarse = gray[:, _ROWS, _COLUMNS], _smooth_face(gray, 3), _smooth_face(gray, 7)
    # Smoothing removes most of a sharp image's curvature and little of a blurred one's. Motion
    # blur acts along one direction only.
    ratios = [_measure_curvature(coarse, *d) / _measure_curvature(fine, *d) for d in _DIRECTIONS]
    blur = torch.stack(ratios).amax(0)
    noise = (pixels - fine).abs().mean((1, 2)) / (coarse.std((1, 2)) + _EPSILON)
    # Clipping, coarse quantization and drawn occluders leave areas of exactly one value.
    center = _shift_window(pixels, 0, 0)
    is_flat = (center == _shift_window(pixels, 0, 1)) & (center == _shift_window(pixels, 1, 0))
    return torch.stack([blur, noise, is_flat.double().mean((1, 2))], dim=1)


def _smooth_face(gray: Tensor, radius: int) -> Tensor:
    """Return the inner face of `gray` `[N, _SIDE, _SIDE]` after a triangular filter."""
    positions = torch.arange(_SIDE, dtype=gray.dtype, device=gray.device)
    weights = (radius - (positions[:, None] - positions).abs()).relu()
    return weights[_ROWS] @ (gray @ weights[:, _COLUMNS]) / radius**4


def _measure_curvature(images: Tensor, dy: int, dx: int) -> Tensor:
    """Return `[N]`, the norm of the second difference along the direction `(dy, dx)`."""
    difference = _shift_window(images, dy, dx) + _shift_window(images, -dy, -dx)
    return difference.sub_(_shift_window(images, 0, 0), alpha=2).norm(dim=(1, 2)) + _EPSILON


def _shift_window(images: Tensor, dy: int, dx: int) -> Tensor:
    """Return `images` without their margin, shifted by `(dy, dx)` steps of -1, 0 or 1."""
    height, width = (side - 2 * _STEP for side in images.shape[1:])
    return images.narrow(1, _STEP * (1 + dy), height).narrow(2, _STEP * (1 + dx), width)
