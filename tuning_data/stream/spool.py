"""Shuffling datasets that can be read only from their start: their rows are copied to a temporary file, in parts."""

import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from tuning_data.read.files import File
from tuning_data.read.shards import Codec, Part, Record, Shard
from tuning_data.store.disk import writing

if sys.platform != "win32":
    import fcntl

# These two decide the order of rows, which saved positions count on.
SPOOL_BYTES = 128 << 20  # for all of a recipe's datasets, since every start fills it anew
_PARTS_PER_SHARD = 16
_PREFIX = "tuning-data-spool-"


@dataclass
class _SpooledRows:
    """The codec of raw rows that `Spool` has pickled. It never reads a user's file."""

    codec: Codec
    stored_name = "SpooledRows"

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        return pickle.loads(payload)

    def parse(self, raw: Any) -> Record:
        return self.codec.parse(raw)


class Spool:
    """One stream's file. It is made at its first use, and removed once its parts are dropped."""

    def __init__(self) -> None:
        self.room = SPOOL_BYTES
        self._path: Path | None = None

    def add(self, shards: Iterable[Shard], files: list[File]) -> list[Part] | None:
        """Parts that hold the same rows, and open independently. None if there is no room for them."""
        parts, by_name = [], {file.name: file for file in files}
        with writing(Path(tempfile.gettempdir()), "TMPDIR"), (self._path or self._create()).open("ab") as copy:
            for shard in shards:
                self.room -= len(shard.payload)
                if self.room < 0 or shard.is_oversized:
                    return None
                step = max(-(-len(shard.rows) // _PARTS_PER_SHARD), 1)
                for first in range(0, len(shard.rows), step):
                    rows, first_row = shard.rows[first : first + step], shard.first_row and shard.first_row + first
                    empty = replace(shard, codec=_SpooledRows(shard.codec), payload=b"", first_row=first_row)
                    read = partial(self._read, copy.tell(), copy.write(pickle.dumps(rows)), empty)
                    parts.append(Part(shard.source, read, by_name.get(shard.source), rows=len(rows)))
        return parts

    def _read(self, start: int, size: int, empty: Shard) -> Iterator[Shard]:
        assert self._path is not None
        with self._path.open("rb") as copy:
            copy.seek(start)
            ready = [replace(empty, payload=copy.read(size))]
        yield ready.pop()

    def _create(self) -> Path:
        """A job that is killed leaves its file. The lock ends with the job, and so tells the next one to remove it."""
        for left in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
            with suppress(OSError), left.open("r+b") as file:
                if left.stat().st_size:  # an empty one may be about to be locked
                    _lock(file)
                    left.unlink()
        descriptor, name = tempfile.mkstemp(prefix=_PREFIX)
        self._path, file = Path(name), os.fdopen(descriptor, "r+b")
        weakref.finalize(self, _remove, file, self._path, os.getpid())
        with suppress(OSError):  # a disk without locks still serves
            _lock(file)
        return self._path


def _lock(file: IO[bytes]) -> None:
    if sys.platform != "win32":  # where a file that is open cannot be removed anyway
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(file: IO[bytes], path: Path, owner: int) -> None:
    file.close()
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
