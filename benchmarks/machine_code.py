"""What the Triton kernels compile to, for a GPU that need not be there.

    python -m benchmarks.machine_code [CAPABILITY] [--json] [--only WORD]

The arguments are those of real calls, so each kernel is specialised as it would be on the device.
Instructions and barriers are counted once for each warp that issues them. A loop's are multiplied
by its trips along the embedding; both sides of a branch count.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from faircal_torch.kernels import bounds
from faircal_torch.kernels.cuda import path as cuda
from faircal_torch.kernels.cuda import scan
from faircal_torch.kernels.formula import (
    RAW_SCORES,
    ClusterTensors,
    Described,
    Formula,
    OffsetTensors,
    Output,
)
from faircal_torch.kernels.state_layout import CLUSTER_STATE_WIDTH

from .inputs import create_offset_formula

SHORT_LOOP = 30  # instructions, as in a search or a wait


def clusters(count: int, width: int, knots: int = 0) -> Formula:
    shapes = (count, width), (count, CLUSTER_STATE_WIDTH), (2, count, knots) if knots else (0,)
    return Formula(None, None, ClusterTensors(*map(torch.zeros, shapes)))


CASES = {
    "FairCal": (clusters(100, 512), torch.float32),
    "CohortCal": (create_offset_formula(512), torch.float32),
    "FairCal, isotonic, K = 500, float16": (clusters(500, 512, 512), torch.float16),
    "CohortCal, H = 127, 128-d, bfloat16": (create_offset_formula(128, 127), torch.bfloat16),
}


def measure(kernel: Any, arguments: tuple, settings: dict[str, Any]) -> dict[str, Any]:
    """Registers, memory, and instructions and barriers for each pair, face or probe."""
    compiled = kernel.warmup(*arguments, grid=(1,), **settings)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(
            re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(dump, text=True))
        )
        listing = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        code = subprocess.check_output(listing, text=True, stderr=subprocess.DEVNULL)

    # The longest inner loop runs along the embedding. Others are counted once.
    lines = re.findall(r"^(\.L_x_\d+):|/\*[0-9a-f]{4,}\*/\s+(.*?);", code, re.MULTILINE)
    labels = {label: place for place, (label, _) in enumerate(lines) if label}
    jumps = ((re.search(r"BRA.*(\.L_x_\d+)", text), end) for end, (_, text) in enumerate(lines))
    loops = [(labels[jump[1]], end) for jump, end in jumps if jump and labels[jump[1]] < end]
    long = [(start, end) for start, end in loops if end - start > SHORT_LOOP]
    inner = [
        (start, end) for start, end in long if not any(start <= a and b < end for a, b in long)
    ]
    body = max((lines[start : end + 1] for start, end in inner), key=len, default=[])
    trips = triton.cdiv(settings["WIDTH"], settings["DEPTH"])
    if compiled.name == "keep_best":  # its loops run as long as the data asks
        body = []
    run = [text for _, text in lines + body * (trips - 1) if text and text.strip() != "NOP"]
    rows, columns = settings.get("ROWS", 1), settings.get("COLUMNS", 1)
    items = {"describe": 2 * rows, "keep_best": 1}.get(compiled.name, rows * columns)
    per_item = compiled.metadata.num_warps / items
    return {
        "kernel": compiled.name,
        "instructions": round(len(run) * per_item, 1),
        "barriers": round(sum(bool(re.search(r"\bBAR\.", text)) for text in run) * per_item, 2),
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "spills in loop": sum(bool(re.search(r"\b(LDL|STL)", text)) for _, text in body),
        "shared": compiled.metadata.shared,
    }


def compile_all(capability: int, only: str) -> Iterator[dict[str, Any]]:
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    for case, (formula, dtype) in CASES.items():
        table = torch.zeros(32, formula.fused[0].shape[1], dtype=dtype)
        faces = Described(table, torch.zeros(32), torch.zeros(32, formula.state_width))
        with patch.object(triton.JITFunction, "run", autospec=True) as run:
            cuda.score_rows(formula, table, table, Output(False))
            cuda.describe(formula, table)
            cuda.score_pairs(formula, faces, torch.zeros(8, 2, dtype=torch.int64), Output(False))
            cuda.score_matrix(formula, faces, faces, Output(False))
            if dtype == torch.float32:
                ranked = RAW_SCORES if isinstance(formula.fused, OffsetTensors) else formula
                scan.top(ranked, faces, faces, bounds.sketch(faces), 10)
        for (kernel, *arguments), settings in run.call_args_list:
            del settings["grid"], settings["warmup"]
            if re.search(only, f"{case} {kernel.__name__}"):
                yield {"case": case} | measure(kernel, tuple(arguments), settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capability", type=int, nargs="?", default=90)
    parser.add_argument("--json", action="store_true", help="one JSON line for each kernel")
    parser.add_argument("--only", default="", help="a pattern that the case and kernel must match")
    options = parser.parse_args()
    for found in compile_all(options.capability, options.only):
        print(
            json.dumps(found) if options.json else ", ".join(f"{k} {v}" for k, v in found.items())
        )
