"""Token positions without offsets: where tokens spell their text, their lengths in characters add up to them."""

import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tuning_data.encode.tokenizer.byte_letters import BYTE_TOKEN, byte_of_letter
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.store.ragged import Ragged, offsets_of

_SPACE_MARK = "▁"
_ASCII_PROBE = "".join(map(chr, range(128))) + "  two  spaces\r\n\n ``quotes'' "
_LATER_BYTES = range(0x80, 0xC0)  # of a character in UTF-8
_UNMEASURED = -1
_MARKS_SPACES = (
    {"type": "Prepend", "prepend": _SPACE_MARK},
    {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK},
)


class CharOffsets:
    """Finds where tokens lie in their text, as the fast encoders give no offsets.

    A token's length is the number of characters that start in it. So if "é" is two tokens of one byte each, the first
    has length 1, and the second has length 0 and *starts within* a character.
    """

    def __init__(self, reference: ReferenceTokenizer) -> None:
        self._token_of = reference.backend.id_to_token
        self._added = {index: text for text, index in reference.added_tokens.items()}
        steps = reference.steps("pre_tokenizer") + reference.steps("decoder")
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
        later_letters = "".join(letter for letter, byte in byte_of_letter().items() if byte in _LATER_BYTES)
        self._later_letter = re.compile(f"[{later_letters}]")
        # Tokens are measured when they are first met, since most of a large vocabulary never is.
        self._lengths, self._starts_within = np.zeros(0, np.int16), np.zeros(0, bool)
        self._is_normalized = _normalization_test(reference)
        self._keeps_ascii = not self._is_normalized or self._is_normalized(_ASCII_PROBE)

    def token_spans(self, texts: list[str], char_spans: Ragged, ids: Ragged) -> tuple[Ragged, np.ndarray]:
        """The tokens that overlap each span, and the texts for which that is certain."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        is_certain = np.ones(len(texts), bool)
        if is_normalized := self._is_normalized:
            is_certain[:] = [(self._keeps_ascii and text.isascii()) or is_normalized(text) for text in texts]

        # The narrow sum takes a quarter of the time. The margin is for normalizers that lengthen text.
        edges = offsets_of(self._lengths_of(ids.values), np.int32 if sizes.sum() < 2**26 else np.int64)
        bases = edges[ids.offsets]
        surplus = np.diff(bases) - sizes
        for row in np.flatnonzero(surplus).tolist():
            is_certain[row] &= surplus[row] == 1 and self._has_added_space(texts[row], int(ids[row][0]))

        owners = char_spans.owners
        positions = (char_spans.values + (bases[:-1] + surplus)[owners, None]).astype(edges.dtype)
        starts = np.searchsorted(edges, positions[:, 0], "right") - 1
        stops = self._past_last_character(np.searchsorted(edges, positions[:, 1], "left"), positions[:, 1], edges, ids)
        spans = np.stack([starts, stops], axis=1) - ids.offsets[owners, None]
        spans[char_spans.values[:, 0] == 0, 0] = 0
        return Ragged(spans.astype(np.int32), char_spans.offsets), is_certain

    def _has_added_space(self, text: str, first_id: int) -> bool:
        """Whether the tokenizer has put a space before the text."""
        space = "Ġ" if self._is_byte_level else _SPACE_MARK
        return self._token_of(first_id).startswith(space) and not text.startswith((" ", _SPACE_MARK))

    def _past_last_character(self, stops: np.ndarray, ends: np.ndarray, edges: np.ndarray, ids: Ragged) -> np.ndarray:
        """A span also has the tokens that start within its last character."""
        moving = np.arange(len(stops))
        while len(moving := moving[stops[moving] < len(ids.values)]):
            moving = moving[(edges[stops[moving]] == ends[moving]) & self._starts_within[ids.values[stops[moving]]]]
            stops[moving] += 1
        return stops

    def _lengths_of(self, ids: np.ndarray) -> np.ndarray:
        if (more := int(ids.max(initial=0)) + 1 - len(self._lengths)) > 0:
            self._lengths = np.pad(self._lengths, (0, more), constant_values=_UNMEASURED)
            self._starts_within = np.pad(self._starts_within, (0, more))
        lengths = self._lengths.take(ids)
        if len(new := np.flatnonzero(lengths == _UNMEASURED)):
            distinct = np.flatnonzero(np.bincount(ids[new]))
            self._lengths[distinct], self._starts_within[distinct] = zip(*map(self._measured, distinct.tolist()))
            lengths[new] = self._lengths[ids[new]]
        return lengths

    def _measured(self, index: int) -> tuple[int, bool]:
        """A token's length, and whether it starts within a character."""
        if index in self._added:
            return len(self._added[index]), False
        token = self._token_of(index)
        if self._is_byte_level:
            later = self._later_letter.findall(token)
            return len(token) - len(later), token[0] in later
        if byte := BYTE_TOKEN.fullmatch(token):
            return (0, True) if int(byte[1], 16) in _LATER_BYTES else (1, False)
        return len(token), False


def _normalization_test(reference: ReferenceTokenizer) -> Callable[[str], bool] | None:
    """A normalizer may lengthen one character and shorten another, and so move tokens while keeping the total."""
    match [step for step in reference.steps("normalizer") if step not in _MARKS_SPACES]:
        case []:
            return None
        case [{"type": "NFC" | "NFKC" as form}]:
            return partial(unicodedata.is_normalized, form)
    return partial(_is_left_as_it_is, reference.backend.normalizer)


def _is_left_as_it_is(normalizer: Any, text: str) -> bool:
    before, after = (each.replace(_SPACE_MARK, " ").lstrip(" ") for each in (text, normalizer.normalize_str(text)))
    return before == after
