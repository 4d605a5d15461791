"""Many encoded shards as one numbered run of sequences. Only lengths and spans are held; ids stay where they lie."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from tuning_data.store.block import EncodedShard
from tuning_data.store.cache import read_shard
from tuning_data.store.origins import ORIGIN, ShardStart
from tuning_data.store.ragged import Ragged, offsets_of

_MAPPED_SHARDS = 8192  # well below the system's limit on mappings


class ShardHandle(Protocol):
    """A picklable handle on an encoded shard."""

    def open(self) -> EncodedShard: ...


class CachedShard(msgspec.Struct, frozen=True):
    path: Path

    def open(self) -> EncodedShard:
        return read_shard(self.path)


class HeldShard(msgspec.Struct):
    shard: EncodedShard

    def open(self) -> EncodedShard:
        return self.shard


PlacedShard = tuple[ShardHandle, *tuple[ShardStart, ...]]


class TokenStore:
    """What a plan's numbers refer to: the sequences of some shards, numbered through.

    Example `n` has the `sequences_per_example` sequences from `n * sequences_per_example` on.
    """

    def __init__(self, shards: Sequence[PlacedShard], sequences_per_example: int) -> None:
        self._handles = [shard[0] for shard in shards]
        self._starts = [shard[1:] for shard in shards]
        self.files = list(dict.fromkeys(start.file for starts in self._starts for start in starts))
        self._file_numbers = {file: number for number, file in enumerate(self.files)}
        self.sequences_per_example = sequences_per_example
        self._start_opening()
        lengths, spans = [], []
        self.has_extras, self.row_flags = False, 0  # the flags that any row has
        for shard in self.scan(range(len(shards))):
            lengths.append(shard.tokens.ids.lengths.astype(np.int32))
            spans.append(Ragged(shard.tokens.spans.values.copy(), shard.tokens.spans.offsets.copy()))
            self.has_extras |= bool(shard.example_extras.offsets[-1] > shard.example_extras.offsets[0])
            self.row_flags |= int(np.bitwise_or.reduce(shard.row_flags))
        self.lengths = np.concatenate(lengths)
        self.spans = Ragged.concatenate(spans)
        self.first_sequences = offsets_of([len(part) for part in lengths])
        self.first_examples = self.first_sequences // sequences_per_example

    def _start_opening(self) -> None:
        handles = self._handles
        self.shard = lru_cache(_MAPPED_SHARDS)(lambda index: handles[index].open())

    def __len__(self) -> int:
        return len(self._handles)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shard"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_opening()

    def scan(self, indices: Iterable[int]) -> Iterator[EncodedShard]:
        """For one look at each. Unlike `shard`, it keeps none mapped, so a whole cache is never resident."""
        return (self._handles[index].open() for index in indices)

    def placed(self, index: int) -> tuple[ShardHandle, Sequence[ShardStart]]:
        return self._handles[index], self._starts[index]

    def slices(self, sequences: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> list[np.ndarray]:
        """Views of the ids from `start` to `stop` of each sequence."""
        shards = np.searchsorted(self.first_sequences, sequences, "right") - 1
        local = sequences - self.first_sequences[shards]
        ids = {shard: self.shard(shard).tokens.ids for shard in set(shards.tolist())}
        views = []
        for shard, index, start, stop in zip(shards.tolist(), local.tolist(), starts.tolist(), stops.tolist()):
            base = ids[shard].offsets.item(index)
            views.append(ids[shard].values[base + start : base + stop])
        return views

    def extras(self, examples: np.ndarray) -> Iterator[dict[str, Any]]:
        """What each example serves besides tokens."""
        shards, local = self._locate(examples)
        for shard, index in zip(shards.tolist(), local.tolist()):
            text = self.shard(shard).example_extras[index]
            yield msgspec.json.decode(text.data) if len(text) else {}

    def origins(self, examples: np.ndarray) -> np.ndarray:
        """An `ORIGIN` for each example, whose `tokens` are left for the caller to fill in."""
        origins = np.zeros(len(examples), ORIGIN)
        shards, local = self._locate(examples)
        order = np.argsort(shards, kind="stable")
        numbers, firsts = np.unique(shards[order], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(order, firsts[1:])):
            shard = self.shard(number)
            rows = shard.example_rows[local[own]]
            sources = shard.sources_of(rows).astype(np.int64)
            table = np.array(
                [
                    (
                        each.from_row,
                        self._file_numbers[each.file],
                        each.offset,
                        each.line or 0,
                        each.row or 0,
                        each.row_step,
                    )
                    for each in self._starts[number]
                ]
            )
            from_row, file, offset, line, row, step = table[np.searchsorted(table[:, 0], sources, "right") - 1].T
            origins["file"][own], origins["offset"][own] = file, offset
            origins["line"][own] = np.where(line, line + shard.row_lines[rows], 0)
            origins["row"][own] = np.where(row, row + (sources - from_row) * step, 0)
        return origins

    def source_rows(self, examples: np.ndarray) -> np.ndarray:
        """Numbers that are equal for the examples of one row."""
        rows = [shard.example_rows.astype(np.int64) | at << 32 for at, shard in enumerate(self.scan(range(len(self))))]
        return np.concatenate(rows)[examples]

    def _locate(self, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each example's shard, and its number there."""
        shards = np.searchsorted(self.first_examples, examples, "right") - 1
        return shards, examples - self.first_examples[shards]
