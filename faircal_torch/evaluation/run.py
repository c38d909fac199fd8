"""`evaluate`: cross-validate methods on the embeddings or the scores of one or more models."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import polars as pl
import torch
from tqdm import tqdm

from ..calibrators import Baseline, Calibrator
from ..comparators.base import ScoreComparator
from ..core.checks import ArrayLike
from ..core.devices import resolve_device
from ..core.errors import InputError
from ..core.faces import Faces
from ..core.pairs import LabelledPairs
from ..core.seeds import as_seed
from ..data import ImageList, PairList, ScoreList
from ..data.fork_safety import check_fork_safety
from . import provenance
from .bootstrap import resample_people
from .evaluation import Evaluation
from .from_embeddings import EmbeddingFolds, ListedFaces, label_models
from .from_scores import ScoreFolds
from .measure import Measurement, measure
from .methods import SAVED, Method, MethodChoice, choose_methods
from .metrics import PAPER_RATES, USUAL_RATE
from .published import published_figures
from .searches import Searches, search_fold, search_table

FEWEST_RESAMPLES = 40  # a 95% interval needs a sample in each 2.5% tail

Model = ArrayLike | Faces | PairList | LabelledPairs | ListedFaces


def evaluate(
    embeddings: Model | Mapping[str, Model] | ScoreList,
    pairs: ArrayLike | PairList | ImageList | None = None,
    same: ArrayLike | None = None,
    *,
    groups: Any = None,
    folds: Any = None,
    identities: Any = None,
    reference: ArrayLike | None = None,
    fpr: float | None = None,
    fpir: float | None = None,
    methods: MethodChoice | None = None,
    clusters: int | Sequence[int] | None = None,
    calibrator: Calibrator | None = None,
    map: str = "beta",
    n_bins: int | None = None,
    shrinkage: float | None = None,
    epochs: int | None = None,
    max_train_pairs: int | None = None,
    n_folds: int | None = None,
    resamples: int = 200,
    min_errors: int = 10,
    paper_backbone: str | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Evaluation:
    """Measure how accurate, how well calibrated and how equal across groups each method is.

    Each method is fitted on all folds but one and tested on that one, in turn.

    Args:
        embeddings: `[N, D]`, or `Faces`, whose failed or `unclear` photos are counted and left
            out. A `PairList` alone stands for the embeddings, the pairs and all their labels. A
            dict of models by name compares them on the same pairs. A `ScoreList` alone audits any
            matcher's scores.
        pairs: `[P, 2]` row numbers, a `PairList` or an `ImageList`. With no pairs, or an
            `ImageList`, every pair of each test fold is tested. A repeated pair counts once.
        same: `[P]`, true for a genuine pair. By default it follows from `identities`.
        groups: One label per face `[N]`, one per pair `[P]` or two per pair `[P, 2]`. None, NaN,
            "" and negative numbers, except among signed codes such as -1 and 1, mean no group. A
            dict gives several attributes, whose intersections are compared too.
        folds: One label per pair, or per face if there are no pairs. By default `n_folds` folds
            are made that share no person.
        identities: `[N]`. By default, the connected components of the genuine pairs.
        reference: `[N]`, true for a reference photo, such as an ID. Only pairs of one such and one
            other photo count.
        fpr: The false positive rate that the finding and the charts are about. By default 1e-4,
            or the lowest power of ten that the groups' impostor pairs support.
        fpir: Also give false alarms and misses per search of a gallery, by group, at this overall
            rate of false alarms.
        methods: A list of names (faircal, cohortcal, a comparator's, or "paper" for the paper's
            eight) and of objects with `fit(embeddings, pairs, same)` and
            `score_pairs(embeddings, pairs)`, or a dict that names them. An object keeps its own
            settings and is copied for each fold. The baseline always runs. By default faircal and
            cohortcal do too, unless there is a `calibrator`; for scores alone, oracle and gst.
        clusters: The number of clusters of FairCal and FSN, or several to sweep over.
        calibrator: A fitted calibrator to test as it is. Its row is named `saved`. With no other
            method, no pair is lost to folds.
        map: beta, isotonic or binning.
        n_bins: For binning maps and ECE. By default 25, or 10 for RFW.
        shrinkage: FairCal's; 0 is the paper.
        epochs: For FTC, AGENDA and PASS. By default, as published.
        max_train_pairs: The most pairs that FTC, AGENDA and PASS train on.
        n_folds: The number of folds to make, if none are given. By default 5, or 2 for all pairs
            of 1,000 people or more.
        resamples: The number of bootstrap samples of people; 0 for no intervals.
        min_errors: The number of errors that a rate must be able to rest on; 0 gives every rate.
        paper_backbone: Which of the paper's backbones made RFW or BFW embeddings that do not
            record it, to show the published figures.
        device: Where methods are fitted and scored. By default CUDA where there is one.
        seed: For the folds, the methods and the bootstrap.
        progress: Whether to show a progress bar on a terminal.

    Example:
        >>> from faircal_torch.synthetic import synthetic_faces
        >>> embeddings, people, groups = synthetic_faces(n_people=200)
        >>> result = evaluate(embeddings, identities=people, groups=groups, methods=[])
        >>> result["baseline", "fpr@1%", "3"].low > result["baseline", "fpr@1%", "0"].high
        True
    """
    check_fork_safety()
    _check_numbers(n_folds, resamples, min_errors, fpr=fpr, fpir=fpir)
    models = dict(embeddings) if isinstance(embeddings, Mapping) else {"": embeddings}
    if not models or any(
        isinstance(x, str | PathLike) for x in (*models.values(), pairs, calibrator)
    ):
        raise InputError(
            "evaluate takes data, not paths: open the files first with load, and with read_faces, "
            "read_pairs and read_scores from faircal_torch.data"
        )
    labels = {"same": same, "groups": groups, "folds": folds, "identities": identities}
    labels |= {"reference": reference, "seed": (seed := as_seed(seed))}
    lists = [x for x in (*models.values(), pairs) if isinstance(x, PairList | ScoreList)]
    listed = next((x for x in lists if isinstance(x, PairList)), None)
    if n_bins is None:
        n_bins = 25 if listed is None else listed.n_bins
    shared = {"map": map, "n_bins": n_bins, "seed": seed}
    special = {"shrinkage": shrinkage, "epochs": epochs, "max_pairs": max_train_pairs}
    sweep = [] if clusters is None else np.atleast_1d(clusters).tolist()
    inputs = provenance.hash_files(path for each in lists for path in each.sources)

    trial: EmbeddingFolds | ScoreFolds
    if isinstance(embeddings, ScoreList):
        if any(x is not None for x in (pairs, calibrator, fpir)):
            raise InputError(
                "scores alone take no pairs, calibrator or fpir, which need embeddings"
            )
        trial = ScoreFolds(embeddings, labels, n_folds)
        usual = ["oracle", "gst"] if trial.groups.given else []
        chosen = choose_methods(usual if methods is None else methods, sweep, shared, special)
        chosen = _for_scores(chosen)[: None if trial.can_fit else 1]
        arrays, distances = trial.scores, embeddings.distances
    else:
        usual = ["faircal", "cohortcal"] if calibrator is None else []
        chosen = choose_methods(usual if methods is None else methods, sweep, shared, special)
        fits = calibrator is None or len(chosen) > 1
        given = label_models({str(name): x for name, x in models.items()}, pairs, labels)
        trial = EmbeddingFolds(given, n_folds, fits, resolve_device(device))
        arrays, distances = {name: data.embeddings for name, (data, *_) in given.items()}, []
    data, grouping, notes = trial.data, trial.groups, trial.notes + trial.groups.notes
    notes += _check_groups(chosen, grouping.given)
    n_groups = len(grouping.of(grouping.given[0])) if grouping.given else 0
    dataset = None if listed is None else listed.dataset
    published = published_figures(dataset, data.origin, paper_backbone, n_groups)
    if calibrator is not None:
        if len(arrays) > 1:
            raise InputError("a saved calibrator belongs to one model, so it cannot test several")
        notes += _saved_notes(calibrator, data)
        chosen.append(Method(SAVED, f"Saved {type(calibrator).__name__}", calibrator, SAVED))
        inputs["saved calibrator"] = provenance.hash_tensors(calibrator.state_dict().values())
    if not (isinstance(embeddings, ScoreList) and inputs):  # a score file says it all
        inputs["pairs and labels"] = provenance.hash_labels(data)
        kind = "scores" if isinstance(embeddings, ScoreList) else "embeddings"
        for name, array in arrays.items():
            inputs[f"{name} {kind}".strip()] = provenance.hash_tensors([array])

    rates = _rates(trial.n_impostors, min_errors, fpr)
    draws = resample_people(data.n_people, resamples, seed)
    measured: dict[Method, list[Measurement]] = {
        replace(method, model=model): [] for model in arrays for method in chosen
    }
    steps, shown = len(measured) * len(trial.names), None if progress else True
    runs = tqdm(
        trial.run(list(measured), rates), total=steps, unit="fit", leave=False, disable=shown
    )
    searched: dict[Method, list[Searches]] = defaultdict(list)
    public_data: dict[Method, str] = {}
    for method, fitted, tested, scored in runs:
        summary = fitted.calibrator.summary() if fitted and fitted.calibrator is not None else {}
        if "public data" in summary:
            public_data[method] = summary["public data"]
        measured[method].append(measure(tested, scored, draws, rates, n_bins))
        if fpir and fitted:
            searched[method].append(search_fold(fitted, tested.data, grouping))
    searches = {
        m: search_table(x, grouping, draws, fpir, min_errors) for m, x in searched.items() if fpir
    }

    settings = shared | special | {"resamples": resamples, "min_errors": min_errors, "fpr": fpr}
    settings |= {
        "fpir": fpir,
        "folds": len(trial.names),
        "backbone": data.origin and data.origin.backbone,
    }
    failures = (
        x.with_columns(model=pl.lit(name or None, pl.String)) for name, x in trial.failures.items()
    )
    return Evaluation(
        measured=measured,
        grouping=grouping,
        fold_names=trial.names,
        rates=rates,
        n_people=trial.n_people,
        detections=pl.concat(failures),
        notes=notes,
        settings=settings,
        published=published,
        searched=searches,
        inputs=inputs,
        distances=distances,
        public_data=public_data,
    )


def _rates(n_impostors: int, min_errors: int, fpr: float | None) -> tuple[float, ...]:
    """The paper's two false positive rates, lower ones as far as the pairs reach, and `fpr`."""
    if fpr is not None and fpr * n_impostors < min_errors:
        raise InputError(
            f"fpr={fpr:g} needs {min_errors / fpr:,.0f} impostor pairs to test on, and there are "
            f"{n_impostors:,}. Ask for a higher rate, leave it out to get the lowest that they "
            "support, or lower min_errors."
        )
    lower = (float(f"{USUAL_RATE / 10**power:g}") for power in range(8))
    rates = (*PAPER_RATES, *(rate for rate in lower if rate * n_impostors >= max(min_errors, 1)))
    return rates if fpr is None or fpr in rates else (*rates, fpr)


