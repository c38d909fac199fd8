"""Run the GPU tests, then short benchmarks, and write one Markdown report.

Each part runs in a subprocess with a timeout, and appends its results to a JSON Lines file as they
arrive, so a part that fails or times out loses nothing. The exit status is 1 if any part fails.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from .gpu_report import RECORDS_VARIABLE, PartResult, format_report, read_records

ROOT = Path(__file__).resolve().parents[1]
TIMEOUT_SECONDS = 460
MAX_WORKER_COUNT = 12  # each holds a CUDA context
THREADS_PER_WORKER = 2
BENCHMARK_WEIGHTS = {"FairCal": 4, "CohortCal": 4, "search": 3, "embed": 4}


class Part(NamedTuple):
    """One subprocess. `weight` sets its timeout, as a fraction of the remaining time."""

    name: str
    command: list[str]
    weight: float
    variables: dict[str, str] | None = None


def build_parts(only: str | None, pytest_arguments: Sequence[str]) -> list[Part]:
    """The parts in execution order. The benchmarks come last and run one at a time."""
    worker = [sys.executable, "-m", "benchmarks.gpu_worker"]
    parts = [Part("environment", [*worker, "environment"], 3)]
    if only != "benchmarks":
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short"]
        command += ["-p", "benchmarks.gpu_plugin", "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors"]
        variables = {}
        if find_spec("xdist"):
            worker_count = min(os.cpu_count() or 1, MAX_WORKER_COUNT)
            command += ["-n", str(worker_count), "--dist=worksteal"]
            variables["OMP_NUM_THREADS"] = str(THREADS_PER_WORKER)
        parts.append(Part("tests", [*command, *pytest_arguments], 27, variables))
    if only != "tests":
        for name, weight in BENCHMARK_WEIGHTS.items():
            parts.append(Part(f"benchmark: {name}", [*worker, name], weight))
    return parts


def run_parts(parts: Sequence[Part], timeout: float) -> list[PartResult]:
    """Run all `parts` within `timeout` seconds. Time that one leaves goes to the later ones."""
    deadline, results = time.monotonic() + timeout, []
    for index, part in enumerate(parts):
        fraction = part.weight / sum(later.weight for later in parts[index:])
        result = run_part(part, fraction * (deadline - time.monotonic()))
        print(f"{part.name}: {result.status} after {result.seconds:.0f} s", file=sys.stderr)
        results.append(result)
    return results


def run_part(part: Part, timeout: float) -> PartResult:
    """Run `part`, and kill its process group after `timeout` seconds."""
    with TemporaryDirectory() as directory:
        records_path, log_path = Path(directory, "records.jsonl"), Path(directory, "log")
        records_path.touch()
        search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        variables = {"PYTHONPATH": search_path, RECORDS_VARIABLE: str(records_path)}
        start = time.monotonic()
        with log_path.open("wb") as log:
            process = subprocess.Popen(
                part.command,
                cwd=ROOT,
                env=os.environ | variables | (part.variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            exit_status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            exit_status = None
        finally:
            with suppress(ProcessLookupError):  # surviving workers would disturb the timings
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        seconds, output = time.monotonic() - start, log_path.read_text(errors="replace")
        return PartResult(part.name, exit_status, seconds, read_records(records_path), output)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu-check.md"))
    parser.add_argument("--only", choices=("tests", "benchmarks"))
    parser.add_argument(
        "--timeout",
        type=float,
        default=TIMEOUT_SECONDS,
        help="seconds for all parts together (default: %(default)s)",
    )
    parser.add_argument("pytest_arguments", nargs="*", help="passed to pytest; put -- before them")
    args = parser.parse_args(argv)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for name in [name for name in os.environ if name.startswith("FAIRCAL_TEST_")]:
        if os.environ[name] and Path(os.environ[name]).is_dir():  # tests change directory
            os.environ[name] = str(Path(os.environ[name]).resolve())

    results = run_parts(build_parts(args.only, args.pytest_arguments), args.timeout)
    args.output.write_text(format_report(results), encoding="utf-8")
    print(f"Wrote {args.output}")
    return int(any(result.exit_status != 0 for result in results))


if __name__ == "__main__":
    sys.exit(main())
