"""The named models, and finding or downloading their weights."""

import os
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..core.errors import InputError, SetupError
from ..core.files import StrPath, atomic_path
from .preprocess import PRESETS, Preprocess

FOLDER_VARIABLE = "FAIRCAL_WEIGHTS"


@dataclass(frozen=True)
class NamedModel:
    """A published model.

    Attributes:
        file: The weights' file name at the source. If `url` is a zip archive, its member.
        url: The official source.
        sha256: Of the download. Files that users bring are not checked.
        megabytes: The size of the download.
        licence: The terms of the weights.
        preprocess: The input of a backbone.
    """

    file: str
    url: str
    sha256: str
    megabytes: int
    licence: str
    preprocess: Preprocess | None = None


_FACENET = "https://github.com/timesler/facenet-pytorch/releases/download/v2.2.9/"
_BUFFALO = "https://github.com/deepinsight/insightface/releases/download/model-zoo/buffalo_l.zip"
_BUFFALO_SHA256 = "80ffe37d8a5940d59a7384c201a2a38d4741f2f3c51eef46ebb28218a7b0ca2f"
_RESEARCH_ONLY = "non-commercial research only"

BACKBONES = {
    "sface": NamedModel(
        file="face_recognition_sface_2021dec.onnx",
        url="https://huggingface.co/opencv/face_recognition_sface/resolve/main/"
        "face_recognition_sface_2021dec.onnx",
        sha256="0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
        megabytes=39,
        licence="Apache-2.0",
        preprocess=PRESETS["sface"],
    ),
    "auraface": NamedModel(
        file="glintr100.onnx",
        url="https://huggingface.co/fal/AuraFace-v1/resolve/"
        "af6d057c9b0ec4071d4c49c80e3539258798b609/glintr100.onnx",
        sha256="a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60",
        megabytes=261,
        licence="Apache-2.0",
        preprocess=PRESETS["arcface"],
    ),
    "arcface": NamedModel(
        file="w600k_r50.onnx",
        url=_BUFFALO,
        sha256=_BUFFALO_SHA256,
        megabytes=289,
        licence=_RESEARCH_ONLY,
        preprocess=PRESETS["arcface"],
    ),
    "facenet-vggface2": NamedModel(
        file="20180402-114759-vggface2.pt",
        url=_FACENET + "20180402-114759-vggface2.pt",
        sha256="281cebca8662831adb987a874bdcb36e73f5b1c6dc5ee5878f305e985625d99b",
        megabytes=112,
        licence="MIT code; none stated for the weights, trained on VGGFace2",
        preprocess=PRESETS["facenet"],
    ),
    "facenet-webface": NamedModel(
        file="20180408-102900-casia-webface.pt",
        url=_FACENET + "20180408-102900-casia-webface.pt",
        sha256="7a67afdbbc995fce5e10128675e318799a70698c2f433ba75dd7eb9a2f096e7d",
        megabytes=116,
        licence="MIT code; none stated for the weights, trained on CASIA-WebFace",
        preprocess=PRESETS["facenet"],
    ),
}
# Open licence, the smallest download, and more accurate than FaceNet.
DEFAULT_BACKBONE = "sface"

SCRFD = NamedModel("det_10g.onnx", _BUFFALO, _BUFFALO_SHA256, 289, _RESEARCH_ONLY)


def weights_file(name: str, model: NamedModel, weights: StrPath | None) -> Path:
    """The file of a named model: from `weights` if given, else kept locally or downloaded."""
    own_name = name + Path(model.file).suffix
    names = [own_name, model.file]
    if archived := model.url.endswith(".zip"):
        names.append(f"{Path(model.url).stem}/{model.file}")
    if found := find_weights(names, weights):
        return found
    target = weights_folder() / own_name
    print(
        f"Downloading {name} ({model.megabytes} MB; licence: {model.licence}) to {target.parent}",
        file=sys.stderr,
    )
    import pooch

    pooch.get_logger().setLevel("WARNING")
    try:
        download = pooch.retrieve(
            model.url,
            known_hash=model.sha256,
            fname=Path(model.url).name if archived else own_name,
            path=target.parent,
            progressbar=sys.stderr.isatty(),
            processor=_apply_umask,
        )
        if archived:
            _extract(download, model.file, target)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"could not download {name}: {error}\nFetch {model.url} by other means, then pass "
            f"{model.file} as --weights or put it in {target.parent}."
        ) from error
    return target


def find_weights(names: list[str], weights: StrPath | None) -> Path | None:
    """`weights` if it is a file, else the first of `names` in that folder or the default one."""
    place = weights_folder() if weights is None else Path(weights).expanduser()
    if place.is_file():
        return place
    found = next((place / name for name in names if (place / name).is_file()), None)
    if found is None and weights is not None:
        cause = f"holds no {' or '.join(names)}" if place.is_dir() else "does not exist"
        raise InputError(f"the weights path {place} {cause}")
    return found


def weights_folder() -> Path:
    """Where weights are looked for and downloaded to."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "faircal"
    return Path(os.environ.get(FOLDER_VARIABLE) or cache).expanduser()


def _apply_umask(download: str, action: str, _: object) -> str:
    """A pooch processor that gives a new download the mode of any new file, in place of 0600."""
    if action != "fetch":  # "fetch" means that the file was already there
        with TemporaryDirectory() as directory:  # reading the umask itself is not thread-safe
            (new_file := Path(directory, "new")).touch()
            shutil.copymode(new_file, download)
    return download


def _extract(archive: str, member: str, target: Path) -> None:
    with zipfile.ZipFile(archive) as files, atomic_path(target) as scratch:
        inside = {Path(name).name: name for name in files.namelist()}
        with files.open(inside[member]) as source, scratch.open("wb") as copy:
            shutil.copyfileobj(source, copy)
