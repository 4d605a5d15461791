"""What the encoders of rm, dpo, kto and prompt share."""

import numpy as np

from tuning_data.encode.dataset_encoder import DatasetEncoder
from tuning_data.encode.examples import Examples
from tuning_data.encode.tokenizer.texts import Text, Tokens
from tuning_data.errors import BadRow
from tuning_data.read.columns import to_json
from tuning_data.read.messages import Message
from tuning_data.read.shards import Record
from tuning_data.store.block import RowFlag, TokenBlock
from tuning_data.store.ragged import Ragged


class ReplyEncoder(DatasetEncoder):
    """For records that keep the prompt apart from one or more replies."""

    def _reply(self, record: Record, side: str, examples: Examples) -> Text | Tokens:
        """The prompt and one of the row's replies, as a single sequence."""
        prompt, reply = record["prompt"], record[side]
        if isinstance(prompt, str):
            return self._continuation(prompt, reply)
        trained = [len(prompt) + at for at, message in enumerate(reply) if message["role"] == "assistant"]
        if not trained:
            raise BadRow(f"`{side}` holds no reply of the assistant.")
        if not all(reply[at - len(prompt)].get("train", True) for at in trained):
            examples.notes = ["with a reply that is flagged as untrained, which only stage sft heeds; remove such rows"]
        row = self.chats.render_whole(prompt + reply, record, trained)
        self._expand_media(row, record, examples)
        return self._sequence(row, examples)

    def _for_trainer(self, record: Record, *sides: str) -> Record:
        """TRL's columns for a trainer that tokenizes for itself, in the shape that the template wants."""
        if isinstance(record["prompt"], str):
            return {name: record[name] for name in ("prompt", *sides)}
        chat = self.chats.as_served(record["prompt"], record)
        columns: Record = {"prompt": chat.messages}
        for side in sides:
            whole = self.chats.as_served(record["prompt"] + record[side], record)
            columns[side] = whole.messages[len(chat.messages) :]
        if self.reads_files and "images" in record:
            columns |= self._with_images(chat.messages, record)
        return (
            columns
            | ({"tools": to_json(chat.tools)} if chat.tools else {})
            | ({"chat_template_kwargs": chat.kwargs} if chat.kwargs else {})
        )

    def _with_images(self, prompt: list[Message], record: Record) -> Record:
        """TRL puts each image at the next bare part; or all of them before the first content that is no list."""
        if not self.chats.quirks.reads_parts:
            raise BadRow("this stage's trainer gives images to the chat template as parts, and it reads only text.")
        prompt = [_with_parts(message) for message in prompt]
        parts = (part for message in prompt if message["role"] != "tool" for part in message.get("content") or ())
        if sum(part == {"type": "image"} for part in parts) != len(record["images"]):
            raise BadRow("this stage's trainer takes images only in the prompt, and not in a tool's result.")
        return {"prompt": prompt, "images": record["images"]}

    def _refusing_control_tokens(self, examples: Examples) -> Examples:
        if examples.flags & RowFlag.TYPED_CONTROL_TOKEN:
            raise BadRow(
                "a message holds a token that opens or closes turns. This stage's trainer tokenizes for itself, so the "
                "token would act as a real one. Remove it from the text, or set `control_tokens: keep`."
            )
        return examples


def _with_parts(message: Message) -> Message:
    is_text = isinstance(message.get("content"), str)
    return message | {"content": [{"type": "text", "text": message["content"]}]} if is_text else message


class PairEncoder(ReplyEncoder):
    """For a chosen and a rejected reply to one prompt."""

    sequences_per_example = 2

    def finish(self, block: TokenBlock) -> TokenBlock:
        """A preference teaches only from where its two sides first differ, so that is where its spans start."""
        spans = np.stack([block.ids.lengths] * 2, axis=1).astype(np.int32)
        for chosen in range(0, len(block), 2):
            shortest = spans[chosen : chosen + 2, 1].min()
            differs = np.flatnonzero(block.ids[chosen][:shortest] != block.ids[chosen + 1][:shortest])
            spans[chosen : chosen + 2, 0] = differs[0] if len(differs) else shortest
        return TokenBlock(block.ids, Ragged(spans, np.arange(len(block) + 1)))
