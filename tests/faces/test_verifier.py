"""FaceVerifier and `faircal verify`."""

import copy
import json
import re

import pytest
import torch
from PIL import Image

from faircal_torch import Backbone, Faces, FaceVerifier, FairCal, InputError, embed
from faircal_torch.cli import main
from faircal_torch.verifier import load_starter


@pytest.fixture(scope="module")
def cal(sface, paths):
    people = paths[100:250]
    return FairCal().fit(embed(sface, people), identities=[path.parent for path in people])


@pytest.fixture
def tiny_cal(tiny):
    generator = torch.Generator().manual_seed(0)
    people = torch.arange(300) // 5
    z = torch.randn(60, 16, generator=generator)[people] + torch.randn(300, 16, generator=generator)
    faces = Faces(z, [str(row) for row in range(300)], origin=tiny.origin)
    return FairCal(n_clusters=3).fit(faces, identities=people)


def test_photos_to_probabilities(sface, cal, paths, device):
    verifier = FaceVerifier(sface, cal)
    verifier = verifier if device.type == "cpu" else copy.deepcopy(verifier).to(device)
    first, second = [paths[0]] * 4, [paths[1], paths[5], Image.new("RGB", (99, 99)), b"broken"]
    probability = verifier(first, second)
    assert probability.device.type == device.type
    assert probability[0] > 0.99
    assert probability[1] < 0.01
    assert probability[2:].isnan().all()
    assert verifier(paths[0], paths[1]).tolist() == pytest.approx(probability[:1].tolist())

    options = {"log_odds": True, "prior": 0.001}
    faces = embed(verifier.backbone, [paths[0], paths[5]])
    expected = cal.score_pairs(faces, [[0, 1]], **options)
    assert verifier(first, second, **options)[1].item() == pytest.approx(expected.item(), abs=1e-3)
    with pytest.raises(InputError, match="must match"):
        verifier(first, second[:3])
    with pytest.raises(InputError, match=r"mistyped\.jpg does not exist"):
        verifier([paths[0]], ["mistyped.jpg"])


