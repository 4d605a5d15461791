"""The `tokenizer` section of a recipe."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from tuning_data.config.section import PathText, Section, listed

Token = Annotated[str, Field(min_length=1)]


class TokenizerConfig(Section):
    """Where the tokenizer comes from, and the tokens that it must have."""

    name_or_path: Annotated[PathText, Field(min_length=1)] | None = None
    add_tokens: Annotated[list[Token], BeforeValidator(listed, json_schema_input_type=str | list[str])] = []
    bos_token: Token | None = None
    eos_token: Token | None = None
    pad_token: Token | None = None
    src_lang: Token | None = None
    tgt_lang: Token | None = None

    @property
    def languages(self) -> dict[str, str]:
        """Those that are set, by the name that a translation model's tokenizer has for each."""
        return {side: code for side in ("src_lang", "tgt_lang") if (code := getattr(self, side))}

    @property
    def special_tokens(self) -> dict[str, str]:
        """Those that are set, by the name that tokenizers give their role."""
        return {role: token for role in ("bos_token", "eos_token", "pad_token") if (token := getattr(self, role))}
