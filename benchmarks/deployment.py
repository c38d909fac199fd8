"""Fairness at the rates that real systems use: `python -m benchmarks.deployment TABLE ...`.

LFW's people are split into halves. A method is fitted on one half with identities, and tested on
all pairs among the first four photos of each person in the other. The halves swap, this repeats
for each split, and the counts are pooled. A pair is in a group if both its faces are.
"""

import argparse
import os
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import Baseline, CohortCal, FairCal, read_faces
from faircal_torch.comparators import ASNorm, GroupNorm
from faircal_torch.core.labels import encode_labels
from faircal_torch.core.people import rank_within
from faircal_torch.evaluation.methods import threshold_of

MODELS = {"SFace": "sface.npz", "FaceNet": "facenet-webface.npz"}
RATES = (1e-2, 1e-3, 1e-4)
LEAST_EXPECTED = 20  # false matches, for a group to count at a rate


class Lfw(NamedTuple):
    unit: Tensor
    people: Tensor
    labels: dict[str, np.ndarray]
    groups: dict[str, Tensor]  # by family, `[N, G]` booleans


class Tested(NamedTuple):
    """One half's scores: `[N, N]`, with the thresholds that were set before seeing them."""

    rows: Tensor
    scores: Tensor
    thresholds: list[float] | None


@cache
def read_lfw(folder: Path, model: str) -> Lfw:
    faces, table = read_faces(folder / MODELS[model]), pl.read_csv(folder / "demographics.csv.gz")
    row_of = {name: row for row, name in enumerate(faces.names)}
    unit = normalize(faces.embeddings[[row_of[name] for name in table["image"]]].float())
    labels = {name: table[name].to_numpy() for name in ("gender", "ethnicity", "lookalike")}
    codes = {name: encode_labels(values, as_groups=True).codes for name, values in labels.items()}
    groups = {name: c[:, None] == torch.arange(int(c.max()) + 1) for name, c in codes.items()}
    groups["both"] = (groups["gender"][:, :, None] & groups["ethnicity"][:, None]).flatten(1)
    return Lfw(unit, encode_labels(table["identity"]).codes, labels, groups)


