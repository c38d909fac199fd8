import math

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from faircal_torch import CohortCal, Faces, FairCal, InputError, evaluate
from faircal_torch.core.origin import Origin
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.data import PairList, read_faces, read_pairs
from faircal_torch.evaluation import measure
from faircal_torch.evaluation.published import PAPER_COLUMNS
from faircal_torch.evaluation.report import tables
from faircal_torch.evaluation.splits import Split
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
QUICK = {"methods": ["baseline"], "resamples": 0}


def test_lfw_gives_the_known_figures(lfw):
    pairs = read_pairs(lfw / "pairs-lookalike.csv.gz", read_faces(lfw / "facenet-webface.npz"))
    baseline, faircal = evaluate(
        pairs, methods="faircal", shrinkage=0, resamples=0
    ).metrics.to_dicts()
    expected = {"auroc": 99.41, "tpr@0.1%": 78.7, "tpr@1%": 92.5, "fpr_aad@1%": 0.895}
    assert {name: baseline[name] for name in expected} == pytest.approx(expected, rel=2e-3)
    assert (baseline["ks_mean"], baseline["log_loss"]) == pytest.approx((0.95, 2.89), abs=0.02)
    assert faircal["tpr@0.1%"] == pytest.approx(88.9, abs=1)
    assert faircal["fpr_aad@1%"] == pytest.approx(0.278, abs=0.07)


def test_each_fold_is_scored_by_a_fit_on_the_others(listed, result):
    embeddings, pairs, same, fold, _, identities = listed.values()
    errors = 0
    for row in result.folds.filter(pl.col("group").is_null(), method="faircal").to_dicts():
        test = fold == int(row["fold"])
        cal = FairCal().fit(embeddings, pairs[~test], same[~test], identities=identities)
        scores = cal.score_pairs(embeddings, pairs[test], log_odds=True)
        assert row["auroc"] == pytest.approx(100 * roc_auc_score(same[test], scores))
        errors += int((scores[~same[test]] >= cal.threshold(0.01, log_odds=True)).sum())
    deployed = result["faircal", "deployed_fpr@1%"]
    assert deployed.value == pytest.approx(100 * errors / int((~same).sum()))


def test_without_identities_the_fit_is_the_one_that_users_get(listed):
    embeddings, pairs, same, folds, *_ = listed.values()
    found = evaluate(embeddings, pairs, same, folds=folds, methods="faircal", resamples=0)
    cal = FairCal().fit(embeddings, pairs[folds == 1], same[folds == 1])
    scores = cal.score_pairs(embeddings, pairs[folds == 2], log_odds=True)
    row = found.folds.filter(method="faircal", fold="2")
    assert row["auroc"].item() == pytest.approx(100 * roc_auc_score(same[folds == 2], scores))


def test_spreads_are_taken_in_each_fold_then_averaged(result):
    rates = result.folds.filter(pl.col("group").is_not_null(), method="baseline")
    distance = (pl.col("fpr@1%") - pl.col("fpr@1%").mean()).abs()
    by_fold = rates.group_by("fold").agg(aad=distance.mean(), mad=distance.max())
    assert result["baseline", "fpr_aad@1%"].value == pytest.approx(by_fold["aad"].mean())
    assert result["baseline", "fpr_mad@1%"].value == pytest.approx(by_fold["mad"].mean())


def test_every_method_runs(listed, device):
    found = evaluate(
        **listed | {key: listed[key][::16] for key in ("pairs", "same", "folds")},
        methods="paper,cohortcal,groupnorm,asnorm",
        epochs=1,
        max_train_pairs=400,
        resamples=0,
        device=device,
    ).metrics
    names = "baseline faircal oracle gst fsn ftc agenda pass cohortcal groupnorm asnorm"
    assert found["method"].to_list() == names.split()
    assert found.columns[: len(PAPER_COLUMNS) + 1] == ["method", *PAPER_COLUMNS]
    assert (found["auroc"] > 60).all()


def test_a_sweep_has_a_row_for_each_number_of_clusters(listed):
    swept = evaluate(**listed, methods=["faircal", "fsn"], clusters=[1, 8], resamples=0)
    rows = {row["method"]: row for row in swept.metrics.to_dicts()}
    assert list(rows) == ["baseline", "faircal-k1", "faircal-k8", "fsn-k1", "fsn-k8"]
    assert rows["faircal-k1"]["log_loss"] == pytest.approx(rows["baseline"]["log_loss"])
    assert rows["fsn-k1"]["auroc"] == pytest.approx(rows["baseline"]["auroc"])
    assert rows["faircal-k8"]["auroc"] > rows["baseline"]["auroc"]
    charts = swept.charts()
    assert "clusters-log-loss" in charts
    assert len(charts["det-methods"].legends[0].texts) == 5


