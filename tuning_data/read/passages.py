"""Finding the texts that quote others, for a whole shard at a time.

A *passage* is what counts as a quote: any 13 words in a row of a known text, or the whole of one with 8 to 12. Its
*stem* is its first letters, in up to four blocks of 8 bytes. From every word of the searched texts, blocks are hashed
for as long as a table says that some stem begins so. The few places that reach a stem's end are then compared letter
by letter, so no collision of hashes makes a match.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tuning_data.read.words import WORD, Words
from tuning_data.store.ragged import offsets_of, sums

LONG_QUOTE, SHORTEST_QUOTE = 13, 8  # in words
_FEWEST_QUOTING = 5  # words: "12345678" has the letters of "1 2 3 4 5 6 7 8", and is no quote of it

_BLOCK, _STEM_BLOCKS = 8, 4
_SLOTS_PER_PASSAGE = 8
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Quote(NamedTuple):
    known_text: int
    words: str


class Passages:
    """Those of some known texts, which are given as `Words.weighed` makes them."""

    def __init__(self, words: Words, weights: np.ndarray) -> None:
        self._words = words
        firsts, stops = _passages(words, weights)
        # A slot has two bits for each block: whether a stem reaches so far, and whether one ends there.
        bits = max(len(firsts) * _SLOTS_PER_PASSAGE, 1 << 16).bit_length()
        self._table, self._shift = np.zeros(1 << bits, np.uint8), np.uint64(64 - bits)
        blocks, starts = _blocks(self._words), self._words.edges[firsts]
        depths = np.minimum((self._words.edges[stops] - starts) // _BLOCK, _STEM_BLOCKS)
        stems = np.zeros(len(firsts), np.uint64)
        for depth in range(_STEM_BLOCKS):
            own = np.flatnonzero(depths > depth)
            stems[own] = _hashed(stems[own], blocks[starts[own] + depth * _BLOCK])
            slots = self._slots(stems[own])
            self._table[slots] |= _reaches(depth)
            self._table[slots[depths[own] == depth + 1]] |= _ends(depth)
        order = np.argsort(stems)
        self._stems, self._firsts, self._stops = stems[order], firsts[order], stops[order]
        self._compared: dict[int, dict[int, dict[bytes, list[int]]]] = {}

    def quotes_in(self, texts: Sequence[str]) -> dict[int, Quote]:
        """One for each of the texts that has any."""
        words = Words.of(texts)
        firsts, stems = self._stems_in(words)
        lows, highs = np.searchsorted(self._stems, stems), np.searchsorted(self._stems, stems, "right")
        candidates = np.stack([words.texts_of(firsts), highs - lows, firsts, lows])[:, highs > lows]
        owners, *columns = candidates[:, np.lexsort(candidates[::-1])]
        quotes = {}
        for own in np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners)) + 1):
            if equals := _rarest(self._found(words, *(column[own].tolist() for column in columns))):
                first, stop = self._firsts[equals[0]], self._stops[equals[0]]
                quotes[owners.item(own[0])] = Quote(int(self._words.texts_of(first)), self._words.spelt(first, stop))
        return quotes

    def _stems_in(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The words at which a stem may begin, and its hash."""
        blocks, starts = _blocks(words), words.edges[:-1]
        hashes, found = np.zeros(len(starts), np.uint64), []
        for depth in range(_STEM_BLOCKS):
            hashes = _hashed(hashes, blocks[depth * _BLOCK :][starts])
            marks = self._table.take(self._slots(hashes))
            reaching = np.flatnonzero(marks & _reaches(depth) != 0)
            starts, hashes = starts[reaching], hashes[reaching]
            ending = marks[reaching] & _ends(depth) != 0
            found.append((np.searchsorted(words.edges, starts[ending]), hashes[ending]))
        firsts, stems = map(np.concatenate, zip(*found))
        return firsts, stems

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return (hashes >> self._shift).view(np.int64)

    def _found(self, words: Words, counts: list[int], firsts: list[int], lows: list[int]) -> Iterator[list[int]]:
        """At each `first` word, one of `count` passages from `low` on may begin. Each that does, with its equals."""
        for count, first, low in zip(counts, firsts, lows):
            start = words.edges.item(first)
            for length, passages in self._by_letters(low, count).items():
                if equals := passages.get(words.letters[start : start + length]):
                    stop = words.edges.searchsorted(start + length)
                    if words.edges[stop] == start + length and stop - first >= _FEWEST_QUOTING:
                        yield equals

    def _by_letters(self, low: int, count: int) -> dict[int, dict[bytes, list[int]]]:
        """The passages of one stem, by their length first. It is kept, as there may be thousands."""
        if low not in self._compared:
            own = self._compared[low] = {}
            edges = self._words.edges
            for passage in sorted(range(low, low + count), key=self._firsts.item):
                letters = self._words.letters[edges[self._firsts[passage]] : edges[self._stops[passage]]]
                own.setdefault(len(letters), {}).setdefault(letters, []).append(passage)
        return self._compared[low]


def _rarest(found: Iterator[list[int]]) -> list[int]:
    """Known texts may share a preamble, which does not tell which of them is quoted."""
    rarest: list[int] = []
    for equals in found:
        if len(equals) == 1:
            return equals
        rarest = min(rarest or equals, equals, key=len)
    return rarest


def have_passages(words: Words, weights: np.ndarray) -> np.ndarray:
    """For each text, whether it is long enough to be quoted."""
    with_ends = sums(weights, np.concatenate([[0], words.text_ends + 1]))
    return with_ends - WORD >= SHORTEST_QUOTE * WORD


def _passages(words: Words, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first word of each, and the word after its last."""
    before = offsets_of(weights)
    sizes = np.diff(words.text_ends, prepend=-1)
    stops = np.minimum(np.searchsorted(before, before[:-1] + LONG_QUOTE * WORD), np.repeat(words.text_ends, sizes))
    needed = np.full(len(weights), LONG_QUOTE * WORD)
    needed[words.text_ends - sizes + 1] = SHORTEST_QUOTE * WORD  # from a text's first word, less is all of it
    firsts = np.flatnonzero(before[stops] - before[:-1] >= needed)
    return firsts, stops[firsts]


def _blocks(words: Words) -> np.ndarray:
    """The 8 bytes from each letter on, as a number. They overlap in memory."""
    padded = words.letters + bytes(_BLOCK * _STEM_BLOCKS)
    return np.ndarray(len(padded) - _BLOCK + 1, np.uint64, padded, strides=(1,))


def _hashed(hashes: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    return (hashes + blocks) * _MULTIPLIER


def _reaches(depth: int) -> np.uint8:
    return np.uint8(1 << depth)


def _ends(depth: int) -> np.uint8:
    return np.uint8(1 << _STEM_BLOCKS + depth)
