"""What a report was made from: the date, the versions, the settings and hashes of the inputs."""

import hashlib
import platform
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.files import StrPath
from ..core.pairs import LabelledPairs
from ..core.version import __version__
from .methods import Method

LIBRARIES = ("torch", "numpy", "scipy", "numba", "polars")


def record(
    settings: dict[str, Any], methods: Sequence[Method], inputs: dict[str, str]
) -> dict[str, Any]:
    """Plain data, for `provenance.json` and the report's last section."""
    versions = {"faircal-torch": __version__, "python": platform.python_version()}
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": versions | {name: version(name) for name in LIBRARIES},
        "settings": {name: value for name, value in settings.items() if value is not None},
        "methods": {method.name: _describe(method.estimator) for method in methods},
        "sha256": inputs,
    }


def hash_files(paths: Iterable[StrPath]) -> dict[str, str]:
    """By name, the SHA-256 of each file. A name that recurs gets its folders too."""
    hashes: dict[str, str] = {}
    for path in filter(Path.is_file, map(Path, dict.fromkeys(paths))):
        with path.open("rb") as file:
            name = str(path) if path.name in hashes else path.name
            hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


def hash_tensors(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of their bytes, one after another."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def hash_labels(data: LabelledPairs) -> str:
    """Of the pairs and everything known about them."""
    labels = [each.codes for each in (*data.groups.values(), data.folds) if each is not None]
    marks = [] if data.reference is None else [data.reference]
    return hash_tensors([data.people, data.pairs, data.same, *labels, *marks])


def _describe(estimator: object) -> str:
    """The class, with those of its constructor's arguments that it keeps as plain values."""
    kept = {name: getattr(estimator, name, None) for name in signature(type(estimator)).parameters}
    plain = (f"{name}={x!r}" for name, x in kept.items() if isinstance(x, int | float | str))
    return f"{type(estimator).__name__}({', '.join(plain)})"
