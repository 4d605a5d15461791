"""An encoder-decoder model's sources and targets, as `tokenizer(source, text_target=target)` gives them."""

import copy
from collections.abc import Callable

import numpy as np

from tuning_data.encode.tokenizer.reference import ReferenceTokenizer, frame_around
from tuning_data.errors import ConfigError
from tuning_data.store.ragged import Ragged

_PROBE = "Hello, World! Grüße, é 12"
_REMEDY = "Set `tokenizer.src_lang` and `tokenizer.tgt_lang` to language codes that it knows."


class SideEncoder:
    """A translation model's tokenizer puts each side's language code around it, and may have a vocabulary for each."""

    def __init__(self, reference: ReferenceTokenizer) -> None:
        self._reference = reference
        self._tokenizer = copy.copy(reference.tokenizer)  # asked for a target, some fill in their `tgt_lang`
        try:
            bare, whole = (self._targets([_PROBE], add_special_tokens=adds)[0].tolist() for adds in (False, True))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ConfigError(f"The tokenizer cannot encode a target ({error!r}). {_REMEDY}") from error
        self.frames = reference.frame, frame_around(bare, whole)
        if any(reference.unknown_id in part for frame in self.frames for part in frame):
            raise ConfigError(f"The tokenizer puts its unknown token around each text. {_REMEDY}")
        is_usual = self.frames[0] == self.frames[1] and reference.frame[1] in ([], [self._tokenizer.eos_token_id])
        self.marks_sides = not (is_usual and bare == reference.ids([_PROBE])[0].tolist())
        self.target_sample = whole if self.marks_sides else []  # for cache keys, since it tells languages apart

    @property
    def is_needed(self) -> bool:
        """Otherwise each side is an ordinary text. A tokenizer written in Python may differ where no probe shows it."""
        return self.marks_sides or (not self._reference.backend and bool(self.frames[1][1]))

    def ids(self, texts: list[str], bare_ids: Callable[[], Ragged], *, are_targets: bool) -> Ragged:
        """`bare_ids` gives those of the texts with nothing around them."""
        if are_targets and not self._reference.backend:
            return self._targets(texts)
        opening, closing = self.frames[are_targets]
        everywhere = np.ones(len(texts), bool)
        return bare_ids().framed(opening, everywhere, closing, everywhere)

    def _targets(self, texts: list[str], **options: bool) -> Ragged:
        return Ragged.of(self._tokenizer(text_target=texts, verbose=False, **options)["input_ids"])
