import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score, roc_curve
from sklearn.neighbors import KNeighborsClassifier
from torch.nn.functional import normalize

from faircal_torch import Faces, InputError
from faircal_torch.comparators import (
    AGENDA,
    COMPARATORS,
    FSN,
    FTC,
    GST,
    PASS,
    ASNorm,
    GroupNorm,
    Oracle,
)
from faircal_torch.comparators.ftc import group_penalty
from faircal_torch.comparators.offsets import threshold_near_fpr
from faircal_torch.comparators.trained import TrainedComparator
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs


@pytest.fixture(scope="module")
def real(lfw):
    """The reference split of LFW: arguments to fit with, arguments to score with, the outputs."""
    from faircal_torch.data import read_faces, read_pairs  # needs polars

    listed = read_pairs(lfw / "pairs-lookalike.csv.gz", read_faces(lfw / "facenet-webface.npz"))
    test = listed.folds == 5

    def part(kept):
        return {
            "embeddings": listed.faces,
            "pairs": listed.pairs[kept],
            "groups": listed.groups[kept],
        }

    outputs = np.load(lfw / "reference-outputs.npz")
    return part(~test) | {"same": listed.same[~test]}, part(test), outputs


@pytest.fixture(scope="module")
def data():
    faces = synthetic_faces(n_people=400, photos=4, width=32)
    pairs, same, folds = synthetic_pairs(faces, impostors=3000, n_folds=2)
    common = {"embeddings": faces.embeddings, "groups": faces.groups}
    return SimpleNamespace(
        faces=faces,
        fit=common | {"pairs": pairs[folds == 1], "same": same[folds == 1]},
        test=common | {"pairs": pairs[folds == 2][:500]},
        same=same[folds == 2][:500],
    )


def quick(kind):
    return kind(epochs=1, max_pairs=200) if issubclass(kind, TrainedComparator) else kind()


def test_gst_and_fsn_equal_the_authors_scores(real, device):
    fit, test, outputs = real
    for method, name in ((GST(), "gst_score"), (FSN(centroids=outputs["centroids"]), "fsn_score")):
        scores = method.to(device).fit(**fit).raw_scores(**test)
        assert scores.cpu().numpy() == pytest.approx(outputs[name], abs=1e-6)


def test_oracle_differs_from_the_authors_only_by_their_unfinished_fit(real):
    from betacal import BetaCalibration

    fit, test, outputs = real
    oracle = Oracle().fit(**fit)
    assert np.abs(oracle.score_pairs(**test).numpy() - outputs["oracle_beta"]).mean() < 0.0006

    same = fit["same"].numpy()
    ours = oracle.score_pairs(fit["embeddings"], fit["pairs"], groups=fit["groups"]).numpy()
    seen, unseen = (
        (pair_cosines(p["embeddings"].embeddings, p["pairs"]).numpy() + 1) / 2 for p in (fit, test)
    )
    gaps = []
    for group in range(6):
        inside, tested = ((part["groups"][:, 0] == group).numpy() for part in (fit, test))
        theirs = BetaCalibration("abm").fit(seen[inside, None], same[inside])
        gaps.append(np.abs(theirs.predict(unseen[tested]) - outputs["oracle_beta"][tested]).mean())
        their_loss = log_loss(same[inside], theirs.predict(seen[inside]))
        assert log_loss(same[inside], ours[inside]) < their_loss + 1e-6
    assert np.median(gaps) < 1e-4


@given(st.integers(0, 1000), st.sampled_from([1, 2, 8]), st.sampled_from([1e-3, 0.02, 0.3]))
def test_the_threshold_rule_agrees_with_scikit_learns_curve(seed, decimals, target):
    rng = np.random.default_rng(seed)
    same = rng.random(300) < 0.4
    scores = (rng.normal(size=300) + same).round(decimals)
    fpr, _, thresholds = roc_curve(same, scores)
    expected = thresholds[np.abs(fpr - target) == np.abs(fpr - target).min()].min()
    assert threshold_near_fpr(scores, same, target) == pytest.approx(min(expected, scores.max()))


