from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from torch.nn.functional import normalize

from benchmarks import fairness
from benchmarks.inputs import create_degraded_copies
from faircal_torch import Baseline, CohortCal, Faces
from faircal_torch.core.errors import InputError
from faircal_torch.core.people import person_means
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs
from faircal_torch.verifier import load_starter


@pytest.fixture(scope="module")
def cal(labelled):
    fitted = CohortCal().fit(*labelled)
    assert fitted.summary()["varies by face"] == "offset"
    return fitted


@pytest.fixture(scope="module")
def population():
    """Faces, and a mask of the half of the people to fit on."""
    faces = synthetic_faces(n_people=800, photos=3, width=48, seed=1)
    return faces, faces.identities < 400


def rates_by_group(cal, embeddings, faces, rows, fpr=0.01):
    """Each group's false positive rate at the one threshold that gives `fpr` within groups."""
    impostors = []
    for group in faces.groups.unique():
        members = rows & (faces.groups == group)
        people = faces.identities[members]
        scores = cal.score_matrix(embeddings[members], embeddings[members], log_odds=True)
        impostors.append(scores[people[:, None] != people])
    threshold = torch.cat(impostors).quantile(1 - fpr)
    return torch.stack([(scores > threshold).double().mean() for scores in impostors])


@given(st.integers(0, 10**6))
def test_log_odds_rise_with_the_cosine_for_any_two_faces(cal, seed):
    generator = torch.Generator().manual_seed(seed)
    states = cal.face_states(normalize(torch.randn(2, cal.width, generator=generator)).double())
    cosine = torch.linspace(-1, 1, 2001, dtype=torch.float64)
    scores = cal.pair_log_odds(cosine, *states)
    assert scores.isfinite().all()
    assert (scores.diff() > 0).all()
    assert torch.equal(scores, cal.pair_log_odds(cosine, *states.flip(0)))


def test_scores_are_continuous_across_face_space(cal, labelled):
    embeddings = labelled[0].double()

    def largest_step(steps):
        path = embeddings[0].lerp(embeddings[5], torch.linspace(0, 1, steps).double()[:, None])
        return cal.score_matrix(path, embeddings[8:40], log_odds=True).diff(dim=0).abs().max()

    assert largest_step(10_000) < 0.12 * largest_step(1000)


def test_log_odds_depend_only_on_the_raw_score(cal, labelled):
    first, second = cal.face_states(labelled[0].double()).chunk(2)
    offset_sums = (first + second)[:, 0]
    assert offset_sums.std() > 0.02
    assert cal.pair_log_odds(offset_sums, first, second).std() < 1e-6


@pytest.mark.parametrize("offset", [0, 10], ids=["wide cosines", "narrow cosines"])
def test_groups_get_about_the_same_rate_from_identities_alone(population, offset):
    faces, seen = population
    embeddings = faces.embeddings + offset * normalize(torch.ones(1, 48))
    gaps = []
    for method in (Baseline, CohortCal):
        cal = method().fit(embeddings[seen], identities=faces.identities[seen])
        gaps.append((rates_by_group(cal, embeddings, faces, ~seen) - 0.01).abs().mean())
    assert gaps[1] < gaps[0] / 2
    if gaps[1] >= gaps[0] / 4:
        pytest.xfail(f"the gap is {gaps[1] / gaps[0]:.2f} of the baseline's; the target is 0.25")


@pytest.mark.parametrize("rate", [0.1, 0.003])
def test_raw_score_zero_has_equal_fpr_on_new_identities(rate):
    faces = synthetic_faces(n_people=1200, photos=4, width=40, seed=1)
    pairs, same, folds = synthetic_pairs(faces, impostors=84_000, n_folds=2)
    cal = CohortCal(equal_fpr=rate).fit(faces.embeddings, pairs[folds == 1], same[folds == 1])
    level = cal.calibrate_scores([0.0], log_odds=True)
    above = cal.score_pairs(faces.embeddings, pairs[(folds == 2) & ~same], log_odds=True) > level
    assert rate / 3 < above.double().mean() < 1.35 * rate
    if above.double().mean() < 0.65 * rate:
        pytest.xfail("the smoothed loss gives a rate more than 35% below equal_fpr")


