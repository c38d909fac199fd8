"""Calibration sets as they really come: `python -m benchmarks.calibration_sets TABLE ...`."""

import argparse
import os
import resource
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import Backbone, Calibrator, CohortCal, FairCal, embed
from faircal_torch.calibrators.memberships import whitening
from faircal_torch.core.labels import encode_labels
from faircal_torch.core.people import rank_within

from .deployment import MODELS, Lfw, read_lfw

Rows = Iterator[dict[str, Any]]
BACKBONES = {"SFace": "sface", "FaceNet": "facenet-webface"}


def draw(lfw: Lfw, people: int, photos: int, seed: int) -> tuple[Tensor, Tensor]:
    """The rows of so many people with that many photos each, and of the others' first four."""
    generator = torch.Generator().manual_seed(seed)
    enough = (lfw.people.bincount() >= photos).nonzero()[:, 0]
    chosen = torch.isin(
        lfw.people, enough[torch.randperm(len(enough), generator=generator)[:people]]
    )
    rank = rank_within(lfw.people, torch.arange(len(chosen)))
    others = ~chosen & (rank < 4) & (lfw.people % 3 == 0)
    return (chosen & (rank < photos)).nonzero()[:, 0], others.nonzero()[:, 0]


def rates(cal: Calibrator, faces: Tensor, people: Tensor, fpr: float) -> tuple[float, float]:
    """The FPR and TPR that the threshold for `fpr` gives on all pairs, in percent."""
    accepted = cal.score_matrix(faces, faces, log_odds=True) >= cal.threshold(fpr, log_odds=True)
    same = people[:, None] == people
    return 100 * accepted[~same].float().mean().item(), 100 * accepted[
        same.triu(1)
    ].float().mean().item()


def tiny(args: argparse.Namespace) -> Rows:
    """CohortCal on very few people, asked 1%: the median FPR on others, of 20 draws."""
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        for people in (20, 25, 50):
            found = []
            for seed in range(20):
                train, test = draw(lfw, people, 5, seed)
                cal = CohortCal().fit(lfw.unit[train], identities=lfw.people[train])
                found.append(rates(cal, lfw.unit[test[:1000]], lfw.people[test[:1000]], 0.01)[0])
            yield {"Model": model, "People": people, "FPR": np.median(found)}


def duplicates(args: argparse.Namespace) -> Rows:
    """TPR on other people when some calibration people are there under two names."""
    cases = {
        "6 of 100 copied": (100, 5, 6, True, 1e-3),
        "30 of 100 split": (100, 5, 30, False, 1e-3),
        "13 of 1,300 with two accounts": (1300, 2, 13, False, 1e-5),
    }
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        for name, (people, photos, twice, copied, fpr) in cases.items():
            train, test = draw(lfw, people, photos, 0)
            order = lfw.people[train].argsort(stable=True)
            faces, true = lfw.unit[train[order]], torch.arange(len(train)) // photos
            extra = true < twice
            given = torch.where(extra & (torch.arange(len(true)) % 2 == 0), true + people, true)
            if copied:
                given = torch.cat([true, true[extra] + people])
            clean = CohortCal().fit(faces, identities=true)
            cal = CohortCal().fit(torch.cat([faces, faces[extra]])[: len(given)], identities=given)
            found = sum(abs(int(a) - int(b)) == people for a, b in cal.suspects)
            tprs = [rates(c, lfw.unit[test], lfw.people[test], fpr)[1] for c in (clean, cal)]
            yield {
                "Model": model,
                "Case": name,
                "Asked": f"1 in {1 / fpr:,.0f}",
                "Found": found,
            } | {
                "Other suspects": len(cal.suspects) - found,
                "TPR, clean": tprs[0],
                "TPR": tprs[1],
            }


def membership(args: argparse.Namespace) -> Rows:
    """The percent of 1,000 calibration people whom the file picks out, at 1% false alarms.

    The attacker whitens a photo and the saved vectors by other people's faces, and takes the best
    cosine. The photo is one that was fitted on, which is the easiest case.
    """
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        train, _ = draw(lfw, 1000, 1, 0)
        rank = rank_within(lfw.people, torch.arange(len(lfw.people)))
        train = inside = torch.isin(lfw.people, lfw.people[train])
        public, outsiders = (lfw.unit[~inside & (rank == 0)][start::2] for start in (0, 1))
        mean = public.mean(0)
        whiten = whitening(public - mean, floor=0.01)
        photos = outsiders, lfw.unit[inside & (rank == 0)]
        for method in (FairCal, CohortCal):
            cal = method().fit(lfw.unit[train], identities=lfw.people[train])
            saved = normalize(
                (cal.centroids - mean if method is FairCal else cal.projection) @ whiten
            )
            scores = [(normalize((faces - mean) @ whiten) @ saved.T).amax(1) for faces in photos]
            hits = [100 * (x > scores[0].quantile(0.99)).float().mean().item() for x in scores]
            yield {"Model": model, "Method": method.__name__, "Picked out": hits[1]}


