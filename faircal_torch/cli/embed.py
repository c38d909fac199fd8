"""Embed a folder of photos. Run it again to resume, or to add new and changed photos."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .backbone_options import add_backbone_options, backbone_from_args, embed_options
from .options import add_device
from .reporting import report_failures

if TYPE_CHECKING:
    from ..data.long_run.embedding import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("photos", type=Path, help="a folder of photos, or an insightface .bin")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .npz file to write")
    parser.add_argument(
        "--force",
        action="store_true",
        help="replace an embeddings file from elsewhere, or one that would lose most of its rows",
    )
    parser.add_argument(
        "--degraded-count",
        type=int,
        metavar="N",
        help="the number of degraded copies to embed for calibration "
        "(default: 3 per face up to 1250, and none for fewer than 200 faces)",
    )
    add_backbone_options(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    from ..data.long_run.distributed import join_processes
    from ..data.long_run.embedding import embed_to_file, work_folder

    with join_processes() as processes:
        args.device = processes.device(args.device)
        backbone = backbone_from_args(args)
        try:
            outcome = embed_to_file(
                backbone,
                args.photos,
                args.output,
                degraded_count=args.degraded_count,
                force=args.force,
                model_files=_model_files(args),
                processes=processes,
                **embed_options(args),
            )
        except (KeyboardInterrupt, OSError):
            if processes.is_leader and (kept := work_folder(args.output)).exists():
                print(f"The work is in {kept}. Run the same command to resume.", file=sys.stderr)
            raise
    if outcome is None:
        return 0
    _report(outcome)
    print(
        f"Wrote {outcome.photos:,} photos to {args.output}: {outcome.photos - outcome.reused:,} "
        f"new, {outcome.reused:,} reused ({backbone.name}, {backbone.runtime}, {backbone.device})"
    )
    return int(len(outcome.failed) == outcome.photos)  # a file with no face in it is a failure


def _report(outcome: "Outcome") -> None:
    skipped = dict.fromkeys(outcome.skipped, "not a photo, by its name")
    report_failures(f"Files skipped: {len(skipped):,}", skipped)
    turned = {name: f"{turn} degrees anticlockwise" for name, turn in outcome.turned.items()}
    report_failures(f"Photos turned upright: {len(turned):,}", turned)
    if several := len(outcome.several):
        print(f"Photos with several faces, of which one was chosen: {several:,}", file=sys.stderr)
    unclear = dict.fromkeys(outcome.unclear, "crop it to one face")
    report_failures(
        f"Photos with no clear main face, which fit leaves out: {len(unclear):,}", unclear
    )
    report_failures(f"Photos with no embedding: {len(outcome.failed):,}", outcome.failed)


def _model_files(args: argparse.Namespace) -> list[Path]:
    given = [
        Path(path).expanduser() for path in (args.backbone, args.weights, args.detector) if path
    ]
    pack = sorted(Path(args.backbone).expanduser().glob("*.onnx")) if args.backbone else []
    return [path for path in given + pack if path.is_file()]