@pytest.mark.parametrize("rate", [0, 0.5, 1, float("nan")])
def test_a_rate_out_of_range_is_refused(rate):
    with pytest.raises(InputError, match="equal_fpr"):
        CohortCal(equal_fpr=rate)


@pytest.mark.parametrize("n_people", [30, 400])
def test_no_harm_where_all_of_face_space_is_alike(n_people):
    generator = torch.Generator().manual_seed(0)
    people = torch.arange(n_people + 300).repeat_interleave(4)
    embeddings = torch.randn(n_people + 300, 32, generator=generator)[people]
    embeddings += 0.9 * torch.randn(embeddings.shape, generator=generator)
    seen = people < n_people
    same = people[~seen, None] == people[~seen]
    upper = torch.ones_like(same).triu(1)
    losses = []
    for method in (Baseline, CohortCal):
        cal = method().fit(embeddings[seen], identities=people[seen])
        scores = cal.score_matrix(embeddings[~seen], embeddings[~seen], prior=3 / 1199)
        losses.append(log_loss(same[upper], scores[upper].double()))
    assert losses[1] < 1.04 * losses[0]


@given(
    people=st.sampled_from([2, 3, 6, 25, 60]),
    width=st.sampled_from([1, 2, 16]),
    noise=st.sampled_from([0.0, 1e-3, 0.5, 100.0]),
    offset=st.sampled_from([0.0, 1e5]),
)
@settings(max_examples=15)
def test_degenerate_sets_give_finite_scores(people, width, noise, offset):
    generator = torch.Generator().manual_seed(people)
    identities = torch.arange(people).repeat_interleave(2)
    embeddings = offset + torch.randn(people, width, generator=generator)[identities]
    embeddings += noise * torch.randn(embeddings.shape, generator=generator)
    cal = CohortCal().fit(embeddings, identities=identities)
    faces = torch.cat([embeddings, torch.randn(20, width, generator=generator)])
    assert cal.score_matrix(faces, faces, log_odds=True).isfinite().all()


def test_one_pair_of_each_class_is_enough():
    embeddings = torch.tensor([[1.0, 0.0], [1.0, 0.1], [0.0, 1.0]])
    pairs = [[0, 1], [0, 2]]
    genuine, impostor = CohortCal().fit(embeddings, pairs, [1, 0]).score_pairs(embeddings, pairs)
    assert impostor < 0.5 < genuine


def test_one_seed_gives_one_result(cal, labelled):
    again = CohortCal().fit(*labelled).state_dict()
    assert all(torch.equal(tensor, again[name]) for name, tensor in cal.state_dict().items())


@pytest.mark.parametrize("n_people", [4, 24, 60, 260])
def test_nothing_saved_points_at_one_person(n_people):
    """Not even at one who is unlike all the others and is in most of the genuine pairs."""
    faces = synthetic_faces(n_people, photos=3, width=256)
    generator = torch.Generator().manual_seed(1)
    star = torch.randn(1, 256, generator=generator) + 0.5 * torch.randn(
        60, 256, generator=generator
    )
    embeddings = normalize(torch.cat([faces.embeddings, star]))
    people = torch.cat([faces.identities, torch.full((60,), n_people)])
    cal = CohortCal().fit(
        embeddings, torch.combinations(torch.arange(len(people))), identities=people
    )
    assert (cal.summary()["varies by face"] == "nothing") == (n_people < 60)
    closeness = normalize(cal.projection) @ normalize(person_means(embeddings, people)).T
    assert closeness[:, -1].abs().max() < 0.5


def test_degraded_copies_lower_the_fpr_of_degraded_impostors():
    faces = synthetic_faces(n_people=800, photos=3, width=128, seed=1)  # the width of SFace
    is_fit = faces.identities < 400
    identity_ids, copies = faces.identities, create_degraded_copies(faces.embeddings, 1500)
    table = Faces(faces.embeddings, list(map(str, range(len(is_fit)))), degraded=copies)
    fit_faces = table.take(is_fit.nonzero()[:, 0])
    test_copies = copies.select_sources((~is_fit).nonzero()[:, 0])
    copy_ids = identity_ids[~is_fit][test_copies.source_rows]
    is_impostor = copy_ids[:, None] != copy_ids
    is_impostor &= test_copies.type_ids[:, None] == test_copies.type_ids
    is_genuine = (identity_ids[~is_fit, None] == identity_ids[~is_fit]).triu(1)
    fprs, tprs = [], []
    for embeddings in (fit_faces.embeddings, fit_faces):
        cal = CohortCal().fit(embeddings, identities=identity_ids[is_fit])
        threshold = cal.threshold(1e-3, log_odds=True)
        for rates, unit, mask in (
            (fprs, test_copies.embeddings, is_impostor),
            (tprs, faces.embeddings[~is_fit], is_genuine),
        ):
            scores = cal.score_matrix(unit, unit, log_odds=True)[mask]
            rates.append(float((scores >= threshold).double().mean()))
    assert fprs[0] > 0.1
    assert fprs[1] < 0.005
    assert tprs[1] > tprs[0] - 0.02


