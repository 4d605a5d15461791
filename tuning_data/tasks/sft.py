"""Stage sft for a decoder-only model: conversations, completions and formatted text, with their replies trained."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tuning_data.encode.chat.encoder import Rendered
from tuning_data.encode.chat.merging import merged
from tuning_data.encode.chat.quirks import past_reasoning
from tuning_data.encode.chat.splitting import Excerpt, Splitter
from tuning_data.encode.examples import Examples
from tuning_data.encode.formatted_text import from_markers, from_segments
from tuning_data.encode.pretokenized import documents
from tuning_data.encode.tokenizer.texts import Text
from tuning_data.errors import BadRow
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import Packing
from tuning_data.read.formats import RecordReader
from tuning_data.read.media import media_of
from tuning_data.read.messages import Message
from tuning_data.read.shards import Record
from tuning_data.store.block import RowFlag
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.media_columns import MediaRows
from tuning_data.tasks.pt import DocumentEncoder, Pretraining

_REPLY_TOO_LONG = "replies not trained, since each is longer than `max_length` with the least history; raise that"


class SupervisedEncoder(DocumentEncoder):
    """Trains the replies of any record that has some. Plain text is a document, as in stage pt."""

    def encode(self, record: Record) -> Examples:
        config = self._config
        if "messages" in record:
            if self._has_usual_options and len(record) == 1 and (row := self.chats.render_plain(record["messages"])):
                return Examples([Text(*row)])
            return self._conversation(record["messages"], 0, record)
        if isinstance(record.get("prompt"), list):
            return self._conversation(record["prompt"] + record["completion"], len(record["prompt"]), record)
        if "input_ids" in record:
            return Examples([*documents(record, self._vocabulary_size)])
        if "prompt" in record:
            text = self._continuation(record["prompt"], record["completion"])
        elif "segments" in record:
            text = from_segments(record["segments"])
        elif config.response_template:
            markers = config.response_template, config.instruction_template
            text = from_markers(record["text"], *markers, self._end_tokens, self._eos)
        else:
            return super().encode(record)
        if config.train_on == "all":
            text.spans = None
        elif config.train_on == "last" and text.spans:
            text.spans = text.spans[-2:]
        if config.reasoning == "context" and text.spans:
            pairs = zip(text.spans[::2], text.spans[1::2])
            text.spans = [edge for start, stop in pairs for edge in (past_reasoning(text.text, start, stop), stop)]
        return Examples([text])

    @cached_property
    def _has_usual_options(self) -> bool:
        return self._config.train_on == "assistant" and not self._split_length and self._processor is None

    @cached_property
    def _split_length(self) -> int | None:
        return self._config.split_length

    @cached_property
    def _end_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self._reference.added_tokens if token.strip())

    def _conversation(self, messages: list[Message], first_trained: int, record: Record) -> Examples:
        train_on = self._config.train_on
        trained = []
        for index, message in enumerate(messages):
            if message["train"] if "train" in message else message["role"] == "assistant":
                trained.append(index)
        if first_trained and train_on != "all":
            trained = [index for index in trained if index >= first_trained]
        if train_on == "last":
            trained = trained[-1:]
        examples = Examples([])
        rows = self._rows(messages, record, trained, examples)
        if limit := self._split_length:
            messages, record = self.chats.with_tools_gathered(messages, record)
            for row in rows:
                self._add_split(row, messages, record, limit, examples)
        else:
            self._add(rows, record, examples)
        return examples

    def _rows(
        self,
        messages: list[Message],
        record: Record,
        trained: list[int],
        examples: Examples,
        following: Sequence[Message] = (),
    ) -> list[Rendered]:
        """One, unless the template drops earlier reasoning. `examples` is flagged if so."""
        rows = self.chats.render(messages, record, trained, following)
        for row in rows if self._config.train_on == "all" else ():
            self._train_everything(row, messages)
        if (replies := len(rows)) > 1:
            rows = merged(rows, self._reference) if self.merges_rows else rows
            examples.flags = RowFlag.ROW_PER_REPLY if len(rows) == replies else RowFlag.REPLIES_MERGED
        return rows

    def _add(self, rows: list[Rendered], record: Record, examples: Examples) -> None:
        for row in rows:
            if served := self._expand_media(row, record, examples):
                examples.extras = [*_padded_extras(examples), served]
            examples.sequences.append(self._sequence(row, examples))

    def _add_split(
        self, row: Rendered, messages: list[Message], record: Record, limit: int, examples: Examples
    ) -> None:
        """The row if it fits, and else excerpts that train its replies. The plan drops any that is still too long."""

        def examples_of(excerpt: Excerpt) -> Examples:
            own, following = Examples([]), messages[excerpt.messages[-1] + 1 :][:1]
            trained = [bisect_left(excerpt.messages, index) for index in excerpt.trained]
            rows = self._rows([messages[index] for index in excerpt.messages], record, trained, Examples([]), following)
            self._add(rows, record | media_of(excerpt.messages, messages, record), own)
            return own

        parts = [Examples([])]
        self._add([row], record, parts[0])
        is_short = len(row.text.encode()) < limit // 2  # no tokenizer makes two tokens of every byte
        if row.trained and not is_short and self._longest(parts[0]) > limit:
            splitter = Splitter(messages, limit, lambda excerpt: self._longest(examples_of(excerpt)))
            parts = list(map(examples_of, splitter.excerpts(list(row.trained))))
            too_long = sum(self._longest(part) > limit for part in parts)
            examples.notes = [*examples.notes, *[_REPLY_TOO_LONG] * too_long]
            examples.flags |= RowFlag.SPLIT
        for part in parts:
            if part.extras:
                examples.extras = [*_padded_extras(examples), *part.extras]
            examples.sequences += part.sequences
            examples.flags |= part.flags

    def _longest(self, examples: Examples) -> int:
        return max(map(self._texts.length, examples.sequences))

    def _train_everything(self, row: Rendered, messages: list[Message]) -> None:
        """Spans still break after each reply, since that is where a long row is cut."""
        if not all(message.get("train", True) for message in messages):
            raise BadRow(
                "a message has `train: false`, which `train_on: all` would overrule. Use `train_on: assistant`."
            )
        stops = row.spans[1::2]
        stops = stops if stops[-1:] == [len(row.text)] else [*stops, len(row.text)]
        row.spans = [edge for pair in zip([0, *stops], stops) for edge in pair]


def _padded_extras(examples: Examples) -> list[Record]:
    """One for each sequence so far. Those without media serve nothing."""
    return [*examples.extras, *[{}] * (len(examples.sequences) - len(examples.extras))]


class SupervisedTuning(Pretraining):
    """Rows are as in stage pt, with a column for each medium that any has. A conversation is never split."""

    records = RecordReader.supervised
    encoder = SupervisedEncoder
    teaches_replies = True
    common_prefixes = "of rows"

    @property
    def packing(self) -> Packing:
        return "best_fit" if self.config.packs else None

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        rows, media = super().rows(store, plan), self.media_in(store)
        return MediaRows(rows, store, plan, media) if media else rows

    @property
    def collator(self) -> str:
        if not self._serves_media:
            return super().collator
        return "PackedMediaCollator" if self.packing else "MediaCollator"

    def collator_options(self, pad_token_id: int) -> dict[str, Any]:
        media = {"processor": self.processor, "media_dir": self.config.media_dir} if self._serves_media else {}
        return {"pad_token_id": pad_token_id, **media}

    @property
    def _serves_media(self) -> bool:
        return self.processor is not None and not self.config.share_prefixes


TASK = SupervisedTuning
