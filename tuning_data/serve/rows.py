"""Sources of rows: what they have in common, stored ones, and those that add to another."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features, List, Value

from tuning_data.serve.records import with_exact_json
from tuning_data.store.ragged import Ragged, offsets_of, ranges

INTEGERS = List(Value("int32"))
_PACKS_AT_ONCE = 4096


class Rows(Protocol):
    @property
    def features(self) -> Features: ...

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each row, known without reading them."""

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        """Arrow arrays for at least the named columns."""


def list_array(values: np.ndarray, offsets: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values.astype(np.int32, copy=False))


class StoredRows:
    """The rows of a `datasets.Dataset` as it was loaded."""

    def __init__(self, dataset: Any) -> None:
        self._table = dataset.data
        self.features = with_exact_json(dataset.features)

    @cached_property
    def lengths(self) -> np.ndarray:
        names = [name for name in ("input_ids", "chosen_ids", "rejected_ids") if name in self.features]
        lengths = [pc.list_value_length(self._table.column(name)).to_numpy() for name in names]
        return np.max(lengths, axis=0) if names else np.zeros(len(self._table), np.int32)

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        is_run = not len(rows) or (np.diff(rows) == 1).all()
        table = (
            self._table.fast_slice(int(rows[0]) if len(rows) else 0, len(rows))
            if is_run
            else self._table.fast_gather(rows)
        )
        return {name: table[name].combine_chunks() for name in names}


class SealedRows:
    """Unpacked rows with `seq_lengths`, by which the collator can tell if something has cut them since."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self.features = Features({**rows.features, "seq_lengths": INTEGERS})
        self.lengths = rows.lengths

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        columns = self._rows.take(rows, [name for name in names if name != "seq_lengths"])
        return columns | {"seq_lengths": list_array(self.lengths[rows], np.arange(len(rows) + 1))}


def sealed(rows: Rows) -> Rows:
    return rows if "seq_lengths" in rows.features else SealedRows(rows)


class DocumentRows:
    """The documents of packed rows, each as a row."""

    def __init__(self, packs: Rows) -> None:
        self._packs = packs
        self.features = Features({name: kind for name, kind in packs.features.items() if name != "seq_lengths"})
        parts = np.array_split(np.arange(len(packs.lengths)), -(-len(packs.lengths) // _PACKS_AT_ONCE))
        documents = Ragged.concatenate(
            [ragged_view(packs.take(part, ["seq_lengths"])["seq_lengths"]) for part in parts]
        )
        self.lengths, self._pack_of = documents.values, documents.owners
        edges = offsets_of(self.lengths)
        self._starts = edges[:-1] - edges[documents.offsets[self._pack_of]]  # within their packs

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        packs, places = np.unique(self._pack_of[rows], return_inverse=True)
        columns, lengths = self._packs.take(packs, names), self.lengths[rows]
        tokens = ranges(offsets_of(self._packs.lengths[packs])[places] + self._starts[rows], lengths)
        return {name: list_array(ragged_view(columns[name]).values[tokens], offsets_of(lengths)) for name in names}


class BatchRows:
    """Groups of rows, each as one packed row that makes a whole batch."""

    def __init__(self, rows: Rows, groups: Ragged) -> None:
        self._rows, self._groups = sealed(rows), groups
        self.features = self._rows.features
        self.lengths = np.add.reduceat(rows.lengths[groups.values], groups.offsets[:-1])

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        groups = self._groups.take(rows)
        columns = self._rows.take(groups.values, names)
        parts = {name: ragged_view(columns[name]) for name in names}
        return {name: list_array(part.values, part.offsets[groups.offsets]) for name, part in parts.items()}


class MeasuredRows:
    """Rows with a column of their lengths, which a length-grouping sampler reads in place of the tokens."""

    def __init__(self, rows: Rows, name: str) -> None:
        self._rows, self._name = rows, name
        self.features = Features({**rows.features, name: Value("int64")})
        self.lengths = rows.lengths

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        others = [name for name in names if name != self._name]
        columns = self._rows.take(rows, others) if others else {}
        return columns | {self._name: pa.array(self.lengths[rows], pa.int64())}


class NoiseKeyedRows:
    """Rows with a `noise_key` made of the epoch and the position, from which the UL2 collator draws their noise."""

    def __init__(self, rows: Rows, epoch: Any) -> None:
        self._rows, self._epoch = rows, epoch
        self.features = Features({**rows.features, "noise_key": Value("int64")})
        self.lengths = rows.lengths

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        columns = self._rows.take(rows, [name for name in names if name != "noise_key"])
        return columns | {"noise_key": pa.array(rows + (int(self._epoch) << 36), pa.int64())}


def ragged_view(column: pa.ListArray) -> Ragged:
    offsets = column.offsets.to_numpy()
    return Ragged(column.values.to_numpy()[offsets[0] : offsets[-1]], offsets - offsets[0])


def as_dicts(rows: Rows, indices: np.ndarray, names: Sequence[str], *, arrays: bool) -> list[dict[str, Any]]:
    """With `arrays`, tokens stay in NumPy, which saves a Python object for each on the way to the collator."""
    columns = rows.take(indices, names)
    values = []
    for name in names:
        if rows.features[name] == INTEGERS:
            view = ragged_view(columns[name])
            flat, edges = view.values if arrays else view.values.tolist(), view.offsets.tolist()
            values.append([flat[start:stop] for start, stop in pairwise(edges)])
        else:
            values.append(rows.features.decode_column(columns[name].to_pylist(), name))
    return [dict(zip(names, row)) for row in zip(*values)]
