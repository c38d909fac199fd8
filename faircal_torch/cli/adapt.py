"""Refit a calibrator's thresholds on your own faces, which need no labels."""

import argparse
import warnings
from pathlib import Path

from ..core.errors import InputError
from ..core.files import CALIBRATOR_FILE, check_output
from .fit_summary import print_summary
from .options import add_device
from .pair_options import add_column_option
from .reporting import report_failures


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "calibrator",
        type=Path,
        nargs="?",
        help="a file from `faircal fit` (default: the starter for the embeddings' backbone)",
    )
    parser.add_argument("faces", type=Path, help="embeddings of your people, one or several each")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the calibrator to write, a .safetensors"
    )
    add_column_option(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..calibrators import load
    from ..core.devices import resolve_device
    from ..data import read_faces
    from ..verifier import load_starter

    check_output(args.output, CALIBRATOR_FILE, args.calibrator, args.faces)
    faces = read_faces(args.faces, columns=args.columns)
    if args.calibrator is not None:
        cal = load(args.calibrator)
    elif faces.origin is not None:
        cal = load_starter(faces.origin)
    else:
        raise InputError(f"{args.faces} does not record its backbone: name a calibrator to adapt")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # printed below
        adapted = cal.to(resolve_device(args.device)).adapt(faces)
    adapted.save(args.output)
    report_failures(f"Photos left out, with no embedding: {len(faces.failed):,}", faces.failed)
    print_summary(adapted)
    print(f"Wrote {args.output}")
