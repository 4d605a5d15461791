"""Messages that a cell spells out as text, told from JSON that the model is meant to read or write."""

import re
from typing import Any

from tuning_data.errors import BadRow
from tuning_data.read.column_names import Found
from tuning_data.read.columns import is_list_of_messages, parse_cell
from tuning_data.read.messages import MessageReader
from tuning_data.read.notes import Notes

_OPENS_A_MAPPING = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:\s*["']""")
_TEXT_OR_MESSAGES = "prompt", "completion", "output", "chosen", "rejected"
_KEPT = "with text that spells out messages, kept as text; if it is meant as messages, parse it with a handler"
_OPENED = (
    "with a completion that spells out a message, read as one; to keep it as text, set `format: prompt_completion`"
)


class MessageCells:
    """Puts messages in place of such text, in the columns that may hold either."""

    def __init__(self, messages: MessageReader, notes: Notes) -> None:
        self._messages, self._notes = messages, notes

    def open(self, found: Found) -> None:
        for value in found.values():
            if type(value) is str and value.lstrip()[:1] in ("[", "{"):  # nearly no row gets past this
                self._open(found)
                return

    def _open(self, found: Found) -> None:
        spelt = {name: parsed for name in _TEXT_OR_MESSAGES if (parsed := self._parsed(found, name))}
        broken = [name for name in _TEXT_OR_MESSAGES if name not in spelt and _starts_like_messages(found.get(name))]
        for name in broken if spelt else ():
            parse_cell(found[name], f"`{name}`")  # a sheet may have cut it short, which makes a bad row
        opened = {name: spelt.pop(name) for name in self._meant_as_messages(found, spelt)}
        found |= opened
        self._notes.found += [_KEPT] * bool(spelt or broken)

    def _meant_as_messages(self, found: Found, spelt: dict[str, Any]) -> list[str]:
        """Of the columns that spell out messages. The others may be JSON for the model to write."""
        replies = [name for name in spelt if name != "prompt" and (name != "output" or "instruction" not in found)]
        conversation = found.get("messages")
        if "prompt" in spelt or (isinstance(conversation, str) and is_list_of_messages(conversation)):
            # The row's cells are all saved that way.
            is_lone_message = not replies and not isinstance(spelt.get("prompt"), list)  # or JSON for the model to read
            return [] if is_lone_message else [name for name in spelt if name in (*replies, "prompt")]
        if "chosen" in found:
            is_pair = {"chosen", "rejected"} <= spelt.keys() and self._fits_prompt(found.get("prompt"), spelt["chosen"])
            return ["chosen", "rejected"] if is_pair else []
        # In a row whose prompt is a real list, a reply would be one too.
        lists = [name for name in replies if isinstance(spelt[name], list) and isinstance(found.get("prompt"), str)]
        opened = [name for name in lists if self._messages.role_of(spelt[name][0]) == "assistant"]
        self._notes.found += [_OPENED] * bool(opened)
        return opened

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


def _starts_like_messages(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_STARTS_LIKE_MESSAGES.match(cell))
