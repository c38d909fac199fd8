"""Running a loop that releases the GIL on several threads.

After each of its operations, torch's OpenMP threads spin for some milliseconds. Other threads would
have to share the cores with them, so where torch has such a team, the work is given to it.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

MIN_BYTES_PER_SHARE = 1 << 20

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# What a compiler emits for `#pragma omp parallel`: task, its argument, threads, flags.
# It is part of OpenMP's stable binary interface on Linux, where torch loads it for all to see.
_omp_parallel = sys.platform == "linux" and getattr(ctypes.CDLL(None), "GOMP_parallel", None)
_OMP_PAUSE_SOFT = 1
_omp_pause = _omp_parallel and getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


def _stop_openmp_threads() -> None:
    """End the forking thread's OpenMP team, so that each process starts its own when it needs one.

    Otherwise the child's first parallel torch operation waits forever for its parent's threads.
    """
    if _omp_pause:
        _omp_pause(_OMP_PAUSE_SOFT)


def _leave_team() -> None:
    """Use plain threads in a forked process, as OpenMP before 5.0 cannot end its team."""
    global _omp_parallel
    _omp_parallel = None


if _omp_parallel:
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_leave_team)


def count_shares(n_rows: int, row_bytes: int) -> int:
    """How many threads are worth using, where a row costs as much as reading `row_bytes`."""
    return max(1, min(torch.get_num_threads(), n_rows, n_rows * row_bytes // MIN_BYTES_PER_SHARE))


def share_out(count: int, loop: Callable[..., None], *arrays: np.ndarray) -> None:
    """Run `loop` on each of `count` equal shares of the rows of `arrays`."""
    if count == 1:
        return loop(*arrays)
    shares = iter([[_share(array, number, count) for array in arrays] for number in range(count)])
    errors: list[BaseException] = []

    # Nothing can be raised through OpenMP. A function could get Ctrl-C on entry, before its `try`,
    # so each thread resumes a generator that is already inside one.
    def work() -> Iterator[None]:
        try:
            yield
            for share in shares:
                loop(*share)
        except BaseException as error:
            errors.append(error)

    threads = torch.get_num_threads() if _omp_parallel else count  # a smaller team ends threads
    workers = [work() for _ in range(threads)]
    for worker in workers:
        next(worker)
    resume_one = partial(next, map(next, workers))
    if _omp_parallel:
        _omp_parallel(_Task(resume_one), None, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            pool.map(resume_one, workers)
    if errors:
        raise errors[0]


def _share(array: np.ndarray, number: int, count: int) -> np.ndarray:
    return array[len(array) * number // count : len(array) * (number + 1) // count]
