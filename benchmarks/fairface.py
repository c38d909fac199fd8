"""Fairness on FairFace: `python -m benchmarks.fairface [ROUTE ...]`.

A route is fitted on FairFace's `fit` split with half of LFW's identities, and tested on all pairs
of the `test` split and of LFW's other half. A pair is in a group if both of its faces are.
"""

import argparse
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import polars as pl
import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import (
    Backbone,
    Baseline,
    Calibrator,
    CohortCal,
    Faces,
    FairCal,
    embed,
    read_faces,
    write_faces,
)
from faircal_torch.calibrators import pretrained
from faircal_torch.core.faces import DegradedCopies
from faircal_torch.core.labels import encode_labels
from faircal_torch.verifier import load_starter
from weights.make_starters import DEGRADED_COUNT, fit_starter

MODELS = {"SFace": "sface", "FaceNet": "facenet-webface"}
FAIRFACE_ATTRIBUTES = (("race",), ("age_group",), ("race", "gender"))
LFW_ATTRIBUTES = (("gender",), ("lookalike",), ("ethnicity", "gender"))
MIN_EXPECTED_ERRORS = 20  # for a group to count at a rate
KEPT_FRACTION = 0.03  # the highest of a test set's pairs; higher rates are not needed
RATES = (1e-3, 1e-4)


class Split(NamedTuple):
    faces: Faces
    labels: pl.DataFrame

    def select(self, condition: pl.Expr) -> "Split":
        rows = self.labels.select(condition.fill_null(False)).to_series().arg_true()
        return Split(self.faces.take(rows.cast(pl.Int64).to_torch()), self.labels[rows])

    @property
    def identity_ids(self) -> Tensor:
        return encode_labels(self.labels["identity"].to_list()).codes


class Tail(NamedTuple):
    """A group's highest impostor scores, descending; its impostor count; its genuine scores."""

    scores: Tensor
    pair_count: int
    genuine: Tensor

    def compute_fpr(self, threshold: float) -> float:
        return int((self.scores >= threshold).sum()) / self.pair_count

    def find_threshold(self, fpr: float) -> float:
        return float(self.scores[min(int(self.pair_count * fpr), len(self.scores) - 1)])


class Protocol:
    """The splits of one model. `cache` keeps the degraded copies, which need `weights`."""

    def __init__(
        self, model: str, fairface: Path, lfw: Path, weights: Path | None, cache: Path | None
    ) -> None:
        lfw_labels = pl.read_csv(lfw / "demographics.csv.gz").with_columns(
            is_fit=pl.col("identity").rank("dense") % 2 == 0,
            rank=pl.int_range(pl.len()).over("identity"),
        )
        fairface_labels = pl.read_csv(fairface / "images.csv.gz").with_columns(
            pl.col("identity").cast(pl.String), is_fit=pl.col("split") == "fit", rank=0
        )
        labels = pl.concat([fairface_labels, lfw_labels], how="diagonal_relaxed")
        tables = [read_faces(path / f"{model}.npz").embeddings.float() for path in (fairface, lfw)]
        faces = Faces(normalize(torch.cat(tables)), labels["image"].to_list())
        faces.origin = load_starter(model).origin
        if cache is not None:
            faces.degraded = read_copies(model, labels, fairface / "images", weights, cache)
        everything, is_lfw = (
            Split(faces, labels).select(pl.col("rank") < 4),
            pl.col("race").is_null(),
        )
        self.fit = everything.select(pl.col("is_fit"))
        self.fairface_fit, self.lfw_fit = self.fit.select(~is_lfw), self.fit.select(is_lfw)
        self.fairface_test = everything.select(~pl.col("is_fit") & ~is_lfw)
        self.lfw_test = everything.select(~pl.col("is_fit") & is_lfw)

    @cached_property
    def starter(self) -> CohortCal:
        """The starter's recipe, without the test identities."""
        return fit_starter(*self.fit)

    @contextmanager
    def use_starter(self) -> Iterator[None]:
        """Make `fit` begin from `starter`, since the shipped one has seen the test identities."""
        with TemporaryDirectory() as directory:
            self.starter.save(Path(directory, "starter.safetensors"))
            with patch.object(pretrained, "STARTERS", Path(directory)):
                yield

    def measure(self, cal: Calibrator) -> dict[str, float]:
        overall, fairface = compute_tails(cal, self.fairface_test, FAIRFACE_ATTRIBUTES)
        lfw_overall, lfw = compute_tails(cal, self.lfw_test, LFW_ATTRIBUTES)
        metrics = {}
        for name, tails in zip(("Race", "Age", "Race x gender"), fairface, strict=True):
            rates = [tail.compute_fpr(overall.find_threshold(1e-3)) for tail in tails.values()]
            metrics[f"{name} ratio"] = max(rates) / max(min(rates), 1e-12)
        for fpr in RATES:
            threshold, tails = cal.threshold(fpr, log_odds=True), list_supported(fairface, fpr)
            metrics[f"Worst at {fpr:.0e}"] = max(t.compute_fpr(threshold) for t in tails) / fpr
        threshold = max(tail.find_threshold(1e-3) for tail in list_supported(fairface + lfw, 1e-3))
        metrics["Safe TPR"] = 100 * float((lfw_overall.genuine >= threshold).double().mean())
        return metrics


