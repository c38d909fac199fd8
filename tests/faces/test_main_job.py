"""embed, fit, score, search and verify on the 600 LFW images, with each real backbone."""

import csv
import json
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from faircal_torch import Gallery, load, read_faces, write_faces
from faircal_torch.cli import main
from faircal_torch.kernels import dispatch, scan

WEIGHT_FILES = {"sface": "sface.onnx", "facenet-webface": "facenet-webface.pt"}
FUSED_BACKENDS = {"cpu": "numba", "cuda": "triton"}
DEGRADED_COUNT = 100  # the default, 1,250, would triple the forward passes
JOBS = [
    pytest.param((name, device), id=f"{name}-{device}", marks=marks)
    for name in WEIGHT_FILES
    for device, marks in (("cpu", []), ("cuda", [pytest.mark.gpu]))
]

pytestmark = pytest.mark.filterwarnings("error:A fused kernel")


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def get_identity(name):
    return name.partition("/")[0]


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module", params=JOBS)
def job(request, lfw, weights, tmp_path_factory):
    """Embeds all images and fits on 60 identities. The other 60 are held out."""
    name, device = request.param
    pytest.importorskip("facenet_pytorch", reason="facenet_pytorch is not installed")
    images, weight_file = (
        path.resolve(True) for path in (lfw / "images", weights / WEIGHT_FILES[name])
    )
    directory = tmp_path_factory.mktemp("main_job")
    model_options = ["--backbone", name, "--weights", weight_file, "--device", device]
    embed_options = "--degraded-count", DEGRADED_COUNT, "-o", directory / "all.npz"
    assert run_command("embed", images, *model_options, *embed_options) == 0

    faces = read_faces(directory / "all.npz")
    rows = torch.arange(len(faces))
    held_out_rows = rows[300:]
    is_probe = held_out_rows % 5 == 0
    subsets = {
        "fit": rows[:300],
        "probes": held_out_rows[is_probe],
        "gallery": held_out_rows[~is_probe],
    }
    for subset, subset_rows in subsets.items():
        write_faces(faces.take(subset_rows), directory / f"{subset}.npz")
    calibrator_path = directory / "cal.safetensors"
    assert run_command("fit", directory / "fit.npz", "--device", device, "-o", calibrator_path) == 0

    held_out = faces.take(held_out_rows)
    assert not {*map(get_identity, held_out.names)} & {*map(get_identity, faces.names[:300])}
    name_pairs = list(combinations(held_out.names, 2))
    return SimpleNamespace(
        name=name,
        device=device,
        images=images,
        directory=directory,
        model_options=model_options,
        calibrator_path=calibrator_path,
        faces=faces,
        held_out=held_out,
        name_pairs=name_pairs,
        is_genuine=[get_identity(a) == get_identity(b) for a, b in name_pairs],
    )


@pytest.fixture
def small_calls_are_fused(monkeypatch):
    """600 images are below the sizes from which the commands compile a kernel."""
    monkeypatch.setattr(dispatch, "HUGE", 1)
    monkeypatch.setattr(scan, "FUSED_TOP", 1)
    with dispatch.compiling_from(1):
        yield


def test_embed_command_matches_reference_embeddings(job, lfw):
    assert len(job.faces) == 600
    assert len(job.faces.degraded.embeddings) == DEGRADED_COUNT
    assert not job.faces.failed  # so no group has fewer faces found than with any other detector
    reference = np.load(lfw / f"{job.name}.npz")
    row_of = {name: row for row, name in enumerate(reference["names"])}
    expected = torch.tensor(reference["embeddings"][[row_of[name] for name in job.faces.names]])
    cosines = torch.cosine_similarity(job.faces.embeddings, expected.float())
    assert cosines.median() > 0.97
    assert cosines.min() > 0.5  # the same face of each photo was chosen; another gives under 0.3
    assert cosines.quantile(0.01) > 0.8


def test_score_command_separates_held_out_identities(job, small_calls_are_fused):
    pytest.importorskip("polars", reason="polars is not installed")
    pairs_path, scores_path = job.directory / "pairs.csv", job.directory / "scores.csv"
    with pairs_path.open("w", newline="") as file:
        csv.writer(file).writerows([("image1", "image2"), *job.name_pairs])
    inputs = job.calibrator_path, job.directory / "all.npz", "--pairs", pairs_path
    assert run_command("score", *inputs, "--device", job.device, "-o", scores_path) == 0
    assert dispatch.last_path() == FUSED_BACKENDS[job.device]
    log_odds = [float(row["log_odds"]) for row in read_csv(scores_path)]
    assert roc_auc_score(job.is_genuine, log_odds) >= 0.99


def test_search_command_ranks_the_probe_identity_first(job, small_calls_are_fused):
    pytest.importorskip("polars", reason="polars is not installed")
    hits_path = job.directory / "hits.csv"
    inputs = job.calibrator_path, job.directory / "gallery.npz", job.directory / "probes.npz"
    assert run_command("search", *inputs, "--top=1", "--device", job.device, "-o", hits_path) == 0
    assert dispatch.last_path() == FUSED_BACKENDS[job.device]
    hits = read_csv(hits_path)
    assert len(hits) == 60
    assert np.mean([get_identity(hit["probe"]) == get_identity(hit["match"]) for hit in hits]) > 0.9


def test_python_api_scores_and_searches_held_out_identities(job, small_calls_are_fused):
    """The work of `score` and `search`, which also runs without polars."""
    cal = load(job.calibrator_path, job.device)
    pairs = torch.triu_indices(len(job.held_out), len(job.held_out), 1).T
    log_odds = cal.score_pairs(job.held_out, pairs, log_odds=True)
    assert dispatch.last_path() == FUSED_BACKENDS[job.device]
    assert roc_auc_score(job.is_genuine, log_odds.cpu()) >= 0.99

    enrolled, probes = (read_faces(job.directory / f"{name}.npz") for name in ("gallery", "probes"))
    hits = Gallery(cal, enrolled).search(probes, k=1)
    assert dispatch.last_path() == FUSED_BACKENDS[job.device]
    matches = zip(probes.names, hits.names, strict=True)
    assert np.mean([get_identity(probe) == get_identity(hit) for probe, (hit,) in matches]) > 0.9


def test_verify_command_accepts_genuine_and_rejects_impostor(job, capsys):
    first, *others = (job.images / name for name in job.held_out.names)
    options = *job.model_options, "--fpr=0.01", "--json"
    for second, is_genuine in ((others[0], True), (others[-1], False)):
        exit_status = run_command("verify", job.calibrator_path, first, second, *options)
        assert exit_status == (0 if is_genuine else 1)
        assert json.loads(capsys.readouterr().out)["accept"] == is_genuine
