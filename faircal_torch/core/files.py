"""Writing outputs that appear whole or not at all, and that replace nothing of the user's."""

import mmap
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from .errors import InputError

StrPath = str | os.PathLike[str]

SCRATCH_PREFIX = ".faircal-"


@dataclass(frozen=True)
class FileKind:
    """A kind of file that a command writes: its name in messages, and how to tell one."""

    name: str
    test: Callable[[Path], bool]

    @classmethod
    def starting(cls, name: str, pattern: bytes) -> "FileKind":
        """The files whose bytes match a regular expression from the start; `.` is any byte."""

        def test(path: Path) -> bool:
            with (
                path.open("rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
            ):
                return bool(re.match(pattern, contents, re.DOTALL))

        return cls(name, test)

    def includes(self, path: Path) -> bool:
        """Whether the file is of this kind. An empty one, with nothing to lose, always is."""
        with suppress(Exception):  # a reader may raise anything for a file of another kind
            return path.stat().st_size == 0 or self.test(path)
        return False


CALIBRATOR_FILE = FileKind.starting(
    "a calibrator", rb'.{8}\{"__metadata__":\{.{0,100000}?"format":"faircal-calibrator"'
)
ONNX_EXPORT = FileKind.starting("a model from `faircal export`", rb"\x08.*\n\x07faircal\x12")


def check_output(path: StrPath, kind: FileKind, *inputs: StrPath | None) -> None:
    """Raise `InputError` unless `path` is free, or is a writable file of this kind and no input."""
    target = Path(path)
    if not target.exists():
        return
    if any(given and Path(given).exists() and target.samefile(given) for given in inputs):
        raise InputError(f"{path} is also an input, and would be lost. Choose another output.")
    _require_writable(target)
    if not kind.includes(target):
        raise InputError(
            f"{path} exists and is not {kind.name}, so it was kept. "
            "Choose another output, or delete that file."
        )


def check_folder(folder: StrPath, kinds: Mapping[str, FileKind], *inputs: StrPath | None) -> None:
    """Raise early what `atomic_folder` would, for the names in `kinds` that have no wildcard."""
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"the output must be a folder, but {folder} is a file")
    for name, kind in kinds.items():
        check_output(Path(folder, name), kind, *inputs)


@contextmanager
def atomic_path(path: StrPath, *, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path of the same name, which replaces `path` if the block succeeds.

    A `private` file is for its owner alone. Any other keeps the permissions of the one it replaces.
    """
    target = Path(path).resolve()
    _require_writable(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with _name_output_in_errors(path), _open_scratch_directory(target.parent) as directory:
        scratch = directory / target.name
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if private:
            scratch.chmod(0o600)
        elif target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)


@contextmanager
def atomic_folder(folder: StrPath, kinds: Mapping[str, FileKind]) -> Iterator[Path]:
    """Yield an empty folder. If the block succeeds, all its files move into `folder`; else none.

    `kinds` gives the kind of each file that a run may write, by name or by a pattern such as
    `charts/*.svg`. Those of an earlier run are removed, and the user's own files stay.
    """
    target = Path(folder)
    check_folder(target, kinds)
    with ExitStack() as undo:
        _make_folder(target, undo)
        with _name_output_in_errors(folder), _open_scratch_directory(target) as scratch:
            new, old = scratch / "new", scratch / "old"
            new.mkdir()
            yield new
            _swap_in(new, target, old, kinds)
        undo.pop_all()


@contextmanager
def _open_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a private directory in `parent`, after deleting those that killed writers left there.

    A writer creates the subdirectory `locked` only while it holds the file lock beside it. The
    operating system frees that lock when the writer dies, which is how a stale one is recognized.
    """
    from filelock import FileLock

    for other in parent.glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError):  # its writer is alive (a `Timeout`), or is another user
            if not other.is_symlink() and (other / "locked").is_dir():
                with FileLock(other / "lock", timeout=0):
                    pass  # Windows cannot delete a file that is open
                shutil.rmtree(other)
    with ExitStack() as stack:
        # Once the lock is free, another writer may delete the directory at the same time.
        root = TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True)
        directory = Path(stack.enter_context(root), "unlocked")
        with suppress(OSError):  # the file system has no locks, so no other writer may delete it
            stack.enter_context(FileLock(directory.with_name("lock"), timeout=0))
            directory = directory.with_name("locked")
        directory.mkdir()
        yield directory


@contextmanager
def _name_output_in_errors(output: StrPath) -> Iterator[None]:
    """Make an `OSError` that names no file, or a scratch file, name `output` instead."""
    try:
        yield
    except OSError as error:
        if error.filename is not None and SCRATCH_PREFIX not in str(error.filename):
            raise
        if error.errno is not None:
            raise OSError(error.errno, error.strerror, os.fspath(output)) from error
        cause = re.sub(r"^cannot write .*?: ", "", str(error))  # of a nested writer
        raise OSError(f"cannot write {output}: {cause}") from error


def _swap_in(new: Path, target: Path, old: Path, kinds: Mapping[str, FileKind]) -> None:
    written = [file.relative_to(new) for file in new.rglob("*") if file.is_file()]
    earlier = set()
    for pattern, kind in kinds.items():
        for file in target.glob(pattern):
            name = file.relative_to(target)
            if name in written or (kind.includes(file) and file.stat().st_size):
                check_output(file, kind)
                earlier.add(name)
    moves = [(target / name, old / name) for name in earlier]
    moves += [(new / name, target / name) for name in written]
    for name in earlier.intersection(written):
        shutil.copymode(target / name, new / name)
    with ExitStack() as undo:
        for source, destination in moves:
            if destination.exists():
                raise InputError(f"{destination} exists, so it was kept. Choose another output.")
            _make_folder(destination.parent, undo)
            undo.callback(_move_back, destination, source)  # first, as a signal may come between
            source.replace(destination)
        undo.pop_all()


def _move_back(moved: Path, home: Path) -> None:
    with suppress(FileNotFoundError):
        moved.replace(home)


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.exists():
        folder.mkdir(parents=True)
        undo.callback(folder.rmdir)


def _require_writable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"the output must be a file, and {path} is not one")
    # Replacing needs only the folder's permission, and root has every permission.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
        raise InputError(f"{path} is read-only, so it was kept. Choose another output.")