def test_an_impostor_on_top_gives_a_finite_threshold_that_rejects_it():
    threshold = threshold_near_fpr(np.array([0.9, 0.8, 0.1]), np.array([False, True, False]), 1e-3)
    assert 0.9 < threshold < 0.9 + 1e-9


def test_pairs_across_groups_are_scored_not_rejected(data):
    embeddings, pair = data.faces.embeddings, torch.tensor([[0, 1]] * 4)
    groups = [[0, 0], [3, 3], [0, 3], [None, None]]
    oracle, gst = Oracle().fit(**data.fit), GST().fit(**data.fit)
    own, other, blended, unknown = oracle.score_pairs(embeddings, pair, groups=groups).tolist()
    sizes = data.faces.groups[data.fit["pairs"][:, 0]].bincount()[[0, 3]]
    assert blended == pytest.approx(np.average([own, other], weights=sizes))
    assert other < unknown < own
    cosine = float(pair_cosines(embeddings, pair)[0])
    assert gst.raw_scores(embeddings, pair, groups=groups)[2:].tolist() == pytest.approx(
        [cosine] * 2
    )


def test_groupnorm_standardises_by_the_impostors_of_each_side(data):
    embeddings, pairs, same = data.faces.embeddings, data.fit["pairs"], data.fit["same"]
    cosines, group = pair_cosines(embeddings, pairs)[~same], data.faces.groups[pairs[~same, 0]]
    cosine = float(embeddings[0] @ embeddings[1])
    own, other, unknown = (
        (cosine - np.mean(part)) / np.std(part)
        for part in (cosines[group == 0].numpy(), cosines[group == 3].numpy(), cosines.numpy())
    )
    method = GroupNorm().fit(**data.fit)
    scores = method.raw_scores(embeddings, [[0, 1]] * 3, groups=[[0, 0], [0, 3], [None, None]])
    assert scores.tolist() == pytest.approx([own, (own + other) / 2, unknown], abs=1e-4)


def test_asnorm_follows_its_formula_and_leaves_a_faces_own_person_out(data):
    embeddings, people, _ = data.faces
    method = ASNorm(20).fit(embeddings[:800], identities=people[:800])
    nearest = np.sort(embeddings.numpy() @ embeddings[:800:4].numpy().T)[:, -20:]
    pairs = np.arange(800, 1600).reshape(2, -1).T
    cosines = pair_cosines(embeddings, pairs).numpy()[:, None]
    expected = ((cosines - nearest.mean(1)[pairs]) / nearest.std(1)[pairs]).mean(1)
    assert method.raw_scores(embeddings, pairs).numpy() == pytest.approx(expected, abs=1e-3)
    unseen = method.score_pairs(
        embeddings, torch.combinations(torch.arange(800, 1600, 5)), log_odds=True
    )
    assert method.impostor_log_odds.quantile(0.99) == pytest.approx(unseen.quantile(0.99), abs=0.5)


def test_clusters_of_one_class_get_no_offset(data):
    fsn = FSN(n_clusters=700).fit(
        **data.fit | {key: data.fit[key][:900] for key in ("pairs", "same")} | {"groups": None}
    )
    assert (fsn.offsets == 0).sum() > 100
    assert fsn.score_pairs(**data.test).isfinite().all()


@pytest.mark.parametrize("kind", COMPARATORS.values())
def test_scores_are_repeatable_symmetric_blind_to_length_and_restored(kind, data, device, tmp_path):
    state = torch.get_rng_state()
    method = quick(kind).to(device).fit(**data.fit)
    assert torch.equal(torch.get_rng_state(), state)
    scores = method.score_pairs(**data.test)
    assert scores.device.type == device.type
    assert ((scores >= 0) & (scores <= 1)).all()
    changed = {"embeddings": 7 * data.faces.embeddings.numpy(), "pairs": data.test["pairs"].flip(1)}
    torch.testing.assert_close(method.score_pairs(**data.test | changed), scores, atol=1e-3, rtol=0)
    torch.save(method.state_dict(), tmp_path / "state.pt")
    restored = kind().to(device)
    restored.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(restored.score_pairs(**data.test), scores)
    if device.type == "cpu":
        assert torch.equal(quick(kind).fit(**data.fit).score_pairs(**data.test), scores)


