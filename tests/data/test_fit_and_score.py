import csv
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch

from faircal_torch import CohortCal, Faces, FairCal, load
from faircal_torch.calibrators.pretrained import PUBLIC_DATA, list_starters
from faircal_torch.cli import main
from faircal_torch.core.origin import Origin
from faircal_torch.data import read_faces, write_faces
from faircal_torch.synthetic import synthetic_faces

PEOPLE, PHOTOS = 60, 4
NAMES = [f"P{person}/{photo}.jpg" for person in range(PEOPLE) for photo in range(PHOTOS)]
FAILED = 5
ORIGIN = Origin("toy", {"size": 8}, [1.0, 0.0])


def faircal(command):
    return main(
        [*command.split(), "--device", "cpu"] if "--device" not in command else command.split()
    )


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """Writes faces.npz and pairs.csv in the working folder, and returns the pairs' rows."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(PEOPLE, 1, 16)) + 0.7 * rng.normal(size=(PEOPLE, PHOTOS, 16))
    vectors = torch.tensor(vectors.reshape(-1, 16), dtype=torch.float32)
    vectors[FAILED] = torch.nan
    write_faces(Faces(vectors, NAMES, {NAMES[FAILED]: "no face found"}, ORIGIN), "faces.npz")
    rows = rng.permutation(np.stack(np.triu_indices(len(NAMES), 1), axis=1))
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Note", "image1", "image2", "same", "fold"])
        for k, (a, b) in enumerate(rows):
            writer.writerow([f"00{k}", NAMES[a], NAMES[b], a // PHOTOS == b // PHOTOS, k % 5 + 1])
    return torch.from_numpy(rows)


@pytest.fixture
def fitted(pairs, capsys):
    assert faircal("fit faces.npz --method faircal -o cal.safetensors") == 0
    capsys.readouterr()
    return load("cal.safetensors")


def test_fit_on_chosen_folds_equals_the_python_call(pairs, capsys):
    options = "--clusters 3 --map binning --bins 7 --shrinkage 0.5 --seed 2"
    assert faircal(f"fit faces.npz --pairs pairs.csv --folds 1-3,5 {options} -o cal.st") == 0
    faces, train = read_faces("faces.npz"), pairs[torch.arange(len(pairs)) % 5 != 3]
    expected = FairCal(3, map="binning", n_bins=7, shrinkage=0.5, seed=2)
    expected.fit(faces, train, train[:, 0] // PHOTOS == train[:, 1] // PHOTOS)
    got = load("cal.st")
    torch.testing.assert_close(
        got.score_pairs(faces, pairs), expected.score_pairs(faces, pairs), equal_nan=True
    )
    assert got.origin == ORIGIN
    out, err = capsys.readouterr()
    assert "clusters: 3" in out and "faiss ran on: cpu" in out and "genuine share" in out
    assert f"missing face: {int((train == FAILED).sum())}" in err and NAMES[FAILED] in err


def test_fit_no_pretrained_excludes_the_starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    starter = load(list_starters()["sface"])
    embeddings, identities, _ = synthetic_faces(n_people=30, photos=3, width=starter.width)
    names = [f"P{identity}/{row}.jpg" for row, identity in enumerate(identities.tolist())]
    write_faces(Faces(embeddings, names, origin=starter.origin), "faces.npz")
    assert faircal("fit faces.npz -o default.safetensors") == 0
    assert faircal("fit faces.npz --no-pretrained -o own.safetensors") == 0
    assert load("default.safetensors").summary()[PUBLIC_DATA] == "FairFace and LFW"
    cal = load("own.safetensors")
    assert isinstance(cal, CohortCal) and not cal.pretrained
    assert PUBLIC_DATA not in cal.summary()


@pytest.mark.parametrize("method", ["baseline", "faircal", "cohortcal"])
def test_fit_takes_people_from_folders(pairs, method):
    assert faircal(f"fit faces.npz --method {method} -o cal.safetensors") == 0
    summary = load("cal.safetensors").summary()
    assert (summary["method"], summary["people"]) == (method, PEOPLE)


def test_score_keeps_every_row_and_column(tmp_path, pairs, fitted, capsys, device):
    command = f"score cal.safetensors faces.npz --pairs pairs.csv -o out.csv --device {device}"
    assert faircal(command) == 0
    given, got = rows_of(tmp_path / "pairs.csv"), rows_of(tmp_path / "out.csv")
    assert list(got[0]) == [*given[0], "cosine", "probability", "log_odds"]
    assert [{key: row[key] for key in given[0]} for row in got] == given

    faces = read_faces("faces.npz")
    expected = {
        "cosine": torch.cosine_similarity(*faces.embeddings[pairs].unbind(1)),
        "probability": fitted.score_pairs(faces, pairs),
        "log_odds": fitted.score_pairs(faces, pairs, log_odds=True),
    }
    missing = (pairs == FAILED).any(dim=1).tolist()
    for column, values in expected.items():
        assert [row[column] == "" for row in got] == missing
        written = torch.tensor([float(row[column] or "nan") for row in got])
        torch.testing.assert_close(written, values, atol=1e-4, rtol=1e-4, equal_nan=True)
    out, err = capsys.readouterr()
    assert f"{sum(missing)}" in err and f"{NAMES[FAILED]}: no face found" in err
    assert f"{fitted.genuine_share:.4g}" in out
    assert str(fitted.check_shift(faces)) in out


def test_fit_ignores_the_guard_of_a_format_2_file(pairs):
    faces = read_faces("faces.npz")
    for name, guard in (("plain", None), ("guarded", torch.eye(17)[:1])):
        write_faces(replace(faces, guard=guard), f"{name}.npz")
        assert faircal(f"fit {name}.npz --method baseline -o cal.safetensors") == 0
        assert faircal(f"score cal.safetensors faces.npz --pairs pairs.csv -o {name}.csv") == 0
    assert "guard" not in load("cal.safetensors").state_dict()
    assert pl.read_csv("plain.csv").equals(pl.read_csv("guarded.csv"))


def test_a_prior_moves_probabilities_but_no_decision(fitted):
    command = "score cal.safetensors faces.npz --pairs pairs.csv --fpr 0.01"
    assert faircal(f"{command} -o a.parquet") == faircal(f"{command} --prior 0.5 -o b.parquet") == 0
    plain, even = pl.read_parquet("a.parquet"), pl.read_parquet("b.parquet")
    threshold = fitted.threshold(0.01, log_odds=True)
    assert plain["accept"].to_list() == (plain["log_odds"] >= threshold).fill_null(False).to_list()
    assert plain["accept"].equals(even["accept"])
    assert 0.005 < plain.filter(same="False")["accept"].mean() < 0.02
    shift = np.log((1 - fitted.genuine_share) / fitted.genuine_share)
    np.testing.assert_allclose(
        (even["log_odds"] - plain["log_odds"]).drop_nulls(), shift, atol=1e-4
    )


def test_scoring_scores_again_keeps_the_old_columns(tmp_path, fitted):
    assert faircal("score cal.safetensors faces.npz --pairs pairs.csv --fpr 0.1 -o a.csv") == 0
    assert faircal("score cal.safetensors faces.npz --pairs a.csv --folds 2 -o b.csv") == 0
    old, new = rows_of(tmp_path / "a.csv")[1::5], rows_of(tmp_path / "b.csv")
    assert [row["input_probability"] for row in new] == [row["probability"] for row in old]
    assert "accept" not in new[0] and "input_accept" in new[0]


def test_score_needs_no_labels_and_a_marked_row_is_never_accepted(tmp_path, fitted):
    vectors = np.ones((3, 16))
    vectors[2] = np.nan  # in no pair
    np.savez("own.npz", embeddings=vectors, names=["a", "b", "c"], failed_names=["b"])
    (tmp_path / "own.csv").write_text("image1,image2,same\na,a,?\na,b,\n")
    assert faircal("score cal.safetensors own.npz --pairs own.csv --fpr 0.1 -o out.csv") == 0
    assert [row["accept"] for row in rows_of(tmp_path / "out.csv")] == ["1", "0"]
    (tmp_path / "own.csv").write_text("image1,image2\nb,b\n")
    assert faircal("score cal.safetensors own.npz --pairs own.csv --fpr 0.1 -o out.csv") == 0
    assert [row["accept"] for row in rows_of(tmp_path / "out.csv")] == ["0"]


SCORE = "score cal.safetensors"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{SCORE} faces.npz --pairs unknown.csv -o out", "line 3: image2 'P1/9.jpg' is not among"),
        (f"{SCORE} other.npz --pairs pairs.csv -o out", "its weights differ"),
        (f"{SCORE} narrow.npz --pairs pairs.csv -o out", "width 3"),
        (f"{SCORE} zero.npz --pairs pairs.csv -o out", "is a zero vector"),
        (f"{SCORE} nan.npz --pairs pairs.csv -o out", f"{NAMES[FAILED]!r} is NaN"),
        (f"{SCORE} absent.npz --pairs pairs.csv -o out", "No such file"),
        (f"{SCORE} faces.npz --pairs pairs.csv --fpr 1e-9 -o out", "pairs"),
        (f"{SCORE} faces.npz --pairs pairs.csv --prior 2 -o out", "prior must be"),
        (f"{SCORE} faces.npz --pairs pairs.csv -o ./pairs.csv", "also an input"),
        (f"{SCORE} faces.npz --pairs pairs.csv -o cal.safetensors", "also an input"),
        (f"{SCORE} faces.npz --pairs pairs.csv -o .", "must be a file"),
        (f"{SCORE} faces.npz --pairs pairs.csv -o unknown.csv", "is not a table of scores"),
        (f"{SCORE} faces.npz --pairs pairs.csv -o nan.names.txt", "names of an embeddings file"),
        ("fit faces.npz -o faces.npz", "also an input"),
        (f"{SCORE} faces.npz --pairs pairs.csv -o out.xlsx", "cannot write .xlsx"),
        ("fit faces.npz --seed -1 -o out", "seed must be"),
        ("fit faces.npz --folds 1 -o out", "need --pairs"),
        ("fit faces.npz --pairs unlabelled.csv -o out", "does not say which pairs are genuine"),
        ("fit faces.npz --pairs pairs.csv --folds 4-6 -o out", "has [1, 2, 3, 4, 5]"),
        ("fit faces.npz --method baseline --clusters 3 -o out", "--clusters does not apply"),
        ("fit faces.npz --clusters 3 --no-pretrained -o out", "--no-pretrained does not apply"),
    ],
)
def test_bad_input_gets_a_message_and_changes_nothing(tmp_path, fitted, capsys, command, message):
    vectors = read_faces("faces.npz").embeddings
    other = Origin("other", ORIGIN.preprocess, [0.0, 1.0])
    write_faces(Faces(vectors.nan_to_num(1), NAMES, origin=other), "other.npz")
    np.savez("narrow.npz", embeddings=vectors[:, :3].nan_to_num(1), names=NAMES)
    np.savez("zero.npz", embeddings=vectors.nan_to_num(0), names=NAMES)
    np.savez("nan.npz", embeddings=vectors, names=NAMES)
    (tmp_path / "unlabelled.csv").write_text("image1,image2\nP0/0.jpg,P1/0.jpg\n")
    (tmp_path / "unknown.csv").write_text("image1,image2\n\nP0/0.jpg,P1/9.jpg\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert faircal(command) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("output", ["a.csv", "a.tsv.gz", "a.parquet"])
def test_score_replaces_its_own_output(fitted, output):
    command = f"{SCORE} faces.npz --pairs pairs.csv --folds 1 -o {output}"
    assert faircal(command) == faircal(f"{command} --fpr 0.1") == faircal(command) == 0


def test_sigterm_leaves_nothing_behind(tmp_path, fitted, monkeypatch):
    before = set(tmp_path.iterdir())
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert faircal(f"{SCORE} faces.npz --pairs pairs.csv -o out.csv") == 143
    assert set(tmp_path.iterdir()) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_small_score_imports_nothing_heavy(tmp_path, fitted):
    (tmp_path / "few.csv").write_text("image1,image2\nP0/0.jpg,P1/0.jpg\n")
    arguments = f"{SCORE} faces.npz --pairs few.csv -o out.csv --device cpu".split()
    heavy = {"faiss", "numba", "onnxruntime", "scipy", "matplotlib", "torchvision", "torch._dynamo"}
    program = (
        f"import sys; from faircal_torch.cli import main; assert main({arguments}) == 0; "
        f"print(sorted({heavy} & sys.modules.keys()))"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert run.stdout.splitlines()[-1] == "[]"
