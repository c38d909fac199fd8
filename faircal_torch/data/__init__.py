"""Embeddings files, and lists of pairs, of images and of scores."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import fork_safety  # noqa: F401 (registers its hooks before any fork)
from .embeddings_file import read_faces, write_faces
from .identities import folder_identities
from .image_list import ImageList, read_images
from .templates import pool_templates

if TYPE_CHECKING:
    from .pair_list import PairList, read_pairs
    from .score_list import ScoreList, read_scores
    from .table_writing import write_table

# These modules import polars, so they load on first use: .npz files must work without it.
_LAZY_MODULES = {
    "PairList": "pair_list",
    "ScoreList": "score_list",
    "read_pairs": "pair_list",
    "read_scores": "score_list",
    "write_table": "table_writing",
}
__all__ = [
    "ImageList",
    "PairList",
    "ScoreList",
    "folder_identities",
    "pool_templates",
    "read_faces",
    "read_images",
    "read_pairs",
    "read_scores",
    "write_faces",
    "write_table",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY_MODULES[name]}", __name__), name)
