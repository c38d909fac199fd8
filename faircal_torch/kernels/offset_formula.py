"""CohortCal's formula in torch: one offset per face, and one increasing map of the raw score."""

from torch import Tensor

from .formula import KNOT_COUNT, OffsetTensors, exact_product


def compute_hidden_units(products: Tensor) -> Tensor:
    """The activation function, a smooth absolute value: `sqrt(1 + products**2)`."""
    return (products * products + 1).sqrt()


def compute_offsets(tensors: OffsetTensors, unit: Tensor) -> Tensor:
    """`[N]` offsets of unit-length embeddings `[N, D]`."""
    products = exact_product(unit, tensors.projection, tensors.biases)
    hidden = compute_hidden_units(products[:, 1:])
    offsets = products[:, 0] + (hidden * tensors.output_weights.to(unit.dtype)).sum(1)
    return offsets.clamp(*tensors.limits.to(unit.dtype).unbind())


def interpolate(curve: Tensor, values: Tensor) -> Tensor:
    """Map `values` through the knots `curve` `[2, K]`. The outer segments extend without limit.

    Both rows of `curve` increase strictly, so `curve.flip(0)` gives the inverse map.
    """
    inputs, outputs = curve.to(values.dtype).unbind()
    slopes = outputs.diff() / inputs.diff()
    # Hinges, because the ONNX optimizer merges several clamps of one tensor into an invalid graph.
    result, bends = outputs[1] + slopes[0] * (values - inputs[1]), slopes.diff()
    for index in range(1, KNOT_COUNT - 1):
        result = result + bends[index - 1] * (values - inputs[index]).relu()
    return result
