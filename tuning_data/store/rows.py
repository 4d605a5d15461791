"""`Rows`: finished training rows as a table whose cells are made when they are asked for."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tuning_data.store.origins import Origins
from tuning_data.store.ragged import Ragged

INTEGERS = pa.list_(pa.int32())
IMAGE_FILES = pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()}))  # as `datasets` stores a list of images

# A batch of Arrow data should suit the processor's cache, and must suit Arrow's 32-bit offsets.
_BATCH_TOKENS = 1 << 18
_BATCH_ROWS = 4096


class Rows(Protocol):
    """Planned rows, saved rows and a stream's buffer all look like this to whoever serves them."""

    @property
    def schema(self) -> pa.Schema: ...

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each row, known without reading them."""

    @property
    def phase_sizes(self) -> Sequence[int]:
        """How many rows each of the `phases` has, one after another. Empty where rows may come in any order."""

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        """Arrow arrays for at least the named columns."""

    def origins(self, rows: np.ndarray) -> Origins | None:
        """Where the rows were read from. None for a `tokenized_path` of version 1, which did not store that."""


class WithColumn:
    """Rows with one more column, which `values` makes from the rows' numbers."""

    def __init__(self, rows: Rows, field: pa.Field, values: Callable[[np.ndarray], Any]) -> None:
        self._rows, self._field, self._values = rows, field, values
        self.schema = pa.schema([*(other for other in rows.schema if other.name != field.name), field])
        self.lengths, self.origins, self.phase_sizes = rows.lengths, rows.origins, rows.phase_sizes

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        others = [name for name in names if name != self._field.name]
        columns = self._rows.take(rows, others) if others else {}
        return columns | {self._field.name: pa.array(self._values(rows), self._field.type)}


def with_seq_lengths(rows: Rows) -> Rows:
    """Unpacked rows as packs of one document. By `seq_lengths`, a collator can tell if a row has been cut since."""
    if "seq_lengths" in rows.schema.names:
        return rows
    return WithColumn(rows, pa.field("seq_lengths", INTEGERS), partial(_each_in_a_list, rows.lengths))


def _each_in_a_list(values: np.ndarray, rows: np.ndarray) -> pa.ListArray:
    return list_array(values[rows], np.arange(len(rows) + 1))


def list_array(values: np.ndarray, offsets: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values.astype(np.int32, copy=False))


def joined_lists(column: pa.ListArray, edges: np.ndarray) -> pa.ListArray:
    """The lists between each two edges, as one."""
    return pa.ListArray.from_arrays(pa.array(column.offsets.to_numpy()[edges], pa.int32()), column.values)


def ragged_view(column: pa.ListArray) -> Ragged:
    offsets = column.offsets.to_numpy()
    return Ragged(column.values.to_numpy()[offsets[0] : offsets[-1]], offsets - offsets[0])


def as_batches(rows: Rows, indices: np.ndarray, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The columns that `schema` names."""
    if not len(indices):
        return
    sizes = np.maximum(rows.lengths[indices], _BATCH_TOKENS // _BATCH_ROWS)
    for part in np.split(indices, np.flatnonzero(np.diff(np.cumsum(sizes) // _BATCH_TOKENS)) + 1):
        columns = rows.take(part, schema.names)
        yield pa.record_batch([columns[name] for name in schema.names], schema=schema)


def as_dicts(rows: Rows, indices: np.ndarray, names: Sequence[str], *, arrays: bool) -> list[dict[str, Any]]:
    """With `arrays`, tokens stay in NumPy, which saves a Python object for each on the way to the collator."""
    columns = rows.take(indices, names)
    return [dict(zip(names, row)) for row in zip(*(_cells(columns[name], arrays) for name in names))]


def _cells(column: pa.Array, arrays: bool) -> list[Any]:
    if column.type == INTEGERS:
        view = ragged_view(column)
        flat = view.values if arrays else view.values.tolist()
        return [flat[start:stop] for start, stop in pairwise(view.offsets.tolist())]
    if isinstance(column.type, pa.JsonType):
        return [text and json.loads(text) for text in column.to_pylist()]
    return column.to_pylist()
