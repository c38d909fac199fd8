"""The files and preprocessing of the models that users have in insightface."""

from pathlib import Path
from typing import Any

from ..core.errors import InputError
from .detectors.scrfd import import_insightface
from .preprocess import Preprocess


def open_pack(folder: Path) -> Any:
    """A pack's folder as a `FaceAnalysis`, which knows what each of its files is."""
    app = import_insightface("app")
    try:
        tasks = ["detection", "recognition"]
        return app.FaceAnalysis(folder, allowed_modules=tasks, providers=["CPUExecutionProvider"])
    except Exception as error:  # a bare AssertionError for a pack with no detector
        raise InputError(
            f"{folder} is not an insightface pack with a detector and a recognition model"
        ) from error


def unwrap(model: Any) -> tuple[Path, Preprocess, Path | None]:
    """The file, preprocessing and detector file of a `FaceAnalysis` or an `ArcFaceONNX`."""
    detector = getattr(model, "det_model", None)
    recogniser = model.models.get("recognition") if detector else model
    if getattr(recogniser, "taskname", None) != "recognition":
        raise InputError(
            "a backbone must be a name, an nn.Module, an .onnx file, or an insightface model or "
            f"pack for recognition, not this {type(model).__name__}"
        )
    preprocess = Preprocess(
        size=recogniser.input_size[::-1],
        mean=recogniser.input_mean,
        std=recogniser.input_std,
        channels="rgb",
        align="five-point",
    )
    return Path(recogniser.model_file), preprocess, Path(detector.model_file) if detector else None
