"""A formula's tensors, laid out as the Triton kernels read them to find a face's state."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary
from triton.language import constexpr

from ..formula import Formula, OffsetTensors, planes

MAX_COLUMNS = 128  # products of a face that are in registers at a time
LEAST_SIDE = 16  # of a product on the tensor cores
LARGEST = 2.0**15  # to which values are scaled before they are split, within float16's range
DEEPEST = 64  # step along an embedding


class Split(NamedTuple):
    """A matrix `(high + low) * scale`, in float16 halves of `STRIDE` columns."""

    high: Tensor
    low: Tensor
    scale: Tensor
    STRIDE: constexpr


class OutputLayer(NamedTuple):
    """The last layer of an `OffsetTensors`.

    Attributes:
        weights: `[COLUMNS]`, aligned with the products: 0 for the linear term and the padding.
        limits: `[2]`, the minimum and the maximum offset.
    """

    weights: Tensor
    limits: Tensor


class Model(NamedTuple):
    """`COUNT` planes that give a face's state, then zeros up to `PLANES`.

    They are taken `COLUMNS` at a time. `rest` is an `OutputLayer`, or the states of FairCal's
    clusters.
    """

    normals: Split
    offsets: Tensor
    rest: OutputLayer | Tensor
    KIND: constexpr
    STATE_WIDTH: constexpr
    COUNT: constexpr
    PLANES: constexpr
    COLUMNS: constexpr


_models = WeakIdKeyDictionary()


def model_of(formula: Formula) -> Model:
    """The formula's model, built again only when one of its tensors has changed."""
    assert formula.fused is not None
    sources = formula.fused[:-1]
    first = sources[0]
    if any(map(Tensor.is_inference, sources)):  # whose changes torch does not count
        return _build(formula)
    stamp = [(source.data_ptr(), source.shape, source._version) for source in sources]
    built_from, _, model = _models.get(first, (None, None, None))
    if built_from != stamp:
        model = _build(formula)
        if first.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                return model
            torch.cuda.current_stream(first.device).synchronize()  # other streams will read it
        # While the sources' memory is held, no other tensor can get the same stamp.
        _models[first] = stamp, [source.detach() for source in sources], model
    return model


def _build(formula: Formula) -> Model:
    fused = formula.fused
    assert fused is not None and formula.has_fused_states
    normals, offsets = fused[:2] if isinstance(fused, OffsetTensors) else planes(fused.centroids)
    count, width = normals.shape
    columns = min(_side(count), MAX_COLUMNS)
    n_planes = count + -count % columns
    rest: OutputLayer | Tensor
    if isinstance(fused, OffsetTensors):
        weights = pad(fused.output_weights, (1, columns - count))
        rest = OutputLayer(weights, fused.limits.contiguous())
    else:
        rest = fused.states.contiguous()
    return Model(
        _split(normals, n_planes, width + -width % DEEPEST),
        _padded(offsets, n_planes),
        rest,
        *map(constexpr, (fused.kind, formula.state_width, count, n_planes, columns)),
    )


def _split(matrix: Tensor, *shape: int) -> Split:
    matrix = _padded(matrix.double(), *shape)
    scale = (matrix.abs().max() / LARGEST).clamp(min=1e-30).float()
    scaled = matrix / scale
    high = scaled.half()
    return Split(high, (scaled - high).half(), scale, constexpr(shape[1]))


def _padded(tensor: Tensor, *shape: int) -> Tensor:
    padded = tensor.new_zeros(shape)
    padded[*map(slice, tensor.shape)] = tensor
    return padded


def _side(count: int) -> int:
    return max(LEAST_SIDE, triton.next_power_of_2(count))
