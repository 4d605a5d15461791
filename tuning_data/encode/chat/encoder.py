"""A conversation to its text and trained spans, by the model's own template. `__init__.py` has an example."""

import re
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Any

import msgspec

from tuning_data.config import DatasetConfig
from tuning_data.encode.chat.other_keys import OtherKeys
from tuning_data.encode.chat.quirks import TemplateQuirks, say, without_reasoning
from tuning_data.encode.chat.renderer import Chat, Renderer
from tuning_data.encode.chat.replies import ReplyFinder, ReplyMap, cannot_locate
from tuning_data.encode.chat.skeleton import Outliner, Placeholder, Skeleton
from tuning_data.encode.chat.stencil import Span, Stencil
from tuning_data.encode.chat.tool_results import ToolResults
from tuning_data.encode.chat.turns import TurnTags
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import BadRow, show
from tuning_data.media.processor import MediaProcessor
from tuning_data.read.messages import CALLS_AS_TEXT, Message, has_calls
from tuning_data.read.shards import Record
from tuning_data.store.block import RowFlag

_MAX_SHAPES = 4096
_NO_STENCIL = "rendered one by one, which is slower, since the chat template does more than copy their text"
_HOLDS_MARKER = "rendered slowly, since their text holds a word by which the chat template marks its turns"
_content_of = itemgetter("content")


class Rendered(msgspec.Struct, gc=False):
    """`spans` is `start, stop, start, stop...`, and `typed` is where control tokens typed in messages start."""

    text: str
    spans: list[int]
    typed: Sequence[int]
    flags: int
    trained: Sequence[int] = ()  # the messages that `spans` are of
    is_prefix: bool = False
    slow_paths: tuple[str, ...] = ()  # as `Text` has them


