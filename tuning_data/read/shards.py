"""A source is cut into parts, which open independently, and each part into shards, which are encoded and cached."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

import msgspec

from tuning_data.errors import DataError, TuningDataError
from tuning_data.hashing import digest
from tuning_data.read.files import File

logger = logging.getLogger(__name__)

Record = dict[str, Any]

SHARD_BYTES = 2 << 20
MAX_ROW_BYTES = 64 << 20
RETRY_SECONDS = (0.5, 1, 2, 4)
ENCODING_REMEDY = "Save the file as UTF-8, or set `encoding` (such as utf-16 or cp1252) for this dataset."


class Codec(Protocol):
    """How a payload holds rows. Splitting is cheap, so that a reader parses only the rows that it wants."""

    def split(self, payload: bytes) -> list[tuple[int, Any]]:
        """Each raw row, with its line counted from the shard's first."""

    def parse(self, raw: Any) -> Record:
        """Raises `BadRow`."""


@dataclass
class Shard:
    codec: Codec
    payload: bytes
    source: str
    first_line: int | None = None
    first_row: int | None = None
    seek: tuple[File, int] | None = None

    def digest(self) -> str:
        return digest(type(self.codec).__name__, self.payload)

    @cached_property
    def rows(self) -> list[tuple[int, Any]]:
        return self.codec.split(self.payload)

    def place(self, row: int, line: int) -> str:
        """Where a user finds the row that has this position and line within the shard."""
        first_line = self.seek[0].lines_before(self.seek[1]) + 1 if self.seek else self.first_line
        place = self.source if first_line is None else f"{self.source}:{first_line + line}"
        return place if self.first_row is None else f"{place}, row {self.first_row + row}"


@dataclass
class Part:
    source: str
    read: Callable[[], Iterator[Shard]]
    file: File | None = None

    def shards(self, skip: int = 0) -> Iterator[Shard]:
        """Read the part. A remote one that breaks off is opened again, and goes on after the last whole shard."""
        waits = list(RETRY_SECONDS) if self.file and not self.file.is_local else []
        while True:
            try:
                for shard in islice(self.read(), skip, None):
                    yield shard
                    skip += 1
                return
            except TuningDataError:
                raise
            except UnicodeError as error:
                raise DataError(f"{self.source} is not in the expected encoding: {error}. {ENCODING_REMEDY}") from None
            except Exception as error:  # each file system and decompressor has exceptions of its own
                if not waits:
                    raise unreadable(self.source, error) from error
                logger.warning("Reading %s failed (%r); trying again in %s s.", self.source, error, waits[0])
                time.sleep(waits.pop(0))


def unreadable(source: str, error: Exception) -> DataError:
    cause = f"{type(error).__name__}: {error}".rstrip(". ")
    return DataError(f"Cannot read {source}: {cause}. Check that it is whole, reachable and what its name says.")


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