def test_one_seed_gives_one_result(listed, result):
    assert evaluate(**listed, methods="faircal", device="cpu").intervals.equals(result.intervals)


@pytest.mark.parametrize("separate_sets", [1, 20])
def test_made_folds_share_no_person(separate_sets):
    faces = synthetic_faces(n_people=240, width=8)
    pairs, same, _ = synthetic_pairs(faces, impostors=5000, n_folds=separate_sets)
    embeddings, people, groups = faces
    sides = Split.of(
        LabelledPairs.check(embeddings, pairs, identities=people, groups=groups), 5
    ).sides
    assert len(torch.stack([people[pairs], sides], -1).flatten(0, 1).unique(dim=0)) == 240
    assert len((sides * 4 + groups[pairs]).unique()) == 5 * 4

    found = evaluate(faces.embeddings, pairs, same, identities=people, **QUICK)
    lost = len(pairs) - int(sum(found.support.pairs[0]))
    assert (lost == 0) == (separate_sets > 1)
    assert (f"{lost:,} of {len(pairs):,} pairs join two folds" in found.notes[0]) == (lost > 0)


def test_given_folds_that_share_people_are_reported(listed, result):
    leaky = evaluate(**listed | {"folds": np.arange(len(listed["pairs"])) % 3}, **QUICK)
    assert "480 of 480 are in more than one" in leaky.notes[0]
    assert not any("share people" in note for note in result.notes)


def test_a_fold_with_no_impostors_is_left_out_of_the_rates(listed):
    apart = listed["same"] & (torch.arange(len(listed["same"])) % 3 == 0)
    found = evaluate(**listed | {"folds": listed["folds"].where(~apart, 3)}, **QUICK)
    by_fold = found.folds.filter(pl.col("group").is_null())["auroc"]
    assert by_fold.is_null().to_list() == [False, False, True]
    assert found["baseline", "auroc"].value == pytest.approx(by_fold.mean())
    assert found.false_matches["errors"].sum() > 0


class Sharpened:
    def fit(self, embeddings, pairs, same):
        assert not hasattr(self, "middle"), "each fold gets its own copy"
        assert len(pairs.unique()) == len(embeddings), "it sees no test face"
        self.middle = pair_cosines(embeddings, pairs)[same].quantile(0.1)

    def score_pairs(self, embeddings, pairs):
        return (20 * (pair_cosines(embeddings, pairs).double() - self.middle)).sigmoid()


class Distance(Sharpened):
    def score_pairs(self, embeddings, pairs):
        return -(embeddings[pairs[:, 0]] - embeddings[pairs[:, 1]]).norm(dim=1).cpu().numpy()


def test_methods_can_be_objects(listed):
    methods = {"mine": Sharpened(), "plain": Distance(), "k8": FairCal(8, shrinkage=0)}
    found = evaluate(**listed, methods=methods, resamples=0)
    for name in ("mine", "plain"):
        assert found[name, "auroc"].difference == pytest.approx(0, abs=1e-4)
        assert found[name, "deployed_fpr@1%"].value == pytest.approx(1, abs=0.4)
    assert 0 < found["mine", "brier"].value < 20
    assert math.isnan(found["plain", "brier"].value), "its scores are no probabilities"
    by_name = evaluate(**listed, methods="faircal", clusters=8, shrinkage=0, resamples=0)
    assert found["k8", "log_loss"].value == by_name["faircal", "log_loss"].value
    twins = evaluate(**listed, methods=[Distance(), Distance()], resamples=0)
    assert twins.metrics["method"].to_list() == ["baseline", "distance", "distance-2"]


def test_a_long_list_is_binned_to_nearly_the_same_figures(listed, result, monkeypatch):
    monkeypatch.setattr(measure, "EXACT_PAIRS", 3000)
    monkeypatch.setattr(measure, "CHUNK", 3000)
    streamed = evaluate(**listed, **QUICK)
    for metric in (
        "auroc",
        "tpr@1%",
        "eer",
        "fpr_aad@1%",
        "ks_mean",
        "ece_mean",
        "log_loss",
        "cllr",
        "min_cllr",
        "deployed_fpr@1%",
    ):
        exact = result["baseline", metric].value
        assert streamed["baseline", metric].value == pytest.approx(exact, rel=0.02)
    assert streamed.support.pairs[0].tolist() == result.support.pairs[0].tolist()


