"""Every rank and DataLoader worker is a lane, with its own share of a stream and its own position in it."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from tuning_data.report import DatasetReport

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Lane(NamedTuple):
    """`variant` stands for the epoch, and picks another order."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    variant: int = 0


class Mark(msgspec.Struct):
    """A window's start: how many rows its lane had given by then, and the state that makes the window again."""

    rows: Count = 0
    state: Any = None


class _Entry(msgspec.Struct):
    mark: Mark
    reports: dict[str, DatasetReport]


class Journal:
    """Lanes run in workers, and ahead of training. Through these files the training process learns of their marks."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="tuning-data-stream-"))
        weakref.finalize(self, _remove_if_owner, self._folder, os.getpid())

    def clear(self) -> None:
        for file in self._folder.iterdir():
            file.unlink(missing_ok=True)

    def write(self, lane: Lane, mark: Mark, reports: dict[str, DatasetReport], *, is_first: bool) -> None:
        self._folder.mkdir(exist_ok=True)
        with (self._folder / f"{lane.index}-{lane.count}").open("wb" if is_first else "ab") as file:
            file.write(msgspec.json.encode(_Entry(mark, reports)) + b"\n")

    def lanes(self) -> list[Lane]:
        """Those of the latest way of splitting the stream."""
        files = sorted(self._folder.iterdir(), key=lambda file: file.stat().st_mtime_ns)
        lanes = [Lane(*map(int, file.name.split("-"))) for file in files]
        return [lane for lane in lanes if lane.count == lanes[-1].count]

    def mark_before(self, lane: Lane, rows: int) -> Mark | None:
        return next((entry.mark for entry in self._latest_first(lane) if entry.mark.rows <= rows), None)

    def reports(self) -> dict[str, DatasetReport]:
        totals: dict[str, DatasetReport] = {}
        for lane in self.lanes():
            for name, report in next(self._latest_first(lane), _Entry(Mark(), {})).reports.items():
                totals.setdefault(name, DatasetReport()).add(report)
        return totals

    def _latest_first(self, lane: Lane) -> Iterator[_Entry]:
        file = self._folder / f"{lane.index}-{lane.count}"
        whole_lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
        return (msgspec.json.decode(line, type=_Entry) for line in reversed(whole_lines))


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
