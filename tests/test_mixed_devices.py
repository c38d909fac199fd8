"""No code mixes the tensors of a GPU with those of the CPU. This needs no GPU to find out.

Tensors stay in host memory, but those sent to `GPU` are marked, say that they are there, and pass
the mark on. The pretended GPU is not a CUDA one, so that code does not reach for streams or Triton.
"""

import traceback

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from benchmarks.inputs import create_degraded_copies
from faircal_torch import (
    Backbone,
    Baseline,
    CohortCal,
    Faces,
    FairCal,
    Gallery,
    embed,
    evaluate,
    load,
)
from faircal_torch.comparators import AGENDA, FSN, FTC, GST, PASS, ASNorm, GroupNorm, Oracle
from faircal_torch.faces import find_photos
from faircal_torch.synthetic import synthetic_faces, synthetic_pairs

GPU, CPU = torch.device("mps:0"), torch.device("cpu")
# These read a second tensor's shape only, or copy it across.
ACROSS = {"copy_", "view_as", "expand_as", "reshape_as", "new_tensor", "tensor_split", "__set__"}
ACROSS |= {"_has_compatible_shallow_copy_type"}


def on_gpu(x):
    return x.layout == torch.strided and hasattr(x.untyped_storage(), "marked")


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class PretendGpu(TorchFunctionMode):
    """Lists in `faults` each call that CUDA would refuse. Raising would let code catch it."""

    def __init__(self):
        super().__init__()
        self.faults, self.calls = set(), 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        given = tensors((args, kwargs))
        there = any(map(on_gpu, given))
        if name == "__get__":
            answers = {"device": GPU, "is_cpu": False}
            if there and func.__self__.__name__ in answers:
                return answers[func.__self__.__name__]
        elif name in ("device", "_parse_to"):
            return func(*args, **kwargs)

        target = kwargs.get("device")
        if name == "cpu":
            target = CPU
        elif name in ("to", "type_as") and args[1:] and not isinstance(args[1], torch.dtype):
            target = args[1]
            if isinstance(target, Tensor):
                target = GPU if on_gpu(target) else CPU
            else:
                args = (args[0], CPU, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        moved = target is not None
        if moved:
            there = torch.device(target).type == GPU.type
        elif name in ACROSS or name in ("__getitem__", "__setitem__"):
            there = on_gpu(args[0])
        if self.refused(name, args, kwargs, [] if moved else given, there):
            ours = [f for f in traceback.extract_stack() if "faircal_torch/" in f.filename]
            self.faults.add(f"{name} at {ours[-1].filename}:{ours[-1].lineno}" if ours else name)

        result = func(*args, **kwargs)
        if moved and any(result is x and on_gpu(x) != there for x in given):
            result = result.clone()
        if there:
            self.calls += 1
            for made in tensors(result):
                made.untyped_storage().marked = True
        return result

    @staticmethod
    def refused(name, args, kwargs, given, there):
        if name in ACROSS:
            return False
        if name in ("numpy", "__array__") or kwargs.get("generator") is not None:
            return there and not kwargs.get("force")
        if name in ("__getitem__", "__setitem__"):  # a GPU's tensor takes indices from anywhere
            indices = [index for index in tensors(args[1]) if index.ndim]
            if not there and any(map(on_gpu, indices)):
                return True
            listed = indices or isinstance(args[1], list)
            return listed and any(x.ndim and on_gpu(x) != there for x in tensors(args[2:]))
        return there and any(x.ndim and not on_gpu(x) for x in given)


@pytest.fixture
def gpu():
    with PretendGpu() as mode:
        yield mode
    assert mode.calls > 10
    assert not mode.faults


@pytest.fixture(scope="module")
def data():
    faces = synthetic_faces(n_people=200, photos=3, width=16)
    return faces, *synthetic_pairs(faces, impostors=2000, n_folds=2)


def test_the_pretence_finds_what_cuda_refuses():
    here, rows = torch.ones(3), torch.arange(2)
    with PretendGpu() as mode:
        there = here.to(GPU)
        assert (there.exp()[rows] * torch.tensor(2)).device == GPU
        assert (there.cpu() + here).device == CPU
        assert not mode.faults
        there + here, here[rows.to(GPU)], there.numpy(), torch.cat([here, there])
        torch.randn(2, device=GPU, generator=torch.Generator())
    assert mode.faults == {"add", "__getitem__", "numpy", "cat", "randn"}


@pytest.mark.parametrize("inputs", [CPU, GPU], ids=["host inputs", "GPU inputs"])
@pytest.mark.parametrize(
    "make", [Baseline, lambda: FairCal(4, map="isotonic"), CohortCal], ids=["one", "fair", "cohort"]
)
def test_calibrators(make, inputs, data, gpu, tmp_path):
    faces, pairs, same, _ = data
    table, pairs = faces.embeddings.to(inputs), pairs.to(inputs)
    if inputs == GPU:
        cal = make().to(GPU).fit(table, pairs, same.to(GPU), groups=faces.groups.to(GPU))
        cal = cal.adapt(table)
    else:
        known = Faces(
            table, [str(row) for row in range(600)], degraded=create_degraded_copies(table, 120)
        )
        first = torch.arange(600) % 3 == 0
        cal = make().to(GPU).fit(known, identities=faces.identities, reference=first)
        cal = cal.adapt(known)
    cal.save(tmp_path / "cal.safetensors")
    for one in (cal, load(tmp_path / "cal.safetensors").to(GPU)):
        assert one(table[:9], table[9:18], prior=0.1).device == GPU
        assert one.score_pairs(table, pairs).device == GPU
        assert one.score_matrix(table[:9], table).device == GPU
        assert 0 < one.threshold(0.05) < 1
        one.check_shift(table)


@pytest.mark.parametrize("inputs", [CPU, GPU], ids=["host inputs", "GPU inputs"])
def test_gallery(inputs, data, gpu, tmp_path):
    faces, *_ = data
    table, names = faces.embeddings.to(inputs), [str(row) for row in range(600)]
    cal = FairCal(4).fit(faces.embeddings, identities=faces.identities).to(GPU)
    gallery = Gallery(cal, table[:500], names[:500], identities=faces.identities[:500].to(inputs))
    gallery.add(table[500:], names[500:])
    gallery.remove(["7"])
    gallery.save(tmp_path / "gallery.safetensors")
    for one in (gallery, Gallery.load(tmp_path / "gallery.safetensors", GPU)):
        hits = one.search(table[:9], k=2)
        assert hits.rows.device == hits.probability.device == GPU
        assert hits.names[0][0] == "0"
        assert 0 < one.threshold(0.5) < 1
        assert one.duplicates().names


@pytest.mark.parametrize("kind", [Oracle, GST, FSN, ASNorm, GroupNorm, FTC, AGENDA, PASS])
def test_comparators(kind, data, gpu):
    faces, pairs, same, _ = data
    method = kind(epochs=1, max_pairs=200) if kind in (FTC, AGENDA, PASS) else kind()
    method.to(GPU).fit(faces.embeddings.to(GPU), pairs, same, groups=faces.groups)
    assert method.score_pairs(faces.embeddings, pairs, groups=faces.groups).isfinite().all()


def test_evaluate(data, gpu):
    faces, pairs, same, folds = data
    table, labels = faces.embeddings.to(GPU), {"groups": faces.groups, "folds": folds}
    evaluate(table, pairs, same, **labels, methods=["faircal"], resamples=40, device=GPU)


@pytest.mark.parametrize("preset", ["arcface", "facenet"])
def test_detection_and_embedding(preset, lfw, gpu):
    photos = [lfw / "images" / name for name in find_photos(lfw / "images")[:2]]
    model = nn.Sequential(nn.Conv2d(3, 2, 16, 16), nn.BatchNorm2d(2), nn.Flatten())
    blank = torch.zeros(3, 40, 50, dtype=torch.uint8)
    faces = embed(Backbone(model, preprocess=preset).to(GPU), [*photos, blank])
    assert list(faces.failed) == ["2"]
