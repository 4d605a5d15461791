"""A conversation to its text and trained spans, by the model's own template. `docs/masking.md` has the method."""

import re
from collections.abc import Hashable
from typing import Any

import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.encode.dialect import THINK_CLOSE, Dialect, say, without_reasoning
from tuning_data.encode.layout import Layout, LayoutFinder, cannot_locate
from tuning_data.encode.reference import Reference
from tuning_data.encode.skeleton import Outliner, Skeleton, Slot
from tuning_data.encode.template import Chat, Renderer
from tuning_data.encode.turns import Turns
from tuning_data.errors import BadRow, show
from tuning_data.read.messages import Message
from tuning_data.read.shards import Record
from tuning_data.store.block import Trait

_MAX_LAYOUTS = 20_000


class Rendered(msgspec.Struct, gc=False):
    """`spans` is `start, stop, start, stop...`, and `typed` is where control tokens typed in messages start."""

    text: str
    spans: list[int]
    typed: list[int]
    traits: int
    is_prefix: bool = False


class ChatEncoder:
    def __init__(
        self, reference: Reference, template: str | dict[str, str], config: DatasetConfig, image_token: str = ""
    ) -> None:
        self.renderer = Renderer(reference.tokenizer, template, config.chat_template_kwargs)
        self.dialect = Dialect(self.renderer, image_token)
        self.turns = Turns(self.renderer, self.dialect, reference.added_tokens, reference.tokenizer.eos_token)
        self._finder = LayoutFinder(self.renderer, self.dialect, self.turns)
        self._outliner = self._outliner_with(frozenset())
        self._layouts: dict[Hashable, Layout] = {}
        self._drops_reasoning = config.reasoning == "drop"

    def chat(self, messages: list[Message], record: Record) -> Chat:
        """The conversation with each reply's reasoning where the template reads it."""
        restate = without_reasoning if self._drops_reasoning else self.dialect.restate_reasoning
        for message in messages:
            if len(message) != 2 or THINK_CLOSE in message.get("content", ""):
                messages = [restate(each) if each["role"] == "assistant" else each for each in messages]
                break
        own_kwargs = record.get("chat_template_kwargs")
        return Chat(
            messages, record.get("tools"), self.renderer.kwargs | own_kwargs if own_kwargs else self.renderer.kwargs
        )

    def render(self, chat: Chat, trained: list[int]) -> list[Rendered]:
        """One text; or one for each trained reply, if the template drops part of a reply once it is history."""
        shape = self._outliner.shape(chat)
        layout = self._layout(shape, chat, False)
        in_history = [slot for slot in layout.lost if slot.message in trained and slot.message < len(chat.messages) - 1]
        if in_history and (self.dialect.renders_calls or all(slot.kind != "tool call" for slot in in_history)):
            rows = [self.render_whole(chat.with_messages(chat.messages[: index + 1]), [index]) for index in trained]
            return [msgspec.structs.replace(row, is_prefix=True) for row in rows]
        return [self._located(chat, trained, shape, layout, False)]

    def render_whole(self, chat: Chat, trained: list[int], *, prompt: bool = False) -> Rendered:
        shape = self._outliner.shape(chat)
        return self._located(chat, trained, shape, self._layout(shape, chat, prompt), prompt)

    def _located(
        self, chat: Chat, trained: list[int], shape: tuple[Any, ...], layout: Layout, prompt: bool
    ) -> Rendered:
        traits = 0 if layout.unclosed.isdisjoint(trained) else Trait.NO_END_TOKEN
        if lost := layout.lost:
            # Some templates render calls, and expect the system prompt to describe the tools.
            if self.dialect.renders_calls and any(slot.kind == "tools" for slot in lost):
                lost, traits = [slot for slot in lost if slot.kind != "tools"], traits | Trait.TOOLS_NOT_SHOWN
            _refuse_losses(lost, chat, trained)
        is_plain = not chat.tools and set(map(type, shape[2:])) == {str}
        needs_adapting = not (is_plain and self.dialect.takes_plain_text)
        adapted = chat.with_messages(self.dialect.adapt(chat.messages)) if needs_adapting else chat
        text = self.renderer.render(adapted, prompt, is_plain=is_plain or _is_text_alone(chat))
        edges = layout.edges(text)
        if edges is None:  # a message holds a marker that is no tag, such as the word "Assistant"
            layout = self._layout(self._outliner_with(layout.markers).shape(chat), chat, prompt)
            edges = layout.edges(text := self.renderer.reference(adapted, prompt))
            if edges is None:
                raise cannot_locate("each message of this row lies")
        if layout.joined and any(0 < len(group.intersection(trained)) < len(group) for group in layout.joined):
            raise cannot_locate("a trained reply parts from the untrained one beside it")
        spans: list[int] = []
        for index in trained:
            if index not in layout.spans:
                raise cannot_locate(f"message {index + 1} lies")
            for start_edge, start_distance, end_edge, end_distance in layout.spans[index]:
                start, end = edges[start_edge] + start_distance, edges[end_edge] + end_distance
                if not spans or start >= spans[-1]:
                    spans += start, end
            content = chat.messages[index].get("content", "")
            if type(content) is str and text.find(content, start, end) < 0:
                self._check_words(content, text[min(start, edges[layout.spans[index][0][0]]) : end], index)
        for index, message in enumerate(chat.messages):
            # The end is enough to show that a question was not shortened, and is quick to find.
            if message["role"] == "user" and type(content := message["content"]) is str and content[-24:] not in text:
                self._check_words(content, text, index)
        return Rendered(text, spans, [edges[edge] for edge in layout.typed], traits)

    def _layout(self, shape: tuple[Any, ...], chat: Chat, prompt: bool) -> Layout:
        layout = self._layouts.get((shape, prompt))
        if layout is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[shape, prompt] = self._finder.find(Skeleton(shape, chat.kwargs), prompt)
            self.renderer.check_next()
        return layout

    def _outliner_with(self, markers: frozenset[str]) -> Outliner:
        return Outliner(self.turns.tags | markers, self.turns.control, self.renderer.source)

    def _check_words(self, content: str, rendered: str, index: int) -> None:
        """A template may trim, escape or restyle a message, but all of its words must be there."""
        if content.strip() in rendered:
            return
        position, rendered = 0, rendered.casefold()
        for word in re.findall(r"\w+", " ".join(self._outliner.runs(content)).casefold()):
            found = rendered.find(word, position)
            position = max(found, position)
            if (
                found < 0 and f"/{word}" not in self.renderer.source
            ):  # a switch such as /no_think is there to be consumed
                raise BadRow(
                    f"the chat template leaves out part of message {index + 1}, from {show(word)}. "
                    "Mend the row, or set another `chat_template`."
                )

    def sample(self) -> str:
        """A rendering that changes with anything beyond the template's text, such as today's date."""
        return self.renderer.attempt(self.dialect.chat(say("user", "Hello"), say("assistant", "Hello")))


def _is_text_alone(chat: Chat) -> bool:
    return not chat.tools and all(message.keys() <= {"role", "content", "train"} for message in chat.messages)


def _refuse_losses(lost: list[Slot], chat: Chat, trained: list[int]) -> None:
    for slot in sorted(lost, key=lambda slot: (slot.kind != "tool call", slot.message < 0)):
        message = chat.messages[slot.message]
        remedy = "Set a `chat_template` that renders it"
        if slot.kind == "tools":
            what = "the row's `tools`"
        elif slot.kind == "tool call":
            names = ", ".join(show(call["function"]["name"]) for call in message["tool_calls"])
            what = f"a tool call ({names}) of message {slot.message + 1}"
        elif slot.message not in trained and (slot.kind == "reasoning" or "tool_calls" in message):
            continue  # history is served this way too
        elif slot.kind == "reasoning":
            what, remedy = f"the reasoning of message {slot.message + 1}", f"{remedy}, or `reasoning: drop`"
        else:
            what = f"the content of message {slot.message + 1} ({message['role']})"
        raise BadRow(f"the chat template leaves out {what}. {remedy}.")
