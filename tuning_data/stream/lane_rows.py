"""One lane's rows by their numbers, for a worker that goes forward through them and may pass some over."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tuning_data.store.rows import Rows
from tuning_data.stream.buffers import Buffer
from tuning_data.stream.position import BufferStart, Mark

_GATHERED_ROWS = 64

Row = dict[str, Any]
# From some of a buffer's rows, and the lane's number for the first of them, to what is served.
Gather = Callable[[Rows, np.ndarray, int], list[Row]]


class LaneRows:
    """Goes on from a `mark`, and makes no buffer before a row of it is asked for. `buffers` come with their starts."""

    def __init__(self, buffers: Iterator[tuple[BufferStart, Buffer]], mark: Mark, gather: Gather) -> None:
        self._buffers, self._gather = buffers, gather
        self._start, self._served = mark.buffer, mark.rows
        self._buffer: Buffer | None = None
        self._gathered: list[Row] = []
        self._first_gathered = 0
        self.is_over = False

    @property
    def mark(self) -> Mark:
        """Just after the last row that was taken."""
        return Mark(self._start, self._served)

    def take(self, start: int, stop: int) -> list[Row]:
        """It leaves out rows that were served before the mark, and rows past the last buffer."""
        rows: list[Row] = []
        start = max(start, self._served)
        while start < stop and (start < self._first_gathered + len(self._gathered) or self._gather_from(start)):
            more = self._gathered[start - self._first_gathered : stop - self._first_gathered]
            rows += more
            self._served = start = start + len(more)
        return rows

    def _gather_from(self, row: int) -> bool:
        while not self._buffer or row >= self._start.rows + len(self._buffer.order):
            self._buffer, self._gathered = None, []  # so that two buffers are never in memory at once
            self._start, self._buffer = next(self._buffers, (self._start, None))
            if not self._buffer:
                self.is_over = True
                return False
        first, buffer = row - self._start.rows, self._buffer
        assert buffer.rows is not None
        self._gathered = self._gather(buffer.rows, buffer.order[first : first + _GATHERED_ROWS], row)
        self._first_gathered = row
        return True
