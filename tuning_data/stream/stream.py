"""`Stream`: the one way in which rows leave a stream, for a dataset, a trainer and a plain loop alike."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tuning_data.forks import use_one_thread_in_dataloader_worker
from tuning_data.store.rows import as_dicts, with_seq_lengths
from tuning_data.stream.buffers import LiveBuffers, SavedBuffers
from tuning_data.stream.lanes import Lane
from tuning_data.stream.position import EDITION, POSITION_VERSION, BufferStart, Hardware, Position
from tuning_data.stream.progress import ProgressFiles

_GATHERED_ROWS = 64


class StreamedRow(NamedTuple):
    """A row's columns, and where its lane is once it has been served."""

    columns: dict[str, Any]
    lane: int
    buffer: BufferStart
    served: int


@dataclass
class Stream:
    """Serves each lane's buffers one after another. `recipe` and `encoding` are the digests that a position holds."""

    buffers: LiveBuffers | SavedBuffers
    has_noise: bool
    recipe: str
    encoding: str = ""
    progress: ProgressFiles = field(default_factory=ProgressFiles)

    def start(self, hardware: Hardware, epoch: int = 0, edition: int = EDITION) -> Position:
        return Position(POSITION_VERSION, self.recipe, hardware, epoch, encoding=self.encoding, edition=edition)

    def read(
        self, asked: Lane, position: Position, *, endless: bool, arrays: bool, adds_seq_lengths: bool = False
    ) -> Iterator[StreamedRow]:
        """A lane's rows after the position: to the end of the pass, or pass after pass.

        With `arrays`, tokens stay in NumPy. `adds_seq_lengths` gives unpacked rows that column too.
        """
        use_one_thread_in_dataloader_worker()
        lane = position.lane_in_turn(asked)
        saved = position.of_lane(lane)
        before = saved.buffer.rows
        for number, buffer in enumerate(self.buffers.of_lane(lane, saved.buffer.state, position.edition)):
            start = BufferStart(before, buffer.state)
            self.progress.write(lane, start, buffer.reports, is_first=number == 0)
            for first in range(max(saved.rows - before, 0), len(buffer.order), _GATHERED_ROWS):
                assert buffer.rows is not None
                rows = with_seq_lengths(buffer.rows) if adds_seq_lengths else buffer.rows
                gathered = as_dicts(
                    rows, buffer.order[first : first + _GATHERED_ROWS], rows.schema.names, arrays=arrays
                )
                for at, columns in enumerate(gathered, before + first):
                    if self.has_noise:
                        columns["noise_key"] = (lane.epoch << 32) ^ (at * lane.count + lane.index)
                    yield StreamedRow(columns, lane.index, start, at + 1)
            before += len(buffer.order)
            if buffer.ends_pass and not endless:
                return
