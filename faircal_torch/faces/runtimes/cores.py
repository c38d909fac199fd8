"""Giving each CPU core work of its own.

A network runs faster on one small input per core than on a batch that the cores share: the input
stays in the core's cache from layer to layer, and no core waits for another after each layer. Its
results then also do not depend on the number of cores.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from threading import Barrier

import torch


def on_each_core[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """`function` of each item, in order and without gradients, with torch on one thread each."""
    function, count = torch.no_grad()(function), torch.get_num_threads()
    if count == 1:  # so too inside a worker
        return [function(item) for item in items]
    return list(_workers(count, os.getpid()).map(function, items))


@lru_cache(maxsize=1)
def _workers(count: int, process: int) -> ThreadPoolExecutor:
    """Threads that last, since oneDNN caches its kernels by thread. A fork needs new ones."""
    pool, all_started = ThreadPoolExecutor(count, "faircal-core"), Barrier(count)

    def start(_: int) -> None:
        torch.get_num_threads()  # a thread's first call sets its count, and would undo the next
        torch.set_num_threads(1)
        all_started.wait(timeout=60)

    try:
        list(pool.map(start, range(count)))
    finally:
        torch.set_num_threads(count)  # the latest setting is also that of threads yet to start
    return pool
