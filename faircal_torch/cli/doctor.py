"""Show the device that each library really runs on, and the fix for any that is not on the GPU."""

import argparse

from .options import add_device


def configure(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.epilog = "The exit status is 1 if a check fails. Using the CPU is no failure."


def run(args: argparse.Namespace) -> int:
    from tabulate import tabulate

    from ..core.devices import resolve_device
    from .diagnosis import CHECKS, diagnose

    device = resolve_device(args.device)
    results = [diagnose(part, device) for part in CHECKS]
    print(tabulate([result[:3] for result in results], ["Part", "Version", "Runs on"]), "\n")
    print(*(f"{result.part}: {result.fix}" for result in results if result.fix), sep="\n")
    return int(any(result.runs_on == "FAILED" for result in results))
