"""Which columns are inferred, and how that is reported."""

import warnings

import pytest
import torch

from faircal_torch import Faces, InputError
from faircal_torch.cli import main
from faircal_torch.data import read_images, read_pairs, read_scores, write_faces

FACES = Faces(torch.eye(4), ["Ann/1.jpg", "Ann/2.jpg", "Bo/1.jpg", "Bo/2.jpg"])
PAIR_ROWS = "Ann/1.jpg,Ann/2.jpg,1\nAnn/1.jpg,Bo/1.jpg,0\n"


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return tmp_path / "table.csv"

    return write_text


def format_image_table(header, *columns):
    rows = zip(FACES.names, *columns, strict=True)
    return "\n".join([header, *map(",".join, rows)])


@pytest.mark.parametrize("row_ids", ["0123", "9371", "abcd"])
def test_read_images_does_not_take_unique_id_as_identity(write_csv, row_ids):
    path = write_csv(format_image_table("image,ID", row_ids))
    with pytest.warns(UserWarning, match="directory is its identity"):
        assert read_images(path, FACES).identities.tolist() == [0, 0, 1, 1]
    assert read_images(path, FACES, columns={"identity": "id"}).identities.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "header"),
    [
        (format_image_table("image,id", "7778"), "id"),
        (format_image_table("image,id,person", "0123", "aaab"), "person"),
    ],
)
def test_read_images_reports_inferred_identity(write_csv, text, header):
    with pytest.warns(UserWarning, match=f"took {header} as identity") as caught:
        assert read_images(write_csv(text), FACES).identities.tolist() == [0, 0, 0, 1]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("header", ["decision", "Verdict", "match", "is_match", "matched"])
def test_read_pairs_does_not_take_matcher_output_as_ground_truth(write_csv, header):
    path = write_csv(f"image1,image2,{header}\n{PAIR_ROWS}")
    with pytest.raises(InputError, match="--column same=NAME"):
        read_pairs(path, FACES).labelled()
    assert read_pairs(path, FACES, columns={"same": header}).same.tolist() == [True, False]


def test_fit_names_the_option_for_a_decision_column(write_csv, tmp_path, capsys):
    path, faces_path = write_csv(f"image1,image2,decision\n{PAIR_ROWS}"), tmp_path / "faces.npz"
    write_faces(FACES, faces_path)
    assert main(["fit", str(faces_path), "--pairs", str(path), "-o", str(tmp_path / "cal")]) == 1
    assert "--column same=NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("", "took column1 as image1, column2 as image2, column3 as same"),
        ("a,b,same\n", "took a as image1, b as image2"),
        ("image1,image2,truth\n", "took truth as same"),
        ("image1,image2,label\n", "took label as same"),
    ],
)
def test_read_pairs_reports_inferred_columns(write_csv, header, message):
    with pytest.warns(UserWarning, match=message):
        assert read_pairs(write_csv(header + PAIR_ROWS), FACES).same.tolist() == [True, False]


def test_read_scores_reports_inferred_columns(write_csv):
    with pytest.warns(UserWarning, match="took label as same"):
        read_scores(write_csv("label,s\n1,0.5\n0,0.2"), similarity="s")


def test_standard_and_given_columns_are_not_reported(write_csv):
    with warnings.catch_warnings(action="error", category=UserWarning):
        path = write_csv(f"Image 1,IMAGE_2,ok\n{PAIR_ROWS}")
        assert len(read_pairs(path, FACES, columns={"same": "ok"})) == 2


def test_read_pairs_by_column_number_keeps_rows_that_equal_the_numbers(write_csv):
    unnamed = Faces(torch.eye(4), list("0123"))
    path = write_csv("0,3,1\n1,2,0\n2,3,1\n")
    listed = read_pairs(path, unnamed, columns={"image1": "1", "image2": "2", "same": "3"})
    assert listed.pairs.tolist() == [[0, 3], [1, 2], [2, 3]]
