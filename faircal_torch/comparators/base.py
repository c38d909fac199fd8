"""What every comparator does: a score of its own, then one map from that score to a probability."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..calibrators.maps import Maps, check_settings, fit_maps
from ..core.checks import ArrayLike, as_embeddings, as_pairs, require_usable
from ..core.errors import InputError
from ..core.faces import Faces
from ..core.labels import Labels
from ..core.pairs import LabelledPairs, encode_groups
from ..kernels.cosines import pair_cosines


class Comparator(nn.Module, ABC):
    """A published method to compare FairCal with. It fits and scores pairs, on the module's device.

    `groups` is one label per face `[N]`, one per pair `[P]`, or two per pair `[P, 2]`. A method
    that does not need groups ignores them.

    Args:
        map: The map from a score to a probability: beta, isotonic or binning.
        n_bins: The number of bins of a binning map.

    Attributes:
        genuine_share: The share of genuine pairs that its probabilities assume.
        impostor_log_odds: The log-odds of the impostor pairs that it was fitted on.

    Example:
        >>> from faircal_torch.comparators import GST
        >>> from faircal_torch.synthetic import synthetic_faces, synthetic_pairs
        >>> embeddings, _, groups = faces = synthetic_faces(n_people=100)
        >>> pairs, same, _ = synthetic_pairs(faces)
        >>> gst = GST().fit(embeddings, pairs, same, groups=groups)
        >>> probabilities = gst.score_pairs(embeddings, pairs, groups=groups)
        >>> bool(probabilities[same].mean() > 0.5 > probabilities[~same].mean())
        True
    """

    fits_with_groups: ClassVar[bool] = False
    scores_with_groups: ClassVar[bool] = False
    # With the buffers and networks, these attributes are all that a fit leaves behind.
    FITTED: ClassVar[tuple[str, ...]] = (
        "map",
        "group_names",
        "genuine_share",
        "score_range",
        "width",
    )
    score_range = (-1.0, 1.0)
    impostor_log_odds: Tensor
    map_parameters: Tensor
    map_sizes: Tensor

    def __init__(self, *, map: str = "beta", n_bins: int = 25) -> None:
        super().__init__()
        check_settings(map, n_bins)
        self.map, self.n_bins = map, n_bins
        self.group_names: list[str] = []
        self.genuine_share = math.nan
        self.width: int | None = None
        self.register_buffer("impostor_log_odds", torch.empty(0))

    @property
    def device(self) -> torch.device:
        """Where the work runs."""
        return self.impostor_log_odds.device

    @torch.no_grad()
    def fit(
        self,
        embeddings: ArrayLike | Faces | LabelledPairs,
        pairs: ArrayLike | None = None,
        same: ArrayLike | None = None,
        *,
        groups: Any = None,
        identities: Any = None,
    ) -> Self:
        """Fit on `pairs` `[P, 2]` of the rows of `embeddings` `[N, D]`, labelled by `same` `[P]`.

        Without `identities` `[N]`, people are the connected components of the genuine pairs.
        Pairs with a failed photo of a `Faces` are left out. Only the first attribute counts.
        """
        self.width, groups = None, groups if self.fits_with_groups else None
        data = LabelledPairs.check(embeddings, pairs, same, groups=groups, identities=identities)
        data = self._select(data.usable())
        data.require_both_classes()
        codes = torch.full_like(data.pairs, -1)
        if self.fits_with_groups:
            attribute = self._required(next(iter(data.groups), None), "fit")
            codes, self.group_names = data.groups_of_pairs(attribute), data.groups[attribute].names
            if not self.group_names:
                raise InputError(f"{type(self).__name__} needs groups, but every label is missing")
        data = data.to(self.device)
        return self._finish(
            self._fit(data, codes.to(self.device)), data.same, data.embeddings.shape[1]
        )

    def _finish(self, scores: Tensor, same: Tensor, width: int) -> Self:
        self._fit_map(scores, same)
        self.width, self.genuine_share = width, int(same.sum()) / len(same)
        self.impostor_log_odds = self.calibrate(scores[~same])
        return self

    @torch.no_grad()
    def raw_scores(
        self, embeddings: ArrayLike | Faces, pairs: ArrayLike, *, groups: Any = None
    ) -> Tensor:
        """`[P]` float64: the method's own score, which ranks the pairs. NaN for a failed photo."""
        self._require_fitted()
        faces = embeddings if isinstance(embeddings, Faces) else None
        table = as_embeddings(faces.embeddings if faces else embeddings, "embeddings", self.width)
        pairs = as_pairs(pairs, len(table)).cpu().long()
        found = faces.found if faces else torch.ones(len(table), dtype=torch.bool)
        used = found & (pairs.flatten().bincount(minlength=len(table)) > 0)
        require_usable(table, "embeddings", used.nonzero()[:, 0])
        codes = torch.full_like(pairs, -1)
        if self.scores_with_groups:
            groups = self._required(groups, "score")
            codes = encode_groups(groups, len(table), pairs, self.group_names).codes
        # Rows that failed or are not used may hold anything, so they get a stand-in.
        unit = normalize(
            table.to(self.device).float().where(used[:, None].to(self.device), 1), eps=0
        )
        scores = self._scores(unit, pairs.to(self.device), codes.to(self.device)).double()
        return scores.where(found[pairs].all(1).to(self.device), math.nan)

    def calibrate(self, scores: Tensor) -> Tensor:
        """The log-odds of `raw_scores`."""
        self._require_fitted()
        return self._maps().log_odds(self._rescale(scores)).where(~scores.isnan(), math.nan)

    def score_pairs(
        self,
        embeddings: ArrayLike | Faces,
        pairs: ArrayLike,
        *,
        groups: Any = None,
        log_odds: bool = False,
    ) -> Tensor:
        """`[P]` float64 probabilities of "same person", or their log-odds."""
        result = self.calibrate(self.raw_scores(embeddings, pairs, groups=groups))
        return result if log_odds else result.sigmoid()

    def get_extra_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.FITTED}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in self.FITTED})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        """Buffers get their shapes from a fit, so they are made before torch fills them."""
        names = (key.removeprefix(prefix) for key in state if key.startswith(prefix))
        self._store(**{n: state[prefix + n] for n in names if "." not in n and n[0] != "_"})
        super()._load_from_state_dict(state, prefix, *args)

    def _select(self, data: LabelledPairs) -> LabelledPairs:
        return data

    @abstractmethod
    def _fit(self, data: LabelledPairs, groups: Tensor) -> Tensor:
        """Fit whatever `_scores` needs, and return the `[P]` scores of these pairs.

        `groups` is `[P, 2]`, with -1 for a face in none.
        """

    @abstractmethod
    def _scores(self, unit: Tensor, pairs: Tensor, groups: Tensor) -> Tensor:
        """`[P]` within `score_range`, from embeddings of unit length."""

    def _fit_map(self, scores: Tensor, same: Tensor) -> None:
        maps = fit_maps(self.map, self._rescale(scores), same, n_bins=self.n_bins)
        self._store(map_parameters=maps.parameters, map_sizes=maps.sizes)

    def _maps(self) -> Maps:
        return Maps(self.map, self.map_parameters, self.map_sizes)

    def _store(self, **buffers: Tensor) -> None:
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.to(self.device, copy=True))

    def _rescale(self, scores: Tensor) -> Tensor:
        low, high = self.score_range
        return (2 * (scores.double() - low) / (high - low) - 1).clamp(-1, 1)

    def _require_fitted(self) -> None:
        if self.width is None:
            raise InputError(f"this {type(self).__name__} is not fitted: call fit()")

    def _required(self, groups: Any, action: str) -> Any:
        if groups is None:
            raise InputError(
                f"{type(self).__name__} needs each face's group to {action}: pass groups=. "
                "FairCal, CohortCal, FSN and ASNorm need no groups."
            )
        return groups


