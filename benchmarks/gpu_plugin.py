"""The pytest plugin of `gpu_check`.

It records each result as it arrives. A test that fails only because a package or a data file is
absent is reported as skipped, with that reason.
"""

import os
import re
from collections.abc import Generator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pytest

from .gpu_report import write_record

# The packages that a GPU machine may lack. Any other import error is a failure.
OPTIONAL_MODULES = (
    "betacal",
    "facenet_pytorch",
    "faiss",
    "fastexcel",
    "insightface",
    "llreval",
    "pillow_heif",
    "polars",
    "pooch",
    "torchcodec",
    "xlsxwriter",
)
MISSING_FILE_PATTERN = r"(?:/| holds no )([\w./-]*\w)"  # follows a directory in an error message
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ  # the controller receives its reports


def find_missing_requirement(error: BaseException | None) -> str | None:
    """The skip reason if an absent package or data file caused `error`, else None."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            module = error.name.partition(".")[0]
            if module in OPTIONAL_MODULES and find_spec(module) is None:
                return f"{module} is not installed"
        for variable, directory in os.environ.items():
            if re.fullmatch("FAIRCAL_TEST_[A-Z]+", variable) and Path(directory).is_absolute():
                match = re.search(re.escape(directory) + MISSING_FILE_PATTERN, str(error))
                if match and not Path(directory, match[1]).exists():
                    return f"{variable} has no {match[1]}"
        error = error.__cause__
    return None


def _skip_if_requirement_is_missing(report: Any, call: pytest.CallInfo | None) -> None:
    if not (report.failed and call and call.excinfo):
        return
    if reason := find_missing_requirement(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, reason)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    report = yield
    _skip_if_requirement_is_missing(report, getattr(report, "call", None))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo) -> Generator[None, Any, Any]:
    report = yield
    _skip_if_requirement_is_missing(report, call)
    return report


def pytest_collection_finish(session: pytest.Session) -> None:
    write_record("collected", names=[item.nodeid for item in session.items])


def pytest_runtest_logstart(nodeid: str) -> None:
    if not IS_WORKER:
        write_record("started", name=nodeid)


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not IS_WORKER:
        _record_failure_or_skip(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if IS_WORKER:
        return
    if report.passed and report.when == "call":
        write_record("passed", name=report.nodeid, seconds=report.duration)
    _record_failure_or_skip(report)


def _record_failure_or_skip(report: Any) -> None:
    if report.failed:
        write_record("failed", name=report.nodeid, traceback=report.longreprtext)
    elif report.skipped:
        reason = getattr(report, "wasxfail", None)
        reason = report.longrepr[2].removeprefix("Skipped: ") if reason is None else reason
        write_record("skipped", name=report.nodeid, reason=reason)
