"""Image lists: who is in each photo, and their group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ..core.errors import InputError
from ..core.faces import Faces
from ..core.files import StrPath
from ..core.labels import encode_labels
from ..core.pairs import LabelledPairs
from .grouped import Grouped
from .identities import folder_identities


@dataclass(eq=False)
class ImageList(Grouped):
    """M photos, in the file's order. What the file does not give is None.

    Attributes:
        rows: `[M]` int64 rows of the embeddings.
        identities: `[M]` int64, equal for photos of one person.
        folds: `[M]` int64, numbered as in the file.
        reference: `[M]` bool, true for a reference photo, such as that of an ID card.
        attributes: By column, `[M]` positions in its sorted groups; -1 for a photo with no group.
    """

    rows: Tensor
    identities: Tensor
    folds: Tensor | None = None
    reference: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def labelled(self, faces: Faces, **given: Any) -> LabelledPairs:
        """All pairs of the listed faces. Arguments of `LabelledPairs.check` replace the list's."""
        own = {"identities": self.identities, "groups": self.attributes, "folds": self.folds}
        for name, labels in (*own.items(), ("reference", self.reference)):
            given[name] = labels if given.get(name) is None else given[name]
        return LabelledPairs.check(faces.take(self.rows), **given)


def read_images(
    path: StrPath,
    faces: Faces,
    *,
    group: str | Sequence[str] | None = None,
    reference: str | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> ImageList:
    """Read a table with the column `image`, and optionally `identity`, `fold` and groups.

    Args:
        path: The file. With no `identity` column, a photo's person is its folder.
        faces: The embeddings that the table names.
        group: The column of groups, or a list of them. By default `group`, if the table has it.
        reference: The column that marks reference photos, with 1, true, yes or x.
        columns, sheet: As for `read_pairs`; here for image, identity and fold.

    Example:
        >>> import pathlib
        >>> _ = pathlib.Path("two.csv").write_text("image,sex,card\\nBo/1,m,yes\\nAnn/1,f,no")
        >>> faces = Faces(torch.eye(2), ["Ann/1", "Bo/1"])
        >>> listed = read_images("two.csv", faces, group="sex", reference="card")
        >>> listed.rows.tolist(), listed.group_names, listed.reference.tolist()
        ([1, 0], ['f', 'm'], [True, False])
    """
    # `faircal fit` imports this function even when it reads no table and polars is absent.
    import polars as pl

    from .columns import read_attributes, read_flags, read_folds, read_labels
    from .names import find_rows
    from .other_headers import find_name_columns, is_row_id, read_by_names
    from .table_reading import read_table

    otherwise = partial(read_by_names, faces, ["image"])
    table = read_table(path, ["image"], otherwise, columns=columns, sheet=sheet)
    table = find_name_columns(table, ["image"], faces)
    if table.frame.columns[:2] == ["column1", "column2"] and "identity" not in table:
        raise InputError(f"{path} has no header. Add one, or give --column identity=NUMBER.")
    rows = find_rows(table, ["image"], faces)[:, 0]
    table.refuse(
        ~pl.Series(rows.numpy()).is_first_distinct(),
        lambda row: f"{faces.names[rows[row]]!r} is listed a second time",
    )
    has_identities = "identity" in table and not is_row_id(table)
    table.warn_inferred_columns(("image", "identity") if has_identities else ("image",), columns)
    if has_identities:
        people = read_labels(table, "identity")
    else:
        if "identity" in table:
            table.warn(
                "no value of the column id repeats, so each image's directory is its identity. "
                "--column identity=id (in Python, columns=) changes that."
            )
        people = encode_labels(folder_identities([faces.names[row] for row in rows.tolist()]))
    marked = read_flags(table, reference) if reference else None
    attributes = read_attributes(table, group)
    return ImageList(rows, people.codes, read_folds(table), marked, attributes=attributes)
