"""`Stream`: the one way in which rows leave a stream, for a dataset, a trainer and a plain loop alike."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from tuning_data.forks import use_one_thread_in_dataloader_worker
from tuning_data.ranks import is_main_process
from tuning_data.store.rows import Rows, as_dicts, with_seq_lengths
from tuning_data.stream.buffers import Buffer, LiveBuffers, SavedBuffers
from tuning_data.stream.lane_rows import LaneRows, Row
from tuning_data.stream.lanes import Lane, Turns, Worker
from tuning_data.stream.position import BufferStart, Mark, Position
from tuning_data.stream.position_v1 import Version1
from tuning_data.stream.progress import ProgressFiles
from tuning_data.tasks.token_batches import TokenBatches

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    """The rows in one run of slots, and the lanes that they came from. Past a lane's end, its slots are empty."""

    rows: list[Row]
    lanes: dict[int, LaneRows]

    @property
    def marks(self) -> dict[int, Mark]:
        """They hold until the next batch is asked for."""
        return {index: lane.mark for index, lane in self.lanes.items()}


@dataclass
class Stream:
    """Serves one worker's batches from any position. `beginning` is that of a first start, and is never changed."""

    buffers: LiveBuffers | SavedBuffers
    has_noise: bool
    beginning: Position
    version_1: Version1
    progress: ProgressFiles = field(default_factory=ProgressFiles)

    def start(self, token_batches: TokenBatches | None = None) -> Position:
        rules = replace(self.beginning.rules, token_batches=token_batches)
        return replace(self.beginning.start_of(0), rules=rules)

    def sample(self, rows: int) -> Buffer:
        """A first buffer of about so many rows, for a quick look."""
        return next(self.buffers.with_size(rows).of_lanes({Lane(): None}, self.beginning.rules, 0)[0])

    def batches(
        self,
        worker: Worker,
        position: Position,
        batch_size: int,
        *,
        endless: bool,
        arrays: bool,
        adds_seq_lengths: bool = False,
    ) -> Iterator[Batch]:
        """Until all the worker's lanes have ended a pass, or pass after pass.

        With `arrays`, tokens stay in NumPy. `adds_seq_lengths` gives unpacked rows that column too.
        """
        use_one_thread_in_dataloader_worker()
        turns = position.turns(worker.count, batch_size)
        indices = turns.lanes_of(worker, position.served, batch_size)
        if worker.index == 0 and not turns.are_apart(worker.count, position.served, batch_size):
            _warn_of_shared_lanes(turns, len(indices), worker.count)
        marks = {Lane(index, turns.lanes, worker.epoch): position.marks.get(index, Mark()) for index in indices}
        states = {lane: mark.buffer.state for lane, mark in marks.items()}
        lanes = {}
        for (lane, mark), buffers in zip(marks.items(), self.buffers.of_lanes(states, position.rules, worker.index)):
            gather = partial(self._gather, lane, arrays, adds_seq_lengths)
            lanes[lane.index] = LaneRows(self._noted(buffers, worker, lane, mark.buffer.rows, endless), mark, gather)
        for start in count(position.served + worker.index * batch_size, worker.count * batch_size):
            batch = Batch([], {})
            for index, first, stop in turns.rows_in(start, start + batch_size):
                if rows := lanes[index].take(first, stop):
                    batch.rows.extend(rows)
                    batch.lanes[index] = lanes[index]
            if not batch.rows and all(lane.is_over for lane in lanes.values()):
                return
            yield batch

    def rows(self, worker: Worker, position: Position, batch_size: int, **options: Any) -> Iterator[Row]:
        """For a DataLoader that makes the batches itself."""
        return (row for batch in self.batches(worker, position, batch_size, **options) for row in batch.rows)

    def _noted(
        self, buffers: Iterator[Buffer], worker: Worker, lane: Lane, rows: int, endless: bool
    ) -> Iterator[tuple[BufferStart, Buffer]]:
        """Each buffer with its start, which the training process is told of. `rows` came before the first."""
        for number in count():
            buffer = next(buffers)
            start, ends_pass = BufferStart(rows, buffer.state), buffer.ends_pass
            self.progress.write(worker, lane, start, buffer.counts, is_first=number == 0)
            rows += len(buffer.order)
            yield start, buffer
            del buffer
            if ends_pass and not endless:
                return

    def _gather(
        self, lane: Lane, arrays: bool, adds_seq_lengths: bool, rows: Rows, indices: np.ndarray, first: int
    ) -> list[Row]:
        rows = with_seq_lengths(rows) if adds_seq_lengths else rows
        gathered = as_dicts(rows, indices, rows.schema.names, arrays=arrays)
        for number, row in enumerate(gathered, first) if self.has_noise else ():
            row["noise_key"] = (lane.epoch << 32) ^ (number * lane.count + lane.index)
        return gathered


def _warn_of_shared_lanes(turns: Turns, own: int, workers: int) -> None:
    if is_main_process():
        logger.warning(
            "The stream has %s lanes with turns of %s rows, which do not divide among these %s ranks and workers. "
            "The rows stay the same, but some are tokenized more than once: this worker runs %s of the lanes. "
            "To avoid that, keep the batch size at %s, and let ranks times workers divide %s.",
            *(turns.lanes, turns.stride, workers, own, turns.stride, turns.lanes),
        )
