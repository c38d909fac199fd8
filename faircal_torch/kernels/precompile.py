"""The program that `cpu.background` starts: `python -m faircal_torch.kernels.precompile JOB`.

It runs the job's CPU kernels once on placeholders, which leaves them in numba's disk cache. It is
given no embeddings and no calibrator.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch

from . import dispatch, scan, scoring
from .cpu import background
from .formula import AS_IS, COSINES, ClusterTensors, Formula, Fused, OffsetTensors


def _score_zeros(call: Callable[..., torch.Tensor], kind: type[Fused]) -> None:
    faces = torch.zeros(2, 8)
    shapes = kind._make(torch.empty(0) for _ in kind._fields).shapes(faces.shape[1])
    tensors = (torch.ones(shape).cumsum(-1) for shape in shapes)  # a curve's knots must increase
    formula = Formula(COSINES.states, COSINES.log_odds, kind._make(tensors))
    others = torch.zeros(2, 2, dtype=torch.int64) if call is scoring.score_pairs else faces
    with dispatch.compiling_from(1):
        call(formula, faces, others, AS_IS, faces.device)


def _scan_ones() -> None:
    """One kernel serves every scan."""
    faces = scan.describe(COSINES, torch.ones(8, 8))
    scan.top(COSINES, faces, faces, 1, wait=True)


JOBS: dict[str, Callable[[], None]] = {
    dispatch.job_name(call.__name__, kind): partial(_score_zeros, call, kind)
    for call in (scoring.score_rows, scoring.score_pairs, scoring.score_matrix)
    for kind in (ClusterTensors, OffsetTensors)
} | {scan.JOB: _scan_ones}

if __name__ == "__main__":
    try:
        JOBS[sys.argv[1]]()
    finally:  # after a failure, the caller meets it too, and can report it
        background.mark_done(sys.argv[1])