def test_a_calibrator_of_another_backbone_is_refused(tiny, tiny_cal, make_module, crops):
    other = Backbone(make_module(1), preprocess="arcface")
    with pytest.raises(InputError, match="weights differ"):
        FaceVerifier(other, tiny_cal)
    with pytest.raises(InputError, match="channels bgr"):
        FaceVerifier(Backbone(make_module(), preprocess="arcface", channels="bgr"), tiny_cal)
    verifier = FaceVerifier(tiny, tiny_cal, detect=False)
    tiny.load_state_dict(other.state_dict())
    with pytest.raises(InputError, match="weights differ"):
        verifier(crops, crops)
    unknown = FairCal().fit(torch.randn(100, 8), identities=torch.arange(100) // 5)
    with pytest.raises(InputError, match="8-d"):
        FaceVerifier(tiny, unknown)


def test_ready_crops_export_compile_and_have_gradients(tiny, tiny_cal, crops, device):
    verifier = FaceVerifier(tiny, tiny_cal, detect=False).to(device)
    a, b = crops.to(device), crops.roll(1, 0).to(device)
    expected = verifier(a, b)
    tolerance = {"rtol": 0, "atol": 1e-4 if device.type == "cpu" else 1e-2}
    torch.testing.assert_close(verifier(list(a), list(b)), expected, **tolerance)

    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(verifier, (a[:3], b[:3]), dynamic_shapes=(batch, batch)).module()
    torch.testing.assert_close(exported(a, b), expected, **tolerance)
    torch.testing.assert_close(exported(a[:1], b[:1]), expected[:1], **tolerance)
    compiled = torch.compile(verifier, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(a, b), expected, **tolerance)

    verifier(a.requires_grad_(), b, log_odds=True).sum().backward()
    assert a.grad.abs().sum() > 0


@pytest.mark.filterwarnings("error:Dynamo detected a call")  # to the detector's cached functions
def test_compiling_passes_over_detection_and_onnxruntime(sface, cal, paths, crops):
    for detect, first, second in [(True, paths[:2], paths[4:6]), (False, crops, crops.flip(0))]:
        verifier = FaceVerifier(sface, cal, detect=detect)
        compiled = torch.compile(verifier, backend="eager")
        torch.testing.assert_close(compiled(first, second), verifier(first, second))
        with pytest.raises(InputError, match=r"torch\.export"):
            torch.export.export(verifier, (crops, crops))


@pytest.fixture
def verify(cal, weights, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cal.save(tmp_path / "cal.safetensors")

    def verify(*arguments, fpr=0.01):
        rate_options = [] if fpr is None else ["--fpr", fpr]  # a later --fpr overrides it
        command = ["verify", "cal.safetensors", *rate_options, *arguments, "--weights", weights]
        return main([str(part) for part in command]), *capsys.readouterr()

    return verify


def test_verify_decides_on_log_odds(verify, cal, paths):
    status, out, _ = verify(paths[0], paths[1], "--fpr", "0.01")
    assert status == 0
    assert "decision     accept, at a false positive rate of 0.01\n" in out
    status, out, _ = verify(paths[0], paths[5])
    assert status == 1
    assert "decision     reject" in out

    plain = json.loads(verify(paths[0], paths[1], "--json")[1])
    rare = json.loads(verify(paths[0], paths[1], "--json", "--prior", "1e-300")[1])
    assert plain["prior"] == cal.genuine_share
    assert plain["threshold"] == cal.threshold(plain["fpr"], log_odds=True)
    assert plain["probability"] > 0.99
    assert rare["probability"] < 1e-9
    assert rare["accept"]
    assert rare["stranger_rate"] == plain["stranger_rate"] <= plain["fpr"]


def test_verify_exits_2_when_default_fpr_is_unsupported(verify, paths):
    status, out, err = verify(paths[0], paths[1], fpr=None)
    assert (status, out) == (2, "")
    assert "fpr=0.0001" in err
    lowest_rate = float(re.search(r"--fpr (\S+)", err)[1])
    assert verify(paths[0], paths[1], fpr=lowest_rate)[0] == 0
    assert verify(paths[0], paths[1], fpr=0.98 * lowest_rate)[0] == 2


def test_the_stranger_rate_is_where_the_decision_turns(verify, cal, paths):
    result = json.loads(verify(paths[0], paths[10], "--json")[1])
    rate = result["stranger_rate"]
    assert cal.threshold(rate, log_odds=True) <= result["log_odds"]
    assert cal.threshold(rate * 0.98, log_odds=True) > result["log_odds"]


@pytest.mark.parametrize("name", ["sface", "facenet-webface"])
def test_verify_needs_no_calibrator(name, paths, weights, tmp_path, capsys):
    Image.open(paths[1]).rotate(90).save(turned := tmp_path / "turned.png")
    options = ["--weights", str(weights)] + ["--backbone", name] * (name != "sface")
    assert main(["verify", str(paths[0]), str(turned), *options]) == 0
    out = capsys.readouterr().out
    for words in ("rate of 0.0001\n", "turned by 270", "LFW", "faircal adapt"):
        assert words in out


def test_starters_take_rounded_weights_and_no_other_model(sface, facenet, tiny, paths):
    rounded = Backbone(copy.deepcopy(facenet.model).bfloat16().float(), preprocess="facenet")
    for backbone in (sface, rounded):
        verifier = FaceVerifier(backbone)
        assert (
            verifier.calibrator.origin
            == load_starter("sface" if backbone is sface else facenet.name).origin
        )
    threshold = verifier.calibrator.threshold(1e-4, log_odds=True)
    scores = verifier([paths[0]] * 2, [paths[1], paths[5]], log_odds=True)
    assert (scores >= threshold).tolist() == [True, False]
    with pytest.raises(InputError, match="no starter calibrator for 'Sequential'"):
        FaceVerifier(tiny)


def test_verify_takes_the_recorded_preprocessing_for_an_onnx_file(verify, paths, weights, capsys):
    expected = verify(paths[0], paths[1])[1]
    command = ["verify", "cal.safetensors", *paths[:2], "--backbone", weights / "sface.onnx"]
    command += ["--fpr", 0.01]
    assert main([str(part) for part in command]) == 0
    assert capsys.readouterr().out == expected


def test_verify_never_accepts_no_face(verify, tmp_path):
    Image.new("RGB", (99, 99)).save(blank := tmp_path / "blank.png")
    status, out, err = verify(blank, blank, "--fpr", "0.01", "--json")
    assert status == 2
    assert json.loads(out)["accept"] is False
    assert json.loads(out)["probability"] is None
    assert "blank.png: no face found" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backbone", "sface", "--channels", "bgr"], "preprocessing differs"),
        (["--preprocess", "arcface"], "name it with --backbone"),
        (["--fpr", "1e-9"], "pairs"),
        (["--prior", "2"], "prior must be"),
    ],
)
def test_verify_errors(verify, paths, arguments, message):
    status, out, err = verify(paths[0], paths[1], *arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_verify_and_export_need_a_backbone_when_none_is_recorded(
    verify, cal, paths, weights, tmp_path, capsys
):
    unknown = copy.deepcopy(cal)
    unknown.origin = None
    unknown.save(tmp_path / "cal.safetensors")
    assert "does not record its backbone" in verify(paths[0], paths[1])[2]
    assert verify(paths[0], paths[1], "--backbone", "sface", "--fpr", "0.01")[0] == 0
    export = ["export", str(tmp_path / "cal.safetensors"), "-o", str(tmp_path / "verifier.onnx")]
    assert main([*export, "--weights", str(weights)]) == 1
    assert "does not record its backbone" in capsys.readouterr().err
