import hashlib
import json
import re
from base64 import b64decode
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
import torch

from faircal_torch import Baseline, FairCal, InputError, evaluate
from faircal_torch.calibrators import METHODS
from faircal_torch.cli import main
from faircal_torch.evaluation.counts import Counts
from faircal_torch.evaluation.evaluation import FILES
from faircal_torch.evaluation.report import charts, curves, page

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def test_the_report_stands_alone_and_keeps_labels_as_text(listed, tmp_path):
    names = {"A": "<b>Ann & Bo</b>", "B": "=1+1", "C": r"[_$5 to $^ \input{x}", "D": "女性"}
    groups = [names[group] for group in listed["groups"]]
    found = evaluate(**listed | {"groups": groups}, methods="gst")
    report = found.save(tmp_path)
    written = {path for path in tmp_path.rglob("*") if path.is_file()}
    kinds = {path: kind for name, kind in FILES.items() for path in tmp_path.glob(name)}
    assert written == kinds.keys()
    assert [path for path, kind in kinds.items() if not kind.includes(path)] == []

    text = _without_pictures(report)
    assert not re.search(r"<b>|<script|<link|https?:|src=", text)
    assert "&lt;b&gt;Ann &amp; Bo" in text
    assert "too few impostor pairs" in text
    assert text.index("False rejects, %") < text.index("<h2>") < text.index("<img")
    pictures = re.findall(r'base64,([^"]+)', report.read_text(encoding="utf-8"))
    files = {path.stem: path.read_bytes() for path in tmp_path.glob("charts/*.svg")}
    assert set(map(b64decode, pictures)) == set(files.values())
    del files["det-methods"]
    assert len(files) == 10
    for chart in files.values():
        assert set(names.values()) <= set(ElementTree.fromstring(chart).itertext())
    assert "'=1+1" in pl.read_csv(tmp_path / "groups.csv")["group"]
    latex = (tmp_path / "tables/operating-point-gst.tex").read_text(encoding="utf-8")
    assert r"{[}\_\$5 to \$\^{} \textbackslash{}input\{x\} &" in latex
    assert {line.replace(r"\&", "").count("&") for line in latex.splitlines()} == {0, 3}


def test_the_labels_of_a_det_chart_do_not_overlap():
    rng = np.random.default_rng(0)
    same = rng.random(5000) < 0.5
    counts = Counts.exact(scores := rng.normal(size=5000) + 3 * same, same, scores)
    counts.counts *= 1e5
    series, axes = curves.Series("", "k", "-", [counts]), charts._panel([])
    curves.det(axes, series, [series], 1e-4)
    axes.figure.draw_without_rendering()
    for labels in (axes.get_xticklabels(), axes.get_yticklabels()):
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) >= 4
        assert not any(one.overlaps(other) for one, other in pairwise(boxes))


def test_a_report_without_intervals_groups_or_pairs_shows_no_nan(listed, tmp_path):
    few = {key: listed[key][:300] for key in ("pairs", "same", "folds")}
    for change in (few, {"groups": None, "resamples": 0}):
        found = evaluate(**listed | change)
        assert not re.search(r"\bnan\b", str(found) + _without_pictures(found.save(tmp_path)))


