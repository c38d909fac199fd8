"""Scoring, fitting and photos on a GPU, beside `torch.compile` and eager torch.

Without LFW the embeddings are synthetic and there is no row for photos. Without FaceNet's weights
it is timed with random ones.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import Backbone, CohortCal, FairCal, embed
from faircal_torch.calibrators import Calibrator
from faircal_torch.faces import find_photos
from faircal_torch.faces.facenet import FaceNet
from faircal_torch.kernels import dispatch
from faircal_torch.synthetic import synthetic_faces

from .harness import Options, Row, Skip, race
from .peers import Compiled, Eager

CHECKED = 200_000  # scores of each call that are compared with float64
TOLERANCE, TIED_SHARE = 1e-4, 1e-4  # a face that ties between two clusters may fall either way
PEER_NAMES = "torch.compile", "eager torch"
OTHER_TILES = {  # rows, depth, warps and stages
    "DENSE": [(128, 16, 8, 3), (128, 32, 8, 2), (64, 16, 4, 3), (64, 32, 4, 2)],
    "GATHER": [(64, 64, 4, 1), (16, 256, 4, 1), (8, 512, 4, 1)],
}

FIRST_CALL = """
import sys, time, torch, faircal_torch
cal = faircal_torch.load(sys.argv[1]).to(sys.argv[2])
faces = torch.randn(200_000, cal.width, device=sys.argv[2])
start = time.perf_counter()
cal(faces, faces.flip(0)).cpu()
print(time.perf_counter() - start)
"""


def rows(options: Options) -> Iterator[Row | Skip]:
    if options.device.type != "cuda":
        return
    for calibrator_class in (FairCal, CohortCal):
        yield from time_calibrator(calibrator_class, options)
    yield from time_embedding(options, image_count=20_000)


def time_calibrator(calibrator_class: type[Calibrator], options: Options) -> Iterator[Row | Skip]:
    """Fitting, the scoring calls, and the first large call."""
    lfw = options.lfw
    if lfw is None or not (lfw / "facenet-webface.npz").exists():
        work = f"{calibrator_class.__name__} on LFW (synthetic embeddings were timed)"
        yield Skip(work, "FAIRCAL_TEST_LFW has no facenet-webface.npz")
        lfw = None
    table, people = faces_and_people(lfw)
    table = table.to(options.device)
    row, cal = fitting(calibrator_class, table, people)
    yield row
    yield from scoring(cal, table)
    yield from first_call(cal)
    if options.full:
        yield from tiles(cal, table)


def faces_and_people(lfw: Path | None) -> tuple[Tensor, list]:
    if lfw is None:
        table, people, _ = synthetic_faces(n_people=4400, photos=3, width=512)
        return table, people
    with np.load(lfw / "facenet-webface.npz") as file:
        people = [name.split("/")[0] for name in file["names"]]
        return torch.from_numpy(file["embeddings"]).float(), people


def crowd(table: Tensor, count: int, seed: int) -> Tensor:
    """`count` different unit faces with the mean and covariance of those in `table`."""
    unit = normalize(table)
    variances, axes = torch.linalg.eigh(unit.T.cov())
    generator = torch.Generator(table.device).manual_seed(seed)
    noise = torch.randn(count, table.shape[1], generator=generator, device=table.device)
    return normalize(torch.addmm(unit.mean(0), noise, (axes * variances.clamp(min=0).sqrt()).T))


def fitting(make: type[Calibrator], table: Tensor, people: list) -> tuple[Row, Calibrator]:
    def fit(table: Tensor) -> Calibrator:
        return make().to(table.device).fit(table, identities=people)

    (seconds, on_cpu), (cal, _) = race(partial(fit, table), partial(fit, table.cpu()), rounds=1)
    work = f"{make.__name__}: fit, {len(table):,} faces"
    return Row(work, seconds, None, "the same on the CPU", on_cpu), cal


def scoring(cal: Calibrator, table: Tensor) -> Iterator[Row]:
    eager, generator = Eager(cal), torch.Generator(table.device).manual_seed(0)
    draw = partial(torch.randint, generator=generator, device=table.device)
    compiled = Compiled(eager)

    def timed(work: str, ours: Callable, peers: list[Callable], exact: Tensor) -> Row:
        """`peers` are in the order of `PEER_NAMES`. The faster one is the row's peer."""
        (seconds, *times), (scores, *_) = race(ours, *peers, rounds=7)
        (peer_seconds, peer), (slower_seconds, slower) = sorted(zip(times, PEER_NAMES, strict=True))
        assert dispatch.last_path() == "triton", dispatch.obstacle(table.device)
        errors = (scores.flatten()[: exact.numel()] - exact.flatten()).abs()
        tied = int((~(errors <= TOLERANCE)).sum())
        assert tied <= TIED_SHARE * len(errors), f"{work}: {tied} scores differ from float64"
        note = f"largest error {errors[errors <= TOLERANCE].max():.1g}; {tied} tied"
        note += f"; {slower} {slower_seconds:.3g} s"
        work = f"{type(cal).__name__}: {work}"
        return Row(work, seconds, scores.numel(), peer, peer_seconds, note)

    z1, z2 = (table[draw(len(table), (4_000_000,))] for _ in range(2))
    exact = cal(z1[:CHECKED].double(), z2[:CHECKED].double())
    peers = [partial(compiled.score_rows, z1, z2, len(z1)), partial(eager.rows, z1, z2)]
    yield timed("cal(z1, z2)", partial(cal, z1, z2), peers, exact)

    a, b = z1[:8_000].clone(), z2[:32_000].clone()
    exact = cal.score_matrix(a[:100].double(), b.double())
    ours = partial(cal.score_matrix, a, b)
    peers = [partial(compiled.score_matrix, a, b), partial(eager.matrix, a, b)]
    yield timed("score_matrix, 8,000 x 32,000", ours, peers, exact)
    del z1, z2

    for faces in (table, crowd(table, 1_000_000, seed=1)):
        pairs = draw(len(faces), (30_000_000, 2))
        exact = cal.score_pairs(faces.double(), pairs[:CHECKED])
        ours = partial(cal.score_pairs, faces, pairs)
        peers = [
            partial(compiled.score_pairs, faces, pairs),
            partial(eager.pairs, faces, pairs, 1 << 18),
        ]
        yield timed(f"score_pairs, {len(faces):,} faces", ours, peers, exact)


