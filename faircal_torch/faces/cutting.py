"""From a batch of photos to the crops of their main faces, and what was seen on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.faces import PHOTO_FIELDS
from .backbone import Backbone
from .detectors.base import Face, is_unclear, main_face, turn_of
from .images.crops import aligned_crops, box_crops, resize
from .quality.poorness import measure_poorness


class Cut(NamedTuple):
    """The float32 `crops` `[M, 3, H, W]` of the photos at `rows`, and `PHOTO_FIELDS` for all."""

    rows: list[int]
    crops: Tensor
    fields: dict[str, Any]


@torch.no_grad()
def cut_faces(backbone: Backbone, photos: Sequence[Tensor | None], *, detect: bool) -> Cut:
    """Crop photos, uint8 `[3, H, W]` on the backbone's device or None, as its model expects."""
    read = {row: photo for row, photo in enumerate(photos) if photo is not None}
    if detect:
        found = _detect(backbone, list(read.values()))
    else:
        found = [[Face([0, 0, photo.shape[2], photo.shape[1]])] for photo in read.values()]
    seen = {name: np.zeros((len(photos), *row), kind) for name, (kind, row) in PHOTO_FIELDS.items()}
    seen["boxes"][:] = seen["poorness"][:] = np.nan
    main = {}
    for (row, photo), faces in zip(read.items(), found, strict=True):
        if face := main_face(faces, photo):
            main[row] = face
            seen["face_counts"][row], seen["unclear"][row] = len(faces), is_unclear(faces, photo)
            seen["boxes"][row], seen["turns"][row] = face.box, turn_of(face)

    rows, shape = list(main), backbone.preprocess.shape
    shown = [read[row] for row in rows]
    if not rows:
        crops = torch.empty(0, 3, *shape, device=backbone.device)
    elif not detect:
        crops = torch.stack([resize(photo, shape) for photo in shown]).float()
    elif backbone.preprocess.align == "box":
        crops = box_crops(shown, seen["boxes"][rows], seen["turns"][rows], shape)
    else:
        crops = aligned_crops(shown, np.stack([face.landmarks for face in main.values()]), shape)
    if rows:
        seen["poorness"][rows] = measure_poorness(crops, seen["boxes"][rows])
    return Cut(rows, crops, {name: torch.from_numpy(values) for name, values in seen.items()})


def _detect(backbone: Backbone, photos: list[Tensor]) -> list[list[Face]]:
    if not photos:
        return []
    with torch.autocast(backbone.device.type, enabled=False):
        found = backbone.detector()(photos)
    if len(found) != len(photos):
        raise InputError(
            f"a detector must give a list of faces for each photo: {len(photos)}, not {len(found)}"
        )
    aligned = backbone.preprocess.align != "box"
    return [[_checked(face, aligned) for face in faces] for faces in found]


def _checked(face: Face, aligned: bool) -> Face:
    """`face` in numpy's float64, since a user's detector may give lists or tensors."""
    if not isinstance(face, Face):
        raise InputError(f"a detector must give each face as a Face, not {type(face).__name__}")
    box = _numbers(face.box, (4,), "box")
    if face.landmarks is None and not aligned:
        return Face(box, None, face.confidence)
    landmarks = _numbers(face.landmarks, (5, 2), "landmarks")
    if (landmarks == landmarks[0]).all():
        raise InputError("the detector put all five landmarks of a face on one point")
    return Face(box, landmarks, face.confidence)


def _numbers(values: object, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = np.asarray(values.tolist() if isinstance(values, Tensor) else values, float)
    if array.shape != shape or not np.isfinite(array).all():
        raise InputError(f"the detector's {name} must be finite, of shape {shape}, not {values}")
    return array
