"""Cross-validation on the embeddings of one face model, or of several on the same pairs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ..calibrators.inner_folds import logit
from ..calibrators.preparing import without_unclear
from ..core.errors import InputError
from ..core.faces import POOR, Faces
from ..core.labels import require_consistent_labels
from ..core.pairs import LabelledPairs
from ..data import ImageList, PairList
from .all_pairs import score_all_pairs
from .failures import count_failures
from .groups import Groups
from .measure import CountedPairs, Scored
from .methods import SAVED, Fitted, Method
from .repeats import describe_repeats, find_first_occurrences
from .splits import Fold, Split


class ListedFaces(NamedTuple):
    """One model's faces, with an image list that was read against their names."""

    faces: Faces
    images: ImageList


class LabelledModel(NamedTuple):
    """One model's checked pairs.

    Attributes:
        is_ambiguous: `[N]`, true for an image that has an embedding, but that `fit` would leave
            out because its primary face is ambiguous.
        is_poor: `[N]`, true for an image of poor quality; None if that was not measured.
    """

    data: LabelledPairs
    is_ambiguous: Tensor
    is_poor: Tensor | None = None


def label_models(
    models: Mapping[str, Any], pairs: Any, labels: dict[str, Any]
) -> dict[str, LabelledModel]:
    """The first model's checked pairs, and the same with each other model's embeddings."""
    found: dict[str, LabelledModel] = {}
    for name, embeddings in models.items():
        if found and isinstance(embeddings, Faces):
            embeddings = _in_order_of(next(iter(models.values())), embeddings, name)
        if isinstance(embeddings, PairList) and pairs is not None:
            raise InputError("a PairList holds its own pairs; pass no others")
        if isinstance(pairs, PairList):
            embeddings = _with_faces(pairs, embeddings if found else pairs.faces)
        elif isinstance(pairs, ImageList) and isinstance(embeddings, Faces):
            embeddings = ListedFaces(embeddings, pairs)
        model = _label_model(embeddings, pairs, labels)
        found[name] = _aligned(next(iter(found.values())).data, model, name) if found else model
    return found


def _label_model(source: Any, pairs: Any, labels: dict[str, Any]) -> LabelledModel:
    if isinstance(source, PairList):
        data, faces = source.labelled(**labels), source.faces
    elif isinstance(source, ListedFaces):
        data, faces = source.images.labelled(source.faces, **labels), source.faces
    else:
        data = replace(LabelledPairs.check(source, pairs, **labels), seed=labels["seed"])
        faces = source
    if not isinstance(faces, Faces):
        return LabelledModel(data, torch.zeros_like(data.found))
    is_ambiguous = faces.found & ~without_unclear(faces).found
    rows = source.images.rows if isinstance(source, ListedFaces) else slice(None)
    is_poor = None if faces.poorness is None else faces.poorness.cpu()[rows] > POOR
    return LabelledModel(data, is_ambiguous[rows], is_poor)


class EmbeddingFolds:
    """Each method is fitted on all folds but one, and tested on that one.

    Args:
        models: From `label_models`. An image that fails for one model, or whose primary face is
            ambiguous, is left out for all.
        n_folds: The folds to make if none are given; None to choose.
        fits: False if no method needs folds to fit on.

    Attributes:
        data: The usable faces and pairs, with the first model's embeddings.
        names: The names of the test folds.
    """

    def __init__(
        self,
        models: dict[str, LabelledModel],
        n_folds: int | None,
        fits: bool,
        device: torch.device,
    ) -> None:
        listed = next(iter(models.values())).data
        is_first = _check_listed_pairs(listed)
        distinct = {
            name: data if is_first.all() else data.take_pairs(is_first)
            for name, (data, *_) in models.items()
        }
        found = torch.stack([data.found & ~mask for data, mask, _ in models.values()]).all(0)
        usable = {name: replace(data, found=found).complete() for name, data in distinct.items()}
        self.models = {
            name: replace(data, embeddings=data.embeddings.to(device, torch.float32))
            for name, data in usable.items()
        }
        given, self.data = next(iter(distinct.values())), next(iter(self.models.values()))
        self.groups, self.split = Groups(given), Split.of(self.data, n_folds, fits)
        self.names = [self.split.names[fold] for fold in self.split.tested]
        self.n_impostors, self.n_people = self.split.n_impostors(self.data), self.data.n_people
        self.notes = self.split.notes + _notes(given, self.data)
        self.notes += describe_repeats(len(listed), len(given))
        self.failures = {name: _failures(model, self.groups) for name, model in models.items()}

    def run(
        self, methods: Sequence[Method], rates: Sequence[float]
    ) -> Iterator[tuple[Method, Fitted | None, CountedPairs, Scored]]:
        """Each method on each fold."""
        for model, data in self.models.items():
            for fold in self.split.folds(data):
                listed = None
                if not data.sampled:  # a list with its own folds is the paper's protocol
                    listed = CountedPairs(fold.test, self.groups, as_paper=self.split.given)
                for method in (method for method in methods if method.model == model):
                    fitted = _fit(method, fold, data.embeddings.device)
                    if listed is None:
                        tested, both = score_all_pairs(fold.test, fitted, self.groups, max(rates))
                    else:
                        tested, both = listed, fitted.on_cpu(fold.test)
                    # A list's own folds are alike, and the paper takes them as they are.
                    as_it_is = listed and self.split.given and method.family != SAVED
                    prior = fitted.prior if as_it_is else tested.genuine_share
                    yield method, fitted, tested, _decide(fitted, both, rates, prior)


