"""Audit face models, or any matcher's scores, for fairness, and write a report."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.files import check_folder
from .options import add_device
from .pair_options import add_pair_options, pairs_from_args, table_options


def whole_numbers(text: str) -> list[int]:
    """`1,10,100` as a list. argparse puts this function's name in its error."""
    return [int(part) for part in text.split(",")]


# Options that `evaluate` takes under the same name. One that is not given keeps its default there.
SETTINGS: list[tuple[str, Callable[[str], object], str, str]] = [
    ("--fpr", float, "RATE", "the operating point (default: 1e-4, or the lowest supported)"),
    ("--fpir", float, "RATE", "also audit searches of a gallery, at this rate of false alarms"),
    ("--methods", str, "LIST", "such as cohortcal,gst, or paper (default: faircal,cohortcal)"),
    ("--clusters", whole_numbers, "1,10,100", "for faircal and fsn; several make a sweep"),
    ("--shrinkage", float, "0..1", "FairCal's; 0 is the paper (default: chosen by the fit)"),
    ("--map", str, "KIND", "beta, isotonic or binning (default: beta)"),
    ("--epochs", int, "N", "for ftc, agenda and pass (default: as published)"),
    ("--max-train-pairs", int, "N", "the most pairs that ftc, agenda and pass train on"),
    ("--n-folds", int, "N", "to make if there are none (default: 5; 2 for a large --images)"),
    ("--resamples", int, "N", "of people, for the intervals; 0 for none (default: 200)"),
    ("--min-errors", int, "N", "that a rate must rest on; 0 gives every rate (default: 10)"),
    ("--paper-backbone", str, "NAME", "the paper's name for the backbone, if the file lacks it"),
    ("--seed", int, "N", "for the folds, the methods and the intervals (default: 0)"),
]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("faces", type=Path, nargs="*", help="an embeddings file, or one for each model to compare")
    add("-o", "--output", type=Path, required=True, help="the report's folder")
    add_pair_options(parser)
    add("--images", type=Path, metavar="TABLE", help="in place of --pairs: test all pairs of these")
    add("--reference", metavar="COLUMN", help="marks the --images that others are compared with")
    scores = parser.add_argument_group("scores alone, in place of embeddings")
    scores.add_argument("--scores", type=Path, metavar="TABLE", help="with same, or id1 and id2")
    text = "the scores' decimal separator, . or ,; the other may then separate thousands"
    scores.add_argument("--decimal", choices=(".", ","), metavar="MARK", help=text)
    for kind, order in (("similarity", "higher"), ("distance", "lower")):
        text = f"scores that are {order} for faces more alike; repeat it to compare models"
        scores.add_argument(
            f"--{kind}",
            dest="kinds",
            action="append",
            type=partial(_kind, kind),
            metavar="COLUMN",
            help=text,
        )
    text = "the groups to compare; repeat it for more, and their intersections (default: group)"
    add("--group", action="append", metavar="COLUMN", help=text)
    add("--calibrator", type=Path, metavar="FILE", help="test this one as it is")
    add("--bins", type=int, metavar="N", help="for binning and ECE (default: 25; 10 for RFW)")
    for flag, convert, metavar, text in SETTINGS:
        add(flag, type=convert, metavar=metavar, help=text)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    _check_options(args)

    from ..calibrators import load
    from ..evaluation import evaluate
    from ..evaluation.evaluation import FILES
    from ..evaluation.provenance import hash_files

    table = args.scores or args.pairs or args.images
    files = [*args.faces, *filter(None, [args.images, args.calibrator])]
    check_folder(args.output, FILES, *files, table, args.templates)
    names = (flag.removeprefix("--").replace("-", "_") for flag, *_ in SETTINGS)
    result = evaluate(
        _read_scores(args) if args.scores else _read_models(args),
        calibrator=args.calibrator and load(args.calibrator, args.device),
        n_bins=args.bins,
        device=args.device,
        progress=True,
        **{name: value for name in names if (value := getattr(args, name)) is not None},
    )
    result.inputs.update(hash_files(files))
    result.title = (
        f"{', '.join([path.name for path in args.faces] or result.models)} on {table.name}"
    )
    report = result.save(args.output)
    print(f"{result}\n\nReport: {report}")


def _check_options(args: argparse.Namespace) -> None:
    if sum(map(bool, (args.pairs, args.images, args.scores))) != 1:
        raise InputError(
            "give either --pairs FILE, or --images TABLE to test all pairs, or --scores TABLE"
        )
    rules = (
        (bool(args.faces) == bool(args.scores), "give either embeddings files or --scores"),
        (args.kinds and not args.scores, "--similarity and --distance go with --scores"),
        (args.templates and not args.pairs, "--templates goes with --pairs"),
        (args.folds and args.images, "--folds goes with --pairs or --scores, not with --images"),
        (args.reference and not args.images, "--reference goes with --images"),
        (len(set(args.faces)) < len(args.faces), "an embeddings file is given twice"),
    )
    for is_broken, rule in rules:
        if is_broken:
            raise InputError(rule)


def _kind(kind: str, column: str) -> tuple[str, str]:
    return kind, column


def _read_scores(args: argparse.Namespace) -> Any:
    from ..data import read_scores

    kinds = args.kinds or []
    columns: dict[str, Any] = {
        kind: [name for k, name in kinds if k == kind] for kind in ("similarity", "distance")
    }
    columns["decimal"] = args.decimal
    listed = read_scores(
        args.scores, group=args.group, folds=args.folds, **columns, **table_options(args)
    )
    listed.scores = {name: listed.scores[name] for _, name in kinds}  # the first is the reference
    return listed


def _read_models(args: argparse.Namespace) -> dict[str, Any]:
    """The list, read against each embeddings file, under a name that tells it apart."""
    from ..data import read_faces, read_images
    from ..data.text import escape_surrogates
    from ..evaluation.from_embeddings import ListedFaces

    models: dict[str, Any] = {}
    stems = [path.stem for path in args.faces]
    for path in args.faces:
        name = escape_surrogates(path.stem if len(set(stems)) == len(stems) else str(path))
        faces = read_faces(path, columns=args.columns)
        if args.pairs:
            models[name] = pairs_from_args(args, faces, args.group)
        else:
            options = {"group": args.group, "reference": args.reference, **table_options(args)}
            models[name] = ListedFaces(faces, read_images(args.images, faces, **options))
    return models