def read_copies(
    model: str, labels: pl.DataFrame, images: Path, weights: Path | None, cache: Path
) -> DegradedCopies:
    """Degraded copies of those images of the `fit` split that are in the directory `images`."""
    rows = {name: row for row, name in enumerate(labels["image"])}
    if not (path := cache / f"fairface-copies-{model}.npz").exists():
        names = [name for name in labels.filter("is_fit")["image"] if (images / name).exists()]
        backbone = Backbone(model, weights=weights)
        paths = {name: images / name for name in names}
        write_faces(embed(backbone, paths, degraded_count=DEGRADED_COUNT), path)
    faces = read_faces(path)
    source_rows = torch.tensor([rows[name] for name in faces.names])[faces.degraded.source_rows]
    return faces.degraded._replace(source_rows=source_rows)


def compute_tails(
    cal: Calibrator, split: Split, attributes: tuple[tuple[str, ...], ...]
) -> tuple[Tail, list[dict[str, Tail]]]:
    """The tail of all pairs, and for each attribute the tails of its groups."""
    unit, identity_ids = split.faces.embeddings, split.identity_ids
    sample = cal.score_matrix(unit[::11], unit[1::11], log_odds=True).flatten()
    floor = sample.topk(int(KEPT_FRACTION * len(sample))).values[-1]
    pairs, scores = [], []
    for start in range(0, len(unit), 2048):
        block = cal.score_matrix(unit[start : start + 2048], unit[start:], log_odds=True)
        is_genuine = identity_ids[start : start + 2048, None] == identity_ids[start:]
        indices = ((block >= floor) | is_genuine).triu_(1).nonzero()
        pairs.append(indices + start)
        scores.append(block[*indices.T])
    scores, order = torch.cat(scores).sort(descending=True)
    first, second = torch.cat(pairs)[order].T.contiguous()
    is_genuine = identity_ids[first] == identity_ids[second]

    def select_tail(members: Tensor) -> Tail:
        counts, inside = identity_ids[members].bincount(), members[first] & members[second]
        pair_count = int(counts.sum() ** 2 - counts @ counts) // 2
        return Tail(scores[inside & ~is_genuine], pair_count, scores[inside & is_genuine])

    tails = []
    for columns in attributes:
        names = split.labels.select(pl.concat_str(columns, separator=" ")).to_series()
        masks = {
            name: (names == name).fill_null(False) for name in names.drop_nulls().unique().sort()
        }
        tails.append({name: select_tail(mask.to_torch()) for name, mask in masks.items()})
    return select_tail(torch.ones(len(unit), dtype=torch.bool)), tails


def list_supported(attributes: list[dict[str, Tail]], fpr: float) -> list[Tail]:
    tails = (tail for groups in attributes for tail in groups.values())
    return [tail for tail in tails if tail.pair_count * fpr >= MIN_EXPECTED_ERRORS]


def fit_split(cal: Calibrator, split: Split, *attributes: str) -> Calibrator:
    groups = {name: split.labels[name].to_list() for name in attributes}
    return cal.fit(split.faces, identities=split.identity_ids, groups=groups)


def fit_small_set(protocol: Protocol, seed: int) -> Calibrator:
    """The default `fit` on 100 of LFW's identities that have several images."""
    candidates = protocol.lfw_fit.labels.filter(rank=1)["identity"].sample(100, seed=seed)
    with protocol.use_starter():
        split = protocol.lfw_fit.select(pl.col("identity").is_in(candidates.to_list()))
        return fit_split(CohortCal(seed=seed), split)


def remove_copies(split: Split) -> Split:
    return Split(replace(split.faces, degraded=None), split.labels)


ROUTES: dict[str, Callable[[Protocol, int], Calibrator]] = {
    "cosine": lambda p, seed: fit_split(Baseline(seed=seed), p.fit),
    "faircal": lambda p, seed: fit_split(FairCal(seed=seed), p.fit),
    "starter": lambda p, seed: p.starter,
    "groups": lambda p, seed: fit_split(
        CohortCal(pretrained=False, seed=seed), p.fit, "race", "gender", "age_group"
    ),
    "no-labels": lambda p, seed: fit_split(CohortCal(pretrained=False, seed=seed), p.fit),
    "no-labels-no-copies": lambda p, seed: fit_split(
        CohortCal(pretrained=False, seed=seed), remove_copies(p.fit)
    ),
    "starter-adapted": lambda p, seed: p.starter.adapt(p.fairface_fit.faces),
    "starter-100-identities": fit_small_set,
}


def run_routes(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for name in args.models:
        protocol = Protocol(MODELS[name], args.fairface, args.lfw, args.weights, args.cache)
        for route in args.routes or ROUTES:
            start = time.perf_counter()
            cal = ROUTES[route](protocol, args.seed)
            seconds = time.perf_counter() - start
            yield {"Model": name, "Route": route} | protocol.measure(cal) | {"Seconds": seconds}


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("fairface", "lfw", "weights"):
        default = os.environ.get(f"FAIRCAL_TEST_{name.upper()}")
        parser.add_argument(f"--{name}", type=Path, default=default)
    parser.add_argument("--cache", type=Path, default=Path("build"), help="for degraded copies")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", nargs="*", metavar="ROUTE", help=f"any of {', '.join(ROUTES)}")
    add_data_arguments(parser)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print(tabulate(run_routes(args), "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
