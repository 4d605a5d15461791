"""`Rows` as a `datasets.Dataset`.

A transform would do for indexing, but `to_list`, `with_format` and `save_to_disk` look past transforms. So the
laziness lies one level down, in the table. Whatever it does not implement works on a table built in full. This relies
on private parts of `datasets`, and `tests/adapters/test_private_names.py` notices when they change.
"""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, Json
from datasets.table import InMemoryTable, MemoryMappedTable

from tuning_data.adapters.image_columns import ImageFile
from tuning_data.store.datasets_folder import features_of
from tuning_data.store.rows import IMAGE_FILES, Rows, as_batches, as_dicts
from tuning_data.store.text_cache import CachedText


def as_dataset(rows: Rows, media_dir: str | None = None) -> Dataset:
    info = DatasetInfo(features=_with_exact_json(features_of(rows.schema, partial(ImageFile, media_dir=media_dir))))
    if isinstance(rows, CachedText):  # only a table that names its file has the results of `map` cached
        return TextDataset(MemoryMappedTable.from_file(str(rows.files[0])), info=info, fingerprint=rows.fingerprint)
    table = LazyTable(rows, info.features.arrow_schema, range(len(rows.lengths)))
    return RowDataset(table, info=info, fingerprint=uuid.uuid4().hex)


@dataclass
class ExactJson(Json):
    """`Json` decodes 0.3 as 0.30000000000000004, which would change a rendered tool call."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def _with_exact_json(features: Features) -> Features:
    return Features({name: ExactJson() if own == Json() else own for name, own in features.items()})


class TextDataset(Dataset):
    """A dataset whose `map` is cached. `datasets` reads a cached result with plain `Json`, so that is put right."""

    def map(self, *args: Any, **options: Any) -> Dataset:
        return self._as_own(super().map(*args, **options))

    def select(self, *args: Any, **options: Any) -> Dataset:  # shuffles and splits come through here
        return self._as_own(super().select(*args, **options))

    def add_column(self, *args: Any, **options: Any) -> Dataset:
        return self._as_own(super().add_column(*args, **options))

    def _as_own(self, derived: Dataset) -> Dataset:
        derived.__class__, derived.info.features = type(self), _with_exact_json(derived.features)
        return derived


class LazyTable(InMemoryTable):
    """Some columns of a `selected` range of `rows`. Cells are made when they are read."""

    def __init__(self, rows: Rows, schema: pa.Schema, selected: range) -> None:
        self.rows, self._schema, self.selected = rows, schema, selected

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyTable, (self.rows, self._schema, self.selected)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LazyTable":
        return self

    def __len__(self) -> int:
        return len(self.selected)

    def __repr__(self) -> str:
        return f"LazyTable({self.column_names}, {len(self)} rows)"

    num_rows = property(__len__)
    schema = property(lambda self: self._schema)
    column_names = property(lambda self: self._schema.names)
    num_columns = property(lambda self: len(self._schema))
    shape = property(lambda self: (len(self), len(self._schema)))
    nbytes = property(
        lambda self: 4 * len(self._schema) * int(self.rows.lengths[self.selected.start : self.selected.stop].sum())
    )

    @cached_property
    def table(self) -> pa.Table:
        return self.to_reader().read_all()

    def fast_gather(self, indices: Any) -> pa.Table:
        return pa.Table.from_batches(self._gather(np.asarray(indices, np.int64) + self.selected.start), self._schema)

    def fast_slice(self, offset: int = 0, length: int | None = None) -> pa.Table:
        return self.slice(offset, length).table

    def to_reader(self, max_chunksize: int | None = None) -> pa.RecordBatchReader:
        batches = self._gather(np.arange(self.selected.start, self.selected.stop))
        step = max_chunksize or max(len(self), 1)
        pieces = (batch[first : first + step] for batch in batches for first in range(0, len(batch), step))
        return pa.RecordBatchReader.from_batches(self._schema, pieces)

    def slice(self, offset: int = 0, length: int | None = None) -> "LazyTable":
        return LazyTable(self.rows, self._schema, self.selected[offset:][:length])

    def select(self, names: Sequence[str]) -> "LazyTable":
        return LazyTable(self.rows, pa.schema(map(self._schema.field, names), self._schema.metadata), self.selected)

    def drop(self, names: Sequence[str]) -> "LazyTable":
        return self.select([name for name in self.column_names if name not in names])

    def replace_schema_metadata(self, metadata: Any = None) -> "LazyTable":
        return LazyTable(self.rows, self._schema.with_metadata(metadata or {}), self.selected)

    def _gather(self, indices: np.ndarray) -> Iterator[pa.RecordBatch]:
        return as_batches(self.rows, indices, self._schema)


class RowDataset(Dataset):
    """A dataset over a `LazyTable`, with a quick way to the collator."""

    def __getitems__(self, keys: list[int]) -> list[dict[str, Any]]:
        """What a DataLoader calls. Its rows hold arrays, where indexing gives lists."""
        table, chosen = self.data, self.format
        is_formatted = chosen["type"] or chosen["columns"] != self.column_names
        needs_decoding = IMAGE_FILES in table.schema.types
        if not isinstance(table, LazyTable) or self._indices is not None or is_formatted or needs_decoding:
            return super().__getitems__(keys)
        indices = np.array([table.selected[key] for key in keys])
        return as_dicts(table.rows, indices, table.column_names, arrays=True)
