"""What `on_bad_row` does with the rows that encoding rejected, and the file that lists them and the contaminated."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from tuning_data.errors import BadRow, DataError, printable
from tuning_data.read.shards import Codec
from tuning_data.report import BAD_ROW, BAD_ROWS_SHOWN, DatasetReport
from tuning_data.store.block import EncodedShard, RowFlag
from tuning_data.store.disk import written_whole
from tuning_data.store.origins import place_among
from tuning_data.store.token_store import ShardHandle, TokenStore

logger = logging.getLogger(__name__)

# From a source row's position among those that were encoded, and its line within the shard, to where a user finds it.
Place = Callable[[int, int], str]


class _Entry(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A line of the file. An encoded shard keeps it without its `place`, as it does not know where it lies."""

    place: str = ""
    reason: str
    benchmark: str = ""  # the place of the row that is quoted
    quote: str = ""
    row: msgspec.Raw


def rejected_entry(reason: str, codec: Codec, raw: object, benchmark: str = "", quote: str = "") -> bytes:
    """With the row as it was written, so that its source need not be read again to show it."""
    reason, row = reason.encode(errors="backslashreplace").decode(), msgspec.Raw(_as_written(codec, raw))
    return msgspec.json.encode(_Entry(reason=reason, benchmark=benchmark, quote=quote, row=row))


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
    """Some `rows` of one shard, which are either bad or contaminated."""

    shard: ShardHandle
    place: Place
    rows: np.ndarray
    are_bad: bool

    def entries(self, limit: int | None = None) -> Iterator[_Entry]:
        encoded, rows = self.shard.open(), self.rows[:limit]
        if self.are_bad:
            stored, owners = encoded.bad_rows, encoded.rejections[BAD_ROW]
        else:
            stored, owners = encoded.quotes, np.flatnonzero(encoded.row_flags & RowFlag.QUOTES_A_BENCHMARK)
        table = np.stack([np.searchsorted(owners, rows), encoded.sources_of(rows), encoded.row_lines[rows]], axis=1)
        for number, source, line in table.tolist():
            entry = msgspec.json.decode(stored[number].data, type=_Entry)
            entry.place = self.place(source, line)
            yield entry


class BadRows:
    """Raises at one dataset's first bad row. Under "skip" it counts them instead, and writes them to a `file`.

    Contaminated rows go there too. Until then they stay in their shards, as there may be gigabytes of them.
    """

    def __init__(self, on_bad_row: str, file: Path | None = None) -> None:
        self.skips, self._file = on_bad_row == "skip", file
        self.count = 0
        self.messages: list[str] = []  # of the first few
        self._unwritten: list[_Found] = []
        self._is_written = False

    def check(self, shard: ShardHandle, place: Place, rows: int | None = None) -> None:
        """Only the first `rows` count."""
        encoded = shard.open()
        if not (count := count_bad_rows(encoded, rows)):
            return
        found = _Found(shard, place, encoded.rejections[BAD_ROW][:count], are_bad=True)
        for entry in found.entries(BAD_ROWS_SHOWN - len(self.messages)):
            message = printable(f"{entry.place}: {entry.reason}")
            if not self.skips:
                would_leave_none = 1 < count == len(encoded.row_lines)
                remedy = "" if would_leave_none else " To go on without such rows, set `on_bad_row: skip`."
                raise DataError(message + remedy)
            self.messages.append(message)
        self.count += count
        if self._file:
            self._unwritten.append(found)

    def add_contaminated(self, store: TokenStore, rows_by_shard: dict[int, np.ndarray]) -> None:
        for index, rows in rows_by_shard.items() if self._file else ():
            shard, starts = store.placed(index)
            self._unwritten.append(_Found(shard, partial(place_among, starts), rows, are_bad=False))

    def record(self, report: DatasetReport) -> None:
        """Write the rows met since the last call, and name them in the report."""
        if self.messages:
            report.bad_rows = list(self.messages)
        if not (self._unwritten and self._file):
            return
        try:
            with self._file.open("ab") if self._is_written else written_whole(self._file) as file:
                for found in self._unwritten:
                    file.writelines(msgspec.json.encode(entry) + b"\n" for entry in found.entries())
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
