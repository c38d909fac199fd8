"""Show the before and after on synthetic embeddings, with no download."""

import argparse
from pathlib import Path

from ..core.files import check_folder
from .options import add_device

NOTICE = "These embeddings are synthetic, in four made-up groups. They say nothing of real faces."


def configure(parser: argparse.ArgumentParser) -> None:
    text = "the report's folder (default: demo-report)"
    parser.add_argument("-o", "--output", type=Path, default=Path("demo-report"), help=text)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..evaluation import evaluate
    from ..evaluation.evaluation import FILES
    from ..synthetic import GROUP_NAMES, synthetic_faces, synthetic_pairs

    check_folder(args.output, FILES)
    faces = synthetic_faces(n_people=1200)
    pairs, same, folds = synthetic_pairs(faces, n_folds=3)
    groups = [GROUP_NAMES[group] for group in faces.groups.tolist()]
    result = evaluate(
        faces.embeddings, pairs, same, groups=groups, folds=folds, device=args.device, progress=True
    )
    result.title = "Demo on synthetic embeddings"
    result.notes.insert(0, NOTICE)
    print(f"{result.title}\n\n{result}")
    print(f"\nReport: {result.save(args.output)}")
