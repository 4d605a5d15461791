"""Stage sft for an encoder-decoder model: each reply is a target, and what precedes it is the source."""

from functools import cached_property
from itertools import compress
from typing import Any

from msgspec.structs import replace

from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.encode.examples import Examples
from tuning_data.encode.pretokenized import token_ids
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.encode.tokenizer.sides import SideEncoder
from tuning_data.encode.tokenizer.texts import Text, Tokens
from tuning_data.errors import BadRow
from tuning_data.plan.pieces import Plan
from tuning_data.read.formats import RecordReader
from tuning_data.read.messages import CALLS_AS_TEXT, TOOLS_IN_MESSAGE
from tuning_data.read.shards import Record
from tuning_data.store.block import IGNORE
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.columns import PairRows
from tuning_data.tasks.task import Task

_OF_AGENTS = {"reasoning_content", "tool_calls", "tool_call_id", CALLS_AS_TEXT, *TOOLS_IN_MESSAGE}


class SourceAndTargetEncoder(DatasetEncoder):
    """A conversation gives an example for each reply."""

    sequences_per_example = 2

    def encode(self, record: Record) -> Examples:
        if "input_ids" in record and "labels" in record:
            return self._pretokenized(record)
        if isinstance(record.get("prompt"), str):
            pairs = [(Text(record["prompt"], ()), record["completion"])]
        elif "prompt" in record or "messages" in record:
            pairs = self._exchanges(record)
        else:
            raise BadRow("an encoder-decoder model needs a prompt and a reply. For plain text, use stage ul2.")
        return Examples([text for source, target in pairs for text in self._sides(source, target)])

    def _sides(self, source: Text, target: str) -> tuple[Text, Text]:
        if self._texts.sides.is_needed:
            return replace(source, side="source"), Text(target, side="target")
        # Where the tokenizer ends no text, a target still needs its EOS, or the model would never stop.
        return replace(source, opened=True, closed=bool(self._reference.frame[1])), self._closed(target)

    def _pretokenized(self, record: Record) -> Examples:
        ids = record["input_ids"]
        mask = record.get("attention_mask") or [1] * len(ids)
        if len(mask) != len(ids):
            raise BadRow(f"`attention_mask` has {len(mask)} values and `input_ids` has {len(ids)}. They must match.")
        source = token_ids(list(compress(ids, mask)), "input_ids", self._vocabulary_size).tolist()
        labels = [label for label in record["labels"] if label != IGNORE]
        target = token_ids(labels, "labels", self._vocabulary_size).tolist()
        return Examples([Tokens(source, ()), Tokens(target, (0, len(target)))])

    def _exchanges(self, record: Record) -> list[tuple[Text, str]]:
        history = record.get("prompt", [])
        messages = history + record.get("completion", record.get("messages"))
        if "tools" in record or any(message.keys() & _OF_AGENTS for message in messages):
            raise BadRow("tools and reasoning cannot be given to an encoder-decoder model. Remove them with a handler.")
        texts = [
            each if isinstance(each, str) else "".join(part["text"] for part in each)
            for each in (message["content"] for message in messages)
        ]
        replies = [
            at
            for at, message in enumerate(messages)
            if message["role"] == "assistant" and message.get("train", True) and at >= max(len(history), 1)
        ]

        def source(stop: int) -> Text:
            if not self._template:
                return Text("\n".join(texts[:stop]), ())
            row = self.chats.render_whole(messages[:stop], record, [], prompt=True)
            return Text(row.text, (), slow_paths=row.slow_paths)

        return [(source(at), texts[at]) for at in (replies[-1:] if self._config.train_on == "last" else replies)]


class SequenceToSequence(Task):
    """Rows are the source as `input_ids` and the target as `labels`. Each is cut to `max_length` by itself."""

    records = RecordReader.supervised
    encoder = SourceAndTargetEncoder
    collator = "PaddedCollator"
    trainers = ("seq2seq",)
    sides = "source", "target"

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        # Some models read a side's language from its last token, or move that token to the decoder's start.
        endings = [len(closing) for _, closing in self._sides.frames] if self._sides.marks_sides else [0, 0]
        return PairRows(store, plan, ("input_ids", "labels"), kept_endings=endings)

    @property
    def target_sample(self) -> list[int]:
        return self._sides.target_sample

    @cached_property
    def _sides(self) -> SideEncoder:
        return SideEncoder(ReferenceTokenizer(self.tokenizer))

    def collator_options(self, pad_token_id: int) -> dict[str, Any]:
        return {"pad_token_id": pad_token_id, "encoder_decoder": True}

    def warnings(self) -> list[str]:
        warnings = []
        if any(entry.train_on == "all" for entry in self.config.resolved()[0]):
            warnings.append("`train_on: all` has no effect with an encoder-decoder model, which writes replies only.")
        if getattr(self.tokenizer, "tgt_lang", "") is None:
            warnings.append("The tokenizer does not know the targets' language. Set `tokenizer.tgt_lang`.")
        return warnings


TASK = SequenceToSequence
