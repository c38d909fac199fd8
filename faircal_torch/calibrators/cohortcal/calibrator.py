"""CohortCal: the cosine, minus one learned offset per face, mapped to log-odds."""

from typing import Self

import torch
from torch import Tensor

from ...core.errors import InputError
from ...core.pairs import LabelledPairs
from ...kernels.offset_formula import OffsetTensors, compute_offsets, interpolate
from .. import clustering
from ..base import Calibrator, Fit
from ..fitted_module import require
from ..inner_folds import NONE_SCORED, Scored
from ..legacy import cohortcal as legacy
from ..pretrained import PUBLIC_DATA, read_matching_starter
from .curve import fit_curve
from .fitting import FittedOffsets, compute_raw_scores, fit_offsets

MIN_HELD_OUT_IDENTITY_COUNT = 4  # for any threshold


class CohortCal(Calibrator):
    """Equalizes false match rates across groups, with no group labels when it scores.

    A pair's raw score is `cosine - offset(x) - offset(y)`, which is an inner product. One strictly
    increasing curve turns that into log-odds. The offsets come from a small network, fitted so that
    every face has the same rate of false matches among similar faces.

    Args:
        equal_fpr: The false positive rate that the offsets make equal.
        pretrained: Whether `fit` begins from the starter, if it is given `Faces` of a backbone that
            has one. Groups that the calibration set lacks then keep the starter's protection.
        seed: For k-means, sampling, the inner folds and the network.

    Example:
        >>> embeddings, people, _ = synthetic_faces(n_people=300, photos=3, width=128)
        >>> cal = CohortCal().fit(embeddings, identities=people)
        >>> scores = cal.score_pairs(embeddings, [[0, 1], [0, 3]], log_odds=True)
        >>> scores >= cal.threshold(fpr=0.01, log_odds=True)
        tensor([ True, False])
    """

    # `OffsetTensors` describes the first five.
    projection: Tensor
    biases: Tensor
    output_weights: Tensor
    limits: Tensor
    curve: Tensor | None  # None in files of formats 1 and 2, which hold another formula
    anchors: Tensor | None  # [A, D] synthetic faces that stand for a starter's public data

    def __init__(self, *, equal_fpr: float = 0.01, pretrained: bool = True, seed: int = 0) -> None:
        super().__init__(seed=seed)
        if not 0 < equal_fpr < 0.5:
            raise InputError(f"equal_fpr must be a rate between 0 and 0.5, not {equal_fpr}")
        self.equal_fpr = float(equal_fpr)
        self.pretrained = bool(pretrained)
        self.register_buffer("curve", None)
        self.register_buffer("anchors", None)

    def fit_formula(self, data: LabelledPairs, cosine: Tensor) -> Fit:
        state = read_matching_starter(data.origin) if self.pretrained else None
        starter = state and CohortCal.restore(state)
        source = (starter._fused(), starter.anchors) if starter else ()
        offsets = fit_offsets(data, cosine, self.equal_fpr, self.device, *source)
        curve = fit_curve(compute_raw_scores(data, cosine, offsets.held_out), data.same)
        fit = self._build_fit(data, cosine, offsets, curve, starter.anchors if starter else None)
        if not starter:
            return fit._replace(corrects=offsets.is_learned)
        rates, log_odds = starter.thresholds
        raw_thresholds = interpolate(starter._fused().constants.flip(0), log_odds)
        return fit._replace(
            facts=fit.facts | {PUBLIC_DATA: starter.facts[PUBLIC_DATA]},
            source_thresholds=torch.stack([rates, interpolate(curve, raw_thresholds)]),
        )

    def _adapt_formula(self, data: LabelledPairs, cosine: Tensor) -> Fit:
        if not self._has_fused_steps():
            return super()._adapt_formula(data, cosine)
        source = self._fused()
        offsets = fit_offsets(data, cosine, self.equal_fpr, self.device, source, self.anchors)
        return self._build_fit(data, cosine, offsets, source.constants.cpu(), self.anchors)

    def _build_fit(
        self,
        data: LabelledPairs,
        cosine: Tensor,
        offsets: FittedOffsets,
        curve: Tensor,
        anchors: Tensor | None,
    ) -> Fit:
        projection, biases, output_weights, limits, _ = offsets.tensors
        buffers = {
            "projection": projection,
            "biases": biases,
            "output_weights": output_weights,
            "limits": limits,
            "curve": curve,
        }
        if anchors is not None:
            buffers["anchors"] = anchors
        facts = {
            "varies by face": "offset" if projection.any() else "nothing",
            "kinds made equal": offsets.equalized_count,
            "faiss ran on": str(clustering.faiss_device(self.device) or "nothing"),
        }
        held_out = NONE_SCORED
        if data.n_people >= MIN_HELD_OUT_IDENTITY_COUNT:
            log_odds = interpolate(curve, compute_raw_scores(data, cosine, offsets.held_out))
            held_out = Scored(torch.arange(len(data)), log_odds)
        return Fit(buffers, facts, held_out, offsets.held_out[:, None])

    def mark_as_starter(self, public_data: str, anchors: Tensor) -> Self:
        """Make `adapt` keep this fit's protection for groups that new faces lack.

        Args:
            public_data: The data sets that it was fitted on, which summaries and reports name.
            anchors: `[A, D]` synthetic unit-length faces, distributed like that data.
        """
        self.facts[PUBLIC_DATA] = public_data
        self._store({name: getattr(self, name) for name in self._fitted} | {"anchors": anchors})
        return self

    def face_states(self, unit: Tensor) -> Tensor:
        """`[N, 1]` offsets of unit-length embeddings `[N, D]`."""
        if self.curve is None:
            return legacy.compute_states(self, unit)
        return compute_offsets(self._fused(), unit)[:, None]

    def pair_log_odds(self, cosine: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """The curve, at the cosine minus both offsets."""
        if self.curve is None:
            return legacy.compute_log_odds(self, cosine, first, second)
        return interpolate(self.curve, cosine - (first + second)[..., 0])

    _FUSED_STEPS = face_states, pair_log_odds

    def _has_fused_steps(self) -> bool:
        return not self._is_legacy() and super()._has_fused_steps()

    def _is_inner_product(self) -> bool:
        return self._has_fused_steps()

    def _compute_offsets(self, unit: Tensor) -> Tensor:
        return self.face_states(unit)

    def _map_raw_scores(self, raw_scores: Tensor) -> Tensor:
        return interpolate(self._fused().constants, raw_scores)

    def _is_legacy(self) -> bool:
        return bool(self._fitted) and self.curve is None

    def _fused(self) -> OffsetTensors:
        assert self.curve is not None
        tensors = self.projection, self.biases, self.output_weights, self.limits, self.curve
        return OffsetTensors(*tensors)

    def _check_formula(self) -> None:
        if self.curve is None:
            legacy.validate_tensors(self)
            return
        super()._check_formula()
        require(self.limits[0] <= self.limits[1], "limits[0] must not exceed limits[1]")
        require((self.curve.diff() > 0).all(), "both rows of curve must increase strictly")
        has_width = self.anchors is None or self.anchors.shape[1:] == (self.width,)
        require(has_width, f"anchors must have {self.width} columns")
