"""`Faces.degraded`: sampling, embedding, validating and subsetting degraded copies."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from faircal_torch import Backbone, Faces, InputError, embed
from faircal_torch.core.faces import DegradedCopies
from faircal_torch.faces import embed_batches
from faircal_torch.faces.quality.degradations import degrade_crop
from faircal_torch.faces.quality.sampling import CropReservoir, select_source_rows

IMAGES = np.random.default_rng(0).integers(0, 256, (200, 16, 16, 3), np.uint8)
COPIES = DegradedCopies(torch.eye(4), torch.tensor([0, 3, 3, 4]), torch.tensor([5, 6, 7, 8]))
FACES = Faces(torch.ones(5, 4), list("abcde"), degraded=COPIES)


@pytest.fixture(scope="module")
def backbone():
    return Backbone(nn.Flatten(), preprocess="arcface", size=16, precision="float32")


def test_embed_copies_match_their_source_rows(backbone, device):
    images = [b"broken", *IMAGES[1:30]]
    on_device = Backbone(backbone.model, preprocess=backbone.preprocess, precision="float32")
    copies = embed(on_device.to(device), images, detect=False, degraded_count=40).degraded
    assert copies.source_rows.bincount().tolist() == [0] + [2] * 11 + [1] * 18
    expected = [degrade_crop(IMAGES[row], index) for index, row in enumerate(copies.source_rows)]
    assert copies.type_ids.tolist() == [copy.type_id for copy in expected]
    pixels = torch.from_numpy(np.stack([copy.pixels for copy in expected])).permute(0, 3, 1, 2)
    torch.testing.assert_close(copies.embeddings, backbone(pixels))


def test_embed_copies_do_not_depend_on_batch_size_or_earlier_runs(backbone):
    first = embed(backbone, IMAGES[:90], detect=False, degraded_count=25)
    embed(backbone, IMAGES[90:120] // 4, detect=False, degraded_count=25)
    second = embed(backbone, iter(IMAGES[:90]), detect=False, degraded_count=25, batch_size=7)
    torch.testing.assert_close(first.degraded, second.degraded, rtol=0, atol=0)


def test_embed_makes_copies_by_default_from_200_faces(backbone):
    assert embed(backbone, iter(IMAGES), detect=False).degraded.source_rows.bincount().eq(3).all()
    assert embed(backbone, [*IMAGES[1:], b"broken"], detect=False).degraded is None
    assert embed(backbone, IMAGES, detect=False, degraded_count=0).degraded is None
    assert embed(backbone, [b"broken"], detect=False, degraded_count=5).degraded is None
    assert next(embed_batches(backbone, IMAGES, detect=False, batch_size=200)).degraded is None


@pytest.mark.parametrize("degraded_count", [-1, 2.5, True, "9"])
def test_embed_rejects_invalid_degraded_count(backbone, degraded_count):
    with pytest.raises(InputError, match="degraded_count must be a non-negative integer"):
        embed(backbone, IMAGES, degraded_count=degraded_count)


@given(st.integers(1250, 30_000))
def test_select_source_rows_is_distinct_and_evenly_spread(row_count):
    rows = select_source_rows(range(row_count), None)
    assert len(set(rows)) == 1250
    assert np.diff([0, *rows, row_count]).max() <= 2 * row_count / 1250 + 1


@given(st.lists(st.integers(0, 250), min_size=1, unique=True), st.integers(1, 9), st.integers(1, 9))
def test_crop_reservoir_holds_selected_rows_in_any_order(rows, capacity, batch_size):
    reservoir = CropReservoir(capacity)
    crops = torch.tensor(rows).float().view(-1, 1, 1, 1).expand(-1, 3, 2, 2)
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        reservoir.add_crops(crops, {row: start + index for index, row in enumerate(batch)})
    assert reservoir.crops.keys() == set(select_source_rows(rows, capacity))
    assert all((crop == row).all() for row, crop in reservoir.crops.items())


@given(st.lists(st.integers(-5, 4), max_size=7))
def test_take_renumbers_copies_of_kept_rows(rows):
    taken = FACES.take(torch.tensor(rows, dtype=torch.int64))
    source_names = [FACES.names[row] for row in COPIES.source_rows]
    kept = [index for index, name in enumerate(source_names) if name in taken.names]
    source_rows = torch.tensor([taken.names.index(source_names[index]) for index in kept])
    expected = (COPIES.embeddings[kept], source_rows, COPIES.type_ids[kept]) if kept else None
    torch.testing.assert_close(taken.degraded, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"embeddings": torch.eye(4, 5)}, r"shape \[copies, 4\]"),
        ({"embeddings": torch.eye(4).double()}, "float32"),
        ({"embeddings": torch.eye(4) * torch.nan}, "finite"),
        ({"embeddings": torch.eye(4) * 2}, "unit length"),
        ({"source_rows": torch.tensor([0, 1, 2, 5])}, "below the row count 5"),
        ({"source_rows": torch.tensor([0, 1, 2, -1])}, "non-negative"),
        ({"type_ids": torch.tensor([0])}, r"type_ids must be int64 of shape \[4\]"),
    ],
)
def test_faces_rejects_invalid_copies(changes, message):
    with pytest.raises(InputError, match=message):
        replace(FACES, degraded=COPIES._replace(**changes))
