"""Which path a call takes, and that large calls give the reference's answers."""

import copy
import gc
import os
import subprocess
import sys
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from faircal_torch import CohortCal, FairCal
from faircal_torch.kernels import dispatch, reference, streaming
from faircal_torch.kernels.cosines import pair_cosines
from faircal_torch.kernels.cpu import pairs as cpu_pairs
from faircal_torch.kernels.cpu import path as cpu
from faircal_torch.kernels.cpu import threads
from faircal_torch.kernels.formula import AS_IS, COSINES
from faircal_torch.synthetic import synthetic_faces

SETUP = """
import os, sys, torch
from faircal_torch import FairCal
from faircal_torch.synthetic import synthetic_faces
table, identities, _ = synthetic_faces(n_people=80, photos=3, width=50)
cal = FairCal(5, shrinkage=0).fit(table, identities=identities)
"""


def run_python(code, **variables):
    subprocess.run([sys.executable, "-c", SETUP + code], env=os.environ | variables, check=True)


def fit(method, device="cpu"):
    table, identities, _ = synthetic_faces(n_people=150, photos=3, width=24)
    return method().to(device).fit(table, identities=identities), table


@pytest.mark.parametrize("method", [FairCal, CohortCal])
def test_large_calls_are_fused_and_right(method, device, monkeypatch):
    cal, table = fit(method, device)
    pairs = torch.randint(len(table), (dispatch.LARGE + 7, 2), dtype=torch.int32)
    z1, z2 = table[pairs[:, 0]], table[pairs[:, 1]]
    expected = cal.score_pairs(table.double(), pairs).float()
    expected_matrix = cal.score_matrix(z1[:4000].double(), table.double()).float()

    assert dispatch.fused_path(cal.device) is not reference
    for name in ("score_rows", "score_pairs", "score_matrix"):
        monkeypatch.delattr(reference, name)
    monkeypatch.setattr(streaming, "HOST_CHUNK_BYTES", 1 << 17)  # on a GPU, many copies
    assert_close(cal(z1, z2), expected, atol=1e-4, rtol=0)
    assert_close(cal.score_pairs(table, pairs), expected, atol=1e-4, rtol=0)
    assert_close(cal.score_matrix(z1[:4000], table), expected_matrix, atol=1e-4, rtol=0)


def test_warm_up_brings_small_calls_onto_the_kernels(monkeypatch):
    cal, table = fit(FairCal)
    monkeypatch.setattr(dispatch, "_compiled", set())
    calls = []
    score_rows = cpu.score_rows
    monkeypatch.setattr(cpu, "score_rows", lambda *a, **k: calls.append(1) or score_rows(*a, **k))
    before = cal(table, table.flip(0))
    assert not calls
    cal.warm_up()
    calls.clear()
    assert_close(cal(table, table.flip(0)), before, atol=1e-4, rtol=0)
    assert len(calls) == 1