class ChatEncoder:
    """Renders conversations with one template, and says which characters are the trained replies."""

    def __init__(
        self,
        reference: ReferenceTokenizer,
        template: str | dict[str, str],
        config: DatasetConfig,
        processor: MediaProcessor | None = None,
    ) -> None:
        self.renderer = Renderer(reference.tokenizer, template, config.chat_template_kwargs)
        self.quirks = TemplateQuirks(self.renderer)
        if processor and processor.placeholders:
            self.quirks.learn_media(processor.placeholders, processor.parts_for(template))
        self.turns = TurnTags(self.renderer, self.quirks, reference.added_tokens, reference.tokenizer.eos_token)
        self._finder = ReplyFinder(self.renderer, self.quirks, self.turns, answers_only=config.reasoning == "context")
        self.other_keys = OtherKeys(self.renderer, self.quirks)
        self._results = ToolResults(self.renderer, self.quirks)
        self._outliner_with = lru_cache(maxsize=64)(self._new_outliner)
        self._outliner = self._outliner_with(frozenset())
        self._reply_maps: dict[Hashable, ReplyMap] = {}
        self._stencils: dict[tuple[str, ...], Stencil | None] = {}  # for `render_plain`, by the messages' roles
        self._reasoning = config.reasoning

    def start_shard(self) -> None:
        self.renderer.checks.check_next()
        if self.renderer.has_disagreed:  # the fast renderer may have made some of them
            self._forget_shapes()

    def _forget_shapes(self) -> None:
        self._reply_maps.clear()
        self._stencils.clear()

    def render_plain(self, messages: list[Message]) -> tuple[str, list[int]] | None:
        """The text and the spans that `render` gives with every reply trained, in half its time.

        It is for the commonest row: texts alone, which fit a stencil and leave nothing to report. Others give None.
        """
        roles, contents, edges = [], [], [0]
        for message in messages:
            content: Any = message.get("content")
            if len(message) != 2 or type(content) is not str or not content or content.isspace():
                return None
            roles.append(message["role"])
            contents.append(content)
            edges.append(edges[-1] + len(content))
        if self._outliner.has_tag("".join(contents)):
            return None
        stencil = self._stencils[shape] if (shape := tuple(roles)) in self._stencils else self._find_stencil(messages)
        if not (stencil and (text := stencil.fill(tuple(contents)))):
            return None
        if self.renderer.checks.is_due():
            self.renderer.check(text, self.quirks.chat(*messages), False)
        return text, [edges[edge] + distance for edge, distance in stencil.all_replies]

    def _find_stencil(self, messages: list[Message]) -> Stencil | None:
        roles = tuple(message["role"] for message in messages)
        reply_map = self._with_reply_map(messages, {}, False)[1]
        stencil, replies = reply_map.stencil, [index for index, role in enumerate(roles) if role == "assistant"]
        has_faults = reply_map.lost or reply_map.unclosed or reply_map.joined or self.renderer.has_disagreed
        self._stencils[roles] = stencil if stencil and list(stencil.spans) == replies and not has_faults else None
        return self._stencils[roles]

    def render(
        self, messages: list[Message], record: Record, trained: list[int], following: Sequence[Message] = ()
    ) -> list[Rendered]:
        """One text; or one for each trained reply, if the template drops part of a reply once it is history.

        `following` is the next message, where these are cut from a longer conversation.
        """
        chat, reply_map, flags = self._with_reply_map(messages, record, False)
        if reply_map.lost:
            in_history = [
                placeholder.kind
                for placeholder in reply_map.lost
                if placeholder.message in trained and placeholder.message < len(messages) - 1
            ]
            if in_history and (self.quirks.renders_calls or "tool call" not in in_history):
                return [self._prefix([*messages, *following], index, record) for index in trained]
        row = self._located(chat, reply_map, trained, False, flags)
        return [self._with_opener(row, reply_map, [*messages, *following], record) if following else row]

    def render_whole(
        self, messages: list[Message], record: Record, trained: list[int], *, prompt: bool = False
    ) -> Rendered:
        chat, reply_map, flags = self._with_reply_map(messages, record, prompt)
        return self._located(chat, reply_map, trained, prompt, flags)

    def as_served(self, messages: list[Message], record: Record) -> Chat:
        """For a trainer that applies the template itself."""
        chat, _ = self._restated(self._chat(messages, record))
        return chat.with_messages(self.quirks.adapt(chat.messages))

    def with_tools_gathered(self, messages: list[Message], record: Record) -> tuple[list[Message], Record]:
        """So that a message can be left out without the tools that it defines."""
        chat = self.other_keys.with_tools_placed(self._chat(messages, record))
        return chat.messages, record | {"tools": chat.tools}

    def _prefix(self, messages: list[Message], index: int, record: Record) -> Rendered:
        """A row that ends with one of the messages, and trains only that."""
        chat, reply_map, flags = self._with_reply_map(messages[: index + 1], record, False)
        row = self._located(chat, reply_map, [index], False, flags)
        row.is_prefix = True
        return self._with_opener(row, reply_map, messages[: index + 2], record) if messages[index + 1 :] else row

    def _with_opener(self, row: Rendered, own: ReplyMap, one_more: list[Message], record: Record) -> Rendered:
        """Where the next turn's opener is what stops the model, a row that is cut before that turn keeps it."""
        last = len(one_more) - 2
        if last in own.unclosed and (opener := self._with_reply_map(one_more, record, False)[1].openers.get(last)):
            row.text = row.text[: row.spans[-1]] + opener
            row.spans[-1] = len(row.text)
            if (own.unclosed - {last}).isdisjoint(row.trained):
                row.flags &= ~RowFlag.NO_END_TOKEN
        return row

    def _with_reply_map(self, messages: list[Message], record: Record, prompt: bool) -> tuple[Chat, ReplyMap, int]:
        """The conversation as the template is to read it, its map, and the flags of what had to change."""
        chat = self._chat(messages, record)
        shape = self._outliner.shape(chat)
        reply_map = self._reply_maps.get((shape, prompt))
        if reply_map is not None and reply_map.is_plain:  # it holds no tag and no other key, so nothing to restate
            return chat, reply_map, 0
        restated, flags = self._restated(chat)
        if restated != chat:
            shape = self._outliner.shape(restated)
        return restated, self._reply_map(shape, restated, prompt), flags

    def _chat(self, messages: list[Message], record: Record) -> Chat:
        kwargs = self.renderer.kwargs
        if "chat_template_kwargs" in record:
            kwargs = kwargs | record["chat_template_kwargs"]
        return Chat(messages, record.get("tools"), kwargs)

    def _restated(self, chat: Chat) -> tuple[Chat, int]:
        """With reasoning, tools and their results where the template reads them."""
        restate = without_reasoning if self._reasoning == "drop" else self.quirks.restate_reasoning
        messages = [restate(message) if message["role"] == "assistant" else message for message in chat.messages]
        flags = RowFlag.REASONING_MOVED if messages != chat.messages else 0
        messages, is_misleading = self._results.restated(messages)
        flags |= RowFlag.RESULT_MISPLACED if is_misleading else 0
        return self.other_keys.with_tools_placed(chat.with_messages(messages)), flags

    def _located(self, chat: Chat, reply_map: ReplyMap, trained: list[int], prompt: bool, flags: int) -> Rendered:
        if reply_map.lost or reply_map.unclosed or reply_map.joined:
            flags |= self._check_map(chat, reply_map, trained)
        if reply_map.stencil and not self.renderer.has_disagreed:
            contents = tuple(map(_content_of, chat.messages))
            if text := reply_map.stencil.fill(contents):
                if self.renderer.checks.is_due():
                    self.renderer.check(text, chat.with_messages(self.quirks.adapt(chat.messages)), prompt)
                edges = list(accumulate(map(len, contents), initial=0))
                return Rendered(text, _trained_spans(reply_map.stencil.spans, edges, trained), (), flags, trained)
        return self._rendered(chat, reply_map, trained, prompt, flags)

    def _rendered(self, chat: Chat, reply_map: ReplyMap, trained: list[int], prompt: bool, flags: int) -> Rendered:
        is_ready = reply_map.is_plain and reply_map.is_as_wanted
        adapted = chat if is_ready else chat.with_messages(self.quirks.adapt(chat.messages))
        text, why_slow = self.renderer.render(adapted, prompt, is_plain=reply_map.is_plain or _is_text_alone(chat))
        slow_paths: tuple[str, ...] = (
            (f"rendered slowly, since {why_slow}",) if why_slow else (_NO_STENCIL,) * reply_map.is_plain
        )
        edges = reply_map.edges(text)
        if edges is None:  # a message holds a marker that is no tag, such as the word "Assistant"
            reply_map = self._reply_map(self._outliner_with(reply_map.markers).shape(chat), chat, prompt)
            edges, slow_paths = reply_map.edges(text := self.renderer.reference(adapted, prompt)), (_HOLDS_MARKER,)
            if edges is None:
                raise cannot_locate("each message of this row lies")
        spans = _trained_spans(reply_map.spans, edges, trained)
        if not reply_map.is_plain or len(text) != reply_map.own_length + sum(map(len, map(_content_of, chat.messages))):
            self._check_contents(chat, text, trained, spans)
        typed = [edges[edge] for edge in reply_map.typed] if reply_map.typed else ()
        return Rendered(text, spans, typed, flags, trained, slow_paths=slow_paths)

    def _check_map(self, chat: Chat, reply_map: ReplyMap, trained: list[int]) -> int:
        """Refuse what the template cannot show, and give the flags of what it only falls short on."""
        if any(0 < len(group.intersection(trained)) < len(group) for group in reply_map.joined):
            raise BadRow(
                "the chat template merges two consecutive assistant messages, and only one of them is trained. "
                "Give both the same `train` flag, or join them."
            )
        # Some templates render calls, and expect the system prompt to describe the tools.
        lost = [
            placeholder
            for placeholder in reply_map.lost
            if placeholder.kind != "tools" or not self.quirks.renders_calls
        ]
        _refuse_losses(lost, chat, trained)
        flags = RowFlag.TOOLS_NOT_SHOWN if len(lost) < len(reply_map.lost) else 0
        return flags | (0 if reply_map.unclosed.isdisjoint(trained) else RowFlag.NO_END_TOKEN)

    def _check_contents(self, chat: Chat, text: str, trained: list[int], spans: list[int]) -> None:
        """The skeleton shows what a template does with any text; this shows what it did with this row's."""
        trained_text = "".join([text[start:stop] for start, stop in zip(spans[::2], spans[1::2])])
        for index, message in enumerate(chat.messages):
            if self._reasoning == "context" and message["role"] == "assistant":
                message = without_reasoning(message)
            content, place = message.get("content"), trained_text if index in trained else text
            if (
                type(content) is str
                and (index in trained or message["role"] == "user")
                and content.strip() not in place
            ):
                self._check_words(content, place, index)

    def _reply_map(self, shape: tuple[Any, ...], chat: Chat, prompt: bool) -> ReplyMap:
        reply_map = self._reply_maps.get((shape, prompt))
        if reply_map is None:
            if len(self._reply_maps) >= _MAX_SHAPES:
                self._forget_shapes()
            reply_map = self._reply_maps[shape, prompt] = self._new_reply_map(shape, chat, prompt)
        return reply_map

    def _new_reply_map(self, shape: tuple[Any, ...], chat: Chat, prompt: bool) -> ReplyMap:
        checks, skeleton, marked = self.renderer.checks, Skeleton(shape, chat.kwargs), (*shape, prompt)
        if skeleton.is_plain or checks.is_novel(marked):
            reply_map = self._finder.find(skeleton, prompt, by_reference=True)
            checks.note_checked(marked)
            checks.check_next()
            return reply_map
        checks.check_sooner()  # the skeleton, and then the row
        reply_map = self._finder.find(skeleton, prompt, by_reference=False)
        if any(each.kind in ("content", "tool call") for each in reply_map.lost):  # no row is refused unchecked
            checks.check_next()
            self._finder.find(skeleton, prompt, by_reference=False)
        checks.check_sooner()
        return reply_map

    def _new_outliner(self, markers: frozenset[str]) -> Outliner:
        return Outliner(self.turns.tags | markers, self.turns.control, self.other_keys)

    def _check_words(self, content: str, rendered: str, index: int) -> None:
        """A template may trim, escape or restyle a message, but all of its words must be there."""
        position, rendered = 0, rendered.casefold()
        for word in re.findall(r"\w+", " ".join(self._outliner.runs(content)).casefold()):
            found = rendered.find(word, position)
            position = max(found, position)
            if (
                found < 0 and f"/{word}" not in self.renderer.source
            ):  # a switch such as /no_think is there to be consumed
                raise BadRow(
                    f"the chat template leaves out part of message {index + 1}, from {show(word)}. "
                    "Fix the row, or set another `chat_template`."
                )

    def sample(self) -> str:
        """A rendering that changes with anything beyond the template's text, such as today's date."""
        return self.renderer.attempt(self.quirks.chat(say("user", "Hello"), say("assistant", "Hello")))


