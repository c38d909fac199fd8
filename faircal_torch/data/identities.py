"""Identities inferred from image paths."""

from collections.abc import Sequence

from ..core.errors import InputError


def folder_identities(names: Sequence[str]) -> list[str]:
    """The person in each photo, taken to be the photo's whole parent path.

    Example:
        >>> folder_identities(["staff/Ann/1.jpg", "guests/Ann/1.jpg"])
        ['staff/Ann', 'guests/Ann']
    """
    folders = [name.replace("\\", "/").rpartition("/")[0] for name in names]
    if "" in folders:
        raise InputError(
            f"{names[folders.index('')]!r} is in no folder, so its person is unknown. "
            "Give each person a folder of their own, or give a list that says who is who."
        )
    return folders
