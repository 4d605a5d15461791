"""Many token blocks as one numbered run of sequences. Only lengths and spans are held; ids stay where they lie."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np

from tuning_data.store.block import EncodedShard
from tuning_data.store.cache import read_shard
from tuning_data.store.ragged import Ragged, offsets_of

_MAPPED_SHARDS = 8192  # well below the system's limit on mappings


class Stored(Protocol):
    """A picklable handle on a shard."""

    def open(self) -> EncodedShard: ...


class CachedShard(msgspec.Struct, frozen=True):
    path: Path

    def open(self) -> EncodedShard:
        return read_shard(self.path)


class HeldShard(msgspec.Struct):
    shard: EncodedShard

    def open(self) -> EncodedShard:
        return self.shard


class TokenStore:
    def __init__(self, handles: Sequence[Stored]) -> None:
        self._handles = list(handles)
        self._start_opening()
        lengths, spans, examples = [], [], []
        self.has_records = False
        for index in range(len(handles)):
            shard = self.shard(index)
            lengths.append(shard.tokens.ids.lengths.astype(np.int32))
            spans.append(Ragged(shard.tokens.spans.values.copy(), shard.tokens.spans.offsets.copy()))
            examples.append(len(shard.example_rows))
            self.has_records |= bool(len(shard.example_records.values))
        self.lengths = np.concatenate(lengths)
        self.spans = Ragged.concatenate(spans)
        self.first_sequences = offsets_of([len(part) for part in lengths])
        self.first_examples = offsets_of(examples)

    def _start_opening(self) -> None:
        handles = self._handles
        self.shard = lru_cache(_MAPPED_SHARDS)(lambda index: handles[index].open())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shard"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_opening()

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

    def records(self, examples: np.ndarray) -> list[dict[str, Any]]:
        shards = np.searchsorted(self.first_examples, examples, "right") - 1
        local = examples - self.first_examples[shards]
        texts = (self.shard(shard).example_records[index] for shard, index in zip(shards.tolist(), local.tolist()))
        return [msgspec.json.decode(text.data) if len(text) else {} for text in texts]
