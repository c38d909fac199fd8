"""`faircal search`, alone and under torchrun."""

import errno
import re
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import torch

from faircal_torch import Faces, Gallery, read_faces, write_faces
from faircal_torch.cli import main

SEARCH = ["search", "cal.safetensors", "gallery.npz"]


@pytest.fixture(autouse=True)
def files(crowd, tmp_path, monkeypatch):
    """Person 0 is enrolled twice in one folder, and person 1 in two. The first probe failed."""
    monkeypatch.chdir(tmp_path)
    cal, photos, _ = crowd
    cal.save("cal.safetensors")
    table = torch.cat([photos[:200, 0], photos[:2, 0] + 0.1 * photos[:2, 1]])
    names = [f"{person}/a.jpg" for person in range(200)] + ["0/b.jpg", "=alias/a.jpg"]
    write_faces(Faces(table, names), "gallery.npz")
    probes = torch.cat([torch.full((1, 256), torch.nan), photos[190:210, 1]])
    write_faces(Faces(probes, [f"p{n}" for n in range(21)], {"p0": "no face"}), "probes.npz")


def test_matches_are_those_of_a_gallery(crowd, capsys):
    assert main([*SEARCH, "probes.npz", "--top", "2", "--fpir", "0.1", "-o", "hits.csv"]) == 0
    gallery = Gallery(crowd[0], read_faces("gallery.npz"))
    hits, table = gallery.search(read_faces("probes.npz"), 2), pl.read_csv("hits.csv")
    assert table.row(0) == ("p0", 1, None, None, None, 0)
    assert table["match"][1:].to_list() == [name for names in hits.names[1:] for name in names]
    assert table["log_odds"][1:].to_list() == pytest.approx(hits.log_odds[1:].flatten().tolist())
    accepted = hits.log_odds[1:] >= gallery.threshold(0.1, log_odds=True)
    assert table["accept"][1:].to_list() == accepted.flatten().tolist() and accepted.any()
    assert "p0: no face" in capsys.readouterr().err


def test_with_no_probes_it_lists_duplicates():
    pairs = {("0/a.jpg", "0/b.jpg"), ("1/a.jpg", "'=alias/a.jpg")}
    assert main([*SEARCH, "-o", "twice.csv"]) == 0
    assert set(pl.read_csv("twice.csv")[:, :2].rows()) == pairs
    assert main([*SEARCH, "--folder-per-person", "--top", "3", "-o", "twice.csv"]) == 0
    assert set(pl.read_csv("twice.csv")[:, :2].rows()) == pairs - {("0/a.jpg", "0/b.jpg")}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-o", "probes.npz"], "also an input"),
        (["-o", "notes.csv"], "was kept"),
        (["-o", "hits.csv", "--fpir", "1e-6"], "cannot be supported"),
        (["-o", "hits.csv", "--top", "0"], "whole number"),
    ],
)
def test_a_refusal_writes_nothing(options, cause, capsys):
    Path("notes.csv").write_text("mine\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main([*SEARCH, "probes.npz", *options]) == 1
    assert cause in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_two_processes_give_the_results_of_one():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("sharded_search.py")
    job = subprocess.run(
        [*torchrun, *loopback, script], capture_output=True, text=True, timeout=300
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("Wrote") == 1
    assert main([*SEARCH, "probes.npz", "-o", "one.csv"]) == 0
    one, two = pl.read_csv("one.csv"), pl.read_csv("two.csv")
    assert one[:, :3].equals(two[:, :3])
    assert (one["log_odds"] - two["log_odds"]).abs().max() < 1e-3


def test_file_names_that_are_not_utf8(cases, capsys):
    cal = Path(__file__).parents[1] / "fixtures" / "format-2" / "sface-starter.safetensors"
    faces = cases / "exports" / "latin1-name.npz"
    assert main(["search", str(cal), str(faces), "-o", "duplicates.csv"]) == 0
    assert set(pl.read_csv("duplicates.csv")[:, :2].rows()) == {
        ("J\\udcf6rn/1.jpg", "J\\udcf6rn/2.jpg"),
        ("Wren/1.jpg", "Wren/2.jpg"),
    }
    assert main(["search", str(cal), str(faces), str(faces), "-o", "J\udcf6rn.csv"]) == 0
    assert "Wrote J\\udcf6rn.csv" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("failing_call", "location"),
    [("os.fsync", "duplicates.csv"), ("faircal_torch.Gallery.duplicates", "NUMBA_CACHE_DIR")],
)
def test_full_disk_error_says_where(failing_call, location, monkeypatch, capsys):
    def fail(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(failing_call, fail)
    assert main([*SEARCH, "-o", "duplicates.csv"]) == 1
    assert re.search(f"No space left.*{location}", capsys.readouterr().err)
