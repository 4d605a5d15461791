"""Finished rows in Arrow files: writing them, and serving them from the mapped files."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tuning_data.store.disk import map_file
from tuning_data.store.origins import Origins
from tuning_data.store.ragged import offsets_of
from tuning_data.store.rows import Rows, as_batches

_TOKEN_COLUMNS = "input_ids", "chosen_ids", "rejected_ids"


def write_rows(file: Path, rows: Rows, indices: np.ndarray, schema: pa.Schema) -> None:
    with pa.ipc.new_stream(str(file), schema) as writer:
        for batch in as_batches(rows, indices, schema):
            writer.write_batch(batch)


def read_table(file: Path) -> pa.Table:
    """Its columns are views of the mapped file."""
    return pa.ipc.open_stream(pa.py_buffer(map_file(file))).read_all()


class ArrowRows:
    """The `Rows` in some Arrow files. A subclass says how a pickle finds them again."""

    phase_sizes: Sequence[int] = ()

    def __init__(self, files: Sequence[Path], origins: Callable[[np.ndarray], Origins | None]) -> None:
        self.files, self.origins = [file.absolute() for file in files], origins
        self._table = pa.concat_tables(map(read_table, self.files))
        self._batches = self._table.to_batches()
        self._first_rows = offsets_of(list(map(len, self._batches)))
        self.schema = self._table.schema.remove_metadata()

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of a pair, its longer side. Rows of text count as 0."""
        names = [name for name in _TOKEN_COLUMNS if name in self.schema.names]
        lengths = [pc.list_value_length(self._table[name]).to_numpy() for name in names]
        return np.max(lengths, axis=0) if names else np.zeros(len(self._table), np.int32)

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        if (np.diff(rows) == 1).all():
            table = self._table.slice(int(rows[0]) if len(rows) else 0, len(rows))
        else:  # Arrow's own `take` would first join all batches into one
            batches = np.searchsorted(self._first_rows, rows, "right") - 1
            places = zip(batches.tolist(), (rows - self._first_rows[batches]).tolist())
            table = pa.Table.from_batches([self._batches[batch].slice(row, 1) for batch, row in places])
        return {name: table[name].combine_chunks() for name in names}
