"""Embeddings of degraded image sets, with an optional cache of ordinary embeddings files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from faircal_torch import Backbone, embed, read_faces, write_faces


@dataclass
class CachedEmbedder:
    """Embeds each named set once. Delete `cache_directory` after a change to the sets or models."""

    backbone_name: str
    cache_directory: Path | None = None

    @cached_property
    def backbone(self):
        return Backbone(self.backbone_name)

    def embed_set(self, set_name, directory, names, degrade=None, degraded_count=0):
        """Return the `Faces` of the images `names` under `directory`, after `degrade`."""
        file_name = f"{self.backbone_name}-{set_name}.npz".lower().replace(" ", "-")
        path = self.cache_directory and self.cache_directory / file_name
        if path and path.exists():
            return read_faces(path)
        images = {name: directory / name for name in names}
        if degrade is not None:
            rng = np.random.default_rng(0)
            images = {
                name: degrade(Image.open(source).convert("RGB"), rng)
                for name, source in images.items()
            }
        faces = embed(self.backbone, images, degraded_count=degraded_count)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_faces(faces, path)
        return faces
