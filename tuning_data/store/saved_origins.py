"""The origins of a `tokenized_path`'s rows: a flat table for each split, with a line for each piece of each row.

They lie beside the splits, and not in them, so that the splits hold only what a trainer takes.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from tuning_data.store.arrow_rows import read_table
from tuning_data.store.origins import ORIGIN, Origins, SourceFile
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.rows import Rows

_FIELDS = "file", "line", "row", "tokens"
_SCHEMA = pa.schema([("training_row", pa.int64()), *((name, pa.from_numpy_dtype(ORIGIN[name])) for name in _FIELDS)])
_ROWS_AT_ONCE = 1 << 16


def origins_file(folder: Path, split: str) -> Path:
    return folder / "origins" / f"{split}.arrow"


def write_origins(file: Path, rows: Rows) -> list[SourceFile]:
    """Returns the files that the table's `file` numbers refer to."""
    file.parent.mkdir(exist_ok=True)
    with pa.ipc.new_stream(str(file), _SCHEMA) as writer:
        for first in range(0, len(rows.lengths), _ROWS_AT_ONCE):
            origins = rows.origins(np.arange(first, min(first + _ROWS_AT_ONCE, len(rows.lengths))))
            assert origins is not None
            files = list(origins.files)
            columns = [origins.pieces.owners + first, *(origins.pieces.values[name].copy() for name in _FIELDS)]
            writer.write_batch(pa.record_batch(columns, schema=_SCHEMA))
    return files


class SavedOrigins:
    """Gives the origins of one split's rows. The file is mapped at once, and read when they are first asked for."""

    def __init__(self, file: Path | None, files: Sequence[SourceFile]) -> None:
        """Version 1 has no `file`."""
        self._table, self.files = read_table(file) if file else None, files

    def __call__(self, rows: np.ndarray) -> Origins | None:
        return self._all and self._all.take(rows)

    @cached_property
    def _all(self) -> Origins | None:
        if (table := self._table) is None:
            return None
        pieces = np.zeros(len(table), ORIGIN)
        for name in _FIELDS:
            pieces[name] = table[name].to_numpy()
        return Origins(self.files, Ragged(pieces, offsets_of(np.bincount(table["training_row"].to_numpy()))))
