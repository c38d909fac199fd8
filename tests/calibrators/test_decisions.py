"""Thresholds and priors."""

import pytest
import torch

from faircal_torch import Baseline, CohortCal, FairCal, InputError
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs


@pytest.fixture(scope="module")
def halves():
    """Two pair lists of one population that share no person."""
    faces = synthetic_faces(n_people=1600, photos=3, width=40, seed=1)
    pairs, same, folds = synthetic_pairs(faces, impostors=120_000, n_folds=2)
    return [(faces.embeddings, pairs[folds == k], same[folds == k]) for k in (1, 2)]


def achieved(cal, half, fpr):
    table, pairs, same = half
    scores = cal.score_pairs(table, pairs[~same], log_odds=True)
    return float((scores >= cal.threshold(fpr, log_odds=True)).double().mean())


@pytest.mark.parametrize("method", [Baseline, FairCal, CohortCal])
def test_the_rate_holds_on_other_people(halves, method):
    cal = method().fit(*halves[0])
    for fpr in (0.05, 0.01, 0.002):
        assert 0.7 < achieved(cal, halves[1], fpr) / fpr < 1.3


@pytest.mark.parametrize("cal", [Baseline(map="binning", n_bins=80), FairCal(8, map="isotonic")])
def test_maps_with_plateaus_do_not_overshoot(halves, cal):
    cal.fit(*halves[0])
    for fpr in (0.05, 0.01, 0.002):
        assert 0 < achieved(cal, halves[1], fpr) < 1.3 * fpr


def test_a_threshold_that_would_reject_everyone_is_refused(halves):
    with pytest.raises(InputError, match="too coarse"):
        Baseline(map="binning", n_bins=5).fit(*halves[0]).threshold(0.01)


def test_an_unsupported_rate_is_refused_with_the_pairs_needed(fitted):
    with pytest.raises(
        InputError, match=r"about 10,000,000 different impostor pairs.* 20,000"
    ) as error:
        fitted.threshold(fpr=1e-6)
    lowest = float(str(error.value).split()[-1].rstrip("."))
    assert fitted.threshold(lowest, log_odds=True) > fitted.threshold(0.5, log_odds=True)


def test_a_tiny_set_has_no_threshold(labelled):
    with pytest.raises(InputError, match="too few people"):
        Baseline().fit(labelled[0][:8], identities=[*"aaaabbbb"]).threshold(0.1)


def test_the_prior_follows_bayes_rule_and_changes_no_decision(fitted, labelled):
    table, pairs, same = labelled
    share = fitted.genuine_share
    assert share == pytest.approx(same.double().mean())
    plain, rare = (fitted.score_pairs(table, pairs, prior=p).double() for p in (None, 0.001))
    genuine, impostor = plain * 0.001 / share, (1 - plain) * 0.999 / (1 - share)
    torch.testing.assert_close(rare, genuine / (genuine + impostor), atol=1e-4, rtol=0)
    assert torch.equal(plain >= fitted.threshold(0.01), rare >= fitted.threshold(0.01, prior=0.001))
