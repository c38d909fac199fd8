"""Time each feature beside its peer and print one table: `python -m benchmarks [AREA ...]`."""

import argparse
import os
import platform
import sys
from importlib import import_module
from pathlib import Path

import torch
from sklearn.cluster import KMeans
from tabulate import tabulate

from faircal_torch.core.devices import resolve_device

from .harness import HEADERS, Options, Skip, format_cells

AREAS = ("scoring", "search", "fitting", "embedding", "audit", "scale", "gpu")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)}")
    parser.add_argument("--device", help="cpu or cuda (default: cuda where there is one)")
    parser.add_argument("--lfw", type=Path, default=os.environ.get("FAIRCAL_TEST_LFW"))
    parser.add_argument("--weights", type=Path, default=os.environ.get("FAIRCAL_TEST_WEIGHTS"))
    parser.add_argument("--full", action="store_true", help="every size and setting")
    args = parser.parse_args()
    if unknown := set(args.areas) - set(AREAS):
        parser.error(f"unknown area {unknown.pop()}")
    options = Options(resolve_device(args.device), args.lfw, args.weights, args.full)

    # scikit-learn lists the BLAS libraries at its first use. If faiss's were among them, it would
    # no longer keep its own to one thread inside k-means, and the peers would take twice as long.
    KMeans(1).fit([[0.0]])

    table = []
    for area in args.areas or AREAS:
        for row in import_module(f".{area}", __package__).rows(options):
            if isinstance(row, Skip):
                print(f"skipped {row.work}: {row.reason}", file=sys.stderr)
                continue
            print(f"timed {row.work}", file=sys.stderr)
            table.append(format_cells(row))
    if options.device.type == "cuda":
        hardware = torch.cuda.get_device_name(options.device)
    else:
        hardware = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print(tabulate(table, HEADERS, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
