import csv
import gzip
import unicodedata

import polars as pl
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from faircal_torch import Faces, InputError
from faircal_torch.core.labels import encode_labels
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.data import folder_identities, read_images, read_pairs, write_table

NAMES = ["Zoë/1.jpg", "Zoë/2.jpg", "007", "NA", "7"]
CLEAN = """image1,image2,same,fold,group
Zoë/1.jpg,Zoë/2.jpg,1,1,hiver
007,NA,0,2,été
7,Zoë/1.jpg,0,2,été
"""


def faces_named(names):
    return Faces(torch.ones(len(names), 4), list(names))


def read(tmp_path, text, names=NAMES, **options):
    path = tmp_path / "pairs.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_pairs(path, faces_named(names), **options)


def assert_is_clean_list(listed):
    assert listed.pairs.tolist() == [[0, 1], [2, 3], [4, 0]]
    assert listed.same.tolist() == [True, False, False]
    assert listed.folds.tolist() == [1, 2, 2]
    assert listed.groups.tolist() == [[0, 0], [1, 1], [1, 1]]
    assert listed.group_names == ["hiver", "été"]
    assert listed.table.shape == (3, 5)


def with_labels(genuine, impostor, text=CLEAN, separator=","):
    return text.replace(f"{separator}1{separator}1", f"{separator}{genuine}{separator}1").replace(
        f"{separator}0{separator}", f"{separator}{impostor}{separator}"
    )


