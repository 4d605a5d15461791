"""Stage sft for a decoder-only model: conversations, completions and marked text, with their replies trained."""

from functools import cached_property

from tuning_data.encode.chat import Rendered
from tuning_data.encode.images import expand_images
from tuning_data.encode.marked import from_markers, from_segments
from tuning_data.encode.pretokenized import documents
from tuning_data.encode.stages.base import Examples
from tuning_data.encode.stages.documents import Documents
from tuning_data.errors import BadRow
from tuning_data.read.messages import Message
from tuning_data.read.shards import Record
from tuning_data.store.block import Trait


class Supervised(Documents):
    def encode(self, record: Record) -> Examples:
        config = self._config
        if "messages" in record:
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
        return Examples([text])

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
        rows = self.chats.render(messages, record, trained)
        examples = Examples([], traits=Trait.ROW_PER_REPLY if len(rows) > 1 else 0)
        for row in rows:
            if train_on == "all":
                self._train_everything(row, messages)
            if "images" in record:
                served = expand_images(
                    self._processor, row, record["images"], lambda text: len(self._reference.ids([text])[0])
                )
                examples.records = [*examples.records, served]
            examples.sequences.append(self._sequence(row, examples))
        return examples

    def _train_everything(self, row: Rendered, messages: list[Message]) -> None:
        """Spans still break after each reply, since that is where a long row is cut."""
        if not all(message.get("train", True) for message in messages):
            raise BadRow(
                "a message has `train: false`, which `train_on: all` would overrule. Use `train_on: assistant`."
            )
        stops = row.spans[1::2]
        stops = stops if stops[-1:] == [len(row.text)] else [*stops, len(row.text)]
        row.spans = [edge for pair in zip([0, *stops], stops) for edge in pair]
