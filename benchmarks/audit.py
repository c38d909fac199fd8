"""`faircal evaluate` on LFW and on a score file, as whole processes with intervals and reports.

The peers are timed with their data already loaded, and compute three figures only.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import torch
from betacal import BetaCalibration
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_curve
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from faircal_torch.comparators import AGENDA, FTC, PASS
from faircal_torch.data import PairList, read_faces, read_images, read_pairs
from faircal_torch.evaluation.splits import Split

from .harness import Options, Row
from .scale import Cost, faircal

COLUMNS = ["auroc", "tpr@0.1%", "tpr@1%"]
ROC_PEER = "numpy + scikit-learn, the baseline's ROC only"
SCORE_ROWS, SCORE_PEOPLE = 10_000_000, 50_000


def rows(options: Options) -> Iterator[Row]:
    cost, _ = run(options.device, "demo")
    yield Row("faircal demo", cost.seconds, note=str(cost))
    yield score_file(options.device)
    if options.lfw is not None:
        yield five_folds(options.lfw, options.device)
        yield all_pairs(options.lfw, options.device)
        if options.full:
            yield from training(options.lfw, options.device)


def run(device: torch.device, *arguments: object) -> tuple[Cost, np.ndarray]:
    """The command's cost, and its `COLUMNS` for each method."""
    with TemporaryDirectory() as folder:
        cost = faircal(device, *arguments, "-o", folder)
        return cost, pl.read_csv(Path(folder) / "metrics.csv")[COLUMNS].to_numpy()


def five_folds(lfw: Path, device: torch.device) -> Row:
    faces, pairs = lfw / "facenet-webface.npz", lfw / "pairs-lookalike.csv.gz"
    cost, ours = run(device, "evaluate", faces, "--pairs", pairs, "--methods", "faircal")
    listed = read_pairs(pairs, read_faces(faces))
    start = time.perf_counter()
    theirs = np.mean([peer_fold(listed, fold) for fold in range(1, 6)], axis=0)
    seconds = time.perf_counter() - start
    # The two FairCals have different clusters, so they agree only roughly.
    gaps = agree(ours[0], theirs[0], 0.01), agree(ours[1], theirs[1], 1.5)
    note = f"{cost}; baseline {gaps[0]}, FairCal {gaps[1]}"
    work = "faircal evaluate, Baseline and FairCal, five folds"
    return Row(work, cost.seconds, len(listed), "scikit-learn + betacal", seconds, note)


def peer_fold(listed: PairList, fold: int) -> list[np.ndarray]:
    unit = normalize(listed.faces.embeddings.float().numpy())
    pairs, same, test = listed.pairs.numpy(), listed.same.numpy(), (listed.folds == fold).numpy()
    chunks = np.array_split(pairs, 200)
    cosine = np.concatenate([np.vecdot(unit[c[:, 0]], unit[c[:, 1]]) for c in chunks]).astype(float)
    kmeans = KMeans(100, random_state=0).fit(unit[np.unique(pairs[~test])])
    cells, scaled = kmeans.predict(unit)[pairs], (cosine + 1) / 2
    blend, weights = np.zeros((2, len(pairs)))
    for cell in range(100):
        sides = (cells[:, 0] == cell).astype(int) + (cells[:, 1] == cell)
        train, scored = (sides > 0) & ~test, (sides > 0) & test
        if 0 < same[train].sum() < train.sum() and scored.any():
            beta = BetaCalibration("abm").fit(scaled[train, None], same[train])
            blend[scored] += sides[scored] * train.sum() * beta.predict(scaled[scored])
            weights[scored] += sides[scored] * train.sum()
    faircal = blend[test] / weights[test].clip(min=1)
    return [roc_figures(same[test], scores) for scores in (cosine[test], faircal)]