def test_many_intersections_are_no_less_equal_than_no_labels(population):
    """Three attributes are independent of the embeddings. With the true one they make 240 cells."""
    faces, is_fit = population
    generator, identity_ids = torch.Generator().manual_seed(0), faces.identities[is_fit]
    groups = {"true": faces.groups[is_fit]} | {
        f"random {count}": torch.randint(count, (400,), generator=generator)[identity_ids]
        for count in (2, 5, 6)
    }
    ratios = []
    for labels in (None, groups):
        cal = CohortCal().fit(faces.embeddings[is_fit], identities=identity_ids, groups=labels)
        rates = rates_by_group(cal, faces.embeddings, faces, ~is_fit)
        ratios.append(float(rates.max() / rates.min()))
    assert ratios[1] < 1.1 * ratios[0]  # the sampling error of a ratio, at 100 identities per group


@pytest.mark.parametrize("route", ["pairs", "groups and copies", "starter", "adapt"])
def test_fit_is_independent_of_global_torch_settings(route):
    embeddings, identity_ids, groups = data = synthetic_faces(n_people=100, photos=3, width=128)
    pairs, same, _ = synthetic_pairs(data)
    starter, copies = load_starter("sface"), create_degraded_copies(embeddings, 120)
    faces = Faces(embeddings, list(map(str, range(300))), origin=starter.origin, degraded=copies)
    fit = {
        "pairs": partial(CohortCal().fit, embeddings, pairs, same),
        "groups and copies": partial(
            CohortCal(pretrained=False).fit, faces, identities=identity_ids, groups=groups
        ),
        "starter": partial(CohortCal().fit, faces, identities=identity_ids),
        "adapt": partial(starter.adapt, faces),
    }[route]
    expected = fit().face_states(embeddings)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.device("meta"):
            cal = fit()
    finally:
        torch.set_default_dtype(torch.float32)
    assert not any(buffer.is_inference() for buffer in cal.buffers())
    assert (cal.face_states(embeddings) - expected).abs().mean() < 0.1 * expected.std()


def figures(trial, *methods):
    return [dict(zip(fairness.FIGURES, fairness.measure(trial, m), strict=True)) for m in methods]


def test_on_facenet_it_is_twice_as_fair_as_faircal_and_more_accurate(lfw):
    trial = fairness.Trial(lfw, "facenet-webface", "lookalike")
    ours, paper = figures(trial, "CohortCal", "FairCal, paper")
    assert ours["FPR AAD at 1%"] < 0.55 * paper["FPR AAD at 1%"]
    assert ours["TPR at 0.1%"] > paper["TPR at 0.1%"]
    assert ours["Log loss"] < paper["Log loss"]
    assert ours["Mean KS"] < paper["Mean KS"] + 0.03
    assert 0.7 < ours["FPR, asked 1%"] < 1.3
    assert 0.07 < ours["FPR, asked 0.1%"] < 0.13
    if ours["TPR at 0.1%"] <= paper["TPR at 0.1%"] + 1.5 or ours["Log loss"] >= 1.70:
        pytest.xfail("the targets are a TPR 1.5 points above FairCal's, and a log loss under 1.70")


def test_on_a_strong_model_it_is_fairer_and_no_less_accurate(lfw):
    trial = fairness.Trial(lfw, "sface", "gender")
    ours, baseline = figures(trial, "CohortCal", "Baseline")
    assert ours["FPR AAD at 1%"] < 0.7 * baseline["FPR AAD at 1%"]
    assert ours["TPR at 0.1%"] > baseline["TPR at 0.1%"] - 0.1
    assert ours["Log loss"] < baseline["Log loss"]
