import sys

from benchmarks import gpu_check
from benchmarks.gpu_report import format_report

WRITE_ROW = (
    "from benchmarks.gpu_report import *; write_record('benchmark', cells={'Work': 'row 1'})"
)
TESTS = """
import os, sys, pytest
pytestmark = pytest.mark.gpu
sys.modules["betacal"] = None

def test_passes(): pass
def test_fails(): assert 1 + 1 == 3
def test_needs_optional_package(): import betacal
def test_has_misspelled_import(): import no_such_package
def test_needs_absent_data(): open(os.environ["FAIRCAL_TEST_LFW"] + "/sface.npz")
def test_skips(): pytest.skip("stated reason")
"""


def test_parts_after_a_timeout_or_failure_still_run():
    parts = [
        gpu_check.Part("hangs", [sys.executable, "-c", "import time; time.sleep(99)"], 1),
        gpu_check.Part("crashes", [sys.executable, "-c", f"{WRITE_ROW}; 1 / 0"], 30),
        gpu_check.Part("works", [sys.executable, "-c", "pass"], 29),
    ]
    results = gpu_check.run_parts(parts, timeout=30)
    assert [result.exit_status for result in results] == [None, 1, 0]
    assert results[0].seconds < 5
    report = format_report(results)
    for expected in ("GPU check: FAILED", "hangs: timed out", "ZeroDivisionError", "| row 1"):
        assert expected in report


def test_report_separates_failures_from_missing_requirements(tmp_path, monkeypatch):
    (tmp_path / "test_sample.py").write_text(TESTS)
    (tmp_path / "test_import.py").write_text(
        "import sys; sys.modules['polars'] = None; import polars"
    )
    monkeypatch.setenv("FAIRCAL_TEST_LFW", str(tmp_path))
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # or the inner run records nothing
    monkeypatch.setattr(gpu_check, "find_spec", lambda name: None)  # no xdist workers
    _, tests = gpu_check.build_parts("tests", [str(tmp_path), f"--rootdir={tmp_path}"])
    monkeypatch.setattr(gpu_check, "build_parts", lambda *_: [tests])
    assert gpu_check.main(["-o", str(tmp_path / "report.md")]) == 1

    failures, skips = (tmp_path / "report.md").read_text().split("## Skipped")
    assert "6 collected: 1 passed, 2 failed, 3 skipped, 0 not finished" in failures
    assert "assert (1 + 1) == 3" in failures and "no_such_package" in failures
    assert "polars is not installed\n  - `test_import.py`" in skips
    for reason in (
        "betacal is not installed",
        "FAIRCAL_TEST_LFW has no sface.npz",
        "stated reason",
    ):
        assert reason in skips
