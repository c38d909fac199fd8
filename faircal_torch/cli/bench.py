"""Measure a calibrator and a backbone on this machine."""

import argparse
import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ..core.errors import InputError
from .backbone_options import add_backbone_options, backbone_from_args
from .options import add_device

HEADERS = ("Call", "Batch", "Of", "Per second", "Latency ms", "First call ms", "Peak MB", "Path")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "calibrator",
        type=Path,
        nargs="?",
        help="a file from `faircal fit` (default: FairCal, 100 clusters, on synthetic embeddings)",
    )
    parser.add_argument(
        "--pairs",
        type=sizes,
        default="1,1000,200000,2000000",
        metavar="N,N",
        help="the numbers of pairs to score in one call (default: %(default)s)",
    )
    parser.add_argument(
        "--images",
        type=sizes,
        default="1,16,128",
        metavar="N,N",
        help="the backbone's batch sizes (default: %(default)s)",
    )
    parser.add_argument("--photos", type=Path, help="a folder: also time `embed`, from its files")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    add_device(parser)
    add_backbone_options(parser)
    parser.epilog = "A backbone is timed if --backbone, --weights or --photos is given."


def sizes(text: str) -> list[int]:
    """Positive whole numbers separated by commas."""
    numbers = [int(part) for part in text.split(",")]
    if min(numbers) < 1:
        raise ValueError(text)
    return numbers


def run(args: argparse.Namespace) -> None:
    import torch
    from tabulate import tabulate
    from tqdm import tqdm

    from ..calibrators import FairCal, load
    from ..core.devices import resolve_device
    from ..faces import find_photos
    from ..synthetic import synthetic_faces
    from .throughput import Timing, time_backbone, time_calibrator

    device = resolve_device(args.device)
    cal = load(args.calibrator, device) if args.calibrator else None
    backbone = None
    of_backbone: Iterable[Timing] = ()
    if args.backbone or args.weights or args.photos:
        photos = [args.photos / name for name in find_photos(args.photos)] if args.photos else []
        if args.photos and not photos:
            raise InputError(f"there are no photos in {args.photos}")
        backbone = backbone_from_args(args, cal)
        of_backbone = time_backbone(backbone, args.images, photos, not args.no_detect)
    if cal is None:
        table, identities, _ = synthetic_faces(1000, 3, backbone.width if backbone else 512)
        cal = FairCal(100, shrinkage=0).to(device).fit(table, identities=identities)

    setup = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
        "calibrator": f"{cal!r}, {cal.width}-d",
        "backbone": backbone.name if backbone else None,
    }
    runs = chain(time_calibrator(cal, args.pairs), of_backbone)
    timings = list(tqdm(runs, "timing", unit=" calls", leave=False, disable=None))
    if args.json:
        print(json.dumps(setup | {"timings": [timing._asdict() for timing in timings]}, indent=1))
        return
    print(*(f"{key}: {value}" for key, value in setup.items() if value), "", sep="\n")
    formats = ("", "", "", ",.0f", ",.3f", ",.1f", ",.1f", "")
    print(tabulate(timings, HEADERS, floatfmt=formats, intfmt=","))
