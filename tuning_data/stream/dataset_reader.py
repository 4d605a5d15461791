"""Reading one dataset for one lane, a chunk of rows at a time, from a state that can be saved."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.indexed.bundles import FEW_FILES
from tuning_data.plan.held_out import HeldOut
from tuning_data.plan.ledger import RowLedger, nothing_left
from tuning_data.plan.mix import Mix
from tuning_data.plan.planner import RowPlanner
from tuning_data.plan.seeds import generator
from tuning_data.plan.select import Selector, draw
from tuning_data.read import shards
from tuning_data.read.bad_rows import BadRows, count_bad_rows
from tuning_data.read.shards import Part, Shard
from tuning_data.report import CONTAMINATED, NOT_DRAWN, DatasetReport
from tuning_data.store.block import EncodedShard
from tuning_data.store.origins import ShardStart, SourceFile, place_among
from tuning_data.store.token_store import HeldShard, TokenStore
from tuning_data.stream.first_look import SizeUnit
from tuning_data.stream.in_hand import Chunk, OpenPart
from tuning_data.stream.lanes import Lane
from tuning_data.stream.position import Count
from tuning_data.stream.shelf import Shelf
from tuning_data.tasks.shard_encoder import ShardEncoder

# These three decide the order of rows, which saved positions count on.
_OPEN_PARTS = 8
_MAX_CHUNK_ROWS = 2048
_PARTS_PER_GROUP = 64  # lanes read different parts only where each gets so many that their shares are about equal

_EMPTY_CYCLES = 64


@dataclass
class StreamedDataset:
    """One dataset of a stream, as all the lanes of one worker know it. `number` is its place in the mix."""

    number: int
    config: DatasetConfig
    encoder: ShardEncoder
    parts: list[Part]
    rejected_file: Path
    held_out: HeldOut
    spool: list[Part] | None = None
    size_unit: SizeUnit | None = None  # set if its cost in the mix is how much of it has been read
    seed_name: str = ""

    def __post_init__(self) -> None:
        if self.encoder.benchmarks:  # or each worker would, in every epoch
            self.encoder.benchmarks.warm_up()

    @cached_property
    def bad_rows(self) -> BadRows:
        return BadRows(self.config.on_bad_row, self.rejected_file)


class Cursor(msgspec.Struct):
    """A place in one reading of a dataset. `cycle` counts the readings before it."""

    cycle: Count = 0
    next_part: Count = 0
    open: list[tuple[Count, Count, Count]] = []  # of each open part: its number, and its next shard and row
    dealt: Count = 0  # rows so far, to all the lanes that share these parts


class ReaderState(msgspec.Struct):
    """All that a `DatasetReader` needs to go on. It is stored in positions, so its fields keep their names."""

    cursor: Cursor = msgspec.field(default_factory=Cursor)  # where the chunk in hand starts, or else the next
    used: Count | None = None  # of the examples of the chunk in hand
    spent: Annotated[float, msgspec.Meta(ge=0, le=2**62)] = 0  # the cost in the mix of all chunks before it
    has_rows: bool = False  # since it last started over
    is_finished: bool = False  # in this pass
    report: DatasetReport = msgspec.field(default_factory=DatasetReport)
    deals: Count = 1  # that make up the chunk in hand
    training_rows: Count = 0  # that it has put into buffers, before packing


class _Deal(NamedTuple):
    """The rows that a lane gets in one turn of one part."""

    shard: Shard
    rows: range
    dealt: int  # the cursor's count, which tells this deal from the others of its cycle
    row_bytes: float


class DatasetReader:
    """Reads one dataset for one lane.

    If there are too few parts to give each lane its own, a group of lanes reads the same parts, and each keeps every
    n-th row. Several parts are open at once and take turns, so that a buffer holds rows from all over the dataset.
    """

    def __init__(
        self, dataset: StreamedDataset, planner: RowPlanner, mix: Mix, lane: Lane, state: ReaderState, shelf: Shelf
    ) -> None:
        self.config, self.state, self._shelf = dataset.config, state, shelf
        self._dataset, self._planner, self._mix, self._lane = dataset, planner, mix, lane
        self._selector = Selector(self.config, planner.config.seed, sees_all_rows=False)
        self._filter = self._selector.training_filter(dataset.held_out.keys)
        self._parts = dataset.spool or dataset.parts
        most = max(len(self._parts) // _PARTS_PER_GROUP, 1)
        self._groups = max(count for count in range(1, min(most, lane.count) + 1) if lane.count % count == 0)
        self._lanes_in_group = lane.count // self._groups
        self._chunk_rows = min(max(planner.config.buffer_size // _OPEN_PARTS, 1), _MAX_CHUNK_ROWS)
        self._bad_rows = dataset.bad_rows
        self._open: dict[int, OpenPart] = {}
        self._cursor = copy.deepcopy(state.cursor)  # where the next chunk starts
        self._order = self._part_order()
        self.chunk = None if state.used is None else self._read_chunk(is_new=False)

    @property
    def pending(self) -> np.ndarray:
        """The due times of the examples in hand."""
        return self.chunk.due_times[self.state.used :] if self.chunk else np.zeros(0)

    @property
    def pending_costs(self) -> np.ndarray:
        return self.chunk.costs[self.state.used :] if self.chunk else np.zeros(0)

    def refill(self) -> bool:
        """Read and tokenize until there are examples in hand. False once the dataset has run out, with its repeats."""
        state = self.state
        while not len(self.pending):
            if self.chunk:  # it is the buffer's now
                state.spent, self.chunk.room = self.chunk.spent, None
            state.cursor = copy.deepcopy(self._cursor)
            self.chunk = self._read_chunk(is_new=True)
            state.used = 0 if self.chunk else None
            if not self.chunk:
                if not self._has_another_cycle():
                    return False
                self._start_cycle(self._cursor.cycle + 1)
        return True

    def take(self, count: int) -> tuple[Chunk, np.ndarray]:
        """The next examples in hand."""
        assert self.chunk is not None and self.state.used is not None
        self.state.used += count
        self.state.has_rows = True
        return self.chunk, self.chunk.examples[self.state.used - count : self.state.used]

    def start_over(self) -> None:
        cycles = self._selector.cycles
        self._start_cycle((self._cursor.cycle // cycles + 1) * cycles)
        self.state.has_rows = False

    def repeat(self) -> None:
        """`refill`, starting over if need be. A cycle of a tiny dataset may deal this lane nothing."""
        for _ in range(self._lane.count):
            if not self.refill():
                self.start_over()
        self.refill()

    def check_not_empty(self) -> None:
        """One lane's share may well be empty, but not as many times as there are lanes."""
        report, times = self.state.report, self.state.cursor.cycle // self._selector.cycles + 1
        if report.rows_kept == report.rows_held_out and times >= self._lane.count:
            raise nothing_left(str(self.config.name), report)

    def _has_another_cycle(self) -> bool:
        """For `repeats`. A lane that has had no row in very many cycles gives up, as the dataset must be empty."""
        done = self._cursor.cycle % self._selector.cycles + 1
        return done < self._selector.cycles and (self.state.has_rows or done < _EMPTY_CYCLES * self._lane.count)

    def _start_cycle(self, cycle: int) -> None:
        """The deal starts one lane further on with each repeat, and each time that the dataset starts over."""
        times_over, repeat = divmod(cycle, self._selector.cycles)
        self._cursor = Cursor(cycle, dealt=times_over + repeat)
        self.state.cursor = copy.deepcopy(self._cursor)
        self._order = self._part_order()

    def _generator(self, purpose: str, *place: int) -> np.random.Generator:
        seed, name = self._planner.config.seed, self._dataset.seed_name
        return generator(seed, purpose, name, self._lane.epoch, self._cursor.cycle, *place)

    def _part_order(self) -> list[int]:
        """This lane's parts: shuffled, with each file's spread evenly over the whole."""
        parts, rng = self._parts, self._generator("parts")
        sizes, seen, turns = Counter(part.source for part in parts), Counter[str](), np.zeros(len(parts))
        for index, jitter in zip(rng.permutation(len(parts)).tolist(), rng.random(len(parts)).tolist()):
            source = parts[index].source
            turns[index] = (seen[source] + jitter) / sizes[source]
            seen[source] += 1
        return np.argsort(turns)[self._lane.index % self._groups :: self._groups].tolist()

    def _read_chunk(self, *, is_new: bool) -> Chunk | None:
        """Rows that are read again, after resuming or for `repeats`, are in the report already."""
        deals = list(self._deals_of_a_chunk() if is_new else islice(iter(self._deal, None), self.state.deals))
        if not deals:
            return None
        counts = is_new and self._cursor.cycle % self._selector.cycles == 0
        encoder, self.state.deals = self._dataset.encoder, len(deals)
        encoded = encoder.encode([deal.shard for deal in deals], [deal.rows for deal in deals], self._filter)
        from_rows = list(accumulate((len(deal.rows) for deal in deals), initial=0))
        starts = self._starts(deals, from_rows, encoded)
        store = TokenStore([(HeldShard(encoded), *starts)], encoder.examples.sequences_per_example)
        ledger = RowLedger(self.config, store, range(1))
        if counts:
            self._bad_rows.check(HeldShard(encoded), partial(place_among, starts))
        examples = self._dataset.held_out.without_leaks(ledger, self._planner.usable(ledger))
        examples = self._drawn(ledger, ledger.without_contaminated(examples), deals, from_rows)
        if counts:
            ledger.note_served(ledger.sequences(examples))
            self._dataset.held_out.note_passed_over(ledger)
            self.state.report.add(ledger.report())
            self._bad_rows.add_contaminated(store, ledger.by_shard(ledger.dropped_as(CONTAMINATED)))
            self._bad_rows.record(self.state.report)
        ends = np.searchsorted(encoded.sources_of(encoded.example_rows[examples]), from_rows[1:-1])
        costs = self._costs(ledger, examples)
        chunk = Chunk(encoded, starts, examples, costs, *self._due_times(np.split(costs, ends), deals))
        chunk.keep(self._shelf)
        return chunk

    def _drawn(self, ledger: RowLedger, examples: np.ndarray, deals: list[_Deal], from_rows: list[int]) -> np.ndarray:
        """A fraction of `repeats` is drawn deal by deal, since the shelf has a say in how many deals make a chunk."""
        if (share := self._selector.share_of_cycle(self._cursor.cycle)) == 1:
            return examples
        drawn = []
        for deal, first in zip(deals, from_rows):
            rng = self._generator("repeats", deal.dealt, self._lane.index)
            drawn.append(first + draw(len(deal.rows), int(len(deal.rows) * share + rng.random()), rng))
        sources = ledger.store.shard(0).sources_of(ledger.example_rows[examples])
        return ledger.drop(examples, ~np.isin(sources, np.concatenate(drawn)), NOT_DRAWN)

    def _costs(self, ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
        planner = self._planner
        plan = planner.unsplit(ledger, examples)
        rows_made = planner.rows_made(ledger, plan)
        costs = self._mix.costs(plan, ledger.store.spans, rows_made).astype(np.float64)
        if planner.config.phases and self._mix.unit == "tokens":
            costs += planner.overlap_made(rows_made)
        return costs * self._selector.share_of_rows if planner.config.interleaves else costs  # of what is served

    def _due_times(self, costs: list[np.ndarray], deals: list[_Deal]) -> tuple[np.ndarray, float]:
        """And all that has been spent after them. Deal by deal, so that no rounding depends on what makes a chunk."""
        due_times, spent, unit = [], self.state.spent, self._dataset.size_unit
        for own, deal in zip(costs, deals):
            total = float(own.sum())
            if unit:
                size = len(deal.rows) * (deal.row_bytes if unit == "bytes" else 1)
                total = size * self._selector.share_of_cycle(self._cursor.cycle)
                own = np.full(len(own), total / max(len(own), 1))
            due_times.append(self._mix.due_times(self._dataset.number, own, spent))
            spent += total
        return np.concatenate(due_times), spent

    def _deals_of_a_chunk(self) -> Iterator[_Deal]:
        """One, unless the dataset has many small files: tokenizing each by itself would cost more than its rows do."""
        rows = size = 0
        for deal in iter(self._deal, None):
            yield deal
            rows, size = rows + len(deal.rows), size + len(deal.shard.payload)
            is_enough = rows >= self._chunk_rows // 4 or size >= shards.SHARD_BYTES
            if is_enough or len(self._parts) <= FEW_FILES or deal.shard.is_oversized:
                return

    def _starts(self, deals: list[_Deal], from_rows: list[int], encoded: EncodedShard) -> list[ShardStart]:
        """Counting the lines before a shard means reading them, so it is done only for a message that names one.

        For a row that is only skipped, it is not worth a download.
        """
        is_too_long = self.config.overflow == "error" and (encoded.tokens.ids.lengths > self.config.max_length).any()
        has_bad_rows = count_bad_rows(encoded) > 0
        will_fail = is_too_long or (has_bad_rows and not self._bad_rows.skips)
        is_listed = has_bad_rows or len(encoded.quotes) > 0
        starts = []
        for (shard, rows, *_), from_row in zip(deals, from_rows):
            line: int | None
            if shard.seek and not (will_fail or (is_listed and shard.seek[0].is_local)):
                line, offset = 1, shard.seek[1]
            else:
                line, offset = shard.count_first_line(), 0
            file, row = (
                SourceFile(str(self.config.name), shard.source),
                shard.first_row and shard.first_row + rows.start,
            )
            starts.append(ShardStart(file, line, row, offset, rows.step, from_row))
        return starts

    def _deal(self) -> _Deal | None:
        """This lane's rows among the next rows of the open part whose turn it is."""
        cursor, lanes = self._cursor, self._lanes_in_group
        while True:
            while len(cursor.open) < _OPEN_PARTS and cursor.next_part < len(self._order):
                cursor.open.append((self._order[cursor.next_part], 0, 0))
                cursor.next_part += 1
            if not cursor.open:
                return None
            part, number, start = cursor.open.pop(0)
            if part not in self._open:
                self._open[part] = OpenPart(self._parts[part], number, self._shelf)
            shard = self._open[part].shard(number)
            if shard is None:
                del self._open[part]
                continue
            stop = min(start + self._chunk_rows * lanes, len(shard.rows))
            if stop < len(shard.rows):
                self._open[part].keep(shard, turns_left=(len(shard.rows) - stop) / (stop - start))
                cursor.open.append((part, number, stop))
            else:
                self._open[part].drop()
                cursor.open.append((part, number + 1, 0))
            own = range(start + (self._lane.index // self._groups - cursor.dealt) % lanes, stop, lanes)
            cursor.dealt += stop - start
            if own:
                return _Deal(shard, own, cursor.dealt, self._open[part].shard_bytes / len(shard.rows))
