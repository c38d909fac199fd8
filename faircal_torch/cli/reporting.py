"""What the commands that go from file to file share: progress and failures."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice

FAILURES_SHOWN = 10


@contextmanager
def stages(*names: str) -> Iterator[Callable[[], None]]:
    """Show a progress bar on a terminal, and yield the function that moves it to the next stage."""
    from tqdm import tqdm

    layout = "{desc}: {bar} {n}/{total} [{elapsed}]"
    with tqdm(desc=names[0], total=len(names), bar_format=layout, leave=False, disable=None) as bar:

        def advance() -> None:
            bar.update()
            bar.set_description_str(names[bar.n])

        yield advance


def report_failures(headline: str, reasons: Mapping[str, str]) -> None:
    """Print the first few photos, each with its reason, on standard error."""
    lines = [f"  {name}: {reason}" for name, reason in islice(reasons.items(), FAILURES_SHOWN)]
    if len(reasons) > FAILURES_SHOWN:
        lines.append(f"  and {len(reasons) - FAILURES_SHOWN:,} more")
    if lines:
        print(headline, *lines, sep="\n", file=sys.stderr)
