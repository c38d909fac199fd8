"""The scoring paths, and the choice between them.

`reference` (torch), `cpu` (numba) and `cuda` (Triton) have the same functions.
"""

import os
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.func import debug_unwrap
from torch.nn import Parameter

from . import reference
from .formula import Formula, Fused, Output, require_shapes
from .self_check import get_variant

# A fused kernel takes seconds to compile, once per machine, and a moment to load in each process.
# Only a large call sets that going; from then on small calls use the kernel too.
LARGE = 100_000
HUGE = 2_000_000  # work that is not repeated repays a kernel only from here
VAST = 10_000_000  # from here torch would take longer than the compile, so a call waits for it

Check = Callable[[ModuleType], None]  # raises if a path differs from the reference on a sample

_compiled: set[Hashable] = set()  # the variants that have passed their check
_broken: set[Hashable] = set()
_failures: dict[str, str] = {}  # by type of device
_sizes = ContextVar("sizes", default=(LARGE, VAST))  # from which calls are fused, and wait for it
_last_path: ContextVar[ModuleType] = ContextVar("last_path", default=reference)


def on_best_path(
    call: str,
    score: Callable[[ModuleType, Tensor, Tensor, Output], Tensor],
    check: Callable[..., None],
    n_pairs: int,
    device: torch.device,
    formula: Formula,
    inputs: tuple[Tensor, Tensor],
    output: Output,
) -> Tensor:
    """`score(path, *inputs, output)`, on the path that suits a `call` of `n_pairs` pairs.

    `check` is the function of `self_check` for this call.
    """

    def score_inputs(path: ModuleType) -> Tensor:
        return score(path, *inputs, output)

    def check_variant(path: ModuleType) -> None:
        check(partial(score, path), formula, device, *inputs)

    if torch.compiler.is_compiling():
        return score_inputs(reference)
    (large, vast), fused = _sizes.get(), formula.fused
    if not formula.has_fused_states or not n_pairs or (n_pairs < large and not _compiled):
        return in_torch(score_inputs)
    assert fused is not None
    if any(x.dtype == torch.float64 for x in inputs) or is_traced(*inputs, *fused):
        return in_torch(score_inputs)
    kernel = get_variant(call, device, formula, *inputs)
    if kernel not in _compiled:
        if n_pairs < large:
            return in_torch(score_inputs)
        require_shapes(fused, inputs[0].shape[1])
    run = fused_or_torch if n_pairs >= vast else fused_when_ready
    return run(score_inputs, kernel, device, job_name(call, type(fused)), check_variant)


def in_torch[Result](score: Callable[[ModuleType], Result]) -> Result:
    """`score(path)` on the plain path, which `last_path` then gives."""
    _last_path.set(reference)
    return score(reference)


def job_name(call: str, kind: type[Fused]) -> str:
    """The name of the job in `precompile` that compiles a call for this kind of calibrator."""
    return f"{call}-{kind.__name__}"


def fused_when_ready[Result](
    score: Callable[[ModuleType], Result],
    kernel: Hashable,
    device: torch.device,
    job: str,
    check: Check | None = None,
) -> Result:
    """Like `fused_or_torch`, but in torch while another process compiles `job` for the CPU."""
    is_pending = False
    if kernel not in _compiled and kernel not in _broken and device.type == "cpu":
        with suppress(Exception):  # `fused_or_torch` will meet the fault again, and report it
            is_pending = _background().is_pending(job)
    if not is_pending:
        return fused_or_torch(score, kernel, device, job, check)
    scores = in_torch(score)
    _background().start(job)  # only now, so that this call had all the cores
    return scores


def fused_or_torch[Result](
    score: Callable[[ModuleType], Result],
    kernel: Hashable,
    device: torch.device,
    job: str | None = None,
    check: Check | None = None,
) -> Result:
    """`score(path)` on the fused path of `device`, or in torch if `kernel` does not work there.

    It waits for any compile. `job` names a job of `precompile` that this call makes needless.
    `check` runs before the first use of `kernel`. It synchronizes with the device, so during a
    CUDA graph capture an unchecked kernel is not used.
    """
    is_checked = kernel in _compiled
    if kernel in _broken or (not is_checked and _is_capturing(device)):
        return in_torch(score)
    try:
        path = fused_path(device)
        if check and not is_checked and path is not reference:
            check(path)
        scores = score(path)
        if path is not reference and not is_checked:
            _compiled.add(kernel)  # only now, or another thread's small call would wait for it
            if job and device.type == "cpu":
                _background().mark_done(job)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        path, scores = reference, score(reference)  # raises if the fault is not the kernel's
        _broken.add(kernel)
        cause = f"A fused kernel failed ({type(error).__name__}: {error})"
        _failures[device.type] = cause
        warnings.warn(f"{cause}. Scoring goes on in plain torch.", RuntimeWarning, stacklevel=2)
    _last_path.set(path)
    return scores


def _is_capturing(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def _background() -> ModuleType:
    return import_module(".cpu.background", __package__)  # which imports numba


def obstacle(device: torch.device) -> str | None:
    """Why calls on `device` have had to do without a fused kernel; None if they have not."""
    lacking = _triton_obstacle(device) if device.type == "cuda" else None
    return lacking or _failures.get(device.type)


def last_path() -> str:
    """What this thread's latest scoring call ran on: "torch", "numba" or "triton"."""
    return _last_path.get().NAME


@contextmanager
def compiling_from(n_pairs: int) -> Iterator[None]:
    """Within the block, calls of this many pairs or more are fused, and wait for any compile."""
    token = _sizes.set((n_pairs, n_pairs))
    try:
        yield
    finally:
        _sizes.reset(token)


def is_traced(*inputs: Tensor) -> bool:
    """Whether autograd, `torch.func`, a compiler or a tensor subclass must see every operation."""
    if torch.compiler.is_compiling():
        return True
    backward = torch.is_grad_enabled()
    derived = inputs[0].detach()  # `torch.func.grad` wraps this even if the input is plain
    return any(
        (backward and x.requires_grad)
        or type(x) not in (Tensor, Parameter)
        or debug_unwrap(x) is not x
        or unpack_dual(x).tangent is not None
        for x in (*inputs, derived)
    )


@cache
def fused_path(device: torch.device) -> ModuleType:
    """The fused kernels of `device`, or the reference where it has none."""
    if device.type == "cpu":
        return import_module(".cpu.path", __package__)
    if device.type == "cuda" and _triton_obstacle(device) is None:
        return import_module(".cuda.path", __package__)
    return reference


def _triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on this CUDA device, with the fix; None if they can."""
    if find_spec("triton") is None:
        return "Triton is not installed. It comes with the Linux CUDA builds of torch."
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs a C compiler and the Python headers: apt-get install gcc python3-dev"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "The Triton kernels need compute capability 8.0 (Ampere) or newer."
    return None
