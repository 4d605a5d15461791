"""A source is cut into parts, which open independently, and each part into shards, which are encoded and cached."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import msgspec

from tuning_data.errors import DataError, TuningDataError
from tuning_data.hashing import digest
from tuning_data.read.files import File
from tuning_data.read.retries import describe
from tuning_data.store.origins import place

Record = dict[str, Any]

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
    """

    codec: Codec
    payload: bytes
    source: str
    first_line: int | None = None
    first_row: int | None = None
    seek: tuple[File, int] | None = None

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
    """A run of shards that can be read without what precedes it: a range of a file, a row group, or a whole file."""

    source: str
    read: Callable[[], Iterator[Shard]]
    file: File | None = None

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
    except TuningDataError:
        raise
    except UnicodeError as error:
        raise DataError(f"{source} is not in the expected encoding: {error}. {ENCODING_REMEDY}") from None
    except Exception as error:  # each file system and decompressor has exceptions of its own
        raise unreadable(source, error) from error


def leading_shards(parts: Iterable[Part], rows: int | None) -> Iterator[tuple[Shard, int | None]]:
    """The shards that hold the first `rows` rows, each with how many rows are still wanted."""
    for part in parts:
        for shard in part.shards():
            yield shard, rows
            if rows is not None and (rows := rows - len(shard.rows)) <= 0:
                return


def unreadable(source: str, error: Exception) -> DataError:
    return DataError(
        f"Cannot read {source}: {describe(error)}. Check that it is whole, reachable and what its name says."
    )


def too_large(place: str) -> DataError:
    return DataError(
        f"{place}: a row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. "
        "Split it, or look for a missing line break, quote or bracket."
    )


def gather_shards(
    codec: Codec, source: str, rows: Iterable[tuple[int, Any, int]], *, number_rows: bool = False
) -> Iterator[Shard]:
    """Group `(line, raw row, size)` into shards whose payload `unpack_rows` reads."""
    rows = iter(rows)
    first_row = 1
    while True:
        batch: list[tuple[int, Any]] = []
        size = 0
        for line, raw, row_size in rows:
            if row_size > MAX_ROW_BYTES:
                raise too_large(f"{source}:{line}")
            batch.append((line, raw))
            size += row_size
            if size >= SHARD_BYTES:
                break
        if not batch:
            return
        first_line = batch[0][0]
        payload = msgspec.msgpack.encode([(line - first_line, raw) for line, raw in batch])
        yield Shard(codec, payload, source, first_line, first_row if number_rows else None)
        first_row += len(batch)


def unpack_rows(payload: bytes) -> list[tuple[int, Any]]:
    return msgspec.msgpack.decode(payload, type=list[tuple[int, Any]])
