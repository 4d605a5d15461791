"""A `datasets.Dataset` over a source of rows.

A transform would do for indexing, but `to_list`, `with_format` and `save_to_disk` look past transforms. So the
laziness lies one level down, in the table. Whatever it does not implement works on a table built in full.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo
from datasets.table import InMemoryTable

from tuning_data.serve.rows import Rows, as_dicts

_BATCH_TOKENS = 1 << 18


class LazyTable(InMemoryTable):
    def __init__(self, rows: Rows, schema: pa.Schema, window: range) -> None:
        self.rows, self._schema, self.window = rows, schema, window

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTable, (self.rows, self._schema, self.window)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyTable":
        return self

    def __len__(self) -> int:
        return len(self.window)

    def __repr__(self) -> str:
        return f"LazyTable({self.column_names}, {len(self)} rows)"

    num_rows = property(__len__)
    schema = property(lambda self: self._schema)
    column_names = property(lambda self: self._schema.names)
    num_columns = property(lambda self: len(self._schema))
    shape = property(lambda self: (len(self), len(self._schema)))
    nbytes = property(
        lambda self: 4 * len(self._schema) * int(self.rows.lengths[self.window.start : self.window.stop].sum())
    )

    @cached_property
    def table(self) -> pa.Table:
        return self.to_reader().read_all()

    def fast_gather(self, indices: Any) -> pa.Table:
        return pa.Table.from_batches(self._gather(np.asarray(indices, np.int64) + self.window.start), self._schema)

    def fast_slice(self, offset: int = 0, length: int | None = None) -> pa.Table:
        return self.slice(offset, length).table

    def to_reader(self, max_chunksize: int | None = None) -> pa.RecordBatchReader:
        batches = self._gather(np.arange(self.window.start, self.window.stop))
        step = max_chunksize or max(len(self), 1)
        pieces = (batch[first : first + step] for batch in batches for first in range(0, len(batch), step))
        return pa.RecordBatchReader.from_batches(self._schema, pieces)

    def slice(self, offset: int = 0, length: int | None = None) -> "LazyTable":
        return LazyTable(self.rows, self._schema, self.window[offset:][:length])

    def select(self, names: Sequence[str]) -> "LazyTable":
        return LazyTable(self.rows, pa.schema(map(self._schema.field, names), self._schema.metadata), self.window)

    def drop(self, names: Sequence[str]) -> "LazyTable":
        return self.select([name for name in self.column_names if name not in names])

    def replace_schema_metadata(self, metadata: Any = None) -> "LazyTable":
        return LazyTable(self.rows, self._schema.with_metadata(metadata or {}), self.window)

    def _gather(self, indices: np.ndarray) -> Iterator[pa.RecordBatch]:
        """In batches that suit the processor's cache and Arrow's 32-bit offsets."""
        if not len(indices):
            return
        batch_numbers = np.cumsum(self.rows.lengths[indices]) // _BATCH_TOKENS
        for part in np.split(indices, np.flatnonzero(np.diff(batch_numbers)) + 1):
            columns = self.rows.take(part, self.column_names)
            yield pa.record_batch([columns[name] for name in self.column_names], schema=self._schema)


class RowDataset(Dataset):
    def __getitems__(self, keys: list[int]) -> list[dict[str, Any]]:
        """What a DataLoader calls. Its rows hold arrays, where indexing gives lists."""
        table = self.data
        if not isinstance(table, LazyTable) or self._indices is not None or self._format_type or self._format_columns:
            return super().__getitems__(keys)
        indices = np.array([table.window[key] for key in keys])
        return as_dicts(table.rows, indices, table.column_names, arrays=True)


def as_dataset(rows: Rows, fingerprint: str) -> RowDataset:
    table = LazyTable(rows, rows.features.arrow_schema, range(len(rows.lengths)))
    return RowDataset(table, info=DatasetInfo(features=rows.features), fingerprint=fingerprint)