def _check_listed_pairs(data: LabelledPairs) -> Tensor:
    """`[P]`, false for a repeated pair. Raises `InputError` if the labels are contradictory."""
    if data.sampled:
        return torch.ones_like(data.same)
    if data.named:
        require_consistent_labels(data.same, data.people[data.pairs])
    return find_first_occurrences(data.pairs, data, {})


def _fit(method: Method, fold: Fold, device: torch.device) -> Fitted:
    try:
        return method.fit(fold, device)
    except InputError as error:
        where = f"fitting {method.name} on the folds other than fold {fold.name}"
        raise InputError(f"{where}: {error}") from error


def _decide(fitted: Fitted, both: Tensor, rates: Sequence[float], prior: float) -> Scored:
    scores, log_odds = both.numpy()
    thresholds = np.array([fitted.threshold(rate) for rate in rates])
    prior = prior if 0 < prior < 1 else fitted.prior
    shift = math.nan if math.isnan(fitted.prior) else logit(prior) - logit(fitted.prior)
    accepted = log_odds >= thresholds[:, None]
    fixed = None if fitted.calibrator is None else thresholds
    return Scored(scores, log_odds + shift, prior, accepted, ~np.isnan(thresholds), fixed)


def _in_order_of(first: Any, faces: Faces, model: str) -> Faces:
    if not isinstance(first, Faces) or first.names == faces.names:
        return faces
    row_of = {name: row for row, name in enumerate(faces.names)}
    if missing := [name for name in first.names if name not in row_of]:
        raise InputError(
            f"models are compared on the same photos, but {model} lacks {len(missing):,} of the "
            f"first model's, such as {missing[0]!r}"
        )
    return faces.take(torch.tensor([row_of[name] for name in first.names]))


def _with_faces(listed: PairList, faces: Any) -> PairList:
    if not isinstance(faces, Faces) or faces.names != listed.faces.names:
        raise InputError("to compare models on a PairList, give Faces, or a PairList for each")
    return replace(listed, faces=faces)


def _aligned(first: LabelledPairs, model: LabelledModel, name: str) -> LabelledModel:
    """`first` with the embeddings of `model`, which holds the same pairs under other numbers."""
    other = model.data
    rows = torch.arange(len(first.people))
    if first.sampled:
        alike = other.sampled and torch.equal(first.people, other.people)
    elif alike := not other.sampled and torch.equal(first.same, other.same):
        rows = torch.zeros_like(rows).index_put_((first.pairs,), other.pairs)
        alike = torch.equal(rows[first.pairs], other.pairs)
    if not alike:
        raise InputError(f"models are compared on the same pairs, but those of {name} differ")
    table = other.embeddings[rows.to(other.embeddings.device)]
    degraded = other.degraded and other.degraded.select_sources(rows)
    data = replace(
        first, embeddings=table, found=other.found[rows], origin=other.origin, degraded=degraded
    )
    is_poor = None if model.is_poor is None else model.is_poor[rows]
    return LabelledModel(data, model.is_ambiguous[rows], is_poor)


def _failures(model: LabelledModel, groups: Groups) -> pl.DataFrame:
    data, is_ambiguous, is_poor = model
    used = data.sampled | (data.pairs.flatten().bincount(minlength=len(data.found)) > 0)
    poor = None if is_poor is None else is_poor[used]
    codes = {name: data.groups_of_faces(name)[used] for name in groups.given}
    return count_failures(groups, codes, "photos", ~data.found[used], poor, is_ambiguous[used])


def _notes(given: LabelledPairs, data: LabelledPairs) -> list[str]:
    notes = []
    if data.reference is not None:
        notes.append("Only pairs of one reference photo and one other photo count.")
    if not data.sampled and len(data) < len(given):
        notes.append(
            f"{len(given) - len(data):,} of {len(given):,} pairs have a photo that is broken, "
            "has no face or has an ambiguous main face. They are left out of every figure."
        )
    if not data.named:
        notes.append(
            "No identities were given, so photos count as one person only where genuine pairs link "
            "them. The columns id1 and id2 (in Python, identities=) name the people."
        )
    return notes
