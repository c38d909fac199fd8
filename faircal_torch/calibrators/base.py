"""Fitting, adapting and saving a calibrator, written once for all of them."""

import copy
import math
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..core.checks import ArrayLike
from ..core.faces import POOR, Faces
from ..core.files import CALIBRATOR_FILE, StrPath, check_output
from ..core.pairs import LabelledPairs
from ..core.people import rank_within, thin
from ..core.seeds import as_seed
from ..kernels import reference, scoring
from ..kernels.formula import Output, require_shapes
from . import shift, storage, thresholds
from .fitted_module import require
from .groups import KINDS, with_kinds
from .inner_folds import NONE_SCORED, Scored, inner_folds, logit, rebalance
from .inner_product import InnerProductScorer
from .kinds import FEWEST_PEOPLE
from .preparing import (
    cosines_of,
    name_duplicates,
    plain_torch,
    prepare,
    unlabelled,
    without_unclear,
)
from .pretrained import PUBLIC_DATA
from .promise import MARGIN, TOO_SMALL, make_promise
from .scorer import explain_nan

MAX_WIDTH = 1 << 20  # of an embedding
MOST_CROWDING = 4.0  # log-odds; before people are told apart, more may be one person's photos
NAMED_IN_A_WARNING = 10

METHODS: dict[str, type["Calibrator"]] = {}  # every subclass, by its `method`


class Fit(NamedTuple):
    """What `fit_formula` returns if it has more to give than its tensors.

    Attributes:
        buffers: The subclass's fitted tensors, by name.
        facts: Plain data for `summary`.
        held_out: Pairs scored by fits on other people, where the fit has them already.
        states: `[N, S]` the faces' states by such fits, if they suit the final pair formula.
        corrects: False if the fit was meant to treat faces differently, and found no way to.
        source_thresholds: `[2, R]`, those of the calibrator that the fit began from, if any.
    """

    buffers: dict[str, Tensor]
    facts: dict[str, Any]
    held_out: Scored | None = None
    states: Tensor | None = None
    corrects: bool = True
    source_thresholds: Tensor | None = None


