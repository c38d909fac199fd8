"""A batched MTCNN that spends its time on the large faces.

Large faces are cheap to find. So every photo is first searched as a thumbnail, and a finer search
follows only where a face too small for it could still be the main one.
Photos of any shape share a batch, because each is fitted onto the same square canvas.
A photo with no convincing upright face is searched again at each quarter turn.
"""

import math
from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..images.crops import in_parts
from ..runtimes.chunks import Chunked
from .base import Face, prominence
from .canvas import Canvas, patch_grid
from .mtcnn_nets import Net, Network, fuse
from .turning import search_turned, sureness

CANVAS_SIDES = (240, 600, 1500, 3000)
CANVAS_FACE = 48  # the smallest face that a search looks for, in canvas pixels
SMALLEST_FACE = 20  # in the photo's own pixels; no finer search starts below this
PYRAMID_STEP = 0.709
# The probabilities that a candidate needs from pnet, rnet and onet. MTCNN's usual ones come first.
# The small networks drop dim faces that onet is sure of, so a photo with no face gets a second try.
USUAL, DIM = (0.6, 0.7, 0.7), (0.3, 0.3, 0.9)
# The overlaps above which only the better of two candidates goes on to rnet, and to onet.
BEFORE_RNET, BEFORE_ONET = 0.6, 0.5
DOUBTFUL = 5.3  # log-odds: turned faces reach about 5, and 3% of upright ones fall under this
TURN_MARGIN = 1.5  # the log-odds by which a turned face must win, since most photos are upright


