import json
import os
import pickle
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from PIL import Image

from faircal_torch import Backbone, Faces, InputError, embed
from faircal_torch.cli import main
from faircal_torch.core.faces import PHOTO_FIELDS
from faircal_torch.data import read_faces, write_faces
from faircal_torch.data.long_run import embedding as long_run

SIDE, WIDTH, COUNT = 8, 512, 48
PREPROCESS = {"size": SIDE, "mean": 127.5, "std": 64, "channels": "rgb", "align": "box"}
OPTIONS = [f"--{name}={value}" for name, value in PREPROCESS.items()]
COMMAND = ["embed", "photos", "--backbone=tiny.onnx", *OPTIONS, "--batch-size=4", "--device=cpu"]
CROPS = [*COMMAND, "--no-detect"]
WITH_COPIES = [*CROPS, "--degraded-count=20"]
INTERRUPTED = str(Path(__file__).with_name("interrupted_faircal.py"))


def save_model(path, nudge=0.0):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        tiny (float[B, 3, {SIDE}, {SIDE}] x) => (float[B, {WIDTH}] y) {{
            flat = Flatten(x)
            y = MatMul(flat, w)
        }}
    """)
    weights = np.random.default_rng(0).normal(size=(3 * SIDE * SIDE, WIDTH)).astype(np.float32)
    weights[0, 0] += nudge
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


def save_photo(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A folder of crops with one broken file, beside tiny.onnx, in the working folder."""
    monkeypatch.chdir(tmp_path)
    save_model("tiny.onnx")
    for number in range(COUNT - 1):
        save_photo(tmp_path / f"photos/Zoë {number // 4}/{number}.bmp", number)
    (tmp_path / "photos/Zoë 0/broken.jpg").write_bytes(b"not a photo")
    return tmp_path / "photos"


@pytest.fixture
def embedded(monkeypatch):
    """The names that reach the model in this process."""
    names, real = [], long_run.embed_and_sample

    def spy(backbone, photos, **options):
        names.extend(photos)
        return real(backbone, photos, **options)

    monkeypatch.setattr(long_run, "embed_and_sample", spy)
    return names


def assert_equals_a_fresh_run(path="faces.npz", command=CROPS, status=0):
    Path("fresh.npz").unlink(missing_ok=True)
    assert main([*command, "-o", "fresh.npz"]) == status
    assert Path(path).read_bytes() == Path("fresh.npz").read_bytes()
    assert not list(Path().glob("*unfinished")) and not list(Path().glob(".faircal-*"))


def run_interrupted(how, *launcher, command=CROPS):
    """Run `embed` in other processes, the last of which meets a signal after its third batch."""
    return subprocess.run(
        [sys.executable, *launcher, INTERRUPTED, *command, "-o", "faces.npz"],
        env=os.environ | {"SIGNAL": str(int(how)), "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


def test_the_file_holds_what_embed_returns(photos, capsys, device):
    assert main([*WITH_COPIES, f"--device={device}", "-o", "new/faces.npz"]) == 0
    backbone = Backbone("tiny.onnx", **PREPROCESS).to(device)
    expected = embed(backbone, photos, detect=False, degraded_count=20)
    got = read_faces("new/faces.npz")
    assert len(got.degraded.embeddings) == 20
    torch.testing.assert_close(got.degraded, expected.degraded)
    torch.testing.assert_close(got.embeddings, expected.embeddings, equal_nan=True)
    assert (got.names, got.failed, got.origin) == (expected.names, expected.failed, expected.origin)
    for field in PHOTO_FIELDS:
        torch.testing.assert_close(getattr(got, field), getattr(expected, field), equal_nan=True)
    assert "Zoë 0/broken.jpg: not an image" in capsys.readouterr().err
    assert os.listdir("new") == ["faces.npz"]  # noqa: PTH208


def test_only_new_and_changed_photos_are_embedded_again(photos, embedded):
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    changed = photos / "Zoë 1/5.bmp"
    before = changed.stat()
    save_photo(changed, 100)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))  # and the size is the same
    save_photo(photos / os.fsdecode(b"Ann/caf\xe9.png"), 101)
    (photos / "Zoë 2/8.bmp").unlink()
    (photos / "Zoë 2/9.bmp").touch()
    embedded.clear()
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert embedded == ["Ann/caf\udce9.png", "Zoë 0/broken.jpg", "Zoë 1/5.bmp"]
    assert_equals_a_fresh_run()


def test_degraded_copies_are_reused_only_for_unchanged_sources(photos, embedded):
    def update_file(command=WITH_COPIES):
        embedded.clear()
        assert main([*command, "-o", "faces.npz"]) == 0
        embedded_count = len(embedded)
        assert_equals_a_fresh_run(command=command)
        return embedded_count

    assert update_file() == COUNT  # the sources are not cropped twice
    assert update_file() == 1  # the broken file
    faces = read_faces("faces.npz")
    save_photo(photos / faces.names[faces.degraded.source_rows[3]], 100)
    assert update_file() == 1 + 20
    save_photo(photos / "Ann/1.bmp", 101)  # shifts every row
    update_file()
    assert update_file([*CROPS, "--degraded-count=0"]) == 1
    assert read_faces("faces.npz").degraded is None


