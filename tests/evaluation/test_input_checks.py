"""Contradictory labels, repeated pairs, signed groups and ambiguous images."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from faircal_torch import Baseline, Faces, InputError, evaluate, write_faces
from faircal_torch.cli import main
from faircal_torch.core.labels import encode_labels
from faircal_torch.data import ScoreList, read_scores
from faircal_torch.evaluation.report import page
from faircal_torch.kernels.cosines import pair_cosines

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
QUICK = {"methods": [], "resamples": 0}


@pytest.fixture(scope="module")
def scores(listed):
    values = pair_cosines(listed["embeddings"], listed["pairs"]).double()
    return ScoreList({"s": values}, listed["same"], listed["identities"][listed["pairs"]])


def take_rows(scores, indices):
    people = None if scores.people is None else scores.people[indices]
    return ScoreList({"s": scores.scores["s"][indices]}, scores.same[indices], people)


@pytest.mark.parametrize("label", [False, True])
def test_same_that_contradicts_the_identities_is_refused(listed, scores, label):
    same = listed["same"].clone()
    same[(same != label).nonzero()[:400]] = label
    message = "`same` contradicts the identities in 400 of 20,800 pairs"
    with pytest.raises(InputError, match=message):
        evaluate(replace(scores, same=same))
    saved = Baseline().fit(listed["embeddings"], listed["pairs"], listed["same"])
    with pytest.raises(InputError, match=message):
        evaluate(**listed | {"same": same, "folds": None}, calibrator=saved)


def test_ids_that_name_images_are_linked_and_checked(listed, scores):
    by_image = replace(scores, people=listed["pairs"])
    assert evaluate(by_image, **QUICK).n_people == 480
    repeated = take_rows(by_image, torch.arange(len(scores) + 50) % len(scores))
    repeated.people[-50:] = repeated.people[-50:].flip(1)
    assert evaluate(repeated, **QUICK).support.pairs[0].sum() == len(scores)
    repeated.scores["s"][-1] += 0.1
    with pytest.raises(InputError, match=r"indices 49 and 20849 .* differ in s\."):
        evaluate(repeated)
    with pytest.raises(InputError, match="contradicts"):
        evaluate(ScoreList({"s": [3, 2, 1]}, [1, 1, 0], torch.tensor([[0, 1], [1, 2], [0, 2]])))


def test_a_repeated_pair_counts_once_in_either_order(listed, result):
    indices = torch.cat([torch.arange(20_800), torch.arange(0, 20_800, 7).repeat(3)])
    repeated = {key: listed[key][indices] for key in ("pairs", "same", "folds")}
    repeated["pairs"][-1000:] = repeated["pairs"][-1000:].flip(1)
    repeated["folds"][-1000:] = 1
    actual = evaluate(**listed | repeated, methods=[])
    assert actual.intervals.equals(
        result.intervals.filter(method="baseline").cast(actual.intervals.schema)
    )
    assert "8,916 of 29,716 rows repeat an earlier pair. Each pair counts once." in actual.notes


@pytest.mark.parametrize(
    ("same", "groups", "field"), [([1, 0, 0], "aaa", "`same`"), ([1, 0, 1], "aab", "group")]
)
def test_conflicting_repeats_are_refused(same, groups, field):
    with pytest.raises(InputError, match=f"indices 0 and 2 .* differ in {field}"):
        evaluate(torch.eye(4), [[0, 1], [2, 3], [1, 0]], same, groups=list(groups))


@pytest.mark.parametrize("has_identities", [False, True])
def test_a_score_table_that_is_repeated_counts_once(scores, has_identities):
    table = scores if has_identities else replace(scores, people=None)
    indices = torch.arange(0, len(scores), 26)
    once, repeated = (evaluate(take_rows(table, indices.repeat(n)), methods=[]) for n in (1, 30))
    assert repeated.support.pairs[0].sum() == 800
    actual, expected = (result["baseline", "auroc"] for result in (repeated, once))
    assert actual.value == expected.value
    assert actual.high - actual.low == pytest.approx(expected.high - expected.low, rel=0.3)


def test_equal_rows_count_once_only_if_the_scores_are_too_fine_to_tie(scores):
    repeated = take_rows(scores, torch.arange(len(scores) + 5000) % len(scores))
    repeated.people[-2000:] = repeated.people[-2000:].flip(1)
    assert evaluate(repeated, **QUICK).support.pairs[0].sum() == len(scores)
    for decimals in (1, 2, 3):
        coarse = replace(scores, scores={"s": scores.scores["s"].round(decimals=decimals)})
        result = evaluate(coarse, **QUICK)
        assert result.support.pairs[0].sum() == len(scores)
        assert any("count as different pairs" in note for note in result.notes)


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        ([1, -1, 1.0, None], [1, 0, 1, -1]),
        (["+1", "-1", "1", "0", "N/A"], [2, 0, 2, 1, -1]),
        ([30, -30, 0, -60, 60], [3, 1, 2, 0, 4]),
        ([-1, 0, 1], [-1, 0, 1]),
        ([-1, 1, 2], [-1, 0, 1]),
        ([-99, 1], [-1, 0]),
        (["A-", "A", "A+", "a-", "-"], [2, 0, 1, 2, -1]),
        (["A- male", "A male", "A-male", "A - male"], [1, 0, 0, 0]),
        (["+", "-"], [0, 1]),
    ],
)
def test_encode_labels_keeps_the_signs_of_groups(labels, codes):
    encoded = encode_labels(labels, as_groups=True)
    assert encoded.codes.tolist() == codes
    for label, code in zip(labels, codes, strict=True):
        assert encode_labels([label], as_groups=True, known=encoded.names).codes.item() == code


@pytest.mark.parametrize("names", [["-1", "+1"], ["A", "A-"]])
def test_signed_groups_are_compared(listed, scores, names):
    codes = listed["identities"][listed["pairs"][:, 0]] % 2
    result = evaluate(scores, groups=np.array(names)[codes], **QUICK)
    assert result.group_names == names
    assert result.support.pairs[1:].sum(1).tolist() == codes.bincount().tolist()


@pytest.fixture(scope="module")
def faces(listed):
    """The 5 images of one person of group D and 1 of group A are ambiguous; 1 of B failed."""
    names = [f"{person}/{row}.jpg" for row, person in enumerate(listed["identities"].tolist())]
    unclear = torch.zeros(len(names), dtype=torch.bool)
    unclear[[0, 5, 15, 16, 17, 18, 19]] = True
    embeddings = listed["embeddings"].clone()
    embeddings[5] = torch.nan
    return Faces(embeddings, names, {names[5]: "no face"}, unclear=unclear)


def test_ambiguous_images_are_left_out_as_by_fit_and_counted_by_group(listed, faces):
    other = Faces(listed["embeddings"], faces.names)
    result = evaluate(**listed | {"embeddings": {"old": other, "new": faces}}, **QUICK)
    assert result.detections["ambiguous"].to_list() == [0, 0, 0, 0, 1, 0, 0, 5]
    assert result.detections["failed"].to_list() == [0, 0, 0, 0, 0, 1, 0, 0]
    assert "ambiguous in 6 of 2,400 photos, most often in group D" in result.finding[-1]
    fitted = Baseline().fit(faces, listed["pairs"], listed["same"]).summary()
    assert result.support.pairs[0].tolist() == [fitted["impostor pairs"], fitted["genuine pairs"]]


def test_the_command_leaves_out_ambiguous_images(listed, faces, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "every_chart", lambda _: [])
    write_faces(faces, "faces.npz")
    images = pl.DataFrame({"image": faces.names, "group": listed["groups"]})
    images[:200].reverse().write_csv("images.csv")
    options = "--images images.csv --methods baseline --n-folds 2 --resamples 0"
    assert main(f"evaluate faces.npz {options} -o out".split()) == 0
    assert pl.read_csv("out/detections.csv")["ambiguous"].to_list() == [1, 0, 0, 5]
    assert pl.read_csv("out/operating_point.csv")["genuine_pairs"][0] == 37 * 10 + 2 * 6
    assert "Ambiguous main face" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_tied_scores_of_the_same_two_images_count_once(listed, scores, tmp_path):
    first, second = listed["pairs"][::26].numpy().T
    columns = {
        "same": scores.same[::26].numpy(),
        "s": (10 * scores.scores["s"][::26]).round().numpy(),
    }
    table = pl.DataFrame({"image1": first, "image2": second, **columns})
    swapped = table[:300].with_columns(image1="image2", image2="image1")
    pl.concat([table, swapped]).write_csv(tmp_path / "scores.csv")
    result = evaluate(read_scores(tmp_path / "scores.csv", similarity="s"), **QUICK)
    assert result.support.pairs[0].sum() == 800


def test_an_image_that_was_not_embedded_is_refused_with_a_remedy(
    faces, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_faces(faces, "faces.npz")
    pl.DataFrame({"image": [*faces.names[:200], "0/new.jpg"]}).write_csv("images.csv")
    assert main(["evaluate", "faces.npz", "--images", "images.csv", "-o", "out"]) == 1
    message = " ".join(capsys.readouterr().err.split())
    assert "'0/new.jpg' is not among" in message
    assert "embed that image too, or remove the row. To count it as a failure" in message
