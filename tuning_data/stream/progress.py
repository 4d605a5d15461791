"""Lanes run in workers, and ahead of training. Through small files, the training process learns how far they are."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from tuning_data.hashing import digest
from tuning_data.store.disk import TemporaryFolder
from tuning_data.stream.buffers import Counts
from tuning_data.stream.lanes import Lane, Turns, Worker
from tuning_data.stream.position import BufferStart, Mark, Position, Rules


class _Entry(msgspec.Struct):
    buffer: BufferStart
    counts: dict[str, Counts]


class _Name(NamedTuple):
    """Of a file: which worker runs which lane, and in which `order`."""

    worker: int
    workers: int
    lane: int
    lanes: int
    order: int


class ProgressFiles:
    """A temporary file for each lane of each worker, which gains a line whenever that begins a buffer."""

    def __init__(self) -> None:
        self._owner = TemporaryFolder()
        self._folder = self._owner.path

    def clear(self) -> None:
        for name in self._names():
            self._file(name).unlink(missing_ok=True)

    def write(
        self, worker: Worker, lane: Lane, rules: Rules, start: BufferStart, counts: dict[str, Counts], *, is_first: bool
    ) -> None:
        self._folder.mkdir(exist_ok=True)
        name = _Name(worker.index, worker.count, lane.index, lane.count, _order(rules, lane.count, lane.epoch))
        with self._file(name).open("wb" if is_first else "ab") as file:
            file.write(msgspec.json.encode(_Entry(start, counts)) + b"\n")

    def marks(self, position: Position, turns: Turns) -> Iterator[tuple[int, Mark]]:
        """For each lane that runs here, the latest buffer from which it can go on at this position."""
        order = _order(position.rules, turns.lanes, position.epoch)
        for name in self._names():
            rows = turns.rows_before(position.served, name.lane)
            buffers = (entry.buffer for entry in self._latest_first(name) if entry.buffer.rows <= rows)
            if name.order == order and (buffer := next(buffers, None)):
                yield name.lane, Mark(buffer, rows)

    def counts(self) -> dict[str, Counts]:
        """By dataset, summed over the lanes of the latest way of splitting the stream."""
        names = sorted(self._names(), key=lambda name: self._file(name).stat().st_mtime_ns)
        names = sorted(name for name in names if (name.workers, name.order) == (names[-1].workers, names[-1].order))
        latest = [(name.lane, entry) for name in names if (entry := next(self._latest_first(name), None))]
        sums: dict[str, Counts] = {}
        for entry in dict(sorted(latest, key=lambda each: each[1].buffer.rows)).values():
            for dataset, counts in entry.counts.items():
                if sums.setdefault(dataset, counts) is not counts:
                    sums[dataset].add(counts)
        return sums

    def _names(self) -> list[_Name]:
        return [_Name(*map(int, file.name.split("-"))) for file in self._folder.glob("*")]

    def _file(self, name: _Name) -> Path:
        return self._folder / "-".join(map(str, name))

    def _latest_first(self, name: _Name) -> Iterator[_Entry]:
        whole_lines = self._file(name).read_bytes().split(b"\n")[:-1]
        return (msgspec.json.decode(line, type=_Entry) for line in reversed(whole_lines))


def _order(rules: Rules, lanes: int, epoch: int) -> int:
    """A number for all that decides a lane's buffers. The same stream may be read in another order meanwhile."""
    return int(digest(rules, lanes, epoch)[:12], 16)
