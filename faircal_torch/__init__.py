"""Fair, calibrated face verification probabilities for any face model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .core.version import __version__ as __version__

if TYPE_CHECKING:
    from .calibrators import Baseline as Baseline
    from .calibrators import Calibrator as Calibrator
    from .calibrators import CohortCal as CohortCal
    from .calibrators import FairCal as FairCal
    from .calibrators import load as load
    from .core.errors import InputError as InputError
    from .core.errors import SetupError as SetupError
    from .core.faces import Faces as Faces
    from .data import pool_templates as pool_templates
    from .data import read_faces as read_faces
    from .data import read_pairs as read_pairs
    from .data import write_faces as write_faces
    from .evaluation import evaluate as evaluate
    from .export import export_onnx as export_onnx
    from .faces import Backbone as Backbone
    from .faces import embed as embed
    from .gallery import Gallery as Gallery
    from .verifier import FaceVerifier as FaceVerifier

# Names are imported on first use, so that `faircal --help` does not wait for torch.
_HOMES = {
    "Backbone": "faces",
    "Baseline": "calibrators",
    "Calibrator": "calibrators",
    "CohortCal": "calibrators",
    "FaceVerifier": "verifier",
    "Faces": "core.faces",
    "FairCal": "calibrators",
    "Gallery": "gallery",
    "InputError": "core.errors",
    "SetupError": "core.errors",
    "embed": "faces",
    "evaluate": "evaluation",
    "export_onnx": "export",
    "load": "calibrators",
    "pool_templates": "data",
    "read_faces": "data",
    "read_pairs": "data",
    "write_faces": "data",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
