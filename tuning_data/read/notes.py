"""What the report has to say of a row that is kept: above all, which of its keys nothing reads.

Each reader takes the keys that it understands out of a row, message, part, call or tool, and shows `Notes` the rest.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tuning_data.errors import show
from tuning_data.read.columns import plain_name
from tuning_data.read.handlers import Handler

# Places of keys, besides the roles of messages.
ROW, PART, CALL = "row", "content part", "tool call"
TOOL, FUNCTION, TEMPLATE_ARGUMENTS = "tool definition", "tool's function", "`chat_template_kwargs`"

# Names that say where a row came from or how an API handled it, and nothing about what to learn.
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?ids?|guid|hash|timestamp|ts|version|signature|meta|metadata)|.*ed_(at|on)|created|updated|modified"
    r"|((row|sample|source|create|creation|update|start|end)_)?(idx|index|time|date|datetime|url|uri)"
    r"|source|data_?source|_?dataset(_name)?|split|licen[cs]e|lang(uage)?|__index_level_\d+__|unnamed:_\d+"
    r"|model|usage|status|object|(finish|stop)_reason|cache_control|encrypted_content|mime_type|strict|caller|logprobs"
    r"|parallel_tool_calls|tool_choice|max_(\w+_)?tokens|temperature|top_[pk]|stream|store|output_text"
    r"|generation_config|inference_config|safety_settings"
)
_MAX_KNOWN = 1024


class UnreadKey(NamedTuple):
    """A key that no reader took. As text, it is the note that says so."""

    place: str
    name: str
    value: Any

    def __str__(self) -> str:
        name = f"`{show(self.name)[1:-1]}`"
        if self.place == ROW:
            return f"with the column {name}, which nothing reads; map it under `columns`, or set it to null there"
        if self.place in (PART, CALL):
            place, remedy = f"a {self.place}", "move it with a handler"
        elif self.place == TEMPLATE_ARGUMENTS:
            place, remedy = "the template's arguments", "set a `chat_template` that reads it"
        elif self.place in (TOOL, FUNCTION):
            place, remedy = "a tool", "set a `chat_template` that shows it"
        else:
            place, remedy = f"a message ({self.place})", "map it or set a `chat_template` that shows it"
        return f"with the key {name} in {place}, which nothing reads; {remedy}, or set it to null under `columns`"


Note = str | UnreadKey


class Notes:
    """Collects the notes on the row that is being read."""

    def __init__(self, nulls: Iterable[str], handlers: Iterable[Handler]) -> None:
        """`nulls` are the names that the recipe leaves unread. A name that a handler mentions counts as read."""
        self._nulls = frozenset(map(plain_name, nulls))
        self._in_handlers = " ".join(handler.mentions() for handler in handlers).lower()
        self._is_worth_noting: dict[object, bool] = {}
        self.found: list[Note] = []

    def is_worth_noting(self, name: object) -> bool:
        if name not in self._is_worth_noting:
            if len(self._is_worth_noting) >= _MAX_KNOWN:
                self._is_worth_noting.clear()
            words = plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)))
            spelt = re.escape(plain_name(name)).replace("_", r"[\s_-]+")
            is_handled = self._in_handlers and re.search(rf"(?<!\w){spelt}(?!\w)", self._in_handlers)
            is_quiet = is_handled or plain_name(name) in self._nulls or _BOOKKEEPING.fullmatch(words.split(".")[-1])
            self._is_worth_noting[name] = not is_quiet
        return self._is_worth_noting[name]

    def unread(self, place: str, rest: Mapping[str, Any]) -> None:
        self.found += map(str, self._keys(place, rest))

    def passed_on(self, place: str, rest: Mapping[str, Any]) -> None:
        """These reach the chat template, so whether they go unread is yet to be seen."""
        self.found += self._keys(place, rest)

    def _keys(self, place: str, rest: Mapping[str, Any]) -> Iterator[UnreadKey]:
        for name, value in rest.items():
            if self.is_worth_noting(name) and not _is_empty(value):
                yield UnreadKey(place, str(name), value)

    def check_reply(self, text: Any) -> None:
        if isinstance(text, str) and (not text or text.isspace()):
            self.found.append("with an empty reply; fill or remove it, unless the model is meant to say nothing")


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) < 9 and value.strip() in ("", "[]", "{}")  # as a table's cell holds an empty list
    return value is None or (isinstance(value, list | tuple | dict) and not value)
