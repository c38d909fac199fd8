"""A backbone and a calibrator as one module: two photos in, a probability out."""

import os
import sys
from pathlib import Path
from typing import TypeGuard

import torch
from torch import Tensor, nn

from .calibrators import Calibrator, CohortCal, load
from .calibrators.pretrained import list_starters, read_matching_starter
from .core.errors import InputError
from .core.origin import Origin
from .faces import DEFAULT_BACKBONE, Backbone
from .faces.pipeline import Photos, embed, name_photos


def load_starter(backbone: str | Origin = DEFAULT_BACKBONE) -> Calibrator:
    """The calibrator that ships for a backbone. It was fitted on FairFace and LFW.

    Args:
        backbone: `"sface"`, `"facenet-webface"`, or the `origin` of a `Backbone` or of `Faces`.

    Example:
        >>> load_starter("facenet-webface").width
        512
    """
    files = list_starters()
    name = backbone.backbone if isinstance(backbone, Origin) else backbone
    if isinstance(backbone, Origin) and (state := read_matching_starter(backbone)):
        return CohortCal.restore(state)  # the same model may come as a file of the user's
    if name in files:
        cal = load(files[name])
        cal.check_backbone(backbone if isinstance(backbone, Origin) else None)
        return cal
    raise InputError(
        f"there is no starter calibrator for {name!r}, only for {' and '.join(files)}. "
        "Make one from a folder of photos with `faircal embed` and `faircal fit`."
    )


class FaceVerifier(nn.Module):
    """The probability that two photos show one person.

    Args:
        backbone: The face model, or the name of one.
        calibrator: A fitted calibrator. One that was fitted on another backbone is refused.
            By default the backbone's starter, whose rates hold for images like its public data.
        detect: False if the images are ready crops. On `[B, 3, H, W]` tensors the module is then
            plain PyTorch, for gradients, `torch.compile` and `torch.export`.

    Example:
        >>> verifier = FaceVerifier("sface")
        >>> verifier("a.jpg", "b.jpg", log_odds=True) >= verifier.calibrator.threshold(
        ...     1e-4, log_odds=True
        ... )
        tensor([True])
    """

    def __init__(
        self,
        backbone: Backbone | str = DEFAULT_BACKBONE,
        calibrator: Calibrator | None = None,
        *,
        detect: bool = True,
    ) -> None:
        super().__init__()
        backbone = Backbone(backbone) if isinstance(backbone, str) else backbone
        if calibrator is None and isinstance(backbone, Backbone):
            calibrator = load_starter(backbone.origin).to(backbone.device)
        if not isinstance(backbone, Backbone) or not isinstance(calibrator, Calibrator):
            raise InputError(
                "FaceVerifier takes a Backbone and a calibrator, "
                f"not {type(backbone).__name__} and {type(calibrator).__name__}"
            )
        self.backbone = backbone
        self.calibrator = calibrator
        self.detect = detect
        self._check_match()
        self.eval()

    def forward(
        self,
        images1: Photos,
        images2: Photos,
        *,
        log_odds: bool = False,
        prior: float | None = None,
    ) -> Tensor:
        """`[B]` probabilities on the calibrator's device, from B photos on each side.

        The photos are any that `embed` takes, in RGB 0..255. A pair with a broken photo or with
        no face is NaN, which is at or above no threshold; a path to no file is an error.
        `log_odds` and `prior` are the calibrator's.
        """
        if not torch.compiler.is_compiling():
            self._check_match()  # either part may have been refitted or reloaded since
        if self.detect or not (_is_batch(images1) and _is_batch(images2)):
            if torch.compiler.is_exporting():
                raise InputError("torch.export needs detect=False and [B, 3, H, W] tensors")
            score = self._score_photos
            # Decoding and detection are not for tracing. `is_compiling` would not do: it is false
            # after a graph break, while the calls below are still traced.
            if "torch._dynamo" in sys.modules:
                score = torch.compiler.disable(score)
            return score(images1, images2, log_odds, prior)
        count = images1.shape[0]
        _check_counts(count, images2.shape[0])
        if images1.shape == images2.shape and images1.device == images2.device:
            both = self.backbone(torch.cat([images1, images2]))  # a small call fills one chunk
            z1, z2 = both[:count], both[count:]
        else:
            z1, z2 = self.backbone(images1), self.backbone(images2)
        return self.calibrator(z1, z2, log_odds=log_odds, prior=prior)

    def _score_photos(
        self, images1: Photos, images2: Photos, log_odds: bool, prior: float | None
    ) -> Tensor:
        first, second = (
            [photo for _, photo in name_photos(side)[0]] for side in (images1, images2)
        )
        _check_counts(len(first), len(second))
        for photo in first + second:
            if isinstance(photo, str | os.PathLike) and not Path(photo).exists():
                raise InputError(f"the photo {photo} does not exist")
        faces = embed(
            self.backbone, first + second, detect=self.detect, progress=False, degraded_count=0
        )
        pairs = torch.arange(len(faces)).view(2, -1).T
        return self.calibrator.score_pairs(faces, pairs, log_odds=log_odds, prior=prior)

    def _check_match(self) -> None:
        self.calibrator.check_backbone(self.backbone.origin)
        if self.calibrator.width != self.backbone.width:
            raise InputError(
                f"the calibrator was fitted on {self.calibrator.width}-d embeddings, but the "
                f"backbone {self.backbone.name!r} gives {self.backbone.width}-d"
            )


def _is_batch(images: object) -> TypeGuard[Tensor]:
    return isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] == 3


def _check_counts(first: int, second: int) -> None:
    if first != second:
        raise InputError(f"images1 has {first} photos and images2 has {second}; they must match")
