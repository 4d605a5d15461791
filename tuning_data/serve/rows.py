"""Sources of rows, which gather tokens only when rows are asked for."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features, List, Value

from tuning_data.plan.rows import BOS, Plan
from tuning_data.serve.records import with_exact_json
from tuning_data.store.block import IGNORE
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.tokens import TokenStore

INTEGERS = List(Value("int32"))


class Rows(Protocol):
    @property
    def features(self) -> Features: ...

    @property
    def lengths(self) -> np.ndarray:
        """The tokens in each row, known without reading them."""

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        """Arrow arrays for at least the named columns."""


def _lists(values: np.ndarray, offsets: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values.astype(np.int32, copy=False))


class CausalRows:
    """`input_ids` and `labels`; and when packed, `seq_lengths` of each document, or of the row if they may mingle."""

    def __init__(self, store: TokenStore, plan: Plan, bos_id: int | None, *, packed: bool, isolated: bool) -> None:
        self._store, self._plan, self._bos_id, self._isolated = store, plan, bos_id, isolated
        self.features = Features(dict.fromkeys(("input_ids", "labels", "seq_lengths")[: 2 + packed], INTEGERS))
        self.lengths = plan.row_lengths

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan = self._plan.take(rows)
        edges = offsets_of(plan.piece_lengths)
        opens_document = np.zeros(len(edges), bool)
        opens_document[1:] = (plan.sequences != BOS) & self._isolated
        opens_document[plan.offsets] = True
        columns = {"seq_lengths": _lists(np.diff(edges[opens_document]), np.cumsum(opens_document)[plan.offsets] - 1)}
        if "input_ids" in names or "labels" in names:
            ids = gather_ids(self._store, plan, self._bos_id)
            columns["input_ids"] = _lists(ids, edges[plan.offsets])
        if "labels" in names:
            spans = plan.trained_spans(self._store.spans)
            runs = np.diff((spans.values + edges[spans.owners, None]).ravel(), prepend=0, append=len(ids))
            labels = np.where(np.repeat(np.arange(len(runs)) % 2 == 1, runs), ids, np.int32(IGNORE))
            columns["labels"] = _lists(labels, edges[plan.offsets])
        return columns


class ImageRows(CausalRows):
    """Also `images`: references to those that remain after a row is cut."""

    def __init__(self, store: TokenStore, plan: Plan) -> None:
        super().__init__(store, plan, None, packed=False, isolated=True)
        self.features["images"] = List(Value("large_string"))

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan, images = self._plan.take(rows), []
        for record, sequence, stop in zip(self._store.records(plan.sequences), plan.sequences, plan.stops):
            spans = self._store.spans[sequence]
            replies = np.inf if stop == self._store.lengths[sequence] else (spans[:, 0] < stop).sum()
            images.append(
                [
                    image
                    for image, before in zip(record.get("images", ()), record.get("replies_before", ()))
                    if before < replies
                ]
            )
        return super().take(rows, names) | {"images": pa.array(images, pa.list_(pa.large_string()))}


class PairRows:
    """A column for each of an example's two sequences, and `margin` where any pair has one."""

    def __init__(self, store: TokenStore, plan: Plan, names: tuple[str, str]) -> None:
        self._store, self._plan, self._names = store, plan, names
        self.features = Features(
            dict.fromkeys(names, INTEGERS) | ({"margin": Value("float32")} if store.has_records else {})
        )
        self.lengths = plan.piece_lengths.reshape(-1, 2).max(axis=1)

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan = self._plan.take(rows)
        sides = Ragged(gather_ids(self._store, plan, None), offsets_of(plan.piece_lengths))
        first, second = (sides.take(np.arange(side, len(sides), 2)) for side in (0, 1))
        columns = {name: _lists(side.values, side.offsets) for name, side in zip(self._names, (first, second))}
        if "margin" in names:
            margins = [record.get("margin", 0.0) for record in self._store.records(plan.sequences[::2] // 2)]
            columns["margin"] = pa.array(margins, pa.float32())
        return columns


class RawRows:
    """Text that is yet to be corrupted, and the denoiser that its length was chosen for."""

    features = Features(input_ids=INTEGERS, denoiser=Value("int32"))

    def __init__(self, store: TokenStore, plan: Plan) -> None:
        self._store, self._plan = store, plan
        self.lengths = plan.row_lengths

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan = self._plan.take(rows)
        ids = _lists(gather_ids(self._store, plan, None), offsets_of(plan.row_lengths))
        return {"input_ids": ids, "denoiser": pa.array(plan.kinds, pa.int32())}


def gather_ids(store: TokenStore, plan: Plan, bos_id: int | None) -> np.ndarray:
    pieces = store.slices(np.maximum(plan.sequences, 0), plan.starts, plan.stops)
    for lead in np.flatnonzero(plan.sequences == BOS):
        pieces[lead] = np.array([bos_id], np.int32)
    return np.concatenate(pieces, dtype=np.int32, casting="unsafe") if pieces else np.zeros(0, np.int32)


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
        return columns | {"seq_lengths": _lists(self.lengths[rows], np.arange(len(rows) + 1))}


def sealed(rows: Rows) -> Rows:
    return rows if "seq_lengths" in rows.features else SealedRows(rows)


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
        return {name: _lists(part.values, part.offsets[groups.offsets]) for name, part in parts.items()}


class MeasuredRows:
    """Rows with a column of their lengths, which a length-grouping sampler reads in place of the tokens."""

    def __init__(self, rows: Rows, name: str) -> None:
        self._rows, self._name = rows, name
        self.features = Features({**rows.features, name: Value("int64")})
        self.lengths = rows.lengths

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        others = [name for name in names if name != self._name]
        return (self._rows.take(rows, others) if others else {}) | {
            self._name: pa.array(self.lengths[rows], pa.int64())
        }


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