def halves(
    lfw: Lfw, splits: list[int], people: int | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows to fit on, of at most so many `people`, and the rows to test."""
    early = rank_within(lfw.people, torch.arange(len(lfw.people))) < 4
    for split in splits:
        generator = torch.Generator().manual_seed(split)
        place = torch.randperm(int(lfw.people.max()) + 1, generator=generator)[lfw.people]
        for side in (0, 1):
            fitted = (place % 2 == side) & (place < 2 * (people or len(place)))
            yield fitted.nonzero()[:, 0], ((place % 2 != side) & early).nonzero()[:, 0]


Method = Callable[[Lfw, Tensor, Tensor], Tested]


def calibrator(make: Callable[[], Any], *attributes: str) -> Method:
    def run(lfw: Lfw, train: Tensor, test: Tensor) -> Tested:
        groups = {name: lfw.labels[name][train] for name in attributes}
        cal = make().fit(lfw.unit[train], identities=lfw.people[train], groups=groups)
        lowest = float(cal.thresholds[0, 0])
        levels = [cal.threshold(r, log_odds=True) if r >= lowest else np.inf for r in RATES]
        return Tested(test, cal.score_matrix(lfw.unit[test], lfw.unit[test], log_odds=True), levels)

    return run


def comparator(make: Callable[[], Any], attribute: str | None = None) -> Method:
    def run(lfw: Lfw, train: Tensor, test: Tensor) -> Tested:
        def groups(rows: Tensor) -> Any:
            return attribute and lfw.labels[attribute][rows]

        method = make().fit(lfw.unit[train], identities=lfw.people[train], groups=groups(train))
        pairs, scores = (
            torch.combinations(torch.arange(len(test))),
            torch.zeros(len(test), len(test)),
        )
        found = method.score_pairs(lfw.unit[test], pairs, groups=groups(test), log_odds=True)
        scores.index_put_(tuple(pairs.T), found.float())
        levels = list(map(threshold_of(method.impostor_log_odds), RATES))
        return Tested(test, scores + scores.T, np.nan_to_num(levels, nan=np.inf).tolist())

    return run


def figures(lfw: Lfw, tests: Iterator[Tested]) -> dict[str, Any]:
    """The protocol's figures. Column 0 of the counts is at 1e-4 over all test impostors."""
    members = torch.cat([*lfw.groups.values(), torch.ones(len(lfw.people), 1) > 0], dim=1)
    errors, impostors, accepted, genuine = 0, 0, 0, 0
    for rows, scores, thresholds in tests:
        people, inside = lfw.people[rows], members[rows]
        same = people[:, None] == people
        photos = torch.zeros(int(people.max()) + 1, inside.shape[1]).index_add_(
            0, people, inside.float()
        )
        pairs = (photos.sum(0).double().square() - photos.square().sum(0)) / 2
        of_genuine = scores[same.triu(1)]
        scores = scores.masked_fill_(same, -torch.inf)
        overall = float(scores.flatten().topk(int(2e-4 * pairs[-1])).values[-1])
        levels = torch.tensor([overall, *(thresholds or [np.inf] * len(RATES))]).float()
        first, second = (scores >= levels.min()).triu(1).nonzero().T
        reached = scores[first, second] >= levels[:, None]
        errors = errors + reached.double() @ (inside[first] & inside[second]).double()
        accepted = accepted + (of_genuine >= levels[:, None]).sum(1)
        impostors, genuine = impostors + pairs, genuine + len(of_genuine)

    sizes = [group.shape[1] for group in lfw.groups.values()]
    rates, tpr = errors / impostors, (100 * accepted / genuine).tolist()
    by_family = dict(zip(lfw.groups, rates[:, :-1].split(sizes, dim=1), strict=True))
    asked = torch.tensor(RATES)[:, None]
    over = (rates[1:] / asked).where(impostors * asked >= LEAST_EXPECTED, 0)
    over = dict(zip(lfw.groups, over[:, :-1].split(sizes, dim=1), strict=True))

    def worst(*families: str) -> str:
        highest = torch.cat([over[family] for family in families], dim=1).amax(1)
        return ", ".join(f"{x:.2f}" if x else "-" for x in highest.tolist())

    def ratio(family: str) -> float:
        return float(by_family[family][0].max() / by_family[family][0].min())

    return {
        "Gender ratio": ratio("gender"),
        "Look-alike ratio": ratio("lookalike"),
        "TPR": tpr[0],
        "Worst group": worst("gender", "lookalike", "both"),
        "Worse gender": worst("gender"),
        "Worst labelled group": worst("gender", "ethnicity", "both"),
        "TPR at 1e-3": tpr[2] or None,
    }


def methods(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Each method by the protocol."""
    known = {
        "Baseline": calibrator(Baseline),
        "FairCal": calibrator(FairCal),
        "Adaptive S-norm": comparator(ASNorm),
        "Same-gender normalisation": comparator(GroupNorm, "gender"),
        "CohortCal": calibrator(CohortCal),
        "CohortCal, groups": calibrator(CohortCal, "gender", "ethnicity"),
    }
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        for name in args.methods or known:
            tests = (known[name](lfw, *rows) for rows in halves(lfw, args.splits))
            yield {"Model": model, "Method": name} | figures(lfw, tests)


def small(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The same with fewer calibration people."""
    for model in MODELS:
        lfw = read_lfw(args.lfw, model)
        for people in args.people:
            for make in (Baseline, CohortCal):
                tests = (calibrator(make)(lfw, *rows) for rows in halves(lfw, args.splits, people))
                yield {"Model": model, "People": people, "Method": make.__name__} | figures(
                    lfw, tests
                )


TABLES = {table.__name__: table for table in (methods, small)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--lfw", type=Path, default=os.environ.get("FAIRCAL_TEST_LFW"))
    parser.add_argument("--splits", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--methods", nargs="+", help="for the table methods (default: all)")
    parser.add_argument("--people", type=int, nargs="+", default=[100, 300, 1000])
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in args.tables:
        print(tabulate(TABLES[name](args), "keys", "github", floatfmt=".2f"), end="\n\n")


if __name__ == "__main__":
    main()
