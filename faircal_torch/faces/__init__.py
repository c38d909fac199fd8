"""From photos to embeddings: decoding, detection, alignment, backbones and their weights."""

from .backbone import Backbone
from .detectors.base import Detector, Face
from .images.folders import find_photos
from .pipeline import embed, embed_batches
from .preprocess import PRESETS, Preprocess
from .runtimes.sessions import open_session
from .weights import BACKBONES, DEFAULT_BACKBONE

__all__ = [
    "BACKBONES",
    "DEFAULT_BACKBONE",
    "PRESETS",
    "Backbone",
    "Detector",
    "Face",
    "Preprocess",
    "embed",
    "embed_batches",
    "find_photos",
    "open_session",
]
