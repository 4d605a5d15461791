"""One dataset's share for one lane of a stream, a chunk of rows at a time, from a position that can be saved."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from tuning_data.build.bad_rows import BadRows
from tuning_data.encode.shard import ShardEncoder
from tuning_data.plan.corpus import Corpus
from tuning_data.plan.mix import due_times
from tuning_data.plan.rows import Plan
from tuning_data.plan.sample import KeyFilter, generator
from tuning_data.plan.shape import Shaper
from tuning_data.read.shards import Part, Shard
from tuning_data.report import DatasetReport
from tuning_data.serve.lanes import Count, Lane
from tuning_data.store.block import EncodedShard
from tuning_data.store.tokens import HeldShard, TokenStore

_OPEN_PARTS = 8
_MAX_CHUNK_ROWS = 2048
# Lanes read different parts only where each gets so many that their shares come out about equal.
_PARTS_PER_GROUP = 64


@dataclass
class Supply:
    """What a feed draws on."""

    encoder: ShardEncoder
    parts: list[Part]
    wanted: KeyFilter
    weight: float
    rejected_file: Path
    fingerprint: str


class Cursor(msgspec.Struct):
    cycle: Count = 0
    next_part: Count = 0
    open: list[tuple[Count, Count, Count]] = []  # part, shard, row
    dealt: Count = 0


class FeedState(msgspec.Struct):
    cursor: Cursor = msgspec.field(default_factory=Cursor)  # where the chunk in hand starts, or else the next
    used: Count | None = None  # of the examples of the chunk in hand
    spent: Annotated[float, msgspec.Meta(ge=0, le=2**62)] = 0  # in this pass, before the chunk in hand
    has_rows: bool = False  # in this cycle
    is_finished: bool = False
    report: DatasetReport = msgspec.field(default_factory=DatasetReport)


@dataclass
class Chunk:
    encoded: EncodedShard
    examples: np.ndarray
    times: np.ndarray
    cost: float


class Feed:
    """Lanes of one group read the same parts in the same order, and deal the rows out among themselves."""

    def __init__(self, supply: Supply, shaper: Shaper, lane: Lane, state: FeedState) -> None:
        self.supply, self.state = supply, state
        self.config = supply.encoder.config.model_copy(update={"max_samples": None})
        self._shaper, self._lane = shaper, lane
        most = max(len(supply.parts) // _PARTS_PER_GROUP, 1)
        self._groups = max(count for count in range(1, min(most, lane.count) + 1) if lane.count % count == 0)
        self._members = lane.count // self._groups
        self._chunk_rows = min(max(shaper.config.buffer_size // _OPEN_PARTS, 1), _MAX_CHUNK_ROWS)
        self._bad_rows = BadRows(self.config, supply.rejected_file.with_suffix(f".{lane.index}.jsonl"))
        self._readers: dict[int, tuple[Iterator[Shard], int, Shard | None]] = {}
        self._cursor = copy.deepcopy(state.cursor)
        self._order = self._part_order()
        self.chunk = None if state.used is None else self._read_chunk(is_new=False)

    @property
    def pending_times(self) -> np.ndarray:
        """When the examples in hand fall due. Empty once the cycle is through."""
        state = self.state
        while self.chunk is None or (state.used or 0) >= len(self.chunk.examples):
            state.spent += self.chunk.cost if self.chunk else 0
            state.cursor, state.used = copy.deepcopy(self._cursor), None
            self.chunk = self._read_chunk(is_new=True)
            if self.chunk is None:
                return np.zeros(0)
            state.used = 0
        return self.chunk.times[state.used :]

    def take(self, count: int) -> tuple[Chunk, np.ndarray]:
        assert self.chunk is not None and self.state.used is not None
        self.state.used += count
        self.state.has_rows = True
        return self.chunk, self.chunk.examples[self.state.used - count : self.state.used]

    def next_cycle(self) -> None:
        cycle = self._cursor.cycle + 1
        self._cursor = Cursor(cycle, dealt=cycle)  # the deal starts one lane further on each time
        self.state.has_rows = False
        self.state.cursor = copy.deepcopy(self._cursor)
        self._order = self._part_order()

    def _part_order(self) -> list[int]:
        """Shuffled, with each file's parts spread evenly over the whole."""
        parts, lane = self.supply.parts, self._lane
        rng = generator(self._shaper.config.seed, "parts", self.config.name, lane.variant, self._cursor.cycle)
        sizes, seen, turns = Counter(part.source for part in parts), Counter[str](), np.zeros(len(parts))
        for index, jitter in zip(rng.permutation(len(parts)).tolist(), rng.random(len(parts)).tolist()):
            source = parts[index].source
            turns[index] = (seen[source] + jitter) / sizes[source]
            seen[source] += 1
        return np.argsort(turns)[lane.index % self._groups :: self._groups].tolist()

    def _read_chunk(self, *, is_new: bool) -> Chunk | None:
        dealt = self._deal()
        if dealt is None:
            return None
        shard, rows = dealt
        encoded = self.supply.encoder.encode(shard, slice(rows.start, rows.stop, rows.step), self.supply.wanted)
        corpus = Corpus(
            self.config, TokenStore([HeldShard(encoded)]), range(1), [partial(_place, shard, encoded, rows)]
        )
        if is_new:
            self._bad_rows.check(shard, encoded, rows)
        examples = self._shaper.usable(corpus)
        sequences = corpus.sequences(examples)
        if is_new:
            corpus.note_served(sequences)
            corpus.note_held_out(self.supply.wanted.held_out)
            self.state.report.add(corpus.report())
            self._bad_rows.record(self.state.report)
        plan = Plan.of_prefixes(sequences, self._shaper.kept_lengths(corpus, examples), corpus.width)
        costs = self._shaper.costs(plan, corpus.store.spans).astype(np.float64)
        if not self._shaper.config.interleaves:  # weights are then sizes in bytes
            costs = plan.row_lengths.astype(np.float64)
        elif self._shaper.config.mix_by == "rows":  # a document counts for the rows that it will become
            rows_made = plan.row_lengths / (self.config.max_length * corpus.width)
            costs = rows_made if self._shaper.joins else np.ceil(rows_made)
        return Chunk(encoded, examples, due_times(costs, self.supply.weight, self.state.spent), float(costs.sum()))

    def _deal(self) -> tuple[Shard, range] | None:
        """This lane's rows among the next of the open parts, taken in turn."""
        cursor = self._cursor
        while True:
            while len(cursor.open) < _OPEN_PARTS and cursor.next_part < len(self._order):
                cursor.open.append((self._order[cursor.next_part], 0, 0))
                cursor.next_part += 1
            if not cursor.open:
                return None
            part, number, start = cursor.open.pop(0)
            shard = self._shard(part, number)
            if shard is None:
                del self._readers[part]
                continue
            stop = min(start + self._chunk_rows * self._members, len(shard.rows))
            cursor.open.append((part, number, stop) if stop < len(shard.rows) else (part, number + 1, 0))
            own = range(start + (self._lane.index // self._groups - cursor.dealt) % self._members, stop, self._members)
            cursor.dealt += stop - start
            if own:
                return shard, own

    def _shard(self, part: int, number: int) -> Shard | None:
        reader, current, shard = self._readers.get(part) or (self.supply.parts[part].shards(number), number - 1, None)
        if current < number:
            shard = next(reader, None)
        self._readers[part] = reader, number, shard
        return shard


def _place(shard: Shard, encoded: EncodedShard, rows: range, row: int) -> str:
    return shard.place(rows[row], int(encoded.row_lines[row]))
