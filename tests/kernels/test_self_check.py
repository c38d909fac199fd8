"""A wrong kernel is rejected at its first use, and a correct one never is."""

import functools
import warnings
from importlib import import_module

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from faircal_torch import CohortCal, FairCal
from faircal_torch.kernels import dispatch, scan, scoring, self_check
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.kernels.formula import AS_IS, COSINES
from faircal_torch.synthetic import synthetic_faces

pytestmark = pytest.mark.filterwarnings("error:A fused kernel", "ignore:At rates up to")

CALIBRATORS = {
    "beta": lambda: FairCal(9, shrinkage=0),
    "isotonic": lambda: FairCal(4, map="isotonic", shrinkage=0),
    "binning": lambda: FairCal(4, map="binning", shrinkage=0),
    "cohortcal": CohortCal,
}
CALLS = {
    "score_rows": lambda cal, table: cal(table, table.flip(0)),
    "score_pairs": lambda cal, table: cal.score_pairs(table, torch.arange(len(table)).view(-1, 2)),
    "score_matrix": lambda cal, table: cal.score_matrix(table[:50], table),
}
CORRUPTIONS = {
    "offset": lambda scores: scores + 0.03,
    "nan": lambda scores: scores * torch.nan,
    "nan dropped": lambda scores: scores.nan_to_num(),
    "last row": lambda scores: torch.cat([scores[:-1], scores[:1]]),
}
TOP_CORRUPTIONS = {
    "scores": lambda scores, rows: (scores + 0.1, rows),
    "rows": lambda scores, rows: (scores, rows.flip(1)),
    "best omitted": lambda scores, rows: (scores[:, 1:], rows[:, 1:]),
}


@functools.cache
def fit_calibrator(name, common_offset=0, device="cpu"):
    """A calibrator and its embeddings. With `common_offset=10`, impostor cosines are 0.99."""
    table, identities, _ = synthetic_faces(n_people=200, photos=3, width=24)
    table = normalize(normalize(table) + common_offset / 24**0.5)
    return CALIBRATORS[name]().fit(table, identities=identities).to(device), table.to(device)


def corrupt_kernel(monkeypatch, device, name, corrupt):
    backend = dispatch.fused_path(device)
    kernel = getattr(backend, name)
    monkeypatch.setattr(backend, name, lambda *args, **options: corrupt(kernel(*args, **options)))


def run_with_one_warning(function):
    """The result of the first call, after asserting that only it warns and both run in torch."""
    with pytest.warns(RuntimeWarning, match="KernelMismatchError") as caught:
        result = function()
    assert len(caught) == 1
    assert dispatch.last_path() == "torch"
    with warnings.catch_warnings(action="error"):
        assert_close(function(), result, equal_nan=True)
    assert dispatch.last_path() == "torch"
    return result


@pytest.fixture(autouse=True)
def reset_dispatch_state(monkeypatch):
    for name, empty in (("_compiled", set()), ("_broken", set()), ("_failures", {})):
        monkeypatch.setattr(dispatch, name, empty)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("call", CALLS)
def test_wrong_scoring_kernel_falls_back_to_torch(call, corruption, device, monkeypatch):
    cal, table = fit_calibrator("beta", 0, device)
    corrupt_kernel(monkeypatch, device, call, CORRUPTIONS[corruption])
    with dispatch.compiling_from(1):
        scores = run_with_one_warning(lambda: CALLS[call](cal, table))
    assert_close(scores, CALLS[call](cal, table.double()).float(), atol=1e-4, rtol=0)
    assert "differ from the reference" in dispatch.obstacle(device)


@pytest.mark.parametrize("name", CALIBRATORS)
def test_wrong_states_fall_back_to_torch(name, device, monkeypatch):
    cal, table = fit_calibrator(name, 0, device)
    corrupt_kernel(
        monkeypatch, device, "describe", lambda d: d._replace(states=d.states.roll(1, 0))
    )
    with dispatch.compiling_from(1):
        run_with_one_warning(lambda: CALLS["score_pairs"](cal, table))


