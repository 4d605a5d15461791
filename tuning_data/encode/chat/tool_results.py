"""Tool results in the order and form that a template needs, if the model is to tie each to its call."""

import re
from itertools import takewhile
from typing import Any

from tuning_data.encode.chat.quirks import TemplateQuirks, say, tool_call
from tuning_data.encode.chat.renderer import Renderer
from tuning_data.errors import BadRow
from tuning_data.read.messages import Message

_ID = "Zi1Zi1Zi1"  # some templates insist on nine characters


class ToolResults:
    """Learns whether one template shows a result's id, and which tags it puts around a result."""

    def __init__(self, renderer: Renderer, quirks: TemplateQuirks) -> None:
        call = say("assistant", "", tool_calls=[{"id": _ID, **tool_call("Zf1", {"key": "Zv1"})}])
        result = say("tool", "Zt1", tool_call_id=_ID)
        text = renderer.attempt(quirks.chat(say("user", "Zu1"), call, result, say("assistant", "Za1")))
        self._shows_ids = text.count(_ID) > 1
        tag = re.search(r"<(\w+)>\s*Zt1\s*</\1>", text)
        self._wrapped = tag and re.compile(rf"\s*<{tag[1]}>\s*(.*?)\s*</{tag[1]}>\s*", re.DOTALL)

    def restated(self, messages: list[Message]) -> tuple[list[Message], bool]:
        """As many messages, with each role in its place; and whether a result still reads as another call's."""
        restated = [self._unwrapped(message) if message["role"] == "tool" else message for message in messages]
        unanswered: list[dict[str, Any]] = []  # a model takes each result for that of the first of these
        is_misleading, previous = False, ""
        for at, message in enumerate(messages):
            if "tool_calls" in message:
                unanswered = [*(unanswered if previous == "assistant" else ()), *message["tool_calls"]]
            elif message["role"] == "tool" and unanswered:
                if previous != "tool" and len(unanswered) > 1:
                    results = list(takewhile(lambda each: each["role"] == "tool", restated[at:]))
                    restated[at : at + len(results)] = self._ordered(results, unanswered)
                ids = unanswered.pop(0).get("id"), restated[at].get("tool_call_id")
                is_misleading |= not self._shows_ids and all(ids) and ids[0] != ids[1]
            previous = message["role"]
        return restated, is_misleading

    def _unwrapped(self, result: Message) -> Message:
        """The template adds these tags itself. Those between two results in one message stay, and part them."""
        content = result.get("content")
        inner = self._wrapped and isinstance(content, str) and "<" in content and self._wrapped.fullmatch(content)
        return result | {"content": inner[1]} if inner else result

    def _ordered(self, results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
        """In the order of their calls, where ids or else names tell it and the model would not see the ids."""
        ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
        if all(result.get("tool_call_id", "") in ids for result in results):
            places = [ids.index(result["tool_call_id"]) for result in results] if not self._shows_ids else []
        else:
            is_named = len(set(names)) == len(names) and all(result.get("name") in names for result in results)
            places = [names.index(result["name"]) for result in results] if is_named else []
        if places == sorted(places):
            return results
        if len({result.get("train", False) for result in results}) > 1:
            raise BadRow("tool results are not in the order of their calls, and only some are trained. Sort them.")
        return [results[at] for at in sorted(range(len(results)), key=places.__getitem__)]
