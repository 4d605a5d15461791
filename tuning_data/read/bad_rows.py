"""What `on_bad_row` does with the rows that encoding rejected."""

from pathlib import Path

import msgspec

from tuning_data.errors import BadRow, DataError, printable
from tuning_data.read.shards import Shard
from tuning_data.report import BAD_ROW, BAD_ROWS_SHOWN, DatasetReport
from tuning_data.store.block import EncodedShard
from tuning_data.store.disk import write_whole, writing


class BadRows:
    """Raises at one dataset's first bad row. Under "skip" it counts them instead, and keeps them for a `file`."""

    def __init__(self, on_bad_row: str, file: Path | None = None) -> None:
        self._on_bad_row, self._file = on_bad_row, file
        self.count = 0
        self.messages: list[str] = []  # of the first few
        self._lines: list[bytes] = []
        self._is_written = False

    def check(self, shard: Shard, encoded: EncodedShard, rows: range) -> None:
        """`rows` are the shard's rows that were encoded and that count."""
        for rejection in encoded.rejections:
            if rejection.reason != BAD_ROW or rejection.row >= len(rows):
                continue
            row = rows[rejection.row]
            place = shard.place(row, int(encoded.row_lines[rejection.row]))
            message = printable(f"{place}: {rejection.message}")
            if self._on_bad_row == "error":
                raise DataError(f"{message} To go on without such rows, set `on_bad_row: skip`.")
            self.count += 1
            if len(self.messages) < BAD_ROWS_SHOWN:
                self.messages.append(message)
            if self._file:
                entry = {"place": place, "reason": rejection.message, "row": _as_written(shard, row)}
                self._lines.append(msgspec.json.encode(entry, enc_hook=str) + b"\n")

    def record(self, report: DatasetReport) -> None:
        """Write the rows met since the last call, and name them in the report."""
        if not (self._lines and self._file):
            return
        with writing(self._file.parent, "cache_dir"):
            if self._is_written:
                with self._file.open("ab") as file:
                    file.writelines(self._lines)
            else:
                write_whole(self._file, b"".join(self._lines))
        self._lines, self._is_written = [], True
        report.bad_rows, report.rejected_file = list(self.messages), str(self._file)


def _as_written(shard: Shard, row: int) -> object:
    raw = shard.rows[row][1]
    if isinstance(raw, bytes | str):
        return raw.decode(errors="backslashreplace") if isinstance(raw, bytes) else raw
    try:
        return msgspec.Raw(msgspec.json.encode(shard.codec.parse(raw), enc_hook=str))
    except (BadRow, ValueError, TypeError, RecursionError):
        return ascii(raw)
