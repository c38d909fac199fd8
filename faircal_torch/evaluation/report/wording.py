"""How numbers, lists and file names are written for people."""

import math
import re
from collections.abc import Container, Sequence

from ..estimates import Estimate


def number(value: float, digits: int = 2) -> str:
    """Two decimals, or as many as a small value needs to show this many digits."""
    return "n/a" if math.isnan(value) else f"{value:z.{_decimals(value, digits)}f}"


def format_threshold(threshold: float) -> str:
    """All the digits that identify the float: a rounded threshold would give other rates."""
    return repr(threshold).removesuffix(".0")


def interval(estimate: Estimate, digits: int = 2) -> str:
    """The value's interval, or "" if it has none."""
    ends = (number(end, digits) for end in (estimate.low, estimate.high))
    return "" if math.isnan(estimate.low) else " to ".join(ends)


def few_errors(estimate: Estimate, min_errors: int) -> str:
    """Such as `3 errors`, if a rate rests on a handful; else ""."""
    count = estimate.errors
    return f"{count:.0f} error{'s' * (count != 1)}" if count < min_errors else ""


def difference(estimate: Estimate) -> tuple[str, str]:
    """The change from the baseline, and its interval or "". Both are about as fine as the value."""

    def signed(change: float) -> str:
        return f"{change:+z.{min(_decimals(change), _decimals(estimate.value) + 1)}f}"

    if math.isnan(estimate.difference):
        return "n/a", ""
    low, high = estimate.difference_low, estimate.difference_high
    ends = "" if math.isnan(low) else f"{signed(low)} to {signed(high)}"
    return signed(estimate.difference), ends


def listing(words: Sequence[str], most: int = 8) -> str:
    """`a, b and c`, with a count in place of those beyond `most`."""
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def file_name(words: Sequence[str], taken: Container[str]) -> str:
    """A name that is safe on any system and in LaTeX, and is not yet taken."""
    name = stem = "-".join(re.findall("[a-z0-9]+", " ".join(w[:40] for w in words).lower()))
    count = 1
    while name in taken:
        name = f"{stem}-{(count := count + 1)}"
    return name


def _decimals(value: float, digits: int = 2) -> int:
    return (
        max(digits - 1 - math.floor(math.log10(abs(float(f"{value:.{digits}g}")))), 2)
        if abs(value) > 1e-7
        else 2
    )
