"""List each probe's best matches in a gallery or, with no probes, its likely duplicates."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.files import check_output
from .options import add_device, add_table_output
from .pair_options import add_column_option
from .reporting import report_failures
from .score import SHIFT_SAMPLE

if TYPE_CHECKING:
    from ..core.faces import Faces
    from ..gallery import Gallery

TOP = 5
HEADERS = "(probe,rank,match|image1,image2),probability,log_odds(,accept)?"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calibrator", type=Path, help="a file from `faircal fit`")
    parser.add_argument("gallery", type=Path, help="the embeddings of the enrolled faces")
    parser.add_argument("probes", type=Path, nargs="?", help="the embeddings to search for")
    add_table_output(parser)
    parser.add_argument(
        "--top", type=int, help=f"matches for each face (default: {TOP}, or every duplicate)"
    )
    parser.add_argument(
        "--fpir", type=float, help="decide at this false alarm rate per search, such as 0.01"
    )
    parser.add_argument(
        "--folder-per-person",
        action="store_true",
        help="the gallery's photos in one folder show one person, and are no duplicates",
    )
    parser.add_argument("--prior", type=float, help="as in `faircal score`")
    add_column_option(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..calibrators import load
    from ..data import folder_identities, read_faces, write_table
    from ..data.long_run.distributed import join_processes
    from ..data.table_writing import table_kind
    from ..gallery import Gallery

    inputs = args.calibrator, args.gallery, args.probes
    check_output(args.output, table_kind("a table from `faircal search`", HEADERS), *inputs)
    with join_processes() as processes:
        cal = load(args.calibrator, processes.device(args.device))
        faces = read_faces(args.gallery, columns=args.columns)
        probes = None if args.probes is None else read_faces(args.probes, columns=args.columns)
        people = folder_identities(faces.names) if args.folder_per_person else None
        gallery = Gallery(cal, faces, identities=people, sharded=processes.count > 1)
        columns, summary = (
            _duplicates(gallery, args) if probes is None else _matches(gallery, probes, args)
        )
    if not processes.is_leader:
        return
    write_table(columns, args.output)
    for what, some in (("Enrolled photos", faces), ("Probes", probes)):
        if some is not None:
            report_failures(f"{what} with no embedding: {len(some.failed):,}", some.failed)
    print(summary, f"Wrote {args.output}", sep="\n")
    sample = faces.take(faces.found.nonzero()[:: len(faces) // SHIFT_SAMPLE + 1, 0])
    if len(sample) and (shift := cal.check_shift(sample)).unlike:
        print(shift, file=sys.stderr)


def _matches(
    gallery: "Gallery", probes: "Faces", args: argparse.Namespace
) -> tuple[dict[str, Any], str]:
    import numpy as np

    if args.fpir is not None:
        threshold = gallery.threshold(args.fpir, log_odds=True, prior=args.prior)
    k = min(TOP if args.top is None else args.top, max(len(gallery), 1))
    hits = gallery.search(probes, k, prior=args.prior)
    listed = hits.rows.numpy(force=True) >= 0
    listed[:, 0] = True  # a probe with no match still has a line
    lines = np.argwhere(listed).tolist()
    columns = {
        "probe": [probes.names[probe] for probe, _ in lines],
        "rank": [rank + 1 for _, rank in lines],
        "match": [hits.names[probe][rank] for probe, rank in lines],
        "probability": hits.probability.numpy(force=True)[listed],
        "log_odds": hits.log_odds.numpy(force=True)[listed],
    }
    summary = f"Searched {len(gallery):,} faces for {len(probes):,} probes."
    if args.fpir is None:
        return columns, f"{summary} The best match may be a stranger: decide with --fpir."
    accepted = (hits.log_odds >= threshold).byte().numpy(force=True)
    return columns | {"accept": accepted[listed]}, (
        f"{summary} {accepted[:, 0].sum():,} found someone at {args.fpir:g} false alarms per "
        f"search: log-odds of {threshold:.4f} or more."
    )


def _duplicates(gallery: "Gallery", args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    found = gallery.duplicates(args.fpir, k=args.top, prior=args.prior)
    columns = {
        "image1": [first for first, _ in found.names],
        "image2": [second for _, second in found.names],
        "probability": found.log_odds.sigmoid().numpy(),
        "log_odds": found.log_odds.numpy(),
    }
    return columns, f"Likely duplicates among {len(gallery):,} faces: {len(found.names):,} pairs."
