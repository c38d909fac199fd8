"""FairCal's clusters of degraded copies."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

from faircal_torch import Baseline, Faces, FairCal, load
from faircal_torch.calibrators.maps import KINDS, fit_maps
from faircal_torch.core.faces import DegradedCopies
from faircal_torch.synthetic import synthetic_faces

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # a fit's notes

EMBEDDING_DIM, FIT_COUNT, FPR = 64, 600, 1e-3


def degrade_embeddings(embeddings, min_strength=0.3):
    """Move each embedding toward one fixed direction, as blur does."""
    direction = normalize(torch.randn(1, EMBEDDING_DIM, generator=torch.Generator().manual_seed(1)))
    strengths = torch.linspace(min_strength, 2, len(embeddings))[:, None]
    return normalize(normalize(embeddings) + strengths * direction)


def build_faces(embeddings, source_rows=None):
    source_rows = torch.arange(0, len(embeddings), 2) if source_rows is None else source_rows
    copies = degrade_embeddings(embeddings[source_rows])
    degraded = DegradedCopies(copies, source_rows, torch.zeros_like(source_rows))
    return Faces(embeddings, [str(row) for row in range(len(embeddings))], degraded=degraded)


def compute_rates(calibrator, first, second, identity_ids):
    """Return the FPR and TPR of all pairs of different rows."""
    threshold = calibrator.threshold(FPR, log_odds=True)
    is_accepted = calibrator.score_matrix(first, second, log_odds=True) >= threshold
    is_genuine = identity_ids[:, None] == identity_ids
    is_distinct = ~torch.eye(len(first), dtype=torch.bool)
    return is_accepted[~is_genuine].float().mean(), is_accepted[
        is_genuine & is_distinct
    ].float().mean()


@pytest.fixture(scope="module")
def split():
    embeddings, identity_ids, _ = synthetic_faces(n_people=350, photos=3, width=EMBEDDING_DIM)
    faces = build_faces(embeddings[:FIT_COUNT])
    return faces, identity_ids[:FIT_COUNT], embeddings[FIT_COUNT:], identity_ids[FIT_COUNT:]


@pytest.mark.parametrize("map_type", KINDS)
@pytest.mark.parametrize("settings", [{"n_clusters": 6, "shrinkage": 0.5}, {}], ids=str)
def test_copies_lower_only_the_scores_of_degraded_pairs(split, map_type, settings, tmp_path):
    faces, fit_ids, clean, test_ids = split
    settings = settings | {"map": map_type, "n_bins": 1500}
    plain = FairCal(**settings).fit(replace(faces, degraded=None), identities=fit_ids)
    FairCal(**settings).fit(faces, identities=fit_ids).save(tmp_path / "cal.safetensors")
    calibrator = load(tmp_path / "cal.safetensors")
    degraded = degrade_embeddings(clean, min_strength=1)

    assert compute_rates(plain, degraded, degraded, test_ids)[0] > 100 * FPR
    assert compute_rates(calibrator, degraded, degraded, test_ids)[0] < 0.005
    for second, tolerance in ((clean, 0.01), (degraded, 0.05)):
        expected = compute_rates(plain, clean, second, test_ids)[1]
        assert compute_rates(calibrator, clean, second, test_ids)[1] > expected - tolerance
    threshold = calibrator.threshold(FPR, log_odds=True)
    assert (calibrator(degraded, degraded, log_odds=True) >= threshold).all()


@pytest.mark.parametrize(
    "calibrator",
    [
        Baseline(),
        FairCal(shrinkage=0),
        FairCal(shrinkage=1),
        FairCal(centroids=torch.eye(4, EMBEDDING_DIM)),
    ],
    ids=["baseline", "shrinkage=0", "shrinkage=1", "centroids"],
)
def test_exact_modes_ignore_copies(split, calibrator):
    faces, identity_ids, *_ = split
    expected = calibrator.fit(replace(faces, degraded=None), identities=identity_ids).state_dict()
    torch.testing.assert_close(
        calibrator.fit(faces, identities=identity_ids).state_dict(), expected
    )


def test_calibration_set_of_degraded_faces_keeps_its_tpr(split):
    faces, fit_ids, clean, test_ids = split
    faces, test = build_faces(degrade_embeddings(faces.embeddings)), degrade_embeddings(clean)
    plain = FairCal().fit(replace(faces, degraded=None), identities=fit_ids)
    calibrator = FairCal().fit(faces, identities=fit_ids)
    expected = compute_rates(plain, test, test, test_ids)[1]
    assert compute_rates(calibrator, test, test, test_ids)[1] > expected - 0.01


@pytest.mark.parametrize("source_rows", [torch.tensor([0]), torch.arange(12).repeat(20)])
def test_copies_of_under_five_identities_add_no_centroid(split, source_rows):
    faces, identity_ids, *_ = split
    assert len(identity_ids[source_rows].unique()) < 5
    calibrator = FairCal().fit(build_faces(faces.embeddings, source_rows), identities=identity_ids)
    assert calibrator.summary()["degraded clusters"] == 0
    assert len(calibrator.centroids) == calibrator.summary()["clusters"]


@pytest.mark.parametrize("map_type", KINDS)
def test_shift_scores_moves_the_reference_value(map_type):
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(5000, generator=generator, dtype=torch.float64)
    is_genuine = torch.rand(5000, generator=generator) < scores
    maps = fit_maps(map_type, scores, is_genuine).select_clusters([0, 0])
    reference, offsets, clusters = scores[0], torch.tensor([0.1, 1.0]), torch.arange(2)
    moved = (reference.atanh() + offsets).tanh().double()
    actual = maps.shift_scores(reference, offsets).log_odds(moved, clusters)
    torch.testing.assert_close(actual, maps.log_odds(reference, clusters), atol=0.02, rtol=0)
