"""Synthetic degradations of face crops."""

import numpy as np
import pytest
from PIL import Image

from faircal_torch.faces.quality.degradations import DEGRADATIONS, degrade_crop

CROP = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)


@pytest.mark.parametrize("size", [(112, 112), (96, 112), (31, 20)])
def test_degradation_changes_pixels_and_preserves_size(size):
    image, rng = Image.fromarray(CROP).resize(size), np.random.default_rng(0)
    for degradation in DEGRADATIONS:
        for strength in (0, 1):
            degraded = degradation.apply(image, strength, rng)
            assert (degraded.size, degraded.mode) == (size, "RGB"), degradation.name
        assert degraded.tobytes() != image.tobytes(), degradation.name


def test_degrade_crop_is_determined_by_copy_index():
    first, repeated, other = (degrade_crop(CROP, index).pixels for index in (7, 7, 8))
    assert np.array_equal(first, repeated)
    assert not np.array_equal(first, other)


def test_degrade_crop_covers_types_and_strengths():
    cycle_length = sum(degradation.weight for degradation in DEGRADATIONS)
    copies = [degrade_crop(CROP, index) for index in range(8 * cycle_length)]
    for type_id, degradation in enumerate(DEGRADATIONS):
        strengths = [copy.strength for copy in copies if copy.type_id == type_id]
        assert len(strengths) == 8 * degradation.weight
        assert np.diff([0, *sorted(strengths), 1]).max() < 0.2
