"""Write a calibrator, or a backbone and calibrator together, as ONNX."""

import argparse
from pathlib import Path

from ..core.files import ONNX_EXPORT, check_output
from .backbone_options import PREPROCESSING, add_backbone_options, backbone_from_args
from .options import add_decision_options


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("calibrator", type=Path, help="a file from `faircal fit`")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .onnx file to write")
    parser.add_argument(
        "--with-backbone",
        action="store_true",
        help="take face crops in place of embeddings (implied by --backbone or --weights)",
    )
    add_decision_options(parser)
    add_backbone_options(parser)
    parser.set_defaults(device="cpu")


def run(args: argparse.Namespace) -> None:
    from ..calibrators import load
    from ..export import export_onnx
    from ..verifier import FaceVerifier

    cal = load(args.calibrator)
    models = [Path(path) for path in (args.backbone, args.weights) if path]
    check_output(args.output, ONNX_EXPORT, args.calibrator, *models)
    if args.with_backbone or models or any(getattr(args, name) for name in PREPROCESSING):
        verifier = FaceVerifier(backbone_from_args(args, cal), cal)
        export_onnx(verifier, args.output, fpr=args.fpr, prior=args.prior)
        height, width = verifier.backbone.preprocess.shape
        takes = f"images1 and images2, float32 [batch, 3, {height}, {width}] crops in RGB 0..255"
    else:
        export_onnx(cal, args.output, fpr=args.fpr, prior=args.prior)
        takes = f"z1 and z2, float32 [batch, {cal.width}]"
    print(f"Wrote {args.output}. It takes {takes}.")