def test_rates_that_rest_on_a_handful_of_errors_are_withheld(listed, result):
    assert result["baseline", "fpr@0.1%", "A"].withheld == "too few impostor pairs"
    assert result["baseline", "fpr@0.1%", "D"].errors >= 10
    row = result.metrics.row(0, named=True)
    assert row["fpr_aad@0.1%"] is None
    assert "fpr_aad@0.1%" in row["withheld"]
    assert evaluate(**listed, **QUICK, min_errors=0)["baseline", "fpr_aad@0.1%"].value > 0


def test_a_tiny_group_is_left_out_of_the_comparison(listed):
    groups = ["tiny" if row < 40 else name for row, name in enumerate(listed["groups"])]
    found = evaluate(**listed | {"groups": groups}, **QUICK)
    assert found["baseline", "fpr@1%", "tiny"].withheld == "too few impostor pairs"
    assert found["baseline", "fpr_aad@1%"].value > 0.5
    assert any(note.endswith("too few impostor pairs: tiny.") for note in found.notes)


def test_failed_detections_are_counted_by_group(listed):
    embeddings = listed["embeddings"].clone()
    embeddings[15:18] = math.nan
    names = [str(row) for row in range(len(embeddings))]
    faces = Faces(embeddings, names, dict.fromkeys(names[15:18], "no face"))
    photos = {key: listed[key] for key in ("groups", "identities")}
    for found in (
        evaluate(**listed | {"embeddings": faces}, **QUICK),
        evaluate(faces, **photos, **QUICK, n_folds=2),
    ):
        assert found.detections["failed"].to_list() == [0, 0, 0, 3]
        assert "found or read in 3 of 2,400 photos, most often in group D" in found.finding[-1]
    faces.poorness = 0.6 * (torch.arange(len(faces)) == 0)
    found = evaluate(**listed | {"embeddings": faces}, **QUICK)
    assert found.detections["poor"].to_list() == [1, 0, 0, 0]
    assert found.finding[-1].startswith("Too little of a face shows in 1 of 2,400 photos")
    with pytest.raises(InputError, match="row 15 of embeddings holds NaN"):
        evaluate(**listed | {"embeddings": embeddings})


def test_a_saved_calibrator_is_tested_as_it_is_on_every_pair(listed):
    other = synthetic_faces(n_people=100, width=32, seed=1)
    saved = FairCal().fit(other.embeddings, identities=other.identities)
    found = evaluate(**listed | {"folds": None}, calibrator=saved)
    scores = saved.score_pairs(listed["embeddings"], listed["pairs"], log_odds=True)
    assert found["saved", "auroc"].value == pytest.approx(
        100 * roc_auc_score(listed["same"], scores)
    )
    assert math.isnan(found["baseline", "log_loss"].value)
    assert "Saved FairCal" in found.finding[0]
    with pytest.raises(InputError, match="width"):
        evaluate(**listed | {"embeddings": listed["embeddings"][:, :8]}, calibrator=saved)


def test_the_operating_point_is_the_lowest_that_the_groups_support(listed, result):
    assert result.fpr == 0.01, "each group has 4,000 impostor pairs"
    assert evaluate(**listed | {"groups": None}, **QUICK).fpr == 0.001
    asked = evaluate(**listed, methods=[], fpr=0.005)
    assert "accept 0.5% of all" in asked.finding[1]
    rows = asked.operating_point.filter(threshold_from="test pairs")
    assert rows["within_rate"].to_list() == [None, "yes", "yes", "yes", "no"]
    assert rows["fnr"][4] == asked["baseline", "fnr_at_fpr@0.5%", "D"].value


