"""`Stream`: the one way in which rows leave a stream, for a dataset, a trainer and a plain loop alike."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from tuning_data.forks import use_one_thread_in_dataloader_worker
from tuning_data.ranks import is_main_process
from tuning_data.store.origin_column import with_origins
from tuning_data.store.rows import Rows, as_dicts, with_seq_lengths
from tuning_data.stream.buffers import Buffer, LiveBuffers
from tuning_data.stream.lane_rows import LaneRows, Row
from tuning_data.stream.lanes import Lane, Turns, Worker
from tuning_data.stream.position import EDITION, BufferStart, Mark, Position, Rules
from tuning_data.stream.position_v1 import Version1
from tuning_data.stream.progress import ProgressFiles
from tuning_data.stream.saved_buffers import SavedBuffers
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

    def start(self, token_batches: TokenBatches | None = None, edition: int = EDITION) -> Position:
        """An earlier `edition` is for a run that resumes by skipping rows, and so has to make them as it did."""
        rules = replace(self.beginning.rules, token_batches=token_batches, edition=edition)
        rules.weights = self.version_1.weights if edition < 4 else rules.weights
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
        adds_origins: bool = False,
    ) -> Iterator[Batch]:
        """Until all the worker's lanes have ended a pass, or pass after pass.

        With `arrays`, tokens stay in NumPy. `adds_seq_lengths` gives unpacked rows that column too, and
        `adds_origins` gives every row its origins.
        """
        use_one_thread_in_dataloader_worker()
        turns = position.turns(worker.count, batch_size)
        indices = turns.lanes_of(worker, position.served, batch_size)
        if worker.index == 0 and not turns.are_apart(worker.count, position.served, batch_size):
            _warn_of_shared_lanes(turns, len(indices), worker.count, batch_size)
        marks = {
            Lane(index, turns.lanes, worker.epoch, turns.stride): position.marks.get(index, Mark()) for index in indices
        }
        states = {lane: mark.buffer.state for lane, mark in marks.items()}
        lanes = {}
        for (lane, mark), buffers in zip(marks.items(), self.buffers.of_lanes(states, position.rules, worker.index)):
            gather = partial(self._gather, lane, arrays, adds_seq_lengths, adds_origins)
            noted = self._noted(buffers, worker, lane, position.rules, mark.buffer.rows, endless)
            lanes[lane.index] = LaneRows(noted, mark, gather)
        for start in count(position.served + worker.index * batch_size, worker.count * batch_size):
            batch = Batch([], {})
            for index, first, stop in turns.rows_in(start, start + batch_size):
                if rows := lanes[index].take(first, stop):
                    batch.rows.extend(rows)
                    batch.lanes[index] = lanes[index]
            if not batch.rows and all(lane.is_over for lane in lanes.values()):
                return
            yield batch

    def _noted(
        self, buffers: Iterator[Buffer], worker: Worker, lane: Lane, rules: Rules, rows: int, endless: bool
    ) -> Iterator[tuple[BufferStart, Buffer]]:
        """Each buffer with its start, which the training process is told of. `rows` came before the first."""
        for number in count():
            buffer = next(buffers)
            start, ends_pass = BufferStart(rows, buffer.state), buffer.ends_pass
            self.progress.write(worker, lane, rules, start, buffer.counts, is_first=number == 0)
            rows += len(buffer.order)
            yield start, buffer
            del buffer
            if ends_pass and not endless:
                return

    def _gather(
        self,
        lane: Lane,
        arrays: bool,
        adds_seq_lengths: bool,
        adds_origins: bool,
        rows: Rows,
        indices: np.ndarray,
        first: int,
    ) -> list[Row]:
        rows = with_seq_lengths(rows) if adds_seq_lengths else rows
        rows = with_origins(rows) if adds_origins else rows
        gathered = as_dicts(rows, indices, rows.schema.names, arrays=arrays)
        if self.has_noise:
            for number, row in enumerate(gathered, first):
                row["noise_key"] = (lane.epoch << 32) ^ (number * lane.count + lane.index)
        return gathered


def _warn_of_shared_lanes(turns: Turns, own: int, workers: int, batch_size: int) -> None:
    if turns.lanes % workers:
        cause = f"they cannot be divided evenly among the {workers} DataLoader workers of all ranks"
    elif batch_size != turns.stride:
        cause = f"batches have {batch_size} rows, where they had {turns.stride} when the run first started"
    else:
        cause = "it goes on from the middle of a lane's turn, after a run with another batch size"
    if is_main_process():
        logger.warning(
            "The stream has %s lanes (independent readers), and %s. The rows stay the same, but some are tokenized "
            "more than once: this worker runs %s of the lanes.",
            *(turns.lanes, cause, own),
        )
