"""The real FaceNet and SFace weights on the LFW photos."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from faircal_torch import Backbone, InputError, embed
from faircal_torch.core.origin import FINGERPRINT_TOLERANCE


@pytest.fixture(params=["facenet", "sface"])
def backbone(request, device):
    backbone = request.getfixturevalue(request.param)
    return backbone if device.type == "cpu" else copy.deepcopy(backbone).to(device)


def test_no_embedding_depends_on_its_batch(backbone, paths, photo):
    photos = [*paths[::60], photo.resize((700, 500)), photo.resize((60, 60)), b"broken"]
    together = embed(backbone, photos).embeddings
    backwards = embed(backbone, photos[::-1], batch_size=3).embeddings.flip(0)
    torch.testing.assert_close(backwards, together, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(embed(backbone, photos[7]).embeddings[0], together[7])


def test_wrapped_models_give_the_same_embeddings(facenet, sface, weights, paths):
    module = pytest.importorskip("facenet_pytorch").InceptionResnetV1()
    module.load_state_dict(torch.load(weights / "facenet-webface.pt"))
    stated = {"size": 112, "mean": 0, "std": 1, "channels": "rgb", "align": "five-point"}
    for named, own in [
        (facenet, Backbone(module, preprocess="facenet")),
        (sface, Backbone(weights / "sface.onnx", **stated)),
    ]:
        assert torch.equal(embed(own, paths[:8]).embeddings, embed(named, paths[:8]).embeddings)
        named.origin.require_same(own.origin)


def test_reduced_precision_keeps_real_embeddings(backbone, weights, paths, device):
    exact = Backbone(backbone.name, weights=weights, precision="float32").to(device)
    runtimes = {"onnxruntime" if backbone.name == "sface" else "torch float32"}
    if device.type == "cuda":  # where onnxruntime may have no CUDA provider
        runtimes.add("torch float32")
    assert exact.runtime in runtimes
    has = torch.cpu.get_capabilities().get
    on_cpu = "bfloat16" if has("avx512_bf16") else has("avx2") and "int16"
    low = "float16" if device.type == "cuda" else on_cpu
    assert backbone.runtime == (f"torch {low}" if low else exact.runtime)
    cosines = F.cosine_similarity(*(embed(b, paths[::19]).embeddings for b in (backbone, exact)))
    assert cosines.min() >= 0.999


def test_fingerprint_survives_precision_and_device_but_not_other_weights(facenet, device):
    def distance(model):
        other = Backbone(model.to(device), preprocess="facenet")
        return math.dist(other.origin.fingerprint, facenet.origin.fingerprint)

    assert distance(copy.deepcopy(facenet.model).bfloat16()) < FINGERPRINT_TOLERANCE / 3
    retrained = copy.deepcopy(facenet.model)
    generator = torch.Generator().manual_seed(0)
    for weight in retrained.parameters():
        weight *= 1 + 0.1 * torch.randn(weight.shape, generator=generator)
    assert distance(retrained) > FINGERPRINT_TOLERANCE * 2


def test_origin_rebuilds_the_backbone(sface, facenet, weights):
    assert Backbone.from_origin(sface.origin, weights).origin == sface.origin
    with pytest.raises(InputError, match="preprocessing differs"):
        sface.origin.require_same(facenet.origin)


def test_the_fingerprint_does_not_depend_on_the_thread_count(weights):
    before, origins = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            origins.append(Backbone("facenet-webface", weights=weights).origin)
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert origins[0] == origins[1] == origins[2]
