"""Timing our code beside its peer, in one run."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

HEADERS = ("Work", "Seconds", "Per second", "Peer", "Peer seconds", "Ratio", "Note")


@dataclass(frozen=True)
class Options:
    """What every benchmark is given. Real data and weights are None where not supplied."""

    device: torch.device
    lfw: Path | None
    weights: Path | None
    full: bool  # the whole grid of sizes and settings, not only the headline rows


@dataclass(frozen=True)
class Row:
    """One line of the table.

    Attributes:
        work: What was timed.
        seconds: Our time.
        count: The pairs or images handled, for a rate.
        peer: What we were timed against.
        peer_seconds: Its time.
        note: How well the outputs agree, peak memory and the like.
    """

    work: str
    seconds: float
    count: int | None = None
    peer: str = ""
    peer_seconds: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Skip:
    """A benchmark that could not run, and the reason."""

    work: str
    reason: str


def format_cells(row: Row) -> list[str]:
    """The text of `row` under each of `HEADERS`."""
    rate = f"{row.count / row.seconds:,.0f}" if row.count else ""
    ratio = f"{row.peer_seconds / row.seconds:.1f}x" if row.peer_seconds else ""
    peer_time = f"{row.peer_seconds:.3g}" if row.peer_seconds else ""
    return [row.work, f"{row.seconds:.3g}", rate, row.peer, peer_time, ratio, row.note]


def race(
    *runners: Callable[[], Any], rounds: int = 5, clock: Callable[[], float] = time.perf_counter
) -> tuple[list[float], list[Any]]:
    """Each runner's median warm time and its result. They take turns, so they share any noise."""
    results = [runner() for runner in runners]
    times: list[list[float]] = [[] for _ in runners]
    for _ in range(rounds):
        for runner, taken in zip(runners, times, strict=True):
            _wait_for_device()
            start = clock()
            runner()
            _wait_for_device()
            taken.append(clock() - start)
    return [statistics.median(taken) for taken in times], results


def apart(*runners: Callable[[], Any], rounds: int = 5) -> tuple[list[float], list[Any]]:
    """`race` for short calls, one runner at a time.

    A library's idle threads spin for a while after a call, and would slow the next runner's.
    """
    found = []
    for runner in runners:
        time.sleep(0.5)
        found.append(race(runner, rounds=rounds))
    return [times[0] for times, _ in found], [results[0] for _, results in found]


def _wait_for_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
