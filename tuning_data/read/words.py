"""Many texts as one run of letters and digits, with the places where their words begin. No word is a Python object.

"Don't, STOP!" has the letters `dontstop`, and words that begin at 0, 3 and 4. Case, accents, Unicode forms, punctuation
and white space leave no trace in the letters, so two spellings of a text differ only in where their words begin.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import regex

from tuning_data.store.ragged import offsets_of

# Lengths of text are in twelfths of a word. In a script without spaces, each letter is taken for a word of less weight.
WORD = 12
_UNSPACED = (
    (regex.compile(r"\p{Han}"), 9),
    (regex.compile(r"[\p{scx=Hiragana}\p{scx=Katakana}]"), 6),
    (regex.compile(r"[\p{Line_Break=Complex_Context}\p{Tibetan}]"), 5),  # Thai, Lao, Khmer and Burmese too
)
_PARTS_WORDS = regex.compile(r"[\s\p{Pd}\N{ZERO WIDTH SPACE}\N{ETHIOPIC WORDSPACE}]")

# In folded text, a byte up to `WORD` is a gap, and says what the word after it weighs.
_PUNCTUATION, _SPACE = bytes([0]), bytes([WORD])
_END = b"\xff"  # a word after each text. UTF-8 has no such byte


@dataclass(frozen=True)
class Words:
    """Word `n` is `letters[edges[n] : edges[n + 1]]`."""

    letters: bytes
    edges: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Words":
        """Punctuation parts words, as a quote may begin or end at any."""
        return cls._split(_folded(texts))[0]

    @classmethod
    def weighed(cls, texts: Sequence[str]) -> tuple["Words", np.ndarray]:
        """As a reader counts them, to whom "10:00" and "don't" are one word each; and what each weighs."""
        folded = _folded(texts).replace(_PUNCTUATION, b"")
        words, starts = cls._split(folded)
        return words, np.frombuffer(folded, np.uint8)[starts - 1]

    @classmethod
    def _split(cls, folded: bytes) -> tuple["Words", np.ndarray]:
        codes = np.frombuffer(folded, np.uint8)
        is_letter = codes > WORD
        starts, stops = (np.flatnonzero(is_letter[1:] != is_letter[:-1]) + 1).reshape(-1, 2).T
        return cls(codes.compress(is_letter).tobytes(), offsets_of(stops - starts)), starts

    @cached_property
    def text_ends(self) -> np.ndarray:
        """For each text, the word that marks its end."""
        return np.flatnonzero(np.frombuffer(self.letters, np.uint8)[self.edges[:-1]] == ord(_END))

    def texts_of(self, words: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.text_ends, words)

    def spelt(self, first: int, stop: int) -> str:
        edges = self.edges[first : stop + 1].tolist()
        return b" ".join([self.letters[start:end] for start, end in pairwise(edges)]).decode()


def _folded(texts: Sequence[str]) -> bytes:
    others = iter(_folded_by_character([text for text in texts if not text.isascii()]))
    folded = [text.encode().translate(_ASCII) if text.isascii() else next(others) for text in texts]
    return _SPACE + (_SPACE + _END + _SPACE).join([*folded, b""])


def _folded_by_character(texts: list[str]) -> list[pa.Buffer]:
    """Python folds each distinct character, and Arrow puts the results together."""
    if not texts:
        return []
    points = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32)
    is_present = np.bincount(points) > 0
    distinct = pa.array(map(_fold, np.flatnonzero(is_present).tolist()), pa.large_binary())
    _, offsets, content = distinct.take((np.cumsum(is_present, dtype=np.int32) - 1)[points]).buffers()
    edges = np.frombuffer(offsets, np.int64)[offsets_of(list(map(len, texts)))]
    return [content[start:stop] for start, stop in pairwise(edges.tolist())]


@cache
def _fold(point: int) -> bytes:
    """By way of upper case, which joins Turkish i with its dotless twin."""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(point)).upper().casefold())
    return b"".join(map(_fold_plain, plain))


def _fold_plain(char: str) -> bytes:
    if _PARTS_WORDS.match(char):
        return _SPACE
    if unicodedata.category(char) in ("Mn", "Mc", "Me", "Cf"):  # accents, and the invisible, such as a soft hyphen
        return b""
    if not char.isalnum():
        return _PUNCTUATION
    weight = next((weight for script, weight in _UNSPACED if script.match(char)), None)
    return bytes([weight]) + char.encode() + _SPACE if weight else char.encode()


_ASCII = b"".join(map(_fold, range(128))).ljust(256)
