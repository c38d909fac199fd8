"""Refusing to run polars in a forked process, where it would deadlock.

polars starts its thread pools at its first query, and `fork` copies them without their threads.
"""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from ..core.errors import SetupError

_WORKER_THREAD_NAME = re.compile(rb"polars-\d|async-executor")

_parent_has_workers = False
_workers_are_lost = False


def check_fork_safety() -> None:
    """Raise `SetupError` if this process was forked from one in which polars had run a query."""
    if _workers_are_lost:
        raise SetupError(
            "cannot read or write a table, or run evaluate, in this process: it was forked after "
            "polars had started its threads, so polars would deadlock. Make the call before the "
            "fork, or use the multiprocessing start method 'spawn' or 'forkserver'."
        )


def _list_thread_names() -> list[bytes]:
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has exited since it was listed
            names.append(path.read_bytes())
    return names


def _record_workers() -> None:
    global _parent_has_workers
    names = _list_thread_names() if "polars" in sys.modules else []
    _parent_has_workers = any(map(_WORKER_THREAD_NAME.match, names))


def _mark_workers_lost() -> None:
    global _workers_are_lost
    _workers_are_lost |= _parent_has_workers


if sys.platform == "linux":
    os.register_at_fork(before=_record_workers, after_in_child=_mark_workers_lost)
