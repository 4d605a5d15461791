"""A conversation's skeleton: its structure and tags, with a placeholder for each run of free text.

Rows of one shape have one skeleton. Its rendering shows what the template writes, where, and what it leaves out.
"""

import re
from collections.abc import Hashable
from itertools import groupby
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import msgspec

from tuning_data.encode.chat.other_keys import OtherKeys
from tuning_data.encode.chat.quirks import THINK_CLOSE, tool_call, tool_definition
from tuning_data.encode.chat.renderer import Chat
from tuning_data.encode.chat.turns import any_of
from tuning_data.read.messages import CALLS_AS_TEXT, Message, has_calls

PLACEHOLDER = re.compile(r"Zq\d+qZ")

_TEXT, _BEFORE_CONTROL = "\0", "\1"
_MARKS = re.compile(f"[{_TEXT}{_BEFORE_CONTROL}]")
_STRUCTURE = {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "train"}
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Placeholder(msgspec.Struct, frozen=True, gc=False):
    """What a placeholder stands for. `message` is -1 for the tools."""

    message: int
    kind: str
    before_control: bool

    @property
    def is_needed(self) -> bool:
        """Whether something is lost if the template leaves it out."""
        return self.kind not in ("description", "other", "filler")


class MessageShape(msgspec.Struct, frozen=True, gc=False, cache_hash=True):
    role: str
    content: str | tuple[tuple[str, str], ...] | None  # of a list of parts, the type and outline of each
    reasoning: str
    calls: tuple[tuple[bool, str], ...]  # whether it has an id, and its outline
    answers_call: bool
    texts: tuple[tuple[str, str], ...]  # other keys whose text the template copies, and their outlines
    others: bytes  # the rest of those that it names, which it may branch on
    train: bool


class Outliner:
    """Reduces a conversation to its shape. A text's outline keeps its tags, and has a stand-in for the rest."""

    def __init__(self, tags: frozenset[str], control: frozenset[str], other_keys: OtherKeys) -> None:
        self._tags = re.compile(f"({any_of(tags)})")
        # Tags that start alike are searched for together, since `in` rules out most text far sooner than a search.
        groups = [list(group) for _, group in groupby(sorted(tags), itemgetter(0))]
        self._searches = [(commonprefix(group), re.compile(any_of(group)).search) for group in groups]  # noqa: RUF071
        self._control = control
        self._other_keys = other_keys

    def shape(self, chat: Chat) -> tuple[Hashable, ...]:
        """A plain message is just its role."""
        shapes: list[Hashable] = []
        for message in chat.messages:
            content: Any = message.get("content")
            is_text = len(message) == 2 and type(content) is str and content and not content.isspace()
            shapes.append(message["role"] if is_text and not self.has_tag(content) else self._message(message))
        tools = (len(chat.tools), self._nested(chat.tools)) if chat.tools else None
        return tools, _encode(chat.kwargs) if chat.kwargs else None, *shapes

    def runs(self, text: str) -> list[str]:
        return self._tags.split(text)[::2]

    def has_tag(self, text: str) -> bool:
        for start, search in self._searches:  # noqa: SIM110 - `any` takes twice as long
            if start in text and search(text):
                return True
        return False

    def _message(self, message: Message) -> MessageShape:
        role, content = message["role"], message.get("content")
        calls = tuple([("id" in call, self._nested(call["function"])) for call in message.get("tool_calls", ())])
        if isinstance(content, list):
            content = tuple((part.get("type", "text"), self._text(part.get("text", ""))) for part in content)
        elif content is not None:
            content = self._text(content)
            if role == "assistant" and not has_calls(message) and _TEXT not in content:
                content += _TEXT
        texts, others = [], {}
        for key, value in message.items():
            if key in _STRUCTURE:
                continue
            if role == "tool" and key == "name":
                others[key] = "tool"
            elif isinstance(value, str) and (key == CALLS_AS_TEXT or self._other_keys.is_copied(role, str(key))):
                texts.append((key, self._text(value)))
            elif self._other_keys.is_named(str(key)):
                others[key] = value
        reasoning, train = self._text(message.get("reasoning_content", "")), bool(message.get("train"))
        return MessageShape(
            role, content, reasoning, calls, "tool_call_id" in message, tuple(texts), _encode(others), train
        )

    def _text(self, text: str) -> str:
        if not text or text.isspace():
            return text
        if not self.has_tag(text):
            return _TEXT
        outline = ""
        for index, piece in enumerate(self._tags.split(text)):
            if index % 2:
                outline += f"{_BEFORE_CONTROL}{piece}{_TEXT}" if piece in self._control else piece
            elif not piece or piece.isspace():
                outline += piece
            else:  # white space after a tag may be the end of a generation prompt
                outline += (piece[: len(piece) - len(piece.lstrip())] if index else "") + _TEXT
        return outline

    def _nested(self, value: Any) -> str:
        """Only the tags within tools and arguments matter, and their order."""
        text = _encode(value).decode()
        return self._text("x".join(["", *self._tags.findall(text), ""])) if self.has_tag(text) else _TEXT