class ScoreComparator(Comparator):
    """A comparator that sees only each pair's cosine and groups, so any matcher's score will do."""

    fits_with_groups = scores_with_groups = True

    def fit_scores(self, scores: Tensor, same: Tensor, groups: Labels) -> Self:
        """Fit on `[P]` scores in [-1, 1], their labels `[P]` and the codes `[P, 2]` of groups."""
        self.group_names = groups.names
        self._fit_adjustment(scores, same, groups.codes)
        return self._finish(self.adjust(scores, groups.codes), same, width=0)

    @abstractmethod
    def adjust(self, scores: Tensor, groups: Tensor) -> Tensor:
        """The method's own `[P]` scores, from the matcher's and the codes `[P, 2]` of groups."""

    @abstractmethod
    def _fit_adjustment(self, scores: Tensor, same: Tensor, groups: Tensor) -> None:
        """Fit whatever `adjust` needs."""

    def _fit(self, data: LabelledPairs, groups: Tensor) -> Tensor:
        cosines = pair_cosines(data.embeddings, data.pairs).double()
        self._fit_adjustment(cosines, data.same, groups)
        return self.adjust(cosines, groups)

    def _scores(self, unit: Tensor, pairs: Tensor, groups: Tensor) -> Tensor:
        return self.adjust(pair_cosines(unit, pairs).double(), groups)
