import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_MEMORY = 99 * 1024  # the least that a GPU of capability 8.0 or more gives a block


@pytest.mark.parametrize(
    ("capability", "only", "spills"), [(86, "CohortCal [a-z]|isotonic.*rows", 10), (90, "", 0)]
)
def test_kernels_compile_and_keep_their_loops_in_registers(capability, only, spills):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "benchmarks.machine_code", str(capability), "--json"]
    command += ["--only", only]
    variables = os.environ | {"TRITON_INTERPRET": "0"}
    lines = subprocess.check_output(command, env=variables, cwd=Path(__file__).parents[2])
    built = [json.loads(line) for line in lines.splitlines()]
    names = {"score_rows", "describe", "score_pairs", "score_matrix", "find_ceilings", "keep_best"}
    assert {kernel["kernel"] for kernel in built} >= names
    assert not [k for k in built if k["spills in loop"] > spills or k["shared"] > SHARED_MEMORY]
