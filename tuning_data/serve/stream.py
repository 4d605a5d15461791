"""A stream: windows of rows, which each lane makes and serves one after another."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tuning_data.errors import DataError
from tuning_data.forks import use_one_thread_in_dataloader_worker
from tuning_data.plan.sample import generator
from tuning_data.report import DatasetReport
from tuning_data.serve.lanes import Journal, Lane, Mark
from tuning_data.serve.rows import Rows, as_dicts, sealed

_GATHERED_ROWS = 64


@dataclass
class Window:
    rows: Rows | None
    order: np.ndarray
    state: Any  # JSON from which this window is made again
    ends_pass: bool
    reports: dict[str, DatasetReport] = field(default_factory=dict)


class Windows(Protocol):
    def windows(self, lane: Lane, saved: Any) -> Iterator[Window]:
        """Pass after pass, without end."""

    def with_buffer(self, rows: int) -> "Windows": ...


@dataclass
class StoredWindows:
    """A stream over finished rows, which are shuffled as a whole."""

    rows: Rows
    seed: int

    def with_buffer(self, rows: int) -> "StoredWindows":
        return self

    def windows(self, lane: Lane, saved: Any) -> Iterator[Window]:
        if not isinstance(saved, int | None):
            raise DataError("The stream's saved position is not of a `tokenized_path`. Resume with the same recipe.")
        count, passes = len(self.rows.lengths), saved or 0
        while True:
            order = generator(self.seed, "pass", lane.variant, passes).permutation(count)
            yield Window(self.rows, order[(lane.index - passes * count) % lane.count :: lane.count], passes, True)
            passes += 1


@dataclass
class Stream:
    source: Windows
    fingerprint: str
    keys_noise: bool
    encoding: str = ""
    seals: bool = False
    journal: Journal = field(default_factory=Journal)

    def rows(
        self, lane: Lane, start: Mark, given: int, *, endless: bool, arrays: bool
    ) -> Iterator[tuple[dict[str, Any], Mark]]:
        """A lane's rows after the first `given`, each with the mark of its window."""
        use_one_thread_in_dataloader_worker()
        position = start.rows
        for number, window in enumerate(self.source.windows(lane, start.state)):
            mark = Mark(position, window.state)
            self.journal.write(lane, mark, window.reports, is_first=number == 0)
            for first in range(max(given - position, 0), len(window.order), _GATHERED_ROWS):
                assert window.rows is not None
                rows = sealed(window.rows) if self.seals else window.rows
                gathered = as_dicts(
                    rows, window.order[first : first + _GATHERED_ROWS], list(rows.features), arrays=arrays
                )
                for at, row in enumerate(gathered, position + first):
                    if self.keys_noise:
                        row["noise_key"] = (lane.variant << 32) ^ (at * lane.count + lane.index)
                    yield row, mark
            position += len(window.order)
            if window.ends_pass and not endless:
                return
