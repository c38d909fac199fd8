"""The three maps, against betacal, scikit-learn and the paper's definition."""

import warnings

import numpy as np
import pytest
import torch
from betacal import BetaCalibration
from hypothesis import given
from hypothesis import strategies as st
from sklearn.isotonic import IsotonicRegression

from faircal_torch.calibrators.maps import KINDS, fit_maps, fit_shrunk_maps

GRID = torch.linspace(-1, 1, 401, dtype=torch.float64)


def draw(seed, count=6000, n_clusters=4):
    rng = np.random.default_rng(seed)
    clusters = rng.integers(n_clusters, size=(count, 2))
    same = rng.random(count) < 0.3
    scores = np.tanh(rng.normal(0.5 * same + 0.03 * clusters.sum(1), 0.2)).astype(np.float32)
    return torch.from_numpy(scores).double(), torch.from_numpy(same), torch.from_numpy(clusters)


def by_betacal(scores, same, at):
    with warnings.catch_warnings():
        model = BetaCalibration("abm").fit((1 + scores) / 2, same)
    # betacal stops early; finish its fit, on the features whose slopes it did not pin at zero.
    features = np.stack([np.log((1 + scores) / 2), -np.log((1 - scores) / 2)], 1)
    free = np.array(model.calibrator_.map_[:2]) != 0
    model.calibrator_.lr_.set_params(tol=1e-10, max_iter=10_000).fit(features[:, free], same)
    return model.predict((1 + at) / 2)


def by_isotonic(scores, same, at):
    return IsotonicRegression(out_of_bounds="clip").fit(scores, same).predict(at)


def by_binning(scores, same, at, n_bins=6):
    order = np.argsort(scores)
    ranks = [j * (len(scores) - 1) // n_bins + 1 for j in range(1, n_bins)]
    edges = [(scores[order[r - 1]] + scores[order[r]]) / 2 for r in ranks]
    values = np.array([part.mean() for part in np.split(same[order], ranks)])
    return values[np.searchsorted(edges, at)]


@pytest.mark.parametrize(
    ("kind", "independent"),
    [("beta", by_betacal), ("isotonic", by_isotonic), ("binning", by_binning)],
)
def test_every_cluster_equals_an_independent_fit(kind, independent):
    scores, same, clusters = draw(0)
    maps = fit_maps(kind, scores, same, clusters, 4, n_bins=6)
    for cluster in range(4):
        member = (clusters == cluster).any(1)
        expected = independent(scores[member].numpy(), same[member].numpy(), GRID[1:-1].numpy())
        found = maps.log_odds(GRID[1:-1], torch.tensor(cluster)).sigmoid()
        np.testing.assert_allclose(found, expected, atol=3e-4)
        assert maps.sizes[cluster] == member.sum()


@pytest.mark.parametrize("kind", KINDS)
@given(
    rows=st.lists(
        st.tuples(st.floats(-1, 1, width=32), st.booleans(), st.integers(-1, 3), st.integers(0, 3)),
        max_size=40,
    ),
    shrinkage=st.sampled_from([0.0, 0.3, 1.0]),
)
def test_maps_are_monotone_and_finite_on_any_data(kind, rows, shrinkage):
    table = torch.tensor([(0.5, False, 0, 0), (0.5, True, 1, 0), *rows], dtype=torch.float64)
    arguments = table[:, 0], table[:, 1].bool(), table[:, 2:].long()
    (maps,) = fit_shrunk_maps(kind, *arguments, 5, 10, [shrinkage])
    log_odds = maps.log_odds(GRID, torch.arange(5)[:, None])
    assert log_odds.isfinite().all()
    assert (log_odds.diff() >= -1e-8).all()


@pytest.mark.parametrize("kind", KINDS)
def test_shrinkage_runs_from_own_map_to_global_map(kind):
    scores, same, clusters = draw(1)
    overall = fit_maps(kind, scores, same).log_odds(GRID).sigmoid()
    gaps = [
        (maps.log_odds(GRID, torch.tensor(3)).sigmoid() - overall).abs().mean()
        for maps in fit_shrunk_maps(kind, scores, same, clusters, 4, 25, [0, 0.5, 1])
    ]
    assert gaps[0] > 1.5 * gaps[1] > 1e-3
    assert gaps[2] < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_empty_and_one_class_clusters_get_the_global_map(kind):
    scores, same, clusters = draw(2)
    clusters[(~same).nonzero()[:50, 0]] = 4
    found = fit_maps(kind, scores, same, clusters, 6).log_odds(GRID, torch.tensor([[4], [5]]))
    expected = fit_maps(kind, scores, same).log_odds(GRID).expand(2, -1)
    torch.testing.assert_close(found.sigmoid(), expected.sigmoid(), atol=1e-6, rtol=0)


def test_beta_fits_a_narrow_range_beside_an_outlier():
    scores, same, _ = draw(3)
    narrow = torch.cat([0.99 + 0.003 * scores, torch.tensor([1.0, -0.5])])
    maps = fit_maps("beta", narrow, torch.cat([same, torch.tensor([True, False])]))
    expected = fit_maps("beta", scores, same).log_odds(scores).sigmoid()
    assert (maps.log_odds(narrow[:-2]).sigmoid() - expected).abs().mean() < 0.01
