"""What the encoders of all stages share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.encode.chat import ChatEncoder, Rendered
from tuning_data.encode.reference import Reference
from tuning_data.encode.texts import Text, Tokens
from tuning_data.errors import ConfigError
from tuning_data.read.shards import Record
from tuning_data.store.block import TokenBlock, Trait


class Examples(msgspec.Struct, gc=False):
    """One row's sequences; what each example serves besides tokens, if anything; and the row's `Trait`s."""

    sequences: list[Text | Tokens]
    records: Sequence[Record] = ()
    traits: int = 0


class Dropped(Exception):
    """A sound row that has nothing to teach. The argument is the reason, as the report counts it."""


class StageEncoder(ABC):
    width = 1  # sequences in an example

    def __init__(self, reference: Reference, template: Any, config: DatasetConfig, processor: Any) -> None:
        self._reference = reference
        self._template = template
        self._processor = processor
        self._config = config
        self._vocabulary_size = len(reference.tokenizer)

    @abstractmethod
    def encode(self, record: Record) -> Examples:
        """Raises `BadRow` or `Dropped`."""

    def identity(self, record: Record) -> Any:
        """What makes two rows the same, to splits and to `deduplicate`."""
        return record

    def start_shard(self) -> None:
        if "chats" in vars(self):
            self.chats.renderer.check_next()

    def finish(self, block: TokenBlock) -> TokenBlock:
        return block

    @cached_property
    def chats(self) -> ChatEncoder:
        if not self._template:
            raise ConfigError(
                f"Dataset {self._config.name!r} holds conversations, but the tokenizer has no chat template. "
                "Set `chat_template` to `chatml`, to a model whose template to borrow, or to Jinja text or a file."
            )
        return ChatEncoder(self._reference, self._template, self._config, getattr(self._processor, "image_token", ""))

    @cached_property
    def _eos(self) -> str:
        if not (eos := self._reference.tokenizer.eos_token):
            raise ConfigError("The tokenizer has no EOS token to end a text with. Set `tokenizer.eos_token`.")
        return eos

    def _closed(self, text: str, spans: Sequence[int] | None = None, *, opened: bool = True) -> Text:
        """Text that is to end with one EOS."""
        return Text(text, spans, opened=opened, closed=bool(self._eos))

    def _continuation(self, prompt: str, completion: str) -> Text:
        return self._closed(prompt + completion, [len(prompt), len(prompt) + len(completion)])

    def _sequence(self, row: Rendered, examples: Examples) -> Text | Tokens:
        examples.traits |= row.traits
        if row.typed and self._config.control_tokens == "text":
            examples.traits |= Trait.TYPED_CONTROL_TOKEN
            ids, spans = self._reference.keeping_text(row.text, row.spans, row.typed, self.chats.turns.control)
            opening = self._reference.frame[0] if self._processor and ids[:1] != self._reference.frame[0][:1] else []
            return Tokens(opening + ids, [edge + len(opening) for edge in spans])
        # A processor adds BOS where the template does not.
        return Text(row.text, row.spans, opened=self._processor is not None)
