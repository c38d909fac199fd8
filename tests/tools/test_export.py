"""ONNX and `torch.export` give the module's answers at any batch size."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.inputs import create_degraded_copies
from faircal_torch import (
    Backbone,
    Baseline,
    CohortCal,
    Faces,
    FaceVerifier,
    FairCal,
    InputError,
    embed,
    export_onnx,
    load,
)
from faircal_torch.cli import main
from faircal_torch.faces import open_session
from faircal_torch.synthetic import synthetic_faces

RELEASED = Path(__file__).parents[1] / "fixtures" / "cohortcal-v1.safetensors"


@pytest.fixture(scope="module")
def faces():
    return synthetic_faces(n_people=300, photos=3, width=24)


@pytest.mark.parametrize(
    "cal",
    [Baseline(), FairCal(8, shrinkage=0), FairCal(8, map="binning", shrinkage=0.3), CohortCal()],
    ids=repr,
)
def test_calibrator(cal, faces, tmp_path):
    table = faces.embeddings
    copies = create_degraded_copies(table[300:], 200)
    known = Faces(table[300:], [str(row) for row in range(600)], degraded=copies)
    cal.fit(known, identities=faces.identities[300:], groups=faces.groups[300:])
    cal.save(tmp_path / "cal.safetensors")
    options = ["-o", str(tmp_path / "cal.onnx"), "--fpr", "0.01", "--prior", "0.2"]
    assert main(["export", str(tmp_path / "cal.safetensors"), *options]) == 0
    session = open_session(tmp_path / "cal.onnx")
    record = json.loads(session.get_modelmeta().custom_metadata_map["faircal"])
    assert (record["method"], record["prior"]) == (cal.method, 0.2)
    assert b"faircal_torch" not in (tmp_path / "cal.onnx").read_bytes()  # no paths of this machine

    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        cal, (table[:4], table[4:8].clone()), dynamic_shapes=(batch, batch)
    )
    for count in (1, 299):
        z1, z2 = 3 * table[:count], table[1 : count + 1].clone()
        z2[-1] = -z1[-1]  # the lowest log-odds that there are
        probability, log_odds, accept = session.run(None, {"z1": z1.numpy(), "z2": z2.numpy()})
        np.testing.assert_allclose(probability, cal(z1, z2, prior=0.2), atol=1e-4)
        expected = cal(z1, z2, log_odds=True, prior=0.2)
        np.testing.assert_allclose(log_odds, expected, atol=1e-4, rtol=1e-4)
        np.testing.assert_array_equal(
            accept, expected >= cal.threshold(0.01, log_odds=True, prior=0.2)
        )
        torch.testing.assert_close(program.module()(z1, z2), cal(z1, z2))

    bad = np.stack([np.full(24, np.nan, np.float32), np.zeros(24, np.float32)])
    probability, _, accept = session.run(None, {"z1": bad, "z2": table[:2].numpy()})
    assert np.isnan(probability).all()
    assert not accept.any()


def check_verifier(path, verifier, crops):
    session = open_session(path)
    for count in (1, 5):
        first, second = crops[:count], crops[1 : count + 1]
        found, _ = session.run(None, {"images1": first.numpy(), "images2": second.numpy()})
        np.testing.assert_allclose(found, verifier(first, second), atol=1e-4)


def smooth_crops(size):
    coarse = torch.rand(20, 1, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    noisy = coarse + torch.rand(20, 3, 3, 5, 5, generator=torch.Generator().manual_seed(1))
    return nn.functional.interpolate(noisy.flatten(0, 1) * 127, size, mode="bilinear").round()


def test_own_module_with_its_calibrator(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.Tanh(), nn.Flatten(), nn.Linear(64, 12))
    backbone = Backbone(model, preprocess="arcface", size=32, precision="float32")
    crops = smooth_crops(32)
    cal = FairCal().fit(embed(backbone, crops, detect=False), identities=torch.arange(60) // 3)
    verifier = FaceVerifier(backbone, cal, detect=False)
    export_onnx(verifier, tmp_path / "both.onnx")
    check_verifier(tmp_path / "both.onnx", verifier, crops)


def test_sface_with_its_calibrator(weights, tmp_path):
    backbone, crops = Backbone("sface", weights=weights, precision="float32"), smooth_crops(112)
    cal = FairCal().fit(embed(backbone, crops, detect=False), identities=torch.arange(60) // 3)
    cal.save(tmp_path / "cal.safetensors")
    options = ["-o", str(tmp_path / "both.onnx"), "--weights", str(weights)]
    assert main(["export", str(tmp_path / "cal.safetensors"), *options]) == 0
    check_verifier(tmp_path / "both.onnx", FaceVerifier(backbone, cal, detect=False), crops)


def test_preprocessing_with_no_model_is_refused(tmp_path, capsys):
    assert main(["export", str(RELEASED), "-o", str(tmp_path / "cal.onnx"), "--size", "112"]) == 1
    assert "name it with --backbone" in capsys.readouterr().err


def test_a_released_calibrator_exports_and_replaces_only_an_export(tmp_path):
    path, output = str(RELEASED), tmp_path / "cal.onnx"
    output.write_bytes(b"my own model")
    assert main(["export", path, "-o", str(output)]) == 1
    assert output.read_bytes() == b"my own model"
    output.unlink()
    assert [main(["export", path, "-o", str(output)]) for _ in range(2)] == [0, 0]
    assert output.stat().st_mode & 0o077 == 0
    cal = load(path)
    z1, z2 = torch.randn(2, 9, cal.width, generator=torch.Generator().manual_seed(0))
    probability, _ = open_session(output).run(None, {"z1": z1.numpy(), "z2": z2.numpy()})
    np.testing.assert_allclose(probability, cal(z1, z2), atol=1e-4)


def test_a_bad_prior_is_named(tmp_path):
    with pytest.raises(InputError, match="prior"):
        export_onnx(load(RELEASED), tmp_path / "cal.onnx", prior=0)


def test_export_onnx_keeps_a_file_of_another_format(faces, tmp_path):
    cal = Baseline().fit(faces.embeddings, identities=faces.identities)
    cal.save(path := tmp_path / "cal.safetensors")
    saved = path.read_bytes()
    with pytest.raises(InputError, match="was kept"):
        export_onnx(cal, path)
    assert path.read_bytes() == saved
