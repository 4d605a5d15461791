"""A `datasets.IterableDataset` whose every rank and DataLoader worker is a lane with its own share and position."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Protocol

import msgspec
import numpy as np
from datasets import IterableDataset
from datasets.iterable_dataset import _BaseExamplesIterable

from tuning_data.errors import DataError
from tuning_data.plan.sample import generator
from tuning_data.report import DatasetReport
from tuning_data.serve.rows import Rows, as_dicts, sealed

_GATHERED_ROWS = 64
_SPLITTABLE = 720720  # any number of lanes will do; this many is a multiple of the usual ones


Count = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


class Lane(NamedTuple):
    """`variant` stands for the epoch, and picks another order."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    variant: int = 0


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


@dataclass
class Stream:
    source: Windows
    fingerprint: str
    keys_noise: bool
    seals: bool = False
    journal: Journal = field(default_factory=Journal)

    def rows(
        self, lane: Lane, start: Mark, given: int, *, endless: bool, arrays: bool
    ) -> Iterator[tuple[dict[str, Any], Mark]]:
        """A lane's rows after the first `given`, each with the mark of its window."""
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

    def dataset(self) -> IterableDataset:
        """One pass."""
        return IterableDataset(_Examples(_OnePass(self), Lane(), _SPLITTABLE))


class Reader(Protocol):
    def read(self, lane: Lane) -> Iterator[dict[str, Any]]: ...


@dataclass
class _OnePass:
    stream: Stream

    def read(self, lane: Lane) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self.stream.rows(lane, Mark(), 0, endless=False, arrays=False))


def endless_dataset(reader: Reader, *, splittable: bool) -> IterableDataset:
    return IterableDataset(_Examples(reader, Lane(), _SPLITTABLE if splittable else 1))


class _Examples(_BaseExamplesIterable):
    """`datasets` and Accelerate split a stream by asking this for a share, which `from_generator` would hide."""

    sleep_on_threads_shutdown = False

    def __init__(self, reader: Reader, lane: Lane, shards: int) -> None:
        super().__init__()
        self._reader, self._lane, self._shards = reader, lane, shards

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        state: dict[str, Any] = self._state_dict or {"rows": 0}
        for number, row in enumerate(self._reader.read(self._lane)):
            if number >= state["rows"]:
                state["rows"] += 1
                yield number, row

    @property
    def num_shards(self) -> int:
        return self._shards

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Examples":
        if self._shards == 1:
            return self
        lane = self._lane._replace(
            index=self._lane.index + self._lane.count * index, count=self._lane.count * num_shards
        )
        return _Examples(self._reader, lane, self._shards)

    def split_shard_indices_by_worker(self, num_shards: int, index: int, contiguous: bool = True) -> list[int]:
        return [index] if index < self._shards else []

    def reshard_data_sources(self) -> "_Examples":
        return self

    def shuffle_data_sources(self, generator: np.random.Generator) -> "_Examples":
        variant = int(np.random.default_rng(generator.bit_generator.state["state"]["state"]).integers(2**30))
        return _Examples(self._reader, self._lane._replace(variant=self._lane.variant ^ variant), self._shards)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"rows": 0, "type": "tuning_data"}
        return self._state_dict
