"""File names that are not UTF-8, which Python holds with lone surrogates."""

import json

import numpy as np
import pytest
import torch

from faircal_torch import Faces
from faircal_torch.data import read_faces, read_pairs, write_table

NAMES = ["caf\udce8.jpg", "caf\udce9.jpg", "café.jpg"]


@pytest.mark.parametrize("file_name", ["pairs.csv", "pairs.tsv.gz", "pairs.parquet"])
def test_write_table_escapes_names_so_that_they_are_found_again(tmp_path, file_name):
    write_table({"image1": NAMES, "image2": NAMES[::-1], "x": np.ones(3)}, tmp_path / file_name)
    listed = read_pairs(tmp_path / file_name, Faces(torch.eye(3), NAMES))
    assert listed.pairs.tolist() == [[0, 2], [1, 1], [2, 0]]
    assert listed.table["image1"].to_list() == [r"caf\udce8.jpg", r"caf\udce9.jpg", "café.jpg"]


def test_read_faces_accepts_non_utf8_names(tmp_path):
    encoded = [name.encode(errors="surrogateescape") for name in NAMES]
    np.savez(tmp_path / "faces.npz", embeddings=np.eye(3), names=encoded)
    assert read_faces(tmp_path / "faces.npz").names == NAMES
    (tmp_path / "faces.json").write_text(json.dumps({NAMES[0]: [1, 2, 3]}))
    assert read_faces(tmp_path / "faces.json").names == [r"caf\udce8.jpg"]
