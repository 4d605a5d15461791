"""Token positions without offsets: where tokens spell their text byte for byte, their lengths add up to them."""

import re
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from tuning_data.store.ragged import Ragged, offsets_of

_SPACE_MARK = "▁"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_ASCII_PROBE = "".join(map(chr, range(128))) + "  two  spaces\r\n\n ``quotes'' "


class ByteOffsets:
    """Finds where tokens lie in their text from each token's size in bytes, as the fast encoders give no offsets."""

    def __init__(self, backend: Any) -> None:
        vocabulary: dict[str, int] = backend.get_vocab()
        self._is_byte_level = "ByteLevel" in f"{backend.pre_tokenizer!r}{backend.decoder!r}"
        ids = np.fromiter(vocabulary.values(), np.int64, len(vocabulary))
        self._sizes = np.zeros(ids.max() + 1, np.int32)
        self._sizes[ids] = list(map(len if self._is_byte_level else _piece_size, vocabulary))
        space = "Ġ" if self._is_byte_level else _SPACE_MARK
        self._starts_with_space = np.zeros(len(self._sizes), bool)
        self._starts_with_space[ids] = [token.startswith(space) for token in vocabulary]
        for index, token in backend.get_added_tokens_decoder().items():
            self._sizes[index] = len(token.content.encode())
        self._is_normalized = _normalization_test(backend.normalizer)
        self._keeps_ascii = self._is_normalized(_ASCII_PROBE)

    def token_spans(self, texts: list[str], char_spans: Ragged, ids: Ragged) -> tuple[Ragged, np.ndarray]:
        """The tokens that overlap each span, and the texts for which that is certain."""
        byte_spans = char_spans.values.astype(np.int64)
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        is_certain = np.ones(len(texts), bool)
        for row in [row for row, text in enumerate(texts) if not (text.isascii() and self._keeps_ascii)]:
            text = texts[row]
            pairs = byte_spans[char_spans.offsets[row] : char_spans.offsets[row + 1]]
            pairs.flat[:] = [len(text[:position].encode()) for position in pairs.ravel().tolist()]
            sizes[row] = len(text.encode())
            is_certain[row] = self._is_normalized(text) and (self._is_byte_level or _SPACE_MARK not in text)

        # The narrow sum takes a quarter of the time. The margin is for normalizers that lengthen text.
        edges = offsets_of(self._sizes.take(ids.values), np.int32 if sizes.sum() < 2**26 else np.int64)
        bases = edges[ids.offsets]
        added_space = np.diff(bases) - sizes
        for row in np.flatnonzero(added_space).tolist():  # only a space that the tokenizer puts first is accounted for
            is_certain[row] &= added_space[row] == 1 and self._starts_with_space[ids[row][0]] and texts[row][0] != " "

        owners = char_spans.owners
        byte_spans = (byte_spans + (bases[:-1] + added_space)[owners, None]).astype(edges.dtype)
        starts = np.searchsorted(edges, byte_spans[:, 0], "right") - 1 - ids.offsets[owners]
        stops = np.searchsorted(edges, byte_spans[:, 1], "left") - ids.offsets[owners]
        starts[char_spans.values[:, 0] == 0] = 0
        return Ragged(np.stack([starts, stops], axis=1).astype(np.int32), char_spans.offsets), is_certain


def _piece_size(piece: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(piece) else len(piece.replace(_SPACE_MARK, " ").encode())


def _normalization_test(normalizer: Any) -> Callable[[str], bool]:
    """A normalizer may lengthen one character and shorten another, and so move tokens while keeping the total."""
    if normalizer is None:
        return lambda text: True
    if (form := type(normalizer).__name__) in ("NFC", "NFKC"):
        return lambda text: unicodedata.is_normalized(form, text)  # type: ignore[arg-type]
    return lambda text: normalizer.normalize_str(text).replace(_SPACE_MARK, " ").lstrip(" ") == text.lstrip(" ")
