"""Locks that a forked child never inherits in a held state.

A fork waits until no other thread holds one. The child therefore sees no half-finished update,
and none of the import or compiler locks that a gallery call takes.
"""

import os
import threading
from weakref import WeakSet

# Fork handlers run in reverse order of registration. These modules have handlers that block calls
# which a lock's holder may still make, so they must be registered before the one below.
import concurrent.futures.thread  # noqa: F401  # isort: skip
import filelock  # noqa: F401

from ..kernels.cpu import threads  # noqa: F401  # its handler makes OpenMP usable in the child

_locks: "WeakSet[threading.RLock]" = WeakSet()
_registry_lock = threading.RLock()
_held_for_fork: "list[threading.RLock]" = []


def create_fork_safe_lock() -> "threading.RLock":
    """Return a reentrant lock that is free in a forked child."""
    with _registry_lock:
        _locks.add(lock := threading.RLock())
    return lock


def _acquire_locks() -> None:
    _registry_lock.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held_for_fork.append(lock)


def _release_locks() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
