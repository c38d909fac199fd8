"""An `nn.Module` whose buffers get their shapes from a fit."""

import copy
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..core.errors import InputError
from ..core.origin import Origin

RECORD = "_extra_state"  # torch's name for what `get_extra_state` gives


class FittedModule(nn.Module):
    """Keeps fitted state whole through `.to()`, `.half()` and `state_dict`.

    Attributes:
        origin: The backbone of the calibration embeddings, where known.
    """

    method: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.origin: Origin | None = None
        self._facts: dict[str, Any] = {}
        self._fitted: list[str] = []  # the buffers that a fit made
        self._anchor: Tensor  # follows `.to()` before there is any other buffer
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Where the module scores."""
        return self._anchor.device

    @property
    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, which are saved. Each is an attribute of the same name."""
        found: dict[str, Any] = {}
        for kind in type(self).__mro__:
            _, *arguments = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
            names = [a.name for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
            found |= {name: getattr(self, name) for name in names if name not in self._buffers}
            if len(names) == len(arguments):  # it passes nothing on to its parent
                break
        return found

    @property
    def facts(self) -> dict[str, Any]:
        """What the fit found, as plain data."""
        if not self._facts:
            raise InputError(
                f"this {type(self).__name__} is not fitted: call fit(), or load a saved one"
            )
        return self._facts

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def get_extra_state(self) -> Tensor:
        """Everything but the buffers, as JSON in a tensor: a state dict holds only tensors."""
        record = {
            "method": self.method,
            "settings": self.settings,
            "facts": self._facts,
            "origin": self.origin and asdict(self.origin),
        }
        return torch.frombuffer(bytearray(json.dumps(record), "ascii"), dtype=torch.uint8)

    @classmethod
    def restore(cls, state: dict[str, Tensor]) -> Self:
        """The module with this `state_dict`, on the CPU. A malformed one is an `InputError`."""
        try:
            record = json.loads(bytes(state[RECORD].tolist()))
            method = record["method"]
            require(method == cls.method, f"it is of a {method} calibrator, not of {cls.method}")
            with torch.device("cpu"):
                module = cls(**record["settings"])
                module._facts = dict(record["facts"])
                module.origin = read_origin(state)
                built = {n: x for n, x in module.state_dict().items() if n not in module._fitted}
                module._store({name: x for name, x in state.items() if name not in built})
                for name in built.keys() - {RECORD}:  # what the constructor made, such as layers
                    built[name].copy_(state[name])
                if module._facts:
                    module._check()
        except Exception as error:  # anything at all may stand in place of each value
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"the calibrator is malformed: {cause}") from error
        return module

    def _check(self) -> None:
        """Raise unless the fitted state is well formed. A subclass adds its own rules."""
        for name, buffer in self.named_buffers():
            require(buffer.isfinite().all(), f"{name} must not hold NaN or infinity")

    def _copy_shallowly(self) -> Self:
        """A copy that shares this module's tensors, and on which `_store` leaves this one alone."""
        draft = copy.copy(self)
        draft._buffers = dict(self._buffers)
        return draft

    def _store(
        self, tensors: Mapping[str, Tensor | None], device: torch.device | None = None
    ) -> None:
        """Make these the buffers, in float32, in place of those of an earlier fit."""
        with torch.inference_mode(False):  # or they could take no part in gradients later
            self._anchor = torch.empty(0, device=device or self.device)
            for name, tensor in {**dict.fromkeys(self._fitted), **tensors}.items():
                if tensor is not None:
                    tensor = tensor.detach().to(self.device, torch.float32, copy=True).contiguous()
                self.register_buffer(name, tensor)
        self._fitted = [name for name, tensor in tensors.items() if tensor is not None]

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: dict[str, Any], *args: Any
    ) -> None:
        state = {n.removeprefix(prefix): x for n, x in state_dict.items() if n.startswith(prefix)}
        if state:
            checked = self.restore(state)
            assigned = metadata.get("assign_to_params_buffers") and checked._fitted
            device = state[checked._fitted[0]].device if assigned else None
            self._store({name: state[name] for name in checked._fitted}, device)
            for name in (*checked.settings, "_facts", "origin"):
                setattr(self, name, getattr(checked, name))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def set_extra_state(self, state: Tensor) -> None:
        """Nothing is left to do: `_load_from_state_dict` has taken it, with the buffers."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow moves but not casts: half precision would ruin the centroids and the maps."""

        def move(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move, recurse)


def read_origin(state: Mapping[str, Tensor]) -> Origin | None:
    """The backbone that the `state_dict` of a `FittedModule` records."""
    fields = json.loads(bytes(state[RECORD].tolist()))["origin"]
    return fields and Origin(**fields)


def require(holds: object, rule: str) -> None:
    """Raise `InputError` with `rule` unless it holds."""
    if not holds:
        raise InputError(rule)
