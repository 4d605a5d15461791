"""Stages rm, dpo, kto and prompt. The trainers of the last three are served text, and tokenize for themselves."""

from typing import Any

import numpy as np

from tuning_data.encode.pretokenized import token_ids
from tuning_data.encode.stages.base import Dropped, Examples, StageEncoder
from tuning_data.encode.texts import Text, Tokens
from tuning_data.errors import BadRow
from tuning_data.read.messages import to_json
from tuning_data.read.shards import Record
from tuning_data.store.block import TokenBlock, Trait
from tuning_data.store.ragged import Ragged


class _Replies(StageEncoder):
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


class _Pairs(_Replies):
    width = 2

    def finish(self, block: TokenBlock) -> TokenBlock:
        """A preference teaches only from where its two sides part, so that is where its spans start."""
        spans = np.stack([block.ids.lengths] * 2, axis=1).astype(np.int32)
        for chosen in range(0, len(block), 2):
            shortest = spans[chosen : chosen + 2, 1].min()
            differs = np.flatnonzero(block.ids[chosen][:shortest] != block.ids[chosen + 1][:shortest])
            spans[chosen : chosen + 2, 0] = differs[0] if len(differs) else shortest
        return TokenBlock(block.ids, Ragged(spans, np.arange(len(block) + 1)))


class RewardPairs(_Pairs):
    def encode(self, record: Record) -> Examples:
        examples = Examples([], [{"margin": record["margin"]}] if "margin" in record else ())
        for side in ("chosen", "rejected"):
            if f"{side}_ids" in record:
                ids = token_ids(record[f"{side}_ids"], f"{side}_ids", self._vocabulary_size)
                examples.sequences.append(Tokens(ids.tolist(), ()))
            else:
                examples.sequences.append(self._reply(record, side, examples))
        return examples


class Preferences(_Pairs):
    def encode(self, record: Record) -> Examples:
        examples = Examples([], [self._for_trainer(record, "chosen", "rejected")])
        examples.sequences += (self._reply(record, side, examples) for side in ("chosen", "rejected"))
        return self._refusing_control_tokens(examples)


class Judged(_Replies):
    def encode(self, record: Record) -> Examples:
        labels = {"chosen": True, "rejected": False} if "chosen" in record else {"completion": record["label"]}
        judged = [record | {"completion": record[side], "label": label} for side, label in labels.items()]
        examples = Examples([], [self._for_trainer(each, "completion") | {"label": each["label"]} for each in judged])
        examples.sequences += (self._reply(each, "completion", examples) for each in judged)
        return self._refusing_control_tokens(examples)


class Prompts(_Replies):
    def identity(self, record: Record) -> Any:
        return record["prompt"]  # its other columns do not make it another prompt

    def encode(self, record: Record) -> Examples:
        if not record["prompt"]:
            raise Dropped("empty prompt")
        name = next((name for name in ("tools", "chat_template_kwargs") if name in record), None)
        if name and isinstance(record["prompt"], list):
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
