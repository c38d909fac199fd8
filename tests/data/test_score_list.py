"""Score tables: column numbers, and decimal and thousands separators."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from faircal_torch import InputError
from faircal_torch.data import read_scores

ID_COLUMNS = {"id1": "1", "id2": "2"}


def read_text_scores(directory, text, similarity="s", **options):
    path = directory / "scores.txt"
    path.write_text(text, encoding="utf-8")
    return read_scores(path, similarity=similarity, **options)


def test_read_scores_headerless_case(cases):
    path = cases / "scores/no-header.txt"
    listed = read_scores(path, similarity="4", columns=ID_COLUMNS)
    assert (int(listed.same.sum()), int((~listed.same).sum())) == (200, 1800)
    assert listed.scores["4"].tolist() == np.loadtxt(path, usecols=3).tolist()
    assert 100 * roc_auc_score(listed.same, listed.scores["4"]) == pytest.approx(93.08, abs=0.005)


@pytest.mark.parametrize(
    "text",
    [
        "3 3 0.5\n3 1 0.25\n",
        "1 1 0.5\n1 3 0.25\n",
        "# id1 id2 score\n\n  1   1  0.5\n  1   3  0.25\n",
        "Ann Lee,Ann Lee,0.5\nAnn Lee,Bo,0.25\n",
        "Ann;Ann;0,5\nAnn;Bo;0,25\n",
        "3\t3\t5e-1\tgenuine\n3\t1\t.25\timpostor\n",
        "1,2,3\nAnn,Ann,0.5\nAnn,Bo,0.25\n",
    ],
)
def test_read_scores_by_column_number_keeps_every_row(tmp_path, text):
    listed = read_text_scores(tmp_path, text, "3", columns=ID_COLUMNS)
    assert (listed.scores["3"].tolist(), listed.same.tolist()) == ([0.5, 0.25], [True, False])


@pytest.mark.parametrize(
    ("text", "header", "columns"),
    [
        ("Title\nsame,2024\n1,0.5\n0,0.25", "2024", None),
        ("same,1,2\n1,0.5,9\n0,0.25,9", "1", None),
        ("0,1,2\nAnn,Ann,0.5\nAnn,Bo,0.25", "2", {"id1": "0", "id2": "1"}),
    ],
)
def test_read_scores_accepts_numeric_headers(tmp_path, text, header, columns):
    listed = read_text_scores(tmp_path, text, header, columns=columns)
    assert (listed.scores[header].tolist(), listed.same.tolist()) == ([0.5, 0.25], [True, False])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("My scores\n1 1 0.5\n1 2 0.25", "line 1 has no number in column 3"),
        ("a,b,score\n1,1,0.5\n1,2,0.25", "line 1: column3 must be a number"),
        ("1 2 3\n1 1 9\n2 3 0", "may be a header or a row of data"),
        ("1 1\n1 2", "no number in column 3"),
    ],
)
def test_read_scores_by_column_number_refuses_ambiguous_first_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text_scores(tmp_path, text, "3", columns=ID_COLUMNS)


@pytest.mark.parametrize(
    ("text", "with_point", "with_comma"),
    [
        ('same,s\n1,"12,500"\n0,87', [12500, 87], [12.5, 87]),
        ("same;s\n1;7.120\n0;951", [7.12, 951], [7120, 951]),
        ("same\ts\n1\t-7.120\n0\t0", [-7.12, 0], [-7120, 0]),
    ],
)
def test_read_scores_requires_decimal_for_ambiguous_numbers(tmp_path, text, with_point, with_comma):
    with pytest.raises(InputError, match=r"line 2: s .* is ambiguous.*--decimal"):
        read_text_scores(tmp_path, text)
    assert read_text_scores(tmp_path, text, decimal=".").scores["s"].tolist() == with_point
    assert read_text_scores(tmp_path, text, decimal=",").scores["s"].tolist() == with_comma


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("same,s\n1,7.120\n0,951", [7.12, 951]),
        ("same;s\n1;7.120\n0;951\n0;0.125", [7.12, 951, 0.125]),
        ("same;s\n1;12,500\n0;87\n0;3,5", [12.5, 87, 3.5]),
        ("same;s\n" + "1;1,250\n0;1\n" * 600 + "0;0,5", [1.25, 1] * 600 + [0.5]),
    ],
    ids=["comma-delimited", "leading zero", "one decimal", "last row"],
)
def test_read_scores_infers_decimal_from_unambiguous_rows(tmp_path, text, expected):
    assert read_text_scores(tmp_path, text).scores["s"].tolist() == expected


@pytest.mark.parametrize(
    ("text", "decimal", "message"),
    [
        ("same;s\n1;1.234,5\n0;2", None, "line 2: s must be a number.*--decimal ','"),
        ("same;s\n1;0.5\n0;2", ",", "line 2: s must be a number such as 1234,5"),
        ("same;s\n1;75%\n0;80", None, "line 3: s is '80', but other rows have a % sign"),
        ("same;s\n1;2\n0;1", ";", "decimal must be"),
    ],
)
def test_read_scores_refuses_inconsistent_numbers(tmp_path, text, decimal, message):
    with pytest.raises(InputError, match=message):
        read_text_scores(tmp_path, text, decimal=decimal)


@given(
    integers=st.lists(st.integers(-(10**7), 10**7), min_size=1, max_size=6),
    decimal=st.sampled_from(".,"),
)
def test_grouped_integers_are_read_exactly_or_refused(tmp_path_factory, integers, decimal):
    directory, integers = tmp_path_factory.mktemp("scores"), [87, *integers]
    text = "same;s\n" + "".join(f"1;{integer:,}\n" for integer in integers)
    text = text.replace(",", "." if decimal == "," else ",")
    assert read_text_scores(directory, text, decimal=decimal).scores["s"].tolist() == integers
    if max(map(abs, integers)) >= 1000:
        with pytest.raises(InputError, match="--decimal"):
            read_text_scores(directory, text)


@pytest.mark.parametrize("ids", ["Ann,ann", "Ann,Ann.", "12,\uff11\uff12", "12,1.2E+01"])
def test_read_scores_refuses_to_derive_same_from_two_spellings(tmp_path, ids):
    with pytest.raises(InputError, match=r"line 3: id1 .* may be one person"):
        read_text_scores(tmp_path, f"id1,id2,s\n007,7,0.25\n{ids},0.5")
    assert read_text_scores(tmp_path, f"id1,id2,s,same\n{ids},0.5,0").same.tolist() == [False]
