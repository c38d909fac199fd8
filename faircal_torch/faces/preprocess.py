"""What a face model expects of its input. It is stated by the user, never guessed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, cast

import numpy as np

from ..core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Preprocess:
    """The input of a model: `(pixels - mean) / std` of a face crop whose pixels are 0..255.

    Attributes:
        size: The crop's side in pixels, or `(height, width)`.
        mean: One number, or one per channel in the model's channel order, on the 0..255 scale.
        std: Likewise.
        channels: `"rgb"` or `"bgr"`.
        align: `"five-point"` puts eyes, nose and mouth on the ArcFace template; `"box"` takes the
            detector's box with a small margin, as FaceNet does.

    Example:
        >>> Preprocess(size=112, mean=127.5, std=127.5, channels="bgr", align="five-point").shape
        (112, 112)
    """

    size: int | Sequence[int]
    mean: float | Sequence[float]
    std: float | Sequence[float]
    channels: str
    align: str

    def __post_init__(self) -> None:
        size = _numbers("size", self.size, 2)
        if any(side < 1 or side % 1 for side in size):
            raise InputError(f"size must be a positive whole number of pixels, not {self.size!r}")
        object.__setattr__(self, "size", tuple(map(int, size)))
        object.__setattr__(self, "mean", _numbers("mean", self.mean, 3))
        object.__setattr__(self, "std", _numbers("std", self.std, 3))
        object.__setattr__(self, "channels", str(self.channels).lower())
        if np.min(self.std) <= 0:
            raise InputError(f"std must be positive, not {self.std!r}")
        if np.max(self.std) < 1:
            raise InputError(
                f"mean and std apply to pixels in 0..255, but std {self.std!r} is on the 0..1 "
                "scale. Multiply both by 255."
            )
        if self.channels not in ("rgb", "bgr"):
            raise InputError(f"channels must be 'rgb' or 'bgr', not {self.channels!r}")
        if self.align not in ("five-point", "box"):
            raise InputError(f"align must be 'five-point' or 'box', not {self.align!r}")

    @property
    def shape(self) -> tuple[int, int]:
        """The crop's height and width."""
        return cast(tuple[int, int], self.size)

    def as_dict(self) -> dict[str, Any]:
        """The five settings, in a form that JSON gives back unchanged."""
        return {name: np.asarray(getattr(self, name)).tolist() for name in _SETTINGS}


def _numbers(name: str, value: Any, count: int) -> tuple[float, ...]:
    try:
        return tuple(np.broadcast_to(np.asarray_chkfinite(value, float), count).tolist())
    except (TypeError, ValueError):
        raise InputError(f"{name} must be one number or {count}, not {value!r}") from None


_SETTINGS = [field.name for field in fields(Preprocess)]

PRESETS = {
    "arcface": Preprocess(size=112, mean=127.5, std=127.5, channels="rgb", align="five-point"),
    "facenet": Preprocess(size=160, mean=127.5, std=128, channels="rgb", align="box"),
    # For graphs that scale the pixels themselves, as ArcFace models from MXNet also do.
    "sface": Preprocess(size=112, mean=0, std=1, channels="rgb", align="five-point"),
}

Stated = str | Preprocess | Mapping[str, Any] | None


def resolve_preprocess(stated: Stated, known: Preprocess | None, **changes: Any) -> Preprocess:
    """The preprocessing from what the user stated, over what is `known` about the model."""
    if isinstance(stated, str):
        if stated not in PRESETS:
            raise InputError(f"preprocess must be one of {', '.join(PRESETS)}, not {stated!r}")
        stated = PRESETS[stated]
    settings = known.as_dict() if known else {}
    settings |= stated.as_dict() if isinstance(stated, Preprocess) else stated or {}
    settings |= {name: value for name, value in changes.items() if value is not None}
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise InputError(f"preprocess takes {', '.join(_SETTINGS)}, not {', '.join(unknown)}")
    if missing := [name for name in _SETTINGS if name not in settings]:
        raise InputError(
            "the preprocessing of your model must be stated, since a wrong guess gives plausible "
            f"wrong scores. Give a preset as preprocess ({', '.join(PRESETS)}), "
            f"or state {', '.join(missing)}."
        )
    return Preprocess(**settings)
