"""Which tokens start a word, for masking whole words."""

import numpy as np
import regex

from tuning_data.encode.tokenizer.byte_letters import BYTE_TOKEN, byte_of_letter

# Scripts that put no space between words. Nothing in the text shows where one ends, so each token counts as a word.
_UNSPACED = regex.compile(r"(?!\p{Mark})[\p{Han}\p{Hiragana}\p{Katakana}\p{Tibetan}\p{Line_Break=Complex_Context}]")
_LONGEST_WORD = 32  # in tokens. A longer run is an address, a formula or the like


class WordStarts:
    """SentencePiece and byte-level vocabularies mark where a word starts, and WordPiece marks where it goes on."""

    def __init__(self, vocabulary: dict[str, int], special_ids: list[int]) -> None:
        marks = {mark: sum(token.startswith(mark) for token in vocabulary) for mark in ("▁", "Ġ", "##")}
        marks_starts = marks["▁"] + marks["Ġ"] > marks["##"]
        byte_of = byte_of_letter() if marks["Ġ"] > marks["▁"] else {}
        self._starts = np.ones(max(vocabulary.values()) + 1, bool)
        self._starts[list(vocabulary.values())] = [
            (token[:1] in "▁ĠĊ" if marks_starts else token[:2] != "##")
            or bool(_UNSPACED.match(_first_character(token.removeprefix("##"), byte_of)))
            for token in vocabulary
        ]
        self._starts[special_ids] = True

    def of(self, ids: np.ndarray, row_starts: np.ndarray) -> np.ndarray:
        """For rows of ids that lie end to end."""
        starts = self._starts[ids]
        starts[row_starts] = True
        lengths = np.diff(np.flatnonzero(starts), append=len(ids))
        return starts | np.repeat(lengths > _LONGEST_WORD, lengths)


def _first_character(token: str, byte_of: dict[str, int]) -> str:
    """Where a token holds only its first bytes, this is another character of the same block."""
    if byte := BYTE_TOKEN.fullmatch(token):
        start = bytes.fromhex(byte[1])
    elif byte_of:
        start = bytes(byte_of.get(letter, 0) for letter in token[:3])
    else:
        return token[:1]
    return (start + b"\x81\x81").decode(errors="replace")[0]
