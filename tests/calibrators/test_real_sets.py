"""Calibration sets as they really come, and adapting to faces with no labels."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch.nn.functional import normalize

from benchmarks import calibration_sets, deployment
from benchmarks.inputs import create_degraded_copies
from faircal_torch import Baseline, CohortCal, Faces, FairCal, InputError, load, write_faces
from faircal_torch.cli import main
from faircal_torch.synthetic import synthetic_faces

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def hundred(lfw):
    """The SFace embeddings of 100 people with five photos each, and others to test on."""
    data = deployment.read_lfw(lfw, "SFace")
    train, test = calibration_sets.draw(data, 100, 5, 0)
    train = train[data.people[train].argsort(stable=True)]
    return data.unit[train], (data.unit[test[:1500]], data.people[test[:1500]])


@pytest.mark.parametrize("copied", [True, False], ids=["copied", "split"])
def test_people_under_two_names_are_listed_and_cost_no_matches(hundred, copied, tmp_path):
    faces, others = hundred
    names = [f"p{row // 5}" for row in range(500)]
    clean = CohortCal().fit(faces, identities=names)
    count = 6 if copied else 30
    if copied:
        faces, names = torch.cat([faces, faces[:30]]), names + [f"{n} - Copy" for n in names[:30]]
    else:
        names = [f"{n} - Copy" if row < 150 and row % 2 else n for row, n in enumerate(names)]
    with pytest.warns(UserWarning, match="look like one person"):
        cal = CohortCal().fit(faces, identities=names)
    assert not clean.suspects
    assert all(max(pair) == f"{min(pair)} - Copy" for pair in cal.suspects)
    assert len(cal.suspects) >= 0.9 * count
    tprs = [calibration_sets.rates(c, *others, 1e-3)[1] for c in (clean, cal)]
    assert tprs[1] > tprs[0] - 2
    cal.save(tmp_path / "cal.safetensors")
    assert b"Copy" not in (tmp_path / "cal.safetensors").read_bytes()


def test_reversed_or_contradictory_labels_are_refused(labelled):
    embeddings, pairs, same = labelled
    with pytest.raises(InputError, match="look reversed"):
        FairCal().fit(embeddings, pairs, ~same)
    with pytest.raises(InputError, match="contradicts the identities"):
        FairCal().fit(embeddings, pairs, same, identities=torch.arange(len(embeddings)) // 2)


def test_a_repeated_pair_counts_once(labelled):
    embeddings, pairs, same = labelled
    few = pairs[~same][:80]
    listed = torch.cat([pairs[same], few.repeat(100, 1), few.flip(1).repeat(100, 1)])
    cal = Baseline().fit(embeddings, listed, torch.arange(len(listed)) < same.sum())
    with pytest.raises(InputError, match="there were 80"):
        cal.threshold(1e-3)


def test_the_saved_file_does_not_tell_who_was_in_it(lfw):
    for row in calibration_sets.membership(Namespace(lfw=lfw)):
        assert row["Picked out"] <= 5, row


@pytest.mark.parametrize(
    ("cal", "is_rejected"),
    [(CohortCal(), True), (FairCal(), True), (FairCal(shrinkage=0), False)],
    ids=["cohortcal", "faircal", "paper"],
)
def test_ambiguous_images_are_excluded_and_degraded_copies_are_used(cal, is_rejected, tmp_path):
    embeddings, people, _ = synthetic_faces(n_people=80, photos=3, width=32)
    copies = create_degraded_copies(embeddings, 400, type_count=1)
    unclear = torch.arange(240) < 7
    faces = Faces(embeddings, list(map(str, range(240))), unclear=unclear, degraded=copies)
    direction = normalize(copies.embeddings.mean(0), dim=0)
    poor = normalize(embeddings[:6:3] + 2.5 * direction).split(1)  # the copies' highest strength
    cal.fit(faces, identities=people).save(tmp_path / "cal.safetensors")
    cal = load(tmp_path / "cal.safetensors")
    assert cal.summary()["faces"] == 233
    assert bool(cal(*poor) < cal.threshold(0.01)) == is_rejected
    assert cal.guard is None


@pytest.fixture(scope="module")
def moved():
    """A calibrator's people, and new ones whose camera makes them all more alike."""
    embeddings, people, _ = synthetic_faces(n_people=500, photos=4, width=128, seed=4)
    new = people >= 200
    return embeddings[~new], people[~new], embeddings[new] + 0.45 * torch.eye(1, 128), people[new]


