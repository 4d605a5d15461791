"""A bare SentencePiece `.model`, which Megatron's own tokenizer types use in place of a Hugging Face tokenizer."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tuning_data.encode.tokenizer.fast import Backend, CheckedEncoder, Refused, from_gigatoken
from tuning_data.encode.tokenizer.texts import Text, Tokens, all_ids, whole_or_nothing
from tuning_data.errors import ConfigError
from tuning_data.store.block import TokenBlock
from tuning_data.store.ragged import Ragged


class SentencePieceEncoder:
    """Stands in for a `TextEncoder`, for texts that are trained whole or not at all."""

    def __init__(self, model: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self.pieces = pieces = SentencePieceProcessor(model_file=str(model))
        except (OSError, RuntimeError) as error:
            raise ConfigError(
                f"{model} is not a SentencePiece model ({error}). "
                "For a Hugging Face tokenizer, pass --tokenizer-type HuggingFaceTokenizer."
            ) from None
        self._model = model
        self._reserved = [
            pieces.id_to_piece(at) for at in range(len(pieces)) if pieces.is_control(at) or pieces.is_unknown(at)
        ]
        loaders = {"gigatoken": self._load_fast}
        self._ids = CheckedEncoder(loaders, lambda texts: Ragged.of(pieces.encode(texts)), self._reserved)

    def warm_up(self) -> None:
        self._ids.load()

    def encode(self, sequences: Sequence[Text | Tokens]) -> TokenBlock:
        items = [item for item in sequences if isinstance(item, Text)]
        return whole_or_nothing(all_ids(self._ids, items), items)

    def _load_fast(self) -> Backend:
        fast, typed = from_gigatoken(self._model), re.compile("|".join(map(re.escape, self._reserved)))

        def encode(texts: list[str]) -> Ragged:
            refused = np.array([typed.search(text) is not None for text in texts])
            ids = fast(["" if is_refused else text for text, is_refused in zip(texts, refused)])
            if refused.any():
                raise Refused("SentencePiece reads a typed control piece as text", ids, refused)
            return ids

        return encode
