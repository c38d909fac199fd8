"""Finding the embeddings in what a model returns."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...core.errors import InputError

Output = str | int | None  # a key, a position, or None for the first or only output


def choose_output(names: list[Any], output: Output) -> int:
    """The position among a model's outputs of the one that `output` stands for."""
    for name in (output, str(output)):  # ONNX exporters name outputs by numbers
        if name in names:
            return names.index(name)
    if output is None or (isinstance(output, int) and -len(names) <= output < len(names)):
        return output or 0
    raise InputError(f"output must be one of the model's, {names}, not {output!r}")


def embeddings_in(result: Any, output: Output, count: int) -> Tensor:
    """`[count, D]` from a model's tensor, tuple or dict.

    A tuple may start with them, as AdaFace's embedding and norm do. Nothing else is guessed:
    flattened tokens or class scores would give plausible wrong scores.
    """
    if isinstance(result, Mapping):
        parts = dict(result)
    elif isinstance(result, tuple | list):
        parts = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    else:
        parts = {0: result}
    unnamed = output is None and isinstance(result, Mapping) and len(parts) != 1
    found = None if unnamed else list(parts.values())[choose_output(list(parts), output)]
    if isinstance(found, Tensor) and found.ndim:
        rows = found[None] if found.ndim == 1 and count == 1 else found  # the model squeezed them
        if rows.shape[0] == count and is_vector(rows.shape[1:]):
            return rows.reshape(count, -1)
    shapes = {
        name: list(part.shape) if isinstance(part, Tensor) else type(part).__name__
        for name, part in parts.items()
    }
    raise unclear(shapes)


def unclear(shapes: dict[Any, Any]) -> InputError:
    """The error for a model whose outputs, of these shapes, hold no plain choice."""
    return InputError(
        f"it is unclear which are the embeddings among the model's outputs, {shapes}. Choose one "
        "of the shape [B, D] with output=, or with --model-output on the command line."
    )


def is_vector(shape: Any) -> bool:
    """Whether one face's output of this shape has just one axis that is longer than 1."""
    return sum(size != 1 for size in shape) == 1