def test_each_attribute_and_intersection_equals_a_run_on_it_alone(listed, result):
    age = (listed["identities"] // 8 % 2).tolist()
    crossed = [f"{group} & {code}" for group, code in zip(listed["groups"], age, strict=True)]
    runs = [{"site": listed["groups"], "age": age}, age, crossed]
    both, *alone = (evaluate(**listed | {"groups": x}, **QUICK, min_errors=0) for x in runs)
    assert both.attributes["attribute"].to_list() == ["site", "age", "site & age"]
    for attribute, single in zip(both.attributes["attribute"], [result, *alone], strict=True):
        expected = single.groups.filter(method="baseline")["group", "impostor_pairs", "fpr@1%"]
        assert both.groups.filter(attribute=attribute)[expected.columns].equals(expected)
        spread = both["baseline", "fpr_aad@1%", attribute].value
        assert spread == single["baseline", "fpr_aad@1%"].value
    clashing = evaluate(**listed | {"groups": {"a": age, "b": age}}, **QUICK)
    assert clashing.group_names == ["a=0", "a=1", "b=0", "b=1", "a=0 & b=0", "a=1 & b=1"]


def test_models_are_compared_on_the_same_pairs_with_paired_intervals(listed, result):
    embeddings, names = listed["embeddings"], [str(row) for row in range(2400)]
    noise = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0))
    spoiled = embeddings + 0.15 * noise * (listed["identities"] % 4 == 1)[:, None]
    models = {"old": Faces(embeddings, names), "new": Faces(spoiled.flip(0), names[::-1])}
    models["twin"] = Faces(embeddings.flip(0), names[::-1])
    found = evaluate(**listed | {"embeddings": models}, methods=[])
    assert found.metrics["model"].to_list() == list(models)
    assert found["twin/baseline", "auroc"].value == result["baseline", "auroc"].value
    changes = found.model_changes.filter(metric="fnr_at_fpr@1%").drop_nulls("group")
    assert changes.filter(model="twin")["difference_high"].abs().max() == 0
    assert changes.filter(pl.col("difference_low") > 5)["model", "group"].rows() == [("new", "B")]
    assert "makes more false rejects. It is worse for B. Against old, twin" in found.finding[0]

    models["new"] = Faces(spoiled, names, {"0": "no face"})
    failing = evaluate(**listed | {"embeddings": models}, **QUICK)
    assert failing.detections.filter(failed=1)["model", "group"].rows() == [("new", "A")]
    assert failing.support.pairs[0].sum() == (listed["pairs"] != 0).all(1).sum()
    with pytest.raises(InputError, match="new lacks 1 of the first model's, such as '0'"):
        evaluate(**listed | {"embeddings": models | {"new": Faces(spoiled[1:], names[1:])}})


def test_published_figures_need_the_same_data_set_and_backbone(listed):
    def run(dataset, backbone, **options):
        faces = Faces(
            listed["embeddings"], [""] * 2400, origin=backbone and Origin(backbone, {}, [])
        )
        pairs = PairList(faces, listed["pairs"], listed["same"], listed["folds"], dataset=dataset)
        return evaluate(pairs, groups=listed["groups"], **QUICK, **options)

    (table,) = tables.published(run("rfw", "facenet-webface"))
    assert [cell.text for cell in table.rows[0][:2]] == ["Baseline, published", "83.95"]
    assert run("lfw", "facenet-webface").published.is_empty()
    assert run("rfw", "sface").published.is_empty()
    assert run("bfw", "arcface").published.is_empty()
    stated = run("bfw", None, paper_backbone="arcface-r100-zoo").published
    assert stated["auroc"][0] == 97.41
    assert "ks_mean" not in stated.columns, "four groups are not BFW's eight"
    with pytest.raises(InputError, match="made by sface"):
        run("rfw", "sface", paper_backbone="facenet-webface")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": ["faircall"]}, "unknown method 'faircall'"),
        ({"methods": ["gst"], "groups": None}, "gst needs each face's group"),
        ({"methods": ["gst"], "clusters": 5}, "none of the methods has any"),
        ({"groups": ["a", "b"]}, r"groups has shape \[2\]"),
        ({"groups": range(2400)}, "2,400 different groups"),
        ({"folds": [1, 2]}, "one label per pair"),
        ({"identities": [1, 2]}, "one label per face"),
        ({"same": None, "identities": None}, "which pairs are genuine"),
        ({"pairs": None, "same": None, "identities": None}, "either `pairs`"),
        ({"pairs": [[0, 1]], "same": [1], "folds": None}, "one class only"),
        ({"pairs": [[0, 1], [0, 5]], "same": [1, 0], "folds": None}, "at least 10 people"),
        ({"methods": [FairCal]}, "not a class"),
        ({"methods": {"baseline": FairCal()}}, "is taken"),
        ({"methods": ["cohortcal"], "shrinkage": 7}, "shrinkage was given, but none"),
        ({"methods": [CohortCal()], "epochs": 7}, "It is for ftc, agenda, pass"),
        ({"pairs": "pairs.csv"}, "not paths"),
        ({"calibrator": "cal.safetensors"}, "not paths"),
        ({"map": "platt"}, "map must be one of"),
        ({"n_bins": 0}, "n_bins must be at least 1"),
        ({"clusters": 10**6}, "faircal on the folds other than fold 1"),
        ({"fpr": 1e-4}, "needs 100,000 impostor pairs to test on, and there are 16,000"),
        ({"fpr": 5}, "fpr must be a rate"),
        ({"resamples": 5}, "resamples must be 0 or at least 40"),
    ],
)
def test_bad_input_names_its_cause(listed, change, message):
    with pytest.raises(InputError, match=message):
        evaluate(**listed | change)