def _for_scores(methods: list[Method]) -> list[Method]:
    for method in methods:
        if not isinstance(method.estimator, Baseline | ScoreComparator):
            raise InputError(
                f"{method.name} needs embeddings. On scores alone, choose from oracle, gst and "
                "groupnorm."
            )
    return methods


def _check_groups(methods: Sequence[Method], attributes: Sequence[str]) -> list[str]:
    """Raise if a method needs groups and there are none; else say which it gets."""
    names = [m.name for m in methods if getattr(m.estimator, "fits_with_groups", False)]
    if names and not attributes:
        raise InputError(
            f"{names[0]} needs each face's group: give --group COLUMN (in Python, groups=), or "
            "leave it out of the methods"
        )
    several = names and attributes[1:]
    return (
        [f"The groups that {', '.join(names)} may use are those of {attributes[0]}."]
        if several
        else []
    )


def _saved_notes(calibrator: Calibrator, data: LabelledPairs) -> list[str]:
    calibrator.check_backbone(data.origin)
    shift = calibrator.check_shift(data.embeddings)
    note = (
        f"The {SAVED} calibrator is tested as it is. It does not record who it was fitted on: if "
        "those people are in these pairs, its figures are too good."
    )
    return [note, str(shift)] if shift.unlike else [note]


def _check_numbers(
    n_folds: int | None, resamples: int, min_errors: int, **rates: float | None
) -> None:
    for name, value, least in (("n_folds", n_folds, 2), ("min_errors", min_errors, 0)):
        if value is not None and value < least:
            raise InputError(f"{name} must be at least {least}, not {value}")
    if resamples and resamples < FEWEST_RESAMPLES:
        raise InputError(f"resamples must be 0 or at least {FEWEST_RESAMPLES}, not {resamples}")
    for name, rate in rates.items():
        if rate is not None and not 0 < rate < 1:
            raise InputError(f"{name} must be a rate between 0 and 1, such as 0.01, not {rate}")
