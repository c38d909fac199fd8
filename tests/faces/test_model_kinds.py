"""Models with several outputs, exported programs, and the tuned copies of any model."""

import json
import os
import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.iresnet import write_iresnet
from faircal_torch import Backbone, InputError, read_faces
from faircal_torch.cli import main
from faircal_torch.faces import open_session
from faircal_torch.faces.runtimes.chunks import CpuBatches
from faircal_torch.faces.runtimes.cores import on_each_core
from faircal_torch.faces.runtimes.torch_model import PackedConvolution, reduced_dtype, tune

CPU = torch.device("cpu")
EXACT = {"preprocess": "arcface", "precision": "float32"}


class Transformer(nn.Module):
    def __init__(self, form="dict"):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.patches = nn.Sequential(nn.Conv2d(3, 8, 28, 28), nn.BatchNorm2d(8), nn.PReLU(8))
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.form = form

    def forward(self, x):
        tokens = self.layer(self.patches(x).flatten(2).transpose(1, 2))
        first, second = tokens.chunk(2, 1)
        pooled = torch.cat([first.mean(1), second.max(1).values * 0.5], 1)
        forms = {"dict": {"tokens": tokens, "pooled": pooled}, "tuple": (tokens, pooled)}
        return forms.get(self.form, tokens)


@pytest.fixture
def pooled(crops):
    return F.normalize(Transformer().eval()((crops - 127.5) / 127.5)["pooled"]).detach()


@pytest.mark.parametrize(("form", "output"), [("dict", "pooled"), ("tuple", 1), ("tuple", -1)])
def test_a_named_output_is_taken(form, output, crops, pooled):
    torch.testing.assert_close(Backbone(Transformer(form), output=output, **EXACT)(crops), pooled)


@pytest.mark.parametrize(
    ("form", "output"), [("dict", None), ("tuple", None), ("tensor", None), ("dict", "tokens")]
)
def test_an_unclear_output_is_refused(form, output):
    with pytest.raises(InputError, match=r"unclear.*\[1, 16, 8\].*output="):
        Backbone(Transformer(form), output=output, **EXACT)


@torch.inference_mode()
def test_a_transformer_is_tuned_too():
    assert Backbone(Transformer(), output="pooled", **EXACT).runtime == "torch float32"


def test_an_unknown_output_is_refused():
    with pytest.raises(InputError, match=r"\['tokens', 'pooled'\], not 'pool'"):
        Backbone(Transformer(), output="pool", **EXACT)


def test_an_output_of_an_onnx_graph_is_named_and_recorded(make_onnx, crops, tmp_path):
    plain = make_onnx(tmp_path / "plain.onnx")
    model = onnx.load(plain)
    model.graph.output.insert(0, next(v for v in model.graph.value_info if v.name == "bent"))
    onnx.save(model, path := tmp_path / "two.onnx")
    with pytest.raises(InputError, match="unclear"):
        Backbone(path, **EXACT)
    backbone = Backbone(path, output="embeddings", **EXACT)
    assert torch.equal(backbone(crops), Backbone(plain, **EXACT)(crops))
    assert Backbone.from_origin(backbone.origin, path).origin == backbone.origin
    backbone.origin.require_same(Backbone(path, output=1, **EXACT).origin)


@pytest.fixture(scope="module", params=["any batch", "batch of 3"])
def program(request):
    shapes = ({0: torch.export.Dim("batch")},) if request.param == "any batch" else None
    example = (torch.zeros(3, 3, 112, 112),)
    return torch.export.export(Transformer().eval(), example, dynamic_shapes=shapes)


def test_an_exported_program_and_its_file(program, crops, pooled, tmp_path, device):
    torch.export.save(program, tmp_path / "model.pt2")
    for model in (program, program.module(), tmp_path / "model.pt2"):
        backbone = Backbone(model, output="pooled", **EXACT).to(device)
        torch.testing.assert_close(backbone(crops).cpu(), pooled)
        torch.testing.assert_close(backbone(crops[:1]).cpu(), pooled[:1])


def test_a_pt2_file_from_the_command_line(program, crops, pooled, tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "model.pt2")
    Path("crops").mkdir()
    Image.fromarray(crops[0].byte().permute(1, 2, 0).numpy()).save("crops/a.png")
    model = ["--backbone", "model.pt2", "--preprocess", "arcface", "--model-output", "pooled"]
    assert main(["embed", "crops", "--no-detect", *model, "-o", "faces.npz"]) == 0
    faces = read_faces("faces.npz")
    assert faces.embeddings[0] @ pooled[0] > 0.999
    assert Backbone.from_origin(faces.origin, "model.pt2").width == 16


