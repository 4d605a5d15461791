"""One budget of memory for what all of a lane's readers have in hand. What does not fit waits on disk.

How much a reader has in hand decides the order of rows, so it cannot shrink as datasets are added. Where it waits can.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tuning_data.errors import DataError

MEMORY_BYTES = 64 << 20


class Room:
    """A part of the budget, which is free again once this object is dropped."""


class Shelf:
    """Hands out room in memory while there is some, and keeps arrays on disk."""

    def __init__(self) -> None:
        self._used = 0
        self._dropped: list[tuple[int]] = []

    def room_for(self, size: int) -> Room | None:
        if self._used + size > MEMORY_BYTES:
            return None
        self._used += size
        weakref.finalize(room := Room(), self._free, size)
        return room

    def put(self, values: np.ndarray) -> "Shelved":
        with self._disk() as database:
            while self._dropped:
                database.execute("DELETE FROM arrays WHERE rowid = ?", self._dropped.pop())
            number = database.execute("INSERT INTO arrays VALUES (?)", [np.ascontiguousarray(values).data]).lastrowid
        shelved = Shelved(self, number, values.dtype)
        weakref.finalize(shelved, self._dropped.append, (number,))  # only noted, as a fork must not touch the file
        return shelved

    def read(self, number: int, start: int, stop: int | None) -> bytes:
        with self._disk() as database, database.blobopen("arrays", "content", number, readonly=True) as blob:
            return blob[start:stop]

    def _free(self, size: int) -> None:
        self._used -= size

    @contextmanager
    def _disk(self) -> Iterator[Any]:
        import sqlite3

        try:
            yield self._database
        except sqlite3.OperationalError as error:
            raise DataError(
                f"A stream of this many datasets needs a temporary file, which failed: {error}. "
                "Make room for it, or set TMPDIR."
            ) from error

    @cached_property
    def _database(self) -> Any:
        """SQLite's unnamed database is one file that reuses freed space, and that goes when the process is killed."""
        import sqlite3

        database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, database.close)
        database.executescript(
            "PRAGMA page_size = 65536; PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF;"
            "CREATE TABLE arrays (content BLOB)"
        )
        return database


class Shelved:
    """An array on disk, which is there for as long as this object."""

    def __init__(self, shelf: Shelf, number: int, dtype: np.dtype) -> None:
        self._shelf, self._number, self._dtype = shelf, number, dtype

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        size = self._dtype.itemsize
        return np.frombuffer(self._shelf.read(self._number, start * size, stop and stop * size), self._dtype)
