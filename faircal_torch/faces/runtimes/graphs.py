"""Replaying a network on a GPU as one CUDA graph, in place of hundreds of launches from Python."""

from collections.abc import Callable
from contextlib import suppress
from threading import Lock

import torch
from torch import Tensor

CALLS_BEFORE_RECORDING = 4  # a few photos do not repay it

Recording = tuple[torch.cuda.CUDAGraph, Tensor, Tensor]  # with its input and its output


class Replayed:
    """`function`, from a CUDA tensor to a tensor. It must keep no state, and not wait for the GPU.

    Once it has been called a few times with one shape, its kernels are recorded. Other shapes, and
    a function that cannot be recorded, run as they are.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self.function = function
        self.form: tuple | None = None
        self.calls = 0
        self.recording: Recording | None = None
        self.done = torch.cuda.Event()
        self.turn = Lock()

    def __call__(self, rows: Tensor) -> Tensor:
        with self.turn, torch.cuda.device_of(rows), torch.inference_mode(False), torch.no_grad():
            if torch.cuda.is_current_stream_capturing():  # into a graph of the user's own
                return self.function(rows)
            if self.form != (form := (rows.shape, rows.stride(), rows.dtype)):
                self.form, self.calls, self.recording = form, 0, None
            self.calls += 1
            if self.calls == CALLS_BEFORE_RECORDING:
                with suppress(RuntimeError):
                    self.recording = self._record(rows.clone())
            if self.recording is None:
                return self.function(rows)
            graph, source, result = self.recording
            self.done.wait()  # the call before may have been on another stream
            source.copy_(rows)
            graph.replay()
            result = result.clone()
            self.done.record()
            return result

    def _record(self, source: Tensor) -> Recording | None:
        """None unless a replay gives the very bits of a plain call."""
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            expected = self.function(source)  # which also sets the libraries up for this stream
            stream.synchronize()
            graph.capture_begin(capture_error_mode="thread_local")  # photos load meanwhile
            try:
                result = self.function(source)
            finally:
                graph.capture_end()
            graph.replay()
            same = torch.equal(result.nan_to_num(), expected.nan_to_num())
        return (graph, source, result) if same else None
