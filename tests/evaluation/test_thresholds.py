"""Printed thresholds, applied as printed, against the rates that are printed beside them."""

import math
import re

import numpy as np
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faircal_torch import FairCal, evaluate
from faircal_torch.cli import main
from faircal_torch.data import ScoreList
from faircal_torch.evaluation import all_pairs, measure
from faircal_torch.evaluation.report import page
from faircal_torch.evaluation.thresholds import find_score_gaps, find_shortest_decimal
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.synthetic import synthetic_faces

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def generate_scores(row_count=6000):
    generator = np.random.default_rng(0)
    same, groups = generator.random(row_count) < 0.3, generator.integers(2, size=row_count)
    return generator.normal(size=row_count) + 3 * same + 0.5 * groups, same, groups


def assert_rates_equal(rows, accepted, same, groups):
    assert len(rows) == 1 + len(np.unique(groups[groups >= 0]))
    for row in rows.to_dicts():
        members = np.ones_like(same) if row["group"] is None else groups == int(row["group"])
        assert row["fpr"] == pytest.approx(100 * accepted[members & ~same].mean(), abs=1e-9)
        assert row["fnr"] == pytest.approx(100 * (~accepted)[members & same].mean(), abs=1e-9)


@given(st.floats(-1e300, 1e300), st.floats(-1e300, 1e300))
def test_find_shortest_decimal_stays_in_the_interval(first, second):
    lower, upper = sorted((first, second))
    upper = max(upper, math.nextafter(lower, math.inf))
    assert lower < find_shortest_decimal(lower, upper) <= upper


@given(st.integers(0, 999), st.sampled_from([0, 1, 9]), st.booleans())
def test_score_gaps_give_the_lowest_threshold_within_each_rate(seed, decimals, is_weighted):
    generator, rates = np.random.default_rng(seed), [0.001, 0.01, 0.29]
    same, scores = np.arange(400) < 100, generator.normal(size=400).round(decimals)
    weights = generator.uniform(1, 3, 400) if is_weighted else np.ones(400)
    gaps = find_score_gaps(scores, same, weights if is_weighted else None, rates)
    for rate, threshold in zip(rates, gaps.choose_thresholds(), strict=True):
        fpr, next_fpr = (
            np.average(scores[~same] >= cutoff, weights=weights[~same])
            for cutoff in (threshold, scores[scores < threshold].max())
        )
        assert fpr <= rate < next_fpr


@pytest.mark.parametrize("is_binned", [False, True])
@pytest.mark.parametrize(
    "quantize",
    [np.round, lambda x: 1.0 * (x > 3), lambda x: 1000 + x / 1000],
    ids=["0-10", "0-1", "fine"],
)
def test_rates_are_counted_at_the_threshold(monkeypatch, quantize, is_binned):
    if is_binned:
        monkeypatch.setattr(measure, "EXACT_PAIRS", 0)
        monkeypatch.setattr(measure, "RESAMPLED_BULK", 1000)
    values, same, groups = generate_scores()
    scores = quantize(values)
    result = evaluate(ScoreList({"s": scores}, same), groups=groups, methods=[], fpr=0.01)
    rows = result.operating_point.filter(threshold_from="test pairs")
    accepted = scores >= rows["threshold"][0]
    assert_rates_equal(rows, accepted, same, groups)
    assert result["baseline", "tpr@1%"].value == pytest.approx(100 * accepted[same].mean())
    assert result.false_matches.filter(global_fpr="1%")["errors"].sum() == accepted[~same].sum()
    assert float(re.search(r"own score \((.+?)\)", result.finding[1])[1]) == rows["threshold"][0]
    printed_fpr = float(re.search(r"accepts (.+?)% of all", result.finding[1])[1])
    assert printed_fpr == pytest.approx(rows["fpr"][0], abs=0.005)
    assert any("tied scores" in note for note in result.notes) == (len(set(scores)) < 100)