def subspace(args: argparse.Namespace) -> Rows:
    """As `membership`, by a whitened image's energy in the row space of CohortCal's weights."""
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        rank = rank_within(lfw.people, torch.arange(len(lfw.people)))
        image_counts = lfw.people.bincount()
        candidates = (image_counts > 1).nonzero()[:, 0]
        order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(0))
        public = lfw.unit[image_counts[lfw.people] == 1]
        mean = public.mean(0)
        whiten = whitening(public - mean, floor=1e-5).double()
        for count in args.identity_counts:
            is_member = torch.isin(lfw.people, candidates[order[:count]])
            is_fitted = is_member & (rank < 2)
            cal = CohortCal().fit(lfw.unit[is_fitted], identities=lfw.people[is_fitted])
            basis = torch.linalg.svd(cal.projection.double() @ whiten, full_matrices=False).Vh
            is_tested = (image_counts[lfw.people] > 1) & (rank == 0)
            whitened = normalize((lfw.unit[is_tested] - mean).double() @ whiten)
            energies, is_member = (whitened @ basis.T).square().sum(1), is_member[is_tested]
            is_found = energies[is_member] > energies[~is_member].quantile(0.99)
            percent = 100 * is_found.double().mean().item()
            yield {"Model": model, "Identities": count, "Picked out": percent}


def unfamiliar(args: argparse.Namespace) -> Rows:
    """Fitted on LFW: the percent of random pairs, and of London's impostors, that it accepts."""
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        cal = CohortCal().fit(lfw.unit, identities=lfw.people)
        random = torch.randn(3000, cal.width, generator=torch.Generator().manual_seed(0))
        row = {"Model": model} | {
            f"Random, asked {fpr:.1%}": rates(cal, random, torch.arange(3000), fpr)[0]
            for fpr in (1e-2, 1e-3)
        }
        if args.london:
            table = pl.read_csv(args.london / "images.csv")
            faces = embed(
                Backbone(BACKBONES[model]), [args.london / "images" / n for n in table["image"]]
            )
            unit, people = (
                faces.embeddings[faces.found],
                encode_labels(table["identity"]).codes[faces.found],
            )
            found = []
            for seed in range(5):
                generator = torch.Generator().manual_seed(seed)
                side = torch.randperm(len(people.unique()), generator=generator)[people] % 2 == 0
                found += [
                    rates(cal.adapt(unit[s]), unit[~s], people[~s], 0.01) for s in (side, ~side)
                ]
            row["London, asked 1%"] = rates(cal, unit, people, 0.01)[0]
            row["Adapted, mean"], row["its TPR"] = np.mean(found, axis=0)
            row["Adapted, worst of 10"] = max(found)[0]
        yield row


def speed(args: argparse.Namespace) -> Rows:
    """The default fit on all of LFW, and on ten times as many people."""
    for times in (1, 10):
        for model in MODELS:
            lfw = read_lfw(args.lfw, model)
            # Each copy has its dimensions shuffled, which makes new people with the same structure.
            orders = [
                torch.randperm(lfw.unit.shape[1], generator=torch.Generator().manual_seed(n))
                for n in range(times)
            ]
            faces = torch.cat([lfw.unit[:, order] for order in orders])
            people = torch.cat([lfw.people + n * len(lfw.people) for n in range(times)])
            start = time.perf_counter()
            cal = CohortCal().fit(faces, identities=people)
            yield {
                "Model": model,
                "People": cal.summary()["people"],
                "Seconds": time.perf_counter() - start,
                "Peak GB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
                "Lowest rate": f"1 in {1 / cal.thresholds[0, 0]:,.0f}",
            }


TABLES = {
    table.__name__: table for table in (tiny, duplicates, membership, subspace, unfamiliar, speed)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--lfw", type=Path, default=os.environ.get("FAIRCAL_TEST_LFW"))
    parser.add_argument("--london", type=Path, help="the London Set: images/ and images.csv")
    parser.add_argument(
        "--identity-counts", type=int, nargs="+", default=[70, 150, 300, 500, 800, 1200]
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in args.tables:
        print(f"\n{TABLES[name].__doc__}\n")
        print(tabulate(TABLES[name](args), "keys", "github", floatfmt=".2f"), flush=True)


if __name__ == "__main__":
    main()
