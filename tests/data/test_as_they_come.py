"""Lists, score tables and embeddings that other programs wrote."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from xlsxwriter import Workbook

from faircal_torch import Baseline, Faces, InputError, pool_templates
from faircal_torch.data import read_faces, read_images, read_pairs, read_scores
from faircal_torch.synthetic import synthetic_faces

NAMES = [f"{person}/{person}_000{n}.jpg" for person in ("Ann_Lee", "Bo_Ray") for n in (1, 2)]
A1, A2, B1, B2 = NAMES
VECTORS = (np.random.default_rng(0).normal(size=(4, 12)) * 1000).round() / 1000
FACES = Faces(torch.tensor(VECTORS).float(), NAMES)
ROWS = [(A1, A2, True), (B1, B2, True), (A2, B1, False)]


@pytest.fixture
def file(tmp_path):
    def write(text, name="list.txt"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


def workbook(path, **sheets):
    with Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return path


def lines(layout, genuine="1", impostor="0"):
    return "".join(
        layout.format(a=a, b=b, same=genuine if same else impostor, n=n) + "\n"
        for n, (a, b, same) in enumerate(ROWS)
    )


def assert_is_the_list(listed):
    assert listed.pairs.tolist() == [[0, 1], [2, 3], [1, 2]]
    assert listed.same.tolist() == [True, True, False]


LFW = "Ann_Lee,1,2,\nBo_Ray,1,2,\nAnn_Lee,2,Bo_Ray,1\n"
TWO_LINES = "".join(f"{n.split('/')[1]} {same:d}\n" for *pair, same in ROWS for n in pair)
LISTS = {
    "no header": lines("{a} {b} {same}"),
    "aligned, under a title": "Trial list of March\n\n" + lines("  {a}   {b}  {same}"),
    "label first": lines("{same} {a} {b}"),
    "Kaldi trials": lines("{a}\t{b}\t{same}", "target", "nontarget"),
    "other headers": "file_x,file_y,Ground truth\n" + lines("{a},{b},{same}", "Yes", "No"),
    "from pandas": ",left,right,is_target\n" + lines("{n},{a},{b},{same}", "True", "False"),
    "pandas' own headers": "0,1,2\n" + lines("{a},{b},{same}"),
    "plus and minus": "image1;image2;same\n" + lines("{a};{b};{same}", "+1", "-1"),
    "longer paths": "p1,p2,label\n" + lines("D:\\work\\photos\\{a},photos/{b},{same}"),
    "longer paths, no header": lines("/my work/photos/{a},/my work/photos/{b},{same}"),
    "LFW as CSV": "name,imagenum1,imagenum2,\n" + LFW,
    "LFW with a title": "name\tnr\tname2\tnr2\n" + LFW.replace(",", "\t"),
    "CPLFW with a title": "name same_person\n" + TWO_LINES,
    "CPLFW as CSV": TWO_LINES.replace(" ", ","),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_gives_the_clean_ones_pairs(file, kind):
    assert_is_the_list(read_pairs(file(LISTS[kind]), FACES))


def test_the_embeddings_may_have_the_longer_paths(file):
    faces = Faces(FACES.embeddings, [f"/home/me/photos/{name}" for name in NAMES])
    assert_is_the_list(read_pairs(file(lines("{a},photos/{b},{same}")), faces))
    with pytest.raises(InputError, match="is not among"):
        read_pairs(file(lines("selfies/{a},{b},{same}")), faces)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"selfies/{A1},cards/{A1},1", "line 1: column2 'cards/.* is not among"),
        (f"{A1},{A2},1\nold/{A1},{A2},1", "line 2: column1 'old/.* is not among"),
        (f"a/x/{A1},{A2},1\nb/x/{A1},{A2},1", "line 2: column1 'b/.* is not among"),
        ("Cy/1.jpg,Cy/2.jpg,1\n" + lines("{a},{b},{same}"), "line 1: column1 'Cy/1.jpg'"),
        ("Cy,Di,0\n" + lines("{a},{b},{same}"), "line 1: column1 'Cy'"),
        ("Ann_Lee,n/a,2\n" + LFW, "line 1: photo1 must be a whole number"),
        (lines("{a},{b},{same}") * 2 + f"{A1},{B2},-1", "line 7: column3 must be 1 or 0"),
        (f"anchor,positive,negative\n{A1},{A2},{B1}", "--column image1=NAME --column image2=NAME"),
        ("a,b,is_different\n" + lines("{a},{b},{same}"), "--column same=NAME"),
        ("a,b,same_gender\n" + lines("{a},{b},{same}"), "--column same=NAME"),
        ("a,b,truth,target\n" + lines("{a},{b},{same},1"), "--column same=NAME"),
    ],
)
def test_nothing_unclear_is_guessed(file, text, message):
    with pytest.raises(InputError, match=message):
        read_pairs(file(text), FACES).labelled()


def test_columns_settle_what_is_unclear(file):
    text = lines("{b},{a},{b},1,{same}")
    named = {"image1": "Probe", "image2": "card", "same": "OK"}
    assert_is_the_list(read_pairs(file("x,probe,card,same,ok\n" + text), FACES, columns=named))
    numbered = {"image1": "2", "image2": "3", "same": "5"}
    assert_is_the_list(read_pairs(file(text), FACES, columns=numbered))
    with pytest.raises(InputError, match="named 'verdict', but has 0"):
        read_pairs(file(LISTS["other headers"]), FACES, columns={"same": "verdict"})


def test_workbooks(tmp_path):
    path, table = tmp_path / "list.xlsx", [["Our pairs"], [], ["Image 1", "Image 2", "Same"], *ROWS]
    assert_is_the_list(read_pairs(workbook(path, Notes=[["By", "Ann"]], Pairs=table), FACES))
    lfw = [["Ann_Lee", 1, 2], ["Bo_Ray", 1, 2], ["Ann_Lee", 2, "Bo_Ray", 1]]
    assert_is_the_list(read_pairs(workbook(path, Pairs=lfw), FACES))
    with pytest.raises(InputError, match=r"line 8: Image 2 'Cy\.jpg'"):
        read_pairs(workbook(path, Pairs=[[], *table, [A1, "Cy.jpg", 0]]), FACES)
    with pytest.raises(InputError, match=r"sheets Old, New.*--sheet"):
        read_pairs(workbook(path, Old=table[:-1], New=table), FACES)
    assert_is_the_list(read_pairs(path, FACES, sheet="New"))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="damaged"):
        read_pairs(path, FACES)


def test_a_workbook_keeps_every_digit_of_a_score(tmp_path):
    scores = [1.234567890123e-12, 0.999999999999876, 12345678.5]
    rows = [["same", "p"], *([n % 2, score] for n, score in enumerate(scores))]
    listed = read_scores(workbook(tmp_path / "scores.xlsx", Scores=rows), similarity="p")
    assert listed.scores["p"].tolist() == scores


def test_several_attributes_and_reference_photos(file):
    rows = zip(NAMES, "ffmm", ["old", "", "young", "old"], ["x", "", "TRUE", "0"], strict=True)
    path = file(
        "pic,Person,sex,age,card\n" + "\n".join(f"{r[0]},{r[1]},{','.join(r[1:])}" for r in rows)
    )
    data = read_images(path, FACES, group=["sex", "age"], reference="card").labelled(FACES)
    codes = {name: labels.codes.tolist() for name, labels in data.groups.items()}
    assert codes == {"sex": [0, 0, 1, 1], "age": [0, -1, 1, 0]}
    assert data.reference.tolist() == [True, False, True, False]
    with pytest.raises(InputError, match=r"line 2.*age must be 1 or 0"):
        read_images(path, FACES, reference="age")
    with pytest.raises(InputError, match="--column identity=NUMBER"):
        read_images(file(lines("{a} {n}")), FACES)

    path = file(f"image1,image2,site,age1,age2\n{A1},{B1},north,old,young")
    attributes = read_pairs(path, FACES, group=["site", "age"]).attributes
    assert [labels.codes.tolist() for labels in attributes.values()] == [[[0, 0]], [[0, 1]]]


@pytest.mark.parametrize(
    "text",
    [
        "id1,id2,group,cos,l2,fold\nAnn,Ann,A,0.75,0.5,1\nAnn,Bo,B,-0.125,,2\nBo,Cy,B,0,1.5,3",
        "Our test\nID1;ID2;Same;Group;COS;L2;Fold\n1;1;yes;A;75%;0,5;1\n1;2;no;B;-12,5 %;n/a;2",
    ],
)
def test_a_score_table(file, text):
    listed = read_scores(file(text), similarity="cos", distance=["l2"], folds=[1, 2])
    assert (listed.scores["cos"].tolist(), listed.distances) == ([0.75, -0.125], ["l2"])
    np.testing.assert_equal(listed.scores["l2"].numpy(), [-0.5, np.nan])
    assert (listed.same.tolist(), listed.people.tolist()) == ([True, False], [[0, 0], [0, 1]])
    assert (listed.groups.tolist(), listed.folds.tolist()) == ([[0, 0], [1, 1]], [1, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("same;s\n1;1,250\n0;987", "line 2: s '1,250' is ambiguous"),
        ("same;s\n1;0.5\n0;0,25", "line 3: s must be a number"),
        ("same,s\n1,0.5\n0,-inf", "line 3: s is infinite"),
        ("decision,s\n1,0.5\n0,0.2", "--column same=NAME"),  # it may be the matcher's own
        ("same,score\n1,0.5", "needs a header with the columns s "),
    ],
)
def test_a_faulty_score_table(file, text, message):
    with pytest.raises(InputError, match=message):
        read_scores(file(text), similarity="s")


def wide(header, separator=",", row="{name}{values}"):
    rows = (
        row.format(n=n, name=name + separator, values=separator.join(map(str, vector)))
        for n, (name, vector) in enumerate(zip(NAMES, VECTORS, strict=True))
    )
    return "\n".join([separator.join(header), *rows]).lstrip()


def as_text(show, separator=","):
    frame = pl.DataFrame({"who": list("aabb"), "file": NAMES, "z": [show(v) for v in VECTORS]})
    return frame.write_csv(separator=separator)


E = [f"e{n}" for n in range(12)]
BY_NAME = dict(zip(NAMES, VECTORS.tolist(), strict=True))
RECORDS = [{"img": name, "age": 30, "embedding": vector} for name, vector in BY_NAME.items()]
EXPORTS = {
    "wide.csv": wide(["name", *E]),
    "pandas.csv": wide(["", "path", *map(str, range(12)), "age"], row="{n},{name}{values},3{n}"),
    "bare.tsv": wide([], "\t"),
    "word2vec.txt": "4 12\n" + wide([], " "),
    "german.csv": wide(["name", *E], ";").replace(".", ",").replace(",jpg", ".jpg"),
    "list.csv": as_text(lambda vector: str(vector.tolist())),
    "numpy.csv": as_text(str),
    "scalars.tsv": as_text(lambda vector: str(list(vector)), "\t"),
    "tensor.csv": as_text(lambda vector: str(torch.tensor(vector)[None])),
    "by-name.json": json.dumps(BY_NAME),
    "records.json": json.dumps(RECORDS),
    "records.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "fenced.csv": f"```csv\n{wide(['name', *E])}\n```\n",
    "columns.json": json.dumps({"model": "m", "names": NAMES, "embeddings": VECTORS.tolist()}),
    "list.parquet": pl.DataFrame(RECORDS).write_parquet,
    "array.parquet": pl.DataFrame({"name": NAMES, "v": VECTORS[:, None]}).write_parquet,
    "wide.parquet": pl.DataFrame(VECTORS).with_columns(key=pl.Series(NAMES)).write_parquet,
    "batches.npz": lambda path: np.savez(path, embeddings=VECTORS[:, None], names=NAMES),
    "by-name.npz": lambda path: np.savez(path, **BY_NAME),
    "list.pt": lambda path: torch.save(
        {"embeddings": list(FACES.embeddings[:, None]), "names": NAMES}, path
    ),
}


def assert_is_the_faces(faces):
    assert (faces.names, faces.failed) == (NAMES, {})
    torch.testing.assert_close(faces.embeddings.float(), FACES.embeddings, rtol=0, atol=0)


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_gives_the_same_rows(tmp_path, file, name):
    export = EXPORTS[name]
    file(export, name) if isinstance(export, str) else export(tmp_path / name)
    assert_is_the_faces(read_faces(tmp_path / name))


def test_exports_in_other_shapes(tmp_path, file):
    rows = [["name", *E], *([name, *vector] for name, vector in BY_NAME.items())]
    assert_is_the_faces(read_faces(workbook(tmp_path / "a.xlsx", Notes=[["Hello"]], Faces=rows)))
    np.savez(tmp_path / "a.npz", x=VECTORS, paths=NAMES)
    assert_is_the_faces(read_faces(tmp_path / "a.npz", columns={"embedding": "x", "name": "paths"}))
    np.savetxt(tmp_path / "a.txt", VECTORS)
    file("\n".join(NAMES), "a.names.txt")
    assert_is_the_faces(read_faces(tmp_path / "a.txt"))
    two = file(wide(["name", *E, *(f"x{e}" for e in E)], row="{name}{values},{values}"), "a.csv")
    with pytest.raises(InputError, match="--column embedding=NAME"):
        read_faces(two)
    assert_is_the_faces(read_faces(two, columns={"embedding": "xe"}))
    faces = read_faces(file(json.dumps({"cat.jpg": None} | BY_NAME), "a.json"))
    assert read_faces(file(json.dumps(RECORDS[0]), "one.jsonl")).names == [A1]
    assert faces.found.tolist() == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", 'name,v\na,"[0.1 0.2 ... 0.3]"', "line 2: v holds .* cut short"),
        ("a.csv", 'name,v\na,"[1,2,3]"\nb,"[1,2,3]"\nc,"[1,2]"', "line 4: v must hold 3 numbers"),
        ("a.csv", wide(["name", *E]) + "\nc,1,2", "line 6: some of the embedding's numbers"),
        ("a.csv", wide(["name", *E]) + "\nTotal" + ",1" * 12, "line 6: 'Total' is a summary"),
        ("a.csv", wide(["name", *E, "e12"]), "line 2.*some of the embedding's numbers"),
        ("a.csv", wide([], row="{name}{n},{values}"), "Add a header"),
        ("a.csv", wide(["a", "b", *E], row="{name}{name}{values}"), "--column name=NAME"),
        ("a.json", '{"a.jpg": [[1, 2, 3], [4, 5, 6]]}', "several vectors"),
        ("a.json", '{"a": [1, 2], "a": [3, 4]}', "2 are 'a'"),
        ("a.json", '{"a": [1, 2', "truncated"),
    ],
)
def test_a_faulty_export_is_refused(file, name, text, message):
    with pytest.raises(InputError, match=message):
        read_faces(file(text, name))


def test_a_column_of_lists_and_batches_of_one_are_embeddings():
    table, people, _ = synthetic_faces(n_people=30, width=16)
    expected = Baseline().fit(table, identities=people).score_matrix(table, table)
    column = pl.Series(table.tolist(), dtype=pl.List(pl.Float32))
    as_in_pandas = np.fromiter(table[:, None].numpy(), object)
    for given in (column, column.to_frame(), as_in_pandas, table[:, None]):
        cal = Baseline().fit(given, identities=people)
        assert torch.equal(cal.score_matrix(given, given), expected)
        assert pool_templates(given, people).embeddings.shape == (30, 16)
    with pytest.raises(InputError, match="array of numbers"):
        cal.score_matrix(column.extend_constant(None, 1), table)


def test_untidy_labels_name_the_same_person_and_group(file):
    text = f"image,identity,group\n{A1},Ann\0,White.\n{A2},\u200bAnn,White"
    listed = read_images(file(text), FACES)
    assert (listed.identities.tolist(), listed.group_names) == ([0, 0], ["White"])
