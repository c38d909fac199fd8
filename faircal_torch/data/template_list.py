"""Tables that assign images to templates."""

from dataclasses import replace
from pathlib import Path

import torch

from ..core.faces import Faces
from .columns import read_labels
from .delimited import first_lines, no_header, split_fields
from .names import find_rows, is_unnamed
from .table_reading import read_table
from .tables import Table
from .templates import pool_rows


def read_templates(path: Path, faces: Faces) -> Faces:
    """Pool `faces` by IJB's `*_face_tid_mid.txt`, or a table of `image, template[, media]`."""
    table = read_table(path, ("image", "template"), _read_ijb)
    lines = torch.arange(len(table.frame))
    in_order = table.dataset == "ijb" and len(faces) == len(lines) and is_unnamed(faces)
    rows = lines if in_order else find_rows(table, ["image"], faces)[:, 0]
    media = read_labels(table, "media").codes if "media" in table else lines
    return pool_rows(faces, rows, read_labels(table, "template"), media)


def _read_ijb(path: Path, text: bytes) -> Table:
    if len(first_lines(text)[0].split()) < 2:
        raise no_header(path, text, ("image", "template"))
    return replace(split_fields(path, text, ["image", "template", "media"]), dataset="ijb")
