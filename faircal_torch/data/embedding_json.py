"""JSON exports of embeddings, converted to a table with one row per record."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import polars as pl

from ..core.errors import InputError
from .fork_safety import check_fork_safety
from .tables import NAME_ROLES, Table, matching_columns, unused_name
from .text import escape_surrogates, read_text

NUMBER = re.compile(r"(?i)[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|\.\.\.")

Record = dict[str, Any]


def read_json_table(path: Path, embedding: str) -> Table:
    """Read vectors or records, listed or keyed by name, or an object of columns, as text cells.

    `embedding` is the field that holds the vectors.
    """
    check_fork_safety()
    document = _parse_json(path)
    if isinstance(document, list):
        records = [_to_record(item, embedding) for item in document]
    elif not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON list or object, not {document!s:.60}")
    elif not (fields := matching_columns(list(document), embedding)):
        records = _flatten_keyed_records(document, embedding)
    elif any(_is_vector(document[field]) for field in fields):
        records = [document]
    else:
        records = _transpose_columns(document)
    if not records:
        raise InputError(f"{path} is empty")
    frame = pl.DataFrame(
        pl.Series(field, [_format_cell(record.get(field)) for record in records], pl.String)
        for field in dict.fromkeys(field for record in records for field in record)
    )
    return Table(path, frame, pl.int_range(1, len(frame) + 1, eager=True), "item")


def _parse_json(path: Path) -> Any:
    """The file's one document, or the list of its documents, with floats left as text."""

    def build_object(items: list[tuple[str, Any]]) -> Record:
        if len(result := dict(items)) < len(items):
            name, count = Counter(key for key, _ in items).most_common(1)[0]
            raise InputError(f"each photo needs a name of its own, but {count} are {name!r}")
        return result

    decoder = json.JSONDecoder(parse_float=str, object_pairs_hook=build_object)
    text, documents, end = read_text(path).decode(), [], 0
    while start := re.compile(r"\S").search(text, end):
        document, end = decoder.raw_decode(text, start.start())
        documents.append(document)
    return documents[0] if len(documents) == 1 else documents


def _flatten_keyed_records(document: Record, embedding: str) -> list[Record]:
    """One record for each vector or record under each key, with that key as a further field."""
    if len(document) > 1 and all(map(_is_typed_array, document.values())):
        prefix = next(iter(document)).removesuffix("0")
        if list(document) == [f"{prefix}{index}" for index in range(len(document))]:
            raise InputError(
                f"its keys {prefix}0, {prefix}1 may be names or dimensions. Save a list of "
                "records, as pandas does with to_json(orient='records')."
            )
    keyed_records = []
    for key, value in document.items():
        is_record_list = isinstance(value, list) and any(map(_is_record, value))
        items = value if is_record_list else [value]
        keyed_records += [(key, _to_record(item, embedding)) for item in items]
    fields = list({field for _, record in keyed_records for field in record})
    has_names = any(matching_columns(fields, role) for role in ("image", *NAME_ROLES))
    key_field = unused_name("key", fields) if has_names else "name"
    return [{key_field: key} | record for key, record in keyed_records]


def _transpose_columns(document: Record) -> list[Record]:
    columns = {
        field: list(values.values()) if isinstance(values, dict) else values
        for field, values in document.items()
        if isinstance(values, list | dict)
    }
    lengths = {field: len(values) for field, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"its columns must have one length, but have {lengths}")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _to_record(item: Any, embedding: str) -> Record:
    if item is None or item == []:  # no face; the other records may use another field name
        return {}
    return item if _is_record(item) else {embedding: item}


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and not _is_typed_array(value)


def _is_typed_array(value: Any) -> bool:
    """Whether `value` is `{"0": x, "1": y}`, as JavaScript serializes a Float32Array."""
    return (
        isinstance(value, dict)
        and "0" in value
        and _is_number(value["0"])
        and all(str(index) in value for index in range(len(value)))
    )


def _is_vector(value: Any) -> bool:
    return _is_typed_array(value) or (isinstance(value, list) and any(map(_is_number, value[:1])))


def _is_number(value: Any) -> bool:
    return isinstance(value, str | int | float) and bool(NUMBER.fullmatch(str(value)))


def _convert_typed_arrays(value: Any) -> Any:
    if _is_typed_array(value):
        return [value[str(index)] for index in range(len(value))]
    if isinstance(value, list) and not _is_vector(value):
        return [_convert_typed_arrays(item) for item in value]
    return value


def _format_cell(value: Any) -> str | None:
    return None if value is None else escape_surrogates(str(_convert_typed_arrays(value)))
