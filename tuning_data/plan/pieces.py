"""A plan: rows made of pieces of sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tuning_data.store.ragged import Ragged, offsets_of, ranges, sums

BOS = -1  # in place of a sequence: the BOS token, which leads the piece after it


@dataclass(frozen=True)
class Plan:
    """Training rows as numbers. Each row is one or more pieces of the sequences in a `TokenStore`.

    A piece is tokens `start` to `stop` of a sequence; those before `train_from` are context only.
    `offsets` groups pieces into rows. A row of `ul2` also has the number of its denoiser in `kinds`.
    Packs that were made for `share_prefixes` have their sizes in `distinct_lengths`.
    With `phases`, `phase_sizes` says how many of the rows each has.
    """

    sequences: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    train_from: np.ndarray
    offsets: np.ndarray
    kinds: np.ndarray | None = None
    distinct_lengths: np.ndarray | None = None
    phase_sizes: Sequence[int] = ()

    @classmethod
    def of_prefixes(cls, sequences: np.ndarray, stops: np.ndarray, pieces_per_row: int = 1) -> "Plan":
        zeros = _zeros(len(sequences))
        offsets = np.arange(0, len(sequences) + 1, pieces_per_row, dtype=np.int32)
        return cls(sequences.astype(np.int32, copy=False), zeros, stops.astype(np.int32, copy=False), zeros, offsets)

    @classmethod
    def concatenate(cls, plans: Sequence["Plan"]) -> "Plan":
        if len(plans) == 1:
            return plans[0]
        columns = [_joined(column) for column in zip(*(plan._piece_columns for plan in plans))]
        offsets = offsets_of(np.concatenate([np.diff(plan.offsets).astype(np.int32) for plan in plans]))
        kinds = [plan.kinds for plan in plans if plan.kinds is not None]
        return cls(columns[0], columns[1], columns[2], columns[3], offsets, np.concatenate(kinds) if kinds else None)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def _piece_columns(self) -> tuple[np.ndarray, ...]:
        return self.sequences, self.starts, self.stops, self.train_from

    @property
    def piece_lengths(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def row_lengths(self) -> np.ndarray:
        return self.per_row(self.piece_lengths)

    @property
    def computed_lengths(self) -> np.ndarray:
        """The tokens that the model computes for each row."""
        return self.row_lengths if self.distinct_lengths is None else self.distinct_lengths

    def per_row(self, piece_values: np.ndarray) -> np.ndarray:
        """No row is empty, so equal counts mean a piece in each row."""
        return piece_values if len(piece_values) == len(self) else sums(piece_values, self.offsets)

    def take(self, rows: np.ndarray) -> "Plan":
        if len(self.sequences) == len(self):
            pieces, offsets = rows, np.arange(len(rows) + 1, dtype=np.int32)
        else:
            counts = self.offsets[rows + 1] - self.offsets[rows]
            pieces, offsets = ranges(self.offsets[rows], counts), offsets_of(counts)
        sequences, starts, stops, train_from = (_taken(column, pieces) for column in self._piece_columns)
        return Plan(sequences, starts, stops, train_from, offsets, None if self.kinds is None else self.kinds[rows])

    def by_phase(self) -> list["Plan"]:
        edges = offsets_of(self.phase_sizes).tolist()
        return [self.take(np.arange(first, stop)) for first, stop in pairwise(edges)] or [self]

    def grouped(self, groups: Ragged) -> "Plan":
        """A row for each group of rows."""
        taken = self.take(groups.values)
        return Plan(taken.sequences, taken.starts, taken.stops, taken.train_from, taken.offsets[groups.offsets])

    def trained_spans(self, spans: Ragged) -> Ragged:
        """The sequences' trained spans as each piece has them, counted from its start. Some are empty."""
        own = spans.take(np.maximum(self.sequences, 0))
        owners = own.owners
        clipped = np.clip(own.values, self.train_from[owners, None], self.stops[owners, None])
        return Ragged(clipped - self.starts[owners, None], own.offsets)

    def trained_lengths(self, spans: Ragged, step: int = 1 << 20) -> np.ndarray:
        """Of each row, `step` rows at a time to bound the memory."""
        counts = [np.zeros(0, np.int64)]
        for first in range(0, len(self), step):
            part = self.take(np.arange(first, min(first + step, len(self))))
            own = part.trained_spans(spans)
            counts.append(sums(own.values[:, 1] - own.values[:, 0], own.offsets[part.offsets]))
        return np.concatenate(counts)


def _zeros(count: int) -> np.ndarray:
    """Most pieces start at 0. A column of nothing else takes no memory, and stays so through `_taken` and `_joined`."""
    return np.broadcast_to(np.int32(0), count)


def _taken(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return _zeros(len(indices)) if _is_zeros(column) else column[indices]


def _joined(columns: Sequence[np.ndarray]) -> np.ndarray:
    return _zeros(sum(map(len, columns))) if all(map(_is_zeros, columns)) else np.concatenate(columns)


def _is_zeros(column: np.ndarray) -> bool:
    return column.strides == (0,) and not column[:1].any()
