"""The options that choose a pair list, and that say which column of a table is which."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..core.faces import Faces
    from ..data import PairList

ROLES = ("image1", "image2", "same", "id1", "id2", "fold", "image", "identity", "name", "embedding")


def add_column_option(parser: argparse._ActionsContainer) -> None:
    """Add `--column`, whose `args.columns` is for `read_faces` and the readers of lists."""
    parser.add_argument(
        "--column",
        dest="columns",
        action=_AddColumn,
        metavar="ROLE=NAME",
        help="a table's own header for one of ours, such as same=Verified, or the column's number "
        f"if it has none; may be repeated. The roles are {', '.join(ROLES)}",
    )


def add_pair_options(parser: argparse.ArgumentParser, *, required: bool = False) -> None:
    """Add `--pairs` and the options that go with it, for `pairs_from_args`."""
    options = parser.add_argument_group("pair list")
    options.add_argument(
        "--pairs",
        type=Path,
        required=required,
        metavar="FILE",
        help="a table with image1 and image2 (CSV, TSV, gzip, Parquet, Excel); the list of LFW, "
        "BFW, CALFW, CPLFW, IJB-B or IJB-C; an insightface .bin; or RFW's txts folder",
    )
    options.add_argument(
        "--folds", type=_folds, metavar="1-4", help="use only these folds, such as 1-4 or 1,3,5"
    )
    options.add_argument(
        "--templates",
        type=Path,
        metavar="FILE",
        help="pool photos into the templates that the pairs name: a table with image and "
        "template (default for IJB: the *_face_tid_mid.txt beside the list)",
    )
    options.add_argument(
        "--rfw-folds",
        type=int,
        choices=(5, 10),
        default=5,
        help="merge RFW's ten splits into five folds, as the paper does, or keep ten (default: 5)",
    )
    add_column_option(options)
    options.add_argument("--sheet", metavar="NAME", help="the list's sheet, in a workbook")


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `read_pairs`, `read_images` and `read_scores`."""
    return {"columns": args.columns, "sheet": args.sheet}


def pairs_from_args(
    args: argparse.Namespace,
    faces: "Faces",
    group: str | Sequence[str] | None = None,
    *,
    labels: bool = True,
) -> "PairList":
    """Read the list that the options name. `group` and `labels` are those of `read_pairs`."""
    from ..data import read_pairs
    from ..data.columns import unlabelled

    listed = read_pairs(
        args.pairs,
        faces,
        group=group,
        folds=args.folds,
        templates=args.templates,
        rfw_folds=args.rfw_folds,
        labels=labels,
        **table_options(args),
    )
    if labels and listed.same is None:
        raise unlabelled(args.pairs, listed.table.columns)
    return listed


class _AddColumn(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, text: Any, option: str | None = None) -> None:
        role, _, header = text.partition("=")
        if role not in ROLES or not header:
            problem = f"expected ROLE=NAME with a role among {', '.join(ROLES)}, not {text!r}"
            raise argparse.ArgumentError(self, problem)
        namespace.columns = (namespace.columns or {}) | {role: header}


def _folds(text: str) -> set[int]:
    folds: set[int] = set()
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else None
        if not span:
            raise argparse.ArgumentTypeError(f"expected folds like 1-4 or 1,3,5, not {text!r}")
        folds.update(span)
    return folds
