"""What a reader has read and not yet served: a shard of each open part, and one chunk of tokens."""

import io
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from tuning_data.read.shards import Part, Shard
from tuning_data.store.block import EncodedShard, TokenBlock
from tuning_data.store.origins import ShardStart
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.stream.shelf import Room, Shelf, Shelved

_BYTES_PER_SPLIT_ROW = 150
_FEW_TURNS = 8
_ROWS_IN_A_BLOCK = 128


class OpenPart:
    """A part that is being read, from shard `number` on."""

    def __init__(self, part: Part, number: int, shelf: Shelf) -> None:
        self._part, self._shelf = part, shelf
        self._shards: Iterator[Shard] | None = None
        self._number = number - 1
        self._stays_open = not part.is_heavy or shelf.heavy_readers.room_for(1)
        self._kept: Shard | None = None
        self._room: Room | None = None
        self.shard_bytes = 0  # of the latest, whose payload may since have been let go

    def shard(self, number: int) -> Shard | None:
        """That of the last turn, or the next. None past the part's end."""
        if number == self._number:
            return self._kept or next(self._part.shards(number))
        shards = self._shards or self._part.shards(number)
        self._shards, self._number = shards if self._stays_open else None, number
        shard = next(shards, None)
        self.shard_bytes = len(shard.payload) if shard else 0
        return shard

    def keep(self, shard: Shard, turns_left: float) -> None:
        """Until its next turn: in memory, or else on the shelf, unless it costs little to read it again each time."""
        if self._kept:
            return
        self._room = self._shelf.memory.room_for(2 * len(shard.payload) + _BYTES_PER_SPLIT_ROW * len(shard.rows))
        if self._room:
            self._kept = shard
        elif turns_left > _FEW_TURNS or not (shard.seek and self._part.file and self._part.file.is_local):
            self._kept = replace(shard, payload=b"")
            self._kept.rows = cast(Any, _ShelvedRows(shard.rows, self._shelf))

    def drop(self) -> None:
        self._kept = self._room = None


class _ShelvedRows:
    """Stands for a shard's list of rows. They lie in blocks, so that a turn reads little more than its own."""

    def __init__(self, rows: list[Any], shelf: Shelf) -> None:
        firsts = range(0, len(rows), _ROWS_IN_A_BLOCK)
        blocks = [pickle.dumps(rows[first : first + _ROWS_IN_A_BLOCK]) for first in firsts]
        self._count, self._offsets = len(rows), offsets_of(list(map(len, blocks)))
        self._content = shelf.put(np.frombuffer(b"".join(blocks), np.uint8))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, wanted: slice) -> list[Any]:
        first, stop = wanted.start // _ROWS_IN_A_BLOCK, -(-wanted.stop // _ROWS_IN_A_BLOCK)
        blocks = io.BytesIO(self._content.read(int(self._offsets[first]), int(self._offsets[stop])).data)
        rows = [row for _ in range(first, stop) for row in pickle.load(blocks)]
        skipped = first * _ROWS_IN_A_BLOCK
        return rows[wanted.start - skipped : wanted.stop - skipped : wanted.step]


@dataclass(eq=False)
class Chunk:
    """Rows that were tokenized together, their usable examples, and when each of those is due in the mix."""

    encoded: EncodedShard
    starts: list[ShardStart]
    examples: np.ndarray
    costs: np.ndarray
    due_times: np.ndarray
    spent: float  # the cost in the mix of this chunk and all before it
    room: Room | None = None
    _shelved: list[Shelved] = field(default_factory=list)  # the values of its ids and of its extras

    def keep(self, shelf: Shelf) -> None:
        """While its examples wait to be due."""
        encoded = replace(self.encoded, bad_rows=Ragged.of([]), quotes=Ragged.of([]), file_stamps=b"")
        bulk = encoded.tokens.ids, encoded.example_extras
        self.room = shelf.memory.room_for(sum(each.values.nbytes for each in bulk))
        if not self.room:
            self._shelved = [shelf.put(each.values) for each in bulk]
            encoded = _with_bulk(encoded, *(Ragged(np.zeros(0), each.offsets) for each in bulk))
        self.encoded = encoded

    def holding(self, examples: np.ndarray, sequences_per_example: int) -> EncodedShard:
        """It has the lengths of all examples, but perhaps only the content of these."""
        if not self._shelved:
            return self.encoded
        span, (ids, extras) = np.array([examples.min(), examples.max() + 1]), self._shelved
        return _with_bulk(
            self.encoded,
            _window(ids, self.encoded.tokens.ids.offsets, span * sequences_per_example),
            _window(extras, self.encoded.example_extras.offsets, span),
        )


def _with_bulk(encoded: EncodedShard, ids: Ragged, extras: Ragged) -> EncodedShard:
    return replace(encoded, tokens=TokenBlock(ids, encoded.tokens.spans), example_extras=extras)


def _window(values: Shelved, offsets: np.ndarray, span: np.ndarray) -> Ragged:
    start, stop = offsets[span].tolist()
    return Ragged(values.read(start, stop), offsets - start)
