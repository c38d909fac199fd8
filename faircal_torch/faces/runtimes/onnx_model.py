"""An ONNX face model as an `nn.Module`, run by onnxruntime on the tensors' own memory."""

import copy
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ...core.devices import select_cuda_device
from ...core.errors import InputError, SetupError
from .chunks import GPU_CHUNK, Chunked
from .cores import on_each_core
from .onnx_graphs import INPUT, OUTPUT, free_batch, split_prelus, standardise
from .onnx_to_torch import to_torch
from .outputs import Output
from .sessions import open_session

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

CPU = torch.device("cpu")
_OUT_OF_MEMORY = ("failed to allocate memory", "out of memory", "alloc_failed")


class OnnxModel(nn.Module):
    """Scaled pixels `[B, 3, H, W]` to features `[B, D]`, on the device of the pixels.

    Args:
        path: The .onnx file.
        samples: Two different inputs, to check that a rewritten graph gives the same results.
        output: The graph's output that holds the embeddings; by default its first.
        tf32: As for `open_session`.
    """

    def __init__(self, path: Path, samples: Tensor, output: Output, tf32: bool) -> None:
        super().__init__()
        self.samples, self.tf32 = samples, tf32
        *_, height, width = samples.shape
        try:
            self.proto = onnx.load(path, format="protobuf")
            self.batch_size = standardise(self.proto, (height, width), output) or 1
            session = self._open(self.proto, CPU)
            blank = np.zeros((self.batch_size, *samples.shape[1:]), np.float32)
            (features,) = session.run(None, {INPUT: blank})
        except (InputError, SetupError, ImportError):
            raise
        except Exception as error:  # protobuf's and onnxruntime's errors share no base class
            raise InputError(f"{path} is not an ONNX face model that runs: {error}") from error
        self.width = features.shape[1]
        self._runners = {CPU: Chunked(partial(self._run, session), self.batch_size)}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runners": {}}

    @cached_property
    def any_batch(self) -> onnx.ModelProto | None:
        """The graph rewritten to take any batch size; None if that changes its results."""
        proto, expected = copy.deepcopy(self.proto), self(self.samples)
        free_batch(proto.graph, self.batch_size)
        with suppress(Exception):
            errors = self._run(self._open(proto, CPU), self.samples) - expected
            if (errors.norm(dim=1) <= 1e-2 * expected.norm(dim=1)).all():
                return proto
        return None

    def forward(self, pixels: Tensor) -> Tensor:
        device = pixels.device if pixels.is_cuda else CPU
        if device not in self._runners:  # only the latest session is kept
            batched = self.any_batch if pixels.is_cuda else None
            run = partial(self._run, self._open(batched or self.proto, device))
            self._runners = {device: Chunked(run, GPU_CHUNK if batched else self.batch_size)}
        runner = self._runners[device]
        if pixels.is_cuda:
            return runner(pixels)
        return torch.cat(on_each_core(runner, pixels.cpu().split(runner.size))).to(pixels.device)

    def as_torch(self) -> nn.Module:
        """The graph in PyTorch, if it has only common layers. The caller must check its results."""
        return to_torch(self.proto.graph)

    def _open(self, proto: onnx.ModelProto, device: torch.device) -> "InferenceSession":
        if device == CPU:
            proto = copy.deepcopy(proto)
            split_prelus(proto.graph)
        # A graph that quantises its activations as well has integer kernels to gain from.
        fold = all(node.op_type != "QuantizeLinear" for node in proto.graph.node)
        content = proto.SerializeToString()
        return open_session(content, device, threads=1, fold_weights=fold, tf32=self.tf32)

    def _run(self, session: "InferenceSession", pixels: Tensor) -> Tensor:
        pixels = pixels.detach().float().contiguous()  # a binding has no strides
        features = pixels.new_empty(len(pixels), self.width)
        binding = session.io_binding()
        place = (pixels.device.type, pixels.device.index or 0, np.float32)
        binding.bind_input(INPUT, *place, tuple(pixels.shape), pixels.data_ptr())
        binding.bind_output(OUTPUT, *place, tuple(features.shape), features.data_ptr())
        if pixels.is_cuda:
            # onnxruntime has its own stream: it does not wait for torch, but ends before returning.
            torch.cuda.current_stream(pixels.device).synchronize()
        try:
            with select_cuda_device(pixels.device):
                session.run_with_iobinding(binding)
        except Exception as error:
            if any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
                raise torch.OutOfMemoryError(str(error)) from error
            raise SetupError(f"onnxruntime failed on {pixels.device}: {error}") from error
        return features
