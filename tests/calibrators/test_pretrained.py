"""`fit` and `adapt` from the SFace starter, and the merging of threshold tables."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from faircal_torch import CohortCal, load, read_faces
from faircal_torch.calibrators.thresholds import find, merge_tables
from faircal_torch.cli import main
from faircal_torch.core.labels import encode_labels
from faircal_torch.data import folder_identities
from faircal_torch.verifier import load_starter

RATES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
SOURCE_TABLE = torch.tensor([[1e-4, 1e-3, 1e-2, 1e-1], [8.0, 6.0, 4.0, 2.0]])


@pytest.fixture(scope="module")
def starter():
    return load_starter("sface")


@pytest.fixture(scope="module")
def select_faces(lfw, starter):
    """A function from an identity count to LFW's `Faces` of so many, and their identity IDs."""
    faces = replace(read_faces(lfw / "sface.npz"), origin=starter.origin)
    identity_ids = encode_labels(folder_identities(faces.names)).codes
    candidates = (identity_ids.bincount() == 3).nonzero()[:, 0]

    def select(identity_count):
        rows = torch.isin(identity_ids, candidates[:identity_count]).nonzero()[:, 0]
        return faces.take(rows), identity_ids[rows]

    return select


def assert_thresholds_not_lower(cal, starter):
    assert cal.thresholds[0, 0] == starter.thresholds[0, 0]
    for fpr in RATES:
        minimum = starter.threshold(fpr, inner_product=True)
        assert cal.threshold(fpr, inner_product=True) >= minimum - 1e-5, fpr


@pytest.mark.parametrize("identity_count", [3, 15, 100])
def test_fit_begins_from_the_starter(identity_count, select_faces, starter, tmp_path):
    faces, identity_ids = select_faces(identity_count)
    CohortCal().fit(faces, identities=identity_ids).save(tmp_path / "cal.safetensors")
    cal = load(tmp_path / "cal.safetensors")
    assert "FairFace" in cal.summary()["public data"]
    assert cal.summary()["people"] == identity_count
    assert_thresholds_not_lower(cal, starter)
    actual, expected = (c.face_states(starter.anchors) for c in (cal, starter))
    assert (actual - expected).square().mean().sqrt() < 0.3 * expected.std()


def test_pretrained_false_and_other_backbones_use_no_starter(select_faces):
    faces, identity_ids = select_faces(15)
    expected = CohortCal().fit(faces.embeddings, identities=identity_ids)
    fingerprint = [-value for value in faces.origin.fingerprint]
    other_faces = replace(faces, origin=replace(faces.origin, fingerprint=fingerprint))
    for cal in (
        CohortCal(pretrained=False).fit(faces, identities=identity_ids),
        CohortCal().fit(other_faces, identities=identity_ids),
        load_starter("sface").fit(other_faces, identities=identity_ids),
    ):
        assert "public data" not in cal.summary()
        assert cal.anchors is None
        assert torch.equal(cal.thresholds, expected.thresholds)
        assert torch.equal(cal.projection, expected.projection)


@pytest.mark.parametrize("identity_count", [15, 100])
def test_adapt_keeps_the_rates_of_the_starter(identity_count, select_faces, starter):
    adapted = starter.adapt(select_faces(identity_count)[0])
    assert adapted.summary()["public data"] == starter.summary()["public data"]
    assert_thresholds_not_lower(adapted, starter)


def test_verify_decides_at_1e_4_after_adapt_on_15_identities(
    select_faces, starter, lfw, weights, tmp_path, capsys
):
    starter.adapt(select_faces(15)[0]).save(path := tmp_path / "adapted.safetensors")
    directories = sorted(entry for entry in (lfw / "images").iterdir() if entry.is_dir())
    images = [min(directory.iterdir()) for directory in directories[:2]]
    assert main(["verify", *map(str, [path, *images, "--weights", weights, "--json"])]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["fpr"], result["accept"]) == (1e-4, False)


@pytest.mark.parametrize(
    ("thresholds", "is_minimum", "expected"),
    [
        ([5.0, 1.0], False, [9.0, 7.0, 5.0, 1.0]),
        ([5.0, 1.0], True, [9.0, 7.0, 5.0, 2.0]),
        ([3.0, 2.5], False, [8.0, 6.0, 3.0, 2.5]),
        ([3.0, 2.5], True, [8.0, 6.0, 4.0, 2.5]),
    ],
)
def test_merge_tables_extends_to_lower_rates(thresholds, is_minimum, expected):
    merged = merge_tables(SOURCE_TABLE, is_minimum, torch.tensor([[1e-2, 1e-1], thresholds]))
    assert_close(merged, torch.stack([SOURCE_TABLE[0], torch.tensor(expected)]))


def test_merge_tables_with_a_missing_table():
    empty = torch.empty(2, 0)
    for source, table in ((None, SOURCE_TABLE), (empty, SOURCE_TABLE), (SOURCE_TABLE, empty)):
        assert torch.equal(merge_tables(source, True, table), SOURCE_TABLE)


@given(st.integers(0, 10**6), st.booleans())
def test_merge_tables_is_monotonic_and_supports_the_rates_of_both(seed, is_minimum):
    draws = torch.rand(2, 2, 6, generator=torch.Generator().manual_seed(seed)).sort().values
    source, table = (torch.stack([10 ** (5 * x - 5), -10 * y]) for x, y in draws)
    rates, thresholds = merged = merge_tables(source, is_minimum, table)
    assert (rates.diff() > 0).all()
    assert (thresholds.diff() <= 0).all()
    assert rates[0] == min(source[0, 0], table[0, 0])
    for rate, threshold in table.T.tolist():
        assert find(merged, rate) >= threshold
    for rate, threshold in merged.T.tolist() if is_minimum else ():
        assert threshold >= (find(source, rate) or -torch.inf)
