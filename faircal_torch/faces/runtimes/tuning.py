"""Choosing the fastest way to run a face model that keeps its embeddings."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from ...core.errors import SetupError
from .chunks import GPU_CHUNK, Chunked, CpuBatches
from .graphs import Replayed
from .stem import slice_stem
from .torch_model import float_dtype, light_copy, reduced_dtype, tune

# How far a faster copy may move a unit embedding: a cosine of 0.9995 to float32.
PRECISION_TOLERANCE = 0.03

Embed = Callable[[nn.Module, Tensor], Tensor]  # a model and its input to unit embeddings
Copy = tuple[Callable[[], nn.Module], torch.dtype]  # a factory of a model copy, and its dtype


class Runner(NamedTuple):
    """A way to run a model: its name, and its function from scaled pixels to unit embeddings."""

    name: str
    run: Callable[[Tensor], Tensor]


def plain_runner(model: nn.Module, embed: Embed, device: torch.device) -> Runner:
    """The model as it is."""
    if hasattr(model, "as_torch"):  # an `OnnxModel`; importing that class would load onnx
        return _select_onnx_runner(model, embed, device)
    return Runner("torch, untuned", _batched(model, embed, device, model_dtype(model), pure=False))


def fastest_runner(model: nn.Module, embed: Embed, samples: Tensor, reduce: bool) -> Runner:
    """The first tuned copy of `model` that gives its embeddings of `samples`, else the model.

    The runner is for the device of `samples`. With `reduce`, 16 bits are tried first.
    """
    device, low = samples.device, reduced_dtype(samples.device) if reduce else None
    copies: list[Copy]
    if as_torch := getattr(model, "as_torch", None):
        if low is None:
            return plain_runner(model, embed, device)
        # On the CPU, so that a GPU that onnxruntime has no code for can still run the copy.
        expected, copies = embed(model, samples.cpu()).to(device), [(as_torch, low)]
    else:
        makers = (lambda: fx.symbolic_trace(light_copy(model)), lambda: light_copy(model))
        expected = plain_runner(model, embed, device).run(samples)
        copies = [(make, dtype) for dtype in (low, model_dtype(model)) if dtype for make in makers]
    tuned = _find_matching_copy(copies, embed, samples, expected)
    return tuned or plain_runner(model, embed, device)


def _select_onnx_runner(model: Any, embed: Embed, device: torch.device) -> Runner:
    """onnxruntime on `device`. If that fails on a GPU: a float32 copy in torch, else the CPU."""
    runner = Runner("onnxruntime", partial(embed, model))
    if device.type != "cuda":
        return runner
    samples = model.samples.to(device)
    try:
        runner.run(samples)  # on an unsupported GPU, a session opens and then fails to run
        return runner
    except SetupError as error:
        cause = str(error)

    def run_on_cpu(pixels: Tensor) -> Tensor:
        return runner.run(pixels.cpu()).to(pixels.device)

    copies: list[Copy] = [(model.as_torch, torch.float32)]
    if converted := _find_matching_copy(copies, embed, samples, run_on_cpu(samples)):
        return converted
    warnings.warn(f"The ONNX model runs on the CPU: {cause}", RuntimeWarning, stacklevel=2)
    return Runner("onnxruntime on the CPU", run_on_cpu)


def _find_matching_copy(
    copies: list[Copy], embed: Embed, samples: Tensor, expected: Tensor
) -> Runner | None:
    """The runner of the first of `copies` whose embeddings of `samples` match `expected`."""
    device = samples.device
    # Where different faces lie close together, the error must be smaller in proportion.
    spread = (expected - expected[0]).norm(dim=1).max().clamp(1e-3, 1)
    for make, dtype in copies:
        with suppress(Exception):  # the model is not ours, and may not bear tracing or 16 bits
            tuned = tune(make(), device, dtype)
            pure = isinstance(tuned, fx.GraphModule)
            if isinstance(tuned, fx.GraphModule) and device.type == "cpu":
                slice_stem(tuned, _as_input(samples[:1], float_dtype(dtype), channels_last=True))
            run = _batched(tuned, embed, device, float_dtype(dtype), pure, channels_last=True)
            if (run(samples) - expected).norm(dim=1).max() <= PRECISION_TOLERANCE * spread:
                return Runner(f"torch {str(dtype).removeprefix('torch.')}", run)
    return None


def model_dtype(model: nn.Module) -> torch.dtype:
    """The type that a model's input must have."""
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def _batched(
    model: nn.Module,
    embed: Embed,
    device: torch.device,
    dtype: torch.dtype,
    pure: bool,
    channels_last: bool = False,
) -> Callable[[Tensor], Tensor]:
    """`embed` for any number of crops. A `pure` model keeps no state, so threads can share it."""

    def run(pixels: Tensor) -> Tensor:
        return embed(model, _as_input(pixels, dtype, channels_last))

    if device.type == "cpu":
        return CpuBatches(run, pure)
    return Chunked(Replayed(run) if pure and device.type == "cuda" else run, GPU_CHUNK)


def _as_input(pixels: Tensor, dtype: torch.dtype, channels_last: bool) -> Tensor:
    """A copy, since a model may write to its input."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return pixels.to(dtype, copy=True, memory_format=layout)
