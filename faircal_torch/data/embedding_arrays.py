"""Embeddings that were saved as arrays or tensors: .npz, .npy, .pt and .safetensors."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ..core.checkpoints import load_checkpoint
from ..core.errors import InputError
from .text import check_zip_size

Arrays = Mapping[str, Any]


def _read_npz(path: Path) -> Arrays:
    check_zip_size(path)
    return np.load(path)  # it reads an array when asked, and closes when dropped


def _read_npy(path: Path) -> Arrays:
    with path.open("rb") as file:
        return {"embeddings": np.lib.format.read_array(file)}


def _read_pt(path: Path) -> Arrays:
    saved = load_checkpoint(path)
    return saved if isinstance(saved, Mapping) else {"embeddings": saved}


def _read_safetensors(path: Path) -> Arrays:
    with safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("format") == "faircal-gallery":
            raise InputError("it is a saved gallery, which `Gallery.load` opens in Python")
        saved = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if names := (file.metadata() or {}).get("names"):
            saved["names"] = json.loads(names)
    return saved


READERS: dict[str, Callable[[Path], Arrays]] = {
    ".npz": _read_npz,
    ".npy": _read_npy,
    ".pt": _read_pt,
    ".pth": _read_pt,
    ".safetensors": _read_safetensors,
}


def embeddings_and_names(saved: Arrays, keys: Mapping[str, str]) -> tuple[Tensor, list[str] | None]:
    """From two arrays, or from one vector per name. `keys` may give the two arrays' own names."""
    for role in keys.keys() & {"embedding", "name"}:
        if keys[role] not in saved:
            raise InputError(f"it has no array named {keys[role]!r}, only {list(saved)[:5]}")
    if (key := keys.get("embedding", "embeddings")) in saved:
        names = saved.get(keys.get("name", "names"))
        rows = _as_floats(saved[key])
        if rows.ndim > 2:  # a loop over photos gives batches of one
            rows = rows.squeeze(1)
        return rows, None if names is None else as_strings(names)
    values = [saved[name] for name in saved]
    if not all(map(_is_vector, values)) or len({np.shape(value)[-1] for value in values}) != 1:
        raise InputError(
            f"it has no array named 'embeddings', only {list(saved)[:5]}, and is not one vector "
            "per photo's name. Choose with --column embedding=KEY --column name=KEY."
        )
    return _as_floats(values), as_strings(saved)


def as_strings(values: Any) -> list[str]:
    """Any array or list as text."""
    items = values.reshape(-1).tolist() if isinstance(values, np.ndarray | Tensor) else values
    return [
        item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)
        for item in items
    ]


def _is_vector(value: Any) -> bool:
    is_numeric = isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "fiu"
    )
    return is_numeric and value.ndim > 0 and value.shape[:-1] in ((), (1,))


def _as_floats(values: Any) -> Tensor:
    if isinstance(values, list) and values and all(map(_is_vector, values)):
        values = torch.stack([_as_floats(vector).flatten() for vector in values])
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        values = torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if not isinstance(values, Tensor) or values.is_complex():
        kind = getattr(values, "dtype", type(values).__name__)
        raise InputError(f"embeddings must be one array of real numbers, not {kind}")
    return (values if values.is_floating_point() else values.float()).detach().contiguous()
