"""What a stream learns of a dataset before reading it in earnest: its parts, its size, and whether it will shuffle."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal

from tuning_data.config import DatasetConfig
from tuning_data.plan.ledger import nothing_left
from tuning_data.read import shards
from tuning_data.read.files import USUAL_COMPRESSION, File
from tuning_data.read.json_files import JsonValues
from tuning_data.read.shards import Part, Shard, reading
from tuning_data.read.sources import Source
from tuning_data.read.tables import ArrowBatch
from tuning_data.report import DatasetReport
from tuning_data.stream.spool import spooled

# What a dataset's size is measured in. Bytes are those of its shards, and so not compressed.
SizeUnit = Literal["rows", "bytes"]

# These two decide the order of rows, which saved positions count on.
_FEW_PARTS = 16
_SHARDS_OF_A_SHORT_FILE = 2


@dataclass
class FirstLook:
    """One training dataset. `spool` holds the same rows as `parts`, if it needs one and can have it."""

    config: DatasetConfig
    source: Source
    source_parts: list[Part]
    first_shard: Shard
    stored_sizes: list[int]  # of each item of the source
    spool: list[Part] | None = None
    stays_in_order: bool = False

    @classmethod
    def at(cls, config: DatasetConfig, *, shuffled_rows: float, spool_bytes: int) -> "FirstLook":
        """A dataset of at most `shuffled_rows` fits in a buffer, and so is shuffled in any case."""
        source = Source.find(config, download=False)
        with source.keeping_downloads():
            parts = source.parts()
            first_shard = next((shard for part in parts for shard in part.shards()), None)
        if first_shard is None:
            raise nothing_left(str(config.name), DatasetReport())
        look = cls(config, source, parts, first_shard, source.stored_sizes(first_shard))
        if look._is_read_in_order():
            look._spool(shuffled_rows, spool_bytes)
        return look

    @property
    def parts(self) -> list[Part]:
        if count := self.config.max_samples:
            return [Part(str(self.config.name), partial(_first_rows, self.source_parts, count))]
        return self.source_parts

    @property
    def plain_form(self) -> str | None:
        """How its rows are written, if its stored size is a fair measure of its tokens beside others of that form."""
        config, codec = self.config, self.first_shard.codec
        is_resized = config.max_samples or (config.subsample or 1) != 1 or (config.repeats or 1) != 1
        is_packed = isinstance(codec, ArrowBatch) or any(file.compression for file in self.source.files)
        return None if is_resized or is_packed or self.spool else codec.stored_name

    def size(self) -> tuple[float, SizeUnit]:
        """Of one reading. Rows are counted where that is cheap. The unit is the same on every machine."""
        if rows := _known_rows(self.spool or self.source_parts):
            return min(rows, self.config.max_samples or rows), "rows"
        ratio = 1.0
        if compressed := [file for file in self.source.files if file.compression]:
            largest = max(compressed, key=lambda file: file.size())
            with reading(largest.name):
                ratio = largest.compression_ratio()
        elif self.source.is_local and sum(self.stored_sizes) <= _SHARDS_OF_A_SHORT_FILE * shards.SHARD_BYTES:
            return max(sum(len(shard.rows) for shard in self._shards()), 1), "rows"
        return (self._rows(ratio), "rows") if self.config.max_samples else (sum(self._sizes(ratio)), "bytes")

    def _shards(self) -> Iterator[Shard]:
        return chain.from_iterable(part.shards() for part in self.parts)

    def _is_read_in_order(self) -> bool:
        """Whether a few parts hold most of it, where a plain file would have many."""
        if self.config.max_samples:
            return True
        parts, sizes = Counter(part.source for part in self.source_parts), self._sizes(USUAL_COMPRESSION)
        total, is_array = sum(sizes), isinstance(self.first_shard.codec, JsonValues)
        for item, size in zip(self.source.items, sizes):
            if isinstance(item, File) and parts[item.name]:
                part_size = size / parts[item.name]
                is_long = part_size > _SHARDS_OF_A_SHORT_FILE * shards.SHARD_BYTES
                if part_size * _FEW_PARTS >= total and (is_long or is_array or item.compression):
                    return True
        return False

    def _spool(self, shuffled_rows: float, limit: int) -> None:
        """The estimates here are rough ones that every machine agrees on, as they decide the order of rows."""
        rows, parts = self._rows(USUAL_COMPRESSION), None
        if self.source.is_local and rows * self._row_bytes <= limit:
            parts = spooled(self._shards(), self.source.files, limit)
        if parts is None:
            self.stays_in_order = rows > shuffled_rows
        elif (_known_rows(parts) or 0) > shuffled_rows:
            self.spool = parts

    @property
    def _row_bytes(self) -> float:
        return len(self.first_shard.payload) / max(len(self.first_shard.rows), 1)

    def _sizes(self, compression: float) -> list[float]:
        ratios = (compression if getattr(item, "compression", None) else 1 for item in self.source.items)
        return [size * ratio for size, ratio in zip(self.stored_sizes, ratios)]

    def _rows(self, compression: float) -> float:
        estimate = max(sum(self._sizes(compression)) / max(self._row_bytes, 1), len(self.first_shard.rows), 1)
        rows = _known_rows(self.source_parts) or estimate
        return min(rows, self.config.max_samples or rows)


def _known_rows(parts: list[Part]) -> int | None:
    return None if any(part.rows is None for part in parts) else sum(part.rows or 0 for part in parts)


def _first_rows(parts: list[Part], count: int) -> Iterator[Shard]:
    """It holds no shard itself, since the worker's budget covers only those that its readers hold."""
    remaining = chain.from_iterable(part.shards() for part in parts)

    def next_shard() -> Shard | None:
        nonlocal count
        if shard := next(remaining, None) if count else None:
            shard.rows = shard.rows[:count]
            count -= len(shard.rows)
        return shard

    return iter(next_shard, None)
