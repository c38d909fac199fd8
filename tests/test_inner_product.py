"""Encoded vectors rank and decide as the scoring calls do."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from faircal_torch import Baseline, CohortCal, Faces, FairCal, InputError, load
from faircal_torch.synthetic import synthetic_faces

EMBEDDINGS, IDENTITIES, _ = synthetic_faces(n_people=260, photos=3, width=32)
PROBES, GALLERY = 3 * EMBEDDINGS[600::3], EMBEDDINGS[601:].half()
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module", params=["cohortcal", "beta", "isotonic"])
def cal(request):
    unfitted = CohortCal() if request.param == "cohortcal" else Baseline(map=request.param)
    return unfitted.fit(EMBEDDINGS[:600], identities=IDENTITIES[:600])


def test_calibrated_inner_products_equal_score_matrix(cal):
    raw = cal.encode_probes(PROBES) @ cal.encode_gallery(GALLERY).T
    assert raw.dtype == torch.float32
    # At a step of an isotonic map, the rounding of a float32 cosine moves the log-odds.
    is_smooth = getattr(cal, "map", None) != "isotonic"
    for options in ({}, {"log_odds": is_smooth}, {"prior": 0.5}):
        expected = cal.score_matrix(PROBES, GALLERY, **options)
        assert_close(cal.calibrate_scores(raw.numpy(), **options), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("fpr", [0.01, 0.001])
def test_raw_threshold_gives_the_same_decisions(cal, fpr):
    raw = cal.encode_probes(PROBES) @ cal.encode_gallery(GALLERY).T
    scores = cal.score_matrix(PROBES, GALLERY, log_odds=True)
    expected = scores >= cal.threshold(fpr, log_odds=True)
    assert expected.any()
    assert torch.equal(raw >= cal.threshold(fpr, inner_product=True, prior=0.3), expected)


def test_failed_image_encodes_to_nan(cal):
    faces = Faces(EMBEDDINGS[:2], ["a", "b"], {"b": "no face found"})
    raw = cal.encode_probes(faces) @ cal.encode_gallery(faces).T
    assert cal.calibrate_scores(raw).isnan().tolist() == [[False, True], [True, True]]
    with pytest.raises(InputError, match="faces"):
        cal.encode_gallery(torch.zeros(1, 32))


def test_other_calibrators_are_refused():
    faircal = FairCal(4, shrinkage=0.5).fit(EMBEDDINGS, identities=IDENTITIES)
    released = [
        load(FIXTURES / f"format-2/{name}.safetensors") for name in ("cohortcal", "baseline")
    ]
    for cal in (faircal, *released):
        with pytest.raises(InputError, match="not an inner product"):
            cal.encode_gallery(EMBEDDINGS)
        with pytest.raises(InputError, match="not an inner product"):
            cal.threshold(0.01, inner_product=True)
