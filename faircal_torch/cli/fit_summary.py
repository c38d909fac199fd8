"""What `fit` and `adapt` print about a calibrator."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..calibrators import Calibrator


def print_summary(cal: "Calibrator") -> None:
    """The facts of the fit, what each rate costs, and the notes."""
    summary = cal.summary()
    rejects, notes = summary.pop("false rejects"), summary.pop("notes")
    for name, value in summary.items():
        print(f"{name}: {value:.4g}" if isinstance(value, float) else f"{name}: {value}")
    if rates := cal.thresholds[0].tolist():
        print(f"lowest rate with a threshold: {rates[0] * 1.005:.3g}")
    for rate, (share, low, high) in rejects.items():
        print(f"false rejects at FPR {rate}: {share:.1%} (95% interval {low:.1%} to {high:.1%})")
    for note in notes:
        print(f"Note: {note}")
    for group in cal.small_groups:
        print(f"  too small: {group}")
