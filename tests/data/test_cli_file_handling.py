"""Non-UTF-8 names, warnings and number formats, through the commands."""

import csv
import io
import sys

import pytest

from faircal_torch import Baseline, Faces, write_faces
from faircal_torch.cli import main
from faircal_torch.data import write_table
from faircal_torch.synthetic import synthetic_faces


@pytest.fixture(autouse=True)
def calibrator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    embeddings, identities, _ = synthetic_faces(n_people=200, photos=3, width=128)
    Baseline().fit(embeddings, identities=identities).save("cal.safetensors")
    write_faces(Faces(embeddings[:2], ["a", "b"]), "faces.npz")


def test_search_writes_non_utf8_names(cases, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8", "strict"))
    faces_path, output_path = str(cases / "exports/latin1-name.npz"), "caf\udce9.csv"
    assert main(["search", "cal.safetensors", faces_path, "-o", output_path]) == 0
    with open(output_path, encoding="utf-8") as file:  # noqa: PTH123
        rows = list(csv.DictReader(file))
    assert len(rows) == 2
    assert any("\\udc" in row["image1"] + row["image2"] for row in rows)


def test_score_prints_inferred_columns_as_one_line(tmp_path, capsys):
    (tmp_path / "pairs.csv").write_text("left,right\na,b")
    assert main(["score", "cal.safetensors", "faces.npz", "--pairs=pairs.csv", "-o=out.csv"]) == 0
    assert "faircal: warning: pairs.csv: took left as image1" in capsys.readouterr().err


def test_evaluate_passes_decimal_to_the_reader(tmp_path, capsys):
    (tmp_path / "scores.csv").write_text("same;s\n1;0.5\n0;0.25")
    assert main(["evaluate", "--scores=scores.csv", "--similarity=s", "--decimal=,", "-o=out"]) == 1
    assert "must be a number such as 1234,5" in capsys.readouterr().err


def test_evaluate_reports_non_utf8_file_names(tmp_path):
    embeddings, identities, _ = synthetic_faces(n_people=40, photos=3, width=16)
    names = [f"J\udcf6rn{identity}/{row}.jpg" for row, identity in enumerate(identities.tolist())]
    write_faces(Faces(embeddings, names, {names[0]: "no face"}), "caf\udce9.npz")
    write_table({"image": names}, "caf\udce9.csv")
    options = ["--images=caf\udce9.csv", "--methods=baseline", "--resamples=0", "-o=report"]
    assert main(["evaluate", "caf\udce9.npz", *options]) == 0
    assert r"caf\udce9.npz" in (tmp_path / "report/report.html").read_text(encoding="utf-8")
