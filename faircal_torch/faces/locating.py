"""From what a user passes as a model or a detector to its module or file."""

import copy
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..core.errors import InputError
from ..core.files import StrPath
from .detectors.base import Detector
from .facenet import load_facenet
from .insightface_packs import open_pack, unwrap
from .preprocess import Preprocess
from .runtimes.exported import ExportedModel
from .runtimes.outputs import Output
from .runtimes.pt2 import SavedProgram
from .weights import BACKBONES, SCRFD, weights_file

MODEL_FILES = (".onnx", ".pt2")


class Located(NamedTuple):
    """A model's name, its module or ONNX file, and what else comes with it.

    Attributes:
        output: Which output of the source still has to be taken.
    """

    name: str
    source: nn.Module | Path
    output: Output = None
    preprocess: Preprocess | None = None
    detector: Path | None = None


def locate_model(model: Any, output: Output, weights: StrPath | None) -> Located:
    """Find, download or copy whatever `Backbone` takes as a model."""
    if isinstance(model, str) and model in BACKBONES:
        path = weights_file(model, BACKBONES[model], weights)
        source = load_facenet(path) if BACKBONES[model].file.endswith(".pt") else path
        return Located(model, source, output, BACKBONES[model].preprocess)
    if weights is not None:
        raise InputError("weights are for a named backbone; your own model brings its weights")
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, fx.GraphModule) and hasattr(model, "range_constraints"):
        return Located("ExportedProgram", ExportedModel.of_module(copy.deepcopy(model), output))
    if isinstance(model, nn.Module):
        return Located(type(model).__name__, copy.deepcopy(model), output)
    if not isinstance(model, str | os.PathLike):
        path, preprocess, detector = unwrap(model)
        return Located(path.name, path, output, preprocess, detector)
    path = Path(model).expanduser()
    if path.is_dir():
        # insightface guesses a pack's scaling from the names of its nodes, so that is not taken.
        path, _, detector = unwrap(open_pack(path))
        return Located(path.name, path, output, detector=detector)
    if path.suffix.lower() not in MODEL_FILES:
        raise InputError(
            f"the backbone must be {', '.join(BACKBONES)}, or an .onnx or .pt2 file, not "
            f"{str(model)!r}. A named model's file goes in --weights; your own PyTorch module is "
            "wrapped in Python, or saved with torch.export."
        )
    if not path.is_file():
        raise InputError(f"the backbone file {path} does not exist")
    if path.suffix.lower() == ".pt2":
        program = SavedProgram(path)
        return Located(path.name, ExportedModel(program, program.batch_size, output))
    return Located(path.name, path, output)


def locate_detector(
    detector: StrPath | Detector | None, weights: StrPath | None
) -> Path | Detector | None:
    """The user's own detector, the SCRFD file to detect with, or None for MTCNN."""
    if callable(detector):
        return detector
    if detector in (None, "mtcnn"):
        return None
    if detector == "scrfd":
        if weights is not None:  # beside the backbone's weights, as in a pack
            place = Path(weights).expanduser()
            with suppress(InputError):
                return weights_file("scrfd", SCRFD, place if place.is_dir() else place.parent)
        return weights_file("scrfd", SCRFD, None)
    if not Path(str(detector)).is_file():
        raise InputError(
            f"detector must be mtcnn, scrfd, an SCRFD file or a function, not {str(detector)!r}"
        )
    return Path(str(detector))


def detector_name(located: Path | Detector | None) -> str:
    """What an `Origin` calls this detector."""
    if callable(located):
        return getattr(located, "__name__", type(located).__name__)
    return "scrfd" if located else "mtcnn"