@pytest.mark.parametrize("value", [torch.nan, 0.0, 1.0])
def test_degenerate_first_input_does_not_hide_a_wrong_kernel(value, monkeypatch):
    cal, _ = fit_calibrator("beta")
    rows = torch.full((2, cal.width), value)
    corrupt_kernel(monkeypatch, cal.device, "score_rows", lambda scores: scores.flip(0))
    with dispatch.compiling_from(1):
        run_with_one_warning(
            lambda: scoring.score_rows(cal.formula(), rows, rows, AS_IS, cal.device)
        )


def test_wrong_cosine_kernel_falls_back_to_torch(device, monkeypatch):
    table = torch.randn(40, 19, generator=torch.Generator().manual_seed(0)).to(device)
    monkeypatch.setattr(dispatch, "HUGE", 1)
    corrupt_kernel(monkeypatch, device, "score_pairs", lambda cosines: cosines * 1.001)
    cosines = run_with_one_warning(lambda: pair_cosines(table, torch.arange(40).view(-1, 2)))
    assert_close(cosines, torch.cosine_similarity(table[::2], table[1::2]))


@pytest.mark.parametrize("name", ["beta", "cohortcal"])
@pytest.mark.parametrize("corruption", TOP_CORRUPTIONS)
def test_wrong_top_kernel_falls_back_to_torch(corruption, name, device, monkeypatch):
    cal, table = fit_calibrator(name, 0, device)
    formula, kernels = (
        cal.formula(),
        import_module(".scan", dispatch.fused_path(device).__package__),
    )
    faces, kernel = scan.describe(formula, table), kernels.top
    probes = scan.take(faces, slice(1))
    expected = scan.top(formula, probes, faces, 3)

    def find_top(formula, probes, faces, sketch, k):
        found = scan.best_of(*kernel(formula, probes, faces, sketch, k + 1), k + 1)
        return tuple(part[:, :k] for part in TOP_CORRUPTIONS[corruption](*found))

    monkeypatch.setattr(kernels, "top", find_top)
    found = run_with_one_warning(lambda: scan.top(formula, probes, faces, 3, wait=True))
    assert_close(found, expected)


def test_above_kernel_that_omits_pairs_falls_back_to_torch(monkeypatch):
    cal, table = fit_calibrator("beta")
    formula, kernels = cal.formula(), import_module("faircal_torch.kernels.cpu.scan")
    faces, kernel = scan.describe(formula, table), kernels.above
    expected = scan.above(formula, faces, 0.0)
    monkeypatch.setattr(scan, "FUSED_ABOVE", 1)
    monkeypatch.setattr(kernels, "above", lambda *args: kernel(*args[:-1], args[-1] + 1))
    assert_close(run_with_one_warning(lambda: scan.above(formula, faces, 0.0)), expected)


def test_scan_kernel_that_ignores_offsets_falls_back_to_torch(monkeypatch):
    cal, table = fit_calibrator("cohortcal")
    formula, kernels = cal.formula(), import_module("faircal_torch.kernels.cpu.scan")
    faces, kernel = scan.describe(formula, table), kernels.above
    expected = scan.above(formula, faces, 0.0)
    monkeypatch.setattr(kernels, "above", lambda _, *args: kernel(COSINES, *args))
    scan.above(COSINES, faces, 0.5, wait=True)  # passes its own check, which must not count
    assert_close(run_with_one_warning(lambda: scan.above(formula, faces, 0.0, wait=True)), expected)


@pytest.mark.gpu
def test_wrong_describe_kernel_of_a_gallery_falls_back_to_torch(monkeypatch):
    cal, table = fit_calibrator("beta", 0, torch.device("cuda"))
    corrupt_kernel(monkeypatch, cal.device, "describe", lambda d: d._replace(scales=1.1 * d.scales))
    faces = run_with_one_warning(lambda: scan.describe(cal.formula(), table, often=True))
    assert_close(faces, scan.describe(cal.formula(), table))


