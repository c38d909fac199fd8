"""Filling numba's disk cache from another process, so that no call has to wait for a compile.

A thread would hold the GIL for most of the compile, and leave locks held in a forked child. The
process is not this one's child, so there is nothing to stop or reap at exit. All that the two share
is the cache folder, where empty files mark a job as started and as done.
"""

import hashlib
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba

from .simd import FEATURES
from .vectors import aligned

PATIENCE = 120  # seconds, after which a job that was started is taken to have died

_LAUNCHER = "import subprocess, sys; subprocess.Popen(sys.argv[1:])"


def is_pending(job: str) -> bool:
    """Whether another process is compiling this job, or `start` can have one do so."""
    if aligned.stats.cache_path is None or getattr(sys, "frozen", False):
        return False
    if _mark(job, "done").exists():
        return False
    started = _mark(job, "started")
    return not started.exists() or abs(time.time() - started.stat().st_mtime) < PATIENCE


def start(job: str) -> None:
    """Have `kernels.precompile` run this job, unless any process has seen to that already."""
    python, nowhere = sys.executable, subprocess.DEVNULL
    command = [python, "-P", "-m", "faircal_torch.kernels.precompile", job]
    try:
        _mark(job, "started").touch(exist_ok=False)
        subprocess.run(
            [python, "-I", "-S", "-c", _LAUNCHER, *command],
            stdin=nowhere,
            stdout=nowhere,
            stderr=nowhere,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,
            check=True,
        )
    except FileExistsError:
        pass
    except (OSError, subprocess.CalledProcessError):
        mark_done(job)


def mark_done(job: str) -> None:
    """From now on callers use this job's kernels, and compile any that the cache lacks."""
    if aligned.stats.cache_path is not None:
        with suppress(OSError):
            _mark(job, "done").touch()


def _mark(job: str, state: str) -> Path:
    return Path(aligned.stats.cache_path, f"{job}-{_build()}.{state}")


@cache
def _build() -> str:
    """A digest that changes whenever the cached kernels may no longer serve."""
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {FEATURES}".encode())
    for source in sorted(Path(__file__).parent.parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
