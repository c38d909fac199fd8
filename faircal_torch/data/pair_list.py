"""Pair lists, matched to the rows of the embeddings."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.faces import Faces
from ..core.files import StrPath
from ..core.pairs import LabelledPairs
from .columns import (
    derive_same,
    keep_folds,
    read_attributes,
    read_folds,
    read_labels,
    read_same,
    unlabelled,
)
from .grouped import Grouped
from .names import find_rows, is_unnamed
from .other_headers import find_name_columns, find_same_column, read_by_names
from .published import PAIR_COLUMNS, TEMPLATE_COLUMNS, read_published_file, read_published_text
from .table_reading import read_table
from .tables import Table
from .template_list import read_templates


@dataclass(eq=False)
class PairList(Grouped):
    """P pairs among N faces, in the file's order. What the file does not give is None.

    Attributes:
        faces: What `pairs` indexes: the photos, or their pooled templates.
        pairs: `[P, 2]` int64 rows of `faces`.
        same: `[P]` bool, true for genuine pairs.
        folds: `[P]` int64, numbered as in the file.
        attributes: By column, `[P, 2]` positions in its sorted groups; -1 for no group.
        identities: `[N]` int64. A face that is in no pair is a person of its own.
        dataset: lfw, rfw, bfw, calfw, cplfw, insightface or ijb, for a published list.
        table: The list's own columns, one row per pair.
        columns: The header that was taken for `image1`, `same` and so on, where it is another.
        sources: The files that were read.
    """

    faces: Faces
    pairs: Tensor
    same: Tensor | None = None
    folds: Tensor | None = None
    identities: Tensor | None = None
    dataset: str | None = None
    table: pl.DataFrame = field(default_factory=pl.DataFrame, repr=False)
    columns: Mapping[str, str] = field(default_factory=dict)
    sources: list[Path] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.pairs)

    def labelled(self, **given: Any) -> LabelledPairs:
        """The pairs, checked. Arguments of `LabelledPairs.check` replace the list's labels."""
        own = {"same": self.same, "identities": self.identities, "folds": self.folds}
        for name, labels in (*own.items(), ("groups", self.attributes)):
            given[name] = labels if given.get(name) is None else given[name]
        if given["same"] is None and given["identities"] is None:
            raise unlabelled(next(iter(self.sources), "the list"), self.table.columns)
        return LabelledPairs.check(self.faces, self.pairs, **given)

    @property
    def used(self) -> Tensor:
        """`[N]`, true for the faces that are in a pair."""
        return torch.bincount(self.pairs.flatten(), minlength=len(self.faces)) > 0

    @property
    def failed(self) -> dict[str, str]:
        """The reason for each face that is in a pair and has no embedding, by name."""
        rows = (self.used & ~self.faces.found).nonzero()[:, 0].tolist()
        names = (self.faces.names[row] for row in rows)
        return {name: self.faces.failed[name] for name in names}

    @property
    def n_bins(self) -> int:
        """The paper's number of bins for this set, in histogram binning and in ECE."""
        return 10 if self.dataset == "rfw" else 25