class Mtcnn:
    """The default `Detector`. It leaves out faces far smaller than the main one.

    With `tune` its networks run in numba on the CPU, which takes a moment to load.
    """

    def __init__(self, device: torch.device, tune: bool = False) -> None:
        thumbnails, r_patches, o_patches = (8, 32, 4) if device.type == "cpu" else (128, 2048, 256)
        self.canvas_pixels = thumbnails * CANVAS_SIDES[0] ** 2
        nets = [Net(name, device) for name in ("pnet", "rnet", "onet")]
        fused = fuse(nets) if tune and device.type == "cpu" else None
        self.is_fused = fused is not None
        plain: list[Network] = [nets[0], Chunked(nets[1], r_patches), Chunked(nets[2], o_patches)]
        self.pnet, self.rnet, self.onet = fused or plain

    def __call__(self, photos: Sequence[Tensor]) -> list[list[Face]]:
        found: list[list[Face]] = [[] for _ in photos]
        lying = waiting = list(range(len(photos)))  # those not yet turned; those to search finer

        def keep(rows: list[int], results: list[list[Face]]) -> None:
            for row, faces in zip(rows, results, strict=True):
                found[row] = faces or found[row]

        def upright(rows: list[int], side: int, dim: bool = False) -> None:
            keep(rows, self.search([photos[row] for row in rows], side, dim))

        # Turned searches stay one canvas behind, so that they add little to a small upright face.
        for side, turned_side in zip(CANVAS_SIDES, (0, *CANVAS_SIDES[:2], 0), strict=True):
            upright(waiting, side)
            if turned_side:
                scores = {row: sureness(found[row], photos[row]) for row in lying}
                lying = [row for row in lying if scores[row] < DOUBTFUL]
                to_beat = [max(2, scores[row] + TURN_MARGIN) for row in lying]
                search = partial(self.search, side=turned_side)
                turned = search_turned(search, [photos[row] for row in lying], turned_side, to_beat)
                keep(lying, turned)
                lying = [
                    row
                    for row, faces in zip(lying, turned, strict=True)
                    if not faces and _may_hide_a_face(photos[row], found[row], turned_side)
                ]
            waiting = [row for row in waiting if _may_hide_a_face(photos[row], found[row], side)]
        upright([row for row, faces in enumerate(found) if not faces], CANVAS_SIDES[0], dim=True)
        return found

    def search(self, photos: Sequence[Tensor], side: int, dim: bool = False) -> list[list[Face]]:
        """Each photo's upright faces of at least CANVAS_FACE pixels on a canvas of this side.

        With `dim` the photos are brightened, and weaker candidates reach the last network.
        """
        count = max(1, self.canvas_pixels // side**2)
        pnet = self.pnet
        if self.is_fused:  # a part needs no padding then, so a few photos can use all the cores
            count = max(1, min(count, -(-len(photos) // torch.get_num_threads())))
        else:
            pnet = Chunked(pnet, count)
        results = in_parts(
            lambda part: self._faces(Canvas(photos[part], side, brighten=dim), pnet, dim),
            photos,
            count,
        )
        return [faces for part in results for faces in part]

    def _faces(self, canvas: Canvas, pnet: Network, dim: bool) -> list[list[Face]]:
        # Candidates are rows `[B, K, ...]` of log-odds, box corners and, in the end, landmarks.
        needed = DIM if dim else USUAL
        p_threshold, r_threshold, o_threshold = (math.log(p / (1 - p)) for p in needed)
        candidates = _best_of_overlapping(_propose(canvas, pnet), p_threshold, BEFORE_RNET)
        candidates = _refine(canvas, self.rnet, candidates, 24)
        candidates = _best_of_overlapping(candidates, r_threshold, BEFORE_ONET)
        candidates = _refine(canvas, self.onet, candidates, 48)
        candidates = _best_of_overlapping(candidates, o_threshold, 0.5, nested=True)
        # rnet is the less fooled by a face that is upside down, so it has half the last word.
        candidates[..., 0] += _refine(canvas, self.rnet, candidates, 24)[..., 0]
        candidates[..., 0] /= 2

        found = candidates.cpu().double()
        confidences = found[..., 0].sigmoid().tolist()
        places = canvas.to_photos(found[..., 1:].unflatten(2, (-1, 2)).numpy())
        return [
            [Face(at[:2].ravel(), at[2:], sure) for at, sure in zip(*photo, strict=True) if sure]
            for photo in zip(places, confidences, strict=True)
        ]


def _may_hide_a_face(photo: Tensor, faces: list[Face], side: int) -> bool:
    """Whether a face too small for this canvas could be the main one."""
    unseen = CANVAS_FACE * max(photo.shape[1:]) / side
    return unseen > max([SMALLEST_FACE, *(prominence(face, photo) for face in faces)])


@cache
def _pyramid(side: int, device: torch.device) -> tuple[list[Tensor], Tensor]:
    """Each level's `patch_grid`, and all of pnet's windows `[W, 4]`.

    Levels reach past the canvas and end with a window larger than it, for faces that fill it.
    """
    levels, windows = [], []
    window = float(CANVAS_FACE)
    while window < side / PYRAMID_STEP:
        pixel = window / 12
        size = 2 * math.ceil(side / pixel / 2) + 4
        start = (side - size * pixel) / 2
        box = torch.tensor([start, start, side - start, side - start], dtype=torch.float32)
        levels.append(patch_grid(box.to(device)[None, None], size, side))
        offsets = start + 2 * pixel * torch.arange(size // 2 - 5, dtype=torch.float32)
        corners = torch.cartesian_prod(offsets, offsets).flip(1)
        windows.append(torch.cat([corners, corners + window], dim=1))
        window /= PYRAMID_STEP
    return levels, torch.cat(windows).to(device)


def _propose(canvas: Canvas, pnet: Network) -> Tensor:
    """The windows that look most like a face. Their cap bounds the work on a face-like texture."""
    levels, windows = _pyramid(canvas.side, canvas.device)
    outputs = []
    for grid in levels:
        out = pnet(canvas.sample(grid)[:, 0].permute(0, 3, 1, 2))
        # Only adjacent windows overlap by over half, so suppression is a local maximum.
        score = out[:, :1].contiguous()
        out[:, :1] = score.masked_fill(score < F.max_pool2d(score, 3, 1, 1), -math.inf)
        outputs.append(out.flatten(2).mT)
    out = torch.cat(outputs, dim=1)
    chosen = out[..., 0].topk(canvas.side).indices
    return _placed(out.take_along_dim(chosen[..., None], 1), windows[chosen])


def _refine(canvas: Canvas, net: Network, candidates: Tensor, size: int) -> Tensor:
    """What `net` makes of a square about each candidate."""
    squares = _squared(candidates[..., 1:5], 36)
    real = candidates[..., 0].isfinite().nonzero(as_tuple=True)
    outputs = net(canvas.patches(squares, size)[real].permute(0, 3, 1, 2))
    out = outputs.new_zeros(*candidates.shape[:2], outputs.shape[1])
    out[..., 0] = -math.inf
    return _placed(out.index_put_(real, outputs), squares)


def _squared(boxes: Tensor, least: float = 1) -> Tensor:
    low, high = boxes.chunk(2, dim=-1)
    centres, half = (low + high) / 2, (high - low).amax(-1, keepdim=True).clamp(min=least) / 2
    return torch.cat([centres - half, centres + half], dim=-1)


def _placed(out: Tensor, boxes: Tensor) -> Tensor:
    """Candidates from a network's outputs, which count in shares of the `boxes` that it saw."""
    low, size = boxes[..., None, :2], boxes[..., None, 2:] - boxes[..., None, :2]
    moved = boxes + (out[..., 1:5].unflatten(2, (2, 2)) * size).flatten(2)
    landmarks = low + out[..., 5:].unflatten(2, (2, (out.shape[2] - 5) // 2)).mT * size
    return torch.cat([out[..., :1], moved, landmarks.flatten(2)], dim=2)


def _best_of_overlapping(
    candidates: Tensor, threshold: float, overlap: float, *, nested: bool = False
) -> Tensor:
    """The candidates that pass `threshold` and share at most `overlap` with any better one.

    The overlap is a share of the union or, with `nested`, of the smaller box.
    """
    candidates = _best_first(candidates, candidates[..., 0] > threshold)
    low, high = candidates[..., None, 1:3], candidates[..., None, 3:5]
    sides = torch.minimum(high, high.transpose(1, 2)) - torch.maximum(low, low.transpose(1, 2))
    shared = sides[..., 0].clamp(min=0) * sides[..., 1].clamp(min=0)
    areas = shared.diagonal(dim1=1, dim2=2)[..., None]
    whole = torch.minimum(areas, areas.mT) if nested else areas + areas.mT - shared
    return _best_first(candidates, ~(shared > overlap * whole).triu(1).any(1))


def _best_first(candidates: Tensor, kept: Tensor) -> Tensor:
    """The `kept` candidates in order. Photos with fewer are filled up with log-odds of -inf."""
    scores = candidates[..., 0].masked_fill(~kept, -math.inf)
    scores, order = scores.sort(descending=True, stable=True)
    count = max(1, int(scores.isfinite().sum(1).max()))
    candidates = candidates.take_along_dim(order[:, :count, None], 1)
    candidates[..., 0] = scores[:, :count]
    return candidates
