"""insightface's verification sets: pickles, read without running anything that they name."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError


def read_bin(path: Path) -> tuple[dict[str, bytes], list[bool]]:
    """The encoded images by name, such as `lfw_00012`, and the label of each consecutive two."""
    with path.open("rb") as file:
        try:
            images, labels = _DataUnpickler(file, encoding="bytes").load()
            encoded = [_image_bytes(image) for image in _contents(images)]
            same = [_label(label) for label in _contents(labels)]
        # A damaged pickle can raise nearly anything.
        except Exception as error:
            raise InputError(
                f"{path} is truncated or is not an insightface verification set: {error}"
            ) from error
    if not same or len(encoded) != 2 * len(same):
        raise InputError(
            f"{path} must hold two images for each label, "
            f"but has {len(encoded):,} images and {len(same):,} labels"
        )
    return {f"{path.stem}_{number:05d}": image for number, image in enumerate(encoded)}, same


class _Pickled:
    """Stands in for a numpy array or dtype. The real ones can be made to point at any memory."""

    def __init__(self, args: tuple[Any, ...] = (), state: Any = None) -> None:
        self.args, self.state = args, state

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _array(data: Any, dtype: _Pickled, *_: Any) -> _Pickled:
    return _Pickled(state=(dtype, False, data))


def _bytes(data: bytes | str = b"", _encoding: Any = None) -> bytes:
    return data.encode("latin-1") if isinstance(data, str) else memoryview(data).tobytes()


_STAND_INS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "ndarray"): _Pickled,
    ("numpy", "dtype"): lambda *args: _Pickled(args),
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Pickled(),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _array(data, dtype),
    ("numpy.core.numeric", "_frombuffer"): _array,
    ("_codecs", "encode"): _bytes,
    ("builtins", "bytes"): _bytes,
    ("builtins", "bytearray"): _bytes,
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., Any]:
        home = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (home, name) not in _STAND_INS:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        # A new function each time, since a pickle can set attributes on what it is given.
        return lambda *args: _STAND_INS[home, name](*args)


def _contents(value: Any) -> Any:
    """A pickled array's items, flat. Any other value is returned as it is."""
    if not isinstance(value, _Pickled):
        return value
    dtype, _, data = value.state[-3:]
    if isinstance(data, list):  # an array of objects
        return data
    code, order = (_bytes(part).decode() for part in (dtype.args[0], dtype.state[1]))
    if code[0] not in "biufS":
        raise ValueError(f"it holds an array of type {code}")
    return np.frombuffer(data, np.dtype(order + code))


def _image_bytes(image: Any) -> bytes:
    return memoryview(_contents(image)).tobytes()


def _label(label: Any) -> bool:
    value = _contents(label)
    if not isinstance(value, int | float | np.ndarray | np.generic) or value not in (0, 1):
        raise ValueError("it holds a label that is neither true nor false")
    return bool(value)
