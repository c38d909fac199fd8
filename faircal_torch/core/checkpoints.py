"""Reading what `torch.save` wrote, without letting the file run code."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .errors import InputError
from .files import StrPath

_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_checkpoint(path: StrPath) -> Any:
    """The tensors and plain containers in a file from `torch.save`, on the CPU.

    Both of torch's formats are read: the zip archive, and the one from before torch 1.6, in which
    FaceNet and MTCNN are published. A file that holds any other object raises `InputError`.
    """
    with Path(path).open("rb") as file:
        archive = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        try:
            if archive:
                return torch.load(file, map_location="cpu", weights_only=True)
            return _read_old_format(file)
        except Exception as error:  # A damaged pickle can raise anything.
            raise InputError(
                f"{path} is damaged, or holds more than tensors saved with torch.save. Other "
                "objects are refused, since loading them can run code."
            ) from error


def _read_old_format(file: BinaryIO) -> Any:
    """Five pickles, then the storages' bytes.

    torch's own reader of this format is not used, even with a restricted unpickler: a file can
    make it unpack a tar archive or write a patch file.
    """
    storages: dict[str, torch.Tensor] = {}
    if _TensorUnpickler(file, storages).load() != _OLD_FORMAT_MAGIC:
        raise pickle.UnpicklingError("not a torch checkpoint")
    _version, _machine, content, order = (_TensorUnpickler(file, storages).load() for _ in range(4))
    for key in order:
        storage = storages.pop(key)
        length = int.from_bytes(file.read(8), "little")
        read = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (length, read) != (len(storage), storage.nbytes):
            raise pickle.UnpicklingError("a storage is cut short")
    if storages:
        raise pickle.UnpicklingError("a storage is missing")
    return content


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of empty storages, which it adds to `storages` to be filled."""

    def __init__(self, file: BinaryIO, storages: dict[str, torch.Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda flat, start, shape, strides, *_: flat.as_strided(
                    shape, strides, start
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")

    def persistent_load(self, pid: Any) -> torch.Tensor:
        match pid:
            case "storage", torch.dtype() as dtype, str(key), _, int(length), None:
                if key not in self._storages:
                    self._storages[key] = torch.empty(length, dtype=dtype)
                return self._storages[key]
        raise pickle.UnpicklingError("only whole storages are allowed")
