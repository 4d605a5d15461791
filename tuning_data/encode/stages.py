"""What each stage makes of a record: examples, each of one sequence or a pair."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from tuning_data.config import DatasetConfig, Stage
from tuning_data.encode.chat import ChatEncoder, Rendered
from tuning_data.encode.images import expand_images
from tuning_data.encode.marked import from_markers, from_segments
from tuning_data.encode.pretokenized import documents, token_ids
from tuning_data.encode.reference import Reference
from tuning_data.encode.texts import Text, Tokens
from tuning_data.encode.turns import any_of
from tuning_data.errors import BadRow, ConfigError, show
from tuning_data.read.messages import Message, to_json
from tuning_data.read.shards import Record
from tuning_data.store.block import TokenBlock, Trait
from tuning_data.store.ragged import Ragged


class Examples(msgspec.Struct, gc=False):
    """One row's sequences; what each example serves besides tokens, if anything; and the row's `Trait`s."""

    sequences: list[Text | Tokens]
    records: Sequence[Record] = ()
    traits: int = 0


class Dropped(Exception):
    """A sound row that has nothing to teach. The argument is the reason, as the report counts it."""


class StageEncoder:
    def __init__(
        self,
        reference: Reference,
        template: Any,
        config: DatasetConfig,
        stage: Stage,
        encoder_decoder: bool,
        processor: Any,
    ) -> None:
        self._reference = reference
        self._template = template
        self._processor = processor
        self._config = config
        self._vocabulary_size = len(reference.tokenizer)
        self._eos = reference.tokenizer.eos_token
        self._end_tokens = tuple(token for token in reference.added_tokens if token.strip())
        self._numbered_tokens = re.compile(
            any_of(token for token in self._end_tokens if stage == "ul2" and re.search(r"\d", token))
        )
        self._compares = stage in ("rm", "dpo")
        self.width = 2 if self._compares or encoder_decoder else 1
        encoders: dict[str, Callable[[Record], Examples]] = {
            "pt": self._document,
            "ul2": self._bare_document,
            "sft": self._source_and_target if encoder_decoder else self._supervised,
            "rm": self._reward_pair,
            "dpo": self._preference,
            "kto": self._judged,
            "prompt": self._prompt,
        }
        self.encode = encoders[stage]

    @cached_property
    def chats(self) -> ChatEncoder:
        if not self._template:
            raise ConfigError(
                f"Dataset {self._config.name!r} holds conversations, but the tokenizer has no chat template. "
                "Set `chat_template` to Jinja text or a file, or use the tokenizer of an instruction-tuned model."
            )
        return ChatEncoder(self._reference, self._template, self._config, getattr(self._processor, "image_token", ""))

    def finish(self, block: TokenBlock) -> TokenBlock:
        """A preference teaches only from where its two sides part, so that is where its spans start."""
        if not self._compares:
            return block
        spans = np.stack([block.ids.lengths] * 2, axis=1).astype(np.int32)
        for chosen in range(0, len(block), 2):
            shortest = spans[chosen : chosen + 2, 1].min()
            differs = np.flatnonzero(block.ids[chosen][:shortest] != block.ids[chosen + 1][:shortest])
            spans[chosen : chosen + 2, 0] = differs[0] if len(differs) else shortest
        return TokenBlock(block.ids, Ragged(spans, np.arange(len(block) + 1)))

    def _document(self, record: Record) -> Examples:
        if "input_ids" in record:
            return Examples([*documents(record, self._vocabulary_size)], traits=Trait.DOCUMENT)
        if not record["text"].strip():
            raise Dropped("empty text")
        text = record["text"]
        text = text.rstrip() if self._needed_eos() and text.rstrip().endswith(self._eos) else text
        return Examples([Text(text, opened=True, closed=True)], traits=Trait.DOCUMENT)

    def _bare_document(self, record: Record) -> Examples:
        if typed := self._numbered_tokens.search(record.get("text", "")):
            raise BadRow(f"the text holds {show(typed[0])}, which would be taken for a sentinel. Remove it.")
        examples = self._document(record)
        for sequence in examples.sequences:
            if isinstance(sequence, Text):
                sequence.opened = False
        return examples

    def _supervised(self, record: Record) -> Examples:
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
            text = from_markers(record["text"], *markers, self._end_tokens, self._needed_eos())
        else:
            return self._document(record)
        if config.train_on == "all":
            text.spans = None
        elif config.train_on == "last" and text.spans:
            text.spans = text.spans[-2:]
        return Examples([text])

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

    def _sequence(self, row: Rendered, examples: Examples) -> Text | Tokens:
        examples.traits |= row.traits
        if row.typed and self._config.control_tokens == "text":
            examples.traits |= Trait.TYPED_CONTROL_TOKEN
            ids, spans = self._reference.keeping_text(row.text, row.spans, row.typed, self.chats.turns.control)
            opening = self._reference.frame[0] if self._processor and ids[:1] != self._reference.frame[0][:1] else []
            return Tokens(opening + ids, [edge + len(opening) for edge in spans])
        return Text(
            row.text, row.spans, self._processor is not None
        )  # a processor adds BOS where the template does not

    def _continuation(self, prompt: str, completion: str) -> Text:
        self._needed_eos()
        return Text(prompt + completion, [len(prompt), len(prompt) + len(completion)], opened=True, closed=True)

    def _source_and_target(self, record: Record) -> Examples:
        """For encoder-decoder models: each reply is a target, and what precedes it is the source."""
        if "input_ids" in record and "labels" in record:
            labels = [label for label in record["labels"] if label != -100]
            mask = record.get("attention_mask") or [1] * len(record["input_ids"])
            source = [index for index, seen in zip(record["input_ids"], mask) if seen]
            source, target = (
                token_ids(ids, "input_ids or labels", self._vocabulary_size).tolist() for ids in (source, labels)
            )
            return Examples([Tokens(source, ()), Tokens(target, (0, len(target)))])
        if isinstance(record.get("prompt"), str):
            pairs = [(record["prompt"], record["completion"])]
        elif "prompt" in record or "messages" in record:
            pairs = self._exchanges(record)
        else:
            raise BadRow("an encoder-decoder model needs a prompt and a reply. For plain text, use stage ul2.")
        self._needed_eos()
        return Examples(
            [
                text
                for source, target in pairs
                for text in (Text(source, (), True, True), Text(target, None, True, True))
            ]
        )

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

    def _reward_pair(self, record: Record) -> Examples:
        examples = Examples([], [{"margin": record["margin"]}] if "margin" in record else ())
        for side in ("chosen", "rejected"):
            if f"{side}_ids" in record:
                ids = token_ids(record[f"{side}_ids"], f"{side}_ids", self._vocabulary_size)
                examples.sequences.append(Tokens(ids.tolist(), ()))
            else:
                examples.sequences.append(self._reply(record, side, examples))
        return examples

    def _preference(self, record: Record) -> Examples:
        examples = Examples([], [self._for_trainer(record, "chosen", "rejected")])
        examples.sequences += (self._reply(record, side, examples) for side in ("chosen", "rejected"))
        return self._refusing_control_tokens(examples)

    def _judged(self, record: Record) -> Examples:
        labels = {"chosen": True, "rejected": False} if "chosen" in record else {"completion": record["label"]}
        judged = [record | {"completion": record[side]} for side in labels]
        examples = Examples(
            [],
            [self._for_trainer(each, "completion") | {"label": label} for each, label in zip(judged, labels.values())],
        )
        examples.sequences += (self._reply(each, "completion", examples) for each in judged)
        return self._refusing_control_tokens(examples)

    def _prompt(self, record: Record) -> Examples:
        if not record["prompt"]:
            raise Dropped("empty prompt")
        for name in record.keys() & {"tools", "chat_template_kwargs"} if isinstance(record["prompt"], list) else ():
            raise BadRow(
                f"GRPO and RLOO do not show a row's `{name}` to the chat template. "
                f"Give that to the trainer, and set `columns: {{{name}: null}}`."
            )
        examples = Examples([], [record | self._for_trainer(record)])
        if isinstance(record["prompt"], str):
            examples.sequences.append(Text(record["prompt"], opened=True))
            return examples
        row = self.chats.render_whole(record["prompt"], record, [], prompt=True)
        row.spans = [0, len(row.text)]
        examples.sequences.append(self._sequence(row, examples))
        return self._refusing_control_tokens(examples)

    def _reply(self, record: Record, side: str, examples: Examples) -> Text | Tokens:
        """The prompt and one of the row's replies, as a single sequence."""
        prompt, reply = record["prompt"], record[side]
        if isinstance(prompt, str):
            return self._continuation(prompt, reply)
        trained = [len(prompt) + at for at, message in enumerate(reply) if message["role"] == "assistant"]
        if not trained:
            raise BadRow(f"`{side}` holds no reply of the assistant.")
        return self._sequence(self.chats.render_whole(prompt + reply, record, trained), examples)

    def _for_trainer(self, record: Record, *sides: str) -> Record:
        """TRL's columns for a trainer that tokenizes for itself, in the shape that the template wants."""
        if isinstance(record["prompt"], str):
            return {name: record[name] for name in ("prompt", *sides)}
        chat = self.chats.as_served(record["prompt"], record)
        columns: Record = {"prompt": chat.messages}
        for side in sides:
            whole = self.chats.as_served(record["prompt"] + record[side], record)
            columns[side] = whole.messages[len(chat.messages) :]
        return (
            columns
            | ({"tools": to_json(chat.tools)} if chat.tools else {})
            | ({"chat_template_kwargs": chat.kwargs} if chat.kwargs else {})
        )

    def _refusing_control_tokens(self, examples: Examples) -> Examples:
        if examples.traits & Trait.TYPED_CONTROL_TOKEN:
            raise BadRow(
                "a message holds a token that opens or closes turns. This stage's trainer tokenizes for itself, so the "
                "token would forge a turn. Remove it from the text, or set `control_tokens: keep`."
            )
        return examples

    def _needed_eos(self) -> str:
        if not self._eos:
            raise ConfigError("The tokenizer has no EOS token to end a text with. Set `tokenizer.eos_token`.")
        return self._eos
