"""Checks on what users pass in, made once at the public boundary."""

from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .errors import InputError

ArrayLike = Any  # a tensor, an array, nested lists or a data frame's column

# Between these lengths a vector's squared norm is an ordinary float32.
SHORTEST, LONGEST = 1e-15, 1e15


def as_tensor(values: ArrayLike, name: str) -> Tensor:
    """`values` as a tensor, sharing memory where torch can."""
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        if array.dtype == object:  # a data frame's column of lists
            array = np.array(array.tolist())
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a tensor or an array of numbers: {error}") from error


def as_embeddings(values: ArrayLike, name: str, width: int | None = None) -> Tensor:
    """A `[N, D]` floating-point tensor, of the given width if there is one."""
    first = values[0] if isinstance(values, list | tuple) and values else values
    if isinstance(first, str | PathLike):
        raise InputError(f"{name} must be an array of numbers, not paths: `embed` the photos first")
    table = as_tensor(values, name)
    if table.ndim == 3 and table.shape[1] == 1:  # a loop over photos gives batches of one
        table = table[:, 0]
    if table.ndim != 2 or table.shape[1] == 0:
        raise InputError(f"{name} must have shape [faces, width], not {list(table.shape)}")
    if not table.is_floating_point():
        raise InputError(f"{name} must be floating point, not {table.dtype}")
    if width is not None and table.shape[1] != width:
        raise InputError(
            f"{name} has width {table.shape[1]}, but the calibrator is for width {width}. "
            "Use embeddings from the backbone that it was fitted on."
        )
    return table


def as_pairs(values: ArrayLike, n_faces: int) -> Tensor:
    """A `[P, 2]` int32 or int64 tensor of row numbers below `n_faces`."""
    pairs = as_tensor(values, "pairs")
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise InputError(f"pairs must have shape [pairs, 2], not {list(pairs.shape)}")
    if pairs.is_floating_point() or pairs.dtype == torch.bool:
        raise InputError(f"pairs must hold integer row numbers, not {pairs.dtype}")
    if pairs.dtype != torch.int32:
        pairs = pairs.long()
    if not torch.compiler.is_compiling() and len(pairs):
        for row in map(int, pairs.aminmax()):
            if not 0 <= row < n_faces:
                raise InputError(
                    f"pairs names row {row}, which is out of range for {n_faces} embeddings"
                )
    return pairs


def as_booleans(values: ArrayLike, name: str, count: int, item: str) -> Tensor:
    """A `[count]` boolean tensor from booleans, or from zeros and ones."""
    flags = as_tensor(values, name)
    if flags.shape != (count,):
        raise InputError(f"{name} must have one label per {item}, [{count}], not {[*flags.shape]}")
    if flags.dtype != torch.bool and (other := (flags != 0) & (flags != 1)).any():
        raise InputError(f"{name} must hold 0 or 1, not {flags[other][0].item()}")
    return flags.bool()


def require_usable(table: Tensor, name: str, rows: Tensor | None = None) -> None:
    """Raise for the first of `rows` (by default, of all rows) that has no direction."""
    chosen = table if rows is None else table[rows.to(table.device)]
    norms = torch.linalg.vector_norm(chosen.detach().float(), dim=1)
    unusable = (~((norms > SHORTEST) & (norms < LONGEST))).nonzero()[:, 0].tolist()
    if not unusable:
        return
    vector = chosen[unusable[0]]
    if not vector.isfinite().all():
        cause = "holds NaN or infinite values"
    elif not vector.any():
        cause = "is a zero vector"
    else:
        cause = f"has a length outside {SHORTEST:g} to {LONGEST:g}"
    row = unusable[0] if rows is None else int(rows[unusable[0]])
    raise InputError(
        f"row {row} of {name} {cause}. If photos had no face, pass the result of `embed` itself "
        "in place of its `.embeddings`, or leave those rows out."
    )
