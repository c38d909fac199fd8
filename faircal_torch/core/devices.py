"""Choosing the device that work runs on, and its arithmetic."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .errors import InputError, SetupError

_precision_lock = threading.Lock()
_saved_precisions: list[tuple[str, str]] = []  # one stack for the open blocks of all threads


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """The device asked for; by default the first GPU that torch can use, else the CPU."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if device is None:
        first = next((index for index in range(count) if not too_old(index)), None)
        return torch.device("cpu" if first is None else f"cuda:{first}" if first else "cuda")
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"device must be cpu, cuda or cuda:N, not {device!r}") from error
    if device.type == "cuda":
        index = device.index or 0
        if cause := too_old(index) if index < count else f"torch sees {count} CUDA devices":
            raise SetupError(
                f"{device} was asked for, but {cause}. "
                "Use the device cpu, or run `faircal doctor` for the fix."
            )
    return device


def too_old(index: int) -> str | None:
    """Why this build of torch has no code for GPU number `index`; None if it has."""
    built = [int(code) for code in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built, default=0):
        return None
    name = torch.cuda.get_device_name(index)
    return f"the {name} has compute capability {major}.{minor}, and torch needs {min(built) / 10}"


def select_cuda_device(device: torch.device) -> AbstractContextManager:
    """Make a CUDA `device` current within the block, and restore the previous one afterwards.

    onnxruntime calls `cudaSetDevice` and does not restore it.
    """
    is_usable = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.device(device) if is_usable else nullcontext()


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within the block, a GPU keeps all of float32's bits in convolutions and products.

    The settings are global, so they are restored when the last thread leaves its block.
    """
    backends: Any = torch.backends
    convolutions, products = backends.cudnn.conv, backends.cuda.matmul
    with _precision_lock:
        _saved_precisions.append((convolutions.fp32_precision, products.fp32_precision))
        convolutions.fp32_precision = products.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _precision_lock:
            convolutions.fp32_precision, products.fp32_precision = _saved_precisions.pop()