def quoted(separator):
    rows = [separator.join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()]
    return "\n".join(rows)


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " "),
    "padded cells": CLEAN.replace(",", " , "),
    "header case": CLEAN.replace("image1,image2,same", "Image 1, IMAGE_2 ,Same"),
    "authors' names": CLEAN.replace("image1,image2", "path1,path2"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "title": 'Pairs of image1 and image2 in "March\nsep=,\n\n' + CLEAN,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "quoted": quoted(","),
    "quoted after spaces": quoted(" , "),
    "TRUE": with_labels("TRUE", "FALSE"),
    "yes": with_labels("yes", "No"),
    "1.0": with_labels("1.0", "0.0"),
    "decimal comma": with_labels("1,0", "0,00", CLEAN.replace(",", ";"), ";"),
    "Windows paths": CLEAN.replace("Zoë/", ".\\Zoë\\"),
    "NFD": unicodedata.normalize("NFD", CLEAN),
    "group case": CLEAN.removesuffix("été\n") + "ÉTÉ",
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_table_as_people_save_it_equals_the_clean_one(tmp_path, variant):
    assert_is_clean_list(read(tmp_path, SAVED_AS[variant]))


def test_embeddings_named_on_macos_or_windows_match_too(tmp_path):
    names = [unicodedata.normalize("NFD", name).replace("/", "\\") for name in NAMES]
    assert_is_clean_list(read(tmp_path, CLEAN, names))


def test_file_names_that_are_not_utf8_do_not_stop_the_others(tmp_path):
    assert_is_clean_list(read(tmp_path, CLEAN, [*NAMES, "caf\udce8.jpg", "caf\udce9.jpg"]))


def test_an_exact_name_wins_over_its_other_unicode_form(tmp_path):
    names = [unicodedata.normalize(form, "é.jpg") for form in ("NFC", "NFD")]
    assert read(tmp_path, f"image1,image2\n{names[1]},{names[0]}", names).pairs.tolist() == [[1, 0]]


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.csv.gz", "a.tsv.gz", "[a]*.parquet"])
def test_each_file_type_round_trips(tmp_path, name):
    typed = pl.read_csv(CLEAN.encode(), infer_schema=False).with_columns(
        pl.col("same") == "1", pl.col("fold").cast(float), pl.col("group").cast(pl.Categorical)
    )
    write_table(typed, tmp_path / name)
    assert_is_clean_list(read_pairs(tmp_path / name, faces_named(NAMES)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\n" + CLEAN + "\n7,Zoe/2.jpg,0,1,a", "line 8: image2 'Zoe/2.jpg'.*'Zoë/2.jpg'"),
        (CLEAN + '7,7,1,1,"two\nlines"\n7,8,0,1,a', "line 7: image2 '8' is not among"),
        (CLEAN + "7,1.jpg,0,1,a", "line 5: image2 '1.jpg' is not among"),
        (CLEAN + ",7,0,1,a", "line 5: image1 is empty"),
        (CLEAN + "7,NA,2,1,a", "line 5: same must be 1 or 0.*'2'"),
        (CLEAN + "7,NA,0.5,1,a", "line 5: same must be"),
        (CLEAN + "7,NA,,1,a", "line 5: same must be"),
        (CLEAN + "7,NA,0,1.5,a", "line 5: fold must be a whole number"),
        (CLEAN + "7,NA,0,1,a,b", "line 5: there are more than 5 fields"),
        (CLEAN + '7,"NA,0,1,a\n7,NA,0,1,a', "line 5: a quote is not closed"),
        (CLEAN.encode("cp1252"), "line 2: this is not UTF-8"),
        ("image1,image2,same,Same\n7,NA,0,1", "one column named 'same', but has 2"),
        ("image1,image2,same,same\n7,NA,0,1", "one column named 'same', but has 2"),
        ("image1,image2,id1,id2\n7,NA,a,b\nNA,007,c,d", "line 3: 'NA' is 'c' here.*'b' on line 2"),
        ("left,right\nx,y", "needs a header with the columns image1 and image2"),
        ("image1,image2\n\n", "has no rows"),
        ("", "is empty"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["pairs.csv.gz", "pairs.parquet"])
def test_a_truncated_table_is_refused(tmp_path, name):
    path = tmp_path / name
    write_table(pl.read_csv(CLEAN.encode()), path)
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(InputError, match="truncated"):
        read_pairs(path, faces_named(NAMES))


def test_a_gzip_that_unpacks_to_a_flood_is_refused_early(tmp_path):
    (tmp_path / "pairs.csv.gz").write_bytes(gzip.compress(b"junk" * 2**20) * 200)
    with pytest.raises(InputError, match="unpacks to over"):
        read_pairs(tmp_path / "pairs.csv.gz", faces_named(NAMES))


def test_people_and_groups_per_side(tmp_path):
    text = (
        "image1,image2,id1,id2,age1,age2\nZoë/1.jpg,Zoë/2.jpg,z,z,old,\n007,Zoë/1.jpg,b,z,new,old"
    )
    listed = read(tmp_path, text, group="age")
    assert listed.same.tolist() == [True, False]
    assert listed.identities.tolist() == [0, 0, 1, 2, 3]
    assert (listed.groups.tolist(), listed.group_names) == ([[1, -1], [0, 1]], ["new", "old"])
    assert read(tmp_path, text).groups is None
    with pytest.raises(InputError, match="named 'race'"):
        read(tmp_path, text, group="race")


def test_chosen_folds_need_only_their_own_embeddings(tmp_path):
    assert read(tmp_path, CLEAN, NAMES[:2], folds=[1]).pairs.tolist() == [[0, 1]]
    with pytest.raises(InputError, match=r"has \[1, 2\]"):
        read(tmp_path, CLEAN, folds=[2, 3])
    with pytest.raises(InputError, match="has no folds"):
        read(tmp_path, "image1,image2\n7,NA", folds=[1])


def test_formulas_are_written_as_text_and_still_name_their_photo(tmp_path):
    names = ["=cmd|x.jpg", "@me/1.jpg"]
    frame = pl.DataFrame({"image1": names[:1], "image2": names[1:], "+n": ["-1.5"], "x": [-2.0]})
    write_table(frame, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "image1,image2,'+n,x",
        "'=cmd|x.jpg,'@me/1.jpg,-1.5,-2.0",
    ]
    assert read_pairs(tmp_path / "out.csv", faces_named(names)).pairs.tolist() == [[0, 1]]
    write_table(
        read(tmp_path, "image1,image2\n" + ",".join(names), names).table, tmp_path / "b.csv"
    )
    assert (tmp_path / "b.csv").read_text().splitlines()[1] == "'=cmd|x.jpg,'@me/1.jpg"


@given(
    names=st.lists(st.text('ab ,;"\né0', min_size=1).map("x{}x".format), min_size=2, unique=True),
    separator=st.sampled_from(",;\t"),
)
@example(names=['x, "x"', "x, ", "x"], separator=",")
def test_any_names_that_the_csv_module_writes_are_found(tmp_path_factory, names, separator):
    path = tmp_path_factory.mktemp("any") / "pairs.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [("image1", "image2"), *zip(names, names[::-1], strict=True)]
        csv.writer(file, delimiter=separator).writerows(rows)
    pairs = read_pairs(path, faces_named(names)).pairs
    assert pairs.tolist() == [[row, len(names) - 1 - row] for row in range(len(names))]


def test_image_list(tmp_path):
    faces = faces_named(["x/Ann/1.jpg", "y/Ann/1.jpg", "x/Ann/2.jpg"])
    path = tmp_path / "images.csv"
    path.write_text("Image;sex;fold\nx/Ann/2.jpg;f;2\ny/Ann/1.jpg;;1\nx/Ann/1.jpg;f;2\n")
    listed = read_images(path, faces, group="sex")
    assert listed.rows.tolist() == [2, 1, 0]
    assert listed.identities[0] == listed.identities[2] != listed.identities[1]
    assert (listed.groups.tolist(), listed.folds.tolist()) == ([0, -1, 0], [2, 1, 2])
    path.write_text("image,identity\nx/Ann/2.jpg,a\nx\\Ann\\2.jpg,b\n")
    with pytest.raises(InputError, match=r"line 3.*a second time"):
        read_images(path, faces)


def test_files_and_python_give_the_same_groups_and_people(tmp_path):
    groups = ["East Asian", "N/A", "east_asian", "10", "2.0", "2", "NA", ""]
    people = ["1", "1.0", "Ann", "ann", "007", "7", "NA", "NA"]
    faces, path = faces_named(list("abcdefgh")), tmp_path / "images.csv"
    pl.DataFrame({"image": faces.names, "identity": people, "group": groups}).write_csv(path)
    from_python = LabelledPairs.check(faces, identities=people, groups=groups)
    for data in (read_images(path, faces).labelled(faces), from_python):
        assert data.people.tolist() == [0, 0, 1, 2, 3, 4, 5, 5]
        assert data.groups["group"].codes.tolist() == [2, -1, 2, 1, 0, 0, -1, -1]
        assert data.groups["group"].names == ["2", "10", "East Asian"]
    assert encode_labels(["NA", "EU", "N/A"], as_groups=True).codes.tolist() == [1, 0, -1]


def test_a_pair_list_hands_over_its_labels(tmp_path):
    data = read(tmp_path, CLEAN).labelled(same=[0, 0, 1], groups=None)
    assert (data.same.tolist(), data.folds.names) == ([False, False, True], ["1", "2"])
    assert data.groups_of_pairs("group").tolist() == [[0, 0], [1, 1], [1, 1]]


def test_a_photo_outside_any_folder_has_no_identity():
    with pytest.raises(InputError, match=r"'stray\.jpg' is in no folder"):
        folder_identities(["Ann/1.jpg", "stray.jpg"])


def test_real_table_agrees_with_the_csv_module(lfw):
    with gzip.open(lfw / "pairs-gender.csv.gz", "rt") as file:
        rows = list(csv.DictReader(file))
    names = sorted({row[side] for row in rows for side in ("image1", "image2")})
    listed = read_pairs(lfw / "pairs-gender.csv.gz", faces_named(names))
    found = [[names[a], names[b]] for a, b in listed.pairs.tolist()]
    assert found == [[row["image1"], row["image2"]] for row in rows]
    assert listed.same.tolist() == [row["same"] == "1" for row in rows]
    assert [listed.group_names[g] for g in listed.groups[:, 1].tolist()] == [
        row["group"] for row in rows
    ]
