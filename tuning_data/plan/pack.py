"""Packing: grouping rows so that each group nearly fills `max_length`."""

from bisect import bisect_left, insort

import numpy as np

from tuning_data.store.ragged import Ragged, offsets_of


def best_fit(lengths: np.ndarray, capacity: int) -> Ragged:
    """Best-fit decreasing: each row, longest first, goes to the fullest pack that has room for it.

    Rows of one length and packs with the same room are interchangeable, so they move in bulk. Packs come in the order
    of their longest rows, which keeps a mix as even as it was.
    """
    shortfall = (capacity - lengths).astype(np.uint16 if capacity < 2**16 else np.uint32)  # 16 bits sort by radix
    order = np.argsort(shortfall, kind="stable").astype(np.int32)
    histogram = np.bincount(shortfall)
    open_packs = _OpenPacks()
    packs = np.empty(len(lengths), np.int32)  # of the rows in `order`
    openers = [np.zeros(0, np.int32)]
    placed = opened = 0
    for gap in np.flatnonzero(histogram).tolist():
        length, waiting = capacity - gap, int(histogram[gap])
        while waiting:
            room = open_packs.tightest(length) or capacity
            each = min(room // length, waiting)
            if room < capacity:
                chosen = open_packs.take(room, waiting // each)
            else:
                chosen = np.arange(opened, opened + waiting // each, dtype=np.int32)
                openers.append(order[placed : placed + len(chosen) * each : each])
                opened += len(chosen)
            packs[placed : placed + len(chosen) * each] = np.repeat(chosen, each)
            placed += len(chosen) * each
            waiting -= len(chosen) * each
            open_packs.put(room - each * length, chosen)
    ranks = np.empty(opened, np.int32)
    ranks[np.argsort(np.concatenate(openers))] = np.arange(opened)
    packs_of_rows = np.empty(len(lengths), np.int32)
    packs_of_rows[order] = ranks[packs]
    del order, packs
    return Ragged(_stable_order(packs_of_rows), offsets_of(np.bincount(packs_of_rows, minlength=opened)))


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """As a stable `argsort`, several times faster: each key carries its position through a plain sort."""
    tagged = keys.astype(np.int64)
    tagged <<= 32
    tagged |= np.arange(len(keys), dtype=np.uint32)
    tagged.sort()
    return tagged.astype(np.int32)


class _OpenPacks:
    """The open packs, by the room that they have left."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._packs: dict[int, list[np.ndarray]] = {}

    def tightest(self, length: int) -> int | None:
        at = bisect_left(self._rooms, length)
        return self._rooms[at] if at < len(self._rooms) else None

    def take(self, room: int, most: int) -> np.ndarray:
        stack = self._packs[room]
        packs = stack.pop()
        if len(packs) > most:
            stack.append(packs[most:])
        elif not stack:
            del self._packs[room], self._rooms[bisect_left(self._rooms, room)]
        return packs[:most]

    def put(self, room: int, packs: np.ndarray) -> None:
        if room:
            if room not in self._packs:
                insort(self._rooms, room)
            self._packs.setdefault(room, []).append(packs)
