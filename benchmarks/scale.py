"""Whole commands, from file to file, at the sizes of IJB-C and of BFW. All data is synthetic.

Each command is timed once, in a process of its own. The files need about 3 GB of scratch space.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
import polars as pl
import torch
from PIL import Image

from faircal_torch import Faces, FairCal, load
from faircal_torch.data import read_faces, read_scores, write_faces
from faircal_torch.synthetic import synthetic_faces

from .harness import Options, Row

WIDTH = 512
BFW_PEOPLE, BFW_PHOTOS, BFW_PAIRS = 800, 25, 923_898
IJB_IMAGES, IJB_TEMPLATES, IJB_PAIRS = 469_375, 23_124, 15_658_489
SCORE_ROWS, SCORE_PEOPLE = 10_000_000, 50_000
FOLDER_SIZES = (5_000, 50_000)

# A forked child's peak memory starts at its parent's, so a small process stands in between.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"peak {self.gigabytes:.2f} GB"


def rows(options: Options) -> Iterator[Row]:
    for job in (small_score, score_table, ijb_size, bfw_sizes, folder_sizes):
        with TemporaryDirectory() as folder:
            yield from job(Path(folder), options.device)


def python(*arguments: object) -> Cost:
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    peak = int(subprocess.check_output(command))
    return Cost(time.perf_counter() - start, peak * (1 if sys.platform == "darwin" else 1024) / 1e9)


def faircal(device: torch.device, *arguments: object) -> Cost:
    return python("-m", "faircal_torch", *arguments, "--device", device)


def score(folder: Path, device: torch.device, pairs: str = "pairs.csv") -> Cost:
    files = [folder / name for name in ("cal.safetensors", "faces.npz", pairs, "scores.csv")]
    return faircal(device, "score", files[0], files[1], "--pairs", files[2], "-o", files[3])


def write_set(folder: Path, n_people: int, photos: int, n_pairs: int) -> np.ndarray:
    """Write faces.npz and pairs.csv, of which a quarter are genuine as in BFW; return the pairs."""
    embeddings = synthetic_faces(n_people, photos, WIDTH).embeddings
    names = pl.Series(
        [f"group_{p % 4}/n{p:06d}/{k:04d}_01.jpg" for p in range(n_people) for k in range(photos)]
    )
    write_faces(Faces(embeddings, names.to_list()), folder / "faces.npz")
    rng = np.random.default_rng(0)
    first, stranger = rng.integers(len(names), size=(2, n_pairs))
    mate = first // photos * photos + (first + rng.integers(1, photos, n_pairs)) % photos
    second = np.where(rng.random(n_pairs) < 0.25, mate, stranger)
    same = (first // photos == second // photos).astype(np.int8)
    table = pl.DataFrame({"image1": names[first], "image2": names[second], "same": same})
    table.write_csv(folder / "pairs.csv")
    return np.stack([first, second], axis=1)


def write_calibrator(folder: Path) -> None:
    embeddings, identities, _ = synthetic_faces(2000, 5, WIDTH)
    cal = FairCal(100, shrinkage=0.5).fit(embeddings, identities=identities)
    cal.save(folder / "cal.safetensors")


def check_scores(folder: Path, pairs: np.ndarray, table: torch.Tensor | None = None) -> str:
    """Compare a thousand rows of scores.csv with a float64 call on their embeddings."""
    written = pl.read_csv(folder / "scores.csv", columns=["probability"]).to_series()
    table = read_faces(folder / "faces.npz").embeddings if table is None else table
    rows = np.linspace(0, len(pairs) - 1, 1000).astype(int)
    expected = load(folder / "cal.safetensors")(*table[pairs[rows]].double().unbind(1))
    error = np.abs(written[rows].to_numpy() - expected.numpy()).max()
    if len(written) != len(pairs) or not error < 1e-4:
        raise AssertionError(f"{len(written)} rows for {len(pairs)} pairs, off by {error}")
    return f"within {error:.0e} of float64"


def small_score(folder: Path, device: torch.device) -> Iterator[Row]:
    pairs = write_set(folder, 120, 5, 6000)
    write_calibrator(folder)
    turns = [(score(folder, device), python("-c", "import torch")) for _ in range(3)]
    ours, peer = (sorted(costs)[1].seconds for costs in zip(*turns, strict=True))
    note = f"median of 3; {check_scores(folder, pairs)}"
    yield Row("faircal score, 6,000 pairs", ours, len(pairs), "import torch", peer, note)


def score_table(folder: Path, device: torch.device) -> Iterator[Row]:
    """Only the reading, in this process: `benchmarks.audit` times the whole audit."""
    rng = np.random.default_rng(0)
    names = pl.Series([f"person_{number:06d}" for number in range(SCORE_PEOPLE)])
    first, second = rng.integers(SCORE_PEOPLE, size=(2, SCORE_ROWS))
    table = {"id1": names[first], "id2": names[second], "group": first % 4}
    pl.DataFrame(table | {"score": rng.random(SCORE_ROWS).round(6)}).write_csv(folder / "s.csv")
    start = time.perf_counter()
    listed = read_scores(folder / "s.csv", similarity="score")
    yield Row("read_scores, 10 million rows", time.perf_counter() - start, len(listed))


def ijb_size(folder: Path, device: torch.device) -> Iterator[Row]:
    write_calibrator(folder)
    pairs = write_set(folder, IJB_IMAGES // 25, 25, IJB_PAIRS)
    cost = score(folder, device)
    note = f"{cost}; {check_scores(folder, pairs)}"
    yield Row("faircal score, IJB-C's size, pairs of photos", cost.seconds, IJB_PAIRS, note=note)

    pairs, pooled = write_ijb_lists(folder)
    cost = score(folder, device, "ijbc_template_pair_label.txt")
    note = f"{cost}; {check_scores(folder, pairs, pooled)}"
    yield Row("faircal score, IJB-C's size and templates", cost.seconds, IJB_PAIRS, note=note)


def write_ijb_lists(folder: Path) -> tuple[np.ndarray, torch.Tensor]:
    """Write IJB's two lists for faces.npz; return the pairs and the templates' summed photos."""
    faces = read_faces(folder / "faces.npz")
    images = np.arange(len(faces))
    templates = images * IJB_TEMPLATES // len(faces)
    pairs = np.random.default_rng(0).integers(IJB_TEMPLATES, size=(IJB_PAIRS, 2))
    lists = {
        "face_tid_mid": [faces.names, templates, images],
        "template_pair_label": [*pairs.T, (pairs[:, 0] == pairs[:, 1]).astype(np.int8)],
    }
    for name, columns in lists.items():
        table = pl.DataFrame(dict(zip("abc", columns, strict=True)))
        table.write_csv(folder / f"ijbc_{name}.txt", separator=" ", include_header=False)
    sums = torch.zeros(IJB_TEMPLATES, WIDTH)
    return pairs, sums.index_add_(0, torch.from_numpy(templates), faces.embeddings)


def bfw_sizes(folder: Path, device: torch.device) -> Iterator[Row]:
    once: dict[str, Cost] = {}
    for times in (1, 10):
        pairs = write_set(folder, times * BFW_PEOPLE, BFW_PHOTOS, times * BFW_PAIRS)
        inputs = (folder / "faces.npz", "--pairs", folder / "pairs.csv")
        costs = {"fit": faircal(device, "fit", *inputs, "-o", folder / "cal.safetensors")}
        costs["score"] = score(folder, device)
        agreement = check_scores(folder, pairs)
        for command, cost in costs.items():
            growth = cost.seconds / once.setdefault(command, cost).seconds
            note = f"{cost}; {growth:.1f} times the time of 1x; {agreement}"
            yield Row(
                f"faircal {command}, {times}x BFW's size", cost.seconds, len(pairs), note=note
            )


def folder_sizes(folder: Path, device: torch.device) -> Iterator[Row]:
    """The model is one matrix, so that what grows with the folder is not hidden behind it."""
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        tiny (float[B, 3, 8, 8] x) => (float[B, {WIDTH}] y) {{ f = Flatten(x) y = MatMul(f, w) }}
    """)
    weights = rng.normal(size=(3 * 8 * 8, WIDTH)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "tiny.onnx")
    options = (
        "--backbone",
        folder / "tiny.onnx",
        "--preprocess=facenet",
        "--size=8",
        "--no-detect",
    )
    for made, size in zip((0, *FOLDER_SIZES), FOLDER_SIZES, strict=False):
        for number in range(made, size):
            path = folder / f"photos/person_{number // 25:06d}/{number:07d}.bmp"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
        output = folder / f"{size}.npz"
        cost = faircal(device, "embed", folder / "photos", *options, "-o", output)
        note = f"{cost}; the file has {output.stat().st_size / 1e9:.2f} GB"
        yield Row(f"faircal embed, {size:,} crops, tiny model", cost.seconds, size, note=note)
