"""The int16 convolution kernels as a PyTorch layer. numba is imported only once one is made."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Stage(NamedTuple):
    """A convolution with a bias, then a `ReLU`, a `PReLU` or nothing."""

    layer: nn.Conv2d
    activation: nn.Module | None

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The filters `[K, H, W, C]`, the bias `[K]`, and the slopes `[K]` below 0."""
        weight, bias = self.layer.weight.permute(0, 2, 3, 1), self.layer.bias
        assert bias is not None
        slopes = getattr(self.activation, "weight", bias.new_tensor(self.activation is None))
        bias, slopes = torch.stack([bias, slopes.expand_as(bias)]).detach().numpy()
        return weight.detach().numpy(), bias, slopes


def has_kernel(layer: nn.Conv2d) -> bool:
    """Whether this layer can be an `Int16Convolution`, on this CPU."""
    if layer.groups > 1 or layer.dilation != (1, 1):
        return False
    from ...kernels.cpu.simd import HAS_INT16, LINE

    return HAS_INT16 and layer.in_channels % LINE == layer.out_channels % LINE == 0


def is_separable(first: nn.Conv2d, second: nn.Conv2d) -> bool:
    """Whether an `Int16Convolution` of `second` can have `first` as its depthwise stage."""
    depthwise = first.groups == first.in_channels == first.out_channels
    shapes = first.kernel_size, first.dilation, second.kernel_size, second.stride, second.padding
    return depthwise and shapes == ((3, 3), (1, 1), (1, 1), (1, 1), (0, 0))


class Int16Convolution(nn.Module):
    """A stage on the CPU, with an optional sum before its activation.

    A `depthwise` stage that comes before it is worked out along the way.
    """

    def __init__(self, stage: Stage, depthwise: Stage | None = None) -> None:
        from ...kernels.cpu import convolution, winograd

        super().__init__()
        layer = (depthwise or stage).layer
        self.geometry: Any = layer.kernel_size, layer.stride, layer.padding
        weights, self.bias, self.slopes = stage.arrays()
        made, *window, given = weights.shape
        wide = given % winograd.CHANNELS == made % winograd.CHANNELS == 0
        self.convolve: Callable[[convolution.Job], None]
        if wide and (window, layer.stride) == ([3, 3], (1, 1)):
            self.convolve = partial(winograd.convolve_3x3, winograd.map_filters(weights))
        else:
            filters = convolution.round_filters(weights.reshape(1, made, -1))
            self.convolve = partial(convolution.convolve, filters)
            if depthwise:
                packed = convolution.pack_lines(*depthwise.arrays())
                self.convolve = partial(convolution.convolve, filters, depthwise=packed)
        self.job, self.given = convolution.Job, given

    def forward(self, x: Tensor, other: Tensor | None = None) -> Tensor:
        if x.shape[1] != self.given:  # the kernels check no bounds
            raise ValueError(f"expected {self.given} channels, not {x.shape[1]}")
        axes = zip(x.shape[2:], *self.geometry, strict=True)
        sides = tuple((n + 2 * pad - window) // stride + 1 for n, window, stride, pad in axes)
        out = x.new_empty(len(x), *sides, len(self.bias))
        added = out[:0] if other is None else other.permute(0, 2, 3, 1).expand_as(out)
        terms, rows = (part.contiguous().flatten(0, 2).numpy() for part in (added, out))
        pixels = x.permute(0, 2, 3, 1).contiguous().numpy()
        job = pixels, *self.geometry, sides, terms, self.bias, self.slopes, rows
        self.convolve(self.job._make(job))
        return out.permute(0, 3, 1, 2)
