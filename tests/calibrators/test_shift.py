import pytest
import torch
from torch.nn.functional import normalize

from benchmarks.shift import CHANGES, embed_changed
from faircal_torch import Backbone, Baseline
from faircal_torch.core.faces import Faces
from faircal_torch.core.labels import encode_labels
from faircal_torch.data import folder_identities, read_faces
from faircal_torch.faces import find_photos
from faircal_torch.synthetic import synthetic_faces

FACES = synthetic_faces(n_people=1200, photos=3, width=96)
SEEN = FACES.identities < 600
NEW = FACES.embeddings[~SEEN]


@pytest.fixture(scope="module")
def cal():
    return Baseline().fit(FACES.embeddings[SEEN], identities=FACES.identities[SEEN])


def rotation(width):
    return torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q


@pytest.mark.parametrize("people", [20, 60, 600])
def test_other_people_from_the_same_source_pass(cal, people):
    for faces in NEW.split(3 * people):
        shift = cal.check_shift(faces)
        assert not shift.unlike
        assert "look like those" in str(shift)


def test_length_and_type_do_not_matter(cal, device):
    for faces in (NEW, NEW @ rotation(96)):
        assert cal.check_shift((30 * faces).to(device, torch.float16)) == cal.check_shift(faces)


def test_another_model_is_flagged(cal):
    shift = cal.check_shift(NEW @ rotation(96))
    assert shift.unlike
    assert "unlike the calibration set" in str(shift)


def test_another_model_with_the_same_mean_is_flagged(cal):
    mean = NEW.mean(0)
    shift = cal.check_shift((NEW - mean) @ rotation(96) + mean)
    assert shift.differences == ("they vary in other directions",)


def test_one_group_alone_is_flagged(cal):
    assert cal.check_shift(FACES.embeddings[~SEEN & (FACES.groups == 3)]).unlike


def test_a_mix_of_two_kinds_of_photo_passes_and_one_kind_alone_does_not():
    is_card = torch.arange(len(SEEN)) % 3 == 2
    mixed = normalize(FACES.embeddings) + 0.8 * is_card[:, None] * rotation(96)[0]
    cal = Baseline().fit(mixed[SEEN], identities=FACES.identities[SEEN])
    assert not any(cal.check_shift(faces).unlike for faces in mixed[~SEEN].split(450))
    assert cal.check_shift(mixed[~SEEN & ~is_card]).unlike


def test_the_figures_follow_a_drift(cal):
    shifts = [cal.check_shift(normalize(NEW) + step * rotation(96)[0]) for step in (0, 0.2, 0.4)]
    assert shifts[0].score < 1 < shifts[1].score < shifts[2].score
    assert [shift.unlike for shift in shifts] == [False, True, True]
    assert [shift.distance for shift in shifts] == pytest.approx([0, 0.2, 0.4], abs=0.06)


def test_many_folders_that_look_like_one_person_are_flagged(cal):
    alike = NEW[:1] + 0.2 * NEW[:180:3]
    assert cal.check_shift(Faces(alike, [f"{n}/1.jpg" for n in range(60)])).unlike
    assert not cal.check_shift(Faces(alike, [f"Ann/{n}.jpg" for n in range(60)])).unlike


def test_poorness_distinguishes_degraded_images_from_one_identity(cal):
    alike = normalize(NEW[:1] + 0.2 * NEW[:180:3])
    names, poorness = list(map(str, range(len(NEW)))), torch.zeros(len(NEW))
    shift = cal.check_shift(Faces(alike, names[:60], poorness=torch.ones(60)))
    assert shift.unlike and "100% are poor photos" in str(shift)
    one_person = torch.cat([alike[:15], NEW[1:2].expand(45, -1)])
    is_poor = torch.arange(60) < 15
    assert not cal.check_shift(Faces(one_person, names[:60], poorness=is_poor.float())).unlike
    assert not cal.check_shift(Faces(NEW, names, poorness=poorness)).unlike


def test_a_narrow_range_of_cosines():
    narrow = FACES.embeddings + 10 * normalize(torch.ones(1, 96))
    cal = Baseline().fit(narrow[SEEN], identities=FACES.identities[SEEN])
    assert not cal.check_shift(narrow[~SEEN]).unlike
    assert cal.check_shift(NEW).unlike


@pytest.mark.parametrize(
    "faces", [NEW[:0], NEW[:2], NEW[:9] @ rotation(96), NEW[:1].expand(50, 96)]
)
def test_too_few_new_faces(cal, faces):
    shift = cal.check_shift(faces)
    assert not shift.unlike
    assert str(shift).startswith("Too few to tell")


def test_a_tiny_calibration_set_saves_no_average():
    cal = Baseline().fit(FACES.embeddings[:12], identities=FACES.identities[:12])
    assert not len(cal.profile)
    assert str(cal.check_shift(NEW)).startswith("Too few to tell")


def test_failed_photos_are_left_out(cal):
    table = torch.cat([torch.full((1, 96), torch.nan), NEW])
    faces = Faces(table, [str(row) for row in range(len(table))], {"0": "no face found"})
    assert cal.check_shift(faces) == cal.check_shift(NEW)


@pytest.fixture(scope="module", params=["facenet-webface", "sface"])
def real(request, lfw):
    """A model's name, a calibrator of a third of LFW, and the other faces with their people."""
    faces = read_faces(lfw / f"{request.param}.npz")
    table, people = faces.embeddings.float(), encode_labels(folder_identities(faces.names)).codes
    seen = people % 3 == 0
    cal = Baseline().fit(table[seen], identities=people[seen])
    return request.param, cal, table[~seen], people[~seen]


def test_real_faces_pass_however_many_photos_a_person_has(real):
    _, cal, table, people = real
    assert not cal.check_shift(table).unlike
    busiest = people.bincount().topk(12).indices
    for some in (*busiest.split(1), *busiest.split(4), busiest):
        assert not cal.check_shift(table[torch.isin(people, some)]).unlike
    crowd = torch.cat([table[people == busiest[0]], table[::100]])
    assert "look like those" in str(cal.check_shift(crowd))


def test_spoiled_photos_are_flagged(real, lfw, weights):
    model, cal, *_ = real
    backbone, folder = Backbone(model, weights=weights), lfw / "images"
    names = find_photos(folder)[::10]
    for change, unlike in (("Photos as they are", False), ("Photos blurred at radius 5", True)):
        faces = embed_changed(backbone, folder, names, CHANGES[change])
        assert cal.check_shift(faces).unlike == unlike
