"""Wrapping users' own PyTorch and ONNX models."""

import copy
import json
import os
import pickle
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from faircal_torch import Backbone, InputError, SetupError, embed
from faircal_torch.core.origin import Origin
from faircal_torch.faces import Face, open_session
from faircal_torch.faces.images.crops import TEMPLATE
from faircal_torch.faces.runtimes import torch_model
from faircal_torch.faces.runtimes.onnx_graphs import INPUT


def close(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=atol)


def test_stated_preprocessing_is_applied(make_module, crops, device):
    module = make_module().eval()
    mean, std = torch.tensor([90.0, 100, 130]), torch.tensor([50.0, 60, 70])
    stated = {"size": 112, "mean": mean, "std": std, "channels": "bgr", "align": "box"}
    backbone = Backbone(module, preprocess=stated, precision="float32").to(device)
    expected = F.normalize(module((crops.flip(1) - mean.view(3, 1, 1)) / std.view(3, 1, 1)))
    assert backbone.runtime == "torch float32"
    close(backbone(crops), expected)
    close(backbone(crops.byte()), expected)
    close(embed(backbone, crops, detect=False).embeddings.to(device), expected)
    assert Origin(**json.loads(json.dumps(asdict(backbone.origin)))) == backbone.origin


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must be stated"),
        ({"size": 112, "mean": 0, "std": 1}, "channels, align"),
        ({"preprocess": "vgg"}, "one of arcface"),
        ({"preprocess": {"scale": 2}}, "not scale"),
        ({"preprocess": "arcface", "mean": 0.5, "std": 0.5}, "Multiply both by 255"),
        ({"preprocess": "arcface", "mean": [1, 2]}, "one number or 3"),
        ({"preprocess": "arcface", "size": 0}, "size must be"),
        ({"preprocess": "arcface", "size": 2}, "failed on an input"),
        ({"preprocess": "arcface", "align": "eyes"}, "align must be"),
        ({"preprocess": "arcface", "weights": "x.pt"}, "named backbone"),
        ({"preprocess": "arcface", "detector": "dlib"}, "detector must be"),
    ],
)
def test_bad_options_name_the_cause(make_module, options, message):
    with pytest.raises(InputError, match=message):
        Backbone(make_module(), **options)


