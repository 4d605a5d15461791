"""What the encoders of all tasks share: a dataset's options, its chat template and the tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.encode.chat.encoder import ChatEncoder, Rendered
from tuning_data.encode.examples import Examples, RecordEncoder
from tuning_data.encode.media.expander import MediaExpander
from tuning_data.encode.tokenizer.texts import Text, TextEncoder, Tokens, tokenized_slowly
from tuning_data.errors import BadRow, ConfigError
from tuning_data.media import MEDIA, MEDIA_COLUMNS
from tuning_data.media.processor import MediaProcessor
from tuning_data.media.references import paths_in
from tuning_data.read.notes import UnreadKey
from tuning_data.read.shards import Record
from tuning_data.store.block import RowFlag

_TYPED = tokenized_slowly("only the tokenizer itself can keep a typed control token as text")


class DatasetEncoder(RecordEncoder):
    """The base of each task's encoder. One is made for each dataset, and a subclass adds `encode`."""

    def __init__(self, texts: TextEncoder, template: Any, config: DatasetConfig, processor: Any) -> None:
        self._texts, self._template, self._config, self._processor = texts, template, config, processor
        self._reference = texts.reference
        self._vocabulary_size, self.unknown_id = len(self._reference.tokenizer), self._reference.unknown_id
        self._media = None if processor is None else MediaExpander(processor, self._reference)
        self.reads_files = self._media is not None

    def __reduce__(self) -> tuple[Any, ...]:
        """What it has compiled and learnt cannot be pickled, and is made again."""
        return type(self), (self._texts, self._template, self._config, self._processor)

    def start_shard(self) -> None:
        if "chats" in vars(self):
            self.chats.start_shard()
        if self._media:
            self._media.forget_files()

    def files_of(self, record: Record) -> Sequence[str]:
        return [path for column in MEDIA_COLUMNS for each in record.get(column, ()) for path in paths_in(each)]

    def look_ahead(self, records: list[Record]) -> None:
        if self._media:
            self._media.look_ahead(records)

    def reads(self, key: UnreadKey) -> bool:
        return bool(self._template) and self.chats.other_keys.is_read(*key)

    def dated_sample(self) -> str:
        """For a template that prints today's date, a rendering that changes with it."""
        try:
            return self.chats.sample() if "strftime_now" in repr(self._template) else ""
        except (BadRow, ConfigError):
            return ""

    @cached_property
    def chats(self) -> ChatEncoder:
        if not self._template:
            raise ConfigError(
                f"Dataset {self._config.name!r} holds conversations, but the tokenizer has no chat template. "
                "Set `chat_template` to `chatml`, to a model whose template to borrow, or to Jinja text or a file."
            )
        return ChatEncoder(self._reference, self._template, self._config, MediaProcessor(self._processor))

    @cached_property
    def _eos(self) -> str:
        if not (eos := self._reference.tokenizer.eos_token):
            raise ConfigError("The tokenizer has no EOS token to end a text with. Set `tokenizer.eos_token`.")
        return eos

    def _closed(self, text: str, spans: Sequence[int] | None = None, *, opened: bool = True) -> Text:
        """Text that is to end with one EOS."""
        return Text(text, spans, opened=opened, closed=bool(self._eos))

    def _continuation(self, prompt: str, completion: str) -> Text:
        """Plain text, of which the completion is trained."""
        return self._closed(prompt + completion, [len(prompt), len(prompt) + len(completion)])

    def _expand_media(self, row: Rendered, record: Record, examples: Examples) -> Record:
        """Gives the row its media's tokens, and returns what its example serves of them."""
        served = self._media.expand(row, record) if self._media else {}
        examples.flags |= sum(medium.flag for medium in MEDIA if medium.column in served) if served else 0
        return served

    def _sequence(self, row: Rendered, examples: Examples) -> Text | Tokens:
        """A rendered conversation as a sequence. Its flags are added to `examples`."""
        examples.flags |= row.flags
        if row.typed and self._config.control_tokens == "text":
            examples.flags |= RowFlag.TYPED_CONTROL_TOKEN
            ids, spans = self._reference.keeping_text(row.text, row.spans, row.typed, self.chats.turns.control)
            opening = self._reference.frame[0] if self._processor and ids[:1] != self._reference.frame[0][:1] else []
            return Tokens(opening + ids, [edge + len(opening) for edge in spans], (*row.slow_paths, _TYPED))
        # A processor adds BOS where the template does not.
        return Text(row.text, row.spans, self._processor is not None, slow_paths=row.slow_paths)
