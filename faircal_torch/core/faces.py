"""The embeddings of a set of photos."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .errors import InputError
from .origin import Origin

# The per-image fields of `Faces`, with their dtype and a row's shape.
PHOTO_FIELDS: dict[str, tuple[type[np.generic], tuple[int, ...]]] = {
    "face_counts": (np.int32, ()),
    "boxes": (np.float32, (4,)),
    "turns": (np.int16, ()),
    "unclear": (np.bool_, ()),
    "poorness": (np.float32, ()),
}
MAX_GUARD_ROWS = 32
POOR = 0.5  # the poorness from which messages and reports call a photo poor


class DegradedCopies(NamedTuple):
    """Embeddings of synthetically degraded copies of some crops of a `Faces`.

    Attributes:
        embeddings: `[M, D]` float32, unit length.
        source_rows: `[M]` int64, the row of the `Faces` that each is a copy of.
        type_ids: `[M]` int64, the degradation type of each.

    Example:
        >>> copies = DegradedCopies(torch.eye(2), torch.tensor([0, 2]), torch.tensor([5, 7]))
        >>> copies.select_sources(torch.tensor([2, 1])).source_rows
        tensor([0])
    """

    embeddings: Tensor
    source_rows: Tensor
    type_ids: Tensor

    def select_sources(self, rows: Tensor) -> "DegradedCopies | None":
        """Return the copies of the non-negative `rows` `[K]`, renumbered, or None if none has one.

        The copies of a row that `rows` repeats are kept once, for its first occurrence.
        """
        if not len(rows):
            return None
        sorted_rows, order = rows.to(self.source_rows).sort(stable=True)
        indices = torch.searchsorted(sorted_rows, self.source_rows).clamp(max=len(rows) - 1)
        is_kept = sorted_rows[indices] == self.source_rows
        if not is_kept.any():
            return None
        source_rows = order[indices[is_kept]]
        return DegradedCopies(self.embeddings[is_kept], source_rows, self.type_ids[is_kept])


@dataclass(eq=False)
class Faces:
    """One row per photo, in the order given. Calibrators take it in place of an embedding table.

    Attributes:
        embeddings: `[N, D]`. The row of a photo that failed is NaN.
        names: The photos' names.
        failed: The reason for each photo that has no embedding, by name.
        origin: The backbone that made the embeddings, where known.
        face_counts: `[N]`, the faces found in each photo. Like the next four, None if unknown.
        boxes: `[N, 4]`: left, top, right and bottom of the face that was used, or NaN.
        turns: `[N]`: 0, 90, 180 or 270, the degrees anticlockwise that made that face upright.
        unclear: `[N]`, true where another face is nearly as prominent as the one used.
        poorness: `[N]`, measured from pixels: 0 for a clear image, up to 1 for one that shows
            nothing of a face, and NaN if there is no face.
        guard: `[J, D + 1]` or None. Files of format 2 hold it; it is only read and written back.
        degraded: Embeddings of degraded copies of a sample of the crops, or None. A calibrator
            fitted on these faces uses them as additional impostor groups.
        skipped: The files of the folder that `embed` left out because they are not photos.

    Example:
        >>> Faces(torch.eye(2), ["ann/1.jpg", "bo/1.jpg"])
        Faces(2 photos, 2-d, 0 failed)
    """

    embeddings: Tensor
    names: list[str]
    failed: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    _: KW_ONLY
    face_counts: Tensor | None = None
    boxes: Tensor | None = None
    turns: Tensor | None = None
    unclear: Tensor | None = None
    poorness: Tensor | None = None
    guard: Tensor | None = None
    degraded: DegradedCopies | None = None
    skipped: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(shape := tuple(self.embeddings.shape)) != 2:
            raise InputError(f"embeddings must have the shape [photos, width], not {shape}")
        if shape[0] != len(self):
            raise InputError(f"there are {len(self):,} names for {shape[0]:,} embeddings")
        for name, (_, row) in PHOTO_FIELDS.items():
            values, expected = getattr(self, name), (len(self), *row)
            if values is not None and values.shape != expected:
                raise InputError(
                    f"{name} must have the shape {expected}, not {tuple(values.shape)}"
                )
        if self.guard is not None and not (
            self.guard.shape[1:] == (shape[1] + 1,)
            and 0 < len(self.guard) <= MAX_GUARD_ROWS
            and self.guard.isfinite().all()
        ):
            raise InputError(
                f"guard must be 1 to {MAX_GUARD_ROWS} rows of {shape[1] + 1} finite numbers; "
                f"its shape is {tuple(self.guard.shape)}"
            )
        if self.degraded is not None:
            _validate_copies(self.degraded, *shape)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        width = self.embeddings.shape[1]
        skipped = f", {len(self.skipped)} other files skipped" if self.skipped else ""
        return f"Faces({len(self)} photos, {width}-d, {len(self.failed)} failed{skipped})"

    @property
    def found(self) -> Tensor:
        """`[N]`, true for the photos that have an embedding."""
        found = [name not in self.failed for name in self.names]
        return torch.tensor(found, dtype=torch.bool, device="cpu")

    def get_masked_embeddings(self) -> Tensor:
        """`[N, D]`: `embeddings`, with NaN for each failed image, whatever its row holds."""
        if not self.failed:
            return self.embeddings
        embeddings = torch.as_tensor(self.embeddings)
        is_failed = ~self.found.to(embeddings.device)
        if embeddings[is_failed].isnan().any(1).all():
            return embeddings
        return embeddings.masked_fill(is_failed[:, None], torch.nan)

    def take(self, rows: Tensor) -> Self:
        """The photos at the row numbers `rows`, with all that is known of them."""
        names = [self.names[row] for row in rows.tolist()]
        failed = {name: self.failed[name] for name in names if name in self.failed}
        columns = {name: getattr(self, name) for name in ("embeddings", *PHOTO_FIELDS)}
        taken = {name: values[rows] for name, values in columns.items() if values is not None}
        degraded = self.degraded and self.degraded.select_sources(rows % max(len(self), 1))
        return replace(self, names=names, failed=failed, degraded=degraded, **taken)


def _validate_copies(copies: DegradedCopies, row_count: int, embedding_dim: int) -> None:
    if not isinstance(copies, DegradedCopies):
        raise InputError(f"degraded must be a DegradedCopies or None, not {type(copies).__name__}")
    embeddings = copies.embeddings
    if embeddings.shape[1:] != (embedding_dim,) or embeddings.dtype != torch.float32:
        raise InputError(
            f"degraded.embeddings must be float32 of shape [copies, {embedding_dim}], "
            f"not {embeddings.dtype} of shape {list(embeddings.shape)}"
        )
    # The tolerance admits embeddings that were stored in 16 bits.
    if not ((embeddings.norm(dim=1) - 1).abs() < 0.01).all():
        raise InputError("degraded.embeddings must be finite and have unit length")
    for name, values in (("source_rows", copies.source_rows), ("type_ids", copies.type_ids)):
        if values.shape != (len(embeddings),) or values.dtype != torch.int64:
            raise InputError(
                f"degraded.{name} must be int64 of shape [{len(embeddings)}], "
                f"not {values.dtype} of shape {list(values.shape)}"
            )
        if (values < 0).any():
            raise InputError(f"degraded.{name} must be non-negative, not {int(values.min())}")
    if (copies.source_rows >= row_count).any():
        raise InputError(
            f"degraded.source_rows must be below the row count {row_count}, "
            f"not {int(copies.source_rows.max())}"
        )
