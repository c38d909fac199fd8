import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llreval.quick_eval import scoreslabels_2_eer_cllr_mincllr
from scipy.special import expit, logit
from scipy.stats import gmean
from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score, roc_curve

from faircal_torch.evaluation.counts import Counts
from faircal_torch.evaluation.measure import figures_of
from faircal_torch.evaluation.metrics import METRICS, max_over_geomean, max_over_min, spread

seeds = st.integers(0, 10_000)


def scored(seed, n=600, decimals=12):
    rng = np.random.default_rng(seed)
    same = rng.random(n) < 0.3
    return (rng.normal(size=n) + 2 * same - 1).round(decimals), same


def test_equals_the_authors_metrics(lfw):
    expected = json.loads((lfw / "reference-metrics.json").read_text())
    log_odds = logit(np.load(lfw / "reference-outputs.npz")["faircal_beta"])
    table = pl.read_csv(lfw / "pairs-lookalike.csv.gz").filter(fold=5)
    same = table["same"].to_numpy()

    counts = Counts.exact(log_odds, same, log_odds)
    assert counts.auroc()[0] == pytest.approx(expected["auroc"], abs=1e-12)
    for rate, tpr in expected["tpr_at_fpr"].items():
        assert counts.tpr_at_fpr([float(rate)]).item() == pytest.approx(tpr, abs=1e-12)
    for name, figures in expected["groups"].items():
        members = (table["group"] == name).to_numpy()
        group = Counts.exact(log_odds[members], same[members], log_odds[members])
        ours = {"ece_25_bins": group.ece(25)[0], "ks": group.ks()[0], "brier": group.brier()[0]}
        assert ours == pytest.approx(figures, abs=1e-12)


@given(seeds, st.sampled_from([0, 1, 12]))
def test_agrees_with_scikit_learn_with_and_without_ties(seed, decimals):
    scores, same = scored(seed, decimals=decimals)
    counts = Counts.exact(scores, same.astype(int), scores)
    fpr, tpr, _ = roc_curve(same, scores, drop_intermediate=False)
    assert counts.auroc()[0] == pytest.approx(roc_auc_score(same, scores))
    assert counts.tpr_at_fpr([0.01, 0.1])[0] == pytest.approx(np.interp([0.01, 0.1], fpr, tpr))
    assert counts.eer()[0] == pytest.approx(np.interp(0, fpr + tpr - 1, fpr))
    assert counts.brier()[0] == pytest.approx(brier_score_loss(same, expit(scores)))
    assert counts.log_loss()[0] == pytest.approx(log_loss(same, expit(scores)))


@given(seeds, st.sampled_from([0, 1, 12]), st.sampled_from([0.5, 0.01]))
def test_cllr_and_min_cllr_agree_with_llreval(seed, decimals, prior):
    scores, same = scored(seed, decimals=decimals)
    counts = Counts.exact(scores, same, 3 * scores + logit(prior), prior)
    _, cllr, min_cllr = scoreslabels_2_eer_cllr_mincllr(3 * scores, same.astype(int))
    assert (counts.cllr()[0], counts.min_cllr()[0]) == pytest.approx((cllr, min_cllr), abs=1e-9)


@given(seeds)
def test_group_rates_follow_the_papers_interpolation(seed):
    scores, same = scored(seed, n=6000)
    members = slice(None), slice(0, 2000), slice(2000, None)
    counts = [Counts.exact(scores[m], same[m], scores[m]) for m in members]
    figures = {
        str(c): v for c, v in figures_of(counts, np.zeros((3, 1, 2, 1)), (0.01,), 25).items()
    }

    fpr, tpr, thresholds = (x[:0:-1] for x in roc_curve(same, scores, drop_intermediate=False))
    at_fpr = np.interp(0.01, fpr[::-1], thresholds[::-1])
    at_fnr = np.interp(0.01, 1 - tpr, thresholds)
    own = roc_curve(same[:2000], scores[:2000], drop_intermediate=False)
    fpr, tpr, thresholds = (x[:0:-1] for x in own)
    assert figures["fpr@1%"][1] == pytest.approx(np.interp(at_fpr, thresholds, fpr))
    assert figures["fnr@1%"][1] == pytest.approx(np.interp(at_fnr, thresholds, 1 - tpr))


@given(seeds)
def test_calibration_errors_ignore_the_order_of_tied_probabilities(seed):
    scores, same = scored(seed)
    steps = scores.round()
    ranked, shuffled = (Counts.exact(s, same, steps) for s in (scores, scored(seed + 1)[0]))
    ends = [(expit(steps) - same)[steps <= step].sum() for step in np.unique(steps)]
    assert ranked.ks()[0] == pytest.approx(np.abs(ends).max() / len(same))
    assert ranked.ks() == pytest.approx(shuffled.ks())
    assert ranked.ece(25) == pytest.approx(shuffled.ece(25))


def test_ece_with_fewer_pairs_than_bins_gives_each_pair_a_bin():
    probability, same = np.array([0.2, 0.6, 0.9]), [1, 0, 1]
    counts = Counts.exact(probability, same, logit(probability))
    assert counts.ece(25)[0] == pytest.approx((0.8 + 0.6 + 0.1) / 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("same", [[], [0, 0], [1, 1]])
def test_one_class_has_no_roc(same):
    scores = np.arange(len(same), dtype=float)
    counts = Counts.exact(scores, same, scores)
    assert np.isnan([counts.auroc().item(), counts.eer().item(), counts.min_cllr().item()]).all()
    assert np.isnan(counts.tpr_at_fpr([0.01])).all()


def test_spreads_and_ratios_by_hand():
    rates = np.array([[1.0], [2.0], [6.0]])
    found = {name: value[0] for name, value in spread(np.vstack([rates, [np.nan]])).items()}
    assert found == pytest.approx({"mean": 3, "aad": 2, "mad": 3, "std": np.std(rates)})
    assert np.isnan(spread(rates[:1])["aad"])
    assert max_over_geomean(rates) == pytest.approx(6 / gmean(rates))
    assert np.isnan(max_over_geomean(rates - 1))
    assert max_over_min(rates) == 6
    assert np.isnan(max_over_min(rates - 1))
    garbe = METRICS["garbe"].compute
    assert garbe(rates, np.ones((3, 1))) == pytest.approx(0.5 * 20 / (2 * 3 * 2 * 3))
    assert garbe(np.array([[0.0], [1.0]]), np.array([[0.0], [1.0]])) == pytest.approx(1)


def test_groups_share_a_block_of_tied_scores():
    # Only the second group has a score just above the block, as an isotonic map can leave it.
    scores = np.array([0.0] * 1000 + [9.0] + [0.0] * 1000 + [0.1])
    same, first = scores > 0, np.arange(2002) <= 1000
    whole = Counts.exact(scores, same, scores)
    threshold = whole.threshold_at_fpr([0.01])
    for group in (first, ~first):
        part = Counts.exact(scores[group], same[group], scores[group])
        assert part.interpolated_at(0, threshold, whole).item() == pytest.approx(0.01, abs=0.0011)