@pytest.mark.parametrize("kind", [Oracle, GST, GroupNorm, FTC, AGENDA, PASS])
def test_missing_groups_are_named(kind, data):
    with pytest.raises(InputError, match=f"{kind.__name__} needs each face's group to fit"):
        kind().fit(**data.fit | {"groups": None})
    method = quick(kind).fit(**data.fit)
    if kind in (Oracle, GST, GroupNorm):
        with pytest.raises(InputError, match="group to score"):
            method.score_pairs(**data.test | {"groups": None})
    else:
        assert len(method.score_pairs(**data.test | {"groups": None})) == 500


def test_a_failed_photo_scores_nan_and_other_bad_input_is_refused(data):
    embeddings, names = data.faces.embeddings.clone(), [str(row) for row in range(1600)]
    embeddings[0] = math.nan
    faces = Faces(embeddings, names, {"0": "no face"})
    fsn = FSN(4).fit(**data.fit | {"embeddings": faces})
    assert fsn.score_pairs(faces, [[0, 1], [1, 2]]).isnan().tolist() == [True, False]
    for method, table, message in [
        (fsn, embeddings, "row 0 of embeddings holds NaN"),
        (fsn, embeddings[:, :8], "width 8"),
        (FSN(), faces, "not fitted"),
    ]:
        with pytest.raises(InputError, match=message):
            method.score_pairs(table, [[0, 1]])


def test_groups_are_the_same_however_they_are_spelled(data):
    gst = GST().fit(**data.fit | {"groups": data.faces.groups.double()})
    as_text = [str(group) for group in data.faces.groups.tolist()]
    scores = gst.raw_scores(**data.test | {"groups": as_text})
    assert torch.equal(scores, GST().fit(**data.fit).raw_scores(**data.test))
    assert not torch.allclose(scores, gst.raw_scores(**data.test | {"groups": ["N/A"] * 1600}))


def test_ftcs_penalty_is_the_published_sum_over_its_number_of_terms():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(40, 2, generator=generator)
    labels = torch.randint(2, (40,), generator=generator)
    group = torch.randint(-1, 3, (40,), generator=generator)
    distances = torch.cdist(logits, logits).square() * (labels[:, None] == labels)
    terms = [distances[group == g][:, group == h].mean() for g in range(3) for h in range(3)]
    torch.testing.assert_close(group_penalty(logits, labels, group, 5), sum(terms) / 9)


def test_ftcs_loss_falls_and_it_tells_new_people_apart(data, device):
    ftc = FTC(epochs=3).to(device).fit(**data.fit)
    chance = 0.5 * math.log(2)
    assert ftc.losses[2] < ftc.losses[1] < ftc.losses[0]
    assert ftc.losses[2] < 0.85 * chance
    assert roc_auc_score(data.same, ftc.raw_scores(**data.test).cpu()) > 0.85


@pytest.mark.parametrize(("kind", "epochs"), [(AGENDA, 10), (PASS, 70)])
def test_the_group_is_harder_to_predict_after_training(kind, epochs, data, device):
    embeddings, _, groups = data.faces
    seen, unseen = data.fit["pairs"].unique(), data.test["pairs"].unique()

    def group_accuracy(vectors):
        vectors = normalize(vectors.cpu())
        probe = KNeighborsClassifier(15).fit(vectors[seen], groups[seen])
        return probe.score(vectors[unseen], groups[unseen])

    method = kind(epochs=epochs).to(device).fit(**data.fit)
    assert group_accuracy(method.project(embeddings)) < group_accuracy(embeddings) - 0.1
    assert roc_auc_score(data.same, method.raw_scores(**data.test).cpu()) > 0.8
