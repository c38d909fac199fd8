"""Real data and weights come from environment variables; tests that need them skip without."""

import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


@pytest.fixture(autouse=True)
def large_calls_wait_for_their_kernels():
    """Or a test would run in torch on a new machine, and leave a process compiling behind."""
    from faircal_torch.kernels import dispatch

    with dispatch.compiling_from(dispatch.LARGE):
        yield


@pytest.fixture(autouse=True, scope="session")
def isolate_weights_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIRCAL_WEIGHTS", str(tmp_path_factory.mktemp("weights")))
        yield


def folder_from(variable):
    if variable not in os.environ:
        stop = pytest.fail if os.environ.get("FAIRCAL_TEST_STRICT") else pytest.skip
        stop(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def lfw():
    """The folder of LFW photos, embeddings, pair lists and reference outputs."""
    return folder_from("FAIRCAL_TEST_LFW")


@pytest.fixture(scope="session")
def fairface():
    """The directory of FairFace images, embeddings and labels."""
    return folder_from("FAIRCAL_TEST_FAIRFACE")


@pytest.fixture(scope="session")
def london():
    """The directory of the Face Research Lab London Set."""
    return folder_from("FAIRCAL_TEST_LONDON")


@pytest.fixture(scope="session")
def cases():
    """The directory of small files that reproduce past faults."""
    return folder_from("FAIRCAL_TEST_CASES")


@pytest.fixture(scope="session")
def weights():
    """The folder with facenet-webface.pt and sface.onnx."""
    return folder_from("FAIRCAL_TEST_WEIGHTS")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
