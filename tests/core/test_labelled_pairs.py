import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from faircal_torch import Faces, InputError
from faircal_torch.core.labels import encode_labels
from faircal_torch.core.pairs import LabelledPairs
from faircal_torch.synthetic import synthetic_faces


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        (["Male", "male ", "MALE", "female"], [1, 1, 1, 0]),
        (["East Asian", "East_Asian", "east-asian"], [0, 0, 0]),
        ([1, 1.0, "1", "1.0", np.float32(1), torch.tensor(1), 10, 2], [0, 0, 0, 0, 0, 0, 2, 1]),
        (["N/A", "#N/A", "", None, float("nan"), -1, "-1", "a"], [-1] * 7 + [0]),
        (np.array([[0.0, np.nan], [2.0, 0.0]]), [[0, -1], [1, 0]]),
    ],
)
def test_spellings_of_one_group_get_one_code(labels, codes):
    assert encode_labels(labels, as_groups=True).codes.tolist() == codes


def test_names_keep_their_case_and_their_zeros():
    labels = encode_labels(["NA", "Ann", "ann", "007", 7, "Zo\u00eb", "Zoe\u0308", 7.0])
    assert labels.codes.tolist() == [0, 1, 2, 3, 4, 5, 5, 4]


@given(st.lists(st.integers(-2, 5), min_size=1), st.booleans())
def test_the_container_of_labels_makes_no_difference(numbers, as_groups):
    forms = torch.tensor(numbers), np.array(numbers, float), map(str, numbers), iter(numbers)
    expected = encode_labels(numbers, as_groups=as_groups)
    for form in forms:
        found = encode_labels(form, as_groups=as_groups)
        assert (found.codes.tolist(), found.names) == (expected.codes.tolist(), expected.names)


def test_labels_follow_their_pairs_when_failed_photos_leave():
    table = torch.tensor([[2.0, 0], [torch.nan] * 2, [0, 3], [1, 1], [5, 5]])
    faces = Faces(table, list("abcde"), {"b": "no face found"})
    pairs, same = [[0, 1], [0, 2], [2, 3]], [1, 1, 0]
    data = LabelledPairs.check(faces, pairs, same, groups=list("xxxyy"), folds=[1, 2, 3]).usable()
    assert data.pairs.tolist() == [[0, 1], [1, 2]]
    assert data.people.tolist() == [0, 0, 1]
    assert data.groups_of_pairs("group").tolist() == [[0, 0], [0, 1]]
    assert [data.folds.names[code] for code in data.folds.codes] == ["2", "3"]
    torch.testing.assert_close(data.embeddings.norm(dim=1), torch.ones(3))


def test_sampled_pairs_cross_the_conditions_and_keep_every_reference_photo():
    table, people, _ = synthetic_faces(20, 30)
    reference = torch.arange(600) % 30 == 29
    data = LabelledPairs.check(table, identities=people, reference=reference)
    assert (reference[data.pairs].sum(1) == 1).all()
    assert len(people[data.pairs[data.same]].unique()) == 20


def test_one_class_is_refused():
    with pytest.raises(InputError, match="at least two people"):
        LabelledPairs.check(torch.eye(3), identities=[1, 2, 3]).usable()
