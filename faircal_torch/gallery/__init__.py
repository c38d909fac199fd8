"""Searching many enrolled faces for each new one."""

from .gallery import Duplicates, Gallery, Hits

__all__ = ["Duplicates", "Gallery", "Hits"]
