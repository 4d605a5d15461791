"""What a stream learns of its datasets before reading them in earnest: their parts, their forms and their sizes."""

from collections import Counter
from collections.abc import Iterator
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
from tuning_data.stream.spool import Spool

# What a dataset's size is measured in. Bytes are those of its shards, and so not compressed.
SizeUnit = Literal["rows", "bytes"]

# These two decide the order of rows, which saved positions count on.
_FEW_PARTS = 16
_SHARDS_OF_A_SHORT_FILE = 2


class FirstLook:
    """One training dataset, as its first shard shows it. The shard itself is not kept, as there may be hundreds."""

    def __init__(self, config: DatasetConfig) -> None:
        self.config, self.source = config, Source.find(config, download=False)
        with self.source.keeping_downloads():
            self.source_parts = self.source.parts()
            shard = next(_shards_of(self.source_parts), None)
        if shard is None:
            raise nothing_left(str(config.name), DatasetReport())
        self.first_digest, self.stored_sizes = shard.digest(), self.source.stored_sizes(shard)
        self.spool: list[Part] | None = None  # the same rows as `parts`
        self.stays_in_order = False
        self._codec, self._shard_rows = shard.codec, max(len(shard.rows), 1)
        self._row_bytes = max(len(shard.payload) / self._shard_rows, 1)
        self._first_part_goes_on = len(shard.payload) >= shards.SHARD_BYTES and not shard.seek
        self._is_escaped = shard.payload.count(b"\\u") * len("\\u0000") > len(shard.payload) / 4
        self._recoding = 1.0  # the bytes in a shard, which are UTF-8, for each byte of the file's own encoding
        if config.encoding != "utf-8":
            text = shard.payload.decode(errors="ignore")
            self._recoding = (len(text.encode()) + 1) / (len(text.encode(config.encoding, "replace")) + 1)

    @property
    def parts(self) -> list[Part]:
        if count := self.config.max_samples:
            return [Part(str(self.config.name), partial(_first_rows, self.source_parts, count))]
        return self.source_parts

    @property
    def form(self) -> object:
        """Datasets of one form take about the same bytes for a token. None where the bytes say nothing of that."""
        config = self.config
        is_resized = config.max_samples or (config.subsample or 1) != 1 or (config.repeats or 1) != 1
        is_packed = isinstance(self._codec, ArrowBatch) or any(file.compression for file in self.source.files)
        if is_resized or is_packed or self.spool:
            return None
        return self._codec.stored_name, config.encoding, self._is_escaped, bool(self.source.prefixes)

    def size(self) -> tuple[float, SizeUnit]:
        """Of one reading. Rows are counted where that is cheap. The unit is the same on every machine."""
        if self.spool or self._known_rows():
            return _rows_in(self.spool or []) or self._rows(), "rows"
        ratio = 1.0
        if compressed := [file for file in self.source.files if file.compression]:
            largest = max(compressed, key=lambda file: file.size())
            with reading(largest.name):
                ratio = largest.compression_ratio()
        elif self.source.is_local and sum(self.stored_sizes) <= _SHARDS_OF_A_SHORT_FILE * shards.SHARD_BYTES:
            return max(sum(len(shard.rows) for shard in _shards_of(self.parts)), 1), "rows"
        return (self._rows(ratio), "rows") if self.config.max_samples else (sum(self._unpacked(ratio)), "bytes")

    @property
    def rough_bytes(self) -> float:
        """Every machine agrees on this estimate, so it may decide the order of rows."""
        return self._rows() * self._row_bytes

    def shuffle_if_needed(self, spool: Spool, buffer_size: int, datasets: int) -> None:
        """Give it a spool if it has few parts where a plain file would have many, and no buffer will hold it all."""
        if not (self.config.max_samples or self._has_a_long_part()):
            return

        def needs_it(rows: float) -> bool:  # a mix may spread even a few rows over all its buffers
            return rows > buffer_size / datasets or (datasets > 1 and rows * self._row_bytes > shards.SHARD_BYTES)

        if not self.source.is_local or self.rough_bytes > spool.room:
            self.stays_in_order = needs_it(self._rows())
        elif (parts := spool.add(_shards_of(self.parts), self.source.files)) is None:
            self.stays_in_order = True
        elif needs_it(_rows_in(parts)):
            self.spool = parts

    def _has_a_long_part(self) -> bool:
        """Whether some part that can be read only from its start holds a good share of the dataset."""
        parts, sizes = Counter(part.source for part in self.source_parts), self._unpacked(USUAL_COMPRESSION)
        is_slow_form, total = self._first_part_goes_on or isinstance(self._codec, JsonValues), sum(sizes)
        for item, size in zip(self.source.items, sizes):
            if isinstance(item, File) and parts[item.name]:
                part_size = size / parts[item.name]
                is_long = part_size > _SHARDS_OF_A_SHORT_FILE * shards.SHARD_BYTES
                if part_size * _FEW_PARTS >= total and (is_long or is_slow_form or item.compression):
                    return True
        return False

    def _unpacked(self, ratio: float) -> list[float]:
        """The bytes of each item of the source, if the compressed ones have this ratio."""
        ratios = (ratio if isinstance(item, File) and item.compression else 1 for item in self.source.items)
        return [size * own * self._recoding for size, own in zip(self.stored_sizes, ratios)]

    def _known_rows(self) -> float:
        """0 unless every part tells, or else the first file, which the others are then taken to be like."""
        first = self.source.items[0]
        if isinstance(first, File) and first.rows:
            return first.rows * sum(self.stored_sizes) / self.stored_sizes[0]
        return _rows_in(self.source_parts)

    def _rows(self, ratio: float = USUAL_COMPRESSION) -> float:
        if self.config.max_samples and not self.source.has_a_size:
            return self.config.max_samples
        rows = self._known_rows() or max(sum(self._unpacked(ratio)) / self._row_bytes, self._shard_rows)
        return min(rows, self.config.max_samples or rows)


def first_looks(entries: list[DatasetConfig], buffer_size: int) -> list[FirstLook]:
    """The smallest datasets get the spool first, so that it serves as many as it can."""
    looks, spool = list(map(FirstLook, entries)), Spool()
    for look in sorted(looks, key=lambda look: look.rough_bytes):
        look.shuffle_if_needed(spool, buffer_size, len(looks))
    return looks


def _rows_in(parts: list[Part]) -> int:
    """0 unless all of them tell."""
    return 0 if any(part.rows is None for part in parts) else sum(part.rows or 0 for part in parts)


def _shards_of(parts: list[Part]) -> Iterator[Shard]:
    return chain.from_iterable(part.shards() for part in parts)


def _first_rows(parts: list[Part], count: int) -> Iterator[Shard]:
    """It holds no shard itself, since the worker's budget covers only those that its readers hold."""
    remaining = _shards_of(parts)

    def next_shard() -> Shard | None:
        nonlocal count
        if shard := next(remaining, None) if count else None:
            shard.rows = shard.rows[:count]
            count -= len(shard.rows)
        return shard

    return iter(next_shard, None)
