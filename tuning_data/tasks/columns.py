"""The columns of token ids that planned rows are served as. Tokens are gathered only when they are asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tuning_data.plan.pieces import BOS, Plan
from tuning_data.store.block import IGNORE
from tuning_data.store.origins import Origins
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.rows import INTEGERS, list_array
from tuning_data.store.token_store import TokenStore

_LABEL_CEILINGS = np.array([IGNORE, np.iinfo(np.int32).max], np.int32)  # of an untrained token, and of a trained one


class PlannedRows:
    """The base of all `Rows` that a plan describes. A subclass adds `schema` and `take`."""

    def __init__(self, store: TokenStore, plan: Plan) -> None:
        self._store, self._plan = store, plan
        self.lengths, self.phase_sizes = plan.row_lengths, plan.phase_sizes

    def origins(self, rows: np.ndarray) -> Origins:
        """An added BOS counts with the piece after it, and a pair's two sides count as one piece."""
        plan, sides = self._plan.take(rows), self._store.sequences_per_example
        is_last = (plan.sequences != BOS) & (plan.sequences % sides == sides - 1)
        origins = self._store.origins(plan.sequences[is_last] // sides)
        origins["tokens"] = np.diff(np.cumsum(plan.piece_lengths)[is_last], prepend=0)
        return Origins(self._store.files, Ragged(origins, offsets_of(is_last)[plan.offsets]))


class CausalRows(PlannedRows):
    """`input_ids` and `labels`; and when packed, `seq_lengths` of each document, or of the row if they may mingle."""

    def __init__(self, store: TokenStore, plan: Plan, bos_id: int | None, *, packed: bool, isolated: bool) -> None:
        super().__init__(store, plan)
        self._bos_id, self._isolated = bos_id, isolated
        names = ("input_ids", "labels", "seq_lengths") if packed else ("input_ids", "labels")
        self.schema = pa.schema(dict.fromkeys(names, INTEGERS))

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan = self._plan.take(rows)
        edges = offsets_of(plan.piece_lengths)
        opens_document = np.zeros(len(edges), bool)
        opens_document[1:] = (plan.sequences != BOS) & self._isolated
        opens_document[plan.offsets] = True
        columns = {
            "seq_lengths": list_array(np.diff(edges[opens_document]), np.cumsum(opens_document)[plan.offsets] - 1)
        }
        if "input_ids" in names or "labels" in names:
            ids = _gather_ids(self._store, plan, self._bos_id)
            columns["input_ids"] = list_array(ids, edges[plan.offsets])
        if "labels" in names:
            spans = plan.trained_spans(self._store.spans)
            runs = np.diff((spans.values + edges[spans.owners, None]).ravel(), prepend=0, append=len(ids))
            labels = np.repeat(np.resize(_LABEL_CEILINGS, len(runs)), runs)
            np.minimum(labels, ids, out=labels)  # three times as fast as `np.where`
            columns["labels"] = list_array(labels, edges[plan.offsets])
        return columns


class PairRows(PlannedRows):
    """A column for each of an example's two sequences, and `margin` where any pair has one."""

    def __init__(
        self, store: TokenStore, plan: Plan, names: tuple[str, str], kept_endings: Sequence[int] = (0, 0)
    ) -> None:
        """A side that is cut still ends with so many of its own last tokens as `kept_endings` says."""
        super().__init__(store, plan)
        self._names, self._kept_endings = names, kept_endings
        self.schema = pa.schema(dict.fromkeys(names, INTEGERS) | ({"margin": pa.float32()} if store.has_extras else {}))
        self.lengths = plan.piece_lengths.reshape(-1, 2).max(axis=1)

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan = self._plan.take(rows)
        sides = Ragged(_gather_ids(self._store, plan, None), offsets_of(plan.piece_lengths))
        lengths = self._store.lengths[plan.sequences]
        for at in np.flatnonzero(plan.stops < lengths) if any(self._kept_endings) else ():
            count, stops = self._kept_endings[at % 2], lengths[at : at + 1]
            (ending,) = self._store.slices(plan.sequences[at : at + 1], stops - count, stops)
            sides[at][plan.stops[at] - count :] = ending
        first, second = (sides.take(np.arange(side, len(sides), 2)) for side in (0, 1))
        columns = {name: list_array(side.values, side.offsets) for name, side in zip(self._names, (first, second))}
        if "margin" in names:
            margins = [extras.get("margin", 0.0) for extras in self._store.extras(plan.sequences[::2] // 2)]
            columns["margin"] = pa.array(margins, pa.float32())
        return columns


class UncorruptedRows(PlannedRows):
    """Text that is yet to be corrupted, and the denoiser that its length was chosen for."""

    schema = pa.schema({"input_ids": INTEGERS, "denoiser": pa.int32()})

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        plan = self._plan.take(rows)
        ids = list_array(_gather_ids(self._store, plan, None), offsets_of(plan.row_lengths))
        return {"input_ids": ids, "denoiser": pa.array(plan.kinds, pa.int32())}


def _gather_ids(store: TokenStore, plan: Plan, bos_id: int | None) -> np.ndarray:
    pieces = store.slices(np.maximum(plan.sequences, 0), plan.starts, plan.stops)
    for lead in np.flatnonzero(plan.sequences == BOS):
        pieces[lead] = np.array([bos_id], np.int32)
    return np.concatenate(pieces, dtype=np.int32, casting="unsafe") if pieces else np.zeros(0, np.int32)
