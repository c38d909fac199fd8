"""Templates: one embedding from several photos of a person."""

from typing import Any

import torch
from torch import Tensor

from ..core.checks import ArrayLike, as_embeddings, as_tensor
from ..core.faces import Faces
from ..core.labels import Labels, encode_labels, require_labels
from .identities import folder_identities

_CHUNK_ROWS = 4096


def pool_templates(faces: Faces | ArrayLike, templates: Any = None, media: Any = None) -> Faces:
    """Pool the photos of each template into one unit-length embedding, as IJB-B and IJB-C do.

    A template is the mean over its media of each medium's mean embedding, so that a long video
    counts as much as one still. Failed photos are left out; a template with no other has failed.
    To fit a calibrator on templates, pool two or more per person: one gives no genuine pair.

    Args:
        faces: The photos' embeddings, `[N, D]`.
        templates: The template of each photo, `[N]`. By default, the photo's folder.
        media: The video or still that each photo comes from, `[N]`. By default each is a still.

    Returns:
        One row per template, named by its label, in the order of first appearance.

    Example:
        >>> pool_templates(torch.eye(3), ["Ann", "Ann", "Bo"]).names
        ['Ann', 'Bo']
    """
    if not isinstance(faces, Faces):
        table = as_tensor(faces, "faces")
        table = as_embeddings(table if table.is_floating_point() else table.float(), "faces")
        faces = Faces(table, [str(row) for row in range(len(table))])
    if templates is None:
        templates = folder_identities(faces.names)
    rows = torch.arange(len(faces))
    templates, media = (
        require_labels(encode_labels(labels), name, len(faces), "photo")
        for name, labels in (("templates", templates), ("media", rows if media is None else media))
    )
    return pool_rows(faces, rows, templates, media.codes)


def pool_rows(faces: Faces, rows: Tensor, labels: Labels, media: Tensor) -> Faces:
    """Pool the `[M]` `rows` of `faces`, given each one's template label and media code."""
    found, names = faces.found[rows], labels.names
    rows, templates, media = rows[found], labels.codes[found], media[found]
    _, medium, sizes = (media * len(names) + templates).unique(
        return_inverse=True, return_counts=True
    )
    # The mean over media differs from this sum by a factor that normalising removes.
    weights = 1 / sizes[medium, None]
    device = faces.embeddings.device
    sums = torch.zeros(len(names), faces.embeddings.shape[1], device=device)
    for chunk in torch.arange(len(rows)).split(_CHUNK_ROWS):
        weighted = faces.embeddings[rows[chunk]].float() * weights[chunk].to(device)
        sums.index_add_(0, templates[chunk].to(device), weighted)
    empty = (torch.bincount(templates, minlength=len(names)) == 0).nonzero()[:, 0].tolist()
    failed = {names[template]: "none of its photos has an embedding" for template in empty}
    return Faces(sums / sums.norm(dim=1, keepdim=True), names, failed, faces.origin)