@pytest.mark.parametrize("method", [FairCal, CohortCal])
@pytest.mark.parametrize("photos", [1, 4])
def test_adapting_restores_the_rate_on_other_new_people(method, photos, moved, device):
    old, old_people, new, people = moved
    cal = method().to(device).fit(old, identities=old_people)
    before = {name: tensor.clone() for name, tensor in cal.state_dict().items()}
    mine = cal.adapt(new[: 600 : 4 // photos])
    assert all(torch.equal(tensor, before[name]) for name, tensor in cal.state_dict().items())
    if method is FairCal:  # CohortCal's FPR before `adapt` has its own test
        assert calibration_sets.rates(cal.cpu(), new[600:], people[600:], 0.01)[0] > 2
    fpr, tpr = calibration_sets.rates(mine.cpu(), new[600:], people[600:], 0.01)
    groups = [(people % 4 == group) & (people >= 350) for group in range(4)]
    worst = max(calibration_sets.rates(mine, new[rows], people[rows], 0.01)[0] for rows in groups)
    assert fpr < 1
    assert 0.2 < worst < 4
    assert tpr > (
        70 if photos > 1 else 50
    )  # single photos of close look-alikes pass for one person


@pytest.mark.xfail(reason="offsets do not rise for embeddings outside the calibration set")
def test_cohortcal_is_conservative_on_shifted_embeddings(moved):
    old, old_people, new, people = moved
    cal = CohortCal().fit(old, identities=old_people)
    assert calibration_sets.rates(cal, new[600:], people[600:], 0.01)[0] < 0.4


def test_row_space_of_the_weights_reveals_no_member(lfw):
    for row in calibration_sets.subspace(Namespace(lfw=lfw, identity_counts=[300])):
        assert row["Picked out"] <= 5, row


def test_adapting_needs_a_dozen_people(moved):
    old, people, new, _ = moved
    with pytest.raises(InputError, match="12 people or more"):
        Baseline().fit(old, identities=people).adapt(new[:9])


@pytest.mark.parametrize("name", ["isotonic", "cohortcal"])
def test_the_command_adapts_a_file_of_format_1(name, tmp_path, capsys):
    embeddings = synthetic_faces(n_people=100, photos=1, width=16, seed=7).embeddings
    write_faces(Faces(embeddings, list(map(str, range(100)))), tmp_path / "faces.npz")
    files = FIXTURES / f"{name}-v1.safetensors", tmp_path / "faces.npz", tmp_path / "m.safetensors"
    assert main(["adapt", str(files[0]), str(files[1]), "-o", str(files[2])]) == 0
    assert "adapted to faces: 100" in capsys.readouterr().out
    fpr, _ = calibration_sets.rates(load(files[2]), embeddings, torch.arange(100), 0.05)
    assert 0 < fpr < 6.5


def test_the_command_takes_groups_and_reference_photos(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    embeddings, people, groups = synthetic_faces(n_people=100, photos=3, width=32)
    names = [f"{person}/{row}.jpg" for row, person in enumerate(people.tolist())]
    write_faces(Faces(embeddings, names), "faces.npz")
    lines = [f"{n},{groups[r]},{r < 9},{r % 3 == 0}" for r, n in enumerate(names)]
    Path("images.csv").write_text("\n".join(["image,sex,twin,card", *lines]))
    options = "--images images.csv --group sex --group twin --reference card"
    assert main(f"fit faces.npz {options} -o cal.safetensors".split()) == 0
    printed = capsys.readouterr().out
    assert "method: cohortcal" in printed
    assert "impostor pairs: 19800" in printed
    assert "twin True (3 people, no rate)" in printed
    assert "false rejects at FPR 0.01" in printed


def test_adapting_to_faces_like_its_own_costs_few_matches(lfw):
    """Much-photographed people are there, whose unlinked photos would pass for impostors."""
    data = deployment.read_lfw(lfw, "SFace")
    own, new, test = (data.people % 8 == part for part in range(3))
    cal = CohortCal().fit(data.unit[own], identities=data.people[own])
    before, after = (
        calibration_sets.rates(c, data.unit[test], data.people[test], 1e-3)
        for c in (cal, cal.adapt(data.unit[new]))
    )
    assert after[0] < 0.1
    assert after[1] > before[1] - 2


def test_adapting_is_not_misled_by_one_much_photographed_person():
    embeddings, people, _ = synthetic_faces(n_people=300, photos=4, width=128)
    cal = CohortCal().fit(embeddings[:600], identities=people[:600])
    noise = torch.randn(100, 128, generator=torch.Generator().manual_seed(0))
    many = normalize(embeddings[600:601]) + 0.05 * noise
    assert cal.adapt(torch.cat([many, embeddings[604::4]])).summary()["adapted to people"] <= 150
    with pytest.raises(InputError, match="look like 1"):
        cal.adapt(many)


def test_adapting_on_few_people_keeps_the_margin_for_groups():
    embeddings, people, groups = synthetic_faces(n_people=1100, photos=3, width=128)
    cal = Baseline().fit(embeddings[:450], identities=people[:450], groups=groups[:450])
    with pytest.warns(UserWarning, match="first fit used groups"):
        mine = cal.adapt(embeddings[450:870:3])
    crowded = (people >= 500) & (groups == 3)
    assert calibration_sets.rates(mine, embeddings[crowded], people[crowded], 0.01)[0] < 2


def test_no_group_is_named_in_the_file(tmp_path):
    embeddings, people, _ = synthetic_faces(n_people=60, photos=3, width=32)
    status = ["resident" if person else "visitor" for person in people.tolist()]
    cal = Baseline().fit(embeddings, identities=people, groups=status)
    assert "visitor (1 person, no rate)" in cal.small_groups
    cal.save(tmp_path / "cal.safetensors")
    assert b"visitor" not in (tmp_path / "cal.safetensors").read_bytes()


def test_the_order_of_attributes_does_not_matter():
    embeddings, people, groups = synthetic_faces(n_people=160, photos=3, width=64)
    labels = {"scarce": groups.where(people < 16, -1), "full": groups}
    fits = [
        CohortCal().fit(embeddings, identities=people, groups=dict(items)).summary()
        for items in (labels.items(), reversed(labels.items()))
    ]
    assert fits[0]["kinds made equal"] == fits[1]["kinds made equal"] == 4 + 2  # given + latent


def test_a_map_too_coarse_for_a_group_says_so():
    embeddings, people, groups = synthetic_faces(n_people=160, photos=3, width=64)
    with pytest.warns(UserWarning, match="accepted more often than asked"):
        Baseline(map="binning").fit(embeddings, identities=people, groups=groups)


def test_suspects_are_named_from_an_iterator():
    embeddings, people, _ = synthetic_faces(n_people=100, photos=6, width=128)
    names = ["copy" if row < 3 else f"n{person}" for row, person in enumerate(people.tolist())]
    assert Baseline().fit(embeddings, identities=iter(names)).suspects == [("copy", "n0")]
