"""Options that several commands share."""

import argparse
from pathlib import Path


def add_device(parser: argparse.ArgumentParser) -> None:
    """Add `--device`, for `devices.resolve_device`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda where there is one)")


def add_table_output(parser: argparse.ArgumentParser) -> None:
    """Add `-o`, for `data.write_table`."""
    formats = "the table to write: .csv, .tsv, either with .gz, or .parquet"
    parser.add_argument("-o", "--output", type=Path, required=True, help=formats)


def add_decision_options(parser: argparse.ArgumentParser) -> None:
    """Add `--fpr` and `--prior`."""
    parser.add_argument(
        "--fpr", type=float, help="add the decision at this false positive rate, such as 0.001"
    )
    parser.add_argument(
        "--prior",
        type=float,
        help="the share of genuine pairs to assume (default: the share that was fitted)",
    )
