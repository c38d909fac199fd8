"""The SCRFD detector, run by the insightface package."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.devices import select_cuda_device
from ...core.errors import InputError, SetupError
from ..images.crops import fit_within
from ..runtimes.sessions import REPAIR, open_session
from .base import Face
from .turning import search_turned, sureness

SCRFD_SIDE = 640  # the largest input that SCRFD is run on
DOUBTFUL = 0.7  # the log-odds under which a photo is searched at each quarter turn too
TURN_MARGIN = 0.5  # by which a turned face must then win


def import_insightface(module: str) -> Any:
    """Import part of insightface, or say how to install it."""
    try:
        return import_module(f"insightface.{module}")
    except ImportError as error:
        raise SetupError(
            f"this needs the insightface package ({error}). Run `pip install insightface`. "
            f"{REPAIR} afterwards if you use a GPU."
        ) from error


class Scrfd:
    """A `Detector` from an SCRFD file. insightface takes the photos one at a time."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.device = device
        scrfd = import_insightface("model_zoo.scrfd")
        try:
            session = open_session(path, device)
            # With one session for both input sizes, cuDNN would plan twice for each image.
            self.model = scrfd.SCRFD(str(path), session, static_shape_sessions=True)
        except SetupError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise InputError(f"{path} is not an SCRFD model: {error}") from error
        if not self.model.use_kps:
            raise InputError(f"{path} is not an SCRFD model that gives five landmarks")

    def __call__(self, photos: Sequence[Tensor]) -> list[list[Face]]:
        found = self.search(photos)
        for row, photo in enumerate(photos):
            if (score := sureness(found[row], photo)) < DOUBTFUL:
                (turned,) = search_turned(self.search, [photo], SCRFD_SIDE, [score + TURN_MARGIN])
                found[row] = turned or found[row]
        return found

    def search(self, photos: Sequence[Tensor]) -> list[list[Face]]:
        """The faces in each photo as it lies."""
        return [self._detect(photo) for photo in photos]

    def _detect(self, photo: Tensor) -> list[Face]:
        small, scale = fit_within(photo, SCRFD_SIDE)
        short_side, long_side = sorted(small.shape[1:])
        if short_side * min(map(min, self.model.input_sizes)) <= long_side:
            return []  # insightface would resize the short side to 0 pixels
        bgr = np.ascontiguousarray(small.flip(0).permute(1, 2, 0).cpu().numpy())
        with select_cuda_device(self.device):
            found = zip(*self.model.detect(bgr), strict=True)
        return [Face(box[:4] * np.tile(scale, 2), marks * scale, box[4]) for box, marks in found]
