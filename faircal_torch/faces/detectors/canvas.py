"""Photos of any shape as one batch, from which patches of any size are cut in one step."""

from collections.abc import Sequence
from functools import cache
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..images.crops import fit_within, resize

LEVELS = 5
_STACKED_PIXELS = 4_000_000  # photos of one size are shrunk together, up to this many pixels


class Canvas:
    """Photos centred on grey squares of one `side`, each with copies at a half, a quarter, ...

    A patch is read from the copy nearest its own scale, so bilinear sampling does not alias.
    """

    def __init__(self, photos: Sequence[Tensor], side: int, *, brighten: bool = False) -> None:
        self.side, self.device = side, photos[0].device
        self._corners, self._scales = np.empty((2, len(photos), 1, 1, 2))
        squares = photos[0].new_full((len(photos), side, side, 3), 128).permute(0, 3, 1, 2)
        for (_, height, width), alike in groupby(range(len(photos)), lambda row: photos[row].shape):
            rows, step = list(alike), max(1, _STACKED_PIXELS // (height * width))
            for start in rows[::step]:
                run = slice(start, min(start + step, rows[-1] + 1))
                small, self._scales[run] = fit_within(_stacked(photos[run]), side)
                if brighten:
                    small = small * (255 / small.amax((1, 2, 3), keepdim=True).clamp(min=16))
                top, left = ((side - extent) // 2 for extent in small.shape[2:])
                squares[run, :, top : top + small.shape[2], left : left + small.shape[3]] = small
                self._corners[run] = left, top

        places, (height, width) = _layout(side)
        sheets = squares.new_full((len(photos), height, width, 3), 128).permute(0, 3, 1, 2)
        for left, top, size in places:
            squares = resize(squares, (size, size))
            sheets[..., top : top + size, left : left + size] = squares
        self._sheets = sheets.float().sub_(128)

    def __len__(self) -> int:
        return len(self._sheets)

    def to_photos(self, points: np.ndarray) -> np.ndarray:
        """Points `[B, K, P, 2]` on the canvas, in the pixels of their photos."""
        return (points - self._corners) * self._scales

    def patches(self, boxes: Tensor, size: int) -> Tensor:
        """`[B, K, size, size, 3]` in MTCNN's scaling, from square boxes `[B, K, 4]`."""
        return self.sample(patch_grid(boxes, size, self.side))

    def sample(self, grid: Tensor) -> Tensor:
        """The patches of a `patch_grid`. One made for a single photo serves them all."""
        grids = grid.flatten(1, 2).expand(len(self), -1, -1, -1)
        pixels = F.grid_sample(self._sheets, grids, align_corners=False).add_(0.5).div_(128)
        return pixels.permute(0, 2, 3, 1).contiguous().unflatten(1, grid.shape[1:3])


def patch_grid(boxes: Tensor, size: int, side: int) -> Tensor:
    """`[B, K, size, size, 2]`: where a canvas of this side has the pixels of boxes `[B, K, 4]`."""
    places, extent, limits = _layout_on(side, boxes.device)
    low, step = boxes[..., :2, None], (boxes[..., 2] - boxes[..., 0]) / size
    corner, own_side = places[torch.bucketize(step, limits)][..., None].split([2, 1], dim=2)
    centres = torch.arange(0.5, size, dtype=torch.float32, device=boxes.device)
    at = (low + step[..., None, None] * centres) * (own_side / side)
    at = (at.clamp(min=-0.5).minimum(own_side + 0.5) + corner) * (2 / extent) - 1
    return torch.stack(torch.broadcast_tensors(at[:, :, 0, None], at[:, :, 1, :, None]), dim=-1)


def _layout(side: int) -> tuple[list[tuple[int, int, int]], tuple[int, int]]:
    """Each copy's left, top and size on a sheet, and the sheet's height and width.

    The smaller copies stand in a column beside the first, with grey between them.
    """
    places, top = [(0, 0, side)], 0
    for level in range(1, LEVELS):
        places.append((side + 1, top, side >> level))
        top += (side >> level) + 1
    return places, (side + LEVELS, side + 1 + side // 2)


@cache
def _layout_on(side: int, device: torch.device) -> list[Tensor]:
    """`_layout` as tensors, and the longest step for each copy: 1.5 of its own pixels."""
    places, (height, width) = _layout(side)
    parts = places, [[width], [height]], [1.5 * 2**level for level in range(LEVELS - 1)]
    return [torch.tensor(part, dtype=torch.float32, device=device) for part in parts]


def _stacked(photos: Sequence[Tensor]) -> Tensor:
    if len(photos) == 1:
        return photos[0][None]
    return torch.stack([photo.permute(1, 2, 0) for photo in photos]).permute(0, 3, 1, 2)