@pytest.fixture
def files(listed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = np.array([f"{person}/{row}.jpg" for row, person in enumerate(listed["identities"])])
    np.savez("faces.npz", embeddings=listed["embeddings"].numpy(), names=names)
    first, second = listed["pairs"].numpy().T
    groups = np.array(listed["groups"])
    columns = {"image1": names[first], "image2": names[second], "site": groups[first]}
    columns |= {"same": listed["same"].numpy(), "fold": listed["folds"].numpy()}
    pl.DataFrame(columns).write_csv("pairs.csv")
    rows = np.arange(len(names))
    photos = {"image": names, "site": groups, "age": rows // 20 % 2, "card": rows % 5 < 2}
    pl.DataFrame(photos)[:600].write_csv("groups.csv")


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing is most of a report's time."""
    monkeypatch.setattr(page, "every_chart", lambda _: [])


def test_the_command_passes_its_settings_on_and_records_them(files, no_charts, listed, capsys):
    options = "--group site --clusters 6 --shrinkage 0 --map binning --bins 12 --seed 3"
    options += " --methods faircal --fpr 0.02"
    assert main(f"evaluate faces.npz --pairs pairs.csv {options} -o out".split()) == 0
    settings = {"clusters": 6, "shrinkage": 0, "map": "binning", "n_bins": 12, "seed": 3}
    expected, written = (
        evaluate(**listed, **settings, methods="faircal").metrics,
        pl.read_csv("out/metrics.csv"),
    )
    for column in ("auroc", "fpr_aad@1%", "ece_mean"):
        assert written[column].to_list() == pytest.approx(expected[column].to_list())
    assert f"{expected['auroc'][1]:.2f}" in capsys.readouterr().out
    record = json.loads(Path("out/provenance.json").read_text())
    assert record["settings"].items() >= {"fpr": 0.02, "seed": 3, "map": "binning"}.items()
    assert "n_clusters=6" in record["methods"]["faircal"]
    assert record["versions"]["torch"] in torch.__version__
    assert datetime.now(UTC) - datetime.fromisoformat(record["date"]) < timedelta(hours=1)
    for name in ("faces.npz", "pairs.csv"):
        assert record["sha256"][name] == hashlib.sha256(Path(name).read_bytes()).hexdigest()
        assert record["sha256"][name] in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    "table",
    [
        "--pairs pairs.csv --group site",
        "--images groups.csv --group site --group age --reference card --n-folds 2",
    ],
)
def test_the_command_compares_files_whose_rows_are_in_another_order(files, no_charts, table):
    np.savez("twin.npz", **{name: values[::-1] for name, values in np.load("faces.npz").items()})
    assert main(f"evaluate faces.npz twin.npz {table} --methods baseline -o out".split()) == 0
    changes = pl.read_csv("out/model_changes.csv", infer_schema_length=None)
    assert changes["difference"].abs().max() == 0
    if "--images" in table:
        assert set(changes["attribute"]) == {None, "site", "age", "site & age"}
        assert pl.read_csv("out/operating_point.csv")["genuine_pairs"][0] == 120 * 2 * 3


def test_the_command_audits_a_saved_calibrator_on_all_pairs(files, no_charts, listed, tmp_path):
    FairCal().fit(listed["embeddings"], listed["pairs"], listed["same"]).save("cal.safetensors")
    options = "--images groups.csv --group site --calibrator cal.safetensors --n-folds 2"
    assert main(f"evaluate faces.npz {options} -o out".split()) == 0
    assert pl.read_csv("out/metrics.csv")["method"].to_list() == ["baseline", "saved"]
    assert "False matches between groups" in _without_pictures(tmp_path / "out/report.html")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o out", "give either --pairs"),
        ("--images groups.csv -o .", "groups.csv is also an input"),
        ("--images groups.csv -o pairs.csv", "must be a folder"),
        ("--pairs pairs.csv --methods oracle -o out", "--group COLUMN"),
        ("--scores pairs.csv -o out", "either embeddings files or --scores"),
        ("--pairs pairs.csv --distance l2 -o out", "go with --scores"),
        ("--pairs pairs.csv --reference card -o out", "goes with --images"),
        ("--pairs pairs.csv --group age -o out", "'age'"),
    ],
)
def test_the_command_explains_bad_input(files, capsys, options, message):
    assert main(f"evaluate faces.npz {options}".split()) == 1
    assert message in capsys.readouterr().err


def test_a_report_replaces_only_a_report_and_appears_whole(
    result, no_charts, tmp_path, monkeypatch
):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    (tmp_path / "groups.csv").write_text("image,group\na.jpg,x\n")
    with pytest.raises(InputError, match=r"groups\.csv exists and is not"):
        result.save(tmp_path)
    (tmp_path / "groups.csv").rename(tmp_path / "mine.csv")
    result.save(tmp_path)
    result.save(tmp_path)
    before = contents()
    assert tmp_path / "mine.csv" in before

    monkeypatch.setattr(result, "title", "Another")
    monkeypatch.setattr(type(result), "false_matches", property(lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        result.save(tmp_path)
    assert contents() == before


def test_the_demo_says_that_it_is_synthetic(no_charts, tmp_path, capsys):
    assert main(["demo", "-o", str(tmp_path)]) == 0
    for text in (capsys.readouterr().out, _without_pictures(tmp_path / "report.html")):
        assert "synthetic" in text
        assert "CohortCal narrows" in text


def test_the_report_names_the_public_data_that_a_method_has_seen(listed, no_charts, tmp_path):
    class Pretrained(Baseline):
        def summary(self):
            return super().summary() | {"public data": "FairFace and LFW"}

    del METHODS["pretrained"]
    saved = Pretrained().fit(listed["embeddings"], listed["pairs"], listed["same"])
    result = evaluate(**listed, methods=[Pretrained()], calibrator=saved, resamples=0)
    for text in (" ".join(str(result).split()), _without_pictures(result.save(tmp_path))):
        assert text.count("has seen public data") == 2
        assert (
            "Saved Pretrained has seen public data: FairFace and LFW. Its figures are opt" in text
        )
    record = json.loads((tmp_path / "provenance.json").read_text())
    assert record["public_data"] == dict.fromkeys(["pretrained", "saved"], "FairFace and LFW")


def _without_pictures(report):
    return re.sub(r'src="data:[^"]+"', "", report.read_text(encoding="utf-8"))
