"""The numba and Triton kernels against the float64 reference.

With no GPU, Triton's interpreter runs the kernels on the CPU.
"""

import copy
import functools
from importlib import import_module

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from benchmarks.inputs import create_offset_formula
from faircal_torch import Baseline, CohortCal, FairCal
from faircal_torch.kernels import reference
from faircal_torch.kernels.cpu import path as cpu
from faircal_torch.kernels.formula import AS_IS, COSINES, PIECEWISE, RAW_SCORES, Output
from faircal_torch.synthetic import synthetic_faces

# The interpreter's numpy sees NaN, and the overflow of rows that are then scaled and taken again.
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning")

# Widths and counts that fill no tile evenly; 150 centroids take two passes on a GPU.
CASES = {
    "beta": (37, lambda: FairCal(150, shrinkage=0)),
    "wide": (512, lambda: FairCal(20, shrinkage=0.1)),
    "baseline": (37, Baseline),
    "isotonic": (37, lambda: FairCal(7, map="isotonic", shrinkage=0.3)),
    "binning": (37, lambda: FairCal(7, map="binning", shrinkage=0)),
    "cohortcal": (37, CohortCal),
}


@functools.cache
def case(name):
    width, make = CASES[name]
    table, identities, _ = synthetic_faces(n_people=340, photos=3, width=width)
    lengths = torch.logspace(-3, 3, 270)[:, None]
    # Other people than those fitted on, whose cosines would sit exactly on an isotonic map's knots.
    return make().fit(table[270:], identities=identities[270:]), table[:270] * lengths


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def path(request):
    """A fused path and the device that it runs on."""
    if request.param == "cpu":
        return cpu, "cpu"
    pytest.importorskip("triton")
    cuda = import_module("faircal_torch.kernels.cuda.path")
    if request.param == "cuda":
        return cuda, "cuda"
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU")
    return cuda, "cpu"


def run(path, formula, table, pairs, output):
    faces, few = path.describe(formula, table), path.describe(formula, table[:131])
    return [
        path.score_rows(formula, table[pairs[:, 0]], table[pairs[:, 1]], output),
        path.score_pairs(formula, faces, pairs, output),
        path.score_matrix(formula, few, faces, output),
        path.score_pairs(COSINES, faces, pairs, AS_IS),
    ]


def compare(path, name, output, change=lambda table: table):
    """Within 1e-4 of the reference. On a step of a map, or in the log-odds of a face with itself,
    the cosine's last bits decide: there the reference is taken a float32 rounding to either side.
    """
    (module, device), (cal, table) = path, case(name)
    table = change(table.clone())
    pairs = torch.randint(len(table), (333, 2), generator=torch.Generator().manual_seed(0))
    pairs[:90] = torch.arange(0, 270, 3)[:, None] + torch.tensor([0, 1])
    formula = cal.cpu().formula()

    def expected(nudge):
        nudged = formula._replace(log_odds=lambda c, *states: formula.log_odds(c + nudge, *states))
        return run(reference, nudged, table.double(), pairs, output)

    rounding = 5e-7 if formula.fused.kind == PIECEWISE or output.log_odds else 0
    lowest, highest = expected(-rounding), expected(rounding)
    found = run(module, cal.to(device).formula(), table.to(device), pairs.to(device), output)
    for ours, low, high in zip(found, lowest, highest, strict=True):
        assert ours.dtype == torch.float32
        ours = ours.cpu().double()
        assert torch.equal(ours.isnan(), low.isnan())
        assert_close(ours, ours.clamp(low, high), atol=1e-4, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", CASES)
def test_probabilities(path, name):
    compare(path, name, Output(False))


@pytest.mark.parametrize("name", ["beta", "cohortcal"])
def test_shifted_log_odds(path, name):
    compare(path, name, Output(True, -2.5))


@pytest.mark.parametrize("name", ["beta", "isotonic", "cohortcal"])
def test_unusable_rows_spoil_only_their_own_scores(path, name):
    def spoil(table):
        table[3, 5], table[6], table[9, 0], table[12] = torch.nan, 0, torch.inf, 1e25
        return table

    compare(path, name, Output(False), spoil)


@pytest.mark.parametrize(("width", "hidden_count"), [(37, 1), (512, 63), (128, 64), (37, 127)])
def test_offset_kernels_match_float64(path, width, hidden_count):
    module, device = path
    formula = create_offset_formula(width, hidden_count, device)
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(75, width, generator=generator)
    table[:50] += table[70] * torch.linspace(-4, 4, 50)[:, None]  # cosines from -0.9 to 0.9
    table = (table * torch.logspace(-3, 3, 75)[:, None]).to(device)
    table[60], table[61] = torch.nan, 0
    pairs = torch.randint(75, (333, 2), generator=generator).to(device)

    faces, exact = module.describe(formula, table), reference.describe(formula, table.double())
    assert_close(faces.states, exact.states.float(), atol=1e-6, rtol=0, equal_nan=True)
    assert all((faces.states == limit).any() for limit in formula.fused.limits)
    raw = reference.score_matrix(RAW_SCORES, exact, exact, AS_IS)
    assert torch.bucketize(raw[raw.isfinite()], formula.fused.constants[0]).bincount().all()
    expected = run(reference, formula, table.double(), pairs, Output(True, 1.5))
    found = run(module, formula, table, pairs, Output(True, 1.5))
    assert_close(found, [scores.float() for scores in expected], atol=1e-4, rtol=0, equal_nan=True)
    found = module.score_matrix(RAW_SCORES, reference.describe(formula, table), faces, AS_IS)
    assert_close(found, raw.float(), atol=3e-6, rtol=0, equal_nan=True)


def test_a_changed_calibrator_is_laid_out_afresh(path):
    (module, device), (cal, table) = path, case("wide")
    cal, table = copy.deepcopy(cal).to(device), table[120:150].to(device)
    before = module.describe(cal.formula(), table).states
    cal.centroids.copy_(cal.centroids.flip(0))
    after = module.describe(cal.formula(), table).states
    assert not torch.equal(before, after)
    assert_close(after, reference.describe(cal.formula(), table).states)


def test_half_precision_and_strided_input(path):
    def strided(table):
        return normalize(table).half().T.contiguous().T

    compare(path, "beta", Output(False), strided)


@pytest.mark.parametrize("offset", [0, 10])
def test_near_ties_go_to_the_float64_centroid(path, offset):
    """Faces a hair from the border of two clusters, also where all faces point one way."""
    module, device = path
    generator = torch.Generator().manual_seed(0)
    centroids = normalize(torch.randn(40, 96, generator=generator) + offset)
    table, identities, _ = synthetic_faces(n_people=30, photos=2, width=96)
    cal = FairCal(centroids=centroids).fit(table, identities=identities)
    cal.cells[:, 0] = torch.arange(40)
    first, second = centroids[torch.randint(40, (2, 300), generator=generator)]
    faces = first.lerp(second, 0.5 + 1e-4 * (1 + offset) * torch.randn(300, 1).sign())
    expected = torch.cdist(normalize(faces.double()), centroids.double()).argmin(1)
    found = module.describe(cal.to(device).formula(), faces.to(device)).states[:, 0]
    assert torch.equal(found.cpu().long(), expected)
