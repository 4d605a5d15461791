"""Lists of different lengths as two flat arrays, and the index arithmetic that goes with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


def offsets_of(lengths: ArrayLike, dtype: type = np.int64) -> np.ndarray:
    """`[2, 3]` gives `[0, 2, 5]`."""
    lengths = np.asarray(lengths)
    offsets: np.ndarray = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`[10, 20]` and `[2, 3]` give `[10, 11, 20, 21, 22]`."""
    offsets = offsets_of(lengths)
    indices = np.repeat(starts - offsets[:-1], lengths)
    indices += np.arange(offsets[-1])
    return indices


def sums(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The sum of each list, which is 0 for an empty one."""
    return np.diff(offsets_of(values)[offsets])


@dataclass(frozen=True)
class Ragged:
    """Lists end to end: `[[7, 8], [], [9]]` has the `values` `[7, 8, 9]` and the `offsets` `[0, 2, 2, 3]`."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]], dtype: DTypeLike = np.int32) -> "Ragged":
        offsets = offsets_of(np.fromiter(map(len, lists), np.int64, len(lists)))
        return cls(np.fromiter(chain.from_iterable(lists), dtype, offsets[-1]), offsets)

    @classmethod
    def of_bytes(cls, items: Sequence[bytes]) -> "Ragged":
        return cls(np.frombuffer(b"".join(items), np.uint8), offsets_of(list(map(len, items))))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def owners(self) -> np.ndarray:
        """For each value, the list that it is in."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def take(self, indices: np.ndarray) -> "Ragged":
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        return Ragged(self.values[ranges(starts, lengths)], offsets_of(lengths))

    def replaced(self, indices: np.ndarray, others: "Ragged") -> "Ragged":
        """With the lists at the rising `indices` exchanged for `others`."""
        if len(indices) in (0, len(self)):
            return others if len(indices) else self
        lengths = self.lengths
        lengths[indices] = others.lengths
        kept = np.split(self.values, np.stack([self.offsets[indices], self.offsets[indices + 1]], axis=1).ravel())
        kept[1::2] = np.split(others.values, others.offsets[1:-1])
        return Ragged(np.concatenate(kept), offsets_of(lengths))

    def framed(self, opening: Sequence[int], opens: np.ndarray, closing: Sequence[int], closes: np.ndarray) -> "Ragged":
        """With values put before the lists that `opens` marks, and after those that `closes` marks."""
        # `np.insert` keeps the order of equal positions, so additions are listed list by list.
        wanted = np.repeat(np.stack([opens, closes], axis=1), [len(opening), len(closing)], axis=1)
        positions = np.repeat(
            np.stack([self.offsets[:-1], self.offsets[1:]], axis=1), [len(opening), len(closing)], axis=1
        )
        additions = np.broadcast_to(np.array([*opening, *closing], self.values.dtype), wanted.shape)
        return Ragged(
            np.insert(self.values, positions[wanted], additions[wanted]), offsets_of(self.lengths + wanted.sum(axis=1))
        )

    def ends_with(self, value: int | None) -> np.ndarray:
        return self._has_at(self.offsets[1:] - 1, value)

    def starts_with(self, value: int | None) -> np.ndarray:
        return self._has_at(self.offsets[:-1], value)

    def _has_at(self, positions: np.ndarray, value: int | None) -> np.ndarray:
        found = self.lengths > 0
        found[found] = self.values[positions[found]] == value
        return found
