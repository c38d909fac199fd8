"""How the CPU kernels are compiled and cached.

Decorate every numba function with one of these: `njit(cache=True)` raises at import if no cache
directory is writable.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

# NaN must survive, so fastmath is never whole. Only sums over a vector may be reordered.
_FUSE, _REORDER = {"contract", "nsz"}, {"contract", "nsz", "reassoc"}


class _BestEffortCache(FunctionCache):
    """numba's cache, except that a failed write (a full disk) does not abort the compiling call."""

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


@cache
def _digest(name: str) -> str:
    """Of all that a module's kernels are compiled from: its source, and what it has imported."""
    module = sys.modules[name]
    parts = [inspect.getsource(module)]
    for key, value in vars(module).items():
        home = getattr(value, "__module__", name)
        if isinstance(value, int | float):
            parts.append(f"{key}={value}")
        elif home != name and home.startswith(__package__):
            parts.append(_digest(home))
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


def _cached(function: Callable[..., Any], fastmath: set[str]) -> Any:
    # numba's cache notices changes only to a function's own file, and would go on running the old
    # code of whatever it calls. The name is part of the cache's key.
    function.__qualname__ += f"_{_digest(__name__)}{_digest(function.__module__)}"
    compiled = njit(nogil=True, error_model="numpy", fastmath=fastmath)(function)
    with suppress(RuntimeError):  # no folder can be written, as in a read-only container
        compiled._cache = _BestEffortCache(function)  # what `enable_caching` sets
    return compiled


kernel = partial(_cached, fastmath=_FUSE)
summing_kernel = partial(_cached, fastmath=_REORDER)
# These allocate nothing and count no references: threads would fight over a shared array's count.
inline = njit(forceinline=True, error_model="numpy", fastmath=_FUSE, _nrt=False)
inline_sum = njit(forceinline=True, error_model="numpy", fastmath=_REORDER, _nrt=False)
