"""A lane's buffers: `buffer_size` examples are mixed, shuffled and packed by the code that plans indexed data.

Nothing carries from one buffer to the next but the readers' states, so a saved position is a few hundred bytes.
"""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import msgspec
import numpy as np

from tuning_data.errors import DataError
from tuning_data.plan.ledger import RowLedger
from tuning_data.plan.mix import Mix
from tuning_data.plan.phases import Phase
from tuning_data.plan.planner import RowPlanner
from tuning_data.plan.run import plan_buffer
from tuning_data.plan.seeds import generator
from tuning_data.ranks import is_main_process
from tuning_data.report import SLOW_ROWS_WARNED, DatasetReport, Report
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import HeldShard, PlacedShard, TokenStore
from tuning_data.stream.dataset_reader import DatasetReader, ReaderState, StreamedDataset
from tuning_data.stream.in_hand import Chunk
from tuning_data.stream.lane_mix import LaneMix
from tuning_data.stream.lanes import Lane
from tuning_data.stream.phases import LanePhases, PhaseCounts, PhaseState
from tuning_data.stream.position import Mark, Rules
from tuning_data.stream.shelf import Shelf
from tuning_data.tasks.task import Task
from tuning_data.tasks.token_batches import in_token_batches

logger = logging.getLogger(__name__)

# For each reader, the examples that a buffer has taken from each of its chunks.
_Taken = dict[DatasetReader, dict[Chunk, list[np.ndarray]]]


class Counts(msgspec.Struct):
    """What a lane has made of one dataset so far."""

    report: DatasetReport
    training_rows: int  # in its buffers, before packing. The report counts rows that are only read ahead too
    phases: PhaseCounts = msgspec.field(default_factory=PhaseCounts)

    def add(self, other: "Counts") -> None:
        self.report.add(other.report)
        self.training_rows += other.training_rows
        self.phases = self.phases.plus(other.phases)


@dataclass
class Buffer:
    """Rows, and the order in which to serve them."""

    rows: Rows | None
    order: np.ndarray
    state: Any  # JSON from which this buffer is made again
    ends_pass: bool
    counts: dict[str, Counts] = field(default_factory=dict)


class _LaneState(msgspec.Struct):
    readers: list[ReaderState] = msgspec.field(name="feeds")
    buffers: int = msgspec.field(default=0, name="windows")
    phases: PhaseState | msgspec.UnsetType = msgspec.UNSET


