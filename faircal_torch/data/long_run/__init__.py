"""Embedding a folder into a file: resumable, on one process or many."""

from .embedding import embed_to_file

__all__ = ["embed_to_file"]
