"""Whether a run may replace the embeddings file that is already at its output."""

from collections.abc import Container
from pathlib import Path
from zipfile import ZipFile

from ...core.errors import InputError
from ...core.files import FileKind
from .. import npz
from ..embeddings_file import OPTIONAL_ARRAYS

OUR_ARRAYS = {
    *("embeddings", "names", "failed_names", "failed_reasons", "faircal_version", "origin"),
    *("digests", "setup"),
}


def _arrays(path: Path) -> set[str]:
    with ZipFile(path) as archive:
        return {member.removesuffix(".npy") for member in archive.namelist()}


EMBEDDINGS_FILE = FileKind("an embeddings file", lambda path: "embeddings" in _arrays(path))


def require_little_loss(output: Path, embedded: Container[str]) -> None:
    """Raise `InputError` if `output` has rows from elsewhere, or most are not in `embedded`."""
    if not output.exists() or not output.stat().st_size:
        return
    remedy = "so it was kept. Choose another output, or replace it with --force."
    if "faircal_version" not in (arrays := _arrays(output)):
        raise InputError(f"{output} holds embeddings that faircal did not write, {remedy}")
    try:
        with ZipFile(output) as archive:
            version = int(next(npz.read_rows(archive, "faircal_version")))
            failed = set(npz.read_rows(archive, "failed_names"))
            kept = [n in embedded for n in npz.read_rows(archive, "names") if n not in failed]
    except Exception as error:
        raise InputError(f"{output} is damaged ({error}), {remedy}") from error
    optional = {key for key, first_version in OPTIONAL_ARRAYS.items() if version >= first_version}
    if added := sorted(arrays - OUR_ARRAYS - optional):
        raise InputError(f"{output} also holds your own {', '.join(added)}, {remedy}")
    if 2 * sum(kept) < len(kept):
        raise InputError(
            f"this run would drop {kept.count(False):,} of the {len(kept):,} embeddings in "
            f"{output}, {remedy}"
        )
