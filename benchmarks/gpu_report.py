"""The records that the parts of `gpu_check` write, and the Markdown report made from them."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

RECORDS_VARIABLE = "FAIRCAL_CHECK_RECORDS"  # the path of a part's JSON Lines file
MAX_TRACEBACK_LINES = 30
MAX_LINE_LENGTH = 240
SLOWEST_TEST_COUNT = 5

Record = dict[str, Any]


class PartResult(NamedTuple):
    """The result of one subprocess. `exit_status` is None if it timed out."""

    name: str
    exit_status: int | None
    seconds: float
    records: list[Record]
    output: str

    @property
    def status(self) -> str:
        if self.exit_status is None:
            return "timed out"
        return f"failed (exit status {self.exit_status})" if self.exit_status else "passed"


def write_record(record_type: str, **fields: Any) -> None:
    """Append one record to the current part's file."""
    with Path(os.environ[RECORDS_VARIABLE]).open("a") as file:
        print(json.dumps({"type": record_type, **fields}), file=file)


def read_records(path: Path) -> list[Record]:
    """The complete records in `path`. A killed process may leave a partial last line."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def format_report(results: Sequence[PartResult]) -> str:
    """The report on all parts."""
    records = defaultdict(list)
    for result in results:
        for record in result.records:
            records[record["type"]].append(record)
    has_passed = all(result.exit_status == 0 for result in results)
    parts = [(result.name, result.status, f"{result.seconds:.0f}") for result in results]
    settings = [(record["name"], record["value"]) for record in records["environment"]]
    sections = {
        "Parts": _format_table(parts, ["Part", "Result", "Seconds"]),
        "Environment": _format_table(settings, ["Name", "Value"]),
        "Tests": _format_test_summary(records),
        "Failures": _format_failures(results),
        "Benchmarks": _format_table([record["cells"] for record in records["benchmark"]], "keys"),
        "Skipped": _format_skips(records["skipped"]),
    }
    body = "".join(f"\n## {title}\n\n{text or 'None.'}\n" for title, text in sections.items())
    return f"# GPU check: {'passed' if has_passed else 'FAILED'}\n{body}"


def _format_test_summary(records: dict[str, list[Record]]) -> str:
    collected = {name for record in records["collected"] for name in record["names"]}
    outcomes = {
        record["name"]: outcome
        for outcome in ("passed", "skipped", "failed")
        for record in records[outcome]
        if record["name"] in collected
    }
    if not collected:
        return ""
    counts, unfinished = Counter(outcomes.values()), collected - outcomes.keys()
    lines = [
        f"{len(collected)} collected: {counts['passed']} passed, {counts['failed']} failed, "
        f"{counts['skipped']} skipped, {len(unfinished)} not finished.\n"
    ]
    started = {record["name"] for record in records["started"]}
    lines += [f"- Interrupted: `{name}`" for name in sorted(unfinished & started)]
    lines += [f"- Not started: {name}" for name in _group_test_names(unfinished - started)]
    slowest = sorted(records["passed"], key=lambda record: -record["seconds"])[:SLOWEST_TEST_COUNT]
    lines += [f"- Slowest: `{record['name']}`, {record['seconds']:.0f} s" for record in slowest]
    return "\n".join(lines)


def _format_failures(results: Sequence[PartResult]) -> str:
    """Each distinct traceback once. A part that recorded no failure shows its last output."""
    names_by_traceback = defaultdict(list)
    for result in results:
        failures = [record for record in result.records if record["type"] == "failed"]
        if result.exit_status != 0 and not failures:
            failures = [{"name": f"{result.name}: {result.status}", "traceback": result.output}]
        for failure in failures:
            lines = failure["traceback"].strip().splitlines()[-MAX_TRACEBACK_LINES:]
            traceback = "\n".join(line[:MAX_LINE_LENGTH] for line in lines)
            names_by_traceback[traceback].append(f"`{failure['name']}`")
    return "\n\n".join(
        f"### {', '.join(names)}\n\n````text\n{traceback}\n````"
        for traceback, names in names_by_traceback.items()
    )


def _format_skips(records: Sequence[Record]) -> str:
    names_by_reason = defaultdict(set)
    for record in records:
        names_by_reason[record["reason"]].add(record["name"])
    return "\n".join(
        f"- {reason}" + "".join(f"\n  - {name}" for name in _group_test_names(names))
        for reason, names in sorted(names_by_reason.items())
    )


def _group_test_names(names: set[str]) -> list[str]:
    """One entry for all parametrizations of a test."""
    counts = Counter(name.partition("[")[0] for name in names)
    return [f"`{name}`" + f" ({n} cases)" * (n > 1) for name, n in sorted(counts.items())]


def _format_table(rows: Sequence[Any], headers: Any) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True) if rows else ""
