"""The paper's protocol on LFW's pair lists: `python -m benchmarks.fairness [TABLE ...]`."""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from faircal_torch import data
from faircal_torch.calibrators import Baseline, CohortCal, FairCal
from faircal_torch.core.labels import Labels
from faircal_torch.evaluation import Evaluation, evaluate
from faircal_torch.evaluation.counts import Counts
from faircal_torch.evaluation.metrics import spread
from faircal_torch.evaluation.splits import deal

MODELS = ("facenet-webface", "sface")
GROUPINGS = ("lookalike", "gender")
PHOTOS_PER_PERSON = 5  # the most that a person counts for when impostors are drawn
FIGURES = {
    "FPR AAD at 1%": ".3f",
    "FPR AAD at 0.1%": ".3f",
    "TPR at 0.1%": ".2f",
    "Log loss": ".3f",
    "Mean KS": ".2f",
    "FPR, asked 1%": ".2f",
    "FPR, asked 0.1%": ".3f",
}
METHODS: dict[str, Callable[[], Any]] = {
    "Baseline": Baseline,
    "FairCal, paper": lambda: FairCal(shrinkage=0),
    "FairCal": FairCal,
    "CohortCal": CohortCal,
}


@dataclass(frozen=True)
class Trial:
    """One five-fold experiment.

    Attributes:
        split: 0 for the folds and pairs as listed; any other number seeds new ones.
    """

    lfw: Path
    model: str
    grouping: str
    split: int = 0

    def __str__(self) -> str:
        return f"{self.model}, {self.grouping}"


@cache
def pair_list(lfw: Path, model: str, grouping: str, split: int) -> data.PairList:
    """The listed pairs, or the same genuine pairs in new folds with as many new impostors."""
    faces = data.read_faces(lfw / f"{model}.npz")
    listed = data.read_pairs(lfw / f"pairs-{grouping}.csv.gz", faces, group="group")
    photos = data.read_images(lfw / "images.csv", faces, group=grouping)
    order = photos.rows.argsort()
    people, groups = photos.identities[order].numpy(), photos.groups[order].numpy()
    if not split:
        return replace(listed, identities=torch.from_numpy(people))

    rng, folds = np.random.default_rng(split), deal(people, groups, 5, split)
    weights = np.minimum(1, PHOTOS_PER_PERSON / np.bincount(people))[people]
    each = int((~listed.same).sum()) // (5 * len(photos.group_names))
    parts = [listed.pairs[listed.same].numpy()]
    for fold, group in np.ndindex(5, len(photos.group_names)):
        chance = weights * (folds == fold) * (groups == group)
        drawn = np.sort(rng.choice(len(people), (2 * each, 2), p=chance / chance.sum()))
        drawn = np.unique(drawn[people[drawn[:, 0]] != people[drawn[:, 1]]], axis=0)
        parts.append(rng.permutation(drawn)[:each])
    pairs = np.concatenate(parts)
    columns = {
        "pairs": pairs,
        "same": np.arange(len(pairs)) < len(parts[0]),
        "folds": folds[pairs[:, 0]],
        "identities": people,
    }
    tensors = {name: torch.from_numpy(column) for name, column in columns.items()}
    labels = Labels(torch.from_numpy(groups[pairs]), photos.group_names)
    return replace(listed, attributes={"group": labels}, **tensors)


@cache
def measure(trial: Trial, method: str) -> np.ndarray:
    """The `FIGURES` of a method, in percent, averaged over the folds."""
    listed = pair_list(trial.lfw, trial.model, trial.grouping, trial.split)
    table, results = listed.faces.embeddings.float(), []
    for fold in listed.folds.unique():
        test = listed.folds == fold
        cal = METHODS[method]().fit(table, listed.pairs[~test], listed.same[~test])
        scale = {"log_odds": True, "prior": float(listed.same[~test].double().mean())}
        scores = cal.score_pairs(table, listed.pairs[test], **scale).double().numpy()
        same, group = listed.same[test].numpy(), listed.groups[test, 0].numpy()
        whole = Counts.exact(scores, same, scores)
        masks = (group == code for code in range(len(listed.group_names)))
        groups = [Counts.exact(scores[mask], same[mask], scores[mask]) for mask in masks]
        levels = whole.threshold_at_fpr([0.01, 0.001])
        rates = np.stack([part.interpolated_at(0, levels, whole)[0] for part in groups])
        reached = [np.mean(scores[~same] >= cal.threshold(fpr, **scale)) for fpr in (0.01, 0.001)]
        accuracy = whole.tpr_at_fpr([0.001]).item(), whole.log_loss().item()
        mean_ks = np.mean([part.ks() for part in groups])
        results.append([*spread(rates)["aad"], *accuracy, mean_ks, *reached])
    return 100 * np.mean(results, axis=0)


def figures(trials: list[Trial], method: str) -> list[str]:
    """The mean of each figure over these trials, as text."""
    means = np.mean([measure(trial, method) for trial in trials], axis=0)
    return [format(mean, style) for mean, style in zip(means, FIGURES.values(), strict=True)]


def combinations(args: argparse.Namespace) -> list[list[Trial]]:
    """The splits of each model and grouping."""
    return [
        [Trial(args.lfw, model, grouping, split) for split in args.splits]
        for model in MODELS
        for grouping in GROUPINGS
    ]


def every_trial(args: argparse.Namespace) -> list[Trial]:
    """Every split of every model and grouping."""
    return [trial for trials in combinations(args) for trial in trials]


def methods(args: argparse.Namespace) -> Iterator[list[str]]:
    """Every calibrator on every model and grouping."""
    yield ["Data", "Method", *FIGURES]
    for trials in combinations(args):
        for method in METHODS:
            yield [str(trials[0]), method, *figures(trials, method)]
    for method in METHODS:
        yield ["mean", method, *figures(every_trial(args), method)]


def audit(trial: Trial) -> Evaluation:
    """CohortCal against the baseline, with intervals."""
    listed = pair_list(trial.lfw, trial.model, trial.grouping, trial.split)
    return evaluate(listed, methods=["cohortcal"], device="cpu")


def groups(args: argparse.Namespace) -> Iterator[list[str]]:
    """Each group's TPR at its own FPR: the change from the baseline, with its 95% interval."""
    yield ["Data", "Split", "Group", "At 1%", "At 0.1%"]
    for trial in every_trial(args):
        result = audit(trial)
        for group in result.group_names:
            found = (result["cohortcal", f"own_tpr@{rate}", group] for rate in ("1%", "0.1%"))
            changes = [
                f"{e.difference:+.2f} ({e.difference_low:+.2f} to {e.difference_high:+.2f})"
                for e in found
            ]
            yield [str(trial), str(trial.split), group, *changes]


TABLES = {table.__name__: table for table in (methods, groups)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fairness", description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--lfw", type=Path, default=os.environ.get("FAIRCAL_TEST_LFW"))
    parser.add_argument("--splits", type=int, nargs="+", default=[0], help="0 is the listed folds")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    tables = args.tables or list(TABLES)
    if unknown := set(tables) - set(TABLES):
        parser.error(f"unknown table {unknown.pop()}")
    if args.lfw is None:
        parser.error("give the LFW folder with --lfw")
    for name in tables:
        print(f"\n{TABLES[name].__doc__}\n")
        rows = list(TABLES[name](args))
        print(tabulate(rows, "firstrow", tablefmt="github", disable_numparse=True), flush=True)


if __name__ == "__main__":
    main()
