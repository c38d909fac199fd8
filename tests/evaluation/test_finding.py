"""The words of the finding, against the figures and against how the data was made."""

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from faircal_torch import FairCal, evaluate
from faircal_torch.data import ScoreList
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def made_up(seed, count, shifts, separations=(3, 3)):
    """By model, normal scores in which group 1 is shifted up and genuine pairs stand apart."""
    rng = np.random.default_rng(seed)
    same, groups, noise = (
        rng.random(count) < 0.2,
        rng.integers(2, size=count),
        rng.normal(size=count),
    )
    models = zip(("old", "new"), shifts, separations, strict=False)
    scores = {name: noise + shift * groups + apart * same for name, shift, apart in models}
    return ScoreList(scores, same), groups


@settings(max_examples=4)
@given(
    st.integers(0, 99),
    st.sampled_from([0, 0.03, 0.8]),
    st.sampled_from([0, 0.03, 0.8]),
    st.sampled_from([2.5, 3, 3.003, 3.5]),
)
@example(0, 0.8, 0, 3.003)
@example(0, 0, 0.8, 2.5)
def test_every_claim_is_true_and_every_large_effect_is_claimed(seed, old, new, apart):
    scores, groups = made_up(seed, 30_000, (old, new), (3, apart))
    found = evaluate(scores, groups=groups, methods="groupnorm", fpr=0.01, resamples=60)
    upgrade, *texts = found.finding
    assert ("narrows" in upgrade, "widens" in upgrade) == (old - new > 0.5, new - old > 0.5)
    misses = found.compare("new/baseline", "fnr_at_fpr@1%", models=True)
    large = abs(misses.difference) > 0.05 * max(misses.value, misses.value - misses.difference)
    assert ("fewer false rejects" in upgrade) == (large and misses.difference_high < 0)
    assert ("more false rejects" in upgrade) == (large and misses.difference_low > 0)
    if old == new and apart in (3, 3.003):
        assert "worse" not in upgrade
    for model, shift in (("old", old), ("new", new)):
        headline = next(text for text in texts if text.startswith(f"{model}: "))
        assert ("more often in some groups" in headline) == ("narrows" in headline) == (shift > 0.5)
        assert "widens" not in headline


def test_a_gap_beyond_chance_is_not_called_bias_if_it_is_small():
    scores, groups = made_up(0, 100_000, [0.09], [1])
    found = evaluate(scores, groups=groups, methods=[], fpr=0.2)
    low, high = (found["baseline", "fpr@20%", group] for group in "01")
    assert low.high < high.low < 1.2 * low.value
    assert found.finding[0] == "The groups' false match rates differ only slightly."


def test_the_finding_reports_a_real_gain(result):
    headline, bias, fairness, *_ = result.finding
    assert "more often in some groups" in headline
    assert "FairCal narrows" in headline
    worst = result["baseline", "fpr@1%", "D"].value
    assert f"{worst:.2f}% of the impostor pairs in group D" in bias
    assert "includes no change" not in fairness


def test_cohortcal_leads_and_a_method_that_changed_nothing_is_named(listed):
    finding = evaluate(**listed, shrinkage=1, resamples=40).finding
    assert "CohortCal narrows" in finding[0]
    assert finding[-1] == "FairCal changed nothing."
    alone = evaluate(**listed, methods="faircal", shrinkage=1, resamples=40).finding
    assert alone[0].endswith("FairCal changed nothing.")


def test_the_finding_admits_harm():
    # Two arbitrary halves of the people, which a faint marker in the embedding tells apart.
    embeddings, people, _ = faces = synthetic_faces(n_people=1200, width=32)
    pairs, same, _ = synthetic_pairs(faces, impostors=40_000, n_folds=2)
    marked = people // 4 % 2 == 1
    embeddings = torch.cat([embeddings, 0.02 * (2 * marked[:, None] - 1)], dim=1)
    sides = 10 * torch.eye(33)[-1] * torch.tensor([[1], [-1]])
    # Told that the marked half's closer impostors are genuine, a calibrator accepts more of them.
    wrong = same | (marked[pairs[:, 0]] & (pair_cosines(embeddings, pairs) > 0.5))
    misled = FairCal(centroids=sides, shrinkage=0).fit(embeddings, pairs, wrong)
    found = evaluate(embeddings, pairs, same, groups=marked, calibrator=misled, fpr=0.01)
    assert "Saved FairCal widens" in found.finding[0]
    assert "raises the highest rate and makes more false rejects" in found.finding[0]


def test_the_finding_claims_nothing_without_intervals_groups_or_pairs(listed):
    few = {key: listed[key][:300] for key in ("pairs", "same", "folds")}
    for change, headline in [
        ({"resamples": 0}, "No intervals were computed, so any difference below may be chance."),
        (
            {"groups": None},
            "With no groups to compare, this shows accuracy and calibration, not fairness.",
        ),
        (few, "There are too few impostor pairs to compare the groups."),
    ]:
        assert evaluate(**listed | change, methods="fsn").finding[0] == headline


def test_the_upgrade_headline_names_both_errors_of_a_trade_off():
    scores, groups = made_up(0, 20_000, (-1, 1))
    result = evaluate(scores, groups=np.array(["male", "female"])[groups], methods=[], fpr=0.01)
    assert "For female, false matches rise and false rejects fall." in result.finding[0]
    assert "For male, false matches fall and false rejects rise." in result.finding[0]
    assert "worse" not in result.finding[0]