def test_embed_to_file_stores_copies_by_default_from_200_faces(photos):
    for number in range(200 - (COUNT - 1)):
        save_photo(photos / f"more/{number}.bmp", 1000 + number)
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert len(read_faces("faces.npz").degraded.embeddings) == 600


def test_embed_to_file_keeps_user_poorness_array_in_format_2(photos, capsys):
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    np.savez("faces.npz", **dict(np.load("faces.npz")) | {"faircal_version": 2})
    assert read_faces("faces.npz").poorness is None
    assert main([*CROPS, "-o", "faces.npz"]) == 1
    assert "your own poorness" in capsys.readouterr().err


def test_a_photo_with_no_face_is_not_searched_twice(photos, embedded):
    for photo in sorted(photos.rglob("*.bmp"))[3:]:
        photo.unlink()
    assert main([*COMMAND, "-o", "faces.npz"]) == 1  # none of these photos has a face
    embedded.clear()
    assert main([*COMMAND, "-o", "faces.npz"]) == 1
    assert embedded == ["Zoë 0/broken.jpg"]
    assert_equals_a_fresh_run(command=COMMAND, status=1)


@pytest.mark.parametrize("change", ["weights", "scaling", "detection", "damage"])
def test_work_from_another_setup_is_never_reused(photos, embedded, change):
    first, status = (COMMAND, 1) if change == "detection" else (CROPS, 0)  # it detects no face
    assert main([*first, "-o", "faces.npz"]) == status
    command = [*CROPS, "--mean=100"] if change == "scaling" else CROPS
    if change == "weights":
        save_model("tiny.onnx", nudge=1e-3)
    if change == "damage":
        data = bytearray(Path("faces.npz").read_bytes())
        data[1000] ^= 1
        Path("faces.npz").write_bytes(data)
    embedded.clear()
    assert main([*command, "-o", "faces.npz"]) == 0
    assert len(embedded) == COUNT
    assert_equals_a_fresh_run(command=command)


@pytest.mark.parametrize("loss", ["other photos", "broken photos", "foreign file", "added array"])
def test_losing_most_of_a_file_needs_force(photos, embedded, capsys, loss):
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert Path("faces.npz").stat().st_mode & 0o777 == 0o600
    for photo in sorted(photos.rglob("*.bmp"))[:30]:
        if loss == "other photos":
            photo.rename(photo.with_stem(f"new {photo.stem}"))
        if loss == "broken photos":
            photo.write_bytes(b"broken")
    if loss == "foreign file":
        np.savez("faces.npz", embeddings=np.ones((COUNT, WIDTH)), names=embedded)
    if loss == "added array":
        np.savez("faces.npz", **dict(np.load("faces.npz")), ages=np.ones(COUNT))
    before = Path("faces.npz").read_bytes()
    assert main([*CROPS, "-o", "faces.npz"]) == 1
    assert "--force" in capsys.readouterr().err and Path("faces.npz").read_bytes() == before
    assert main([*CROPS, "--force", "-o", "faces.npz"]) == 0
    assert_equals_a_fresh_run()


def test_updating_a_file_of_format_1_loses_nothing(photos):
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    arrays = dict(np.load("faces.npz"))
    setup = json.loads(arrays["setup"].item())
    del setup["settings"]["format"]
    first = ["embeddings", "names", "failed_names", "failed_reasons", "origin", "digests"]
    np.savez(
        "faces.npz", **{k: arrays[k] for k in first}, faircal_version=1, setup=json.dumps(setup)
    )
    assert read_faces("faces.npz").turns is None
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert_equals_a_fresh_run()


def test_embed_reports_turned_and_crowded_photos_also_when_reused(tmp_path, lfw, weights, capsys):
    first, second = (Image.open(path) for path in sorted(lfw.glob("images/*/*"))[:10:5])
    first.rotate(90).save(tmp_path / "turned.png")
    Image.fromarray(np.hstack([first, second])).save(tmp_path / "two.png")
    (tmp_path / "notes.txt").write_text("Not a photo")
    output = tmp_path / ".faces.npz"
    for reused in (0, 2):
        assert main(["embed", str(tmp_path), f"--weights={weights}", "-o", str(output)]) == 0
        out, err = capsys.readouterr()
        assert f"{reused} reused" in out and "Files skipped: 1\n  notes.txt" in err
        assert "turned upright: 1\n  turned.png: 270 degrees" in err
        assert "which fit leaves out: 1\n  two.png" in err
        faces = read_faces(output)
        assert (faces.turns.tolist(), faces.unclear.tolist()) == ([270, 0], [False, True])
        assert faces.face_counts[1] >= 2 and faces.boxes.isfinite().all()


