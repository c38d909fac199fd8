"""What a face detector is, and which of a photo's faces is the main one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

RIVAL_PROMINENCE = 0.8  # as a share of the main face's


class Face(NamedTuple):
    """A detected face, in its photo's pixels. The first pixel spans 0 to 1.

    Attributes:
        box: `[4]`: left, top, right, bottom.
        landmarks: `[5, 2]`: x and y of the eyes, the nose and the mouth's corners, the left
            before the right as seen with the face upright. With `align="box"` it may be None.
        confidence: The probability that this is a face.
    """

    box: Any
    landmarks: Any = None
    confidence: float = 1.0


# From photos, uint8 RGB `[3, H, W]` on the backbone's device, to all the faces of each.
Detector = Callable[[Sequence[Tensor]], Sequence[Sequence[Face]]]


def prominence(face: Face, photo: Tensor) -> float:
    """A face's size in pixels, counted in full at the photo's centre and half in a corner."""
    left, top, right, bottom = face.box
    _, height, width = photo.shape
    off_centre = math.hypot(left + right - width, top + bottom - height) / math.hypot(width, height)
    return math.sqrt(abs((right - left) * (bottom - top))) * (1 - off_centre / 2)


def main_face(faces: Sequence[Face], photo: Tensor) -> Face | None:
    """The most prominent of `faces`."""
    return max(faces, key=lambda face: prominence(face, photo), default=None)


def is_unclear(faces: Sequence[Face], photo: Tensor) -> bool:
    """Whether a second face is so prominent that the photo could be meant to show that one."""
    ranked = sorted(prominence(face, photo) for face in faces)
    return len(ranked) > 1 and ranked[-2] > RIVAL_PROMINENCE * ranked[-1]


def turn_of(face: Face) -> int:
    """The quarter turn, in degrees anticlockwise, that brings the mouth below the eyes."""
    if face.landmarks is None:
        return 0
    eye, other_eye, _, corner, other_corner = face.landmarks
    x, y = (corner[axis] + other_corner[axis] - eye[axis] - other_eye[axis] for axis in (0, 1))
    return round(math.degrees(math.atan2(-x, y)) / 90) % 4 * 90
