"""The tokens that denoising puts into rows, looked up in the user's tokenizer."""

from itertools import count, takewhile
from typing import Any

import numpy as np

from tuning_data.config import UL2Config
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import ConfigError, show

_MODE_PREFIXES = {
    "text": {"r": "[NLU]", "x": "[NLG]", "s": "[S2S]"},
    "token": {kind: f"<extra_id_{kind}>" for kind in "rxs"},
    "none": dict.fromkeys("rxs", ""),
}


class DenoisingTokens:
    """The ids of the sentinels, of each denoiser's prefix, and of the token that is never masked."""

    def __init__(self, tokenizer: Any, config: UL2Config) -> None:
        self.vocabulary: dict[str, int] = tokenizer.get_vocab()
        names = (config.sentinel.replace("{}", str(number)) for number in count())
        self.sentinels = np.array([self.vocabulary[name] for name in takewhile(self.vocabulary.__contains__, names)])
        if not len(self.sentinels) or tokenizer.eos_token_id is None:
            raise ConfigError(
                f"Denoising needs an EOS token and sentinels such as {show(config.sentinel.replace('{}', '0'))}. Add "
                "them under `tokenizer.add_tokens`, or set `ul2.sentinel` to tokens that the tokenizer has."
            )
        self.never_masked = None if config.never_mask is None else self._id(config.never_mask, "never_mask")
        defaults = _MODE_PREFIXES[config.mode_prefix]
        texts = [defaults[each.kind] if each.prefix is None else each.prefix for each in config.denoisers]
        if config.mode_prefix == "token":
            self.prefixes = [[self._id(text, "mode_prefix")] if text else [] for text in texts]
        else:
            ids = ReferenceTokenizer(tokenizer).ids(texts)
            self.prefixes = [ids[at].tolist() for at in range(len(ids))]

    def _id(self, token: str, option: str) -> int:
        if token not in self.vocabulary:
            raise ConfigError(
                f"`ul2.{option}` needs the token {show(token)}. Add it to the tokenizer, or change the option."
            )
        return self.vocabulary[token]
