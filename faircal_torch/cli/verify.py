"""Decide whether two photos show the same person."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.errors import InputError
from .backbone_options import add_backbone_options, backbone_from_args, embed_options
from .options import add_decision_options

if TYPE_CHECKING:
    from ..calibrators import Calibrator
    from ..core.faces import Faces

ERROR_STATUS = 2
DEFAULT_FPR = 1e-4
STARTER_NOTE = """\
This is the starter calibrator. Its rates are those of FairFace and LFW, and may
be many times higher on your photos. To set them from your own, with no labels:
  faircal embed photos/ --backbone {backbone} -o faces.npz
  faircal adapt faces.npz -o mine.safetensors
  faircal verify mine.safetensors a.jpg b.jpg"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "calibrator",
        type=Path,
        nargs="?",
        help="a file from `faircal fit` or `faircal adapt` (default: the backbone's starter)",
    )
    parser.add_argument("photos", type=Path, nargs=2, metavar="PHOTO")
    add_decision_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.set_defaults(fpr=DEFAULT_FPR)
    add_backbone_options(parser)
    parser.epilog = (
        f"Without --fpr the rate is {DEFAULT_FPR:g}. The exit status is 0 to accept, 1 to reject, "
        "and 2 for no decision, which includes a rate that the calibrator does not support."
    )


def run(args: argparse.Namespace) -> int:
    from ..calibrators import load
    from ..faces import embed
    from ..verifier import load_starter

    for photo in args.photos:
        if not photo.is_file():
            raise InputError(f"the photo {photo} is not a file")
    # The calibrator stays on the CPU: one pair is scored sooner than a GPU kernel is loaded.
    own = load(args.calibrator) if args.calibrator else None
    # Tuning does not pay for two images, but on a GPU it replaces onnxruntime's CUDA provider.
    backbone = backbone_from_args(args, own, tune=args.device.startswith("cuda"))
    cal = load_starter(backbone.origin) if own is None else own
    faces = embed(backbone, args.photos, **embed_options(args))

    result = _decide(cal, faces, args.fpr, args.prior)
    notes = _photo_notes(faces)
    if own is None:
        notes.append(STARTER_NOTE.format(backbone=cal.summary()["backbone"]))
    if args.json:
        more = {"failed": faces.failed, "photos": _photos(faces), "starter": own is None}
        print(json.dumps(result | more | {"notes": notes}))
    else:
        print("\n".join([*_describe(result), *(f"\n{note}" for note in notes)]))
    for name, reason in faces.failed.items():
        print(f"faircal: {name}: {reason}", file=sys.stderr)
    return ERROR_STATUS if faces.failed else int(not result["accept"])


def _decide(cal: "Calibrator", faces: "Faces", fpr: float, prior: float | None) -> dict[str, Any]:
    rates, thresholds = cal.thresholds
    if len(rates) and 0 < fpr < rates[0] / (1 + 1e-6):  # the rates are rounded to float32
        lowest_rate = f"{1.005 * rates[0]:.3g}"  # rounded upwards
        raise InputError(
            f"no decision: the calibrator was fitted on too few impostor pairs for fpr={fpr:g}. "
            f"Its lowest supported rate is {lowest_rate}: pass --fpr {lowest_rate} to accept that "
            "fraction of impostors, or fit on more people."
        )
    threshold = cal.threshold(fpr, log_odds=True, prior=prior)
    log_odds = cal.score_pairs(faces, [[0, 1]], log_odds=True, prior=prior).double()
    reached = rates[thresholds <= cal.score_pairs(faces, [[0, 1]], log_odds=True)]
    numbers = {
        "probability": log_odds.sigmoid().item(),
        "log_odds": log_odds.item(),
        "cosine": faces.embeddings.prod(0).sum().item(),
        "prior": cal.genuine_share if prior is None else prior,
        "threshold": threshold,
        "stranger_rate": reached[0].item() if len(reached) else 1.0,
    }
    result: dict[str, Any] = {key: None if math.isnan(x) else x for key, x in numbers.items()}
    if faces.failed:
        result["stranger_rate"] = None
    # NaN is at or above no threshold, so a photo with no face is never accepted.
    return result | {"fpr": fpr, "accept": log_odds.item() >= threshold}


def _describe(result: dict[str, Any]) -> list[str]:
    if result["probability"] is None:
        return ["decision     none: a photo could not be used"]
    rate = result["stranger_rate"]
    share = f"at most about 1 in {int(float(f'{1 / rate:.2g}')):,}" if rate < 0.5 else "many"
    decision = "accept" if result["accept"] else "reject"
    return [
        f"decision     {decision}, at a false positive rate of {result['fpr']:g}",
        f"rests on     {share} pairs of strangers score this high",
        f"probability  {result['probability']:.6f}",
        f"log-odds     {result['log_odds']:.4f} (accepted from {result['threshold']:.4f})",
        f"cosine       {result['cosine']:.4f}",
        f"prior        {result['prior']:.4g} (the share of genuine pairs assumed; see --prior)",
    ]


def _photos(faces: "Faces") -> list[dict[str, Any]]:
    """What was seen in each photo that has an embedding."""
    columns = {
        "faces": faces.face_counts,
        "box": faces.boxes,
        "turn": faces.turns,
        "unclear": faces.unclear,
        "poorness": faces.poorness,
    }
    return [
        {"name": name} | {key: x if x is None else x[row].tolist() for key, x in columns.items()}
        for row, name in enumerate(faces.names)
        if name not in faces.failed
    ]


def _photo_notes(faces: "Faces") -> list[str]:
    from ..core.faces import POOR

    notes = []
    for photo in _photos(faces):
        name, box = photo["name"], ", ".join(f"{side:.0f}" for side in photo["box"])
        if photo["faces"] > 1:
            choice = "No face stands out: crop the photo. " * photo["unclear"]
            notes.append(f"{name} shows {photo['faces']} faces. {choice}The one at {box} was used.")
        if photo["turn"]:
            notes.append(f"{name} was turned by {photo['turn']} degrees anticlockwise.")
        if photo["poorness"] >= POOR:
            notes.append(f"{name} shows little of a face. A sharper, brighter photo may help.")
    return notes
