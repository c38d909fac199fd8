"""Generated names, identities and `Gallery.remove`: nothing is merged or erased by accident."""

import io
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from faircal_torch import Backbone, Faces, Gallery, InputError, embed


@pytest.fixture
def gallery(crowd):
    return Gallery(crowd[0])


@pytest.fixture
def embeddings(crowd):
    return crowd[1][:40, 0]


def test_uploads_added_one_at_a_time_get_unique_names(gallery):
    model = nn.Sequential(nn.Flatten(), nn.AdaptiveAvgPool1d(256))
    backbone = Backbone(
        model, size=16, mean=127.5, std=128, channels="rgb", align="box", tune=False
    )
    uploads = []
    for pixels in np.random.default_rng(0).integers(0, 256, (32, 16, 16, 3), dtype=np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        uploads.append(embed(backbone, file.getvalue(), detect=False))
    names = [name for faces in uploads for name in gallery.add(faces)]
    assert names == gallery.names == [str(row) for row in range(32)]
    gallery.remove(gallery.search(uploads[7], k=1).names[0])
    assert gallery.names == names[:7] + names[8:]


def test_generated_names_skip_given_names(gallery, embeddings):
    gallery.add(embeddings[:2], names=["2", "4"])
    assert gallery.add(embeddings[2:5]) == ["3", "5", "6"]
    assert gallery.add(Faces(embeddings[5:8], ["0", "7", "a.jpg"])) == ["8", "7", "a.jpg"]


def test_generated_names_are_not_reused_after_remove_and_load(gallery, embeddings, tmp_path):
    upload = Faces(embeddings[:1], ["0"])
    gallery.remove(gallery.add(upload))
    gallery.save(tmp_path / "gallery.safetensors")
    assert Gallery.load(tmp_path / "gallery.safetensors").add(upload) == ["1"]


def test_identities_decide_over_equal_names(gallery, embeddings):
    for identity in ("ann", "bo"):
        gallery.add(Faces(embeddings[:1], ["selfie.jpg"]), identities=[identity])
    assert gallery.duplicates().rows.tolist() == [[0, 1]]
    for identities in ((), "ann"):
        with pytest.raises(InputError, match=r"belongs to 2 identities.*identities="):
            gallery.remove("selfie.jpg", identities=identities)
    gallery.remove(identities="ann")
    assert (gallery.names, gallery.identities) == (["selfie.jpg"], ["bo"])


@pytest.mark.parametrize(("first", "second"), [(None, None), (["ann"], None), (None, ["bo"])])
def test_repeated_image_name_without_identities_is_refused(gallery, embeddings, first, second):
    faces = Faces(embeddings[:1], ["selfie.jpg"])
    gallery.add(faces, identities=first)
    with pytest.raises(InputError, match=r"'selfie\.jpg' is already enrolled.*names="):
        gallery.add(faces, identities=second)
    assert len(gallery) == 1
    gallery.add(faces, names=faces.names, identities=second)  # states that it is one person
    assert gallery.duplicates().names == []


def test_name_equal_to_another_rows_identity_is_not_merged(gallery, embeddings):
    gallery.add(embeddings[[0, 0]], names=["7", "a.jpg"], identities=[None, 7])
    assert gallery.duplicates().names == [("7", "a.jpg")]


@pytest.mark.parametrize(
    "arguments",
    [
        {"names": b"ann"},
        {"names": bytearray(b"ann")},
        {"names": [b"ann"]},
        {"identities": b"ann"},
        {"names": torch.tensor([1, 2])},
        {"names": torch.tensor(1)},
        {"names": np.array([1, 2])},
        {"names": [1, 2]},
        {"names": np.int64(1)},
        {"names": [True, False]},
    ],
    ids=repr,
)
def test_remove_rejects_bytes_and_row_indices(gallery, embeddings, arguments):
    labels = [97, 110, 1, 2]
    gallery.add(embeddings[:4], names=labels, identities=labels)
    with pytest.raises(TypeError) as error:
        gallery.remove(**arguments)
    assert isinstance(error.value, InputError)
    assert len(gallery) == 4


def test_remove_takes_an_integer_that_is_no_row_index(gallery, embeddings):
    gallery.add(embeddings[:3], names=[1042, 0, 1])
    gallery.remove([1042, "0"])
    assert gallery.names == ["1"]


def test_add_rejects_bytes_as_names(gallery, embeddings):
    with pytest.raises(TypeError, match="decode"):
        gallery.add(embeddings[:3], names=b"ann")


@pytest.mark.parametrize(("enrolled_form", "other_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_unicode_forms_of_a_label_are_equal(gallery, embeddings, enrolled_form, other_form):
    enrolled, other = (unicodedata.normalize(form, "Zoë") for form in (enrolled_form, other_form))
    gallery.add(embeddings[[0, 0, 1]], [enrolled, other, "a"], identities=[None, None, enrolled])
    assert gallery.names == [enrolled, other, "a"]
    assert gallery.duplicates().names == []
    gallery.remove(other)
    assert gallery.names == ["a"]
    gallery.remove(identities=other)
    assert len(gallery) == 0
