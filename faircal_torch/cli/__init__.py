"""The `faircal` command.

Each subcommand is a module with `configure(parser)` and `run(args)`. Only `run` imports anything
heavy, which keeps `--help` instant. A command that gives the status 1 another meaning sets
`ERROR_STATUS`.
"""

import argparse
import errno
import io
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from ..core.errors import InputError, SetupError
from ..core.version import __version__

COMMANDS = (
    "demo",
    "embed",
    "fit",
    "adapt",
    "score",
    "verify",
    "search",
    "evaluate",
    "export",
    "bench",
    "doctor",
)


class Terminated(KeyboardInterrupt):
    """SIGTERM, raised like Ctrl-C so that scratch files are removed and finished work is kept."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="faircal", description="Fair, calibrated face verification probabilities."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        command = import_module(f".{name}", __name__)
        subparser = subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.configure(subparser)
        subparser.set_defaults(run=command.run, error_status=getattr(command, "ERROR_STATUS", 1))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names that are not UTF-8
    try:
        with _raising_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = _print_warning
            return args.run(args) or 0
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        return 141
    except KeyboardInterrupt as stop:
        print("faircal: interrupted", file=sys.stderr)
        return 143 if isinstance(stop, Terminated) else 130
    except (InputError, SetupError, OSError) as error:
        print(f"faircal: error: {_format_error(error)}", file=sys.stderr)
    except Exception:
        if args.error_status == 1:
            raise
        traceback.print_exc()
    return int(args.error_status)


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"faircal: warning: {message}", file=sys.stderr)


def _format_error(error: Exception) -> str:
    """Return the message, with the possible locations of a full disk if it names no file."""
    is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    if is_disk_full and getattr(error, "filename", None) is None:
        return f"{error}, while writing standard output or a cache (NUMBA_CACHE_DIR moves numba's)"
    return str(error)


@contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    before = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
