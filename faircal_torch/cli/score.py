"""Add the probability of "same person" to each row of a pair list."""

import argparse
import sys
from pathlib import Path

from ..core.files import check_output
from .options import add_decision_options, add_device, add_table_output
from .pair_options import add_pair_options, pairs_from_args
from .reporting import report_failures, stages

SHIFT_SAMPLE = 20_000  # more faces than the check looks at, without a copy of a large table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calibrator", type=Path, help="a file from `faircal fit`")
    parser.add_argument("faces", type=Path, help="embeddings: from `faircal embed`, or your own")
    add_table_output(parser)
    add_pair_options(parser, required=True)
    add_decision_options(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    import torch

    from ..calibrators import load
    from ..core.devices import resolve_device
    from ..data import read_faces, write_table
    from ..data.scores import SCORES_FILE, score_table

    with stages("reading", "scoring", "writing") as advance:
        cal = load(args.calibrator, resolve_device(args.device))
        if args.fpr is not None:
            threshold = cal.threshold(args.fpr, log_odds=True, prior=args.prior)
        listed = pairs_from_args(args, read_faces(args.faces, columns=args.columns), labels=False)
        check_output(args.output, SCORES_FILE, args.calibrator, args.faces, *listed.sources)
        advance()
        table = score_table(cal, listed, fpr=args.fpr, prior=args.prior)
        scored = (listed.used & listed.faces.found).nonzero()[:, 0]
        order = torch.randperm(len(scored), generator=torch.Generator().manual_seed(0))
        shift = cal.check_shift(listed.faces.take(scored[order[:SHIFT_SAMPLE].sort().values]))
        advance()
        write_table(table, args.output)

    missing = table["probability"].null_count()
    report_failures(f"Pairs with no probability, for a missing face: {missing:,}", listed.failed)
    print(f"Scored {len(table) - missing:,} of {len(table):,} pairs into {args.output}")
    fitted = f"The calibrator was fitted on a genuine share of {cal.genuine_share:.4g}"
    if args.prior is None:
        print(f"{fitted}, which the probabilities assume. State your own with --prior.")
    else:
        print(f"{fitted}. The probabilities assume your prior of {args.prior:g}.")
    if args.fpr is not None:
        accepted = table["accept"].sum()
        print(f"Accepted {accepted:,} at FPR {args.fpr:g}: log-odds of {threshold:.4f} or more.")
    print(shift, file=sys.stderr if shift.unlike else sys.stdout)
