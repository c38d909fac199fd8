import numpy as np
import pytest
import torch
from llreval.quick_eval import scoreslabels_2_eer_cllr_mincllr
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

from faircal_torch import Baseline, evaluate
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.evaluation.bootstrap import resample_people
from faircal_torch.evaluation.groups import Groups
from faircal_torch.evaluation.measure import CountedPairs, Scored, measure
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs


def test_a_sample_weighs_each_pair_by_the_draws_of_its_people():
    embeddings, people, groups = synthetic_faces(n_people=12, photos=2, width=4)
    data = LabelledPairs.check(
        embeddings, torch.combinations(torch.arange(24)), identities=people, groups=groups
    )
    scores = pair_cosines(embeddings, data.pairs).double().round(decimals=1)
    draws, same = resample_people(12, 3, seed=0), data.same.numpy()
    scores = scores.numpy()
    scored = Scored(scores, scores, 0.5, scores[None] >= 0.25, np.ones(1, bool))
    found = measure(CountedPairs(data, Groups(data)), scored, draws, (0.01,), 25).figures
    found = {str(column): values for column, values in found.items()}

    assert (draws.sum(0) == 12).all()
    for sample in range(4):
        first, second = draws[people[data.pairs], sample].T
        weights = np.where(same, first, first * second)
        expected = roc_auc_score(same, scores, sample_weight=weights)
        assert found["auroc"][0, sample] == pytest.approx(expected)
        expected = log_loss(same, expit(scores), sample_weight=weights)
        assert found["log_loss"][0, sample] == pytest.approx(expected)
        repeated = (np.repeat(column, weights) for column in (scores, same.astype(int)))
        costs = found["cllr"][0, sample], found["min_cllr"][0, sample]
        assert costs == pytest.approx(scoreslabels_2_eer_cllr_mincllr(*repeated)[1:])
        expected = np.average(scores[~same] >= 0.25, weights=weights[~same])
        assert found["deployed_fpr@1%"][0, sample] == pytest.approx(expected)


def test_repeating_every_pair_does_not_narrow_an_interval(listed, result):
    repeated = {key: torch.cat([listed[key]] * 4) for key in ("pairs", "same", "folds")}
    again = evaluate(**listed | repeated, methods=["baseline"])
    once, four_times = (r["baseline", "auroc"] for r in (result, again))
    assert four_times.high - four_times.low == pytest.approx(once.high - once.low, rel=0.05)


def test_intervals_cover_the_population_and_find_no_bias_where_there_is_none():
    faces = synthetic_faces(n_people=6000, photos=4, width=16)
    saved = Baseline().fit(faces.embeddings[:800], identities=faces.identities[:800])
    # The groups are arbitrary halves of the people, and the samples share no one.
    results = []
    for start in range(0, len(faces.embeddings), 800):
        embeddings, identities = (column[start : start + 800] for column in faces[:2])
        sample = faces._make([embeddings, identities, identities // 4 % 2])
        pairs, same, _ = synthetic_pairs(sample, impostors=6000, n_folds=1)
        results.append(
            evaluate(embeddings, pairs, same, groups=sample.groups, calibrator=saved, resamples=100)
        )
    for metric in ("auroc", "tpr@1%", "log_loss"):
        found = [result["saved", metric] for result in results]
        truth = np.mean([estimate.value for estimate in found])
        assert sum(estimate.low <= truth <= estimate.high for estimate in found) >= 26
        widths = np.mean([estimate.high - estimate.low for estimate in found])
        assert widths < 2.2 * 3.92 * np.std([estimate.value for estimate in found])
    assert sum(result.finding[0].startswith("No clear difference") for result in results) >= 28


def test_a_difference_is_paired(listed):
    same_ranking = evaluate(**listed, methods="faircal", clusters=1)["faircal", "auroc"]
    assert same_ranking.high - same_ranking.low > 0.1
    assert abs(same_ranking.difference_high - same_ranking.difference_low) < 0.005
    assert same_ranking.change == 0


def test_no_errors_still_have_an_upper_limit(result):
    rate = result["baseline", "fpr@1%", "A"]
    assert rate.errors < 10
    assert rate.high >= 100 * 3.68 / result.support.pairs[1, 0]
