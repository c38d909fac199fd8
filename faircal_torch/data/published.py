"""The pair lists of published data sets, each turned into the plain pair table."""

import re
from dataclasses import replace
from pathlib import Path

import polars as pl

from ..core.errors import InputError
from .columns import read_whole_numbers
from .delimited import PHOTO_EXTENSION, first_lines, no_header, split_fields
from .fork_safety import check_fork_safety
from .insightface_bin import read_bin
from .table_reading import read_table
from .tables import Table

PAIR_COLUMNS = ("image1", "image2")
TEMPLATE_COLUMNS = ("template1", "template2")
RFW_FILE = re.compile(r"(African|Asian|Caucasian|Indian)_pairs\.txt(\.gz)?", re.IGNORECASE)
N_BLOCKS = 10  # every set here that has folds has ten

# Re-saved lists have other separators, and quotes. No name in these sets has either.
AS_SPACES = bytes.maketrans(b',;|"\t', b"     ")
NUMBER = r"\d+(\.0+)?"
PHOTO = rf"\S+{PHOTO_EXTENSION}"
PERSON = rf"(?!{PHOTO} )\S*[^\d\s.]\S*"


def read_published_file(path: Path, rfw_folds: int) -> Table | None:
    """RFW's or insightface's list, which are known by their file names; else None."""
    if path.is_dir() or RFW_FILE.fullmatch(path.name):
        return _read_rfw(path, rfw_folds)
    return _read_insightface(path) if path.suffix.lower() == ".bin" else None


def read_published_text(path: Path, text: bytes) -> Table | None:
    """LFW's, CALFW's, CPLFW's or IJB's list, which are known by their lines; else None."""
    if (start := _first_row(text, r"\d+ \d+ [01]", r"\d+( \d+)*")) is not None:
        return replace(split_fields(path, text, [*TEMPLATE_COLUMNS, "same"], start), dataset="ijb")
    head = text[:100_000].translate(AS_SPACES)
    if _first_lfw_row(head) is not None:
        return _read_lfw(path, text)
    if (start := _first_row(head, rf"\S+\.[A-Za-z]+ {NUMBER}", f"{PHOTO}( .*)?")) is not None:
        return _read_two_line_pairs(
            split_fields(path, text.translate(AS_SPACES), ["image", "label"], start)
        )
    return None


def _first_row(text: bytes, row: str, faulty_row: str) -> int | None:
    """The number of title lines above the rows, if most of the lines below them are a `row`."""
    lines = [" ".join(line.split()) for line in first_lines(text)]
    start = next(
        (n for n, line in enumerate(lines) if re.fullmatch(f"{row}|{faulty_row}", line)), 0
    )
    # Not all, so that the set's own reader reports a faulty line.
    fits = [bool(re.fullmatch(row, line)) for line in lines[start:] if line]
    return start if 2 * sum(fits) > len(fits) else None


def _first_lfw_row(text: bytes) -> int | None:
    faulty = rf"{PERSON} \d{{1,3}}( \S+){{,2}}|\S+[_.]\S+( \S+)* \d{{1,3}}( \S+)*"
    return _first_row(text, rf"{PERSON} {NUMBER}( \S+)? {NUMBER}", faulty)


