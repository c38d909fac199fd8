"""The seeds that every random generator in use accepts."""

from numbers import Integral
from typing import Any

from .errors import InputError


def as_seed(seed: Any) -> int:
    """`seed` as an int, or `InputError` if torch or numpy would refuse it."""
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise InputError(f"seed must be a whole number from 0 to 2**64 - 1, not {seed!r}")
    return int(seed)
