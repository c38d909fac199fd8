"""The insightface extra, on small generated models in place of its research-only weights."""

import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

from faircal_torch import Backbone, InputError, SetupError, embed
from faircal_torch.faces.images.crops import TEMPLATE

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def write_marker_detector(path, side=640):
    """A graph of SCRFD's form. It finds a face around each pure red cell of 8 x 8 pixels."""
    landmarks = np.stack([TEMPLATE.real, TEMPLATE.imag], axis=1).ravel() - 56
    nodes, stored, outputs = [], {}, []
    for head, values in {"score": [-50], "box": [7] * 4, "points": landmarks / 8}.items():
        for stride in (8, 16, 32):
            name, width = f"{head}{stride}", len(values)
            weight = np.zeros((2 * width, 3, stride, stride))
            if name == "score8":
                weight[0] = np.reshape([20, -20, -20], (3, 1, 1)) / 64
            stored[f"{name}w"] = weight.astype("f4")
            stored[f"{name}b"] = np.tile(values, 2).astype("f4")
            stored[f"{name}s"] = np.array([-1, width])
            nodes += [
                helper.make_node(
                    "Conv", ["x", f"{name}w", f"{name}b"], [f"{name}c"], strides=[stride] * 2
                ),
                helper.make_node("Transpose", [f"{name}c"], [f"{name}t"], perm=[0, 2, 3, 1]),
                helper.make_node("Reshape", [f"{name}t", f"{name}s"], [name]),
            ]
            outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, width]))
    graph = helper.make_graph(
        nodes,
        "markers",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, side, side])],
        outputs,
        [numpy_helper.from_array(value, name) for name, value in stored.items()],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), path
    )


@pytest.fixture
def pack(make_onnx, tmp_path):
    pytest.importorskip("insightface")
    write_marker_detector(tmp_path / "det_10g.onnx")
    make_onnx(tmp_path / "w600k_r50.onnx", batch="N")
    return tmp_path


@pytest.fixture
def marked(crops):
    """A 640 x 480 photo, dull but for a marker."""
    photo = F.interpolate(crops[:1], (480, 640), mode="bicubic")[0].clamp(60, 200).byte()
    photo[:, 160:168, 400:408] = torch.tensor([255, 0, 0]).view(3, 1, 1)
    return photo.permute(1, 2, 0).numpy()


def test_a_wrapped_pack_gives_insightfaces_own_embedding(pack, marked, device):
    from insightface.app import FaceAnalysis

    app = FaceAnalysis(pack, providers=["CPUExecutionProvider"])
    app.prepare(-1)
    (face,) = app.get(marked[..., ::-1].copy())
    for backbone in (
        Backbone(app),
        Backbone(pack, preprocess="arcface"),
        Backbone(app.models["recognition"], detector=pack / "det_10g.onnx"),
        Backbone("arcface", weights=pack, detector="scrfd"),
        Backbone.from_origin(Backbone(app).origin, pack / "w600k_r50.onnx"),
    ):
        faces = embed(backbone.to(device), [marked, np.zeros_like(marked)])
        assert faces.embeddings[0].numpy() @ face.normed_embedding > 0.9995
        assert faces.failed == {"1": "no face found"}


def test_scrfd_places_faces_in_a_large_photo(pack, marked):
    large = (
        torch.from_numpy(marked).permute(2, 0, 1).repeat_interleave(3, 1).repeat_interleave(3, 2)
    )
    ((face,),) = Backbone("arcface", weights=pack, detector="scrfd").detector()([large])
    np.testing.assert_allclose(face.box, 3 * np.array([344, 104, 456, 216]), atol=0.01)


@pytest.fixture
def dynamic_detector(pack):
    """A detector for inputs of any size, as the published models are."""
    write_marker_detector(pack / "det_10g.onnx", side="side")
    return Backbone("arcface", weights=pack, detector="scrfd").detector()


@pytest.mark.parametrize("shape", [(6, 1000), (1000, 6), (5, 640), (6, 640), (1, 1)])
def test_scrfd_finds_no_face_in_a_thin_image(dynamic_detector, shape):
    assert dynamic_detector([torch.zeros(3, *shape, dtype=torch.uint8)]) == [[]]


def test_scrfd_has_one_session_per_input_size(dynamic_detector, marked):
    ((face,),) = dynamic_detector([torch.from_numpy(marked).permute(2, 0, 1)])
    np.testing.assert_allclose(face.box, [344, 104, 456, 216], atol=0.01)
    sessions = dynamic_detector.model.resolution_sessions.values()
    assert sorted(session.get_inputs()[0].shape[-1] for session in sessions) == [128, 640]


def test_the_detector_is_part_of_the_origin(pack):
    scrfd = Backbone("arcface", weights=pack, detector="scrfd")
    with pytest.raises(InputError, match="detector mtcnn, not scrfd"):
        scrfd.origin.require_same(Backbone("arcface", weights=pack).origin)


def test_wrong_packs_name_the_cause(pack):
    with pytest.raises(InputError, match="must be stated"):
        Backbone(pack)
    with pytest.raises(InputError, match="not an SCRFD model"):
        Backbone("arcface", weights=pack, detector=pack / "w600k_r50.onnx").detector()
    (pack / "det_10g.onnx").unlink()
    with pytest.raises(InputError, match="not an insightface pack"):
        Backbone(pack, preprocess="arcface")


def test_without_the_package_the_error_gives_the_fix(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "insightface.app", None)
    with pytest.raises(SetupError, match="pip install insightface"):
        Backbone(tmp_path, preprocess="arcface")
