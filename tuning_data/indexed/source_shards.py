"""A source's shards, as the cache needs to know them. Those of an unchanged file are known without reading it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import msgspec
import numpy as np

from tuning_data.read.files import File
from tuning_data.read.local_file import LocalFile
from tuning_data.read.shards import Shard, reading
from tuning_data.read.sources import Source
from tuning_data.store.file_index import FileIndex
from tuning_data.store.stamps import changed_while_read


class ShardFacts(msgspec.Struct, array_like=True):
    """`line` and `row` are where it starts in its file. Its `rows` are counted only when they are needed."""

    digest: str
    size: int
    line: int | None
    row: int | None
    is_oversized: bool
    rows: int | None = None


class FileFacts(msgspec.Struct, array_like=True):
    """A file's first shards: `max_samples` may have ended the reading before it `is_whole`."""

    shards: list[ShardFacts] = []
    is_whole: bool = False


@dataclass
class SourceShard:
    """A shard that is read only if its bytes are asked for."""

    source: str
    facts: ShardFacts
    read: Callable[[], Shard]

    @property
    def rows(self) -> int:
        if self.facts.rows is None:
            self.facts.rows = len(self.read().rows)
        return self.facts.rows


def source_shards(source: Source, index: FileIndex[FileFacts]) -> Iterator[SourceShard]:
    for item in source.items:
        known, reader = _known(item, index), _ItemReader(source, item)
        for number in count():
            if number < len(known.shards):
                facts = known.shards[number]
                yield SourceShard(item.name, facts, partial(reader.again, number, facts))
            elif not known.is_whole and (found := reader.at(number)):
                known.shards.append(found.facts)
                yield found
            else:
                known.is_whole = True
                break


def _known(item: Any, index: FileIndex[FileFacts]) -> FileFacts:
    """What is added to it goes into the index, if the item is a local file."""
    if not isinstance(item, File):
        return FileFacts()
    with reading(item.name):
        stored = item.stored
    if not isinstance(stored, LocalFile):
        return FileFacts()
    return index.get(stored.path, stored.stamp) or index.put(stored.path, stored.stamp, FileFacts())


class _ItemReader:
    """Reads one item of a source as far as it is asked to, and so not at all if every shard is in the cache."""

    def __init__(self, source: Source, item: Any) -> None:
        self._source, self._item = source, item
        self._shards, self._next = _in_order(self._source, self._item), 0
        self._last: SourceShard | None = None

    def at(self, number: int) -> SourceShard | None:
        """None past the end."""
        if number < self._next - 1:
            self._shards, self._next = _in_order(self._source, self._item), 0
        if number >= self._next:
            self._last, self._next = next(islice(self._shards, number - self._next, None), None), number + 1
        return self._last

    def again(self, number: int, facts: ShardFacts) -> Shard:
        """Its tokens will be cached under the digest in `facts`, so that is checked."""
        found = self.at(number)
        if not found or found.facts.digest != facts.digest:
            raise changed_while_read(self._item.name)
        return found.read()


def _in_order(source: Source, item: Any) -> Iterator[SourceShard]:
    next_line = 1
    for part in source.parts_of(item):
        for shard in part.shards():
            line = shard.first_line
            if shard.seek:
                line = next_line
                next_line += _line_breaks(shard.payload)
            facts = ShardFacts(shard.digest(), len(shard.payload), line, shard.first_row, shard.is_oversized)
            yield SourceShard(shard.source, facts, partial(_same, shard))


def _line_breaks(payload: bytes) -> int:
    """Four times as fast as `payload.count`."""
    return int(np.count_nonzero(np.frombuffer(payload, np.uint8) == ord("\n")))


def _same(shard: Shard) -> Shard:
    return shard
