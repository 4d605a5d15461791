"""Stage sft for an encoder-decoder model: each reply is a target, and what precedes it is the source."""

from itertools import compress

from tuning_data.encode.pretokenized import token_ids
from tuning_data.encode.stages.base import Examples, StageEncoder
from tuning_data.encode.texts import Tokens
from tuning_data.errors import BadRow
from tuning_data.read.shards import Record
from tuning_data.store.block import IGNORE


class SourceAndTarget(StageEncoder):
    width = 2

    def encode(self, record: Record) -> Examples:
        if "input_ids" in record and "labels" in record:
            return self._pretokenized(record)
        if isinstance(record.get("prompt"), str):
            pairs = [(record["prompt"], record["completion"])]
        elif "prompt" in record or "messages" in record:
            pairs = self._exchanges(record)
        else:
            raise BadRow("an encoder-decoder model needs a prompt and a reply. For plain text, use stage ul2.")
        return Examples([text for source, target in pairs for text in (self._closed(source, ()), self._closed(target))])

    def _pretokenized(self, record: Record) -> Examples:
        ids = record["input_ids"]
        mask = record.get("attention_mask") or [1] * len(ids)
        if len(mask) != len(ids):
            raise BadRow(f"`attention_mask` has {len(mask)} values and `input_ids` has {len(ids)}. They must match.")
        source = token_ids(list(compress(ids, mask)), "input_ids", self._vocabulary_size).tolist()
        labels = [label for label in record["labels"] if label != IGNORE]
        target = token_ids(labels, "labels", self._vocabulary_size).tolist()
        return Examples([Tokens(source, ()), Tokens(target, (0, len(target)))])

    def _exchanges(self, record: Record) -> list[tuple[str, str]]:
        history = record.get("prompt", [])
        messages = history + record.get("completion", record.get("messages"))
        if "tools" in record or any(message.keys() - {"role", "content", "train", "name"} for message in messages):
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

        def source(stop: int) -> str:
            if not self._template:
                return "\n".join(texts[:stop])
            return self.chats.render_whole(messages[:stop], record, [], prompt=True).text

        return [(source(at), texts[at]) for at in (replies[-1:] if self._config.train_on == "last" else replies)]
