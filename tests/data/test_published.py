import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from faircal_torch import Faces, InputError
from faircal_torch.data import pool_templates, read_faces, read_pairs
from faircal_torch.data.insightface_bin import read_bin

RACES = ["African", "Asian", "Caucasian", "Indian"]


def faces_named(names):
    vectors = torch.randn(len(names), 8, generator=torch.Generator().manual_seed(0))
    return Faces(vectors, [str(name) for name in names])


def named_pairs(listed):
    return [tuple(listed.faces.names[row] for row in pair) for pair in listed.pairs.tolist()]


def test_real_lfw_list_gives_the_known_accuracy(lfw):
    listed = read_pairs(lfw / "pairs.txt", read_faces(lfw / "sface.npz"))
    assert listed.dataset == "lfw"
    assert listed.folds.tolist() == [fold for fold in range(1, 11) for _ in range(600)]
    assert listed.same.tolist() == ([True] * 300 + [False] * 300) * 10
    people = listed.identities[listed.pairs]
    assert torch.equal(people[:, 0] == people[:, 1], listed.same)
    cosines = torch.cosine_similarity(*listed.faces.embeddings.float()[listed.pairs].unbind(1))
    accuracy = ((cosines > torch.linspace(0, 1, 200)[:, None]) == listed.same).float().mean(1).max()
    assert accuracy > 0.994


