import math
import os
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
import torch
from llreval.quick_eval import scoreslabels_2_eer_cllr_mincllr
from sklearn.metrics import roc_auc_score

from faircal_torch import InputError, evaluate
from faircal_torch.cli import main
from faircal_torch.data import ScoreList
from faircal_torch.evaluation import measure
from faircal_torch.evaluation.from_scores import ScoreFolds
from faircal_torch.kernels.cosines import pair_cosines

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def scores(listed):
    """The shared pair list as some matcher's scores, from 0 to 1,000."""
    values = 500 + 500 * pair_cosines(listed["embeddings"], listed["pairs"]).double()
    return ScoreList({"matcher": values}, listed["same"], listed["identities"][listed["pairs"]])


@pytest.fixture(scope="module")
def groups(listed):
    return np.array(listed["groups"])[listed["pairs"][:, 0]]


def test_rfw_gives_the_known_figures_and_compares_its_two_models(rfw, tmp_path):
    models = ["--distance", "bupt_distance", "--distance", "vgg_distance"]
    assert main(["evaluate", "--scores", str(rfw), *models, "-o", str(tmp_path)]) == 0
    metrics, groups = (pl.read_csv(tmp_path / f"{name}.csv") for name in ("metrics", "groups"))
    assert metrics["method"].to_list() == ["baseline", "oracle", "gst"] * 2
    assert metrics["auroc"][0] == pytest.approx(97.45, abs=0.005)
    rates = groups.filter(model="bupt_distance", method="baseline")["fpr@1%"]
    assert rates.round(2).to_list() == [2.60, 0.57, 0.13, 0.70]
    table = pl.read_csv(rfw)
    expected = scoreslabels_2_eer_cllr_mincllr(
        -table["vgg_distance"].to_numpy(), table["same"].to_numpy()
    )
    assert metrics["min_cllr"][3] == pytest.approx(expected[2], abs=1e-9)
    threshold = pl.read_csv(tmp_path / "operating_point.csv")["threshold"][0]
    assert (table.filter(same=0)["bupt_distance"] <= threshold).sum() == 120
    assert "Against bupt_distance, vgg_distance" in (tmp_path / "report.html").read_text()


def test_every_row_counts_and_methods_that_need_no_embeddings_run(scores, groups):
    found = evaluate(scores, groups=groups, methods="oracle,gst,groupnorm")
    assert found.support.pairs[0].sum() == len(scores)
    auroc = 100 * roc_auc_score(scores.same, scores.scores["matcher"])
    assert found["baseline", "auroc"].value == pytest.approx(auroc)
    assert found["baseline", "cllr"].value < 1.05 * found["baseline", "min_cllr"].value
    assert found["baseline", "deployed_fpr@1%"].value == pytest.approx(1, abs=0.3)
    for method in ("oracle", "gst", "groupnorm"):
        assert found[method, "fpr_aad@1%"].difference_high < -0.3


def test_each_row_is_scored_once_by_a_fit_that_saw_neither_of_its_people(scores):
    labels = dict.fromkeys(["same", "groups", "folds", "identities", "reference"]) | {"seed": 0}
    trial = ScoreFolds(scores, labels, None)
    assert [row for _, rows in trial.rounds for row in rows] == list(range(len(scores)))
    for fit, rows in trial.rounds:
        assert len(fit.unique()) == len(fit) > len(scores) / 4
        assert not torch.isin(trial.data.pairs[fit], trial.data.pairs[list(rows)]).any()


def test_resampling_a_part_of_the_low_impostors_keeps_figures_and_intervals(scores, monkeypatch):
    monkeypatch.setattr(measure, "EXACT_PAIRS", 0)
    whole = evaluate(scores)
    monkeypatch.setattr(measure, "RESAMPLED_BULK", 4000)
    thinned = evaluate(scores)
    for metric in ("auroc", "tpr@1%", "cllr"):
        one, other = whole["baseline", metric], thinned["baseline", metric]
        assert other.value == pytest.approx(one.value)
        assert other.high - other.low == pytest.approx(one.high - one.low, rel=0.25)


def test_missing_scores_are_counted_by_group_and_people_are_optional(scores, groups):
    values = scores.scores["matcher"].numpy().copy()
    values[np.flatnonzero(groups == "B")[:50]] = math.nan
    found = evaluate(ScoreList({"matcher": values}, scores.same), groups=groups, methods=[])
    assert found.detections["failed"].to_list() == [0, 50, 0, 0]
    assert "no score for 50 of 20,800 pairs, most often in group B" in found.finding[-1]
    assert found.support.pairs[0].sum() == len(scores) - 50
    assert found.n_people is None
    assert any("pairs count as independent" in note for note in found.notes)
    rate, n_genuine = found["baseline", "deployed_fnr@1%"], found.support.pairs[0, 1]
    binomial = 3.92 * math.sqrt(rate.value * (100 - rate.value) / n_genuine)
    assert rate.high - rate.low == pytest.approx(binomial, rel=0.25)


def test_a_handful_of_rows_still_gives_the_given_scores_figures():
    few = ScoreList({"s": [0.9, 0.2, 0.1]}, [1, 0, 0])
    found = evaluate(few, groups=["a", "a", "b"], min_errors=0)
    assert found.metrics["method", "auroc"].rows() == [("baseline", 100)]
    assert "too few to fit on" in str(found)


def test_evaluate_runs_with_no_writable_numba_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = os.environ | {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
    }
    program = (
        "from faircal_torch import evaluate; from faircal_torch.data import ScoreList;"
        "result = evaluate(ScoreList({'s': [0.9, 0.2, 0.1]}, [1, 0, 0]), min_errors=0);"
        "print(result['baseline', 'auroc'].value)"
    )
    command = [sys.executable, "-c", program]
    assert float(subprocess.check_output(command, env=environment, timeout=300)) == 100


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (torch.neg, {}, "Give it as --distance matcher"),
        (lambda x: x / 0, {}, "one finite number"),
        (lambda x: x[1:], {}, "for each of 20,800 pairs"),
        (torch.clone, {"methods": "faircal"}, "faircal needs embeddings"),
        (torch.clone, {"n_folds": 2}, "n_folds of 3 or more"),
        (torch.clone, {"identities": [1, 2]}, "both people of each pair"),
    ],
)
def test_bad_scores_name_their_cause(scores, change, options, message):
    changed = ScoreList({"matcher": change(scores.scores["matcher"])}, scores.same, scores.people)
    with pytest.raises(InputError, match=message):
        evaluate(changed, **options)
