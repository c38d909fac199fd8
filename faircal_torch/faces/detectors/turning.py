"""Finding faces that lie on their side or upside down, with a search for upright ones."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..images.crops import fit_within
from .base import Detector, Face, main_face


def sureness(faces: Sequence[Face], photo: Tensor) -> float:
    """The log-odds of the main face, or 0 if there is none."""
    face = main_face(faces, photo)
    confidence = min(face.confidence, 1 - 1e-9) if face else 0.5
    return float(np.log(confidence / (1 - confidence)))


def search_turned(
    search: Detector, photos: Sequence[Tensor], side: int, to_beat: Sequence[float]
) -> list[list[Face]]:
    """The faces of each photo at its best turn of 90, 180 or 270 degrees, placed in the photo.

    The photos are shrunk to `side` before they are turned. One whose `sureness` does not
    pass its entry in `to_beat` gets no faces.
    """
    shrunk = [fit_within(photo, side) for photo in photos]
    turned = [small.rot90(quarters, (1, 2)) for small, _ in shrunk for quarters in (1, 2, 3)]
    found = search(turned)
    scores = np.reshape(list(map(sureness, found, turned)), (-1, 3))
    chosen = []
    for row, best in enumerate(scores.argmax(1).tolist()):
        faces = found[3 * row + best] if scores[row, best] > to_beat[row] else []
        chosen.append([_turned_back(face, best + 1, *shrunk[row]) for face in faces])
    return chosen


def _turned_back(face: Face, quarters: int, small: Tensor, scale: np.ndarray) -> Face:
    centre = np.array([small.shape[2], small.shape[1]]) / 2
    points = np.vstack([face.box.reshape(2, 2), face.landmarks]) - np.roll(centre, quarters)
    points = (points @ np.linalg.matrix_power([[0, 1], [-1, 0]], quarters) + centre) * scale
    return Face(np.sort(points[:2], axis=0).ravel(), points[2:], face.confidence)
