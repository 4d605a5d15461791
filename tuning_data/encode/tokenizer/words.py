"""For tokenizers that drop white space and encode each word by itself, such as T5's: each word is encoded once."""

import re
from itertools import chain, pairwise
from typing import Any

import numpy as np

from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.store.ragged import Ragged, offsets_of

_MAX_KNOWN_CHARS = 8_000_000
_ID_BYTES = 4


def encodes_by_word(reference: ReferenceTokenizer) -> bool:
    """A `Replace` normalizer, or an added token with white space in it, could reach across words."""
    return (
        any(step["type"] in ("WhitespaceSplit", "BertPreTokenizer") for step in reference.steps("pre_tokenizer")[:1])
        and all(step["type"] != "Replace" for step in reference.steps("normalizer"))
        and not any(re.search(r"\s", token) for token in reference.added_tokens)
    )


class WordEncoder:
    """Remembers the ids of each word that it has seen, and asks the tokenizer only about new ones."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._known: dict[str, bytes] = {}
        self._known_chars = 0

    def __call__(self, texts: list[str]) -> Ragged:
        if self._known_chars > _MAX_KNOWN_CHARS:
            self._known, self._known_chars = {}, 0
        # A word keeps the space before it, which a normalizer may join to an accent. Rarer white space stays within.
        words = [text.replace(" ", "\n ").split("\n") for text in texts]
        self._learn(list(set(chain.from_iterable(words)).difference(self._known)))
        ids = [b"".join(map(self._known.__getitem__, own)) for own in words]
        return Ragged(np.frombuffer(b"".join(ids), np.int32), offsets_of(list(map(len, ids))) // _ID_BYTES)

    def _learn(self, words: list[str]) -> None:
        encoding = self._backend.encode(words, is_pretokenized=True, add_special_tokens=False)
        ids = np.array(encoding.ids, np.int32).tobytes()
        edges = offsets_of(np.bincount(np.array(encoding.word_ids, int), minlength=len(words))) * _ID_BYTES
        self._known.update(zip(words, (ids[start:stop] for start, stop in pairwise(edges.tolist()))))
        self._known_chars += sum(map(len, words))
