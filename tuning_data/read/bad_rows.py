"""What `on_bad_row` does with the rows that encoding rejected."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from tuning_data.errors import BadRow, DataError, printable
from tuning_data.read.shards import Codec
from tuning_data.report import BAD_ROW, BAD_ROWS_SHOWN, DatasetReport
from tuning_data.store.block import EncodedShard
from tuning_data.store.disk import written_whole
from tuning_data.store.token_store import ShardHandle

logger = logging.getLogger(__name__)

# From a source row's position among those that were encoded, and its line within the shard, to where a user finds it.
Place = Callable[[int, int], str]


class _Entry(msgspec.Struct, array_like=True):
    """What an encoded shard keeps of a bad row."""

    message: str
    row: msgspec.Raw


def bad_row_entry(message: str, codec: Codec, raw: object) -> bytes:
    """With the row as it was written, so that its source need not be read again to show it."""
    message = message.encode(errors="backslashreplace").decode()
    return msgspec.json.encode(_Entry(message, msgspec.Raw(_as_written(codec, raw))))


def _as_written(codec: Codec, raw: object) -> bytes:
    if isinstance(raw, bytes | str):
        return msgspec.json.encode(raw.decode(errors="backslashreplace") if isinstance(raw, bytes) else raw)
    with suppress(BadRow, ValueError, TypeError, RecursionError):
        return msgspec.json.encode(codec.parse(raw), enc_hook=str)
    with suppress(ValueError, RecursionError):  # as for a number of thousands of digits
        return msgspec.json.encode(ascii(raw))
    return b"null"


def count_bad_rows(encoded: EncodedShard, rows: int | None = None) -> int:
    """Among those from the first `rows` source rows."""
    return bisect_left(encoded.rejections.get(BAD_ROW, ()), encoded.rows_from(rows))


class _Found(NamedTuple):
    shard: ShardHandle
    place: Place
    bad_rows: int

    def entries(self, limit: int | None = None) -> Iterator[tuple[str, _Entry]]:
        encoded = self.shard.open()
        rows = encoded.rejections[BAD_ROW][: self.bad_rows][:limit]
        for number, (source, line) in enumerate(
            zip(encoded.sources_of(rows).tolist(), encoded.row_lines[rows].tolist())
        ):
            yield self.place(source, line), msgspec.json.decode(encoded.bad_rows[number].data, type=_Entry)


class BadRows:
    """Raises at one dataset's first bad row. Under "skip" it counts them instead, and writes them to a `file`.

    Until then they stay in their shards, as there may be gigabytes of them.
    """

    def __init__(self, on_bad_row: str, file: Path | None = None) -> None:
        self.skips, self._file = on_bad_row == "skip", file
        self.count = 0
        self.messages: list[str] = []  # of the first few
        self._unwritten: list[_Found] = []
        self._is_written = False

    def check(self, shard: ShardHandle, place: Place, rows: int | None = None) -> None:
        """Only the first `rows` count."""
        found = _Found(shard, place, count_bad_rows(shard.open(), rows))
        if not found.bad_rows:
            return
        for where, entry in found.entries(BAD_ROWS_SHOWN - len(self.messages)):
            message = printable(f"{where}: {entry.message}")
            if not self.skips:
                raise DataError(f"{message} To go on without such rows, set `on_bad_row: skip`.")
            self.messages.append(message)
        self.count += found.bad_rows
        if self._file:
            self._unwritten.append(found)

    def record(self, report: DatasetReport) -> None:
        """Write the rows met since the last call, and name them in the report."""
        if self.messages:
            report.bad_rows = list(self.messages)
        if not (self._unwritten and self._file):
            return
        try:
            with self._file.open("ab") if self._is_written else written_whole(self._file) as file:
                for where, entry in (each for found in self._unwritten for each in found.entries()):
                    file.write(msgspec.json.encode({"place": where, "reason": entry.message, "row": entry.row}) + b"\n")
        except OSError as error:  # a cache that can only be read still serves
            logger.warning(
                "Cannot write the skipped rows to %s (%s), so the report shows only the first few. "
                "To have them all, set `cache_dir` to a place with room.",
                self._file,
                error.strerror,
            )
            self._file = None
        self._unwritten, self._is_written = [], True
        report.rejected_file = str(self._file) if self._file else None
