"""The columns that hold a row's media, by reference. In a pack, one more says which document each belongs to."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tuning_data.media import MEDIA_COLUMNS, Medium
from tuning_data.plan.pieces import Plan
from tuning_data.store.ragged import offsets_of, ranges
from tuning_data.store.rows import INTEGERS, Rows, WithColumn, joined_lists, list_array, ragged_view
from tuning_data.store.token_store import TokenStore

REFERENCES = pa.list_(pa.large_string())
COUNTS = pa.field("media_counts", INTEGERS)  # for each document in turn, its images, audio clips and videos


class MediaRows:
    """Planned rows of ids, with the media that remain after each is cut. Each piece of the plan is a document."""

    def __init__(self, rows: Rows, store: TokenStore, plan: Plan, media: Sequence[Medium]) -> None:
        self._rows, self._store, self._plan = rows, store, plan
        self.lengths, self.origins, self.phase_sizes = rows.lengths, rows.origins, rows.phase_sizes
        counts = [COUNTS] if "seq_lengths" in rows.schema.names else []
        self.schema = pa.schema([*rows.schema, *(pa.field(medium.column, REFERENCES) for medium in media), *counts])

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        columns = self._rows.take(rows, names)
        if all(name in self._rows.schema.names for name in names):
            return columns
        plan = self._plan.take(rows)
        pieces = list(map(self._kept, self._store.extras(plan.sequences), plan.sequences, plan.stops))
        of_pieces = {name: pa.array([piece[name] for piece in pieces], REFERENCES) for name in MEDIA_COLUMNS}
        of_pieces[COUNTS.name] = _counts(of_pieces, len(pieces))
        return columns | {name: joined_lists(column, plan.offsets) for name, column in of_pieces.items()}

    def _kept(self, extras: dict[str, Any], sequence: int, stop: int) -> dict[str, list[str]]:
        spans, before = self._store.spans[sequence], extras.get("replies_before", {})
        replies = np.inf if stop == self._store.lengths[sequence] else (spans[:, 0] < stop).sum()
        return {
            name: [each for each, count in zip(extras.get(name, ()), before.get(name, ())) if count < replies]
            for name in MEDIA_COLUMNS
        }


def with_media_counts(rows: Rows) -> Rows:
    """Unpacked rows as packs of one document."""
    names = [name for name in MEDIA_COLUMNS if name in rows.schema.names]
    if not names or COUNTS.name in rows.schema.names:
        return rows
    return WithColumn(rows, COUNTS, partial(_counts_of_rows, rows, names))


def media_of_documents(packs: dict[str, Any], name: str, documents: np.ndarray) -> pa.ListArray:
    """One column for some documents of some packs. The documents count through all those packs."""
    counts = ragged_view(packs[COUNTS.name]).values[MEDIA_COLUMNS.index(name) :: len(MEDIA_COLUMNS)]
    references = packs[name].flatten().take(ranges(offsets_of(counts)[documents], counts[documents]))
    return pa.ListArray.from_arrays(pa.array(offsets_of(counts[documents]), pa.int32()), references)


def _counts_of_rows(rows: Rows, names: list[str], numbers: np.ndarray) -> pa.ListArray:
    return _counts(rows.take(numbers, names), len(numbers))


def _counts(columns: dict[str, Any], documents: int) -> pa.ListArray:
    counts = np.zeros((documents, len(MEDIA_COLUMNS)), np.int32)
    for at, name in enumerate(MEDIA_COLUMNS):
        if name in columns:
            counts[:, at] = pc.list_value_length(columns[name]).to_numpy()
    return list_array(counts.ravel(), np.arange(documents + 1) * len(MEDIA_COLUMNS))
