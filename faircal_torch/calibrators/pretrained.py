"""The starters: calibrators that ship with the package, fitted on public data."""

from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ..core.errors import InputError
from ..core.origin import Origin
from . import storage
from .fitted_module import read_origin

STARTERS = Path(__file__).parents[1] / "starters"
PUBLIC_DATA = "public data"  # the summary key that names the data sets behind a starter


def list_starters() -> dict[str, Path]:
    """The file of each starter, by the name of its backbone."""
    return {path.stem: path for path in sorted(STARTERS.glob("*.safetensors"))}


def read_matching_starter(origin: Origin | None) -> dict[str, Tensor] | None:
    """The state dict of the starter for this backbone, under any name, or None if it has none."""
    for path in list_starters().values() if origin else ():
        _, state = storage.read(path)
        starter_origin = read_origin(state)
        assert origin is not None and starter_origin is not None
        with suppress(InputError):  # it is the starter of another backbone
            starter_origin.require_same(origin)
            return state
    return None