def _trained_spans(by_message: dict[int, list[Span]], edges: list[int], trained: list[int]) -> list[int]:
    spans: list[int] = []
    for index in trained:
        if index not in by_message:
            raise cannot_locate(f"message {index + 1} lies")
        for start_edge, start_distance, end_edge, end_distance in by_message[index]:
            start = edges[start_edge] + start_distance
            if not spans or start >= spans[-1]:
                spans += start, edges[end_edge] + end_distance
    return spans


def _is_text_alone(chat: Chat) -> bool:
    return not chat.tools and all(message.keys() <= {"role", "content", "train"} for message in chat.messages)


def _refuse_losses(lost: list[Placeholder], chat: Chat, trained: list[int]) -> None:
    for placeholder in sorted(lost, key=lambda placeholder: (placeholder.kind != "tool call", placeholder.message < 0)):
        message = chat.messages[placeholder.message]
        remedy = "Set a `chat_template` that renders it"
        if placeholder.kind == "tools":
            what = "the row's `tools`"
        elif placeholder.kind == "tool call":
            calls = [call["function"]["name"] for call in message.get("tool_calls", ())] or [message[CALLS_AS_TEXT]]
            names = ", ".join(map(show, calls))
            what = f"a tool call ({names}) of message {placeholder.message + 1}"
        elif placeholder.message not in trained and (placeholder.kind == "reasoning" or has_calls(message)):
            continue  # history is served this way too
        elif placeholder.kind == "reasoning":
            what, remedy = f"the reasoning of message {placeholder.message + 1}", f"{remedy}, or `reasoning: drop`"
        else:
            what = f"the content of message {placeholder.message + 1} ({message['role']})"
        raise BadRow(f"the chat template leaves out {what}. {remedy}.")