def test_not_even_force_replaces_other_arrays(photos):
    np.savez("results.npz", accuracy=[0.99])
    assert main([*CROPS, "--force", "-o", "results.npz"]) == 1
    assert list(dict(np.load("results.npz"))) == ["accuracy"]


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)])
def test_an_interrupted_run_resumes(photos, embedded, how, status):
    write_faces(Faces(torch.ones(1, 3), ["Zoë 0/0.bmp"]), "faces.npz")
    earlier = Path("faces.npz").read_bytes()
    stopped = run_interrupted(how)
    assert stopped.returncode == status and "Traceback" not in stopped.stderr
    assert Path("faces.npz").read_bytes() == earlier
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert len(embedded) == COUNT - 12 + 1  # the broken file is tried again
    assert_equals_a_fresh_run()


@pytest.mark.parametrize("stage", ["journal", "output"])
def test_a_run_resumes_after_a_full_disk(photos, embedded, monkeypatch, capsys, stage):
    import resource

    limits, real_write = resource.getrlimit(resource.RLIMIT_FSIZE), long_run.write_from_journal

    def fill_disk(size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))

    with monkeypatch.context() as patch:
        patch.setattr("faircal_torch.data.long_run.journal.COMMIT_SECONDS", 0)
        patch.setattr(
            long_run, "write_from_journal", lambda *args: (fill_disk(50_000), real_write(*args))
        )
        try:
            fill_disk(130_000 if stage == "journal" else limits[0])
            assert main([*CROPS, "-o", "faces.npz"]) == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Run the same command to resume" in capsys.readouterr().err
    assert not Path("faces.npz").exists()
    embedded.clear()
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert 1 < len(embedded) < COUNT if stage == "journal" else len(embedded) == 1
    assert_equals_a_fresh_run()


def test_unfinished_work_of_another_setup_is_neither_used_nor_lost(photos, embedded, monkeypatch):
    def stop(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(long_run, "write_from_journal", stop)
        assert main([*CROPS, "-o", "faces.npz"]) == 130
        assert main([*CROPS, "--channels=bgr", "-o", "faces.npz"]) == 130
    assert main([*CROPS, "-o", "faces.npz"]) == 0
    assert len(embedded) == 2 * COUNT + 1
    assert_equals_a_fresh_run()


def test_two_runs_cannot_share_an_output(photos, capsys):
    Path("faces.npz.unfinished").mkdir()
    other = sqlite3.connect("faces.npz.unfinished/journal.sqlite")
    other.execute("BEGIN EXCLUSIVE")
    assert main([*CROPS, "-o", "faces.npz"]) == 1
    other.close()
    assert "another run is working" in capsys.readouterr().err


def test_two_processes_with_one_killed_give_the_file_of_one(photos):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = run_interrupted(signal.SIGKILL, *torchrun, *loopback, command=WITH_COPIES)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("Wrote") == 1
    reused = int(job.stdout.split(" reused")[0].split()[-1])
    assert 16 <= reused < COUNT
    assert_equals_a_fresh_run(command=WITH_COPIES)


def test_no_step_holds_the_embeddings_in_memory(photos, monkeypatch):
    monkeypatch.setattr("faircal_torch.data.npz.CHUNK_ROWS", 16)
    backbone = Backbone(torch.nn.Flatten(), **PREPROCESS | {"size": 64})  # 48 KB a row

    def peak():
        tracemalloc.start()
        try:
            long_run.embed_to_file(backbone, photos, "faces.npz", detect=False, batch_size=4)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak()
    small = peak()
    for number in range(150):
        save_photo(photos / f"more/{number}.bmp", number)
    assert max(peak(), peak()) < small + 150 * backbone.width * 4 / 5


def test_from_an_insightface_bin_to_scores(photos):
    import polars as pl

    files = sorted(photos.rglob("*.bmp"))[:40]
    images = [file.read_bytes() for k in range(20) for file in (files[k], files[k + k % 2 * 20])]
    Path("set.bin").write_bytes(pickle.dumps((images, [k % 2 == 0 for k in range(20)])))
    assert main(["embed", "set.bin", *COMMAND[2:], "-o", "set.npz"]) == 0
    assert main(["fit", "set.npz", "--pairs=set.bin", "--folds=1-9", "-o", "cal.safetensors"]) == 0
    assert main(["score", "cal.safetensors", "set.npz", "--pairs=set.bin", "-o", "out.csv"]) == 0
    scores = pl.read_csv("out.csv")
    assert (scores["cosine"] > 0.999).to_list() == [True, False] * 10
    assert (scores["probability"] > 0.5).to_list() == scores["same"].cast(bool).to_list()


def test_the_output_must_be_an_npz(photos):
    with pytest.raises(InputError, match=r"written as \.npz"):
        long_run.embed_to_file(Backbone("tiny.onnx", **PREPROCESS), photos, "tiny.onnx")
