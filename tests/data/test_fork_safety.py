"""Reading and writing tables, and `evaluate`, never hang in a forked process."""

import subprocess
import sys

import pytest

SCRIPT = """
import os
import signal
from pathlib import Path

import torch

from faircal_torch import Faces, SetupError, evaluate
from faircal_torch.data import read_faces, read_pairs, write_table

faces = Faces(torch.eye(2), ["a", "b"])
Path("pairs.csv").write_text("image1,image2,same\\na,b,0")
Path("faces.json").write_text('{"a": [1, 2, 3]}')
CALLS = [
    lambda: read_pairs("pairs.csv", faces),
    lambda: read_faces("faces.json"),
    lambda: write_table({"a": [1]}, "output.csv"),
]


def run_calls_in_child():
    if os.fork():
        os.wait()
        return
    signal.alarm(30)
    for call in CALLS:
        try:
            call()
            print("ok", flush=True)
        except SetupError:
            print("refused", flush=True)
    os._exit(0)


run_calls_in_child()
CALLS[0]()
CALLS.append(lambda: evaluate(torch.randn(80, 8), identities=torch.arange(80) // 4, methods=[]))
run_calls_in_child()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="fork is supported only on Linux")
def test_forked_child_reads_tables_unless_parent_started_polars(tmp_path, request):
    script = f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r})\n{SCRIPT}"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.stdout.split() == ["ok"] * 3 + ["refused"] * 4, result.stderr