@dataclass
class LiveBuffers:
    """Buffers that are read from the datasets' sources as they are needed."""

    task: Task
    planner: RowPlanner
    mix: Mix
    datasets: list[StreamedDataset]
    phases: list[Phase]

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # spawned workers need handlers that are lambdas or closures too

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def with_size(self, rows: int) -> "LiveBuffers":
        config = self.planner.config.model_copy(update={"buffer_size": rows})
        return replace(self, planner=replace(self.planner, config=config))

    def of_lanes(self, states: dict[Lane, Any], rules: Rules, worker: int) -> list[Iterator[Buffer]]:
        """For each of a worker's lanes, pass after pass without end, from the buffer that has that `state`."""
        datasets = [
            replace(
                _as_in_edition(dataset, rules.edition),
                seed_name=name,
                rejected_file=dataset.rejected_file.with_suffix(f".{worker}.jsonl"),
            )
            for dataset, name in zip(self.datasets, rules.seed_names)
        ]
        own = replace(self, mix=replace(self.mix, weights=rules.weights), datasets=datasets)
        shelf, warned = Shelf(), set[object]()
        return [own._of_lane(lane, saved, rules, shelf, warned) for lane, saved in states.items()]

    def has_served_last_phase(self, mark: Mark) -> bool:
        """Any of it."""
        state, last = self._restored(mark.buffer.state).phases, len(self.phases) - 1
        assert state
        return state.has_begun(last) or (state.phase == last and mark.rows > mark.buffer.rows)

    def _of_lane(self, lane: Lane, saved: Any, rules: Rules, shelf: Shelf, warned: set[object]) -> Iterator[Buffer]:
        state = _LaneState([ReaderState() for _ in self.datasets]) if saved is None else self._restored(saved)
        readers = [
            DatasetReader(dataset, self.planner, self.mix, lane, own, shelf)
            for dataset, own in zip(self.datasets, state.readers)
        ]
        mixing: LanePhases | LaneMix = LaneMix(self.mix, readers)
        if self.phases:
            mixing = LanePhases(self.phases, lane, readers, state.phases or None, warned)
            state.phases = mixing.state
        while True:
            yield self._next_buffer(lane, state, readers, mixing, rules, warned)

    def _next_buffer(
        self,
        lane: Lane,
        state: _LaneState,
        readers: list[DatasetReader],
        mixing: LanePhases | LaneMix,
        rules: Rules,
        warned: set[object],
    ) -> Buffer:
        before = msgspec.to_builtins(state)
        taken = _taken(readers, mixing.next_examples(self.planner.config.buffer_size))
        rng = generator(self.planner.config.seed, "window", lane.seed_text, state.buffers)
        rows = grouped(self._planned(taken, rng), rules) if taken else None
        size = len(rows.lengths) if rows else 0
        order = rng.permutation(size) if rules.token_batches else np.arange(size)  # batches come sorted by length
        state.buffers += 1
        counts = {str(each.config.name): Counts(each.state.report, each.state.training_rows) for each in readers}
        for own, account in zip(counts.values(), state.phases.accounts if state.phases else ()):
            own.phases = account.counts
        _warn_of_new_losses({name: own.report for name, own in counts.items()}, warned)
        return Buffer(rows, order, before, mixing.ends_pass, counts)

    def _restored(self, saved: Any) -> _LaneState:
        try:
            state = msgspec.convert(saved, _LaneState)
        except (ValueError, OverflowError) as error:
            raise DataError(
                f"The stream's saved position is damaged: {error}. Resume from another checkpoint."
            ) from None
        pairs = zip(state.readers, self.datasets)
        is_outside = any(part >= len(each.spool or each.parts) for own, each in pairs for part, _, _ in own.cursor.open)
        fits_phases = (
            state.phases.fits(self.phases) if state.phases and self.phases else not (state.phases or self.phases)
        )
        if is_outside or not fits_phases or len(state.readers) != len(self.datasets):
            raise DataError(
                "The stream's saved position lies outside this data. Resume with the data that it was saved for."
            )
        return state

    def _planned(self, taken: _Taken, rng: np.random.Generator) -> Rows:
        sides = self.task.encoder.sequences_per_example
        chunks: list[PlacedShard] = [
            (HeldShard(chunk.holding(np.concatenate(parts), sides)), *chunk.starts)
            for own in taken.values()
            for chunk, parts in own.items()
        ]
        store = TokenStore(chunks, sides)
        by_dataset, first = [], 0
        for reader, own in taken.items():
            shards = range(first, first := first + len(own))
            bases = store.first_examples[shards] - store.first_examples[shards.start]
            examples = np.concatenate([part + base for base, parts in zip(bases, own.values()) for part in parts])
            by_dataset.append((RowLedger(reader.config, store, shards), examples, reader.state.report))
        capacity = max(dataset.config.max_length for dataset in self.datasets)
        plan, training_rows = plan_buffer(self.planner, by_dataset, capacity, rng)
        for reader, rows in zip(taken, training_rows):
            reader.state.training_rows += rows
        return self.task.rows(store, plan)


def _taken(readers: list[DatasetReader], wanted: Iterator[tuple[DatasetReader, int]]) -> _Taken:
    taken: _Taken = {reader: {} for reader in readers}
    for reader, count in wanted:
        chunk, examples = reader.take(count)
        taken[reader].setdefault(chunk, []).append(examples)
    return {reader: chunks for reader, chunks in taken.items() if chunks}


def grouped(rows: Rows, rules: Rules) -> Rows:
    """With `batch_tokens`, each row that is served is a whole batch."""
    return in_token_batches(rows, rules.token_batches) if rules.token_batches and len(rows.lengths) else rows


def _as_in_edition(dataset: StreamedDataset, edition: int) -> StreamedDataset:
    config = dataset.config
    if edition < 4:
        dataset = replace(dataset, spool=None, size_unit=None)
    if edition < 3:
        examples = copy.copy(dataset.encoder.examples)
        examples.merges_rows = False
        dataset = replace(dataset, encoder=replace(dataset.encoder, examples=examples))
    if edition > 1 or not (config.subsample and config.subsample_by == "rows"):
        return dataset
    if is_main_process():
        logger.warning(
            "Dataset %r goes on being subsampled by documents, as the release that began this run ignored "
            "`subsample_by: rows` in a stream.",
            config.name,
        )
    return replace(dataset, config=config.model_copy(update={"subsample_by": "documents"}))


def _warn_of_new_losses(reports: dict[str, DatasetReport], warned: set[object]) -> None:
    kinds = {(name, kind) for name, own in reports.items() for kind in (*own.dropped, *own.notes)}
    kinds |= {(name, kind) for name, own in reports.items() for kind in own.slow_paths_of_note(SLOW_ROWS_WARNED)}
    kinds |= {(name, "cut") for name, own in reports.items() if own.rows_cut}
    if kinds - warned:
        warned |= kinds
        Report(reports).warn_of_losses()
