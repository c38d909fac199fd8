"""A `torch.export` program as a face model."""

from typing import NoReturn, Self

from torch import Tensor, fx, nn

from ...core.errors import InputError
from .chunks import Chunked
from .outputs import Output, embeddings_in

TRAINING_FLAGS = ("train", "training")  # the arguments of dropout and of batch norm


class ExportedModel(nn.Module):
    """An exported program, from any number of crops to its `output`.

    The program itself cannot change its mode, and may take only one `batch_size`.
    """

    def __init__(self, program: nn.Module, batch_size: int | None, output: Output) -> None:
        super().__init__()
        self.program, self.batch_size, self.output = program, batch_size, output

    @classmethod
    def of_module(cls, program: fx.GraphModule, output: Output) -> Self:
        """From the `module()` of an `ExportedProgram`."""
        for node in program.graph.nodes:
            if any(layer in str(node.target) for layer in ("dropout", "batch_norm")):
                call = node.normalized_arguments(program, normalize_to_only_use_kwargs=True)
                if call and any(call.kwargs.get(flag) for flag in TRAINING_FLAGS):
                    refuse_training()
        size = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]
        return cls(program, size if isinstance(size, int) else None, output)

    def forward(self, pixels: Tensor) -> Tensor:
        def run(chunk: Tensor) -> Tensor:
            return embeddings_in(self.program(chunk), self.output, chunk.shape[0])

        return Chunked(run, self.batch_size)(pixels) if self.batch_size else run(pixels)

    def train(self, mode: bool = True) -> Self:
        return self


def refuse_training() -> NoReturn:
    """Its embeddings would be random, or depend on the other faces of the batch."""
    raise InputError("the model was exported in training mode. Export `model.eval()`.")
