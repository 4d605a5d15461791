"""What a reader has read and not yet served: a shard of each open part, and one chunk of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from tuning_data.read.shards import Part, Shard
from tuning_data.store.block import EncodedShard, TokenBlock
from tuning_data.store.origins import ShardStart
from tuning_data.store.ragged import Ragged
from tuning_data.stream.shelf import Room, Shelf, Shelved

_BYTES_PER_SPLIT_ROW = 150


class OpenPart:
    """A part that is being read, from shard `number` on."""

    def __init__(self, part: Part, number: int, shelf: Shelf) -> None:
        self._part, self._shelf = part, shelf
        self._shards: Iterator[Shard] | None = None
        self._number = number - 1
        self._stays_open = not part.is_heavy or shelf.heavy_readers.room_for(1)
        self._kept: Shard | None = None  # without its payload, unless there was `_room` for it
        self._room: Room | None = None
        self._payload: Shelved | None = None
        self._rows = 0

    def shard(self, number: int) -> Shard | None:
        """The one that was kept, or the next. None past the part's end."""
        if number > self._number:
            shards = self._shards or self._part.shards(number)
            self._shards, self._number = shards if self._stays_open else None, number
            return next(shards, None)
        if self._room:
            return self._kept
        assert self._kept
        if not self._payload:
            return next(self._part.shards(number))
        shard = replace(self._kept, payload=self._payload.read().tobytes())
        shard.rows = shard.rows[: self._rows]  # `max_samples` may have cut them
        return shard

    def keep(self, shard: Shard) -> None:
        """Until this part's next turn."""
        if self._kept:
            return
        self._rows = len(shard.rows)
        self._room = self._shelf.memory.room_for(2 * len(shard.payload) + _BYTES_PER_SPLIT_ROW * self._rows)
        self._kept = shard if self._room else replace(shard, payload=b"")
        is_quick_to_read = shard.seek and self._part.file and self._part.file.is_local
        if not (self._room or is_quick_to_read):
            self._payload = self._shelf.put(np.frombuffer(shard.payload, np.uint8))

    def drop(self) -> None:
        self._kept = self._room = self._payload = None


@dataclass(eq=False)
class Chunk:
    """Rows that were tokenized together, their usable examples, and when each of those is due in the mix."""

    encoded: EncodedShard
    starts: list[ShardStart]
    examples: np.ndarray
    due_times: np.ndarray
    spent: float  # the cost in the mix of this chunk and all before it
    room: Room | None = None
    _shelved: list[Shelved] = field(default_factory=list)  # the values of its ids and of its extras

    def keep(self, shelf: Shelf) -> None:
        """While its examples wait to be due."""
        encoded = replace(self.encoded, bad_rows=Ragged.of([]), file_stamps=b"")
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
