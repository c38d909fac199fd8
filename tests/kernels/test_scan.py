"""The scan, on each path, against the whole matrix in float64.

With no GPU, Triton's interpreter runs its kernels on the CPU.
"""

import functools
from importlib import import_module

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from benchmarks.inputs import create_offset_formula
from faircal_torch import FairCal
from faircal_torch.kernels import bounds, dispatch, reference, scan, tiled_scan
from faircal_torch.kernels.formula import AS_IS, COSINES, KNOT_COUNT, Formula, OffsetTensors
from faircal_torch.synthetic import synthetic_faces

FITS = {
    "beta": lambda: FairCal(12, shrinkage=0.05),
    "isotonic": lambda: FairCal(5, map="isotonic", shrinkage=0),
    "binning": lambda: FairCal(5, map="binning", shrinkage=0),
}
# A user's formula need not rise with the cosine.
FALLING = Formula(lambda unit: unit[:, :1], lambda cosine, a, b: (a * b)[..., 0] - cosine.square())
NAMES = [*FITS, "offsets", "cosines", "falling"]


@functools.cache
def case(name, device="cpu"):
    """A formula, 700 faces of which two have no direction, and their scores."""
    table, identities, _ = synthetic_faces(n_people=350, photos=2, width=37)
    formula = {"cosines": COSINES, "falling": FALLING}.get(name)
    if name == "offsets":
        formula = create_offset_formula(37, device=device)
    formula = formula or FITS[name]().fit(table, identities=identities).to(device).formula()
    table = table + 0.05 * table.flip(0)  # or pairs would lie on the very steps of a map
    table = table.to(device) * torch.linspace(0.1, 9, len(table), device=device)[:, None]
    table[3], table[300] = torch.nan, 0
    exact = reference.describe(formula, table.double())
    scores = reference.score_matrix(formula, exact, exact, AS_IS).nan_to_num(-torch.inf)
    return formula, scan.describe(formula, table), scores


# With no GPU, the interpreter runs this case.
TRITON = pytest.param("triton", marks=[pytest.mark.gpu] if torch.cuda.is_available() else [])


@pytest.fixture(params=["torch", "numba", TRITON])
def place(request, monkeypatch):
    """Sends even small scans down one path, in several tiles, and gives its device."""
    device = "cuda" if request.param == "triton" and torch.cuda.is_available() else "cpu"
    case(request.node.callspec.params.get("name", "beta"), device)  # whose fit scans too
    monkeypatch.setattr(tiled_scan, "TILES", {"cpu": 1 << 16})
    monkeypatch.setattr(tiled_scan, "ENCODED_VALUE_COUNT", 400 * 37)
    if request.param == "torch":
        yield "cpu"
        return
    if request.param == "triton":
        pytest.importorskip("triton")
        kernels = import_module("faircal_torch.kernels.cuda.scan")
        monkeypatch.setattr(kernels, "FACES", 512)
        monkeypatch.setattr(kernels, "CEILINGS", 3 * 512)
        path = import_module("faircal_torch.kernels.cuda.path")
        monkeypatch.setattr(dispatch, "fused_path", lambda device: path)
    monkeypatch.setattr(scan, "FUSED_TOP", 1)
    monkeypatch.setattr(scan, "FUSED_ABOVE", 1)
    yield device
    if request.node.callspec.params.get("name") != "falling":
        assert dispatch.last_path() == request.param


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n_probes", [1, 37])
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")  # the interpreter sees NaN
def test_top_is_that_of_the_whole_matrix(place, request, name, n_probes):
    if "triton" in request.node.name and place == "cpu":
        n_probes = min(n_probes, 4)  # the interpreter takes one probe at a time, slowly
    formula, faces, scores = case(name, place)
    found, rows = scan.top(formula, scan.take(faces, slice(n_probes)), faces, 4)
    assert_close(found.double(), scores[:n_probes].topk(4).values, atol=2e-3, rtol=1e-3)
    own = scores[:n_probes].gather(1, rows.clamp(min=0))
    assert_close(found.double(), own, atol=2e-3, rtol=1e-3)
    assert all(len(set(row)) == 4 or row == [-1] * 4 for row in rows.tolist())
    assert ((rows == -1) == found.isinf()).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("with_others", [False, True])
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_above_is_that_of_the_whole_matrix(place, request, name, with_others):
    formula, faces, scores = case(name, place)
    count = 60 if "triton" in request.node.name else 700
    some, scores = scan.take(faces, slice(count)), scores[:count, :count].cpu()
    floor = float(scores[scores.isfinite()].quantile(0.96))
    pairs, found = scan.above(formula, some, floor, some if with_others else None)
    assert pairs.tolist() == sorted(map(list, set(map(tuple, pairs.tolist()))))
    apart = ~found.double().isclose(scores[*pairs.T], atol=2e-3, rtol=1e-3)
    assert apart.sum() <= len(found) // 5000 * ("isotonic" in name)  # cosines on its very steps
    assert (found >= floor).all()
    wanted = scores >= floor + 1e-4
    wanted = wanted if with_others else wanted.triu(1)
    assert with_others or (pairs[:, 0] < pairs[:, 1]).all()
    assert wanted[*pairs.T].sum() == wanted.sum() > 0


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_offset_scans_read_only_the_given_states_and_the_curve(place):
    generator = torch.Generator().manual_seed(0)
    table, offsets = torch.randn(60, 37, generator=generator), torch.randn(60, generator=generator)
    curve = torch.linspace(-1, 1, KNOT_COUNT).expand(2, -1).to(place)
    formula = Formula(None, None, OffsetTensors(*[curve[:0]] * 4, curve))
    faces = scan.describe(COSINES, table.to(place))._replace(states=offsets[:, None].to(place))
    raw = normalize(table.double()) @ normalize(table.double()).T - offsets[:, None] - offsets
    for min_score in (-torch.inf, -1.5, 2, torch.inf):
        pairs, scores = scan.above(formula, faces, min_score)
        assert torch.equal(pairs, (raw >= min_score).triu(1).nonzero())
        assert_close(scores, raw[*pairs.T].float())
    scores, rows = scan.top(formula, scan.take(faces, slice(2)), faces, 4)
    assert torch.equal(rows.cpu(), raw[:2].topk(4).indices)
    assert_close(scores.cpu(), raw[:2].topk(4).values.float())


