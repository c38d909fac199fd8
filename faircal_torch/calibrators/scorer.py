"""The three scoring calls, written once over one shape.

A calibrator works out a small state once per face (`face_states`), then turns a cosine and two
states into log-odds (`pair_log_odds`).
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..core.checks import ArrayLike, as_embeddings, as_pairs, require_usable
from ..core.errors import InputError
from ..core.faces import Faces
from ..core.origin import Origin
from ..kernels import dispatch, scoring
from ..kernels.formula import Formula, Fused, Output
from .fitted_module import FittedModule
from .inner_folds import logit
from .legacy.guard import compute_guarded_log_odds, compute_guarded_states

GUARD_WRAPPERS: dict[str, Callable[..., Tensor]] = {
    "face_states": compute_guarded_states,
    "pair_log_odds": compute_guarded_log_odds,
}


class Scorer(FittedModule):
    """The half of `Calibrator` that scores, which describes its use."""

    # The two steps that `_fused` stands for. With any others, the kernels are not used.
    _FUSED_STEPS: ClassVar[tuple] = ()
    guard: Tensor | None  # only in files of format 2; see `legacy.guard`

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("guard", None)

    def face_states(self, unit: Tensor) -> Tensor:
        """`[N, S]`: what the formula needs to know of each of `[N, D]` unit-length embeddings."""
        return unit[:, :0]

    def pair_log_odds(self, cosine: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Log-odds from cosines `[...]` and two faces' states `[..., S]`, which broadcast."""
        raise NotImplementedError

    def _fused(self) -> Fused:
        raise NotImplementedError

    def formula(self) -> Formula:
        """The two steps, with their fused form if they are the very ones that it was made for."""
        steps = self.face_states, self.pair_log_odds
        fusable = not torch.compiler.is_compiling() and self._has_fused_steps()
        return Formula(*steps, self._fused() if fusable else None)

    def _store(
        self, tensors: Mapping[str, Tensor | None], device: torch.device | None = None
    ) -> None:
        super()._store(tensors, device)
        # A guard wraps the two public steps, so that they give what the scoring calls give.
        for name, wrapper in GUARD_WRAPPERS.items():
            if getattr(vars(self).get(name), "func", None) is wrapper:
                delattr(self, name)
            if self.guard is not None:
                setattr(self, name, partial(wrapper, getattr(type(self), name), self))

    def _has_fused_steps(self) -> bool:
        steps = self.face_states, self.pair_log_odds
        return tuple(getattr(step, "__func__", step) for step in steps) == self._FUSED_STEPS

    def forward(
        self,
        z1: ArrayLike | Faces,
        z2: ArrayLike | Faces,
        *,
        log_odds: bool = False,
        prior: float | None = None,
    ) -> Tensor:
        """`[B]` probabilities of the rows of `z1` and `z2`, both `[B, D]`. Differentiable.

        A NaN or zero row is an error on the CPU. On a GPU, where looking would stall the stream,
        and in compiled or exported code, it scores NaN.
        """
        require_one_backbone(z1, z2)
        first, second = self._table(z1, "z1"), self._table(z2, "z2")
        if first.shape[0] != second.shape[0]:
            raise InputError(
                f"z1 has {len(first)} rows and z2 has {len(second)}; they must match. "
                "To compare every face with every other, use score_matrix."
            )
        output = self._output(log_odds, prior)
        scores = scoring.score_rows(self.formula(), first, second, output, self.device)
        if scores.is_cpu and _has_nan(scores):
            explain_nan(z1, first, "z1")
            explain_nan(z2, second, "z2")
        return scores

    def score_pairs(
        self,
        embeddings: ArrayLike | Faces,
        pairs: ArrayLike,
        *,
        log_odds: bool = False,
        prior: float | None = None,
    ) -> Tensor:
        """`[P]` probabilities of `pairs`, `[P, 2]` row numbers into `embeddings`, `[N, D]`."""
        table = self._table(embeddings, "embeddings")
        pairs = as_pairs(pairs, table.shape[0])
        output = self._output(log_odds, prior)
        scores = scoring.score_pairs(self.formula(), table, pairs, output, self.device)
        if _has_nan(scores):
            suspects = pairs[scores.isnan().to(pairs.device)].unique()
            explain_nan(embeddings, table, "embeddings", suspects.cpu())
        return scores

    def score_matrix(
        self,
        a: ArrayLike | Faces,
        b: ArrayLike | Faces,
        *,
        log_odds: bool = False,
        prior: float | None = None,
    ) -> Tensor:
        """`[M, N]` probabilities of every row of `a`, `[M, D]`, with every row of `b`, `[N, D]`."""
        require_one_backbone(a, b)
        first, second = self._table(a, "a"), self._table(b, "b")
        output = self._output(log_odds, prior)
        scores = scoring.score_matrix(self.formula(), first, second, output, self.device)
        # A bad face spoils its whole row or column, so the first of each shows all.
        if _has_nan(scores[:1]) or _has_nan(scores[:, :1]):
            explain_nan(a, first, "a")
            explain_nan(b, second, "b")
        return scores

    def check_backbone(self, origin: Origin | None) -> None:
        """Raise `InputError` if `origin` is known not to be the backbone that was fitted on."""
        if origin is not None and self.origin is not None:
            self.origin.require_same(origin)

    def warm_up(self, dtype: torch.dtype = torch.float32) -> Self:
        """Compile the fused kernels now, so that small calls use them too."""
        faces = torch.ones(2, self.width, dtype=dtype, device=self.device)
        with dispatch.compiling_from(1):
            self(faces, faces)
            for rows in (torch.int32, torch.int64):
                self.score_pairs(faces, torch.zeros(2, 2, dtype=rows, device=self.device))
            self.score_matrix(faces, faces)
        return self

    @property
    def width(self) -> int:
        """The width of the embeddings that were fitted on."""
        return self.facts["width"]

    @property
    def genuine_share(self) -> float:
        """The share of genuine calibration pairs, which the probabilities assume by default."""
        return self.facts["genuine share"]

    def _table(self, embeddings: ArrayLike | Faces, name: str) -> Tensor:
        if isinstance(embeddings, Faces):
            self.check_backbone(embeddings.origin)
            embeddings = embeddings.get_masked_embeddings()
        return as_embeddings(embeddings, name, self.width)

    def _output(self, log_odds: bool, prior: float | None) -> Output:
        if prior is None:
            return Output(log_odds)
        if not 0 < prior < 1:
            raise InputError(f"prior must be a share between 0 and 1, such as 0.01, not {prior}")
        return Output(log_odds, logit(prior) - logit(self.genuine_share))


def require_one_backbone(first: object, second: object) -> None:
    """Raise `InputError` for `Faces` of two backbones, even if the calibrator records none."""
    if isinstance(first, Faces) and isinstance(second, Faces) and first.origin and second.origin:
        first.origin.require_same(second.origin)


def _has_nan(scores: Tensor) -> bool:
    return not torch.compiler.is_compiling() and math.isnan(scores.detach().sum())


def explain_nan(
    given: ArrayLike | Faces, table: Tensor, name: str, rows: Tensor | None = None
) -> None:
    """Raise for an unusable one of `rows` (by default, all), unless its photo is known to fail."""
    if isinstance(given, Faces) and given.failed:
        rows = given.found.nonzero()[:, 0] if rows is None else rows[given.found[rows]]
    require_usable(table, name, rows)
