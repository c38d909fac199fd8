import os
import stat
from pathlib import Path

import pytest

from faircal_torch import InputError
from faircal_torch.core.files import FileKind, atomic_folder, atomic_path
from faircal_torch.core.seeds import as_seed

OURS = FileKind.starting("a report", rb"ours")
KINDS = {"page.html": OURS, "groups.csv": OURS, "charts/*.svg": OURS}


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_text()
        for path in folder.rglob("*")
    }


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def save(folder, files):
    with atomic_folder(folder, KINDS) as scratch:
        fill(scratch, files)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_second_run_removes_its_stale_files_and_keeps_the_users(tmp_path):
    save(tmp_path, {"page.html": "ours 1", "charts/a.svg": "ours 1"})
    fill(tmp_path, {"notes.txt": "ours, they say", "charts/logo.svg": "mine"})
    (tmp_path / "page.html").chmod(0o600)
    save(tmp_path, {"page.html": "ours 2", "charts/b.svg": "ours 2"})
    assert contents(tmp_path) == {
        "page.html": "ours 2",
        "notes.txt": "ours, they say",
        "charts": False,
        "charts/logo.svg": "mine",
        "charts/b.svg": "ours 2",
    }
    assert mode(tmp_path / "page.html") == 0o600


@pytest.mark.parametrize("name", ["groups.csv", "charts/a.svg", "unlisted.txt"])
def test_a_folder_with_the_users_file_in_the_way_is_left_as_it_was(tmp_path, name):
    fill(tmp_path, {"page.html": "ours 1", name: "mine"})
    before = contents(tmp_path)
    with pytest.raises(InputError, match="was kept"):
        save(tmp_path, {"page.html": "ours 2", name: "ours 2"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing_move", range(5))
def test_a_folder_is_whole_whichever_step_fails(tmp_path, monkeypatch, failing_move):
    save(tmp_path, {"page.html": "ours 1", "groups.csv": "ours 1"})
    before, moves, replace = contents(tmp_path), iter(range(99)), Path.replace

    def flaky(source, destination):
        if next(moves) == failing_move:
            raise KeyboardInterrupt
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", flaky)
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path, dict.fromkeys(["page.html", "groups.csv", "charts/a.svg"], "ours 2"))
    assert contents(tmp_path) == before


def test_a_failed_first_run_leaves_no_folder(tmp_path):
    with pytest.raises(OSError, match="full"), atomic_folder(tmp_path / "report", KINDS) as scratch:
        fill(scratch, {"page.html": "ours"})
        raise OSError("the disk is full")
    assert contents(tmp_path) == {}


def test_permissions(tmp_path):
    def write(**options):
        with atomic_path(path, **options) as scratch:
            scratch.write_text("new")
        return mode(path)

    path, umask = tmp_path / "file", os.umask(0o022)
    try:
        assert [write(), write(private=True), write()] == [0o644, 0o600, 0o600]
    finally:
        os.umask(umask)
    path.chmod(0o400)
    with pytest.raises(InputError, match="read-only"):
        write()


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5, None])
def test_a_seed_that_torch_would_refuse(seed):
    with pytest.raises(InputError, match="seed must be"):
        as_seed(seed)