def _read_lfw(path: Path, text: bytes) -> Table:
    text = text.translate(AS_SPACES)
    if (start := _first_lfw_row(text)) is None:
        raise no_header(path, text, PAIR_COLUMNS)
    table = split_fields(path, text, ["person", "photo", "third", "fourth"], start)
    above = (line.split() for line in first_lines(text)[:start])
    counts = next((c for c in above if len(c) in (1, 2) and "".join(c).isdecimal()), None)

    same = pl.col("fourth").is_null()
    frame = table.frame.cast(pl.String).select(
        id1="person",
        id2=pl.when(same).then("person").otherwise("third"),
        photo1="photo",
        photo2=pl.when(same).then("third").otherwise("fourth"),
        same=same.cast(pl.Int8),
    )
    table = replace(table, frame=frame)
    for side in "12":
        person = frame[f"id{side}"]
        number = read_whole_numbers(table, f"photo{side}").cast(pl.String).str.zfill(4)
        image = person + "/" + person + "_" + number + ".jpg"
        frame = frame.with_columns(image.alias(f"image{side}"))
    frame = frame.select(*PAIR_COLUMNS, "same", "id1", "id2")

    if counts:
        n_folds, half_fold = map(int, ["1", *counts][-2:])
        if len(frame) != 2 * n_folds * half_fold:
            raise InputError(
                f"{path}: the line above the pairs promises {2 * n_folds * half_fold:,} pairs, but "
                f"{len(frame):,} follow. If the file was shortened on purpose, delete that line."
            )
        if len(counts) == 2:
            frame = frame.with_columns(fold=pl.int_range(pl.len()) // (2 * half_fold) + 1)
    else:
        # A block ends where its impostor lines give way to genuine ones.
        block = (frame["same"].diff().fill_null(0) > 0).cum_sum() + 1
        if block[-1] == N_BLOCKS:
            frame = frame.with_columns(fold=block.cast(pl.Int64))
    return replace(table, frame=frame, dataset="lfw")


def _read_rfw(path: Path, n_folds: int) -> Table:
    if n_folds not in (5, N_BLOCKS):
        raise InputError(f"RFW has 5 or {N_BLOCKS} folds, not {n_folds}")
    files: dict[str, Path] = {}
    for file in sorted(path.rglob("*_pairs.txt*")) if path.is_dir() else [path]:
        if match := RFW_FILE.fullmatch(file.name):
            first = files.setdefault(match[1].capitalize(), file)
            if first != file:
                raise InputError(f"{path} holds both {first} and {file}. Name RFW's txts folder.")
    if not files:
        raise InputError(f"{path} is a folder, but holds no RFW list such as African_pairs.txt")

    frames, lines = [], []
    for race, file in files.items():
        table = read_table(file, PAIR_COLUMNS, _read_lfw)
        # Some identity codes occur under two races, for different people.
        frame = table.frame.cast({pl.Categorical: pl.String}).with_columns(
            *((f"{race}/" + pl.col(name)).alias(name) for name in (*PAIR_COLUMNS, "id1", "id2")),
            group=pl.lit(race),
        )
        if "fold" in table:
            frame = frame.with_columns((pl.col("fold") - 1) // (N_BLOCKS // n_folds) + 1)
        elif path.is_dir():
            raise InputError(
                f"{file} does not hold RFW's {N_BLOCKS} blocks of genuine and then impostor pairs"
            )
        frames.append(frame)
        lines.append(table.lines.cast(pl.String) + (f" of {file.name}" if path.is_dir() else ""))
    return Table(path, pl.concat(frames), pl.concat(lines), dataset="rfw")


def _read_two_line_pairs(table: Table) -> Table:
    path = table.path
    if len(table.frame) % 2:
        raise InputError(f"{path}, line {table.lines[-1]}: the last pair lacks its second line")
    genuine = read_whole_numbers(table, "label") != 0
    first, second = (table.column("image").cast(pl.String)[side::2] for side in (0, 1))
    frame = pl.DataFrame({"image1": first, "image2": second, "same": genuine[::2].cast(pl.Int8)})
    dataset = "cplfw" if "cplfw" in path.name.lower() else "calfw"
    table = Table(path, frame, table.lines[::2], dataset=dataset)
    table.refuse(
        genuine[::2] != genuine[1::2],
        lambda _: "one line of this pair says genuine and the other impostor",
    )
    stems = pl.col(PAIR_COLUMNS).str.extract(r"^(.+)_\d+\.\w+$")
    people = frame.select(stems).rename({"image1": "id1", "image2": "id2"})
    if not any(column.has_nulls() for column in people):
        frame = frame.hstack(people)
    if all(count % N_BLOCKS == 0 for count in frame["same"].unique_counts()):
        frame = frame.with_columns(fold=_contiguous_folds().over("same"))
    return replace(table, frame=frame)


def _read_insightface(path: Path) -> Table:
    check_fork_safety()
    images, same = read_bin(path)
    names = list(images)
    frame = pl.DataFrame({"image1": names[::2], "image2": names[1::2], "same": same})
    frame = frame.with_columns(pl.col("same").cast(pl.Int8), fold=_contiguous_folds())
    return Table(path, frame, pl.int_range(1, len(frame) + 1, eager=True), "pair", "insightface")


def _contiguous_folds() -> pl.Expr:
    return pl.int_range(pl.len()) * N_BLOCKS // pl.len() + 1
