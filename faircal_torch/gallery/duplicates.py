"""Finding a gallery's duplicate pairs in bounded memory."""

import hashlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..calibrators import Calibrator
from ..core.errors import InputError
from ..core.people import rank_within
from .shard import Shard

MAX_PAIR_COUNT = 5_000_000  # in one result; each takes about 250 bytes at the peak
CHUNK_PAIR_COUNT = 1 << 17


class PairSelector:
    """Collects pairs of two identities. With `k`, it keeps those in the top `k` of either row.

    Of pairs with equal scores, the one that was added first ranks higher.
    """

    def __init__(self, identity_ids: Tensor, k: int | None) -> None:
        self.is_over_limit = False
        self._identity_ids, self._k = identity_ids, k
        self._kth_scores = torch.full(identity_ids.shape, -math.inf, dtype=torch.float32)
        self._parts = [(identity_ids.new_empty(0, 2), self._kth_scores[:0])]
        self._selected_count = self._pending_count = 0

    def add_pairs(self, pairs: Tensor, scores: Tensor) -> None:
        """Offer `[T, 2]` rows and their `[T]` scores. Past `MAX_PAIR_COUNT`, they are ignored."""
        for rows, chunk_scores in zip(
            pairs.split(CHUNK_PAIR_COUNT), scores.split(CHUNK_PAIR_COUNT), strict=True
        ):
            if self.is_over_limit:
                return
            first, second = rows.T
            is_kept = self._identity_ids[first] != self._identity_ids[second]
            is_kept &= chunk_scores > self._kth_scores[first].minimum(self._kth_scores[second])
            if kept_count := int(is_kept.sum()):
                self._parts.append((rows[is_kept], chunk_scores[is_kept]))
                self._pending_count += kept_count
            if self._pending_count >= max(CHUNK_PAIR_COUNT, self._selected_count // 2):
                self.select_pairs()

    def select_pairs(self) -> tuple[Tensor, Tensor]:
        """Drop the pairs outside both rows' top `k`, and return the others and their scores."""
        pairs, scores = map(torch.cat, zip(*self._parts, strict=True))
        if self._k is not None:
            ranks = rank_within(pairs.flatten(), -scores.repeat_interleave(2)).view(-1, 2)
            indices, sides = (ranks == self._k - 1).nonzero().T
            self._kth_scores[pairs[indices, sides]] = scores[indices]
            is_kept = (ranks < self._k).any(1)
            pairs, scores = pairs[is_kept], scores[is_kept]
        self._parts, self._selected_count, self._pending_count = [(pairs, scores)], len(pairs), 0
        self.is_over_limit |= len(pairs) > MAX_PAIR_COUNT
        return pairs, scores


def find_duplicates(
    shard: Shard, cal: Calibrator, identity_ids: Tensor, min_log_odds: float, k: int | None
) -> tuple[Tensor, Tensor]:
    """Return `[T, 2]` rows i < j of two identities and their `[T]` log-odds, highest first.

    A pair is included if it reaches `min_log_odds`, or if its embeddings are byte-identical: a
    calibrator may score a degraded image low even against itself. Such pairs rank first for `k`.
    """
    k = None if k is None or k >= len(identity_ids) else k
    first_copies = _find_first_copies(shard)
    selector, local_selector = PairSelector(identity_ids, k), PairSelector(identity_ids, k)
    for pairs in _iterate_copy_pairs(first_copies):
        selector.add_pairs(pairs, torch.full((len(pairs),), math.inf, dtype=torch.float32))
        _check_pair_limit(selector.is_over_limit)

    # An error in one process would leave the others waiting, so the limit is checked afterward.
    for blocks in shard.iterate_scans(min_log_odds):
        for pairs, scores in blocks:
            is_distinct = first_copies[pairs[:, 0]] != first_copies[pairs[:, 1]]
            local_selector.add_pairs(pairs[is_distinct], scores[is_distinct])
            if local_selector.is_over_limit:
                break
    local_result = *local_selector.select_pairs(), local_selector.is_over_limit
    for pairs, scores, is_over_limit in shard.gather_values(*local_result):
        _check_pair_limit(is_over_limit)
        selector.add_pairs(pairs, scores)
    pairs, scores = selector.select_pairs()
    _check_pair_limit(selector.is_over_limit)

    if (is_copy := first_copies[pairs[:, 0]] == first_copies[pairs[:, 1]]).any():
        rows, indices = first_copies[pairs[is_copy, 0]].unique(return_inverse=True)
        embeddings = shard.vectors(rows)
        scores[is_copy] = cal(embeddings, embeddings, log_odds=True).detach().cpu()[indices]
    order = (pairs[:, 0] * len(identity_ids) + pairs[:, 1]).argsort()
    order = order[scores[order].argsort(descending=True, stable=True)]
    return pairs[order], scores[order]


def _check_pair_limit(is_over_limit: bool) -> None:
    if is_over_limit:
        raise InputError(
            f"the gallery has more than {MAX_PAIR_COUNT:,} duplicate pairs, the limit of one "
            "result. Keep only each face's best pairs with k=1 (on the command line, --top 1)."
        )


def _find_first_copies(shard: Shard) -> Tensor:
    """Return `[N]`: one common row for rows with byte-identical embeddings, else the row itself."""
    first_copies = torch.arange(shard.total)
    row_by_digest: dict[bytes, int] = {}
    for _, rows, embeddings in shard.batches():
        is_valid = embeddings.isfinite().all(1) & embeddings.any(1)
        matches = [
            row_by_digest.setdefault(hashlib.sha256(embedding).digest(), row)
            for row, embedding in zip(
                rows[is_valid].tolist(), embeddings[is_valid].numpy(), strict=True
            )
        ]
        first_copies[rows[is_valid]] = torch.tensor(matches, dtype=torch.int64)
    return first_copies


def _iterate_copy_pairs(first_copies: Tensor) -> Iterator[Tensor]:
    """Yield every pair of rows i < j with equal `first_copies`, at most N pairs at a time."""
    groups, rows = first_copies.sort(stable=True)
    groups = torch.cat([groups, groups.new_full((1,), -1)])  # a sentinel ends the last group
    starts, offset = torch.arange(len(rows)), 1
    while len(starts := starts[groups[starts] == groups[starts + offset]]):
        yield torch.stack([rows[starts], rows[starts + offset]], dim=1)
        offset += 1
