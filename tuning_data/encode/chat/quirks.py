"""The form in which a template wants content, reasoning and tool calls, found by trying each."""

import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from tuning_data.encode.chat.renderer import Chat, Renderer
from tuning_data.errors import BadRow
from tuning_data.media import Medium
from tuning_data.read.columns import to_json
from tuning_data.read.messages import Message

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
REASONING_FIELDS = "reasoning_content", "thinking"  # `apply_chat_template` gives a template both

_INLINE_REASONING = re.compile(rf"(\s*{THINK_OPEN})?((?:(?!{THINK_OPEN}).)*?){THINK_CLOSE}(.*)", re.DOTALL)
_THROUGH_REASONING = re.compile(rf".*?{THINK_CLOSE}\s*", re.DOTALL)
AWKWARD_TEXT = "\x85 \n\u3000é 日本 🙂 <b>&amp;\"q\" 'x' \\n {{ y }} %s\r\n\tend \ufeff\u00a0\n"
_AWKWARD_VALUES = {
    "z": 1e-12,
    "w": 20.0,
    "é": ['it\'s "x"\n\u200b', None, True, {"b": 1e20, "a": 2.0}],
    "n": 2**70,
    "e": {},
    "f": False,
}


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def tool_definition(name: str, description: str, **schema: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key.", **schema}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def tool_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class TemplateQuirks:
    """Learns what form one template wants, and puts messages into that form.

    Templates differ in whether content is text or a list of parts, whether a call's arguments are a mapping or JSON
    text, whether calls need ids, what roles are called, and whether reasoning is a field or stands between `<think>`
    tags.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._placeholders: dict[str, str] = {}  # these two are by the kind of medium
        self._media_parts: dict[str, dict[str, Any]] = {}
        self._renderer = renderer
        self._needs_parts: set[str] = set()
        self.reads_parts = True
        self._arguments_as_text = self._needs_content = self._needs_ids = False
        self._reasoning_inline = False
        self._lifts_reasoning = {True: False, False: False}  # by whether the block has its opening tag
        self._roles: dict[str, str] = {}
        self._learn_content()
        self._learn_roles()
        self._learn_tool_calls()
        self._learn_reasoning()
        self._try_fast_renderer()

    def learn_media(self, placeholders: Mapping[Medium, str], forms: Mapping[str, list[dict[str, Any]]]) -> None:
        """Of each medium's `forms` of part, take the first for which the template writes its placeholder."""
        for medium, placeholder in placeholders.items():
            self._placeholders[medium.kind] = placeholder
            for form in forms[medium.kind]:
                self._media_parts[medium.kind] = form
                if placeholder in self._text(say("user", [{"type": medium.kind}]), say("assistant", "Za1")):
                    break

    def restate_reasoning(self, message: Message) -> Message:
        """Move a reply's reasoning to where the template reads it."""
        content = message.get("content", "")
        if not isinstance(content, str):
            return message
        if reasoning := message.get("reasoning_content"):
            if content.lstrip().startswith(THINK_OPEN):
                raise BadRow("a reply has reasoning both in a field and inline. Remove one of them.")
            if not self._reasoning_inline:
                return message
            inline = f"{THINK_OPEN}\n{reasoning}\n{THINK_CLOSE}\n\n{content}"
            return {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": inline}
        block = THINK_CLOSE in content and _INLINE_REASONING.fullmatch(content)
        if block and self._lifts_reasoning[bool(block[1])]:
            lifted = {"reasoning_content": block[2].strip("\n")} if block[2].strip() else {}
            return message | {"content": block[3].lstrip("\n"), **lifted}
        return message

    def adapt(self, messages: list[Message]) -> list[Message]:
        adapted = []
        calls_made = 0
        unanswered: list[dict[str, Any]] = []
        for message in messages:
            message = message.copy()
            message.pop("train", None)
            if "reasoning_content" in message:
                message |= dict.fromkeys(REASONING_FIELDS, message["reasoning_content"])
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [self._call(call, calls_made + index) for index, call in enumerate(calls)]
                calls_made += len(calls)
                unanswered = list(message["tool_calls"])
                if self._needs_content:
                    message.setdefault("content", "")
            elif message["role"] == "tool" and self._needs_ids and unanswered:
                call = unanswered.pop(0)
                message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
            if "content" in message and (self._needs_parts or type(message["content"]) is not str):
                message["content"] = self._content(message["content"], message["role"].replace("developer", "system"))
            if message["role"] in self._roles:
                message["role"] = self._roles[message["role"]]
            adapted.append(message)
        return adapted

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        if self._needs_ids:
            call = {"id": f"call{number:05}"} | call
        if self._arguments_as_text:
            call = call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        return call

    def _content(self, content: Any, role: str) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}] if role in self._needs_parts else content
        if self.reads_parts:
            return [part if "text" in part else self._media_parts[part["type"]] for part in content]
        return "".join(part["text"] if "text" in part else self._placeholders[part["type"]] for part in content)

    def chat(self, *messages: Message, tools: list[dict[str, Any]] | None = None) -> Chat:
        return Chat(self.adapt(list(messages)), tools, self._renderer.kwargs)

    def _text(self, *messages: Message) -> str:
        return self._renderer.attempt(self.chat(*messages))

    def _learn_content(self) -> None:
        user, reply = say("user", "Zu1"), say("assistant", "Za1")
        for roles in ((), ("user", "assistant"), ("user",), ("assistant",), ()):
            self._needs_parts = set(roles)
            if _shows(self._text(user, reply), "Zu1", "Za1"):
                break
        if self._needs_parts:
            for role, messages in (
                ("system", [say("system", "Zx1"), user]),
                ("tool", [user, reply, say("tool", "Zx1")]),
            ):
                if not _shows(self._text(*messages), "Zx1"):
                    self._needs_parts.add(role)
        parts = [{"type": "text", "text": "Zp1"}, {"type": "text", "text": "Zp2"}]
        texts = self._text(say("user", parts), reply), self._text(user, say("assistant", parts))
        self.reads_parts = "user" in self._needs_parts or all(_shows(text, "Zp1", "Zp2") for text in texts)

    def _learn_roles(self) -> None:
        """Most templates print whatever role they are given, so only one that they spell is one that they know."""
        user, reply = say("user", "Zu1"), say("assistant", "Za1")
        spelt = set(re.findall(r"""['"](developer|tool|environment)['"]""", self._renderer.source))
        if "developer" not in spelt or "Zx1" not in self._text(say("developer", "Zx1"), user, reply):
            self._roles["developer"] = "system"
        if "environment" in spelt and "tool" not in spelt:
            self._roles["tool"] = "environment"

    def _learn_tool_calls(self) -> None:
        call = {"role": "assistant", "tool_calls": [tool_call("Zf1", {"Zk1": "Zv1"})]}
        messages = say("user", "Zu1"), call, say("tool", "Zt1"), say("assistant", "Za1")
        closings = {}
        for choice in product((False, True), repeat=3):
            self._needs_ids, self._arguments_as_text, self._needs_content = choice
            text = self._text(*messages)
            if _shows(text, "Zf1", "Zv1", "Zt1") and "{'Zk1'" not in text:
                closings[choice] = len(text.partition("Zv1")[2])
        self.renders_calls = bool(closings)
        ids, as_text, _ = min(closings, default=(False, False, True))
        # A template may close the turn only of a message that has content.
        with_content = closings.get((ids, as_text, True), 1) > closings.get((ids, as_text, False), 0)
        self._needs_ids, self._arguments_as_text, self._needs_content = ids, as_text, with_content

    def _learn_reasoning(self) -> None:
        def text(content: str, **more: str) -> str:
            return "".join(self._text(say("user", "Zu1"), say("assistant", content, **more)).split())

        native = text("Za1", reasoning_content="Zr1")
        inline = {opened: text(f"{THINK_OPEN * opened}Zr1{THINK_CLOSE}Za1") for opened in (True, False)}
        if "Zr1" in native:
            self._lifts_reasoning = {opened: inline[opened] != native for opened in inline}
        else:
            self._reasoning_inline = THINK_OPEN in self._renderer.source and "Zr1" in inline[True]

    def _try_fast_renderer(self) -> None:
        user, reply = say("user", AWKWARD_TEXT), say("assistant", AWKWARD_TEXT)
        inline = say("assistant", f"{THINK_OPEN}{AWKWARD_TEXT}{THINK_CLOSE}{AWKWARD_TEXT}")
        call = say("assistant", "", tool_calls=[tool_call("f", _AWKWARD_VALUES)])
        tools = [tool_definition("f", AWKWARD_TEXT, default=1e-12, enum=["it's", None]), tool_definition("g", "")]
        self._renderer.allow_fast(
            [self.chat(user, reply), self.chat(say("system", AWKWARD_TEXT), user, inline, user, inline)],
            [
                self.chat(user, reply | {"reasoning_content": AWKWARD_TEXT}),
                self.chat(user, call, say("tool", AWKWARD_TEXT), reply, tools=tools),
            ],
        )


def without_reasoning(message: Message) -> Message:
    content = message.get("content")
    block = isinstance(content, str) and THINK_CLOSE in content and _INLINE_REASONING.fullmatch(content)
    kept = {key: value for key, value in message.items() if key != "reasoning_content"}
    is_stray = block and not block[1] and "reasoning_content" in message  # the text before it is then the answer
    return kept | {"content": block[3].lstrip("\n")} if block and not is_stray else kept


def past_reasoning(text: str, start: int, stop: int) -> int:
    """Where the answer starts, in a stretch of text that may begin with inline reasoning."""
    block = _THROUGH_REASONING.match(text, start, stop)
    return block.end() if block else start


def _shows(text: str, *words: str) -> bool:
    """Whether the words are rendered as text, and not within a printed list of parts."""
    return all(word in text for word in words) and not re.search(r"""['"]text['"]: ['"]Z""", text)
