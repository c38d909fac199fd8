"""Fit a calibrator on embeddings, with a folder per person, a table of photos or a pair list."""

import argparse
import inspect
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError
from ..core.files import CALIBRATOR_FILE, check_output
from .fit_summary import print_summary
from .options import add_device
from .pair_options import add_pair_options, pairs_from_args, table_options
from .reporting import report_failures, stages

if TYPE_CHECKING:
    from ..calibrators import Calibrator
    from ..core.faces import Faces

# The calibrators' arguments, and the option for each.
OPTIONS = {"n_clusters": "clusters", "map": "map", "n_bins": "bins", "shrinkage": "shrinkage"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("faces", type=Path, help="an embeddings file")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the calibrator to write, a .safetensors"
    )
    labels = parser.add_argument_group("labels", "By default, each folder is one person.")
    labels.add_argument(
        "--images", type=Path, metavar="TABLE", help="a table with image, and optionally identity"
    )
    labels.add_argument(
        "--group",
        action="append",
        metavar="COLUMN",
        help="make thresholds hold within these groups and their intersections; may be repeated",
    )
    labels.add_argument(
        "--reference",
        metavar="COLUMN",
        help="the column of --images that marks ID photos; only pairs with exactly one then count",
    )
    add_pair_options(parser)
    add_device(parser)
    method = parser.add_argument_group("calibrator")
    method.add_argument(
        "--method",
        help="cohortcal, faircal or baseline (default: cohortcal, or faircal with any of the next "
        "four options)",
    )
    method.add_argument("--clusters", type=int, help="default: 100, or fewer for a small set")
    method.add_argument("--map", choices=("beta", "isotonic", "binning"), help="default: beta")
    method.add_argument("--bins", type=int, help="for --map binning (default: 25; 10 for RFW)")
    method.add_argument(
        "--shrinkage",
        type=float,
        help="from 0, the paper, to 1, one global map (default: chosen on held-out people)",
    )
    method.add_argument(
        "--no-pretrained",
        action="store_true",
        help="fit cohortcal on these faces alone (default: begin from the backbone's starter)",
    )
    method.add_argument("--seed", type=int, default=0, help="default: 0")


def run(args: argparse.Namespace) -> None:
    from ..data import read_faces

    if args.pairs is None and (args.folds or args.templates):
        raise InputError("--folds and --templates describe a pair list, so they need --pairs")
    if args.pairs and args.images:
        raise InputError("give --pairs or --images, not both")
    if not args.images and (args.reference or (args.group and not args.pairs)):
        raise InputError("--group and --reference name columns of a table: give it with --images")
    with stages("reading", "fitting", "saving") as advance:
        read = _from_pairs if args.pairs else _from_photos
        faces, labels = read(args, read_faces(args.faces, columns=args.columns))
        cal = _calibrator(args)
        advance()
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # printed below
            cal.fit(faces, **labels)
        advance()
        cal.save(args.output)

    unclear = [] if faces.unclear is None else faces.unclear.nonzero()[:, 0].tolist()
    reasons = {faces.names[row]: "it shows several faces of about one size" for row in unclear}
    report_failures(f"Photos left out, as their main face is unclear: {len(reasons):,}", reasons)
    print_summary(cal)
    for first, second in cal.suspects:
        print(f"  likely one person: {first} and {second}")
    print(f"Wrote {args.output}")


def _from_photos(args: argparse.Namespace, faces: "Faces") -> tuple["Faces", dict[str, Any]]:
    from ..data import folder_identities, read_images

    check_output(args.output, CALIBRATOR_FILE, args.faces, args.images)
    if args.images is None:
        labels: dict[str, Any] = {"identities": folder_identities(faces.names)}
    else:
        columns = {"group": args.group, "reference": args.reference}
        listed = read_images(args.images, faces, **columns, **table_options(args))
        faces = faces.take(listed.rows)
        first_photos: dict[int, str] = {}  # a person goes by the name of their first photo
        people = zip(listed.identities.tolist(), faces.names, strict=True)
        labels = {
            "identities": [first_photos.setdefault(person, name) for person, name in people],
            "groups": listed.attributes if args.group else None,
            "reference": listed.reference,
        }
    report_failures(f"Photos left out, with no embedding: {len(faces.failed):,}", faces.failed)
    return faces, labels


def _from_pairs(args: argparse.Namespace, faces: "Faces") -> tuple["Faces", dict[str, Any]]:
    listed = pairs_from_args(args, faces, args.group)
    check_output(args.output, CALIBRATOR_FILE, args.faces, *listed.sources)
    if listed.same is None:
        raise InputError(
            f"{args.pairs} does not say which pairs are genuine. "
            "Add the column same, or id1 and id2."
        )
    if args.map == "binning" and args.bins is None:
        args.bins = listed.n_bins
    left_out = int((~listed.faces.found)[listed.pairs].any(dim=1).sum())
    report_failures(f"Pairs left out for a missing face: {left_out:,}", listed.failed)
    labels = {"pairs": listed.pairs, "same": listed.same, "identities": listed.identities}
    return listed.faces, labels | {"groups": listed.attributes if args.group else None}


def _calibrator(args: argparse.Namespace) -> "Calibrator":
    from ..calibrators import METHODS
    from ..core.devices import resolve_device

    settings = {name: getattr(args, option) for name, option in OPTIONS.items()}
    settings = {name: value for name, value in settings.items() if value is not None}
    name = args.method or ("faircal" if settings else "cohortcal")
    if (method := METHODS.get(name)) is None:
        raise InputError(f"--method must be one of {', '.join(METHODS)}, not {name!r}")
    parameters = inspect.signature(method).parameters
    if unknown := settings.keys() - parameters:
        raise InputError(f"--{OPTIONS[min(unknown)]} does not apply to --method {name}")
    if args.no_pretrained:
        if "pretrained" not in parameters:
            raise InputError(f"--no-pretrained does not apply to --method {name}")
        settings["pretrained"] = False
    return method(seed=args.seed, **settings).to(resolve_device(args.device))