class Skeleton:
    """A conversation of one shape, made of placeholders. `placeholders` says what each of them stands for.

    A blank message has no placeholder, so nothing would part it from the replies around it. `filled` is then the
    conversation with a placeholder in each such message. It shows what a reply's text is, and `chat` where that lies.
    """

    def __init__(self, shape: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tools, _, *shapes = shape
        self.is_plain = not tools and all(isinstance(each, str) for each in shapes)
        self.placeholders: dict[str, Placeholder] = {}
        self._calls_made = 0
        self._unanswered: list[str] = []
        messages = [self._message(index, message) for index, message in enumerate(shapes)]
        definitions = None
        if tools:
            count, outline = tools
            outlines = [outline] + [_TEXT] * (count - 1)
            definitions = [
                tool_definition(self._fill(_TEXT, -1, "tools"), self._fill(text, -1, "description"))
                for text in outlines
            ]
        self.chat = Chat(messages, definitions, kwargs)
        filled = [self._with_filler(index, message) for index, message in enumerate(messages)]
        self.filled = self.chat.with_messages(filled) if filled != messages else None

    def _with_filler(self, index: int, message: Message) -> Message:
        content = message.get("content", "")
        if message["role"] == "assistant" or PLACEHOLDER.search(str(content)):
            return message
        filler = self._fill(_TEXT, index, "filler")
        return message | {
            "content": content + (filler if isinstance(content, str) else [{"type": "text", "text": filler}])
        }

    def _message(self, index: int, shape: str | MessageShape) -> Message:
        if isinstance(shape, str):
            return {"role": shape, "content": self._fill(_TEXT, index, "content")}
        message: Message = {"role": shape.role, **msgspec.json.decode(shape.others)} | (
            {"train": True} if shape.train else {}
        )
        if shape.reasoning:
            message["reasoning_content"] = self._fill(shape.reasoning, index, "reasoning")
        if isinstance(shape.content, str):
            may_reason = shape.role == "assistant" and not shape.reasoning
            reasoning, close, content = shape.content.rpartition(THINK_CLOSE) if may_reason else ("", "", shape.content)
            message["content"] = (
                self._fill(reasoning, index, "reasoning") + close + self._fill(content, index, "content")
            )
        elif shape.content is not None:
            message["content"] = [
                {"type": kind, "text": self._fill(outline, index, "content")} if kind == "text" else {"type": kind}
                for kind, outline in shape.content
            ]
        for key, outline in shape.texts:
            message[key] = self._fill(outline, index, "tool call" if key == CALLS_AS_TEXT else "other")
        if shape.calls:
            message["tool_calls"] = [self._call(index, *call) for call in shape.calls]
            self._unanswered = [call.get("id", "call00000") for call in message["tool_calls"]]
        if shape.answers_call:
            message["tool_call_id"] = self._unanswered.pop(0) if self._unanswered else "call00000"
        return message

    def _call(self, index: int, has_id: bool, outline: str) -> dict[str, Any]:
        self._calls_made += 1
        call = tool_call(self._fill(_TEXT, index, "tool call"), {"key": self._fill(outline, index, "tool call")})
        return call | ({"id": f"call{self._calls_made:05}"} if has_id else {})

    def _fill(self, outline: str, message: int, kind: str) -> str:
        if outline == _TEXT:  # as nearly all are
            return self._placeholder(message, kind, False)
        return outline and _MARKS.sub(lambda mark: self._placeholder(message, kind, mark[0] != _TEXT), outline)

    def _placeholder(self, message: int, kind: str, before_control: bool) -> str:
        name = f"Zq{len(self.placeholders)}qZ"
        self.placeholders[name] = Placeholder(message, kind, before_control)
        return name
