"""The disk cache of the CPU kernels, and the process that fills it in the background."""

import errno
import os
import subprocess
import sys
import time
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from numba.core.caching import IndexDataCacheFile
from torch.testing import assert_close

from faircal_torch import FairCal
from faircal_torch.kernels import dispatch, precompile
from faircal_torch.kernels.cpu import background, jit
from faircal_torch.synthetic import synthetic_faces

JOB = "score_pairs-ClusterTensors"


@pytest.fixture
def large_call(tmp_path, monkeypatch):
    """A large call, as on a machine where no job was ever started. It returns the path taken."""
    monkeypatch.setattr(background, "_mark", lambda job, state: tmp_path / f"{job}.{state}")
    monkeypatch.setattr(dispatch, "_compiled", set())
    monkeypatch.setattr(dispatch, "_broken", set())
    table, identities, _ = synthetic_faces(n_people=60, photos=3, width=16)
    cal = FairCal(3, shrinkage=0).fit(table, identities=identities)
    pairs = torch.randint(len(table), (dispatch.LARGE, 2))
    expected = cal.score_pairs(table.double(), pairs).float()

    def call():
        assert_close(cal.score_pairs(table, pairs), expected, atol=1e-4, rtol=0)
        return dispatch.last_path()

    token = dispatch._sizes.set((dispatch.LARGE, dispatch.VAST))
    yield call
    dispatch._sizes.reset(token)


@pytest.fixture
def launch(monkeypatch):
    monkeypatch.setattr(background.subprocess, "run", mock := Mock())
    return mock


def test_large_calls_go_on_in_torch_until_their_job_is_done(large_call, launch):
    assert [large_call(), large_call()] == ["torch", "torch"]
    launch.assert_called_once()
    assert launch.call_args.args[0][-1] == JOB
    background.mark_done(JOB)
    assert large_call() == "numba"


def test_a_job_that_died_is_compiled_by_the_caller(large_call, launch, tmp_path):
    assert large_call() == "torch"
    os.utime(tmp_path / f"{JOB}.started", (0, time.time() - background.PATIENCE - 1))
    assert large_call() == "numba"


def test_so_is_one_that_cannot_be_started(large_call, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "no-python"))
    assert [large_call(), large_call()] == ["torch", "numba"]


def test_a_call_that_waited_leaves_no_job_for_later_processes(large_call, launch):
    with dispatch.compiling_from(dispatch.LARGE):
        assert large_call() == "numba"
    dispatch._compiled.clear()
    assert large_call() == "numba"
    launch.assert_not_called()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("job", precompile.JOBS)
def test_every_job_runs_its_kernels(job):
    precompile.JOBS[job]()
    assert dispatch.last_path() == "numba"


def test_on_a_new_machine_the_compile_outlives_the_first_program(tmp_path):
    code = """
import os, sys, torch
from numba.core import event
from faircal_torch import FairCal
from faircal_torch.kernels import dispatch
from faircal_torch.synthetic import synthetic_faces
table, identities, _ = synthetic_faces(n_people=60, photos=3, width=16)
cal = FairCal(3, shrinkage=0).fit(table, identities=identities)
with event.install_recorder("numba:compile") as compiles:
    cal.score_pairs(table, torch.randint(180, (dispatch.LARGE, 2)))
try:
    os.wait()
except ChildProcessError:
    print(dispatch.last_path(), len(compiles.buffer))
"""

    def run():
        variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)

    assert run() == "torch 0\n"
    assert not any(tmp_path.rglob("*.done"))
    deadline = time.monotonic() + 2 * background.PATIENCE
    while not any(tmp_path.rglob("*.done")) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert run() == "numba 0\n"


@pytest.mark.parametrize("write_method", ["_save_index", "_save_data"])
def test_kernel_runs_when_cache_write_fails(write_method, tmp_path, monkeypatch):
    (tmp_path / f"kernel{write_method}.py").write_text("def increment(x): return x + 1")
    monkeypatch.syspath_prepend(tmp_path)
    failing_write = Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    monkeypatch.setattr(IndexDataCacheFile, write_method, failing_write)
    assert jit.kernel(import_module(f"kernel{write_method}").increment)(1) == 2
    failing_write.assert_called_once()


def test_the_cache_key_follows_what_a_module_imports_and_not_where_it_lies(tmp_path, monkeypatch):
    def digest(folder, callee="x + 1", size=4):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "sizes.py").write_text(f"SIZE = {size}")
        (tmp_path / folder / "callee.py").write_text(f"def step(x): return {callee}")
        (tmp_path / folder / "caller.py").write_text(
            "from .callee import step\nfrom .sizes import SIZE"
        )
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(jit, "__package__", folder)
        return jit._digest(import_module(f"{folder}.caller").__name__)

    first = digest("first")
    assert digest("moved") == first
    assert len({first, digest("edited", callee="x + 2"), digest("resized", size=8)}) == 3
