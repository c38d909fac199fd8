import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import chain, repeat

import pytest
import torch

from faircal_torch import Backbone, SetupError
from faircal_torch.cli import diagnosis, main, throughput
from faircal_torch.core.devices import resolve_device, without_tf32

CPU = torch.device("cpu")


def test_help_imports_nothing_heavy():
    code = """
import sys
from faircal_torch.cli import main
try:
    main(["--help"])
except SystemExit:
    assert not {"torch", "numpy", "polars"} & set(sys.modules)
"""
    assert "doctor" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_bench_reports_rates_and_paths(capsys, lfw, weights, device):
    model = ["--backbone", "sface", "--weights", str(weights), "--photos", str(lfw / "images")]
    sizes = ["--pairs", "1,100000", "--images", "2"]
    assert main(["bench", "--json", "--device", device.type, *sizes, *model]) == 0
    timings = {(t["call"], t["batch"]): t for t in json.loads(capsys.readouterr().out)["timings"]}
    assert timings["score_pairs", 1]["path"] == "torch"
    assert (
        timings["score_pairs", 100_000]["path"] == {"cpu": "numba", "cuda": "triton"}[device.type]
    )
    assert timings["embed", 2]["path"] == Backbone("sface", weights=weights).to(device).runtime
    assert all(timing["per_second"] > 0 for timing in timings.values())


def test_bench_times_the_first_call_apart_from_the_warm_ones(monkeypatch):
    clock, durations = [0.0], chain([3.0], repeat(0.125))

    def call():
        clock[0] += next(durations)

    monkeypatch.setattr(throughput, "perf_counter", lambda: clock[0])
    assert throughput.measure("call", 1000, call, "pairs", CPU, str)[3:6] == (8000, 125, 3000)


@pytest.fixture
def in_this_process(monkeypatch):
    monkeypatch.setattr(diagnosis, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))


def test_doctor_names_each_part_and_its_device(capsys, device, in_this_process):
    if find_spec("faiss") is None or find_spec("facenet_pytorch") is None:
        pytest.skip("this installation is not whole")
    assert main(["doctor", "--device", device.type]) == 0
    lines = capsys.readouterr().out.splitlines()
    for part in ("torch", "faiss", "onnxruntime", "detection"):
        assert device.type in next(line for line in lines if line.startswith(f"{part} "))
    assert any(line.startswith("torch:") for line in lines) == (device.type == "cpu")


def test_doctor_says_when_a_kernel_cannot_compile(monkeypatch, in_this_process):
    monkeypatch.setattr(diagnosis.dispatch, "obstacle", lambda device: "LLVM said no.")
    *_, runs_on, fix = diagnosis.diagnose("numba", CPU)
    assert runs_on == "unused"
    assert "plain torch" in fix and "LLVM said no." in fix


class Unpickled:
    """Stands for a check, and is `function(*arguments)` in the process that receives it."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_each_check_has_a_fresh_process_and_may_abort_it(monkeypatch):
    checks = {
        "aborts": (Unpickled(os._exit, 1), ("absent",)),
        "pid": (Unpickled(eval, "lambda _: (__import__('os').getpid(), '')"), ("torch",)),
    }
    monkeypatch.setattr(diagnosis, "CHECKS", checks)
    assert diagnosis.diagnose("aborts", "cpu")[1:3] == ("not installed", "FAILED")
    first, second = (diagnosis.diagnose("pid", "cpu").runs_on for _ in range(2))
    assert len({first, second, os.getpid()}) == 3


@pytest.mark.parametrize(
    ("capabilities", "default"),
    [([(7, 0)], "cpu"), ([(6, 1), (10, 0)], "cuda:1"), ([(7, 5), (6, 1)], "cuda")],
)
def test_a_gpu_that_torch_has_no_code_for_is_not_the_default(capabilities, default, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "old GPU")
    assert str(resolve_device()) == default
    with pytest.raises(SetupError, match=r"old GPU has compute capability .* needs 7\.5"):
        resolve_device(f"cuda:{capabilities.index(min(capabilities))}")


def test_tf32_is_off_inside_the_block_only():
    before = torch.backends.cudnn.conv.fp32_precision
    with without_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"
