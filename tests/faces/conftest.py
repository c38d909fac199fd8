import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn

from faircal_torch import Backbone
from faircal_torch.faces import find_photos


@pytest.fixture(scope="session")
def paths(lfw):
    return [lfw / "images" / name for name in find_photos(lfw / "images")]


@pytest.fixture
def photo(paths):
    return Image.open(paths[0]).convert("RGB")


@pytest.fixture(scope="session")
def sface(weights):
    return Backbone("sface", weights=weights)


@pytest.fixture(scope="session")
def facenet(weights):
    return Backbone("facenet-webface", weights=weights)


@pytest.fixture(scope="session")
def make_module():
    """A small seeded network for crops of any size."""

    def make(seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = nn.Sequential(
                nn.Conv2d(3, 8, 5, stride=4),
                nn.BatchNorm2d(8),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(3),
                nn.Flatten(),
                nn.Dropout(),
                nn.Linear(72, 16),
            )
            model[1].running_mean.normal_(0, 0.2)
        return model

    return make


@pytest.fixture
def tiny(make_module):
    return Backbone(make_module(), preprocess="arcface", precision="float32")


@pytest.fixture(scope="session")
def make_onnx():
    """Write a small model of ArcFace's form, with the habits of one exporter or another."""

    def make(path, *, batch=1, opset=13, flatten="Flatten", last=False, half=False, seed=0):
        rng = np.random.default_rng(seed)
        dtype, kind = (np.float16, TensorProto.FLOAT16) if half else (np.float32, TensorProto.FLOAT)
        stored = {
            "kernel": rng.normal(0, 0.05, (16, 3, 16, 16)).astype(dtype),
            "slope": rng.uniform(-0.5, 1.5, (16, 1, 1)).astype(dtype),
            "dense": rng.normal(0, 0.05, (784, 32)).astype(dtype),
        }
        node = helper.make_node
        nodes = [node("Transpose", ["data"], ["first"], perm=[0, 3, 1, 2])] * last
        nodes += [
            node("Conv", ["first" if last else "data", "kernel"], ["conv"], strides=[16, 16]),
            node("PRelu", ["conv", "slope"], ["bent"]),
        ]
        if flatten == "Reshape":
            stored["shape"] = np.array([batch, -1])
            nodes.append(node("Reshape", ["bent", "shape"], ["flat"]))
        else:  # from axis 0, only a batch of one works
            nodes.append(node("Flatten", ["bent"], ["flat"], axis=int(flatten == "Flatten")))
        nodes.append(node("MatMul", ["flat", "dense"], ["embeddings"]))
        shape = [batch, 112, 112, 3] if last else [batch, 3, 112, 112]
        graph = helper.make_graph(
            nodes,
            "small",
            [helper.make_tensor_value_info("data", kind, shape)],
            [helper.make_tensor_value_info("embeddings", kind, [batch, 32])],
            [numpy_helper.from_array(value, name) for name, value in stored.items()],
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        model.ir_version = 8
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path

    return make


@pytest.fixture
def crops():
    """Five smooth random crops."""
    coarse = torch.rand(5, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse * 255, 112, mode="bilinear").round()
