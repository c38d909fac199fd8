"""Every calibrator behaves as an `nn.Module`, and its ways of scoring agree."""

import copy
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from faircal_torch import Baseline, CohortCal, Faces, FairCal, InputError, load
from faircal_torch.calibrators import base
from faircal_torch.core.origin import Origin
from faircal_torch.synthetic import synthetic_faces


@pytest.fixture
def two(labelled):
    table, pairs, _ = labelled
    return table[pairs[:200, 0]], table[pairs[:200, 1]]


def test_the_three_calls_agree_and_are_symmetric(fitted, labelled, two, device):
    cal = copy.deepcopy(fitted).to(device)
    scores = cal(*two)
    assert scores.device.type == device.type
    assert_close(scores.cpu(), fitted(*two), atol=1e-4, rtol=0)
    for other in (
        cal(*two[::-1]),
        cal.score_pairs(labelled[0], labelled[1][:200]),
        cal.score_matrix(*two).diagonal(),
        cal(*two, log_odds=True).sigmoid(),
    ):
        assert_close(other, scores, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_float_type_and_length(fitted, two, dtype):
    z1, z2 = (z.to(dtype) for z in two)
    scores = fitted(z1 * 64, z2 / 4)
    assert scores.dtype == torch.promote_types(dtype, torch.float32)
    assert_close(scores.float(), fitted(z1.float(), z2.float()), atol=1e-4, rtol=0)


def test_arrays_of_any_layout(fitted, two):
    z1, z2 = (z.numpy().copy() for z in two)
    z1.flags.writeable = False
    found = fitted(z1[::-1], np.asfortranarray(z2.astype(">f4"))[::-1])
    assert_close(found.flip(0), fitted(*two))


def test_empty_input(fitted, labelled):
    table = labelled[0]
    assert fitted(table[:0], table[:0]).shape == (0,)
    assert fitted.score_pairs(table, np.empty((0, 2), int)).shape == (0,)
    assert fitted.score_matrix(table[:0], table[:3]).shape == (0, 3)
    assert fitted.score_matrix(table[:3], table[:0]).shape == (3, 0)


def test_casts_autocast_and_copies_change_nothing(fitted, two):
    expected = fitted(*two)
    assert torch.equal(copy.deepcopy(fitted).half()(*two), expected)
    assert torch.equal(copy.deepcopy(fitted).to(torch.bfloat16).double()(*two), expected)
    assert torch.equal(pickle.loads(pickle.dumps(fitted))(*two), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(fitted(*two), expected)


def test_state_dict_fills_a_fresh_instance_inside_a_parent(fitted, two):
    parent = torch.nn.ModuleDict({"cal": type(fitted)()})
    parent.load_state_dict(torch.nn.ModuleDict({"cal": fitted}).state_dict())
    assert torch.equal(parent.cal(*two), fitted(*two))
    assert parent.cal.summary() == fitted.summary()
    assert repr(parent.cal) == repr(fitted)


def test_state_of_another_method_is_refused(labelled):
    with pytest.raises(InputError, match="of a baseline calibrator"):
        FairCal().load_state_dict(Baseline().fit(*labelled).state_dict())


def test_gradients(fitted, two):
    inputs = [z[:4].double().requires_grad_() for z in two]
    assert torch.autograd.gradcheck(
        lambda *z: fitted(*z, log_odds=True), inputs, eps=1e-9, atol=1e-4
    )


def test_compile_traces_one_graph(fitted, two):
    torch.compiler.reset()
    compiled = torch.compile(fitted, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*two), fitted(*two))


def test_compile_with_inductor(labelled, two, device):
    cal = FairCal(8).to(device).fit(*labelled)
    two = [z.to(device) for z in two]
    assert_close(torch.compile(cal, fullgraph=True)(*two), cal(*two), atol=1e-4, rtol=0)


def test_log_odds_keep_ranking_where_probabilities_round_to_one(labelled):
    angles = torch.linspace(0.2, 0.01, 50)
    z1, z2 = torch.zeros(2, 50, labelled[0].shape[1])
    z1[:, 0], z2[:, 0], z2[:, 1] = 1, angles.cos(), angles.sin()
    cal = Baseline().fit(*labelled)
    assert cal(z1, z2)[-1] == 1
    assert (cal(z1, z2, log_odds=True).diff() > 0).all()


def test_failed_photos_are_left_out_of_fit_and_score_nan(labelled):
    table, pairs, same = labelled
    table = table.clone()
    table[7] = torch.nan
    faces = Faces(table, [str(row) for row in range(len(table))], {"7": "no face"})
    missing = (pairs == 7).any(1)
    cal = FairCal(4).fit(faces, pairs, same)
    scores = cal.score_pairs(faces, pairs)
    assert torch.equal(scores.isnan(), missing)
    clean = FairCal(4).fit(table, pairs[~missing], same[~missing])
    assert_close(clean.score_pairs(table, pairs[~missing]), scores[~missing])
    assert cal.score_matrix(faces, table[:3]).isnan().any(1).nonzero().tolist() == [[7]]
    assert cal(faces, faces).isnan().nonzero().tolist() == [[7]]


def test_another_backbone_is_refused(labelled):
    table, pairs, same = labelled

    def faces(**changes):
        origin = {"backbone": "one", "preprocess": {"size": 112}, "fingerprint": [1.0, 0.0]}
        return Faces(table, list(map(str, range(len(table)))), origin=Origin(**origin | changes))

    cal = Baseline().fit(faces(), pairs, same)
    assert cal.score_pairs(faces(backbone="renamed"), pairs).isfinite().all()
    with pytest.raises(InputError, match="weights differ"):
        cal.score_pairs(faces(fingerprint=[0.0, 1.0]), pairs)
    with pytest.raises(InputError, match="size 160, not 112"):
        cal.score_pairs(faces(preprocess={"size": 160}), pairs)


def test_failed_image_with_a_finite_row_scores_nan(fitted, labelled):
    faces = Faces(labelled[0][:3].clone(), ["a", "b", "c"], {"b": "no face"})
    is_failed = torch.tensor([False, True, False])
    assert torch.equal(fitted(faces, labelled[0][:3]).isnan(), is_failed)
    assert torch.equal(fitted.score_pairs(faces, [[0, 0], [0, 1], [0, 2]]).isnan(), is_failed)
    assert torch.equal(fitted.score_matrix(faces, faces).isnan(), is_failed[:, None] | is_failed)
    assert torch.equal(faces.embeddings, labelled[0][:3])


def test_two_backbones_are_refused_and_adapt_records_the_backbone(fitted, labelled):
    first, second = (
        Faces(labelled[0][:120], list(map(str, range(120))), origin=Origin(name, {}, fingerprint))
        for name, fingerprint in (("first", [1.0, 0.0]), ("second", [0.0, 1.0]))
    )
    for score in (fitted, fitted.score_matrix):
        with pytest.raises(InputError, match="weights differ"):
            score(first, second)
    adapted = fitted.adapt(first)
    assert (fitted.origin, adapted.origin) == (None, first.origin)
    with pytest.raises(InputError, match="weights differ"):
        adapted(second, second)


def test_adapt_on_15_identities_keeps_the_supported_rates(fitted, labelled):
    adapted = fitted.adapt(labelled[0][:60])
    assert adapted.thresholds[0, 0] == fitted.thresholds[0, 0]
    assert (adapted.thresholds[1].diff() <= 0).all()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_failed_refit_keeps_the_earlier_fit(fitted, two, error, monkeypatch, tmp_path):
    """The error comes after the new formula is stored, and before its thresholds are."""
    cal, faces = copy.deepcopy(fitted), synthetic_faces(n_people=30, photos=3, width=16)
    monkeypatch.setattr(base, "make_promise", Mock(side_effect=error))
    with pytest.raises(error):
        cal.fit(faces.embeddings, identities=faces.identities)
    assert_close(cal.state_dict(), fitted.state_dict(), atol=0, rtol=0)
    cal.save(tmp_path / "cal.safetensors")
    for restored in (cal, load(tmp_path / "cal.safetensors")):
        assert torch.equal(restored(*two), fitted(*two))


def test_a_state_can_be_assigned_to_a_module_on_meta(fitted, two):
    with torch.device("meta"):
        fresh = type(fitted)()
    fresh.load_state_dict(fitted.state_dict(), assign=True)
    assert torch.equal(fresh(*two), fitted(*two))


@pytest.mark.parametrize("method", [FairCal, CohortCal])
def test_a_fit_works_under_the_programs_torch_settings(method, labelled, two):
    people = torch.arange(len(labelled[0])) // 4
    cal, expected = method(), method().fit(labelled[0], identities=people)(*two)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.device("meta"):
            cal.fit(labelled[0], identities=people)
    finally:
        torch.set_default_dtype(torch.float32)
    scores = cal(two[0].requires_grad_(), two[1])
    scores.sum().backward()
    assert (scores - expected).abs().mean() < 0.02
