"""A source is cut into parts, which open independently, and each part into shards, which are encoded and cached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol, TypeVar

from tuning_data.errors import DataError, TuningDataError
from tuning_data.hashing import digest
from tuning_data.read.files import File
from tuning_data.read.retries import describe
from tuning_data.store.origins import place

Record = dict[str, Any]
Item = TypeVar("Item")

# Where shards end is part of a stream's saved position. Other modules read this as `shards.SHARD_BYTES`.
SHARD_BYTES = 2 << 20
MAX_ROW_BYTES = 64 << 20
ENCODING_REMEDY = "Save the file as UTF-8, or set `encoding` (such as utf-16 or cp1252) for this dataset."


class Codec(Protocol):
    """How a payload holds rows. Splitting is cheap, so that a reader parses only the rows that it wants."""

    # It is in each shard's digest, and so in the fingerprint of saved streams. It must never change.
    stored_name: str

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        """Each raw row, with its line counted from the shard's first."""

    def parse(self, raw: Any) -> Record:
        """Raises `BadRow`."""


@dataclass
class Shard:
    """About `SHARD_BYTES` of a source's bytes, holding whole rows.

    `first_line` and `first_row` count from 1, and are None for a source without them. A shard that was reached by
    seeking has `seek` in place of `first_line`: its file, and the byte at which it starts.

    One that `is_oversized` stands in for a row over the limit, and is given before the rest of that row is read.
    """

    codec: Codec
    payload: bytes
    source: str
    first_line: int | None = None
    first_row: int | None = None
    seek: tuple[File, int] | None = None
    is_oversized: bool = False

    def digest(self) -> str:
        return digest(self.codec.stored_name, self.payload)

    @cached_property
    def rows(self) -> list[tuple[int, Any]]:
        return self.codec.split(self.payload)

    def count_first_line(self) -> int | None:
        """After seeking, this reads the file up to the shard."""
        return self.seek[0].lines_before(self.seek[1]) + 1 if self.seek else self.first_line

    def place(self, row: int, line: int) -> str:
        """Where a user finds the row that has this position and line within the shard."""
        first_line = self.count_first_line()
        return place(self.source, first_line and first_line + line, self.first_row and self.first_row + row)


@dataclass
class Part:
    """A run of shards that can be read without what precedes it: a range of a file, a row group, or a whole file.

    A stream leaves thousands of parts half read, so `read` must keep no reference to a shard that it has given. Where
    it holds megabytes all the same, but is short enough to be read again from its start, the part `is_heavy`.
    """

    source: str
    read: Callable[[], Iterator[Shard]]
    file: File | None = None
    is_heavy: bool = False
    rows: int | None = None  # where that is known without reading them

    def shards(self, skip: int = 0) -> Iterator[Shard]:
        with reading(self.source):
            yield from islice(self.read(), skip, None)
            if self.file:
                self.file.check()


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Turns what goes wrong into a `DataError` that names the source."""
    try:
        yield
    except Exception as error:  # each file system and decompressor has exceptions of its own
        if isinstance(error, TuningDataError):  # not a clause, which a reader closed at exit could not look up
            raise
        if isinstance(error, UnicodeError):
            raise DataError(f"{source} is not in the expected encoding: {error}. {ENCODING_REMEDY}") from None
        raise unreadable(source, error) from error


def hand_over(items: list[Item]) -> Iterator[Item]:
    """Empties the list as it goes, so that an item lives only as long as its taker keeps it."""
    while items:
        yield items.pop(0)


def unreadable(source: str, error: Exception) -> DataError:
    return DataError(
        f"Cannot read {source}: {describe(error)}. Check that it is complete and reachable, and that its extension "
        "matches its content."
    )
