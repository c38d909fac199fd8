"""What made a set of embeddings, so that a calibrator is never used with another backbone."""

import math
from dataclasses import dataclass
from typing import Any

from .errors import InputError

# A fingerprint moves about as far as real embeddings do: under 0.03 for 16-bit or 8-bit weights,
# and about 1.4 from one model to another.
FINGERPRINT_TOLERANCE = 0.1


@dataclass(frozen=True)
class Origin:
    """A backbone's identity, as plain data: `Origin(**dataclasses.asdict(o))` survives JSON.

    Attributes:
        backbone: The model's name. It labels messages and takes no part in the comparison.
        preprocess: The size, scaling, channel order and alignment of the model's input, the
            detector, and the model's output if one was chosen.
        fingerprint: The model's unit-length output on a fixed synthetic image.
    """

    backbone: str
    preprocess: dict[str, Any]
    fingerprint: list[float]

    def require_same(self, other: "Origin") -> None:
        """Raise `InputError` unless `other` is this model with this preprocessing."""
        changed = [
            f"{key} {other.preprocess.get(key)}, not {value}"
            for key, value in self.preprocess.items()
            # An output has a name and a position, so the fingerprint alone tells two apart.
            if other.preprocess.get(key) != value and key != "output"
        ]
        if changed:
            cause = f"its preprocessing differs ({'; '.join(changed)})"
        elif (
            len(self.fingerprint) != len(other.fingerprint)
            or math.dist(self.fingerprint, other.fingerprint) > FINGERPRINT_TOLERANCE
        ):
            cause = "its weights differ"
        else:
            return
        raise InputError(
            f"expected embeddings from the backbone {self.backbone!r} but got {other.backbone!r}: "
            f"{cause}. Use the same backbone, or fit a calibrator for this one."
        )
