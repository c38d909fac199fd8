"""Products of sketches on the CPU, against numpy's in 64 bits."""

import numba
import numpy as np
import pytest
import torch

from faircal_torch.kernels import scan
from faircal_torch.kernels.cpu import levels
from faircal_torch.kernels.formula import COSINES


def hardest_levels(width):
    """Faces whose products with themselves and their opposites are as large as they can be."""
    table = torch.randn(8, width, generator=torch.Generator().manual_seed(0))
    table[0], table[1], table[2, 2:], table[3, 40:] = 1, table[1].sign(), 0, 0
    table[2, :2], table[4, 2::4], table[4, 3::4] = 1, 0, 0
    faces = scan.describe(COSINES, torch.cat([table, -table]))
    return scan.sketch_of(faces, torch.zeros(width)).levels.numpy()[: levels.COLUMNS]


@pytest.mark.parametrize("portable", [False, True])
def test_products_are_exact(portable, monkeypatch):
    if portable:
        monkeypatch.setattr(levels, "FEATURES", [])

    @numba.njit
    def products(tiles, words, panels, out):
        levels.pack(words, 0, len(words), panels)
        for number in range(len(tiles)):
            levels.multiply(tiles[number], panels[0], out, number * levels.ROWS * levels.COLUMNS)

    for width in (3, 37, 128, 130, 512, 2000):
        values = hardest_levels(width)
        tiles = levels.as_tiles(words := levels.as_words(values))
        panels = np.zeros((1, tiles[0, :, 1:, 0].size, levels.COLUMNS), np.int32)
        out = np.empty((len(tiles) * levels.ROWS, levels.COLUMNS), np.int32)
        products(tiles, words, panels, out)
        exact = values.astype(np.int64) @ values.T
        assert np.array_equal(out[: len(values), : len(values)], exact)
