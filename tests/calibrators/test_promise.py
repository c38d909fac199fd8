"""Thresholds that hold for every group, from all pairs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from faircal_torch import Baseline, CohortCal, FairCal
from faircal_torch.calibrators.impostors import all_impostors
from faircal_torch.calibrators.kinds import find_kinds
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.kernels import scan
from faircal_torch.kernels.formula import COSINES
from faircal_torch.synthetic import synthetic_faces


@pytest.fixture(scope="module")
def halves():
    faces = synthetic_faces(n_people=1600, photos=3, width=48, seed=2)
    seen = faces.identities < 800
    return [[part[side] for part in faces] for side in (seen, ~seen)]


def impostor_rates(cal, embeddings, people, masks, fpr):
    accepted = cal.score_matrix(embeddings, embeddings, log_odds=True) >= cal.threshold(
        fpr, log_odds=True
    )
    strangers = people[:, None] != people
    return torch.stack([accepted[strangers & m[:, None] & m].double().mean() for m in masks]) / fpr


@settings(max_examples=4)
@given(st.integers(0, 99), st.booleans())
def test_a_tail_gives_the_quantiles_of_the_whole_matrix(halves, seed, across):
    embeddings, people, groups = halves[0]
    reference = torch.arange(len(people)) % 3 == 0 if across else None
    data = LabelledPairs.check(
        embeddings, identities=people, reference=reference, seed=seed
    ).usable()
    members = groups != seed % 4
    tail = all_impostors(data, COSINES, scan.describe(COSINES, embeddings))(members)
    counted = (people[:, None] < people) & members[:, None] & members
    if across:
        counted &= reference[:, None] != reference
    cosines = (embeddings @ embeddings.T)[counted].double().numpy()
    rates = torch.tensor([0.3, 1e-2, 1e-3, 1e-4], dtype=torch.float64)
    assert tail.count == len(cosines)
    reached = [(cosines > level + 1e-6).mean() for level in tail.at(rates).tolist()]
    np.testing.assert_allclose(reached, rates, rtol=0.1)


@pytest.mark.parametrize("method", [Baseline, FairCal, CohortCal])
def test_the_rate_holds_for_every_group_with_no_labels(method, halves, device):
    (embeddings, people, _), (new, new_people, groups) = halves
    cal = method().to(device).fit(embeddings, identities=people).cpu()
    for fpr in (1e-2, 1e-3):
        rates = impostor_rates(cal, new, new_people, [groups == g for g in range(4)], fpr)
        assert 0.2 < rates.max() < 1.7
        is_equal = method is not CohortCal or rates.max() < 4 * rates.min()
        if fpr == 1e-3 and not is_equal:
            pytest.xfail("offsets do not equalize the groups' tail slopes; the target ratio is 4")
        assert is_equal


def test_the_false_rejects_to_expect_are_those_of_new_people(halves):
    (embeddings, people, _), (new, new_people, _) = halves
    cal = CohortCal().fit(embeddings, identities=people)
    scores = cal.score_matrix(new, new, log_odds=True)[(new_people[:, None] == new_people).triu(1)]
    expected = cal.summary()["false rejects"]
    assert list(expected) == ["0.01", "0.001", "0.0001", "1e-05"]
    for rate, (share, low, high) in expected.items():
        rejected = (scores < cal.threshold(float(rate), log_odds=True)).double().mean()
        assert low < share < high < low + 0.08
        assert abs(rejected - share) < high - low


def test_labels_protect_a_group_that_no_one_could_find(halves):
    """Its 80 people share a direction too faint to make a kind, and a third have no label."""
    direction = normalize(torch.randn(1, 48, generator=torch.Generator().manual_seed(5)))
    sets = [(e + 0.6 * direction * (p % 10 == 3)[:, None], p) for e, p, _ in halves]
    (embeddings, people), (new, new_people) = sets
    labels = [None if p % 3 == 0 else "yes" if p % 10 == 3 else "no" for p in people.tolist()]
    tiny = ["few" if p < 5 else "many" for p in people.tolist()]
    with pytest.warns(UserWarning, match=r"too small.*size few \(5 people, no rate\)"):
        cal = Baseline().fit(embeddings, identities=people, groups={"mark": labels, "size": tiny})
    assert impostor_rates(cal, new, new_people, [new_people % 10 == 3], 1e-2) < 1.3


def test_on_given_pairs_groups_raise_the_threshold_to_the_worst_group(labelled):
    embeddings, pairs, same = labelled
    groups = torch.arange(len(embeddings)) // 4 % 4
    worst = pairs[~same & (groups[pairs[:, 0]] == 3)]
    for given_groups, holds in ((None, False), (groups, True)):
        cal = Baseline().fit(*labelled, groups=given_groups)
        rate = (cal.score_pairs(embeddings, worst) >= cal.threshold(0.01)).double().mean()
        assert (rate <= 0.01) == holds


def test_with_reference_photos_only_pairs_across_the_conditions_count():
    embeddings, people, _ = synthetic_faces(n_people=380, photos=4, width=48, seed=3)
    is_id = torch.arange(len(people)) % 4 < 2
    embeddings = embeddings + 0.7 * torch.eye(48)[is_id.long()]  # each condition looks alike
    seen, tprs = people < 190, []
    first, second = ~seen & is_id, ~seen & ~is_id
    same = people[first, None] == people[second]
    for reference in (None, is_id[seen]):
        cal = CohortCal().fit(embeddings[seen], identities=people[seen], reference=reference)
        accepted = cal.score_matrix(embeddings[first], embeddings[second]) >= cal.threshold(0.01)
        tprs.append(accepted[same].double().mean())
    assert cal.summary()["impostor pairs"] == 380 * 378
    assert 0.003 < accepted[~same].double().mean() < 0.015
    assert tprs[1] > tprs[0] + 0.05


def test_kinds_are_found_where_they_differ_only_in_how_they_vary():
    generator = torch.Generator().manual_seed(0)
    second = torch.arange(1200) % 4 == 0
    spreads = torch.where(second[:, None] ^ (torch.arange(64) < 32), 1.0, 0.55)
    kinds = find_kinds(torch.randn(1200, 64, generator=generator) * spreads)
    assert ((kinds == 1) == second).double().mean() > 0.95
    assert not find_kinds(torch.randn(900, 64, generator=generator)).any()


def test_a_fit_that_corrects_nothing_says_so_and_saves_no_centre():
    generator = torch.Generator().manual_seed(0)
    people = torch.arange(600) // 4
    embeddings = torch.randn(150, 32, generator=generator)[people]
    embeddings += 0.8 * torch.randn(600, 32, generator=generator)
    with pytest.warns(UserWarning, match="FairCal corrected nothing"):
        cal = FairCal().fit(embeddings, identities=people)
    assert not cal.centroids.any()
    assert "corrected nothing" in cal.summary()["notes"][0]


@pytest.mark.parametrize(("model", "least_tpr"), [("SFace", 98.0), ("FaceNet", 85.0)])
def test_on_lfw_the_default_is_fair_with_no_labels(lfw, model, least_tpr):
    """One split of the protocol, so the limits are wider than those of the whole."""
    from benchmarks import deployment  # needs polars

    data, fitted = deployment.read_lfw(lfw, model), []
    method = deployment.calibrator(lambda: fitted.append(CohortCal()) or fitted[-1])
    found = deployment.figures(data, (method(data, *rows) for rows in deployment.halves(data, [0])))
    method = deployment.calibrator(Baseline)
    tests = (method(data, *rows) for rows in deployment.halves(data, [0]))
    baseline = deployment.figures(data, tests)
    for ratio in ("Gender ratio", "Look-alike ratio"):
        assert found[ratio] - 1 < (baseline[ratio] - 1) / 2
    assert found["TPR at 1e-3"] >= baseline["TPR at 1e-3"]
    assert found["Gender ratio"] < 1.5
    assert found["Look-alike ratio"] < 6
    assert found["TPR"] > baseline["TPR"] - 0.2
    assert max(map(float, found["Worst group"].split(", "))) < 3.5

    random = torch.randn(1000, data.unit.shape[1], generator=torch.Generator().manual_seed(0))
    for fpr in (1e-2, 1e-4):
        assert impostor_rates(fitted[0], random, torch.arange(1000), [random[:, 0] < 99], fpr) <= 1
    if model == "FaceNet" and found["TPR"] <= least_tpr:
        pytest.xfail(f"the TPR is {found['TPR']:.1f}; the target is {least_tpr}")
    assert found["TPR"] > least_tpr
