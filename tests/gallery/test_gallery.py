"""`Gallery`, against the whole of `score_matrix`."""

import copy
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from faircal_torch import CohortCal, Faces, Gallery, InputError, SetupError, load, read_faces
from faircal_torch.calibrators import storage
from faircal_torch.core.origin import Origin
from faircal_torch.gallery import shard
from faircal_torch.kernels import dispatch


@pytest.fixture
def small(crowd):
    """A calibrator, 200 people's enrolled photos, and other photos of the first 20."""
    cal, photos, _ = crowd
    return cal, photos[:200, 0].clone(), photos[:20, 1].clone()


def assert_exact(gallery, cal, table, probes, **options):
    hits = gallery.search(probes, 4, **options)
    best = cal.score_matrix(probes, table, log_odds=True, **options).topk(4)
    assert torch.equal(hits.rows, best.indices)
    assert_close(hits.log_odds, best.values, atol=1e-3, rtol=1e-4)
    assert_close(hits.probability, best.values.sigmoid(), atol=1e-4, rtol=0)
    assert hits.names == [[gallery.names[row] for row in rows] for rows in best.indices.tolist()]


@pytest.mark.parametrize("sketched", [False, True])
def test_search_is_exact_through_additions_and_removals(small, device, sketched, monkeypatch):
    cal, table, probes = small
    cal = copy.deepcopy(cal).to(device)
    monkeypatch.setattr(shard, "SKETCHED", 50 if sketched else 10_000)
    gallery = Gallery(cal, table[:120].numpy()).warm_up()
    gallery.search(probes)  # or the last path would be that of an earlier test
    assert (dispatch.last_path() != "torch") == sketched
    assert_exact(gallery, cal, table[:120], probes)
    for part in table[120:].split(7):
        gallery.add(part)
    assert_exact(gallery, cal, table, probes, prior=0.001)
    gallery.remove(range(0, 200, 2))
    assert gallery.names == [str(row) for row in range(1, 200, 2)]
    assert_exact(gallery, cal, table[1::2], probes[:1])
    gallery.add(table[:1])
    assert gallery.search(probes[:1], 1).names == [["200"]]  # a name is never used again


def test_it_keeps_its_own_copies(small):
    cal, table, probes = small
    cal, given = copy.deepcopy(cal), table.clone()
    gallery = Gallery(cal, given)
    given.zero_()
    cal.centroids.zero_()
    assert_exact(gallery, small[0], table, probes)


