"""The calibrator file: a state dict in safetensors, with a version and a checksum.

A gallery's file is the same, with more tensors and another `what`.
"""

import hashlib
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..core.errors import InputError
from ..core.files import StrPath, atomic_path

VERSION = 3  # every earlier one is read too


def write(path: StrPath, method: str, state: dict[str, Tensor], what: str = "calibrator") -> None:
    """Write the state dict of a calibrator of this method."""
    state = {name: tensor.cpu() for name, tensor in state.items()}
    header = {"format": f"faircal-{what}", "version": str(VERSION), "method": method}
    with atomic_path(path, private=True) as scratch:
        try:
            save_file(state, scratch, header | {"sha256": _digest(state)})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"cannot write {path}: {error}") from error


def read(path: StrPath, what: str = "calibrator") -> tuple[str, dict[str, Tensor]]:
    """The method and the state dict in a calibrator file."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no {what} file {path}")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            if header.get("format") != f"faircal-{what}":
                raise InputError(f"{path} is a safetensors file, but not a {what}")
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is not a {what} file, or is truncated ({error})") from error
    if header.get("version") not in [str(version + 1) for version in range(VERSION)]:
        raise InputError(
            f"{path} has format version {header.get('version')}, and this release reads up to "
            f"version {VERSION}. Upgrade faircal-torch."
        )
    if header.get("sha256") != _digest(state):
        raise InputError(f"{path} is damaged: its contents do not match their checksum")
    return header.get("method", ""), state


def _digest(state: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(state.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
