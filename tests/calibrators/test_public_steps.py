"""`face_states` and `pair_log_odds` give what the scoring calls give."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from faircal_torch import load
from faircal_torch.synthetic import synthetic_faces
from faircal_torch.verifier import load_starter

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))


def assert_steps_match_forward(cal, embeddings):
    """Compare on all pairs of `embeddings`, and return the `[N, N]` log-odds."""
    unit = normalize(embeddings)
    states = cal.face_states(unit)
    actual = cal.pair_log_odds(unit @ unit.T, states[:, None], states[None])
    z1, z2 = embeddings[torch.cartesian_prod(*[torch.arange(len(unit))] * 2).T]
    assert_close(actual.flatten(), cal(z1, z2, log_odds=True), atol=1e-3, rtol=1e-4)
    return actual


def copy_by_state_dict(cal):
    result = type(cal)()
    result.load_state_dict(cal.state_dict())
    return result


COPY_FUNCTIONS = {
    "original": lambda cal: cal,
    "pickle": lambda cal: pickle.loads(pickle.dumps(cal)),
    "deepcopy": copy.deepcopy,
    "state_dict": copy_by_state_dict,
}


@pytest.fixture(params=EXPECTED["calibrators"])
def guarded(request):
    """A calibrator of format 2, inputs of which some activate its guard, and their log-odds."""
    cal = load(FIXTURES / f"{request.param}.safetensors")
    expected = torch.tensor(EXPECTED["calibrators"][request.param]["score_matrix"])
    return cal, torch.tensor(EXPECTED["inputs"][str(cal.width)]), expected


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
def test_new_calibrators(fitted, labelled, copy_name):
    assert_steps_match_forward(COPY_FUNCTIONS[copy_name](fitted), labelled[0][:20])


def test_starter():
    starter = load_starter("sface")
    assert_steps_match_forward(starter, torch.tensor(EXPECTED["inputs"]["128"]))


@pytest.mark.parametrize("copy_name", COPY_FUNCTIONS)
def test_guarded_calibrators(guarded, copy_name):
    original, inputs, expected = guarded
    cal = COPY_FUNCTIONS[copy_name](original)
    if cal is not original:
        original.guard.zero_()  # the copy must not read the original's buffers
    assert_close(assert_steps_match_forward(cal, inputs), expected, atol=1e-3, rtol=0)


def test_adapt_keeps_the_guard_and_refit_removes_it(guarded):
    cal, inputs, expected = guarded
    embeddings, identity_ids, _ = synthetic_faces(n_people=40, photos=2, width=cal.width)
    adapted = cal.adapt(normalize(embeddings[::2] - embeddings.mean(0)))
    cal.fit(embeddings, identities=identity_ids)
    assert cal.guard is None
    new = type(cal)(**cal.settings).fit(embeddings, identities=identity_ids)
    assert_close(assert_steps_match_forward(cal, inputs), assert_steps_match_forward(new, inputs))
    assert_close(assert_steps_match_forward(adapted, inputs), expected, atol=1e-3, rtol=0)


def test_load_state_dict_replaces_a_guarded_state_and_restores_it(guarded):
    cal, inputs, expected = guarded
    state = cal.state_dict()
    embeddings, identity_ids, _ = synthetic_faces(n_people=20, photos=2, width=cal.width)
    new = type(cal)().fit(embeddings, identities=identity_ids)
    cal.load_state_dict(new.state_dict())
    assert_close(assert_steps_match_forward(cal, inputs), assert_steps_match_forward(new, inputs))
    new.load_state_dict(state)
    assert_close(assert_steps_match_forward(new, inputs), expected, atol=1e-3, rtol=0)