@pytest.mark.parametrize("name", CALIBRATORS)
def test_correct_scan_kernels_pass_with_steep_maps(name, device, monkeypatch):
    cal, table = fit_calibrator(name, 10, device)
    formula = cal.formula()
    faces = scan.describe(formula, table, often=True)
    monkeypatch.setattr(scan, "FUSED_ABOVE", 1)
    for k in (3, len(table)):
        scan.top(formula, scan.take(faces, slice(20)), faces, k, wait=True)
        assert dispatch.last_path() != "torch"
    scan.above(formula, faces, 0.0)
    assert dispatch.last_path() != "torch"


def test_each_dtype_is_checked_separately(monkeypatch):
    cal, table = fit_calibrator("beta")
    backend = dispatch.fused_path(cal.device)
    kernel = backend.score_rows

    def score_rows(formula, z1, z2, output):
        return kernel(formula, z1, z2, output) + (z1.dtype == torch.float16)

    monkeypatch.setattr(backend, "score_rows", score_rows)
    with dispatch.compiling_from(1):
        cal(table, table)
        run_with_one_warning(lambda: cal(table.half(), table.half()))
        cal(table, table)
    assert dispatch.last_path() == "numba"


@pytest.mark.parametrize("common_offset", [0, 10])
@pytest.mark.parametrize("name", CALIBRATORS)
def test_correct_kernels_pass_with_steep_maps(name, common_offset, device):
    cal, table = fit_calibrator(name, common_offset, device)
    with dispatch.compiling_from(1):
        for call in CALLS.values():
            call(cal, table)
            assert dispatch.last_path() != "torch"


@pytest.mark.parametrize("copy_count", [1, 2])
def test_correct_kernels_pass_with_ties_between_clusters(copy_count, device):
    """Every input is halfway between two centroids. With two copies, so is any embedding."""
    table, identities, _ = synthetic_faces(n_people=200, photos=3, width=24)
    centroids = normalize(table[:18:3]).repeat(copy_count, 1)
    cal = FairCal(centroids=centroids, shrinkage=0).fit(table, identities=identities).to(device)
    first, second = centroids[torch.combinations(torch.arange(6)).T.repeat(1, 20)]
    with dispatch.compiling_from(1):
        for call in CALLS.values():
            call(cal, (first + second).to(device))
            assert dispatch.last_path() != "torch"


def test_check_runs_once_and_leaves_the_random_state(monkeypatch):
    cal, table = fit_calibrator("beta")
    random_state = torch.get_rng_state()
    with dispatch.compiling_from(1):
        cal(table, table)
    assert torch.equal(torch.get_rng_state(), random_state)
    monkeypatch.setattr(self_check, "check_rows", None)
    cal(table[:7], table[:7])
    assert dispatch.last_path() == "numba"


@pytest.mark.gpu
def test_unaligned_input_is_checked_on_an_unaligned_sample(monkeypatch):
    cal, table = fit_calibrator("beta", 0, torch.device("cuda"))
    backend = dispatch.fused_path(cal.device)
    kernel = backend.score_rows

    def score_rows(formula, z1, z2, output):
        return kernel(formula, z1, z2, output) + (z1.data_ptr() % 16 != 0)

    monkeypatch.setattr(backend, "score_rows", score_rows)
    unaligned = torch.cat([table[0, :1], table.flatten()])[1:].view(table.shape)
    with dispatch.compiling_from(1):
        cal(table, table)
        assert dispatch.last_path() == "triton"
        run_with_one_warning(lambda: cal(unaligned, table))


@pytest.mark.gpu
@pytest.mark.parametrize("is_checked", [False, True])
def test_graph_capture_uses_only_checked_kernels(is_checked):
    cal, table = fit_calibrator("beta", 0, torch.device("cuda"))
    others = table.flip(0)
    expected = cal(table, others)  # in torch
    if is_checked:
        cal.warm_up()
    graph = torch.cuda.CUDAGraph()
    with dispatch.compiling_from(1), torch.cuda.graph(graph):
        scores = cal(table, others)
    assert dispatch.last_path() == ("triton" if is_checked else "torch")
    graph.replay()
    assert_close(scores, expected, atol=1e-4, rtol=0)
