"""Where each part really runs, found by doing a little of its real work and checking the answer."""

import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import distributions
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.testing import assert_close

from ..calibrators import FairCal, clustering
from ..core.devices import too_old
from ..faces import Backbone, embed
from ..faces.runtimes.sessions import REPAIR, open_session
from ..kernels import dispatch
from ..synthetic import synthetic_faces

CPU = torch.device("cpu")
OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


class Diagnosis(NamedTuple):
    """The outcome of one check.

    Attributes:
        part: The library or the step that was checked.
        version: That of each package behind it.
        runs_on: The device that gave a right answer, `"unused"` or `"FAILED"`.
        fix: What to do if that is not the GPU, or the error.
    """

    part: str
    version: str
    runs_on: str
    fix: str


def diagnose(part: str, device: torch.device) -> Diagnosis:
    """Check one of `CHECKS` for work on `device`, in a fresh process.

    A build that lacks code for the GPU aborts its process. And in a shared one, a library could
    find a CUDA library that it lacks because another had loaded it.
    """
    check, packages = CHECKS[part]
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            runs_on, fix = pool.submit(check, device).result()
    except BrokenProcessPool:
        runs_on, fix = "FAILED", f"It crashed on {device}. Reinstall it, built for this device."
    except Exception as error:  # whatever a broken installation raises is the diagnosis
        runs_on, fix = "FAILED", f"{type(error).__name__}: {error}"
    found = {f"{name} {d.version}" for name in packages for d in distributions(name=name)}
    return Diagnosis(part, ", ".join(sorted(found)) or "not installed", runs_on, fix)


def _check_torch(device: torch.device) -> tuple[str, str]:
    images = _random(4, 8, 16, 16)
    found = torch.conv2d(images.to(device), images.to(device)).flatten(1)
    rows = images.flatten(1)
    for product in (found, rows.to(device) @ rows.to(device).T):
        assert_close(product.cpu(), rows @ rows.T, atol=1, rtol=0)
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})", ""
    if torch.cuda.is_available():
        cause = too_old(0)
        fix = f"The GPU is unused: {cause}. Older builds are at pytorch.org."
        return "cpu", fix if cause else "A GPU is there: use --device cuda."
    if torch.version.cuda is None:
        return "cpu", "This torch has no CUDA. For an NVIDIA GPU, install a build from pytorch.org."
    oldest = OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0])
    driver = f"NVIDIA driver {oldest} or later" if oldest else "a current NVIDIA driver"
    if shutil.which("nvidia-smi") is None:
        return "cpu", f"No driver was found. Install {driver}; in Docker, run with --gpus all."
    return "cpu", (
        f"torch sees no GPU. CUDA {torch.version.cuda} needs {driver} (see nvidia-smi), "
        "and CUDA_VISIBLE_DEVICES must not hide the GPU."
    )


def _check_kernels(device: torch.device) -> tuple[str, str]:
    table, people, _ = synthetic_faces(100, 3, 32)
    cal = FairCal(4, shrinkage=0).fit(table, identities=people).to(device).warm_up()
    z1, z2 = table[1:].to(device), table[:-1].to(device)
    found = cal(z1, z2)
    if obstacle := dispatch.obstacle(device):
        return "unused", f"Scoring goes on in plain torch, which is slower. {obstacle}"
    assert_close(found, cal(z1.double(), z2.double()).float(), atol=1e-3, rtol=0)
    return str(device), ""


def _check_numba(device: torch.device) -> tuple[str, str]:
    return _check_kernels(CPU)


def _check_triton(device: torch.device) -> tuple[str, str]:
    if device.type != "cuda":
        return "unused", "It needs torch on a GPU. On the CPU, numba does its work."
    return _check_kernels(device)


def _check_faiss(device: torch.device) -> tuple[str, str]:
    points = _random(64, 32)
    centroids = clustering.kmeans(points, 4, device=device)
    nearest = clustering.nearest_centroid(points, centroids, device)
    assert_close(nearest, torch.cdist(points, centroids).argmin(1))
    where = clustering.faiss_device(device, clustering.MIN_GPU_OPERATIONS)
    if where is None:
        return "unused", "torch does the clustering: on macOS, and where faiss does not load."
    if where.type == "cuda":  # the k-means above was too small to run there

        def search(index: Any) -> torch.Tensor:
            index.add(centroids.numpy())
            return torch.from_numpy(index.search(points.numpy(), 1)[1][:, 0])

        assert_close(clustering.run_with_flat_index(search, points.shape[1], where), nearest)
        return str(where), ""
    if any(distributions(name="faiss-gpu")):
        return "cpu", "This build will use a GPU when torch does."
    return "cpu", (
        "This is the CPU build. On Linux x86-64, run "
        "`pip uninstall -y faiss-cpu faiss-gpu && pip install faiss-gpu`."
    )


def _check_onnxruntime(device: torch.device) -> tuple[str, str]:
    import onnx.parser
    import onnxruntime

    text = '<ir_version: 8, opset_import: ["": 17]> g (float[4,8,16,16] x) => (float[4,4,1,1] y) '
    model = onnx.parser.parse_model(text + "{ y = Conv(x, x) }").SerializeToString()
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    where, images = device if has_cuda else CPU, _random(4, 8, 16, 16)
    (found,) = open_session(model, where).run(None, {"x": images.numpy()})
    assert_close(torch.from_numpy(found), torch.conv2d(images, images), atol=1, rtol=0)
    if where.type == "cuda":
        return str(where), ""
    return (
        "cpu",
        "This build will use a GPU when torch does." if has_cuda else f"No CUDA. {REPAIR}.",
    )


def _check_detection(device: torch.device) -> tuple[str, str]:
    from matplotlib.cbook import get_sample_data

    portrait = get_sample_data("grace_hopper.jpg", asfileobj=False)
    thumbnail = Backbone(nn.Sequential(nn.AvgPool2d(14), nn.Flatten()), preprocess="arcface")
    expected = embed(thumbnail, portrait)
    found = embed(thumbnail.to(device), portrait)
    if failed := expected.failed | found.failed:
        return "FAILED", f"A sample portrait gave: {failed.popitem()[1]}"
    assert_close(found.embeddings, expected.embeddings, atol=0.05, rtol=0)
    return str(device), ""


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


CHECKS: dict[str, tuple[Callable[[torch.device], tuple[str, str]], tuple[str, ...]]] = {
    "torch": (_check_torch, ("torch",)),
    "Triton": (_check_triton, ("triton",)),
    "numba": (_check_numba, ("numba",)),
    "faiss": (_check_faiss, ("faiss-gpu", "faiss-cpu")),
    "onnxruntime": (_check_onnxruntime, ("onnxruntime-gpu", "onnxruntime")),
    "detection": (_check_detection, ("facenet-pytorch", "pillow", "torchcodec")),
}
