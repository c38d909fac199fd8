"""Thresholds for a target false positive rate, from held-out impostor scores."""

import math

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from .impostors import Tail

MIN_ERRORS = 10  # false accepts that a threshold must rest on
RATE_STEP = 1.005  # between neighbouring stored rates
CLEARANCE = 1e-3  # above a rejected log-odds, so that rounding cannot accept its ties


def tabulate(impostors: Tail, *others: Tail) -> Tensor:
    """`[2, R]`: rising false positive rates, and the log-odds threshold of each.

    Args:
        impostors: Out-of-fold scores of impostor pairs, which decide the lowest rate.
        others: These only ever raise a threshold. The final fit's
            scores of its own impostors matter for isotonic and binning maps, which put many pairs
            on one level: its levels are not those of the inner fits.
    """
    count = impostors.count
    if count <= MIN_ERRORS:
        return torch.empty(2, 0)
    steps = math.ceil(math.log(count / MIN_ERRORS, RATE_STEP))
    errors = np.unique(np.geomspace(MIN_ERRORS, count - 1, steps + 1).round())
    rates = torch.from_numpy(errors / count)
    rejected = impostors.at(rates)
    for tail in others:
        rejected = rejected.maximum(tail.at(rates.clamp(min=MIN_ERRORS / tail.count)))
    return torch.stack([rates, rejected + CLEARANCE])


def merge_tables(source: Tensor | None, is_minimum: bool, table: Tensor) -> Tensor:
    """`table` `[2, R]`, extended to the lower rates of the table `source`.

    The added thresholds are the source's, raised by as much as `table` exceeds it at the lowest
    rate of `table`. With `is_minimum`, no threshold is below the source's for the same rate.
    """
    if source is None or not source.shape[1]:
        return table
    source = source.to(table)
    if not table.shape[1]:
        return source
    indices = torch.searchsorted(source[0].contiguous(), table[0].contiguous(), right=True) - 1
    source_thresholds = source[1, indices.clamp(min=0)]
    if is_minimum:
        table = torch.stack([table[0], table[1].maximum(source_thresholds)])
    rates, thresholds = source[:, source[0] * RATE_STEP < table[0, 0]]
    thresholds = thresholds + (table[1, 0] - source_thresholds[0]).clamp(min=0)
    return torch.cat([torch.stack([rates, thresholds]), table], dim=1)


def find(table: Tensor, fpr: float) -> float | None:
    """The log-odds threshold of the largest stored rate that is at most `fpr`, if there is one."""
    within = int((table[0] <= fpr * (1 + 1e-6)).sum())  # the rates are rounded to float32
    return float(table[1, within - 1]) if within else None


def look_up(table: Tensor, fpr: float, n_held_out: int, n_impostors: int) -> float:
    """`find`, or an `InputError` that says why this rate has no threshold."""
    if not 0 < fpr < 1:
        raise InputError(f"fpr must be a rate between 0 and 1, such as 0.001, not {fpr}")
    if (threshold := find(table, fpr)) is not None:
        return threshold
    if fpr * n_held_out >= MIN_ERRORS and n_held_out > MIN_ERRORS:
        raise InputError(
            f"no threshold reaches fpr={fpr:g}: more impostors than that share this calibrator's "
            "highest score. A binning or isotonic map may be too coarse; use the beta map."
        )
    needed = math.ceil(MIN_ERRORS / fpr)
    if n_held_out <= MIN_ERRORS:
        raise InputError(
            f"no threshold can be set: too few people or pairs to hold any out. fpr={fpr:g} needs "
            f"about {needed:,} impostor pairs, among a dozen people or more."
        )
    lowest = min([MIN_ERRORS / n_held_out, *table[0, :1].tolist()]) * RATE_STEP
    held_out = f", of which {n_held_out:,} were held out" if n_held_out < n_impostors else ""
    raise InputError(
        f"fpr={fpr:g} needs about {needed:,} different impostor pairs to test on, and there were "
        f"{n_impostors:,}{held_out}. The lowest rate that is supported is {lowest:.3g}."
    )


def as_probability(log_odds: float) -> float:
    """A threshold as a probability, provided that float32 probabilities can still resolve it."""
    if not -80 < log_odds < 14:
        raise InputError(
            f"this threshold (log-odds {log_odds:.1f}) is too close to 0 or 1 for float32 "
            "probabilities. Pass log_odds=True, both here and when scoring."
        )
    return 1 / (1 + math.exp(-log_odds))
