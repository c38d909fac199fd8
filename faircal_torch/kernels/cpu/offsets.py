"""CohortCal's offsets in numba. `offset_formula.compute_offsets` is the reference."""

from typing import NamedTuple

import numpy as np

from ..state_layout import OFFSET_INDEX
from .jit import summing_kernel
from .simd import COLUMNS, GROUP, clamp, f32
from .vectors import Array, aligned, pack, project


class PackedOffsetModel(NamedTuple):
    """The arrays of an `OffsetTensors`, with the projection packed for `project`.

    `output_weights` has a leading 0 for the linear term, so that it aligns with `biases`.
    """

    panels: Array
    biases: Array
    output_weights: Array
    limits: Array


def pack_offset_model(
    projection: Array, biases: Array, output_weights: Array, limits: Array
) -> PackedOffsetModel:
    return PackedOffsetModel(pack(projection), biases, np.pad(output_weights, (1, 0)), limits)


@summing_kernel
def compute_offset_states(
    model: PackedOffsetModel, vectors: Array, scales: Array, states: Array
) -> None:
    """Store the state of each `vectors[i] * scales[i]` in `states[i]`."""
    panels, biases, output_weights, limits = model
    unit, products = aligned(GROUP, vectors.shape[1]), aligned(GROUP, len(panels) * COLUMNS)
    for start in range(0, len(vectors), GROUP):
        size = min(GROUP, len(vectors) - start)
        for r in range(size):
            scale = scales[start + r]
            for d in range(vectors.shape[1]):
                unit[r, d] = vectors[start + r, d] * scale
        project(unit, size, panels, len(biases), products, vectors, start)
        for r in range(size):
            offset = products[r, 0] + biases[0]
            for k in range(len(biases)):
                product = products[r, k] + biases[k]
                offset += output_weights[k] * np.sqrt(product * product + f32(1))
            states[start + r, OFFSET_INDEX] = clamp(offset, limits[0], limits[1])