@pytest.mark.parametrize("method", [FairCal, CohortCal])
@pytest.mark.parametrize("count", [0, 1, 3, 7])
def test_tiny_fused_calls_are_right(method, count, device):
    cal, table = fit(method, device)
    cal.warm_up()
    few, pairs = table[:count], torch.arange(2 * count).view(-1, 2)
    for call in (
        lambda cast: cal(cast(few), cast(table[9 : 9 + count])),
        lambda cast: cal.score_pairs(cast(table), pairs),
        lambda cast: cal.score_matrix(cast(few), cast(table)),
        lambda cast: cal.score_matrix(cast(table), cast(few)),
    ):
        scores = call(torch.Tensor.float)
        assert (
            dispatch.last_path() == (dispatch.fused_path(cal.device) if count else reference).NAME
        )
        assert scores.is_contiguous()
        assert_close(scores, call(torch.Tensor.double).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", [FairCal, CohortCal])
def test_the_kernels_follow_a_changed_calibrator(method):
    cal, table = fit(method)

    def check(cal):
        fused = cal.warm_up()(table, table.flip(0), log_odds=True)
        assert dispatch.last_path() == "numba"
        exact = cal(table.double(), table.flip(0).double(), log_odds=True)
        assert_close(fused, exact.float(), atol=1e-3, rtol=1e-4)
        return fused

    first = check(cal)
    other, identities, _ = synthetic_faces(n_people=150, photos=3, width=24, seed=1)
    second = check(cal.fit(other, identities=identities))
    (cal.cells if method is FairCal else cal.biases).data.mul_(0.5)
    third = check(cal)
    assert not torch.allclose(first, second)
    assert not torch.allclose(second, third)
    (cal.centroids if method is FairCal else cal.projection).numpy()[0] += 0.1
    fourth = check(cal)
    assert not torch.allclose(third, fourth)
    with torch.inference_mode():
        assert torch.equal(check(copy.deepcopy(cal)), fourth)

    gc.collect()
    kept = len(cpu._models)
    del cal
    gc.collect()
    assert len(cpu._models) == kept - 1


@pytest.mark.parametrize("fault", ["import", "compile"])
def test_scoring_goes_on_in_torch_when_a_kernel_fails(fault, monkeypatch):
    def fail(*_, **__):
        raise ImportError("no numba") if fault == "import" else RuntimeError("no numba")

    cal, table = fit(FairCal)
    pairs = torch.randint(len(table), (dispatch.LARGE, 2))
    monkeypatch.setattr(dispatch, "_broken", set())
    monkeypatch.setattr(dispatch, "_failures", {})
    monkeypatch.setattr(*(dispatch, "fused_path") if fault == "import" else (cpu, "describe"), fail)
    with pytest.warns(RuntimeWarning, match="plain torch"):
        scores = cal.score_pairs(table, pairs)
    assert_close(scores, cal.score_pairs(table.double(), pairs).float(), atol=1e-4, rtol=0)
    assert "no numba" in dispatch.obstacle(cal.device)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(cal.score_pairs(table, pairs), scores)
    assert dispatch.last_path() == "torch"


def test_products_stay_exact_where_the_program_allows_less(device):
    cal, table = fit(CohortCal, device)
    expected = cal.score_matrix(table[:99].double(), table.double()).float()
    torch.set_float32_matmul_precision("medium")
    try:
        found = cal.score_matrix(table[:99].clone().requires_grad_(), table)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("n_faces", "width", "n_pairs"),
    [(1, 1, 1), (3, 5000, 257), (3000, 130, 70_001), (100_000, 16, 40_000), (70_000, 3, 31)],
)
def test_pairs_come_back_in_order_whatever_the_grid(n_faces, width, n_pairs, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(n_faces, width, generator=generator)
    pairs = torch.randint(n_faces, (n_pairs, 2), generator=generator)
    pairs[0] = n_faces - 1
    monkeypatch.setattr(threads, "MIN_BYTES_PER_SHARE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(threads, "_omp_parallel", None)
    found = cpu.score_pairs(COSINES, reference.stateless(table), pairs, AS_IS)
    assert_close(found, torch.cosine_similarity(*table[pairs.T]))


def test_a_grid_covers_the_table_with_few_cells():
    sizes = 2 ** (torch.rand(500, 3, generator=torch.Generator().manual_seed(0)) * 26)
    for n_faces, width, n_pairs in sizes.long().tolist():
        grid = cpu_pairs._grid(n_faces, width, n_pairs)
        assert grid.n_long << grid.long >= n_faces and grid.n_short << grid.short >= n_faces
        assert grid.n_long * grid.n_short <= max(1, min(n_pairs, cpu_pairs.MAX_CELLS))
    assert 512 << cpu_pairs._grid(200_000, 512, 12_000_000).long == cpu_pairs.LONGEST


def test_a_table_scores_the_same_wherever_it_lies_in_memory():
    cal, table = fit(FairCal)
    pairs = torch.randint(len(table), (dispatch.LARGE, 2))
    shifted = torch.cat([torch.zeros(1), table.flatten()])[1:].view(table.shape)
    assert torch.equal(cal.score_pairs(shifted, pairs), cal.score_pairs(table, pairs))


def test_a_large_table_is_never_copied(monkeypatch):
    cal, table = fit(FairCal)
    monkeypatch.setattr(cpu, "LARGEST_COPY", table.nbytes - 1)
    monkeypatch.setattr(cpu, "_aligned_copy", None)
    shifted = torch.cat([torch.zeros(1), table.flatten()])[1:].view(table.shape)
    cal.score_pairs(shifted, torch.randint(len(table), (dispatch.LARGE, 2)))
    assert dispatch.last_path() == "numba"


@pytest.mark.parametrize("team", ["torch's", "plain threads"])
def test_shares_are_all_run_and_their_errors_raised(team, monkeypatch):
    if team == "plain threads":
        monkeypatch.setattr(threads, "_omp_parallel", None)
    numbers, out = np.arange(1000), np.zeros(1000)
    threads.share_out(7, lambda some, into: np.add(some, into, out=into), numbers, out)
    assert (out == numbers).all()

    def interrupted(some):
        if 500 in some:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.share_out(7, interrupted, numbers)


def test_ctrl_c_is_never_lost():
    run_python("""
import random, signal
z1, z2 = table[torch.randint(240, (2, 6000))]
cal.warm_up()
sys.unraisablehook = lambda lost: lost.exc_type is KeyboardInterrupt and os._exit(1)
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
for _ in range(100):
    try:
        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 3e-3))
        while True:
            cal(z1, z2)
    except KeyboardInterrupt:
        pass
""")


def test_a_forked_process_scores_on_several_threads():
    run_python("""
import signal
z1, z2 = table[torch.randint(240, (2, 20_000))]
expected = cal.warm_up()(z1, z2).numpy()
if not os.fork():
    signal.alarm(30)
    os._exit(int((cal(z1, z2).numpy() != expected).any()))
assert os.wait()[1] == 0
""")


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")  # within torch.func.jvp
def test_every_kind_of_gradient_survives_warm_up():
    cal, table = fit(CohortCal)
    z1, z2, direction = table[:12].split(4)

    cal.warm_up()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(cal(forward_ad.make_dual(z1, direction), z2)).tangent
    _, pushed = torch.func.jvp(lambda z: cal(z, z2), (z1,), (direction,))
    biases = cal.biases.clone().requires_grad_()
    torch.func.functional_call(cal, {"biases": biases}, (z1, z2)).sum().backward()
    z = z1.clone().requires_grad_()
    cal(z, z2).sum().backward()
    assert_close(tangent, (z.grad * direction).sum(1))
    assert_close(pushed, tangent)
    assert biases.grad.any()


def test_small_calls_never_load_a_compiler():
    run_python("""
cal(table, table), cal.score_pairs(table, torch.randint(240, (6000, 2)))
cal.score_matrix(table, table)
assert not {"numba", "triton"} & set(sys.modules)
""")


@pytest.mark.parametrize(("features", "lanes"), [("", 4), ("+avx,+avx2,+fma", 8)])
def test_kernels_need_neither_avx512_nor_a_c_compiler(features, lanes):
    if features and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the other tests run this machine's own kernels")
    code = f"""
from faircal_torch import CohortCal
from faircal_torch.kernels import dispatch
from faircal_torch.kernels.cpu import simd
assert simd.LANES == {lanes} and simd.HAS_INT8 == {lanes == 8}
pairs = torch.randint(240, (999, 2))
calls = [lambda z: cal(*z[pairs.T]), lambda z: cal.score_pairs(z, pairs)]
calls.append(lambda z: cal.score_matrix(z, z[:99]))
for cal in (cal, CohortCal().fit(table, identities=identities))[: {lanes // 4}]:
    for call in calls[: {3 if features else 1}]:
        with dispatch.compiling_from(1):
            fused = call(table)
        assert dispatch.last_path() == "numba"
        assert (fused - call(table.double())).abs().max() < 1e-4
"""
    run_python(code, PATH="", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)


def test_working_memory_does_not_grow_with_the_pairs(monkeypatch):
    cal, table = fit(FairCal)
    monkeypatch.setattr(cpu, "pair_chunk_size", lambda *_: 50_000)
    peaks = []
    for count in (200_000, 200_000, 2_000_000):
        pairs = torch.randint(len(table), (count, 2))
        tracemalloc.start()  # sees numpy's and numba's memory; the result is torch's
        cal.score_pairs(table, pairs)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_concurrent_calls():
    cal, table = fit(FairCal)
    pairs = torch.randint(len(table), (dispatch.LARGE, 2))
    cal.warm_up()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: cal.score_pairs(table, pairs), range(6))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [8, dispatch.LARGE])
def test_forward_does_not_wait_for_the_gpu(count):
    cal, table = fit(FairCal, "cuda")
    z1, z2 = table.cuda()[torch.randint(len(table), (2, count))]
    cal(z1, z2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = cal(z1, z2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scores.isfinite().all()


def test_cosines_of_a_huge_list_in_several_chunks(device):
    table = torch.randn(500, 19, generator=torch.Generator().manual_seed(0))
    pairs = torch.randint(500, (dispatch.HUGE + 200_001, 2))
    expected = torch.cosine_similarity(table[:, None], table[None], dim=2)[tuple(pairs.T)]
    assert_close(pair_cosines(table.to(device), pairs).cpu(), expected)
