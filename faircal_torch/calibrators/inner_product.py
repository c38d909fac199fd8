"""Scoring as an inner product, for calibrators whose raw score is one."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..core.checks import ArrayLike
from ..core.errors import InputError
from ..core.faces import Faces
from ..kernels.scoring import full_precision
from .scorer import Scorer, explain_nan

MAX_RAW_SCORE = 4.0  # no offset exceeds 1 in magnitude
BISECTION_STEPS = 40


class InnerProductScorer(Scorer):
    """Encodes faces as vectors whose inner product ranks pairs as the calibrator does.

    A subclass that is an inner product defines `_is_inner_product`, `_compute_offsets` and
    `_map_raw_scores`.
    """

    def encode_gallery(self, faces: ArrayLike | Faces) -> Tensor:
        """`[N, D + E]` float32 vectors to store in an inner-product index; NaN for a failed image.

        E is 2 for `CohortCal` and 0 for `Baseline`. The vectors contain the embeddings, so they are
        biometric data.

        Example:
            >>> embeddings, people, _ = synthetic_faces(n_people=100, photos=3, width=32)
            >>> cal = CohortCal().fit(embeddings, identities=people)
            >>> raw = cal.encode_probes(embeddings[:1]) @ cal.encode_gallery(embeddings[[1, 3]]).T
            >>> raw >= cal.threshold(fpr=0.01, inner_product=True)
            tensor([[ True, False]])
        """
        unit, offsets = self._encode(faces)
        return torch.cat([unit, torch.ones_like(offsets), -offsets], dim=1)

    def encode_probes(self, faces: ArrayLike | Faces) -> Tensor:
        """`[Q, D + E]` float32 vectors to search the result of `encode_gallery` with."""
        unit, offsets = self._encode(faces)
        return torch.cat([unit, -offsets, torch.ones_like(offsets)], dim=1)

    def calibrate_scores(
        self, raw_scores: ArrayLike, *, log_odds: bool = False, prior: float | None = None
    ) -> Tensor:
        """Probabilities, in the same shape, of inner products of probes with gallery vectors."""
        self._require_inner_product()
        scores = torch.as_tensor(raw_scores, device=self.device)
        scores = scores if scores.dtype == torch.float64 else scores.float()
        mapped = self._map_raw_scores(scores).where(~scores.isnan(), torch.nan)
        return self._output(log_odds, prior).of(mapped)

    def _find_raw_threshold(self, log_odds: float) -> float:
        """The lowest raw score with at least these log-odds."""
        self._require_inner_product()
        low, high = -MAX_RAW_SCORE, MAX_RAW_SCORE
        for _ in range(BISECTION_STEPS):
            middle = (low + high) / 2
            score = torch.tensor([middle], dtype=torch.float64, device=self.device)
            low, high = (low, middle) if self._map_raw_scores(score) >= log_odds else (middle, high)
        return high

    def _encode(self, faces: ArrayLike | Faces) -> tuple[Tensor, Tensor]:
        self._require_inner_product()
        table = self._table(faces, "faces")
        explain_nan(faces, table, "faces")
        with full_precision(self.device):
            unit = normalize(table.to(self.device, torch.float32), eps=0)
            return unit, self._compute_offsets(unit)

    def _require_inner_product(self) -> None:
        if self.facts and not self._is_inner_product():
            raise InputError(
                f"the score of this {type(self).__name__} is not an inner product. That holds only "
                "for CohortCal and Baseline, with their own formulas, as fitted by release 0.3 or "
                "later. Fit one of those."
            )

    def _is_inner_product(self) -> bool:
        return False

    def _compute_offsets(self, unit: Tensor) -> Tensor:
        """`[N, E / 2]`: what each face subtracts from a cosine."""
        return unit[:, :0]

    def _map_raw_scores(self, raw_scores: Tensor) -> Tensor:
        """Log-odds, which never decrease with the raw score."""
        raise NotImplementedError