def test_a_program_in_training_mode_is_refused(make_module, tmp_path):
    program = torch.export.export(make_module(), (torch.zeros(2, 3, 112, 112),))
    torch.export.save(program, tmp_path / "model.pt2")
    for model in (program, tmp_path / "model.pt2"):
        with pytest.raises(InputError, match="training mode"):
            Backbone(model, **EXACT)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize("change", ["ignored parts", "weights", "operator", "aten operator"])
def test_a_pt2_file_cannot_run_code(change, program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(program, "model.pt2")
    with zipfile.ZipFile("model.pt2") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    graph = json.loads(parts["model/models/model.json"])
    graph["guards_code"] = ["open('touched', 'w')"]
    parts["model/data/sample_inputs/model.pt"] = pickle.dumps(Touches())
    if change == "weights":
        name = "model/data/weights/model_weights_config.json"
        parts[name] = parts[name].replace(b'"use_pickle": false', b'"use_pickle": true')
        parts["model/data/weights/weight_0"] = pickle.dumps(Touches())
    elif change != "ignored parts":
        target = "torch.save" if change == "operator" else "torch.ops.aten.from_file.default"
        graph["graph_module"]["graph"]["nodes"][0]["target"] = target
    parts["model/models/model.json"] = json.dumps(graph)
    with zipfile.ZipFile("model.pt2", "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    if change == "ignored parts":
        assert Backbone("model.pt2", output="pooled", **EXACT).width == 16
    else:
        with pytest.raises(InputError, match=r"can run code|may call"):
            Backbone("model.pt2", output="pooled", **EXACT)
    assert not Path("touched").exists()


@pytest.fixture
def iresnet(tmp_path):
    coarse = torch.rand(16, 3, 7, 7, generator=torch.Generator().manual_seed(1))
    pixels = F.interpolate(2 * coarse - 1, 112, mode="bilinear")
    return write_iresnet(tmp_path / "small.onnx", pixels, [(8, 1), (16, 2), (16, 1), (16, 1)], 32)


def test_an_onnx_resnet_is_the_same_in_torch(iresnet, crops, device):
    pixels = (crops - 127.5) / 127.5
    expected = torch.from_numpy(open_session(iresnet).run(None, {"input.1": pixels.numpy()})[0])
    backbone = Backbone(iresnet, preprocess="arcface")
    tuned = tune(backbone.model.as_torch(), CPU, torch.float32)
    torch.testing.assert_close(tuned(pixels), expected, atol=1e-4, rtol=0)
    if torch.backends.mkldnn.is_available():
        assert sum(type(layer) is PackedConvolution for layer in tuned.modules()) == 15
        assert "add" not in tuned.code
    assert backbone.to(device).runtime.startswith("torch") == (reduced_dtype(device) is not None)
    assert F.cosine_similarity(backbone(crops).cpu(), expected).min() > 0.999


@pytest.mark.parametrize("oddity", ["operator", "attribute"])
def test_a_graph_that_torch_would_get_wrong_stays_on_onnxruntime(oddity, iresnet, crops):
    model = onnx.load(iresnet)
    if oddity == "operator":
        next(node for node in model.graph.node if node.op_type == "Add").op_type = "Max"
    else:
        gemm = next(node for node in model.graph.node if node.op_type == "Gemm")
        gemm.attribute.append(onnx.helper.make_attribute("alpha", -1.0))
    onnx.save(model, iresnet)
    backbone = Backbone(iresnet, preprocess="arcface")
    (expected,) = open_session(iresnet).run(None, {"input.1": ((crops - 127.5) / 127.5).numpy()})
    assert backbone.runtime == "onnxruntime"
    np.testing.assert_allclose(backbone(crops), F.normalize(torch.from_numpy(expected)), atol=1e-4)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("depends_on_batch", [False, True])
def test_chunks_are_used_only_if_they_give_the_same_bits(depends_on_batch, parallel):
    sizes = []

    def function(rows):
        sizes.append(len(rows))
        return rows + 1e-3 * len(rows) * depends_on_batch

    run, rows = CpuBatches(function, parallel), torch.rand(16 * torch.get_num_threads() + 5, 3)
    expected = torch.cat([run(row) for row in rows.split(1)])
    assert set(sizes) == {1}  # one row costs no more than one
    for count in (len(rows), len(rows) - 4, len(rows)):
        sizes.clear()
        assert torch.equal(run(rows[:count]), expected[:count])
    assert set(sizes) == ({1} if depends_on_batch else {8})


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_workers_leave_other_threads_as_they_were_and_survive_a_fork():
    count = torch.get_num_threads()
    assert on_each_core(lambda _: torch.get_num_threads(), range(8)) == [1] * 8
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == count
    if (child := os.fork()) == 0:
        os._exit(sum(on_each_core(abs, [-3, 4])))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
