"""The finished rows of an unfinished run, kept in SQLite so that they survive any interruption."""

import json
import math
import os
import shutil
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...core.errors import InputError
from ...core.files import SCRATCH_PREFIX

COMMIT_SECONDS = 1.0  # the most that kill -9 can lose, beside the batches under way
# Rounding moves a fingerprint by less. Even a lightly tuned copy of a model must not pass.
FINGERPRINT_ROUNDING = 1e-4


@dataclass(frozen=True)
class Setup:
    """Everything besides the photo that an embedding depends on."""

    settings: dict[str, Any]
    fingerprint: list[float]

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def matches(self, saved: str) -> bool:
        """Whether rows made under the `to_json()` of another setup are as good as ours."""
        ours, theirs = (Setup(**json.loads(text)) for text in (self.to_json(), saved))
        alike = ours.settings == theirs.settings
        return alike and math.dist(ours.fingerprint, theirs.fingerprint) <= FINGERPRINT_ROUNDING


class Row(NamedTuple):
    """A photo's result as bytes, and the reason if it failed."""

    name: str
    digest: bytes
    record: bytes
    failure: str | None


class Journal:
    """The rows of one setup. Those of others stay, so that a mistyped option loses no work."""

    def __init__(self, database: sqlite3.Connection, setup: Setup) -> None:
        self._database = database
        database.executescript("""
            PRAGMA page_size = 16384;
            PRAGMA locking_mode = EXCLUSIVE;
            BEGIN EXCLUSIVE;
            CREATE TABLE IF NOT EXISTS setups (json);
            CREATE TABLE IF NOT EXISTS rows (
                setup, name, digest, failure, embedding, PRIMARY KEY (setup, name)
            );
        """)
        known = database.execute("SELECT rowid, json FROM setups").fetchall()
        self._setup = (
            next((number for number, saved in known if setup.matches(saved)), None)
            or database.execute("INSERT INTO setups VALUES (?)", [setup.to_json()]).lastrowid
        )
        self.commit()

    def get(self, name: str) -> Row | None:
        found = self._database.execute(
            "SELECT digest, embedding, failure FROM rows WHERE setup = ? AND name = ?",
            (self._setup, os.fsencode(name)),
        ).fetchone()
        return Row(name, *found) if found else None

    def rows(self, names: Iterable[str]) -> Iterator[Row]:
        return filter(None, map(self.get, names))

    def add(self, rows: Iterable[Row]) -> None:
        """Add or replace rows: all of them, or none if `rows` raises."""
        if not self._database.in_transaction:
            self._database.execute("BEGIN")
        self._database.execute("SAVEPOINT adding")
        try:
            self._database.executemany(
                "REPLACE INTO rows VALUES (?, ?, ?, ?, ?)",
                (
                    (self._setup, os.fsencode(row.name), row.digest, row.failure, row.record)
                    for row in rows
                ),
            )
        except BaseException:
            if self._database.in_transaction:  # on a full disk SQLite has rolled back already
                self._database.execute("ROLLBACK TO adding")
            raise
        if time.monotonic() - self._committed >= COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        self._database.commit()
        self._committed = time.monotonic()


@contextmanager
def open_journal(folder: Path, setup: Setup) -> Iterator[Journal]:
    """Open the journal in `folder`. It is kept if the block raises, and deleted if it ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(folder / "journal.sqlite", timeout=2)) as database:
            journal = Journal(database, setup)
            for leftover in folder.glob(f"{SCRATCH_PREFIX}*"):  # of a run killed while writing
                shutil.rmtree(leftover)
            try:
                yield journal
            finally:
                with suppress(sqlite3.Error):
                    journal.commit()
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"another run is working on this output, in {folder}") from error
        raise OSError(f"cannot write in {folder}: {error}") from error
    except sqlite3.DatabaseError as error:
        raise InputError(f"{folder} is damaged ({error}). Delete it to start afresh.") from error
    for file in folder.glob("journal.sqlite*"):
        file.unlink()
    with suppress(OSError):  # it holds something that is not ours
        folder.rmdir()
