"""Lanes run in workers, and ahead of training. Through small files, the training process learns how far they are."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from tuning_data.report import DatasetReport
from tuning_data.store.disk import TemporaryFolder
from tuning_data.stream.buffers import Counts
from tuning_data.stream.lanes import Lane, Turns, Worker
from tuning_data.stream.position import BufferStart, Mark


class _Entry(msgspec.Struct):
    buffer: BufferStart
    counts: dict[str, Counts]


class _Name(NamedTuple):
    """Of a file: who runs which lane."""

    worker: int
    workers: int
    lane: int
    lanes: int


class ProgressFiles:
    """A temporary file for each lane of each worker, which gains a line whenever that begins a buffer."""

    def __init__(self) -> None:
        self._owner = TemporaryFolder()
        self._folder = self._owner.path

    def clear(self) -> None:
        for name in self._names():
            self._file(name).unlink(missing_ok=True)

    def write(
        self, worker: Worker, lane: Lane, buffer: BufferStart, counts: dict[str, Counts], *, is_first: bool
    ) -> None:
        self._folder.mkdir(exist_ok=True)
        name = _Name(worker.index, worker.count, lane.index, lane.count)
        with self._file(name).open("wb" if is_first else "ab") as file:
            file.write(msgspec.json.encode(_Entry(buffer, counts)) + b"\n")

    def workers(self) -> int:
        """Among how many the stream has been split, on all replicas."""
        return max((name.workers for name in self._names()), default=1)

    def marks(self, turns: Turns, served: int) -> dict[int, Mark]:
        """For the lanes that run here, the latest buffers from which they can go on once so many slots are served."""
        found: list[tuple[int, Mark]] = []
        for name in self._names():
            rows = turns.rows_before(served, name.lane)
            buffers = (entry.buffer for entry in self._latest_first(name) if entry.buffer.rows <= rows)
            if name.lanes == turns.lanes and (buffer := next(buffers, None)):
                found.append((name.lane, Mark(buffer, rows)))
        return dict(sorted(found, key=lambda each: each[1].buffer.rows))

    def counts(self) -> tuple[dict[str, DatasetReport], Counter[str]]:
        """Each dataset's report and training rows, summed over the lanes of the latest way of splitting the stream."""
        names = sorted(self._names(), key=lambda name: self._file(name).stat().st_mtime_ns)
        names = sorted(name for name in names if (name.workers, name.lanes) == (names[-1].workers, names[-1].lanes))
        latest = [(name.lane, entry) for name in names if (entry := next(self._latest_first(name), None))]
        reports: dict[str, DatasetReport] = {}
        rows: Counter[str] = Counter()
        for entry in dict(sorted(latest, key=lambda each: each[1].buffer.rows)).values():
            for dataset, counts in entry.counts.items():
                reports.setdefault(dataset, DatasetReport()).add(counts.report)
                rows[dataset] += counts.training_rows
        return reports, rows

    def _names(self) -> list[_Name]:
        return [_Name(*map(int, file.name.split("-"))) for file in self._folder.glob("*")]

    def _file(self, name: _Name) -> Path:
        return self._folder / "-".join(map(str, name))

    def _latest_first(self, name: _Name) -> Iterator[_Entry]:
        whole_lines = self._file(name).read_bytes().split(b"\n")[:-1]
        return (msgspec.json.decode(line, type=_Entry) for line in reversed(whole_lines))
