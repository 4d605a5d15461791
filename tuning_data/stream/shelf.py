"""One budget of memory for what all the readers of a worker's lanes have in hand. The rest waits on disk.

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
HEAVY_READERS = 32  # at up to some 5 MB each


class Room:
    """A part of a budget, which is free again once this object is dropped."""


class Budget:
    """Hands out room until there is none. Readers take turns, so to evict one for another would gain nothing."""

    def __init__(self, size: int) -> None:
        self._left = size

    def room_for(self, size: int) -> Room | None:
        if size > self._left:
            return None
        self._add(-size)
        weakref.finalize(room := Room(), self._add, size)
        return room

    def _add(self, size: int) -> None:
        self._left += size


class Shelf:
    """A worker's budgets, and the arrays that it keeps on disk."""

    def __init__(self) -> None:
        self.memory, self.heavy_readers = Budget(MEMORY_BYTES), Budget(HEAVY_READERS)
        self._dropped: list[tuple[int]] = []

    def put(self, values: np.ndarray) -> "Shelved":
        with self._disk() as database:
            while self._dropped:
                database.execute("DELETE FROM arrays WHERE rowid = ?", self._dropped.pop())
            number = database.execute("INSERT INTO arrays VALUES (?)", [np.ascontiguousarray(values).data]).lastrowid
        shelved = Shelved(self, number, values.dtype)
        weakref.finalize(shelved, self._dropped.append, (number,))  # only noted, as a fork must not touch the file
        return shelved

    def read(self, number: int, start: int, stop: int) -> bytes:
        with self._disk() as database, database.blobopen("arrays", "content", number, readonly=True) as blob:
            return blob[start:stop]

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

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self._dtype.itemsize
        return np.frombuffer(self._shelf.read(self._number, start * size, stop * size), self._dtype)
