"""`Gallery.duplicates` against the full score matrix, and the limits on the size of a result."""

import math
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from faircal_torch import Faces, Gallery, InputError, load
from faircal_torch.gallery import duplicates
from faircal_torch.kernels import dispatch, scan

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(scan, "BLOCK_ROWS_PER_THREAD", 37)
    monkeypatch.setattr(scan, "DENSE_BLOCK_COLUMNS", 50)
    monkeypatch.setattr(scan, "SPARSE_BLOCK_COLUMNS", 120)
    monkeypatch.setattr(scan, "SAMPLE_STRIDE", 7)
    monkeypatch.setattr(duplicates, "CHUNK_PAIR_COUNT", 64)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("k", [None, 1, 3, 10**30])
def test_duplicates_equal_those_of_the_score_matrix(crowd, k, is_fused, small_blocks, monkeypatch):
    cal, photos, _ = crowd
    monkeypatch.setattr(scan, "FUSED_ABOVE", 1 if is_fused else math.inf)
    generator = torch.Generator().manual_seed(0)
    sources, identities = torch.randint(12, (2, 180), generator=generator)
    embeddings = photos[sources, 0] + 0.5 * photos[100:280, 0]
    found = Gallery(cal, embeddings, identities=identities).duplicates(k=k)
    assert (dispatch.last_path() != "torch") == is_fused

    scores = cal.score_matrix(embeddings.double(), embeddings.double(), log_odds=True)
    min_log_odds = math.log(cal.genuine_share / (1 - cal.genuine_share) * 9 * 180)
    is_listed = (scores >= min_log_odds) & (identities[:, None] != identities)
    ranks = scores.masked_fill(~is_listed, -math.inf).argsort(descending=True).argsort()
    is_listed &= ranks.minimum(ranks.T) < min(k or 180, 180)
    assert len(found.rows) > 100
    assert sorted(found.rows.tolist()) == is_listed.triu().nonzero().tolist()
    assert_close(found.log_odds.double(), scores[*found.rows.T], atol=1e-3, rtol=0)
    assert (found.log_odds.diff() <= 0).all()


@pytest.mark.parametrize("k", [None, 1])
def test_byte_identical_copies_are_listed_whatever_their_score(k):
    cal = load(FIXTURES / "cohortcal.safetensors")
    noise = torch.randn(30, 32, generator=torch.Generator().manual_seed(0))
    degraded = cal.state_dict()["guard"][0, :-1] + 0.1 * noise
    found = Gallery(cal, degraded.repeat(2, 1)).duplicates(k=k)
    assert sorted(found.rows.tolist()) == [[row, row + 30] for row in range(30)]
    self_scores = cal(degraded, degraded, log_odds=True)
    assert self_scores.max() < 0  # far below the default threshold
    assert_close(found.log_odds, self_scores[found.rows[:, 0]], atol=1e-3, rtol=0)


def test_copies_of_one_identity_and_failed_images_are_not_listed(crowd):
    cal, photos, _ = crowd
    embeddings = photos[[0, 0, 0, 1, 1, 1, 1], 0]
    embeddings[3:5], embeddings[5:] = torch.nan, 0
    faces = Faces(embeddings, list("abcdefg"), dict.fromkeys("defg", "no face"))
    gallery = Gallery(cal, faces, identities=[0, 0, 1, 2, 3, 4, 5])
    assert gallery.duplicates().names == [("a", "c"), ("b", "c")]
    assert Gallery(cal).duplicates(k=1).rows.shape == (0, 2)


@pytest.mark.parametrize("noise_scale", [0, 0.1], ids=["identical", "similar"])
def test_many_copies_stay_within_the_pair_limit(crowd, noise_scale, monkeypatch):
    cal, photos, _ = crowd
    monkeypatch.setattr(duplicates, "MAX_PAIR_COUNT", 2000)
    gallery = Gallery(cal, photos[0, 0] + noise_scale * photos[:1000, 1])
    found = gallery.duplicates(k=1)
    assert len(found.rows) < 1000
    assert len(found.rows.unique()) == 1000
    with pytest.raises(InputError, match=r"more than 2,000 duplicate pairs.*k=1"):
        gallery.duplicates()


def test_iterate_above_yields_bounded_blocks(crowd, small_blocks):
    formula = crowd[0].formula()
    faces = scan.describe(formula, crowd[1][:200, 0])
    counts = [len(pairs) for pairs, _ in scan.iterate_above(formula, faces, -1e9)]
    assert sum(counts) == math.comb(200, 2)
    assert max(counts) <= 37 * torch.get_num_threads() * 50


@pytest.mark.parametrize("has_others", [False, True])
def test_iterate_above_equals_above_where_few_pairs_pass(crowd, small_blocks, has_others):
    formula = crowd[0].formula()
    faces = scan.describe(formula, crowd[1][:100].transpose(0, 1).flatten(0, 1))
    others = scan.take(faces, slice(20, 290)) if has_others else None
    pairs = torch.cat([pairs for pairs, _ in scan.iterate_above(formula, faces, 3.0, others)])
    assert sorted(pairs.tolist()) == scan.above(formula, faces, 3.0, others)[0].tolist() != []


def test_search_refuses_more_hits_than_the_limit(crowd):
    cal, photos, _ = crowd
    gallery = Gallery(cal, photos[:3, 0])
    for probes, k in [(photos[:1, 1], 10**9), (photos[:2001, 1], 10_000)]:
        with pytest.raises(InputError, match="limit of 20,000,000 hits"):
            gallery.search(probes, k)
    hits = gallery.search(photos[:2, 1], k=10_000)
    assert torch.equal(hits.rows[:, :3], gallery.search(photos[:2, 1], k=3).rows)
    assert (hits.rows[:, 3:] == -1).all() and hits.log_odds[:, 3:].isnan().all()
    assert hits.names[1][3:] == [None] * 9997