def tiles(cal: Calibrator, table: Tensor) -> Iterator[Row]:
    """Each scoring kernel with other tiles, beside its own."""
    from faircal_torch.kernels.cuda import path

    faces = crowd(table, 1_000_000, seed=1)
    pairs = torch.randint(len(faces), (30_000_000, 2), device=table.device)
    calls = {
        "DENSE": partial(cal, faces, faces.flip(0)),
        "GATHER": partial(cal.score_pairs, faces, pairs),
    }
    for name, call in calls.items():
        (own_seconds,), _ = race(call)
        for sizes in OTHER_TILES[name]:
            tile = dict(zip(("ROWS", "DEPTH", "num_warps", "num_stages"), sizes, strict=True))
            with patch.dict(getattr(path, name), tile):
                (seconds,), (scores,) = race(call)
            work = f"{type(cal).__name__}: {name} = {tile}"
            yield Row(work, seconds, len(scores), "its own tile", own_seconds, dispatch.last_path())


def first_call(cal: Calibrator) -> Iterator[Row]:
    with TemporaryDirectory() as scratch:
        cal.save(path := Path(scratch, "cal.safetensors"))
        command = [sys.executable, "-c", FIRST_CALL, path, str(cal.device)]
        for where in ("on a machine", "in a later process"):
            printed = subprocess.check_output(command, env=os.environ | {"TRITON_HOME": scratch})
            yield Row(f"{type(cal).__name__}: first large call {where}", float(printed))


def time_embedding(options: Options, image_count: int) -> Iterator[Row | Skip]:
    """`embed` of `image_count` JPEG images, with detection if the detector's weights are there."""
    if options.lfw is None or not (directory := options.lfw / "images").is_dir():
        yield Skip("embed", "FAIRCAL_TEST_LFW has no images")
        return
    paths = [directory / name for name in find_photos(directory)]
    paths = (paths * (image_count // len(paths) + 1))[:image_count]
    weights, detect = options.weights, find_spec("facenet_pytorch") is not None
    if not detect:
        yield Skip("embed with detection", "facenet_pytorch is not installed")
    if find_spec("torchcodec") is None:
        yield Skip("JPEG decoding on the GPU (Pillow was timed)", "torchcodec is not installed")
    if weights and (weights / "facenet-webface.pt").exists():
        backbones = {"FaceNet": Backbone("facenet-webface", weights=weights)}
    else:
        backbones = {
            "FaceNet with random weights": Backbone(random_facenet(), preprocess="facenet")
        }
    if weights and (weights / "sface.onnx").exists():
        backbones["SFace"] = Backbone("sface", weights=weights)
    else:
        yield Skip("embed, SFace", "FAIRCAL_TEST_WEIGHTS has no sface.onnx")
    for name, backbone in backbones.items():
        run = partial(embed, backbone.to(options.device), paths, detect=detect, progress=False)
        (seconds,), (faces,) = race(run, rounds=1)
        work = f"embed, {name}, JPEG photos {'with' if detect else 'without'} detection"
        note = f"{backbone.runtime}; no face in {len(faces.failed)}"
        yield Row(work, seconds, len(paths), note=note)


def random_facenet() -> FaceNet:
    torch.manual_seed(0)
    model = FaceNet()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):  # which keeps the activations at a usual size
            torch.nn.init.kaiming_normal_(layer.weight)
    return model
