"""Lanes run in workers, and ahead of training. Through small files, the training process learns how far they are."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from tuning_data.report import DatasetReport
from tuning_data.store.disk import TemporaryFolder
from tuning_data.stream.lanes import Lane
from tuning_data.stream.position import BufferStart


class _Entry(msgspec.Struct):
    buffer: BufferStart
    reports: dict[str, DatasetReport]


class ProgressFiles:
    """A temporary file for each lane, to which it adds a line whenever it begins a buffer."""

    def __init__(self) -> None:
        self._owner = TemporaryFolder()
        self._folder = self._owner.path

    def clear(self) -> None:
        for file in self._folder.iterdir():
            file.unlink(missing_ok=True)

    def write(self, lane: Lane, buffer: BufferStart, reports: dict[str, DatasetReport], *, is_first: bool) -> None:
        self._folder.mkdir(exist_ok=True)
        with self._file(lane).open("wb" if is_first else "ab") as file:
            file.write(msgspec.json.encode(_Entry(buffer, reports)) + b"\n")

    def lanes(self) -> list[Lane]:
        """Those of the latest way of splitting the stream."""
        files = sorted(self._folder.iterdir(), key=lambda file: file.stat().st_mtime_ns)
        lanes = [Lane(*map(int, file.name.split("-"))) for file in files]
        return [lane for lane in lanes if lane.count == lanes[-1].count]

    def buffer_holding(self, lane: Lane, row: int) -> BufferStart | None:
        return next((entry.buffer for entry in self._latest_first(lane) if entry.buffer.rows <= row), None)

    def reports(self) -> dict[str, DatasetReport]:
        """By dataset, summed over the lanes."""
        totals: dict[str, DatasetReport] = {}
        for lane in self.lanes():
            for name, report in next(self._latest_first(lane), _Entry(BufferStart(), {})).reports.items():
                totals.setdefault(name, DatasetReport()).add(report)
        return totals

    def _file(self, lane: Lane) -> Path:
        return self._folder / f"{lane.index}-{lane.count}"

    def _latest_first(self, lane: Lane) -> Iterator[_Entry]:
        whole_lines = self._file(lane).read_bytes().split(b"\n")[:-1]
        return (msgspec.json.decode(line, type=_Entry) for line in reversed(whole_lines))
