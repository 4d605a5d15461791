"""A row's identity: the dataset, file and line that it was read from.

Nothing is stored for each token. A shard knows where it starts, and its rows know their lines within it.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tuning_data.store.ragged import Ragged

# `file` is a position in a list of `SourceFile`s. `line` and `row` count from 1, and are 0 where the file has none.
# `line` counts from byte `offset`. That is 0 except in a stream, which starts anywhere without reading what precedes.
ORIGIN = np.dtype([("file", "i4"), ("offset", "i8"), ("line", "i8"), ("row", "i8"), ("tokens", "i4")])


class SourceFile(NamedTuple):
    """For rows that were passed from Python, `path` is the dataset's name too."""

    dataset: str
    path: str


class ShardStart(NamedTuple):
    """Where a shard's first line and first encoded row lie. A stream may encode only every `row_step`-th row.

    Shards that were encoded as one each have a start, and `from_row` is the position of their first row in the whole.
    """

    file: SourceFile
    line: int | None = None
    row: int | None = None
    offset: int = 0
    row_step: int = 1
    from_row: int = 0


@dataclass(frozen=True)
class Origins:
    """For each training row, an `ORIGIN` for each of its pieces: one for a plain row, and several for a pack."""

    files: Sequence[SourceFile]
    pieces: Ragged

    def take(self, rows: np.ndarray) -> "Origins":
        return Origins(self.files, self.pieces.take(rows))

    def places(self, row: int) -> list[str]:
        """Such as `chats.jsonl:12`."""
        return [
            place(self.files[file].path, line, number, offset)
            for file, offset, line, number, _ in self.pieces[row].tolist()
        ]


def place_among(starts: Sequence[ShardStart], row: int, line: int) -> str:
    """Of the source row that has this position, and this line within its shard."""
    start = starts[bisect_right(starts, row, key=lambda each: each.from_row) - 1]
    number = start.row and start.row + (row - start.from_row) * start.row_step
    return place(start.file.path, start.line and start.line + line, number, start.offset)


def place(path: str, line: int | None, row: int | None, offset: int = 0) -> str:
    """Where a user finds a row, as messages write it."""
    where = f"{path}, line {line} from byte {offset}" if offset else f"{path}:{line}" if line else path
    return f"{where}, row {row}" if row else where
