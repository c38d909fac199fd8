"""CohortCal: the cosine, minus one learned offset per face."""

from .calibrator import CohortCal

__all__ = ["CohortCal"]