@pytest.mark.parametrize("slope_factor", [1e-3, 1, 1e3])
def test_above_keeps_a_pair_that_scores_exactly_the_minimum(slope_factor):
    formula, faces, _ = case("offsets")
    curve = formula.fused.constants * torch.tensor([[1], [slope_factor]])
    formula = formula._replace(fused=formula.fused._replace(constants=curve))
    faces = scan.take(faces, slice(40))
    pairs, scores = scan.above(formula, faces, -torch.inf)
    for min_score in scores[::10].tolist():
        assert torch.equal(scan.above(formula, faces, min_score)[0], pairs[scores >= min_score])


@pytest.mark.parametrize("name", ["beta", "offsets"])
@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_missing_places_are_marked(place, name):
    formula, faces, _ = case(name, place)
    found, rows = scan.top(formula, scan.take(faces, slice(1)), scan.take(faces, slice(2, 5)), 4)
    assert sorted(rows[0, :2].tolist()) == [0, 2]
    assert rows[0, 2:].tolist() == [-1, -1] and found[0, 2:].isneginf().all()


def test_faces_closer_than_int8_can_tell_are_ranked_exactly(place):
    generator = torch.Generator().manual_seed(0)
    table = normalize(torch.randn(400, 37, generator=generator))
    table[100:300] = table[100] + 0.003 * torch.randn(200, 37, generator=generator)
    faces = scan.describe(COSINES, table.to(place))
    probes = scan.describe(COSINES, (table[:5] + table[100]).to(place))
    exact = normalize(probes.vectors.double()) @ normalize(faces.vectors.double()).T
    assert torch.equal(scan.top(COSINES, probes, faces, 4)[1], exact.topk(4).indices)


@pytest.mark.parametrize("shared, spike", [(0, 0), (30, 0), (0, 50)])
def test_a_sketch_never_understates_a_cosine(shared, spike):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(300, 64, generator=generator) + shared
    table[::2, 0] *= 1 + spike
    levels, terms, _ = bounds.sketch(scan.describe(COSINES, table))
    step, offset, error, length = terms.double().T[:, :, None]
    rounded = levels * step
    limits = rounded @ rounded.T + offset + offset.T + error * length.T + length * error.T
    margins = limits - normalize(table.double()) @ normalize(table.double()).T
    assert margins.min() >= 0 and margins.max() < (0.001 if shared else 0.05)


def test_nothing_to_scan():
    _, faces, _ = case("cosines")
    none = scan.take(faces, slice(0))
    assert scan.above(COSINES, none, 0.0)[0].shape == (0, 2)
    assert scan.top(COSINES, none, faces, 3)[1].shape == (0, 3)
    assert (scan.top(COSINES, faces, none, 3)[1] == -1).all()
