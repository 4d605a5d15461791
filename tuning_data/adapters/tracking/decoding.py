"""The tokenizer that is kept with the record, so that `trace` needs neither the model nor the recipe."""

from typing import Any

from tokenizers import Tokenizer, decoders, models


def decoder_of(tokenizer: Any) -> str:
    """As `tokenizers` reads it. Of a tokenizer that is written in Python, that is only its tokens' spellings."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        backend = Tokenizer(models.WordLevel(tokenizer.get_vocab()))
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend.to_str()