def test_failed_photos_find_no_one_and_are_never_found(small):
    cal, table, _ = small
    table[1] = torch.nan
    faces = Faces(table[:3], ["ann", "bo", "cy"], {"bo": "no face"})
    hits = Gallery(cal, faces).search(faces, 3)
    assert hits.names == [["ann", "cy", None], [None] * 3, ["cy", "ann", None]]
    assert torch.equal(hits.probability.isnan(), hits.rows < 0)
    assert Gallery(cal).search(faces, 2).names == [[None, None]] * 3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda gallery, z: gallery.add(z * torch.nan), "row 0 of faces holds NaN"),
        (lambda gallery, z: gallery.add(z[:, :9]), "width 9"),
        (lambda gallery, z: gallery.add(z, ["ann"]), "1 names for 20 faces"),
        (lambda gallery, z: gallery.add(z, identities=[1, 2]), "2 identities for 20 faces"),
        (lambda gallery, z: gallery.add(z[:1], [None]), "name 0 is None"),
        (lambda gallery, z: gallery.remove(["3", "nobody"]), "no 'nobody'"),
        (lambda gallery, z: gallery.remove(identities=[None]), "nothing was removed"),
        (lambda gallery, z: gallery.search(z * 0), "row 0 of probes is a zero"),
        (lambda gallery, z: gallery.search(["a.jpg"]), "not paths"),
        (lambda gallery, z: Gallery(CohortCal(), z), "not fitted"),
        (lambda gallery, z: gallery.search(z, 0), "whole number"),
        (lambda gallery, z: gallery.threshold(1), "between 0 and 1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(small, call, cause):
    cal, table, probes = small
    gallery = Gallery(cal, table)
    with pytest.raises(InputError, match=cause):
        call(gallery, probes)
    assert len(gallery) == len(table)
    assert_exact(gallery, cal, table, probes)


def test_probes_of_another_backbone_are_refused(small):
    cal, table, _ = small
    ours, theirs = (Origin(name, {}, [sign, 0.0]) for name, sign in (("a", 1.0), ("b", -1.0)))
    gallery = Gallery(cal, Faces(table[:1], ["ann"], origin=ours))
    with pytest.raises(InputError, match="backbone"):
        gallery.search(Faces(table[:1], ["ann"], origin=theirs))


def test_sharding_needs_a_process_group(small):
    with pytest.raises(SetupError, match="torchrun"):
        Gallery(small[0], sharded=True)


def test_duplicates_are_pairs_that_no_label_explains(small):
    cal, table, _ = small
    again = table[[5, 5, 9]] + 0.01 * table[100:103]
    gallery = Gallery(cal, table, identities=range(200))
    gallery.add(again, ["x", "y", "z"], identities=[None, None, 9])
    found = gallery.duplicates()
    assert sorted(found.names) == [("5", "x"), ("5", "y"), ("x", "y")]
    scores = cal.score_pairs(torch.cat([table, again]), found.rows, log_odds=True)
    assert_close(found.log_odds, scores.sort(descending=True).values, atol=0.1, rtol=0)
    assert gallery.duplicates(k=1).names == found.names[:2]
    gallery.remove(identities=9)
    assert len(gallery) == 201 and "z" not in gallery.names


def test_a_saved_gallery_is_whole_private_and_without_the_removed(small, tmp_path):
    cal, table, probes = small
    names = [f"Zoë {row}" for row in range(200)]
    gallery = Gallery(cal, table, names)
    gallery.remove("Zoë 0")
    gallery.save(path := tmp_path / "gallery.safetensors")
    gallery.save(path)
    again = Gallery.load(path)
    assert again.names == names[1:]
    assert_exact(again, cal, table[1:], probes)
    assert again.threshold(0.2) == gallery.threshold(0.2)
    assert path.stat().st_mode & 0o777 == 0o600
    assert table[0].numpy().tobytes() not in path.read_bytes()
    assert table[1].numpy().tobytes() in path.read_bytes()


def test_other_files_are_neither_read_nor_replaced(small, tmp_path):
    cal, table, _ = small
    gallery, path = Gallery(cal, table), tmp_path / "gallery"
    cal.save(tmp_path / "cal")
    gallery.save(path)
    with pytest.raises(InputError, match="was kept"):
        gallery.save(tmp_path / "cal")
    with pytest.raises(InputError, match="not a gallery"):
        Gallery.load(tmp_path / "cal")
    with pytest.raises(InputError, match="not a calibrator"):
        load(path)
    gallery.save(tmp_path / "gallery.safetensors")
    with pytest.raises(InputError, match="a saved gallery"):
        read_faces(tmp_path / "gallery.safetensors")
    method, state = storage.read(path, "gallery")
    path.write_bytes(path.read_bytes().replace(table[7].numpy().tobytes(), bytes(1024)))
    with pytest.raises(InputError, match="damaged"):
        Gallery.load(path)
    for name in ("gallery.embeddings", "gallery.labels"):
        storage.write(path, method, state | {name: state[name][:-1]}, "gallery")
        with pytest.raises(InputError, match="not a well-formed gallery"):
            Gallery.load(path)


def test_a_saved_gallery_opens_whole():
    """The file was made from synthetic data. Never regenerate it."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    recorded = json.loads((fixtures / "calibrators-v2.json").read_text())
    gallery = Gallery.load(fixtures / "gallery-v2.safetensors")
    hits = gallery.search(recorded["z1"], k=len(gallery))
    for row, expected in enumerate(recorded["log_odds"]):
        place = hits.names[row].index(f"face {row}")
        assert hits.log_odds[row, place].item() == pytest.approx(expected, abs=1e-3)