def test_every_output_gives_the_same_threshold_for_tied_distances(tmp_path, capsys):
    values, same, groups = generate_scores()
    distances, path = 10 - values.round().astype(int), tmp_path / "scores.csv"
    pl.DataFrame({"same": same, "group": groups, "d": distances}).write_csv(path)
    options = ["--scores", str(path), "--distance", "d", "--methods", "baseline"]
    assert main(["evaluate", *options, "-o", str(tmp_path / "out")]) == 0
    rows = pl.read_csv(tmp_path / "out/operating_point.csv").filter(threshold_from="test pairs")
    assert_rates_equal(rows, distances <= 6, same, groups)
    assert rows["threshold"][0] == 6
    text = " ".join(capsys.readouterr().out.split())
    assert "(distance <= 6)" in text
    assert f"next threshold gives {100 * (distances[~same] <= 7).mean():.2f}%" in text
    assert "(distance &lt;= 6)" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_a_threshold_that_accepts_nothing_is_reported():
    values, same, groups = generate_scores()
    result = evaluate(ScoreList({"s": 1.0 * (values > 1.5)}, same), groups=groups, fpr=0.01)
    assert result.finding[0].startswith("No threshold on this model's score accepts any pair")
    assert result.operating_point["threshold", "fpr", "fnr"].row(0) == (2, 0, 100)
    assert result["baseline", "own_tpr@1%", "1"].value == 0


class RoundedCosine:
    def fit(self, embeddings, pairs, same):
        pass

    def score_pairs(self, embeddings, pairs):
        return (10 * pair_cosines(embeddings, pairs)).round()


def test_folds_have_their_own_thresholds_and_tied_scores_are_not_interpolated(listed):
    result = evaluate(**listed, methods={"rounded": RoundedCosine()}, resamples=0, min_errors=0)
    assert result.operating_point.filter(method="baseline")["threshold"].is_null().all()
    assert result.finding[1].startswith("In each fold, one threshold")
    scores = RoundedCosine().score_pairs(listed["embeddings"], listed["pairs"])
    rows = result.folds.filter(group="D", method="rounded")
    assert len(rows) == 2
    for row in rows.to_dicts():
        in_fold = (listed["folds"] == int(row["fold"])) & ~listed["same"]
        impostors = scores[in_fold & (listed["identities"][listed["pairs"][:, 0]] % 4 == 3)]
        assert row["fpr@1%"] == pytest.approx(100 * (impostors.numpy() >= row["threshold"]).mean())


@pytest.fixture(scope="module")
def saved():
    embeddings, identities, _ = synthetic_faces(n_people=100, photos=4, width=16, seed=1)
    return FairCal(4, shrinkage=0).fit(embeddings, identities=identities)


@pytest.mark.parametrize("has_folds", [False, True])
def test_a_saved_calibrator_is_tested_at_its_threshold_on_all_pairs(monkeypatch, saved, has_folds):
    monkeypatch.setattr(all_pairs, "LISTED_FACES", 64)
    monkeypatch.setattr(page, "every_chart", lambda _: [])
    embeddings, identities, groups = synthetic_faces(n_people=120, photos=4, width=16)
    labels = {
        "identities": identities,
        "groups": groups,
        "folds": identities % 5 if has_folds else None,
    }
    result = evaluate(embeddings, **labels, calibrator=saved, fpr=0.01, resamples=0, min_errors=0)
    pairs, threshold = torch.combinations(torch.arange(480)), saved.threshold(0.01, log_odds=True)
    assert result.support.pairs[0].sum() == len(pairs)
    scores = saved.score_pairs(embeddings, pairs, log_odds=True).double().numpy()
    same = (identities[pairs].diff()[:, 0] == 0).numpy()
    pair_groups = groups[pairs[:, 0]].where(groups[pairs].diff()[:, 0] == 0, -1).numpy()
    rows = result.operating_point.filter(method="saved", threshold_from="calibration data")
    assert set(rows["threshold"]) == {threshold}
    assert_rates_equal(rows, scores >= threshold, same, pair_groups)
    for text in (str(result), page.render(result)[0]):
        assert repr(threshold) in text
        assert repr(saved.threshold(0.01)) in text


def test_a_saved_calibrator_with_no_threshold_at_the_rate_says_why(saved):
    embeddings, identities, _ = synthetic_faces(n_people=40, photos=4, width=16)
    options = {"fpr": 1e-6, "resamples": 0, "min_errors": 0}
    result = evaluate(embeddings, identities=identities, calibrator=saved, **options)
    assert "no threshold of its own for 0.0001%: fpr=1e-06 needs" in " ".join(result.finding)
