"""Named models: folders, and downloads from a server on loopback."""

import hashlib
import os
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch

from faircal_torch import Backbone, InputError, SetupError
from faircal_torch.faces import BACKBONES, PRESETS


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Point a named model at a file in `tmp_path`, and weights at `tmp_path / "kept"`."""
    monkeypatch.setenv("FAIRCAL_WEIGHTS", str(tmp_path / "kept"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def publish(name, path):
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        monkeypatch.setitem(BACKBONES, name, replace(BACKBONES[name], url=url, sha256=sha256))

    yield publish
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["sface", "auraface"])
def test_download_on_first_use_only(name, publish, make_onnx, tmp_path, capsys):
    publish(name, source := make_onnx(tmp_path / "published.onnx"))
    first = Backbone(name)
    assert "Apache-2.0" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "kept").iterdir()] == [f"{name}.onnx"]
    source.unlink()
    assert Backbone(name).origin == first.origin


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_download_has_the_mode_of_the_umask(umask, expected_mode, publish, make_onnx, tmp_path):
    publish("sface", make_onnx(tmp_path / "published.onnx"))
    previous_umask = os.umask(umask)
    try:
        Backbone("sface")
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "kept" / "sface.onnx").stat().st_mode & 0o777 == expected_mode


def test_download_from_an_archive(publish, make_onnx, tmp_path):
    model = make_onnx(tmp_path / "model.onnx")
    with zipfile.ZipFile(tmp_path / "buffalo_l.zip", "w") as archive:
        archive.write(model, "w600k_r50.onnx")
        archive.writestr("genderage.onnx", "other")
    publish("arcface", tmp_path / "buffalo_l.zip")
    Backbone("arcface").origin.require_same(Backbone(model, preprocess="arcface").origin)


@pytest.mark.parametrize("fault", ["changed", "gone"])
def test_a_failed_download_keeps_nothing(fault, publish, make_onnx, tmp_path):
    publish("sface", source := make_onnx(tmp_path / "published.onnx"))
    make_onnx(source, seed=1) if fault == "changed" else source.unlink()
    with pytest.raises(SetupError, match=r"(?s)could not download.*--weights"):
        Backbone("sface")
    assert not list((tmp_path / "kept").glob("*"))


@pytest.mark.parametrize("file", ["arcface.onnx", "w600k_r50.onnx", "buffalo_l/w600k_r50.onnx"])
def test_own_copies_are_found_and_not_hashed(file, make_onnx, tmp_path, monkeypatch):
    (tmp_path / "buffalo_l").mkdir()
    path = make_onnx(tmp_path / file)
    monkeypatch.setenv("FAIRCAL_WEIGHTS", str(tmp_path))
    for weights in (None, path, tmp_path, str(tmp_path)):
        assert Backbone("arcface", weights=weights).preprocess == PRESETS["arcface"]


def test_a_wrong_weights_path_is_no_reason_to_download(tmp_path):
    with pytest.raises(InputError, match=r"holds no sface\.onnx"):
        Backbone("sface", weights=tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        Backbone("sface", weights=tmp_path / "typo.onnx")


def test_official_facenet_files_are_old_and_have_a_classifier(facenet, tmp_path):
    state = facenet.model.state_dict() | {"logits.bias": torch.zeros(8631)}
    path = tmp_path / "20180402-114759-vggface2.pt"
    torch.save(state, path, _use_new_zipfile_serialization=False)
    Backbone("facenet-vggface2", weights=tmp_path).origin.require_same(facenet.origin)
    torch.save({"logits.bias": torch.zeros(8631)}, path)
    with pytest.raises(InputError, match="not a whole state dict"):
        Backbone("facenet-vggface2", weights=tmp_path)


def test_the_manual_lists_every_source():
    manual = (Path(__file__).parents[2] / "weights" / "README.md").read_text()
    for name, model in BACKBONES.items():
        assert f"`{name}`" in manual
        assert model.url in manual
