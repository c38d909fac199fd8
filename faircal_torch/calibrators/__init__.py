"""Calibrators: modules that turn two embeddings into the probability of "same person"."""

import torch

from ..core.devices import resolve_device
from ..core.errors import InputError
from ..core.files import StrPath
from . import storage
from .base import METHODS, Calibrator
from .cohortcal.calibrator import CohortCal
from .faircal import Baseline, FairCal

__all__ = ["METHODS", "Baseline", "Calibrator", "CohortCal", "FairCal", "load"]


def load(path: StrPath, device: str | torch.device = "cpu") -> Calibrator:
    """Read a file written by `Calibrator.save`, onto `device`. It holds no code.

    A file that is damaged or malformed is an `InputError`. A calibrator of your own loads once its
    class has been imported.

    Example:
        >>> embeddings, people, _ = synthetic_faces(n_people=60, photos=3, width=16)
        >>> Baseline().fit(embeddings, identities=people).save("cal.safetensors")
        >>> load("cal.safetensors").width
        16
    """
    return restore(path, *storage.read(path)).to(resolve_device(device))


def restore(path: StrPath, method: str, state: dict[str, torch.Tensor]) -> Calibrator:
    """The calibrator with this state, which was read from `path`."""
    if method not in METHODS:
        raise InputError(
            f"{path} holds the unknown method {method!r}. Import the module that defines it "
            "before loading, or upgrade faircal-torch if a later release wrote it."
        )
    try:
        calibrator = METHODS[method].restore(state)
        calibrator.summary()  # raises if it is not fitted
    except InputError as error:
        raise InputError(f"{path} cannot be used: {error}") from error
    return calibrator
