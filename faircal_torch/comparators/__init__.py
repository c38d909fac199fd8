"""Published methods to compare the calibrators with. They only fit and score pairs."""

from .adversarial import AGENDA, PASS
from .base import Comparator
from .ftc import FTC
from .normalisation import ASNorm, GroupNorm
from .offsets import FSN, GST
from .oracle import Oracle

__all__ = [
    "AGENDA",
    "COMPARATORS",
    "FSN",
    "FTC",
    "GST",
    "PASS",
    "ASNorm",
    "Comparator",
    "GroupNorm",
    "Oracle",
]

COMPARATORS: dict[str, type[Comparator]] = {
    "oracle": Oracle,
    "gst": GST,
    "fsn": FSN,
    "ftc": FTC,
    "agenda": AGENDA,
    "pass": PASS,
    "groupnorm": GroupNorm,
    "asnorm": ASNorm,
}