def read_pairs(
    path: StrPath,
    faces: Faces,
    *,
    group: str | Sequence[str] | None = None,
    folds: Collection[int] | None = None,
    templates: StrPath | None = None,
    rfw_folds: int = 5,
    labels: bool = True,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> PairList:
    """Read a pair table, or the list of LFW, RFW, BFW, CALFW, CPLFW, insightface, IJB-B or IJB-C.

    Args:
        path: The file. For all of RFW, its `txts` folder.
        faces: The embeddings that the list names.
        group: The column of groups, or the stem of two: "gender" for `gender1, gender2`.
            A list reads several. By default `group`, or `att` in BFW, if the table has it.
        folds: Keep only the pairs of these folds.
        templates: The photos of each template, if the pairs name templates. For IJB it is by
            default the `*_face_tid_mid.txt` beside the list.
        rfw_folds: 5 to merge RFW's consecutive splits, as the paper does, or 10.
        labels: False reads only the names, which is all that scoring needs.
        columns: The file's own header for any of image1, image2, same, id1, id2 and fold, such as
            `{"same": "Verified"}`. In a file with no header, the column's number from "1".
        sheet: The sheet of a workbook, where several could be meant.

    Example:
        >>> _ = Path("two.csv").write_text("image1,image2,same\\na,b,yes\\nc,a,no")
        >>> listed = read_pairs("two.csv", Faces(torch.eye(3), ["a", "b", "c"]))
        >>> listed.pairs.tolist(), listed.same.tolist()
        ([[0, 1], [2, 0]], [True, False])
    """
    path = Path(path)
    sources = sorted(path.rglob("*_pairs.txt*")) if path.is_dir() else [path]
    photos = faces
    if templates is not None:
        sources.append(Path(templates))
        faces = read_templates(sources[-1], photos)

    def read_other(path: Path, text: bytes) -> Table:
        published = None if "image1" in (columns or {}) else read_published_text(path, text)
        return published or read_by_names(faces, PAIR_COLUMNS, path, text)

    table = read_published_file(path, rfw_folds) or read_table(
        path, PAIR_COLUMNS, read_other, columns=columns, sheet=sheet
    )
    if table.dataset == "ijb" and templates is None:
        sources.append(_ijb_templates(path))
        faces = read_templates(sources[-1], photos)
    elif "att1" in table and "att2" in table:
        table = replace(table, dataset="bfw")
    elif not table.dataset:
        table = find_name_columns(table, PAIR_COLUMNS, faces)
        table = find_same_column(table) if labels else table
        label_roles = ("same", "id1", "id2") if labels else ()
        table.warn_inferred_columns((*PAIR_COLUMNS, *label_roles), columns)
    in_order = table.dataset == "insightface" and len(faces) == 2 * len(table.frame)
    table = keep_folds(table, folds)

    if in_order and is_unnamed(faces):
        pairs = 2 * (table.lines.to_torch()[:, None] - 1) + torch.arange(2)
    else:
        pairs = find_rows(
            table, TEMPLATE_COLUMNS if table.dataset == "ijb" else PAIR_COLUMNS, faces
        )
    listed = PairList(
        faces, pairs, dataset=table.dataset, table=table.frame, columns=table.roles, sources=sources
    )
    if labels:
        _read_labels(listed, table, group)
    return listed


def _read_labels(listed: PairList, table: Table, group: str | Sequence[str] | None) -> None:
    if "id1" in table and "id2" in table:
        people = read_labels(table, "id1", "id2")
        listed.identities = _identity_of_faces(listed, table, *people)
        if "same" not in table:
            listed.same = derive_same(table, people)
    if "same" in table:
        listed.same = read_same(table)
    listed.folds = read_folds(table)
    listed.attributes = read_attributes(table, group, per_pair=True)


def _identity_of_faces(listed: PairList, table: Table, people: Tensor, names: list[str]) -> Tensor:
    rows, n_faces = listed.pairs.flatten(), len(listed.faces)
    first = torch.zeros(n_faces, dtype=torch.int64).scatter_reduce_(
        0, rows, torch.arange(len(rows)), "amin", include_self=False
    )
    identities = people.flatten()[first]
    conflicts = identities[listed.pairs] != people

    def explain(pair: int) -> str:
        side = int(conflicts[pair].int().argmax())
        face = int(listed.pairs[pair, side])
        return (
            f"{listed.faces.names[face]!r} is {names[people[pair, side]]!r} here, but "
            f"{names[identities[face]]!r} on {table.unit} {table.lines[int(first[face]) // 2]}"
        )

    table.refuse(pl.Series(conflicts.any(dim=1).numpy()), explain)
    unlisted = ~listed.used
    identities[unlisted] = len(names) + torch.arange(int(unlisted.sum()))
    return identities


def _ijb_templates(path: Path) -> Path:
    beside = path.with_name(path.name.replace("template_pair_label", "face_tid_mid"))
    if beside == path or not beside.exists():
        raise InputError(
            f"{path} has no header and reads as IJB template pairs, but no *_face_tid_mid.txt of "
            "the same set is beside it. Name that file with --templates, or, for pairs of photos, "
            "add the header: image1 image2 same"
        )
    return beside