def all_pairs(lfw: Path, device: torch.device) -> Row:
    path, table, groups = lfw / "facenet-webface.npz", lfw / "images.csv", ["gender", "lookalike"]
    options = "--images", table, "--group", groups[0], "--group", groups[1]
    cost, ours = run(device, "evaluate", path, *options)
    faces = read_faces(path)
    data = read_images(table, faces, group=groups).labelled(faces).usable()

    start, figures, count = time.perf_counter(), [], 0
    for fold in Split.of(data).folds(data):
        unit, people = fold.test.embeddings.numpy(), fold.test.people.numpy()
        upper = np.triu(np.ones((len(unit),) * 2, dtype=bool), 1)
        same = (people[:, None] == people)[upper]
        figures.append(roc_figures(same, (unit @ unit.T)[upper]))
        count += len(same)
    seconds = time.perf_counter() - start
    note = f"{cost}; baseline {agree(ours[0], np.mean(figures, axis=0), 0.1)}; target 20 s and 2 GB"
    work = "faircal evaluate, all pairs of LFW, two attributes, three methods"
    return Row(work, cost.seconds, count, ROC_PEER, seconds, note)


def score_file(device: torch.device) -> Row:
    table = made_up_scores(SCORE_ROWS)
    with TemporaryDirectory() as folder:
        table.write_csv(path := Path(folder, "scores.csv"))
        cost, ours = run(device, "evaluate", "--scores", path, "--similarity", "score")
    start = time.perf_counter()
    theirs = roc_figures(table["same"].to_numpy(), table["score"].to_numpy())
    seconds = time.perf_counter() - start
    note = f"{cost}; baseline {agree(ours[0], theirs, 0.01)}; target 20 s"
    work = "faircal evaluate, a CSV file of scores, three methods"
    return Row(work, cost.seconds, SCORE_ROWS, ROC_PEER, seconds, note)


def made_up_scores(count: int) -> pl.DataFrame:
    """Pairs within four groups, a twentieth of them genuine. Higher groups look more alike."""
    rng = np.random.default_rng(0)
    first, step = rng.integers(SCORE_PEOPLE, size=count), rng.integers(1, SCORE_PEOPLE // 4, count)
    same, group = rng.random(count) < 0.05, first % 4
    second = np.where(same, first, (first + 4 * step) % SCORE_PEOPLE)
    score = (rng.normal(0.02 * group, 0.1) + 0.5 * same).round(6)
    columns = {"id1": first, "id2": second, "same": same.astype(np.int8), "group": group}
    named = pl.format("p{}", "id1").alias("id1"), pl.format("p{}", "id2").alias("id2")
    return pl.DataFrame(columns | {"score": score}).with_columns(named)


def training(lfw: Path, device: torch.device) -> Iterator[Row]:
    """Whether the trained comparators learn: FTC's loss, and how well a probe finds the group."""
    listed = read_pairs(lfw / "pairs-lookalike.csv.gz", read_faces(lfw / "facenet-webface.npz"))
    embeddings, train = listed.faces.embeddings, listed.folds != 5
    groups = torch.full((len(embeddings),), -1).index_put_((listed.pairs,), listed.groups)
    seen, unseen = listed.pairs[train].unique(), listed.pairs[~train].unique()

    def probe(vectors: torch.Tensor) -> str:
        unit = normalize(vectors.float().cpu().numpy())
        probes = {"linear": LogisticRegression(max_iter=1000), "15-NN": KNeighborsClassifier(15)}
        return ", ".join(
            f"{name} {model.fit(unit[seen], groups[seen]).score(unit[unseen], groups[unseen]):.1%}"
            for name, model in probes.items()
        )

    for kind in (FTC, AGENDA, PASS):
        method, start = kind(epochs=5, max_pairs=20_000).to(device), time.perf_counter()
        method.fit(embeddings, listed.pairs[train], listed.same[train], groups=listed.groups[train])
        seconds = time.perf_counter() - start
        if isinstance(method, FTC):
            note = "loss by epoch: " + ", ".join(f"{loss:.3f}" for loss in method.losses)
        else:
            note = f"group found: {probe(method.project(embeddings))}; before: {probe(embeddings)}"
        yield Row(f"{kind.__name__}, 5 epochs on 20,000 pairs", seconds, note=note)


def roc_figures(same: np.ndarray, scores: np.ndarray) -> np.ndarray:
    fpr, tpr, _ = roc_curve(same, scores)
    return 100 * np.array([np.trapezoid(tpr, fpr), *np.interp([1e-3, 1e-2], fpr, tpr)])


def agree(ours: np.ndarray, theirs: np.ndarray, points: float) -> str:
    gap = np.abs(ours - theirs).max()
    if not gap < points:
        raise AssertionError(f"{COLUMNS} are {ours}, and the peer's are {theirs}")
    return f"within {gap:.1g} points"
