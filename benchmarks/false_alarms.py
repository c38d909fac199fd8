"""False alarms per search at `Gallery.threshold`, on LFW: `python -m benchmarks.false_alarms LFW`.

Half of the people fit the calibrator. Two thirds of the others are enrolled, and the first photo of
each of the last third is searched for. The thirds and the halves take turns, and counts are pooled.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import polars as pl
import torch
from tabulate import tabulate
from torch import Tensor

from faircal_torch import Calibrator, Gallery, read_faces
from faircal_torch.calibrators import METHODS

MODELS = {"FaceNet": "facenet-webface.npz", "SFace": "sface.npz"}
ENROLMENTS = ("one photo each", "four photos, with identities", "four photos, unlabelled")


def read(lfw: Path, model: str) -> tuple[Tensor, pl.DataFrame]:
    """The embeddings, and each one's `row`, `person`, `photo` number and `gender`."""
    faces = read_faces(lfw / MODELS[model])
    labels = pl.DataFrame({"image": faces.names}).with_row_index("row")
    labels = labels.join(pl.read_csv(lfw / "images.csv"), on="image", maintain_order="left")
    return faces.embeddings.float(), labels.with_columns(
        pl.col("row").cast(pl.Int64),
        person=pl.col("identity").rank("dense").cast(pl.Int64) - 1,
        photo=pl.int_range(pl.len()).over("identity"),
    )


def searches(
    table: Tensor, labels: pl.DataFrame, fit: Callable[..., Calibrator], fpir: float, seed: int
) -> Iterator[pl.DataFrame]:
    """For each turn and way of enrolling, the strangers, and whether each set off an `alarm`."""
    people = labels["person"].to_torch()
    order = torch.randperm(int(people.max()) + 1, generator=torch.Generator().manual_seed(seed))
    labels = labels.with_columns(sixth=pl.Series(order[people].numpy() % 6))
    for half in (0, 1):
        rows = labels.filter(pl.col("sixth") % 2 == half)["row"].to_torch()
        cal = fit(table[rows], identities=people[rows])
        for _, third in labels.filter(pl.col("sixth") % 2 != half).group_by("sixth"):
            strangers = third.filter(photo=0)
            others = labels.filter(
                pl.col("sixth") % 2 != half, pl.col("sixth") != third["sixth"][0]
            )
            for way, photos in zip(ENROLMENTS, (1, 4, 4), strict=True):
                rows = others.filter(pl.col("photo") < photos)["row"].to_torch()
                identities = people[rows] if "identities" in way else None
                gallery = Gallery(cal, table[rows], identities=identities)
                best = gallery.search(table[strangers["row"].to_torch()], 1).log_odds[:, 0]
                alarms = best >= gallery.threshold(fpir, log_odds=True)
                yield strangers.with_columns(alarm=pl.Series(alarms.numpy()), way=pl.lit(way))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.false_alarms", description=__doc__)
    parser.add_argument("lfw", type=Path, help="the folder of LFW's embeddings and images.csv")
    parser.add_argument("--fpir", type=float, default=0.02)
    parser.add_argument("--methods", nargs="+", default=["cohortcal"], choices=METHODS)
    parser.add_argument("--splits", type=int, default=1, help="of the people into halves")
    args = parser.parse_args()
    lines = []
    for model in MODELS:
        table, labels = read(args.lfw, model)
        for method in args.methods:
            fit, seeds = METHODS[method]().fit, range(args.splits)
            turns = [
                turn for seed in seeds for turn in searches(table, labels, fit, args.fpir, seed)
            ]
            for (way,), some in pl.concat(turns).group_by("way", maintain_order=True):
                genders = some.drop_nulls("gender").group_by("gender").agg(pl.mean("alarm"))
                rates = {"all": some["alarm"].mean(), **dict(genders.sort("gender").rows())}
                ratios = {name: rate / args.fpir for name, rate in rates.items()}
                lines.append({"Model": model, "Method": method, "Enrolled": way, **ratios})
    print(f"False alarms per search, over the {args.fpir:g} asked for\n")
    print(tabulate(lines, "keys", tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
