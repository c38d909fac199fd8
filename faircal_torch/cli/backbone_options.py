"""The options that choose a face model and how photos reach it."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError

if TYPE_CHECKING:
    from ..calibrators import Calibrator
    from ..faces import Backbone

PREPROCESSING = ("preprocess", "size", "mean", "std", "channels", "align")


def add_backbone_options(parser: argparse.ArgumentParser) -> None:
    """Add the options for `backbone_from_args` and `embed_options`, except `--device`."""
    group = parser.add_argument_group("face model")
    group.add_argument(
        "--backbone",
        metavar="MODEL",
        help="sface (the default where no calibrator names one), auraface, arcface, "
        "facenet-vggface2, facenet-webface, an .onnx or .pt2 file, or an insightface pack's folder",
    )
    group.add_argument(
        "--weights",
        metavar="PATH",
        help="the model's file, or a folder that holds it "
        "(default: $FAIRCAL_WEIGHTS or ~/.cache/faircal, downloading on first use)",
    )
    group.add_argument(
        "--model-output",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="NAME",
        help="the name or position of the embeddings, if the model has several outputs",
    )
    group.add_argument("--detector", help="mtcnn (default), scrfd or an SCRFD .onnx file")
    group.add_argument("--no-detect", action="store_true", help="the photos are ready face crops")
    group.add_argument(
        "--precision",
        choices=["auto", "float32"],
        default="auto",
        help="auto uses 16 bits where the hardware has them and the embeddings hold (default)",
    )
    group.add_argument("--batch-size", type=int, metavar="N", help="photos in one step")

    group = parser.add_argument_group(
        "preprocessing of your own model", "Give a preset, a preset with changes, or all five."
    )
    group.add_argument("--preprocess", metavar="PRESET", help="arcface, facenet or sface")
    group.add_argument("--size", type=numbers, help="the crop's side, or HEIGHT,WIDTH")
    group.add_argument("--mean", type=numbers, help="taken from pixels in 0..255: M or M,M,M")
    group.add_argument("--std", type=numbers, help="then divided by: S or S,S,S")
    group.add_argument("--channels", choices=["rgb", "bgr"])
    group.add_argument("--align", choices=["five-point", "box"])


def numbers(text: str) -> list[float]:
    """Numbers separated by commas."""
    return [float(part) for part in text.split(",")]


def backbone_from_args(
    args: argparse.Namespace, cal: "Calibrator | None" = None, *, tune: bool = True
) -> "Backbone":
    """The backbone on `args.device`: that of `--backbone`, else of `cal`, else the default."""
    from ..core.devices import resolve_device
    from ..faces import DEFAULT_BACKBONE, Backbone
    from ..faces.locating import MODEL_FILES

    device = resolve_device(args.device)
    options = {name: getattr(args, name) for name in ("weights", "detector", "precision")}
    options["tune"] = tune
    if args.model_output is not None:
        options["output"] = args.model_output
    stated = {name: getattr(args, name) for name in PREPROCESSING}
    is_stated = any(value is not None for value in stated.values())
    is_file = Path(args.backbone or "").suffix.lower() in MODEL_FILES
    if is_file and not is_stated and not args.weights and cal and cal.origin:
        # The calibrator holds the preprocessing that was stated for `embed`.
        return Backbone.from_origin(cal.origin, **options | {"weights": args.backbone}).to(device)
    if args.backbone is None:
        if is_stated:
            raise InputError("the preprocessing options describe a model: name it with --backbone")
        if cal is not None:
            if cal.origin is None:
                raise InputError(
                    "the calibrator does not record its backbone, because its embeddings were made "
                    "elsewhere. Name the model that made them with --backbone."
                )
            return Backbone.from_origin(cal.origin, **options).to(device)
        if args.weights and Path(args.weights).is_file() and "sface" not in Path(args.weights).name:
            # Another model's file would load too, and get this one's preprocessing.
            raise InputError(f"say which model {args.weights} is with --backbone")
    return Backbone(args.backbone or DEFAULT_BACKBONE, **options, **stated).to(device)


def embed_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `embed` and `embed_batches`."""
    return {"detect": not args.no_detect, "batch_size": args.batch_size}