class Calibrator(InnerProductScorer):
    """Turns two face embeddings into the probability that they show one person.

    Embeddings are tensors or arrays of any float type and length, or the `Faces` from `embed`,
    whose failed photos score NaN. Results are float32 tensors (float64 for float64 embeddings) on
    the module's device. Every scoring call, and `threshold`, takes:

    - `log_odds`: return log-odds. Rank and decide with these: float32 probabilities round to 1.
    - `prior`: the share of genuine pairs to assume, in place of `genuine_share`.

    After `fit`, `suspects` lists pairs of identities that look like one person, and `small_groups`
    the groups that are too small to be promised every rate. Neither is saved.

    A subclass gives `fit_formula`, `pair_log_odds` and, if faces differ to it, `face_states`.
    docs/architecture.md has an example. Its `method`, by default its name in lower case, is how
    `load`, `evaluate` and the commands know it.
    """

    thresholds: Tensor
    profile: Tensor

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.method = vars(cls).get("method", cls.__name__.lower())
        taken = METHODS.get(cls.method, cls).__module__
        if taken != cls.__module__ and taken.startswith(__package__):
            raise TypeError(f"{cls.method!r} is a built-in method: give {cls} another `method`")
        METHODS[cls.method] = cls

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__()
        self.seed = as_seed(seed)
        self.suspects: list[tuple[str, str]] = []
        self.small_groups: list[str] = []

    def fit_formula(self, data: LabelledPairs, cosine: Tensor) -> dict[str, Tensor] | Fit:
        """The tensors that the formula needs. They become float32 buffers of the same names.

        Args:
            data: The pairs, on the CPU, with embeddings of unit length.
            cosine: `[P]` float64, of those pairs.
        """
        raise NotImplementedError

    def fit(
        self,
        embeddings: ArrayLike | Faces | LabelledPairs,
        pairs: ArrayLike | None = None,
        same: ArrayLike | None = None,
        *,
        identities: Any = None,
        groups: Any = None,
        reference: ArrayLike | None = None,
    ) -> Self:
        """Fit on labelled pairs, or on all pairs of faces with `identities`.

        What you should know of the result is in `summary()["notes"]`, and is issued as a warning.

        Args:
            embeddings: `[N, D]`. From `Faces`, the backbone is recorded, the degraded copies are
                used, and photos that failed or whose main face is unclear are left out.
                A `LabelledPairs` comes alone.
            pairs: `[P, 2]` row numbers.
            same: `[P]`, true for a genuine pair.
            identities: `[N]` names or numbers. Without them, people are the connected components
                of the genuine pairs.
            groups: `[N]` labels, or a dict of such by attribute, with None or NaN where unknown.
                Thresholds then hold within each group and intersection. Scoring needs no labels.
            reference: `[N]`, true for a reference photo, such as an ID. Only pairs of one such and
                one other photo count.

        Example:
            >>> embeddings, people, groups = synthetic_faces(n_people=400, photos=3)
            >>> cal = Baseline().fit(embeddings, identities=people, groups=groups)
            >>> list(cal.summary()["false rejects"])
            ['0.01', '0.001', '0.0001']
        """
        identities = list(identities) if isinstance(identities, Iterator) else identities
        with plain_torch(self.device):
            labels = {"identities": identities, "groups": groups, "reference": reference}
            given = without_unclear(embeddings)
            data = LabelledPairs.check(given, pairs, same, **labels, seed=self.seed)
            data, cosine, duplicates = prepare(data, self.device)
            draft = self._copy_shallowly()  # so that a failed fit leaves the earlier one whole
            draft._fit(data, cosine, len(duplicates))
        draft.suspects = name_duplicates(duplicates, identities)
        self.__dict__ = draft.__dict__
        if not isinstance(embeddings, LabelledPairs):
            self._warn()
        return self

    def _warn(self) -> None:
        for note in self.facts["notes"]:
            names = self.small_groups[:NAMED_IN_A_WARNING] if note.startswith(TOO_SMALL) else []
            warnings.warn(" ".join([note, "; ".join(names)]).strip(), stacklevel=3)

    def adapt(self, embeddings: ArrayLike | Faces) -> Self:
        """A copy whose thresholds, and CohortCal's offsets, are refitted on faces with no labels.

        It supports every rate that this calibrator does.

        Args:
            embeddings: `[N, D]` of your own people, one photo each or several. The calibrator
                works out which photos show one person, and takes the other pairs as impostors.

        Example:
            >>> embeddings, people, _ = synthetic_faces(n_people=400, photos=3, width=128)
            >>> cal = CohortCal().fit(embeddings[:900], identities=people[:900])
            >>> mine = cal.adapt(embeddings[900:])
            >>> mine.summary()["adapted to faces"]
            300
        """
        table = self._table(embeddings, "embeddings")
        explain_nan(embeddings, table, "embeddings")
        adapted, degraded = copy.deepcopy(self), None
        if isinstance(embeddings, Faces):
            table, adapted.origin = table[embeddings.found], self.origin or embeddings.origin
            rows = embeddings.found.nonzero()[:, 0]
            degraded = embeddings.degraded and embeddings.degraded.select_sources(rows)
        with plain_torch(self.device):
            # Who is who is guessed twice: a calibrator knows these faces better after one round.
            crowding = min(self._crowding(table, self.thresholds), MOST_CROWDING)
            for _ in range(2):
                even_odds = logit(self.genuine_share) + crowding
                formula = adapted.formula()
                data = unlabelled(table, degraded, formula, even_odds, self.seed, self.device)
                data, cosine = with_kinds(data), cosines_of(data, self.device)
                fit = self._adapt_formula(data, cosine)
                adapted._store(fit.buffers)
                one_each = rank_within(data.people, torch.arange(len(data.people))) == 0
                crowding = adapted._crowding(data.embeddings[one_each], self.thresholds)
            # Groups that cannot be found among these faces may still be there. A starter's
            # thresholds, which are never lowered, already allow for its own.
            is_pretrained = PUBLIC_DATA in self.facts
            labelled = not is_pretrained and self.facts.get("labels used")
            blind = labelled or data.n_people < FEWEST_PEOPLE
            margin = self.facts.get(MARGIN, 0.0) if blind and not is_pretrained else 0.0
            fit = fit._replace(source_thresholds=self.thresholds.cpu())
            facts = adapted._finish(data, cosine, fit, is_pretrained, margin)
        adapted.suspects = []
        adapted._facts |= facts | {
            "adapted to faces": len(table),
            "adapted to people": data.n_people,
            "false rejects": {},  # the genuine pairs were guessed, and only the easy ones found
        }
        if labelled:
            adapted._facts["notes"].append(
                f"The first fit used {labelled}, which these faces lack. Thresholds keep its "
                "margin over random strangers, but were tested on no such labels."
            )
        adapted._warn()
        return adapted

    def _crowding(self, table: Tensor, own: Tensor) -> float:
        """How far the top tenth of these faces' pairs lies above that in the `own` thresholds."""
        some, usual = table[thin(len(table), 300)], thresholds.find(own, 0.1)
        if usual is None or (n := len(some)) < 2:
            return 0.0
        scores = self.score_matrix(some, some, log_odds=True)[*torch.triu_indices(n, n, 1)]
        return max(0.0, float(scores.quantile(0.9)) - usual)

    def _adapt_formula(self, data: LabelledPairs, cosine: Tensor) -> Fit:
        """The formula for new strangers; by default, as it is."""
        buffers = {name: getattr(self, name) for name in self._fitted}
        return Fit(buffers, {}, Scored(torch.arange(len(data)), self._log_odds_of(data, cosine)))

    def _fit(self, data: LabelledPairs, cosine: Tensor, n_duplicates: int) -> None:
        self._store({})
        # A fit's own held-out scores are those of its own formula, not of a subclass's.
        held_out = None if self._has_fused_steps() else self._refit_on_folds(data, cosine)
        fit = self._take_fit(data, cosine)
        if held_out is not None:
            fit = fit._replace(held_out=held_out, states=None, source_thresholds=None)
        facts = self._finish(data, cosine, fit, PUBLIC_DATA in fit.facts)
        self.origin = data.origin
        self._facts = {
            "width": data.embeddings.shape[1],
            "faces": len(data.embeddings),
            "people": data.n_people,
            "genuine pairs": int(data.same.sum()),
            "genuine share": data.genuine_share,
            **facts,
        }
        given = {"groups": data.groups.keys() - {KINDS}, "reference": data.reference is not None}
        if used := " and ".join(name for name, present in given.items() if present):
            self._facts["labels used"] = used
        self._facts["notes"] += self._notes(fit, n_duplicates)

    def _notes(self, fit: Fit, n_duplicates: int) -> list[str]:
        notes = []
        if not fit.corrects:
            notes.append(
                f"{type(self).__name__} corrected nothing: no correction held on other people, so "
                "pairs of clean images rank as their cosines do. CohortCal on several hundred "
                "people usually can."
            )
        if n_duplicates:
            notes.append(
                f"Pairs of identities that look like one person: {n_duplicates:,}. They were kept "
                "out of the impostors, and `suspects` lists them."
            )
        return notes

    def _finish(
        self,
        data: LabelledPairs,
        cosine: Tensor,
        fit: Fit,
        is_pretrained: bool,
        margin: float = 0.0,
    ) -> dict[str, Any]:
        """Store a fit with its thresholds and profile, and return its summary entries."""
        assert fit.held_out is not None
        self._store(fit.buffers)
        table, facts, self.small_groups = make_promise(
            data,
            self.formula(),
            self._log_odds_of(data, cosine),
            fit.held_out,
            fit.states,
            self.device,
            margin,
            partial(thresholds.merge_tables, fit.source_thresholds, is_pretrained),
        )
        self._store(fit.buffers | {"thresholds": table, "profile": shift.profile(data)})
        return fit.facts | facts

    def _take_fit(self, data: LabelledPairs, cosine: Tensor) -> Fit:
        fit = self.fit_formula(data, cosine)
        fit = fit if isinstance(fit, Fit) else Fit(fit, {})
        self._store(fit.buffers)
        return fit

    def _refit_on_folds(self, data: LabelledPairs, cosine: Tensor) -> Scored:
        """Pairs scored by copies that were fitted on other people."""
        parts = [NONE_SCORED]
        for train, test in inner_folds(data, self.seed):
            twin, train = copy.deepcopy(self), rebalance(data, train)
            twin._take_fit(data.take_pairs(train).usable(), cosine[train])
            parts.append(Scored(test, twin._log_odds_of(data.take_pairs(test), cosine[test])))
        return Scored(*map(torch.cat, zip(*parts, strict=True)))

    def _log_odds_of(self, data: LabelledPairs, cosine: Tensor) -> Tensor:
        known = data.embeddings, data.pairs, cosine
        return scoring.log_odds_of_cosines(self.formula(), *known, self.device).cpu()

    def threshold(
        self,
        fpr: float,
        *,
        log_odds: bool = False,
        prior: float | None = None,
        inner_product: bool = False,
    ) -> float:
        """The score at or above which to accept, for this false positive rate.

        After a fit on `identities`, the rate holds among people of one kind and among look-alikes,
        so random strangers are accepted less often still. After a fit on given pairs, it holds for
        impostors like those. A rate that the calibration set cannot support is an `InputError`,
        which says how many pairs would be needed.

        With `inner_product`, it is a threshold on the inner products of `encode_probes` with
        `encode_gallery`, which does not depend on `prior`.
        """
        counts = self.facts["held-out impostor pairs"], self.facts["impostor pairs"]
        value = thresholds.look_up(self.thresholds, fpr, *counts)
        if inner_product:
            return self._find_raw_threshold(value)
        value += self._output(log_odds, prior).shift
        return value if log_odds else thresholds.as_probability(value)

    def check_shift(self, embeddings: ArrayLike | Faces) -> shift.Shift:
        """Whether these faces are unlike the calibration set's; `str()` gives the verdict."""
        table = self._table(embeddings, "embeddings")
        explain_nan(embeddings, table, "embeddings")
        if not isinstance(embeddings, Faces):
            return shift.check(self.profile, table.detach())
        names = [name for name in embeddings.names if name not in embeddings.failed]
        table = table[embeddings.found] if embeddings.failed else table
        poorness = embeddings.poorness
        is_poor = None if poorness is None else poorness[embeddings.found] > POOR
        return shift.check(self.profile, table.detach(), names, is_poor)

    def summary(self) -> dict[str, Any]:
        """Plain facts about the fit: the data, the settings chosen, and where faiss ran."""
        backbone = self.origin.backbone if self.origin else "unknown"
        return {"method": self.method, "backbone": backbone, **copy.deepcopy(self.facts)}

    def save(self, path: StrPath) -> None:
        """Write a versioned safetensors file, atomically. `load` reads it.

        An existing file at `path` is replaced only if it is a calibrator.
        """
        check_output(path, CALIBRATOR_FILE)
        storage.write(path, self.summary()["method"], self.state_dict())  # raises if not fitted

    def _check(self) -> None:
        super()._check()
        for name in ("width", "impostor pairs", "held-out impostor pairs"):
            require(type(self.facts[name]) is int and self.facts[name] >= 0, f"bad {name}")
        require(0 < self.width <= MAX_WIDTH, f"the width must be from 1 to {MAX_WIDTH:,}")
        require(0 < self.genuine_share < 1, "the genuine share must be between 0 and 1")
        require(0 <= self.facts.get(MARGIN, 0) < math.inf, f"bad {MARGIN}")
        if self.origin is not None:
            require(isinstance(self.origin.backbone, str), "the backbone's name must be text")
            require(isinstance(self.origin.preprocess, dict), "preprocess must be a mapping")
            require(all(map(math.isfinite, self.origin.fingerprint)), "bad fingerprint")
        rates, _ = self.thresholds
        rising = (rates.diff(prepend=rates.new_zeros(1)) > 0) & (rates <= 1)
        require(rising.all(), "the rates of the thresholds must rise, between 0 and 1")
        require(shift.is_profile(self.profile, self.width), "profile has the wrong shape or counts")
        if self.guard is not None:
            has_width = self.guard.shape[1:] == (self.width + 1,)
            require(has_width, f"guard must have {self.width + 1} columns")
        self._check_formula()
        face = torch.ones(1, self.width, dtype=torch.float32)  # torch checks any formula's shapes
        reference.score_rows(self.formula(), face, face, Output(log_odds=True))

    def _check_formula(self) -> None:
        if self._FUSED_STEPS:
            require_shapes(self._fused(), self.width)
