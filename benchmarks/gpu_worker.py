"""One part of `gpu_check` other than the tests: `python -m benchmarks.gpu_worker PART`."""

import os
import platform
import sys
from collections.abc import Iterator
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import torch

from .gpu_report import write_record
from .harness import HEADERS, Options, Row, Skip, format_cells

PACKAGES = (
    "torch",
    "triton",
    "numba",
    "numpy",
    "onnxruntime",
    "onnxruntime-gpu",
    "faiss-gpu",
    "faiss-cpu",
    "torchcodec",
    "facenet-pytorch",
    "polars",
    "pytest-xdist",
)


def describe_environment() -> Iterator[tuple[str, str]]:
    """The names and values of the versions, the data directories and the device."""
    yield "Python", f"{platform.python_version()} on {platform.machine()}, {os.cpu_count()} cores"
    for name in PACKAGES:
        yield name, next((found.version for found in distributions(name=name)), "not installed")
    for variable in ("FAIRCAL_TEST_LFW", "FAIRCAL_TEST_WEIGHTS"):
        yield variable, os.environ.get(variable, "not set")
    yield "CUDA", str(torch.version.cuda)
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties("cuda")
        yield "Device", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB"


def run_benchmark(name: str, options: Options) -> Iterator[Row | Skip]:
    """The rows of the benchmark `name`, a key of `gpu_check.BENCHMARK_WEIGHTS`."""
    from faircal_torch import CohortCal, FairCal

    from . import gpu, search

    if name == "embed":
        yield from gpu.time_embedding(options, image_count=6_000)
    elif name == "search":
        files = ("facenet-webface.npz", "pairs-lookalike.csv.gz")
        has_files = options.lfw and all((options.lfw / file).exists() for file in files)
        if not has_files or find_spec("polars") is None:
            reason = f"needs polars, and {' and '.join(files)} in FAIRCAL_TEST_LFW"
            yield Skip("search of LFW-like embeddings (synthetic ones were timed)", reason)
            options = Options(options.device, None, None, full=False)
        yield from search.rows(options)
    else:
        yield from gpu.time_calibrator({"FairCal": FairCal, "CohortCal": CohortCal}[name], options)


def main(name: str) -> None:
    if name == "environment":
        for setting, value in describe_environment():
            write_record("environment", name=setting, value=value)
        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device. Run `faircal doctor` for the cause.")
        return
    if not torch.cuda.is_available():
        write_record("skipped", name=f"benchmark: {name}", reason="no CUDA device")
        return
    directories = (os.environ.get(f"FAIRCAL_TEST_{suffix}") for suffix in ("LFW", "WEIGHTS"))
    lfw, weights = (Path(directory) if directory else None for directory in directories)
    for row in run_benchmark(name, Options(torch.device("cuda"), lfw, weights, full=False)):
        if isinstance(row, Skip):
            write_record("skipped", name=f"benchmark: {row.work}", reason=row.reason)
        else:
            write_record("benchmark", cells=dict(zip(HEADERS, format_cells(row), strict=True)))


if __name__ == "__main__":
    main(sys.argv[1])
