"""Files that release 0.2.1 wrote give the results that it recorded in `expected.json`.

All hold synthetic data, except for the copy of that release's SFace starter. Every calibrator has a
guard, and rows 6 to 9 of the recorded inputs lie beyond its planes. Never regenerate these files.
"""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from safetensors import safe_open

from faircal_torch import Faces, Gallery, InputError, export_onnx, load, read_faces, write_faces

FIXTURES = Path(__file__).parent / "fixtures" / "format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))
PAIRS = torch.tensor(EXPECTED["pairs"])
OPTIONAL_ARRAYS = ("face_counts", "boxes", "turns", "unclear", "guard")


def get_inputs(width):
    return torch.tensor(EXPECTED["inputs"][str(width)])


def assert_close(actual, expected, tolerance):
    actual, expected = torch.as_tensor(actual).cpu().double(), torch.tensor(expected).double()
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def read_tensors(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


@pytest.fixture(params=["released", "saved again"])
def open_file(request, tmp_path):
    """A function that loads a fixture, either directly or through a copy that this code saved."""

    def load_fixture(name, load_file, device="cpu"):
        path = FIXTURES / f"{name}.safetensors"
        if request.param == "saved again":
            load_file(path).save(path := tmp_path / path.name)
        return load_file(path, device)

    return load_fixture


@pytest.mark.parametrize("name", EXPECTED["calibrators"])
def test_calibrator_scores(name, open_file, device):
    cal, expected = open_file(name, load, device), EXPECTED["calibrators"][name]
    inputs = get_inputs(cal.width)
    z1, z2 = inputs[PAIRS.T]
    assert_close(cal(z1, z2), expected["forward"], 1e-4)
    assert_close(cal(z1, z2, log_odds=True, prior=0.3), expected["forward_with_prior"], 1e-3)
    assert_close(cal.score_pairs(inputs, PAIRS, log_odds=True), expected["score_pairs"], 1e-3)
    assert_close(cal.score_matrix(inputs, inputs, log_odds=True), expected["score_matrix"], 1e-3)


@pytest.mark.parametrize("name", EXPECTED["calibrators"])
def test_calibrator_thresholds_and_summary(name, open_file):
    cal, expected = open_file(name, load), EXPECTED["calibrators"][name]
    thresholds = {fpr: cal.threshold(float(fpr), log_odds=True) for fpr in expected["thresholds"]}
    assert thresholds == pytest.approx(expected["thresholds"], abs=1e-6)
    assert cal.threshold(0.01) == pytest.approx(expected["threshold_probability"], abs=1e-6)
    with_prior = cal.threshold(0.01, log_odds=True, prior=0.3)
    assert with_prior == pytest.approx(expected["threshold_with_prior"], abs=1e-6)
    summary = cal.summary()
    assert {key: summary[key] for key in expected["summary"]} == expected["summary"]
    assert (cal.width, cal.genuine_share) == (summary["width"], summary["genuine share"])
    assert cal.origin.backbone == summary["backbone"]


@pytest.mark.parametrize("name", EXPECTED["calibrators"])
def test_calibrator_save_keeps_every_tensor_and_setting(name, tmp_path):
    released, saved = FIXTURES / f"{name}.safetensors", tmp_path / "saved.safetensors"
    load(released).save(saved)
    expected, actual = read_tensors(released), read_tensors(saved)
    old, new = (json.loads(bytes(x.pop("_extra_state").tolist())) for x in (expected, actual))
    assert "guard" in expected
    torch.testing.assert_close({key: actual[key] for key in expected}, expected, rtol=0, atol=0)
    assert new["method"] == old["method"]
    for section in ("settings", "facts", "origin"):
        assert {key: new[section][key] for key in old[section]} == old[section]


def test_export_onnx_of_guarded_calibrator(tmp_path):
    expected = EXPECTED["calibrators"]["cohortcal"]
    export_onnx(load(FIXTURES / "cohortcal.safetensors"), tmp_path / "cal.onnx", fpr=0.01)
    session = InferenceSession(tmp_path / "cal.onnx", providers=["CPUExecutionProvider"])
    z1, z2 = get_inputs(32)[PAIRS.T].numpy()
    probability, log_odds, accept = session.run(
        ["probability", "log_odds", "accept"], {"z1": z1, "z2": z2}
    )
    assert_close(probability, expected["forward"], 1e-4)
    assert_close(log_odds, expected["score_pairs"], 1e-3)
    assert accept.tolist() == [x >= expected["thresholds"]["0.01"] for x in expected["score_pairs"]]
    assert json.loads(session.get_modelmeta().custom_metadata_map["faircal"])


def test_gallery_results(open_file, device):
    gallery, expected = open_file("gallery", Gallery.load, device), EXPECTED["gallery"]
    assert gallery.names == expected["names"]
    hits = gallery.search(get_inputs(32), k=3)
    assert (hits.rows.tolist(), hits.names) == (expected["hits"]["rows"], expected["hits"]["names"])
    assert_close(hits.log_odds, expected["hits"]["log_odds"], 1e-3)
    duplicates = gallery.duplicates()
    assert [list(pair) for pair in duplicates.names] == expected["duplicates"]["names"]
    assert_close(duplicates.log_odds, expected["duplicates"]["log_odds"], 1e-3)
    assert gallery.threshold(0.3, log_odds=True) == pytest.approx(expected["threshold"], abs=1e-3)


def test_gallery_identities_name_counter_and_backbone(open_file):
    gallery = open_file("gallery", Gallery.load)
    gallery.remove(identities=["person 601"])
    assert set(EXPECTED["gallery"]["names"]) - set(gallery.names) == {"601/2.jpg", "601/3.jpg"}
    gallery.add(get_inputs(32)[:1])
    assert gallery.names[-1] == "85"
    with pytest.raises(InputError, match="backbone"):
        gallery.search(read_faces(FIXTURES / "embeddings.npz"))


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_read_faces_returns_every_array(is_saved_again, tmp_path):
    path = FIXTURES / "embeddings.npz"
    with np.load(path) as archive:
        arrays = dict(archive)
    if is_saved_again:
        write_faces(read_faces(path), path := tmp_path / path.name)
        with np.load(path) as archive:
            assert set(archive) >= arrays.keys() - {"digests", "setup"}
    faces, expected = read_faces(path), EXPECTED["embeddings"]
    assert isinstance(faces, Faces)
    assert (faces.names, faces.failed) == (expected["names"], expected["failed"])
    assert faces.origin.backbone == expected["backbone"]
    assert asdict(faces.origin).items() >= json.loads(arrays["origin"].item()).items()
    for name in ("embeddings", *OPTIONAL_ARRAYS):
        np.testing.assert_array_equal(getattr(faces, name).numpy(), arrays[name], strict=True)
