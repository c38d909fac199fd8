"""Atomic writers remove the scratch files of killed writers, and name the output in errors."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import filelock
import pytest

from faircal_torch.core.files import atomic_folder, atomic_path
from faircal_torch.data import write_table

WRITER = """
import sys
from faircal_torch.core.files import atomic_path
with atomic_path(sys.argv[1]) as scratch:
    scratch.write_text("unfinished")
    print(flush=True)
    sys.stdin.read()
"""


def write_file(path, text="new"):
    with atomic_path(path) as scratch:
        scratch.write_text(text)


def write_directory(path):
    with atomic_folder(path.parent, {}) as scratch:
        (scratch / path.name).write_text("new")


@contextmanager
def start_writer(path):
    """Yield a process that is in the middle of writing `path`. It finishes when stdin closes."""
    command = [sys.executable, "-c", WRITER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process


@contextmanager
def limit_file_size(byte_count):
    """Make writes past `byte_count` fail, as they do on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("write", [write_file, write_directory])
def test_write_removes_scratch_of_killed_writer(write, tmp_path):
    with start_writer(tmp_path / "killed") as process:
        process.kill()
    assert len(list(tmp_path.rglob("killed"))) == 1
    write(tmp_path / "output")
    assert list(tmp_path.iterdir()) == [tmp_path / "output"]


def test_write_keeps_scratch_of_live_writer(tmp_path):
    with start_writer(tmp_path / "output") as process:
        write_file(tmp_path / "output")
    assert process.returncode == 0
    assert [path.read_text() for path in tmp_path.iterdir()] == ["unfinished"]


def test_write_keeps_user_directory_with_the_same_prefix(tmp_path):
    (directory := tmp_path / ".faircal-settings").mkdir()
    (directory / "output").write_text("mine")
    write_file(tmp_path / "output")
    assert [path.read_text() for path in directory.iterdir()] == ["mine"]


def test_concurrent_writers_in_one_directory(tmp_path):
    paths = [tmp_path / str(number % 5) for number in range(100)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_file, paths))
    assert set(tmp_path.iterdir()) == set(paths)


def test_writer_that_cannot_lock_is_not_taken_as_stale(tmp_path, monkeypatch):
    def fail_to_lock(*arguments, **options):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(filelock, "FileLock", fail_to_lock)
    with atomic_path(tmp_path / "first") as scratch:
        monkeypatch.undo()
        scratch.write_text("first")
        write_file(tmp_path / "second", "second")
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["first", "second"]


@pytest.mark.parametrize("name", ["scores.csv", "scores.csv.gz", "scores.parquet"])
def test_failed_table_write_names_the_file(name, tmp_path):
    columns = {"score": [row**0.5 for row in range(200_000)]}
    with pytest.raises((OSError, ValueError), match="too large") as error, limit_file_size(100_000):
        write_table(columns, tmp_path / name)
    assert str(tmp_path / name) in str(error.value)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "write", [lambda path, text: path.write_text(text), lambda path, x: write_table({x: []}, path)]
)
def test_failed_directory_write_names_the_directory(write, tmp_path):
    with (
        pytest.raises(OSError, match="too large") as error,
        atomic_folder(tmp_path / "report", {}) as scratch,
        limit_file_size(100_000),
    ):
        write(scratch / "groups.csv", "x" * 200_000)
    assert str(tmp_path / "report") in str(error.value)
    assert ".faircal-" not in str(error.value)


def test_error_of_an_input_file_keeps_its_name(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"), atomic_path(tmp_path / "output"):
        (tmp_path / "missing").read_text()
