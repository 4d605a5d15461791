"""Origins as a column, so that they stay with their row through whatever a trainer maps, filters and shuffles."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from tuning_data.store.rows import Rows, WithColumn

ORIGINS = pa.field("tuning_data_origins", pa.large_binary())


class Origin(NamedTuple):
    """An `ORIGIN` that names its own file. Without a `path`, nothing is known of the row."""

    dataset: str = ""
    path: str = ""
    offset: int = 0
    line: int = 0
    row: int = 0
    tokens: int = 0


def with_origins(rows: Rows) -> Rows:
    return WithColumn(rows, ORIGINS, partial(origin_cells, rows))


def origin_cells(rows: Rows, indices: np.ndarray) -> list[bytes | None]:
    if (origins := rows.origins(indices)) is None:
        return [None] * len(indices)
    pieces = [(*origins.files[file], *rest) for file, *rest in origins.pieces.values.tolist()]
    return [_encode(pieces[start:stop]) for start, stop in pairwise(origins.pieces.offsets.tolist())]


def origins_of(row: Mapping[str, Any]) -> list[Origin]:
    """One for each of its pieces."""
    return _decode(cell) if (cell := row.get(ORIGINS.name)) else [Origin()]


_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(list[Origin]).decode
