"""Poor and turned photos, the starters on other photos, and what all that costs.

python -m benchmarks.photos refusals|starters|speed
"""

import argparse
import csv
import gzip
import os
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from faircal_torch import Backbone, embed
from faircal_torch.core.faces import POOR
from faircal_torch.faces import find_photos
from faircal_torch.faces.detectors.mtcnn import CANVAS_SIDES
from faircal_torch.verifier import load_starter

from .harness import race

BACKBONES = ("sface", "facenet-webface")
FPR = 1e-3
TIME_EMBED = """
import sys, time, torch
from faircal_torch import Backbone, embed
if sys.argv[2] == "earlier":  # release 0.1 cannot otherwise read facenet-pytorch's MTCNN weights
    torch.load = lambda *args, load=torch.load, **kw: load(*args, **kw | {"weights_only": False})
backbone = Backbone("sface")
embed(backbone, sys.argv[1])
start = time.perf_counter()
print(len(embed(backbone, sys.argv[1])) / (time.perf_counter() - start))
"""


def accepted(cal, faces, people, within=None):
    """The percentages of all stranger pairs and of all genuine pairs that are accepted."""
    passed = cal.score_matrix(faces, faces, log_odds=True) >= cal.threshold(FPR, log_odds=True)
    first, second = np.triu_indices(len(people), 1)
    if within is not None:
        first, second = np.stack([first, second])[:, within[first] & within[second]]
    same, passed = people[first] == people[second], passed.numpy()[first, second]
    return 100 * passed[~same].mean(), 100 * passed[same].mean()


def cell(rates):
    return "{:.2f} / {:.1f}".format(*rates)


def refusals(args):
    """By group, the clean photos that get no embedding, are turned, or are called poor."""
    with gzip.open(args.lfw / "demographics.csv.gz", "rt", encoding="utf-8") as file:
        labels = {row["image"]: (row["gender"], row["ethnicity"]) for row in csv.DictReader(file)}
    for name in args.backbones:
        faces = embed(Backbone(name), args.all_lfw or args.lfw / "images")
        flags = torch.stack([~faces.found, faces.turns > 0, faces.poorness >= POOR], 1).double()
        groups = [("all", *labels.get(photo, ())) for photo in faces.names]
        table = []
        for group in sorted({group for own in groups for group in own if group}):
            rows = flags[[group in own for own in groups]]
            table.append([group, len(rows), *(f"{x:.2%}" for x in rows.mean(0).tolist())])
        yield table, [name, "Photos", "No face", "Turned", "Poor"]


def starters(args):
    """Strangers / genuine pairs accepted on the London set, in percent.

    Each of ten random halves of its people is tested, after adapting to the other half.
    """
    with (args.london / "images.csv").open(encoding="utf-8") as file:
        rows = {row["image"]: row for row in csv.DictReader(file)}
    for name in args.backbones:
        faces, starter = embed(Backbone(name), args.london / "images"), load_starter(name)
        people, gender, ethnicity = (
            np.array([rows[photo][column] for photo in faces.names])
            for column in ("identity", "gender", "ethnicity")
        )
        groups = {"everyone": people == people}
        groups |= {label: gender == label for label in ("female", "male")}
        groups |= {label: ethnicity == label for label in ("black", "white")}
        before, after = [], []
        for seed in range(5):
            everyone = np.random.default_rng(seed).permutation(np.unique(people))
            for half in np.array_split(everyone, 2):
                tested = np.isin(people, half)
                mine = starter.adapt(faces.take(torch.from_numpy(np.flatnonzero(~tested))))
                for cal, rates in [(starter, before), (mine, after)]:
                    rates.append(
                        [accepted(cal, faces, people, tested & m) for m in groups.values()]
                    )
        means = (map(cell, np.nanmean(rates, axis=0)) for rates in (before, after))
        yield list(zip(groups, *means, strict=True)), [name, "Starter", "Adapted"]


def speed(args):
    """What turning costs upright photos, `verify`'s start, and `embed` beside an older release."""
    folder = args.lfw / "images"
    photos = [folder / name for name in find_photos(folder)]
    table = []
    for name in args.backbones:
        backbone = Backbone(name)
        upright = Backbone(name, detector=partial(backbone.detector().search, side=CANVAS_SIDES[0]))
        runs = (partial(embed, each, photos[::3]) for each in (backbone, upright))
        (ours, plain), _ = race(*runs, rounds=3)
        table.append([f"embed, {name}: time over one upright search's", f"{ours / plain:.2f}"])
    python = partial(subprocess.run, check=True, capture_output=True, text=True)
    (verify, bare), _ = race(
        partial(python, [sys.executable, "-m", "faircal_torch", "verify", *photos[:2]]),
        partial(python, [sys.executable, "-c", "import torch"]),
    )
    table.append(["verify: seconds more than importing torch", f"{verify - bare:.2f}"])
    checkouts = {"this": Path.cwd()} | ({"earlier": args.earlier.resolve()} if args.earlier else {})
    rates = {checkout: [] for checkout in checkouts}
    for checkout, root in [*checkouts.items()] * 5:  # in turns, so that they share any noise
        command = [sys.executable, "-c", TIME_EMBED, folder.resolve(), checkout]
        done = python(command, cwd=root, env=os.environ | {"PYTHONPATH": str(root)})
        rates[checkout].append(float(done.stdout))
    for checkout, found in rates.items():
        table.append([f"embed, sface, {checkout} code: photos a second", f"{np.median(found):.0f}"])
    yield table, ["Work", "Result"]


def main():
    parts = {part.__name__: part for part in (refusals, starters, speed)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.photos", description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--lfw", type=Path, default=os.environ.get("FAIRCAL_TEST_LFW"))
    parser.add_argument("--all-lfw", type=Path, help="refusals: a larger folder of LFW's photos")
    parser.add_argument("--london", type=Path, help="starters: the photos and their images.csv")
    parser.add_argument("--earlier", type=Path, help="speed: a checkout of an earlier release")
    args = parser.parse_args()
    needed = "london" if args.part == "starters" else "lfw"
    if getattr(args, needed) is None:
        parser.error(f"{args.part} needs --{needed}")
    warnings.simplefilter("ignore", UserWarning)  # a fit's notes
    print(parts[args.part].__doc__, end="\n\n")
    for table, headers in parts[args.part](args):
        print(tabulate(table, headers, tablefmt="github", disable_numparse=True), end="\n\n")


if __name__ == "__main__":
    main()
