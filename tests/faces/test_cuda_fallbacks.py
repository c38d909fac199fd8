"""onnxruntime and faiss without working CUDA support, and the global CUDA settings of torch."""

import sys
import threading
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from torch.testing import assert_close

from faircal_torch import Backbone, SetupError
from faircal_torch.calibrators import clustering
from faircal_torch.core.devices import without_tf32
from faircal_torch.faces.runtimes import sessions, tuning

CUDA = torch.device("cuda", 0)


@pytest.fixture
def points():
    return torch.randn(200, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def backbone_without_cuda_provider(make_onnx, tmp_path, monkeypatch):
    """An ONNX backbone, and an embedding function whose first call fails as the provider would."""
    backbone = Backbone(make_onnx(tmp_path / "model.onnx"), preprocess="arcface")
    errors = [SetupError("this onnxruntime has no CUDA")]

    def embed_pixels(model, pixels):
        if errors:
            raise errors.pop()
        return backbone._embed(model, pixels)

    samples = backbone.model.samples
    monkeypatch.setattr(backbone.model, "samples", Mock(to=lambda device: samples))
    return backbone, embed_pixels, samples


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_onnx_model_runs_in_torch_without_cuda_provider(backbone_without_cuda_provider):
    backbone, embed_pixels, samples = backbone_without_cuda_provider
    runner = tuning.plain_runner(backbone.model, embed_pixels, CUDA)
    assert runner.name == "torch float32"
    assert_close(runner.run(samples), embed_pixels(backbone.model, samples))


def test_unconvertible_onnx_model_runs_on_the_cpu(backbone_without_cuda_provider, monkeypatch):
    backbone, embed_pixels, samples = backbone_without_cuda_provider
    monkeypatch.setattr(backbone.model, "as_torch", Mock(side_effect=KeyError("Softsign")))
    with pytest.warns(RuntimeWarning, match="runs on the CPU.*has no CUDA"):
        runner = tuning.plain_runner(backbone.model, embed_pixels, CUDA)
    assert runner.name == "onnxruntime on the CPU"
    assert torch.equal(runner.run(samples), embed_pixels(backbone.model, samples))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"precision": "float32"}, {"tune": False}], ids=str)
def test_sface_runs_on_cuda_without_cuda_provider(options, weights, crops, monkeypatch):
    import onnxruntime

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    backbone = Backbone("sface", weights=weights, **options)
    expected = backbone(crops)
    embeddings = backbone.to(CUDA)(crops)
    assert backbone.runtime.startswith("torch float")
    assert embeddings.is_cuda
    assert torch.cosine_similarity(embeddings.cpu(), expected).min() > 0.995


def test_open_session_restores_the_current_cuda_device(monkeypatch):
    import onnxruntime

    current_index = [0]

    @contextmanager
    def select_device(device):
        previous_index = current_index[0]
        yield
        current_index[0] = previous_index

    def create_session(model, options, providers, **_):
        current_index[0] = providers[0][1]["device_id"]
        return Mock(get_providers=lambda: ["CUDAExecutionProvider"])

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", select_device)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    monkeypatch.setattr(onnxruntime, "InferenceSession", create_session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    sessions.open_session(b"", "cuda:1")
    assert current_index == [0]


@pytest.mark.parametrize("error_class", ["ImportError", "RuntimeError"])
def test_kmeans_runs_in_torch_when_faiss_does_not_load(error_class, points, tmp_path, monkeypatch):
    (tmp_path / "faiss.py").write_text(f"raise {error_class}('libcublas.so.12 not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faiss", raising=False)
    assert clustering.faiss_device(points.device) is None
    centroids = clustering.kmeans(points, 4)
    nearest = clustering.nearest_centroid(points, centroids)
    assert torch.equal(nearest, torch.cdist(points, centroids).argmin(1))


def test_faiss_uses_the_gpu_only_for_large_work_and_falls_back(points, monkeypatch):
    faiss = pytest.importorskip("faiss")
    allocate = Mock(side_effect=RuntimeError("cudaMalloc failed"))
    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(clustering, "_gpu_resources", allocate)
    expected = clustering.kmeans(points, 4, device=CUDA)
    allocate.assert_not_called()
    monkeypatch.setattr(clustering, "MIN_GPU_OPERATIONS", 1)
    with pytest.warns(RuntimeWarning, match="runs on the CPU: cudaMalloc failed"):
        assert torch.equal(clustering.kmeans(points, 4, device=CUDA), expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:faiss failed")
def test_faiss_on_the_gpu_finds_the_nearest_centroid(points, monkeypatch):
    if not pytest.importorskip("faiss", reason="faiss is not installed").get_num_gpus():
        pytest.skip("this build of faiss has no GPU support")
    monkeypatch.setattr(clustering, "MIN_GPU_OPERATIONS", 1)
    centroids = clustering.kmeans(points, 4, device=CUDA)
    nearest = clustering.nearest_centroid(points, centroids, CUDA)
    assert torch.equal(nearest, torch.cdist(points, centroids).argmin(1))


def test_without_tf32_is_restored_when_the_last_thread_leaves():
    def get_precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    def hold_block():
        with without_tf32():
            has_entered.set()
            may_leave.wait(10)

    expected, has_entered, may_leave = get_precisions(), threading.Event(), threading.Event()
    thread = threading.Thread(target=hold_block)
    with without_tf32():
        thread.start()
        assert has_entered.wait(10)
    while_held = get_precisions()
    may_leave.set()
    thread.join()
    assert while_held == ("ieee", "ieee")
    assert get_precisions() == expected != while_held
