"""Messages that a cell spells out as text, told from JSON that the model is meant to read or write."""

import re
from typing import Any

from tuning_data.errors import BadRow
from tuning_data.read.column_names import Found
from tuning_data.read.columns import is_list_of_messages, parse_cell
from tuning_data.read.messages import MessageReader
from tuning_data.read.notes import Notes

_OPENS_A_MAPPING = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_OPENING_CHARS = 24  # nearly every row is told by these to have nothing to open
_KEPT = "with text that spells out messages, kept as text; if they are messages, set `format: messages`"
_OPENED = (
    "with a completion that spells out a message, read as one; to keep it as text, set `format: prompt_completion`"
)


class MessageCells:
    """Puts messages in place of such text, in the columns that may hold either."""

    def __init__(self, messages: MessageReader, notes: Notes) -> None:
        self._messages, self._notes = messages, notes

    def open(self, found: Found) -> None:
        for value in found.values():
            if type(value) is str and "{" in value[:_OPENING_CHARS]:
                self._open(found)
                return

    def _open(self, found: Found) -> None:
        prompt = self._parsed(found, "prompt")
        if isinstance(prompt, list):
            found["prompt"] = prompt
        if "chosen" in found and "rejected" in found:
            self._open_pair(found)
        for name in ("completion", "rejected") if "chosen" not in found else ():
            if isinstance(reply := self._parsed(found, name), list):
                # In a row whose prompt is a real list, a reply would be one too.
                is_alone = isinstance(found.get("prompt"), str) and self._messages.role_of(reply[0]) == "assistant"
                if prompt or is_alone:
                    found[name] = reply
                self._notes.found += [] if prompt else [_OPENED if is_alone else _KEPT]

    def _open_pair(self, found: Found) -> None:
        sides = {name: self._parsed(found, name) for name in ("chosen", "rejected")}
        if all(sides.values()) and self._fits_prompt(found.get("prompt"), sides["chosen"]):
            found |= sides
            return
        for name in sides:
            starts_so = isinstance(found[name], str) and _STARTS_LIKE_MESSAGES.match(found[name])
            if starts_so and any(sides.values()):
                parse_cell(found[name], f"`{name}`")  # a sheet may have cut it short, which makes a bad row
            self._notes.found += [_KEPT] * bool(sides[name] or starts_so)

    def _fits_prompt(self, prompt: Any, side: Any) -> bool:
        """A conversation that does not hold the row's prompt is one that the prompt asks for."""
        if not isinstance(prompt, str) or not prompt.strip() or not is_list_of_messages(side):
            return True
        texts = (value for message in side for value in message.values() if isinstance(value, str))
        return self._messages.role_of(side[0]) == "assistant" or any(prompt.strip() in text for text in texts)

    def _parsed(self, found: Found, name: str) -> Any:
        """The message or the list of messages that all of the text spells, or None."""
        if not (isinstance(text := found.get(name), str) and _OPENS_A_MAPPING.match(text)):
            return None
        try:
            value = parse_cell(text, name)
        except BadRow:
            return None
        items = value if isinstance(value, list) else [value]
        return value if all(map(self._messages.role_of, items)) else None
