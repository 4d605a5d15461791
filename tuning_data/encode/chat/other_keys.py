"""What a template does with the keys that are not ours: in messages, in tools, and among its arguments."""

import re
from typing import Any

from tuning_data.encode.chat.quirks import TemplateQuirks, say, tool_call, tool_definition
from tuning_data.encode.chat.renderer import Chat, Renderer
from tuning_data.read.columns import to_json
from tuning_data.read.messages import TOOLS_IN_MESSAGE, Message
from tuning_data.read.notes import FUNCTION, TEMPLATE_ARGUMENTS, TOOL
from tuning_data.read.tools import has_definitions, read_tools

_PROBE = "Zx1"
_MAX_KNOWN = 4096


class OtherKeys:
    """Finds out by rendering a short conversation with the key, and without it."""

    def __init__(self, renderer: Renderer, quirks: TemplateQuirks) -> None:
        self._renderer, self._quirks = renderer, quirks
        self._words = {*re.findall(r"\w+", renderer.source), *re.findall(r"""['"]([\w -]+)['"]""", renderer.source)}
        self._texts: dict[tuple[str, str, str], str] = {}

    def is_read(self, place: str, key: str, value: Any) -> bool:
        """`place` is a message's role, or one of those that `read/notes.py` names."""
        is_named = self.is_named(key)
        if place == TEMPLATE_ARGUMENTS or not (is_named or place in (TOOL, FUNCTION)):  # a tool may be printed whole
            return is_named
        # A template can tell one text from another only by words that it spells itself.
        is_any_text = not is_named or (isinstance(value, str) and value not in self._renderer.source)
        samples = [True, False] if isinstance(value, bool) else [_PROBE if is_any_text else value]
        return any(self._text(place, key, each) not in ("", self._text(place, "", None)) for each in samples)

    def is_copied(self, role: str, key: str) -> bool:
        """Whether the template prints the text that a message has under this key."""
        return self.is_named(key) and _PROBE in self._text(role, key, _PROBE)

    def is_named(self, key: str) -> bool:
        return key in self._words

    def with_tools_placed(self, chat: Chat) -> Chat:
        """Tools that a message defines join the row's, unless the template looks for them in the message."""
        for index, message in enumerate(chat.messages):
            if len(message) > 2 and message["role"] not in ("assistant", "tool"):
                for key in (key for key in TOOLS_IN_MESSAGE if has_definitions(message.get(key))):
                    chat = self._with_tools_of(chat, index, key)
        return chat

    def _with_tools_of(self, chat: Chat, index: int, key: str) -> Chat:
        message, tools = dict(chat.messages[index]), list(chat.tools or ())
        if not self.is_copied(message["role"], key):
            tools += [tool for tool in read_tools(message.pop(key)) if tool not in tools]
        elif not isinstance(message[key], str):
            message[key] = to_json(message[key])
        return Chat([*chat.messages[:index], message, *chat.messages[index + 1 :]], tools or None, chat.kwargs)

    def _text(self, place: str, key: str, value: Any) -> str:
        known = place, key, repr(value)
        if known not in self._texts:
            if len(self._texts) >= _MAX_KNOWN:
                self._texts.clear()
            self._texts[known] = self._renderer.attempt(self._sample(place, {key: value} if key else {}))
        return self._texts[known]

    def _sample(self, place: str, more: dict[str, Any]) -> Chat:
        messages: list[Message] = [say("user", "Zu1"), say("assistant", "Za1")]
        if place in (TOOL, FUNCTION):
            tool = tool_definition("Zf1", "Zd1")
            (tool if place == TOOL else tool["function"]).update(more)
            return self._quirks.chat(*messages, tools=[tool])
        if place == "tool":
            messages[1:1] = say("assistant", "", tool_calls=[tool_call("Zf1", {})]), say("tool", "Zt1")
        elif place not in ("user", "assistant"):
            messages.insert(0, say(place, "Zs1"))
        return self._quirks.chat(*(each | more if each["role"] == place else each for each in messages))
