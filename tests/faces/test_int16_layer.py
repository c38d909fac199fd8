"""The int16 convolutions against torch's, in float64."""

import copy

import pytest
import torch
from torch import fx, nn

from faircal_torch import Backbone
from faircal_torch.faces.runtimes.int16_layer import Int16Convolution, Stage, has_kernel
from faircal_torch.faces.runtimes.stem import InSlices, slice_stem
from faircal_torch.faces.runtimes.torch_model import reduced_dtype, tune
from faircal_torch.kernels.cpu.simd import HAS_INT16

pytestmark = pytest.mark.skipif(not HAS_INT16, reason="this CPU has no int16 kernels")


def random_prelu(count):
    prelu = nn.PReLU(count)
    nn.init.normal_(prelu.weight)
    return prelu


def is_close(found, expected):
    errors = (found - expected).flatten(1).norm(dim=1)
    return (errors < 3e-3 * expected.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize(
    ("kernel", "sizes", "options", "depthwise"),
    [
        ("convolve", (16, 48, 1), {}, None),
        ("convolve", (32, 80, (1, 7)), {"padding": (0, 3)}, None),
        ("convolve", (64, 64, 3), {"stride": (2, 3), "padding": 1}, None),
        ("convolve_3x3", (64, 128, 3), {"padding": 1}, None),
        ("convolve_3x3", (128, 64, 3), {"padding": (0, 2)}, None),
        ("convolve", (48, 16, 1), {}, {"padding": 1}),
        ("convolve", (64, 64, 1), {}, {"stride": 2, "padding": (0, 4)}),
    ],
)
@torch.no_grad()
def test_each_kernel_matches_torch_in_any_batch(kernel, sizes, options, depthwise):
    torch.manual_seed(0)
    (given, made, _), layer = sizes, nn.Conv2d(*sizes, **options)
    before = depthwise and Stage(
        nn.Conv2d(given, given, 3, groups=given, **depthwise), random_prelu(given)
    )
    x = torch.randn(5, given, 13, 10) * torch.tensor([1, 0, 1e-6, 1e6, 1]).view(5, 1, 1, 1)
    exact = copy.deepcopy(nn.Sequential(*before or (), layer)).double()(x.double()).float()
    other = torch.randn_like(exact)
    assert has_kernel(layer)
    for activation, added in [(None, None), (nn.ReLU(), other), (random_prelu(made), other)]:
        fast = Int16Convolution(Stage(layer, activation), before)
        assert fast.convolve.func.__name__ == kernel
        assert is_close(fast(x, added), exact if added is None else activation(exact + added))
    assert torch.equal(fast(x[4:]), fast(x)[4:])
    x[0, 0, 0, 0] = torch.nan
    assert fast(x).flatten(1).isnan().any(1).tolist() == [True, False, False, False, False]


@torch.no_grad()
def test_the_largest_sum_does_not_overflow():
    layer = nn.Conv2d(4608, 16, 1)
    layer.weight.fill_(1), layer.bias.zero_()
    found = Int16Convolution(Stage(layer, None))(torch.ones(1, 4608, 1, 1))
    assert found.flatten().tolist() == pytest.approx([4608] * 16, rel=3e-3)


def test_other_layers_are_left_to_torch():
    for options in ({"dilation": 2}, {"groups": 2}, {"groups": 16}):
        assert not has_kernel(nn.Conv2d(16, 16, 3, **options))
    assert not has_kernel(nn.Conv2d(3, 16, 3)) and not has_kernel(nn.Conv2d(16, 24, 3))


class Blocks(nn.Module):
    """Three separable blocks: with a sum around it, with its middle used again, and of 5 x 5."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 16, 3, stride=4)
        self.filters = nn.ModuleList(
            nn.Sequential(nn.Conv2d(32, 32, side, padding=side // 2, groups=32), random_prelu(32))
            for side in (3, 3, 5)
        )
        self.mixes = nn.ModuleList(nn.Conv2d(32, 32, 1) for _ in range(3))

    def forward(self, x):
        x = self.first(x)
        x = x + self.mixes[0](self.filters[0](x))
        middle = self.filters[1](x)
        x = self.mixes[1](middle) + middle
        return self.last(self.mixes[2](self.filters[2](x))).mean((2, 3))


@torch.no_grad()
def test_tuning_takes_in_a_depthwise_layer_only_if_nothing_else_reads_it():
    torch.manual_seed(0)
    model, x = Blocks(), torch.randn(5, 3, 96, 96).contiguous(memory_format=torch.channels_last)
    tuned = tune(fx.symbolic_trace(copy.deepcopy(model)), x.device, torch.int16)
    left = [name for name, _ in tuned.named_modules() if name.endswith(".0") and "filters." in name]
    assert left == ["filters.1.0", "filters.2.0"]
    whole = tuned(x)
    assert is_close(whole, model(x))
    slice_stem(tuned, x[:1])
    assert isinstance(tuned.sliced_stem, InSlices)
    assert is_close(tuned(x), whole)


class Starred(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(inputs[0])


@pytest.mark.skipif(reduced_dtype(torch.device("cpu")) != torch.int16, reason="bfloat16 is faster")
@pytest.mark.parametrize("case", ["autocast", "float64", "starred"])
def test_how_a_model_is_first_called_does_not_cost_it_int16(case):
    torch.manual_seed(0)
    backbone = Backbone(Starred(Blocks()) if case == "starred" else Blocks(), preprocess="arcface")
    torch.set_default_dtype(torch.float64 if case == "float64" else torch.float32)
    try:
        with torch.autocast("cpu", enabled=case == "autocast"):
            assert backbone.runtime == "torch int16"
    finally:
        torch.set_default_dtype(torch.float32)
