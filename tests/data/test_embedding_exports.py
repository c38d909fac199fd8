"""Exports with several vectors per name, nested records, or JavaScript typed arrays."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from torch.nn.functional import normalize

from faircal_torch import InputError
from faircal_torch.data import folder_identities, read_faces

VECTORS = [[0.5, 1.0, -2.0], [3.0, 0.25, 1.0], [-1.0, 2.0, 4.0]]
A, B, C = VECTORS


def to_typed_array(vector):
    return {str(index): value for index, value in reversed(list(enumerate(vector)))}


def read_json(directory, document, **options):
    (directory / "faces.json").write_text(json.dumps(document))
    return read_faces(directory / "faces.json", **options)


@pytest.mark.parametrize(
    ("name", "probes_name", "face_count"),
    [
        ("records.json", "probes.npz", 10),
        ("grouped.json", "probes.npz", 10),
        ("results.json", "results-probes.npz", 5),
        ("typed.json", "results-probes.npz", 5),
    ],
)
def test_each_probe_finds_its_person_in_export_case(cases, name, probes_name, face_count):
    faces, probes = (read_faces(cases / "exports" / file) for file in (name, probes_name))
    assert faces.embeddings.shape == (face_count, 128)
    people = [name.partition("/")[0].removesuffix(".jpg") for name in faces.names]
    assert len(set(people)) == 5
    best_rows = (probes.embeddings.float() @ normalize(faces.embeddings).T).argmax(1).tolist()
    assert [f"q-{people[row]}" for row in best_rows] == probes.names


@pytest.mark.parametrize(
    "document",
    [
        {"Ann": [A, B], "Bo": [C]},
        {"Ann": [A, B], "Bo": C},
        {"Ann": [to_typed_array(A), to_typed_array(B)], "Bo": [to_typed_array(C)]},
        {"Ann": [{"embedding": A}, {"embedding": B}], "Bo": {"embedding": C}},
        [{"label": "Ann", "descriptors": [A, B]}, {"label": "Bo", "descriptors": [C]}],
        {"names": ["Ann", "Ann", "Bo"], "embeddings": VECTORS},
        {"faces": [{"name": "Ann", "vector": [A, B]}, {"name": "Bo", "vector": [C]}]},
    ],
)
def test_several_vectors_per_name_are_one_identity(tmp_path, document):
    with pytest.warns(UserWarning, match="as the person"):
        faces = read_json(tmp_path, document)
    assert (faces.names, faces.embeddings.tolist()) == (["Ann/1", "Ann/2", "Bo/1"], VECTORS)
    assert folder_identities(faces.names) == ["Ann", "Ann", "Bo"]


def test_several_vectors_per_name_in_csv_and_parquet(tmp_path):
    pl.DataFrame({"who": ["Ann", "Bo"], "v": [[A, B], [C]]}).write_parquet(tmp_path / "a.parquet")
    cells = [str([np.array(A), np.array(B)]), str([np.array(C)])]
    pl.DataFrame({"who": ["Ann", "Bo"], "v": cells}).write_csv(tmp_path / "a.csv")
    for path in (tmp_path / "a.parquet", tmp_path / "a.csv"):
        with pytest.raises(InputError, match="--column name=who"):
            read_faces(path)
        faces = read_faces(path, columns={"name": "who"})
        assert (faces.names, faces.embeddings.tolist()) == (["Ann/1", "Ann/2", "Bo/1"], VECTORS)


@pytest.mark.parametrize("field", ["embedding", "vector"])
def test_records_keyed_by_image_mark_an_empty_list_as_failed(tmp_path, field):
    record = {field: A, "facial_area": {"x": 1, "y": 2}, "landmarks": [[1, 2], [3, 4]]}
    faces = read_json(tmp_path, {"cat.jpg": [], "a.jpg": [record]})
    assert (faces.names, list(faces.failed)) == (["cat.jpg", "a.jpg"], ["cat.jpg"])
    assert faces.embeddings[1].tolist() == A


@pytest.mark.parametrize(
    "document",
    [
        {"a": to_typed_array(range(12))},
        {"name": "a", "embedding": to_typed_array(range(12))},
        [{"name": "a", "vector": to_typed_array(range(12))}],
    ],
)
def test_typed_arrays_are_read_in_index_order(tmp_path, document):
    faces = read_json(tmp_path, document)
    assert faces.names == ["a"]
    assert torch.equal(faces.embeddings, torch.arange(12.0)[None])


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"a.jpg": [{"embedding": A}, {"embedding": B}]}, "'a.jpg' has several vectors"),
        ([[A, B], [C]], "several vectors per row, and has no names"),
        ([{"name": "a", "vector": {"0": 1, "5": 2}}], "item 1: vector must be a list of numbers"),
        ({"a": A, "b": "no face found"}, "item 2: embedding must be a list of numbers, not no"),
        ({"a": A, "b": B, "c": [1, 2]}, "item 3: embedding must hold 3 numbers .* not 2"),
        ({"e0": to_typed_array(A), "e1": to_typed_array(B)}, "may be names or dimensions"),
        ({"names": ["a"], "embeddings": VECTORS}, "columns must have one length"),
        ([], "is empty"),
    ],
)
def test_ambiguous_export_is_refused_with_its_cause(tmp_path, document, message):
    with pytest.raises(InputError, match=message):
        read_json(tmp_path, document)