@pytest.mark.parametrize(
    "layout", ["{0}/{0}_000{1}.jpg", "lfw/{0}/{0}_000{1}.PNG", "{0}_000{1}.jpg"]
)
def test_lfw_dev_list_finds_photos_however_they_are_kept(tmp_path, layout):
    faces = faces_named([layout.format(*photo) for photo in [("Ann", 1), ("Ann", 4), ("Bo", 2)]])
    path = tmp_path / "pairsDevTest.txt"
    path.write_text("1\r\nAnn\t1\t4\t\r\n\r\n Ann  1  Bo  2\r\n")
    listed = read_pairs(path, faces)
    assert (listed.pairs.tolist(), listed.same.tolist()) == ([[0, 1], [0, 2]], [True, False])
    assert listed.folds is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("10\t300\nAnn\t1\t4\nAnn\t1\t4\n", "promises 6,000 pairs, but 2 follow"),
        ("Ann\t1\t4\nAnn\t1\t4\nAnn\t1\tBo\n", "line 3: photo2 must be a whole number, not 'Bo'"),
        ("Ann\t1\t4\nAnn\t1\t5\n", "line 2: image2 'Ann/Ann_0005.jpg' is not among"),
        ("Ann_0001.jpg 1\nAnn_0004.jpg 1\nAnn_0001.jpg 0\n", "line 3: the last pair lacks"),
        ("Ann_0001.jpg 1\nAnn_0004.jpg 0\n", "line 1: one line of this pair says genuine"),
        ("1 2 0\n1 3 1\n", "--templates"),
    ],
)
def test_a_faulty_list_is_refused(tmp_path, text, message):
    (tmp_path / "pairs.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_pairs(tmp_path / "pairs.txt", faces_named(["Ann/Ann_0001.jpg", "Ann/Ann_0004.jpg"]))


@pytest.fixture
def rfw(tmp_path):
    """Every race uses the same identity codes, as a few of RFW's do."""
    for race in RACES:
        folder = tmp_path / "txts" / race
        folder.mkdir(parents=True)
        blocks = [f"m.0{k}\t1\t2\n" * 2 + f"m.0{k}\t1\tm.0x\t2\n" * 2 for k in range(10)]
        (folder / f"{race}_pairs.txt").write_text("".join(blocks))
        (folder / f"{race}_people.txt").write_text("m.00\t2\n")
    return [
        f"data/{race}/m.0{code}/m.0{code}_000{photo}.jpg"
        for race in RACES
        for code in "0123456789x"
        for photo in (1, 2)
    ]


def test_rfw_has_five_folds_and_keeps_races_apart(tmp_path, rfw):
    listed = read_pairs(tmp_path / "txts", faces_named(rfw))
    assert (listed.dataset, listed.n_bins, listed.group_names) == ("rfw", 10, RACES)
    assert listed.folds.tolist() == [fold for fold in range(1, 6) for _ in range(8)] * 4
    assert listed.same.tolist() == [True, True, False, False] * 40
    for (first, second), (group, _) in zip(named_pairs(listed), listed.groups, strict=True):
        assert first.split("/")[1] == second.split("/")[1] == RACES[group]
    assert listed.identities[0] == listed.identities[1] != listed.identities[22]
    assert read_pairs(tmp_path, faces_named(rfw), rfw_folds=10).folds.bincount()[1:].eq(16).all()
    with pytest.raises(InputError, match=r"line 3 of Indian_pairs\.txt"):
        read_pairs(tmp_path, faces_named(rfw[:-1]))


def test_one_rfw_race_can_be_embedded_alone(tmp_path, rfw):
    alone = faces_named([name.removeprefix("data/Asian/") for name in rfw if "Asian" in name])
    listed = read_pairs(tmp_path / "txts/Asian/Asian_pairs.txt", alone)
    assert named_pairs(listed)[2] == ("m.00/m.00_0001.jpg", "m.0x/m.0x_0002.jpg")
    assert listed.group_names == ["Asian"]


@pytest.mark.parametrize("columns", ["p1,p2,label", "path1,path2,same"])
def test_bfw(tmp_path, columns):
    a1, a2, w = "asian_females/n1/01.jpg", "asian_females/n1/02.jpg", "white_males/n2/01.jpg"
    path = tmp_path / "bfw.csv"
    path.write_text(
        f",fold,{columns},id1,id2,att1,att2,vgg16,resnet50,senet50,a1,a2,g1,g2,e1,e2\n"
        f"0,1,{a1},{a2},1,0,0,asian_females,asian_females,0.8,0.7,0.6,AF,AF,F,F,A,A\n"
        f"1,5,{a2},{w},0,0,1,asian_females,white_males,0.1,-0.1,0.0,AF,WM,F,M,A,W\n"
    )
    faces = faces_named([f"crops/{name}" for name in (w, a1, a2)])
    listed = read_pairs(path, faces)
    assert (listed.dataset, listed.n_bins, listed.table.width) == ("bfw", 25, 18)
    assert (listed.pairs.tolist(), listed.same.tolist()) == ([[1, 2], [2, 0]], [True, False])
    assert (listed.folds.tolist(), listed.identities.tolist()) == ([1, 5], [1, 0, 0])
    assert listed.groups.tolist() == [[0, 0], [0, 1]]
    assert listed.group_names == ["asian_females", "white_males"]
    assert read_pairs(path, faces, group="e").group_names == ["A", "W"]


@pytest.mark.parametrize("dataset", ["calfw", "cplfw"])
def test_two_line_lists(tmp_path, dataset):
    label = [k // 2 + 1 if dataset == "calfw" else 1 for k in range(20)]
    genuine = [(f"P_{k}_0001.jpg", f"P_{k}_0002.jpg", label[k]) for k in range(20)]
    impostor = [(f"P_{k}_0001.jpg", f"P_{19 - k}_0002.jpg", 0) for k in range(20)]
    path = tmp_path / f"pairs_{dataset.upper()}.txt"
    path.write_text("".join(f"{a} {n}\n{b} {n}\n" for a, b, n in genuine + impostor))
    names = [name for a, b, _ in genuine for name in (a, b)]
    listed = read_pairs(path, faces_named(names))
    assert listed.dataset == dataset
    assert named_pairs(listed) == [(a, b) for a, b, _ in genuine + impostor]
    assert listed.same.tolist() == [True] * 20 + [False] * 20
    assert listed.folds.tolist() == [k // 2 + 1 for k in range(20)] * 2
    assert len(listed.identities.unique()) == 20
    twice = faces_named([f"{folder}/{name}" for folder in ("raw", "aligned") for name in names])
    with pytest.raises(InputError, match=r"could be 'raw/P_0_0001\.jpg' or 'aligned/"):
        read_pairs(path, twice)


IMAGES = [b"\xff\xd8" + bytes([k]) + b"\x00" for k in range(40)]
LABELS = [True, False] * 10


@pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])
@pytest.mark.parametrize(
    "saved",
    [
        (IMAGES, LABELS),
        ([bytearray(image) for image in IMAGES], list(np.array(LABELS))),
        ([np.frombuffer(image, np.uint8)[:, None].copy() for image in IMAGES], np.array(LABELS)),
        (np.array(IMAGES, dtype=object), np.array(LABELS, dtype=">i4")),
    ],
    ids=["bytes", "bytearrays", "arrays", "objects"],
)
def test_insightface_bin(tmp_path, saved, protocol):
    path = tmp_path / "agedb_30.bin"
    path.write_bytes(pickle.dumps(saved, protocol))
    images, same = read_bin(path)
    assert (list(images.values()), same) == (IMAGES, LABELS)
    for names in (list(images), range(40)):
        listed = read_pairs(path, faces_named(names))
        assert listed.pairs.flatten().tolist() == list(range(40))
        assert listed.same.tolist() == LABELS
        assert listed.folds.tolist() == [k // 2 + 1 for k in range(20)]


def test_insightface_bin_from_python_2(tmp_path):
    # Python 2 wrote its byte strings with the opcode U, which Python 3 never does.
    (tmp_path / "old.bin").write_bytes(b"\x80\x02](U\x02\xff\xd8U\x02\xff\xd9e]\x88a\x86.")
    images = {"old_00000": b"\xff\xd8", "old_00001": b"\xff\xd9"}
    assert read_bin(tmp_path / "old.bin") == (images, [True])


def test_a_bin_can_build_nothing_but_data(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "set.bin").write_bytes(pickle.dumps(([Touch(), b""], [True])))
    with pytest.raises(InputError, match="not plain data"):
        read_bin(tmp_path / "set.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps((IMAGES, LABELS))[:-30], "truncated"),
        (pickle.dumps((IMAGES[1:], LABELS)), "39 images and 20 labels"),
        (pickle.dumps((IMAGES[:2], ["no"])), "neither true nor false"),
        (pickle.dumps({"a": 1}), "not an insightface verification set"),
    ],
)
def test_a_faulty_bin_is_refused(tmp_path, data, message):
    (tmp_path / "set.bin").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_bin(tmp_path / "set.bin")


def pooled_by_loop(vectors, templates, media, template):
    mine = templates == template
    means = [vectors[mine & (media == medium)].mean(0) for medium in np.unique(media[mine])]
    mean = np.mean(means, axis=0)
    return mean / np.linalg.norm(mean)


@pytest.mark.parametrize("name", ["loose_crop/{}.jpg", "{}"])
def test_ijb_templates_are_means_over_media(tmp_path, name):
    rng = np.random.default_rng(0)
    templates, media = rng.choice([1, 20, 300], 60), rng.integers(4, size=60)
    (tmp_path / "ijbc_face_tid_mid.txt").write_text(
        "".join(f"{k + 1}.jpg {templates[k]} {media[k]}\n" for k in range(60))
    )
    (tmp_path / "ijbc_template_pair_label.txt").write_text("1 20 1\n300 1 0\n")
    faces = faces_named([name.format(k + ("jpg" in name)) for k in range(60)])
    listed = read_pairs(tmp_path / "ijbc_template_pair_label.txt", faces)
    assert (listed.dataset, listed.same.tolist()) == ("ijb", [True, False])
    assert named_pairs(listed) == [("1", "20"), ("300", "1")]
    for pooled in (listed.faces, pool_templates(faces.embeddings.numpy(), templates, media)):
        for template, vector in zip(pooled.names, pooled.embeddings, strict=True):
            expected = pooled_by_loop(faces.embeddings.numpy(), templates, media, int(template))
            np.testing.assert_allclose(vector, expected, atol=1e-6)


def test_pooling_by_folder_leaves_out_failed_photos(device):
    nan = float("nan")
    vectors = torch.tensor([[3.0, 0], [nan, nan], [nan, nan], [0, 4]], device=device)
    failed = {"Bo/2": "no face", "Ann/1": "no face"}
    pooled = pool_templates(Faces(vectors, ["Bo/1", "Bo/2", "Ann/1", "Bo/3"], failed))
    assert (pooled.names, list(pooled.failed)) == (["Bo", "Ann"], ["Ann"])
    expected = torch.tensor([[0.6, 0.8], [nan, nan]], device=device)
    torch.testing.assert_close(pooled.embeddings, expected, equal_nan=True)


def test_a_plain_table_can_name_templates(tmp_path):
    (tmp_path / "people.csv").write_text("image,template\na.jpg,Ann\nb.jpg,Bo\nc.jpg,Ann\n")
    (tmp_path / "pairs.csv").write_text("image1,image2\nBo,Ann\n")
    faces = Faces(torch.eye(3), ["a.jpg", "b.jpg", "c.jpg"])
    listed = read_pairs(tmp_path / "pairs.csv", faces, templates=tmp_path / "people.csv")
    expected = torch.tensor([[0, 1, 0], [0.5**0.5, 0, 0.5**0.5]])
    torch.testing.assert_close(listed.faces.embeddings[listed.pairs[0]], expected)