def test_the_users_module_is_left_as_it_was(make_module, crops, device):
    module = make_module()
    before = copy.deepcopy(module.state_dict())
    backbone = Backbone(module, preprocess="arcface").to(device).train()
    assert torch.equal(backbone(crops), backbone(crops))  # no dropout
    backbone.half()(crops)
    assert all(layer.training for layer in module.modules())
    assert all(weight.requires_grad for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class Awkward(nn.Module):
    """Cannot be traced, needs contiguous memory, writes to its input, and squeezes a tuple."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 28, stride=28)

    def forward(self, x):
        z = self.conv(x.sub_(0.5)).view(len(x), -1).squeeze()
        return z, z.norm()


def test_awkward_and_hooked_modules(make_module, crops):
    hooked = make_module().eval()
    hooked[0].register_forward_hook(lambda layer, x, y: -y)
    for module in (Awkward(), hooked):
        z = module((crops - 127.5) / 127.5)
        expected = F.normalize(z[0] if isinstance(z, tuple) else z).detach()
        close(Backbone(module, preprocess="arcface", precision="float32")(crops), expected)


def test_an_untuned_backbone_runs_the_model_as_it_is(make_module, tiny, crops):
    backbone = Backbone(make_module(), preprocess="arcface", tune=False)
    assert (backbone.runtime, backbone.origin) == ("torch, untuned", tiny.origin)
    close(backbone(crops), tiny(crops))


def test_sixteen_bits_need_hardware_and_a_model_that_bears_them(make_module, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    assert torch_model.reduced_dtype(torch.device("cpu")) is None
    monkeypatch.undo()
    narrow = make_module()
    narrow[-1].bias.data += 30  # all its embeddings differ in the last bits only
    assert Backbone(narrow, preprocess="arcface").runtime == "torch float32"


def test_other_weights_are_another_backbone(tiny, make_module, crops):
    other = Backbone(make_module(1), preprocess="arcface", precision="float32")
    with pytest.raises(InputError, match="weights differ"):
        tiny.origin.require_same(other.origin)
    tiny(crops)
    tiny.load_state_dict(other.state_dict())
    assert tiny.origin == other.origin
    assert torch.equal(tiny(crops), other(crops))


def test_an_own_detector_chooses_the_crop_and_is_part_of_the_origin(make_module, tiny, crops):
    def right_half(photos):
        return [[Face([112, 0, 224, 112], landmarks)] if photo.any() else [] for photo in photos]

    landmarks = np.stack([TEMPLATE.real + 112, TEMPLATE.imag], axis=1)
    own = Backbone(make_module(), preprocess="arcface", precision="float32", detector=right_half)
    photo = torch.cat([crops[0], crops[1]], dim=2).byte()
    faces = embed(own, [photo, torch.zeros_like(photo)])
    close(faces.embeddings[:1], tiny(crops[1:2]), 1e-3)
    assert list(faces.failed) == ["1"]
    with pytest.raises(InputError, match="detector right_half, not mtcnn"):
        tiny.origin.require_same(own.origin)


def test_crops_on_another_scale_give_no_embedding(tiny, crops, device):
    tiny.to(device)
    if device.type == "cuda":
        assert tiny(crops.to(device) / 255).isnan().all()
    with pytest.raises(InputError, match=r"0\.\.255"):
        tiny(crops / 255)
    with pytest.raises(InputError, match="shape"):
        tiny(crops.permute(0, 2, 3, 1))


def test_copies_and_pickles_work_after_use(tiny, make_onnx, crops, tmp_path):
    for backbone in (tiny, Backbone(make_onnx(tmp_path / "a.onnx"), preprocess="arcface")):
        expected = backbone(crops)
        assert torch.equal(pickle.loads(pickle.dumps(backbone))(crops), expected)
        assert backbone(crops[:0]).shape == (0, backbone.width)


class Hungry(nn.Module):
    def __init__(self, model, most):
        super().__init__()
        self.model, self.most = model, most

    def forward(self, x):
        if len(x) > self.most:
            raise torch.OutOfMemoryError
        return self.model(x)


def test_out_of_memory_in_the_model_means_a_smaller_batch(make_module, tiny, crops):
    backbone = Backbone(Hungry(make_module(), 2), preprocess="arcface", precision="float32")
    close(embed(backbone, crops, detect=False).embeddings, tiny(crops))


def test_out_of_memory_in_detection_means_a_smaller_batch(tiny, paths, monkeypatch):
    expected = embed(tiny, paths[:7])
    detector = tiny.detector()
    monkeypatch.setattr(tiny, "detector", lambda: Hungry(detector, 2))
    faces = embed(tiny, paths[:7])
    assert faces.names == expected.names
    assert torch.equal(faces.embeddings, expected.embeddings)
    monkeypatch.setattr(tiny, "detector", lambda: Hungry(detector, 0))
    with pytest.raises(SetupError, match="single photo"):
        embed(tiny, paths[:7])


@pytest.mark.gpu
def test_really_running_out_of_gpu_memory(tiny, paths):
    expected = embed(copy.deepcopy(tiny).cuda(), paths[:200]).embeddings
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 200 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        faces = embed(tiny.cuda(), paths[:200])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert F.cosine_similarity(faces.embeddings, expected).min() > 0.98


@pytest.mark.parametrize(
    "habits",
    [
        {},
        {"batch": "N"},
        {"opset": 8},
        {"flatten": "Reshape"},
        {"flatten": "Reshape", "batch": 4},
        {"last": True},
        {"half": True},
        {"flatten": "everything"},
    ],
    ids=str,
)
def test_onnx_models_run_in_batches(make_onnx, habits, crops, tmp_path, device):
    plain = open_session(make_onnx(tmp_path / "plain.onnx", batch="N"))
    (features,) = plain.run(None, {"data": ((crops - 127.5) / 127.5).numpy()})
    path = make_onnx(tmp_path / "a.onnx", **habits)
    backbone = Backbone(path, preprocess="arcface", precision="float32").to(device)
    embeddings = backbone(crops)
    assert embeddings.device.type == device.type
    close(embeddings, F.normalize(torch.from_numpy(features)), 3e-3 if "half" in habits else 1e-5)
    assert (backbone.model.any_batch is None) == (habits.get("flatten") == "everything")


def test_rewritten_sface_matches_the_graph_as_given(weights, crops):
    sface = Backbone("sface", weights=weights, precision="float32")
    model = onnx.load(weights / "sface.onnx")
    del model.graph.input[1:]  # leftovers of its quantisation, which onnxruntime would ask for
    session = open_session(model.SerializeToString())
    rows = [session.run(None, {"data": crop[None].numpy()})[0] for crop in crops]
    close(sface(crops), F.normalize(torch.from_numpy(np.concatenate(rows))))
    assert sface.model.any_batch is not None
    assert [value.name for value in sface.model.proto.graph.input] == [INPUT]


def test_bad_onnx_files_name_the_cause(make_onnx, tmp_path):
    path = make_onnx(tmp_path / "a.onnx")
    with pytest.raises(InputError, match="makes crops of"):
        Backbone(path, preprocess="facenet")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match="not an ONNX face model"):
        Backbone(path, preprocess="arcface")
    with pytest.raises(InputError, match="does not exist"):
        Backbone(tmp_path / "b.onnx", preprocess="arcface")
    with pytest.raises(InputError, match="sface, auraface"):
        Backbone("facenet")


def test_origin_of_an_own_model(make_onnx, tiny, tmp_path):
    path = make_onnx(tmp_path / "a.onnx")
    origin = Backbone(path, preprocess="arcface", channels="bgr").origin
    assert Backbone.from_origin(origin, path).origin == origin
    assert Backbone.from_origin(origin, tmp_path).origin == origin
    with pytest.raises(InputError, match="weights differ"):
        Backbone.from_origin(origin, make_onnx(tmp_path / "b.onnx", seed=1))
    with pytest.raises(InputError, match="your own model"):
        Backbone.from_origin(tiny.origin)


@pytest.mark.parametrize("kind", ["module", "opset 8", "sface"])
def test_to_onnx_has_a_free_batch_size(kind, request, make_module, make_onnx, crops, tmp_path):
    if kind == "sface":
        backbone = Backbone(
            "sface", weights=request.getfixturevalue("weights"), precision="float32"
        )
    else:
        model = make_module() if kind == "module" else make_onnx(tmp_path / "a.onnx", opset=8)
        backbone = Backbone(model, preprocess="arcface", channels="bgr", precision="float32")
    model = backbone.to_onnx()
    onnx.checker.check_model(model)
    assert os.fsencode(sys.prefix) not in model.SerializeToString()
    session = open_session(model.SerializeToString())
    for count in (1, 5):
        (embeddings,) = session.run(["embeddings"], {"crops": crops[:count].numpy()})
        close(torch.from_numpy(embeddings), backbone(crops[:count]))


def test_cuda_asked_for_and_not_in_use_is_an_error(make_onnx, tmp_path, monkeypatch):
    import onnxruntime

    path = make_onnx(tmp_path / "a.onnx")
    on_cpu = open_session(path)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *args, **options: on_cpu)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(SetupError, match="fell back to the CPU"):
        open_session(path, "cuda:0")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(SetupError, match="pip install 'onnxruntime-gpu"):
        open_session(path, "cuda:0")


def test_import_turns_telemetry_off_and_stays_light():
    code = (
        "import os, sys, faircal_torch.verifier, faircal_torch.faces.runtimes.onnx_model;"
        "print(os.environ['ORT_DISABLE_TELEMETRY']);"
        "print({'onnxruntime', 'torchvision', 'torch._dynamo'} & {*sys.modules})"
    )
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["1", "set()"]
