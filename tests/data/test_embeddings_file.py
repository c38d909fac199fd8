import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from faircal_torch import Faces, InputError
from faircal_torch.core.faces import PHOTO_FIELDS, DegradedCopies
from faircal_torch.core.origin import Origin
from faircal_torch.data import read_faces, write_faces

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ["Zoë/1.jpg", "007", "Bo/1.jpg"]
VECTORS = torch.arange(12.0).reshape(3, 4)


def example(version=3):
    vectors = VECTORS.clone()
    vectors[1] = torch.nan
    origin = Origin("synthetic", {"size": 112, "channels": "rgb"}, [0.0, 0.6, 0.8, 0.0])
    added = {
        "face_counts": torch.tensor([1, 0, 2], dtype=torch.int32),
        "boxes": vectors * 10,
        "turns": torch.tensor([270, 0, 0], dtype=torch.int16),
        "unclear": torch.tensor([False, False, True]),
        "guard": torch.tensor([[0.0, 0.0, 0.6, 0.8, 0.5]]),
    }
    if version > 2:
        added["poorness"] = torch.tensor([0.25, torch.nan, 0.75])
        added["degraded"] = DegradedCopies(
            torch.eye(4)[:3], torch.tensor([0, 2, 0]), torch.tensor([8, 0, 21])
        )
    return Faces(vectors, NAMES, {"007": "no face found"}, origin, **added if version > 1 else {})


def assert_same_faces(got, expected):
    for field in ("embeddings", *PHOTO_FIELDS, "guard", "degraded"):
        values = getattr(got, field), getattr(expected, field)
        torch.testing.assert_close(*values, equal_nan=True, rtol=0, atol=0)
    assert (got.names, got.failed, got.origin) == (expected.names, expected.failed, expected.origin)


def test_round_trip_and_plain_numpy_can_read_it(tmp_path, device):
    faces = example()
    faces.embeddings = faces.embeddings.to(device, torch.bfloat16).requires_grad_()
    write_faces(faces, tmp_path / "faces.npz")
    assert_same_faces(read_faces(tmp_path / "faces.npz"), example())
    arrays = dict(np.load(tmp_path / "faces.npz", allow_pickle=False))
    assert arrays["names"].tolist() == NAMES
    assert [file.name for file in tmp_path.iterdir()] == ["faces.npz"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_file_of_every_format_opens_whole(version):
    assert_same_faces(read_faces(FIXTURES / f"embeddings-v{version}.npz"), example(version))


def by_name():
    return {name: vector.clone() for name, vector in zip(NAMES, VECTORS, strict=True)}


def save_with_sidecar(path):
    np.save(path, np.asfortranarray(VECTORS.numpy()))
    path.with_suffix(".names.txt").write_bytes("\r\n".join([*NAMES, ""]).encode())


SAVERS = {
    "a.npz": lambda path: np.savez(path, embeddings=VECTORS.double(), names=NAMES, origin="me"),
    "b.npz": lambda path: np.savez_compressed(
        path, embeddings=VECTORS.numpy().astype(">f2"), names=[name.encode() for name in NAMES]
    ),
    "c.npz": lambda path: np.savez(path, embeddings=VECTORS.to(torch.int8), names=NAMES),
    "d.npy": save_with_sidecar,
    "e.pt": lambda path: torch.save({"embeddings": VECTORS.bfloat16(), "names": NAMES}, path),
    "f.PT": lambda path: torch.save(by_name(), path),
    "old.pth": lambda path: torch.save(by_name(), path, _use_new_zipfile_serialization=False),
    "g.safetensors": lambda path: save_file(
        {"embeddings": VECTORS}, path, {"names": json.dumps(NAMES)}
    ),
    "h.safetensors": lambda path: save_file(by_name(), path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_files_that_users_save(tmp_path, name):
    path = tmp_path / name
    SAVERS[name](path)
    faces = read_faces(path)
    assert faces.embeddings.is_floating_point()
    assert faces.embeddings[[faces.names.index(n) for n in NAMES]].tolist() == VECTORS.tolist()
    assert (faces.failed, faces.origin) == ({}, None)

    whole = path.read_bytes()
    for size in (0, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=r"truncated|damaged"):
            read_faces(path)


def test_rows_without_names_go_by_number(tmp_path):
    torch.save(VECTORS, tmp_path / "bare.pt")
    assert read_faces(tmp_path / "bare.pt").names == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": VECTORS, "faircal_version": 4}, "version 4.*Upgrade"),
        ({"embeddings": VECTORS, "faircal_version": 3, "degraded_type_ids": [0]}, "lack the array"),
        ({"embeddings": VECTORS, "faircal_version": 2, "turns": [0]}, "turns"),
        ({"embeddings": VECTORS, "faircal_version": 2, "guard": VECTORS}, "guard"),
        ({"vectors": VECTORS}, "no array named 'embeddings'"),
        ({"embeddings": VECTORS, "names": NAMES[:2]}, "2 names for 3 embeddings"),
        ({"embeddings": VECTORS, "names": ["a", "b", "a"]}, "2 are 'a'"),
        ({"embeddings": VECTORS, "names": np.array(NAMES, dtype=object)}, "dtype=str"),
        ({"embeddings": VECTORS[0]}, r"not \(4,\)"),
        ({"embeddings": VECTORS[:0]}, r"not \(0, 4\)"),
        ({"embeddings": [["a"]]}, "real numbers"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "faces.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read_faces(tmp_path / "faces.npz")


@pytest.mark.parametrize("rows", [10**9, 10**14, 10**30])
def test_a_header_that_promises_a_huge_array_is_refused(tmp_path, rows):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 512)}
        np.lib.format.write_array_header_1_0(file, header)
    with ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "embeddings.npy")
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match=r"truncated|damaged"):
            read_faces(tmp_path / name)


def test_loading_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"embeddings": Touch()}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([Touch()]))
    np.savez(tmp_path / "a.npz", embeddings=np.array([Touch()]))
    for name in ("a.pt", "a.npy", "a.npz"):
        with pytest.raises(InputError):
            read_faces(tmp_path / name)
    assert not (tmp_path / "ran").exists()
