"""The offset formula, on random tensors."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.interpolate import make_interp_spline
from torch.nn.functional import normalize
from torch.testing import assert_close

from benchmarks.inputs import create_offset_formula
from faircal_torch.core.errors import InputError
from faircal_torch.kernels import dispatch, reference, scoring
from faircal_torch.kernels.formula import AS_IS, MAX_FUSED_HIDDEN_UNITS
from faircal_torch.kernels.offset_formula import interpolate

WIDTH, CPU = 37, torch.device("cpu")
FACES = normalize(torch.randn(60, WIDTH, generator=torch.Generator().manual_seed(1)).double())
FORMULA = create_offset_formula(WIDTH)


def test_compute_offsets_matches_numpy():
    projection, biases, weights, limits, _ = (x.double().numpy() for x in FORMULA.fused)
    products = FACES.numpy() @ projection.T + biases
    expected = (products[:, 0] + np.hypot(products[:, 1:], 1) @ weights).clip(*limits)
    assert_close(FORMULA.states(FACES).numpy(), expected[:, None])


def test_interpolate_matches_scipy_and_inverts():
    curve, values = FORMULA.fused.constants.double(), torch.linspace(-2, 2, 401).double()
    mapped = interpolate(curve, values)
    assert_close(mapped.numpy(), make_interp_spline(*curve.numpy(), k=1)(values.numpy()))
    assert_close(interpolate(curve.flip(0), mapped), values)


@pytest.mark.parametrize("name", FORMULA.fused._fields)
def test_tensor_of_wrong_shape_never_reaches_a_kernel(name):
    truncated = FORMULA.fused._replace(**{name: getattr(FORMULA.fused, name)[..., 1:]})
    faces = FACES.float()
    with dispatch.compiling_from(1), pytest.raises(InputError, match=f"its {name} must have shape"):
        scoring.score_rows(FORMULA._replace(fused=truncated), faces, faces, AS_IS, CPU)


@pytest.mark.parametrize("hidden_count", [MAX_FUSED_HIDDEN_UNITS, MAX_FUSED_HIDDEN_UNITS + 1])
def test_scoring_is_fused_up_to_the_hidden_unit_limit(hidden_count, device):
    faces = torch.cat([FACES, 5 * FACES.flip(1), torch.zeros(1, WIDTH)]).float().to(device)
    pairs = torch.randint(len(faces), (999, 2), generator=torch.Generator().manual_seed(0))
    formula, pairs = create_offset_formula(WIDTH, hidden_count, device), pairs.to(device)
    for call in (
        lambda z: scoring.score_rows(formula, *z[pairs.T], AS_IS, faces.device),
        lambda z: scoring.score_pairs(formula, z, pairs, AS_IS, faces.device),
        lambda z: scoring.score_matrix(formula, z[:50], z[50:], AS_IS, faces.device),
    ):
        with dispatch.compiling_from(1):
            found = call(faces)
        assert (dispatch.last_path() == "torch") == (hidden_count > MAX_FUSED_HIDDEN_UNITS)
        assert_close(found, call(faces.double()).float(), atol=1e-4, rtol=0, equal_nan=True)


def test_score_rows_gradients():
    score = partial(reference.score_rows, FORMULA, output=AS_IS)
    halves = [half.clone().requires_grad_() for half in FACES[:12].chunk(2)]
    assert torch.autograd.gradcheck(score, halves, fast_mode=True)
    assert torch.autograd.gradgradcheck(score, halves, fast_mode=True)
