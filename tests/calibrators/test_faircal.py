"""FairCal's fit: the paper's formula, its clusters, and the pairs that it samples."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from torch.nn.functional import normalize

from faircal_torch import Baseline, FairCal
from faircal_torch.calibrators import clustering
from faircal_torch.calibrators.clustering import anonymous_centres, faiss_device, kmeans
from faircal_torch.calibrators.inner_folds import inner_folds
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.core.people import person_means, sample_pairs
from faircal_torch.synthetic import synthetic_faces


def test_full_shrinkage_and_one_cluster_are_the_baseline(labelled):
    table, pairs, _ = labelled
    expected = Baseline().fit(*labelled).score_pairs(table, pairs)
    for cal in (FairCal(8, shrinkage=1), FairCal(1, shrinkage=0)):
        torch.testing.assert_close(cal.fit(*labelled).score_pairs(table, pairs), expected)


def test_one_seed_gives_one_result(labelled):
    first, again, other = (FairCal(seed=s).fit(*labelled).state_dict() for s in (3, 3, 4))
    assert all(torch.equal(first[name], again[name]) for name in first)
    assert not torch.equal(first["cells"][0], other["cells"][0])


def test_faiss_assigns_the_nearest_centroid_and_says_where(labelled, device):
    cal = FairCal(8).to(device).fit(*labelled)
    expected = torch.cdist(labelled[0].double(), cal.centroids.cpu().double()).argmin(1)
    assert torch.equal(cal.assign(3 * labelled[0]).cpu(), expected)
    assert cal.summary()["faiss ran on"] == str(faiss_device(device) or "nothing")


@pytest.mark.parametrize("width", [40, 300])
@pytest.mark.parametrize("by", ["faiss", "torch"])
def test_kmeans_is_as_tight_as_scikit_learns(width, by, monkeypatch):
    if by == "torch":
        monkeypatch.setitem(sys.modules, "faiss", None)
    points = synthetic_faces(n_people=1000, photos=2, width=width).embeddings
    inertia = torch.cdist(points, kmeans(points, 30)).amin(1).square().sum()
    assert inertia < 1.02 * KMeans(30, random_state=0).fit(points).inertia_


def test_faiss_is_never_touched_on_macos(labelled, monkeypatch):
    monkeypatch.setattr(clustering, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "faiss", SimpleNamespace())
    cal = FairCal(8, shrinkage=0).fit(*labelled)
    expected = torch.cdist(labelled[0].double(), cal.centroids.double()).argmin(1)
    assert torch.equal(cal.assign(labelled[0]), expected)
    assert cal.summary()["faiss ran on"] == "nothing"


def test_no_centre_stands_for_one_person():
    """With one axis per person, a centre's coordinates are the people's shares of it."""
    people = torch.cat([torch.arange(60), torch.zeros(200, dtype=torch.int64)])
    crowd = 3 * torch.eye(4)[people % 4]
    means = person_means(torch.cat([torch.eye(60)[people], crowd], 1), people)
    centres = anonymous_centres(means, 12)[:, :60]
    assert len(centres) > 1
    assert ((centres > 0).sum(1) >= 5).all()
    assert centres.max() <= 0.2 + 1e-6


@pytest.mark.parametrize("kind", ["beta", "isotonic", "binning"])
@given(people=st.integers(2, 30), photos=st.integers(2, 4), paper=st.booleans())
def test_small_sets_fit_with_few_clusters(kind, people, photos, paper):
    table, identities, _ = synthetic_faces(people, photos, width=16, seed=people)
    cal = FairCal(map=kind, shrinkage=0 if paper else None).fit(table, identities=identities)
    assert len(cal.centroids) <= max(1, people // 10)
    assert cal.score_matrix(table, table, log_odds=True).isfinite().all()


def test_a_much_photographed_person_does_not_dominate_the_sample():
    people = torch.cat([torch.arange(100).repeat_interleave(3), torch.full((500,), 100)])
    pairs, same = sample_pairs(people)
    assert torch.equal(same, people[pairs[:, 0]] == people[pairs[:, 1]])
    assert len(pairs.sort(1).values.unique(dim=0)) == len(pairs)
    assert (pairs[:, 0] != pairs[:, 1]).all()
    famous = (people[pairs] == 100).any(1).float()
    assert famous[same].mean() < 0.06
    assert famous[~same].mean() < 0.06


def test_inner_folds_share_no_person_and_hold_out_each_pair_once(labelled):
    data = LabelledPairs.check(*labelled).usable()
    held_out = []
    for train, test in inner_folds(data, seed=0):
        assert not torch.isin(data.people[data.pairs[test]], data.people[data.pairs[train]]).any()
        held_out.append(test)
    assert torch.equal(torch.cat(held_out).sort().values, torch.arange(len(data)))


def test_blend_is_the_papers(labelled):
    table, pairs, same = labelled
    cal = FairCal(8, shrinkage=0).fit(*labelled)
    clusters = cal.assign(table)[pairs].numpy()
    sizes = np.array([(clusters == k).any(1).sum() for k in range(8)])[clusters]
    cosine = (normalize(table.double())[pairs].prod(1)).sum(1, keepdim=True).numpy()
    _, a, b, d = np.moveaxis(cal.cells.double().numpy()[clusters], -1, 0)
    each = 1 / (1 + np.exp(-d) * ((1 - cosine) / 2) ** b / ((1 + cosine) / 2) ** a)
    expected = (sizes * each).sum(1) / sizes.sum(1)
    np.testing.assert_allclose(cal.score_pairs(table.double(), pairs), expected, atol=1e-9)
    assert abs(expected.mean() - same.double().mean()) < 0.01
