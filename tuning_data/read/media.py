"""A row's media: from its columns, marks and content parts, to bare parts and a list of references for each medium."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tuning_data.config.stages import TASKS, Support
from tuning_data.errors import BadRow, ConfigError
from tuning_data.media import MEDIA, Medium
from tuning_data.media.references import reference_to
from tuning_data.read.columns import as_structure
from tuning_data.read.messages import Message
from tuning_data.read.notes import Notes
from tuning_data.read.shards import Record

_SIDES = "messages", "prompt", "completion", "chosen", "rejected"
_MARKS = re.compile(rf"(\s*({'|'.join(medium.mark for medium in MEDIA)}))+")
_LIST_IN_A_CELL = re.compile(r"""\[\s*["'\[\]]""")


class MediaSupport(NamedTuple):
    """Which media the rows of a recipe may have."""

    task: Support
    of_processor: Sequence[Medium] | None  # None without a processor
    refusals: Mapping[Medium, str]  # of those that the recipe's options or the model rule out
    places_unmarked: bool  # as the task's trainer would, where a row has media and no mark at all

    def check(self, medium: Medium) -> None:
        has = f"the row has {medium.plural}"
        if medium.column not in self.task.media:
            stages = ", ".join(each.stage for each in TASKS.values() if medium.column in each.media)
            raise BadRow(
                f"{has}, which stage {self.task.stage} cannot train on. For decoder-only models, these stages can: "
                f"{stages}."
            )
        if self.of_processor is None:
            raise BadRow(f"{has}. Pass the model's processor, as in `DataModule(..., processor=processor)`.")
        if medium not in self.of_processor:
            raise BadRow(f"{has}, and the model's processor takes none. Remove the row, or choose a model that does.")
        if medium in self.refusals:
            raise ConfigError(self.refusals[medium])


class MediaReader:
    """Adds a row's media to its record."""

    def __init__(self, support: MediaSupport, media_dir: str | None, notes: Notes) -> None:
        self._support, self._media_dir, self._notes = support, media_dir, notes

    def added_to(self, record: Record, cells: Mapping[Medium, Any], *, has_parts: bool) -> Record:
        """`cells` are those that the row has of the media's columns. `has_parts` is of parts that are no text."""
        listed = {medium: _as_list(cell, medium) for medium, cell in cells.items()}
        for medium in filter(listed.get, listed):
            self._support.check(medium)
        if any(listed.values()):
            record = _as_conversation(record)
        sides = [name for name in _SIDES if isinstance(record.get(name), list)]
        messages = [message for name in sides for message in record[name]]
        if any(listed.values()) and not sides:
            raise BadRow("the row has media, and only a conversation can hold them. Give it a prompt and a reply.")
        if not (has_parts or any(listed.values()) or any("<" in text for each in messages for text in _texts(each))):
            return record
        references = {}
        for medium in MEDIA:
            if medium in (self._support.of_processor or ()):
                messages = self._with_marks_as_parts(messages, medium, is_listed=bool(listed.get(medium)))
            if listed.get(medium) and self._support.places_unmarked:
                messages = self._with_a_part_for_each(messages, medium, len(listed[medium]))
            messages, sources = _without_sources(messages, medium, listed.get(medium, []))
            if sources:
                self._support.check(medium)
                references[medium.column] = [reference_to(each, medium.kind, self._media_dir) for each in sources]
        remaining = iter(messages)
        return record | {name: list(islice(remaining, len(record[name]))) for name in sides} | references

    def _with_a_part_for_each(self, messages: list[Message], medium: Medium, count: int) -> list[Message]:
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None or any(part for message in messages for part in _parts_of(message, medium)):
            return messages
        self._notes.found.append(f"with no {medium.mark} mark, so their {medium.plural} open the first user message")
        content = messages[first].get("content") or []
        parts = [{"type": medium.kind}] * count + (
            [{"type": "text", "text": content}] if isinstance(content, str) else content
        )
        return [*messages[:first], messages[first] | {"content": parts}, *messages[first + 1 :]]

    def _with_marks_as_parts(self, messages: list[Message], medium: Medium, *, is_listed: bool) -> list[Message]:
        marked = [(each["role"], text) for each in messages for text in _texts(each) if medium.mark in text]
        if not marked:
            return messages
        if medium.is_html_tag and not is_listed and not any(_looks_like_a_mark(*each, medium) for each in marked):
            self._notes.found.append(f"with {medium.mark} in their text and no `{medium.column}`, so it stays text")
            return messages
        return [_split_at_marks(message, medium) for message in messages]


def media_of(kept: Sequence[int], messages: list[Message], record: Record) -> Record:
    """The references of some of a record's messages."""
    columns = {}
    for medium in MEDIA:
        owners = (at for at, message in enumerate(messages) for _ in _parts_of(message, medium))
        if medium.column in record:
            columns[medium.column] = [each for at, each in zip(owners, record[medium.column]) if at in kept]
    return columns


def _as_list(cell: Any, medium: Medium) -> list[Any]:
    if isinstance(cell, str) and _LIST_IN_A_CELL.match(cell):
        return as_structure(cell, list, f"`{medium.column}`")
    cell = cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype.kind in "OU" else cell  # as pandas has a list
    is_blank = isinstance(cell, str | int | dict) and not cell
    return list(cell) if isinstance(cell, list | tuple) else [] if is_blank else [cell]


def _as_conversation(record: Record) -> Record:
    """Only a chat template can place media, so a prompt and replies of plain text become messages."""
    if not isinstance(record.get("prompt"), str):
        return record
    roles = {name: "user" if name == "prompt" else "assistant" for name in _SIDES if name in record}
    return record | {name: [{"role": role, "content": record[name]}] for name, role in roles.items()}


def _looks_like_a_mark(role: str, text: str, medium: Medium) -> bool:
    """A forgotten file leaves its mark at the start of a prompt. A text about HTML seldom has the tag there."""
    opening = _MARKS.match(text)
    return role != "assistant" and bool(opening and medium.mark in opening[0]) and f"</{medium.kind}>" not in text


def _texts(message: Message) -> list[str]:
    content = message.get("content")
    return [content] if isinstance(content, str) else [part["text"] for part in content or () if "text" in part]


def _parts_of(message: Message, medium: Medium) -> Iterator[dict[str, Any]]:
    content = message.get("content")
    return (part for part in (content if isinstance(content, list) else ()) if part["type"] == medium.kind)


def _split_at_marks(message: Message, medium: Medium) -> Message:
    if not any(medium.mark in text for text in _texts(message)):
        return message
    content, parts = message["content"], []
    for part in [{"text": content}] if isinstance(content, str) else content:
        if "text" not in part:
            parts.append(part)
            continue
        for at, text in enumerate(part["text"].split(medium.mark)):
            parts += [{"type": medium.kind}] * (at > 0) + [{"type": "text", "text": text}] * bool(text)
    return message | {"content": parts}


def _without_sources(messages: list[Message], medium: Medium, listed: list[Any]) -> tuple[list[Message], list[Any]]:
    """The messages with bare parts, and each part's source: its own, or else the next that is `listed`."""
    bare, sources = [], []
    for message in messages:
        if own := [part.get(medium.kind) for part in _parts_of(message, medium)]:
            if message["role"] == "assistant":
                raise BadRow(f"a reply holds {medium.singular}, which a model cannot be trained to write. Remove it.")
            parts = [{"type": medium.kind} if part["type"] == medium.kind else part for part in message["content"]]
            message = message | {"content": parts}
        bare.append(message)
        sources += own
    if (marks := sum(source is None for source in sources)) != len(listed):
        raise BadRow(
            f"the text has {marks} {medium.mark} marks, and the row has {len(listed)} {medium.column}. Put one "
            f"{medium.mark} in the text for each {medium.kind}."
        )
    remaining = iter(listed)
    return bare, [next(remaining) if source is None else source for source in sources]
