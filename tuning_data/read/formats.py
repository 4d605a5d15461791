"""Rows as people store them, to the record that a task needs. Records have TRL's column names."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow, show
from tuning_data.media import MEDIA, MEDIA_COLUMNS
from tuning_data.read.column_names import NEEDED, ColumnNames, Found
from tuning_data.read.columns import (
    as_flag,
    as_structure,
    as_text,
    find_column,
    is_list_of_messages,
    plain_name,
)
from tuning_data.read.context import ContextReader
from tuning_data.read.handlers import Handler
from tuning_data.read.json_files import check_depth
from tuning_data.read.media import MediaReader, MediaSupport
from tuning_data.read.message_cells import MessageCells
from tuning_data.read.messages import Message, MessageReader
from tuning_data.read.nested_columns import NestedColumns, texts_within
from tuning_data.read.notes import PART, ROW, Note, Notes
from tuning_data.read.preferences import (
    as_margin,
    note_repeated_prompt,
    separated,
    with_own_reply_chosen,
    with_prompt_once,
)
from tuning_data.read.shards import Record
from tuning_data.read.unread_columns import unread_columns

_TOKEN_COLUMNS = (
    *("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths", "position_ids"),
)
_OF_MESSAGES = re.compile(r"(messages|preferred_output)$", re.IGNORECASE)  # columns that never hold plain text
_CHAT = "the conversation"
_LOOKS_LIKE_A_ROW = (
    "with JSON as their text, trained whole; if these are rows, set `file_type: json`, else `format: text`"
)
_JUDGED_BAD = "with `label` 0, and trained all the same; use stage kto for judged replies, or set `format`"


# Makes one kind of record from a row's columns under our names, and the whole row. Raises `DoesNotFit` or `BadRow`.
RecordKind = Callable[["RecordReader", Found, Record], Record]


class DoesNotFit(Exception):
    """The row lacks the columns for this kind of record."""


class RecordReader:
    """Turns one dataset's rows into records of one kind: it finds the columns and reads them.

    Each public method below is a kind of record, and each task names one, such as `RecordReader.pair`. The kinds of
    the other stages are tried on a row that does not fit, so that the message can say where it would.
    """

    def __init__(
        self,
        config: DatasetConfig,
        stage: str,
        kinds_by_stage: Mapping[str, RecordKind],
        handlers: Sequence[Handler],
        media: MediaSupport,
        group_columns: Sequence[str] = (),
    ) -> None:
        """`group_columns` are read for `split_by`, and so never noted as unread."""
        self._config, self._stage = config, stage
        self._kind, self._kinds_by_stage = kinds_by_stage[stage], kinds_by_stage
        self._notes = Notes(
            [*(name for name, theirs in config.columns.items() if not theirs), *group_columns], handlers
        )
        self._messages = MessageReader(config.roles, config.columns, self._notes)
        self._column_names = ColumnNames(config)
        dotted = [name for name in (*self._column_names.dotted, *group_columns) if "." in name]
        self._reached = NestedColumns(dict.fromkeys(dotted, False)) if dotted else None
        # This format says that the texts are to be taken as they are.
        self._is_literal = config.format == "prompt_completion"
        self._cells = MessageCells(self._messages, self._notes)
        self._context = ContextReader(config, self._messages, self._notes)
        self._media = MediaReader(media, config.media_dir, self._notes)
        self._has_processor = media.of_processor is not None
        has_options = config.columns or config.format != "auto" or config.default_system or self._has_processor
        self._takes_messages_as_they_are = self._kind is RecordReader.supervised and not has_options

    def record_of(self, row: Record) -> tuple[Record, list[Note]]:
        """The record of a row that has passed the handlers, and the notes on it. Raises `BadRow`."""
        if len(row) == 1 and self._takes_messages_as_they_are and type(messages := row.get("messages")) is list:
            # The commonest row has no columns to match, which would take as long as reading it.
            self._messages.met_media, self._notes.found = False, []
            if (messages := self._messages.read(messages, _CHAT)) and not self._messages.met_media:
                return {"messages": messages}, self._notes.found
        nested = self._column_names.nested
        found, row = self._column_names.find(nested.added_to(row) if nested else row)
        has_more, self._messages.met_media, self._notes.found = len(row) > 1, False, []
        if (len(found) > 1 or "prompt" in found) and not self._is_literal:
            self._cells.open(found)
        try:
            record = self._kind(self, found, row)
        except DoesNotFit:
            raise BadRow(self._misfit(found, row)) from None
        if self._has_processor or self._messages.met_media or (has_more and not found.keys().isdisjoint(MEDIA_COLUMNS)):
            record = self._with_media(record, found)
        if has_more and len(row) > len(found.keys() & found.used):
            nulls, nested = self._column_names.left_unread(row), self._reached
            names = [name for name in row if name not in nulls]
            names = [name for name in names if self._notes.is_worth_noting(name) or (nested and nested.is_outer(name))]
            unread = unread_columns(names, row, found, record)
            self._notes.unread(ROW, nested.by_their_keys(unread) if nested else unread)
        return record, self._notes.found

    def _with_media(self, record: Record, found: Found) -> Record:
        cells = {medium: found.use(medium.column) for medium in MEDIA if medium.column in found}
        if self._kind is not RecordReader.prompt_only or not self._has_processor:
            return self._media.added_to(record, cells, has_parts=self._messages.met_media)
        # This kind has passed on all of the row's other columns, whatever they hold.
        others = {name: own for name, own in record.items() if name not in map(found.theirs.get, MEDIA_COLUMNS)}
        return others | self._media.added_to({"prompt": record["prompt"]}, cells, has_parts=self._messages.met_media)

    def _misfit(self, found: Found, row: Record) -> str:
        fitting = []
        for stage, kind in self._kinds_by_stage.items():
            try:
                kind(self, found, row)
                fitting.append(stage)
            except (DoesNotFit, BadRow):
                pass
        columns = show([name for name, value in row.items() if value is not None])
        inner = next(filter(None, (texts_within(name, value) for name, value in row.items())), None)
        example = f"prompt: {inner[0]}, completion: {inner[1]}" if inner else "instruction: problem, output: solution"
        remedy = f"Map your names with `columns`, such as `columns: {{{example}}}`."
        if blank := [theirs for ours, theirs in found.theirs.items() if ours in NEEDED and ours not in found]:
            return f"the row's {show(blank[0])} is blank. Fill it in, or remove the row."
        if not fitting:
            format_name = "any known format" if self._config.format == "auto" else f"format {self._config.format}"
            return f"the columns {columns} do not match {format_name}. {remedy}"
        return (
            f"a row with the columns {columns} does not fit stage {self._stage}; it fits {', '.join(fitting)}. "
            "Change `stage`, add the missing columns, or map your names with `columns`."
        )

    def document(self, found: Found, row: Record) -> Record:
        """`text`, or `input_ids` with whatever masks go with them."""
        if "input_ids" in found:
            return {name: as_structure(found.use(name), list, f"`{name}`") for name in _TOKEN_COLUMNS if name in found}
        if "text" in found:
            return {"text": as_text(found.use("text"), "`text`")}
        raise DoesNotFit

    def supervised(self, found: Found, row: Record) -> Record:
        """`messages`; `prompt` and `completion`; `segments`; or a document."""
        if "input_ids" in found:
            return self.document(found, row)
        record = self._exchange(found)
        if record is None and "segments" in found:
            return {
                "segments": [self._segment(item) for item in as_structure(found.use("segments"), list, "`segments`")]
            }
        if record is None:
            if found.keys() & {"instruction", "prompt", "chosen"}:  # its `text` would be a part taken for the whole
                raise DoesNotFit
            return self._whole_text(found, row)
        if len(found) > 1:
            self._check_judgements(record, found, row)
        return self._context.added_to(record, found)

    def _check_judgements(self, record: Record, found: Found, row: Record) -> None:
        """Judged data holds replies to avoid, so it is read as plain conversations only by an explicit `format`."""
        is_guessed = self._config.format == "auto"
        if "label" in found and is_guessed and _is_judgement(found["label"], row):
            raise DoesNotFit
        if "chosen" in found and not _ends_with_reply(record.get("messages", [])):
            raise DoesNotFit
        if "label" in found and plain_name(found["label"]) in ("0", "0.0", "1", "1.0", "true", "false"):
            is_bad = not as_flag(found.use("label"), "`label`")
            self._notes.found += [_JUDGED_BAD] * (is_bad and is_guessed)

    def _whole_text(self, found: Found, row: Record) -> Record:
        record = self.document(found, row)
        if record["text"][:2] in ('{"', "{'") and self._config.format == "auto" and len(row) == 1:
            self._notes.found.append(_LOOKS_LIKE_A_ROW)
        is_guessed = self._config.format == "auto" and "text" not in self._config.columns
        replies = [message.get("content") for message in self._reply_beside(found)] if is_guessed else []
        if not all(isinstance(reply, str) and reply.strip() in record["text"] for reply in replies):
            raise BadRow(
                "the row has a reply that is not in its `text`, and would be lost. "
                "Set `columns: {prompt: text}` to train it, or `format: text` to train the text alone."
            )
        return record

    def reward_pair(self, found: Found, row: Record) -> Record:
        """A pair, or its `chosen_ids` and `rejected_ids`; and a `margin` if the row has one."""
        if "chosen_ids" in found and "rejected_ids" in found:
            sides = "chosen_ids", "rejected_ids"
            record = {name: as_structure(found.use(name), list, f"`{name}`") for name in sides}
        else:
            record = self.pair(found, row, needs_prompt=False)
        return record | ({"margin": as_margin(found["margin"])} if found.use("margin", "") != "" else {})

    def pair(self, found: Found, row: Record, *, needs_prompt: bool = True) -> Record:
        """`prompt`, `chosen` and `rejected`."""
        if "rejected" not in found:
            raise DoesNotFit
        if "chosen" in found:
            chosen, rejected = (self._side(found, name) for name in ("chosen", "rejected"))
            record = separated(self._prompt(found), chosen, rejected, row, needs_prompt=needs_prompt)
        elif exchange := self._exchange(found):
            record = with_own_reply_chosen(exchange, self._side(found, "rejected"))
        else:
            raise DoesNotFit
        record = record if self._is_literal else with_prompt_once(record, self._notes)
        self._notes.check_reply(record["chosen"])
        return self._context.added_to(_same_kind(**record), found, may_be_empty=not needs_prompt)

    def judged(self, found: Found, row: Record) -> Record:
        """`prompt`, `completion` and `label`; or a pair."""
        if "chosen" in found or ("rejected" in found and "label" not in found):  # the row's own reply is chosen
            return self.pair(found, row)
        record = self._exchange(found) if "label" in found else None
        if record is None:
            raise DoesNotFit
        if messages := record.pop("messages", None):
            record = {"prompt": messages[:-1], "completion": messages[-1:]}
        if isinstance(record.get("completion"), list | None) and not _ends_with_reply(record.get("completion")):
            raise BadRow("the conversation must end with the assistant's reply, which `label` marks as good or bad.")
        return self._context.added_to(record, found) | {"label": as_flag(found.use("label"), "`label`")}

    def prompt_only(self, found: Found, row: Record) -> Record:
        """`prompt`, with the row's other columns for the reward functions."""
        prompt = self._prompt(found)
        if prompt is None:
            raise DoesNotFit
        read = {"messages", "instruction", "input", "history", "prompt", "system", "tools", "chat_template_kwargs"}
        used: set[str | None] = {theirs for ours, theirs in found.theirs.items() if ours in read}
        used |= {find_column(row, name) for name in self._column_names.unread & {"tools", "chat_template_kwargs"}}
        extras = {name: value for name, value in row.items() if name not in used and name != "prompt"}
        check_depth(extras)
        if _ends_with_reply(prompt):
            *prompt, reply = prompt
            extras.setdefault("reference", reply.get("content"))
        return self._context.added_to({"prompt": prompt}, found) | extras

    def _exchange(self, found: Found) -> Record | None:
        """`messages`, or `prompt` and `completion`, where the row has both sides."""
        if "messages" in found:
            messages = self._messages.read(found.use("messages"), _CHAT)
            if len(found) > 1 and not _ends_with_reply(messages):
                messages += self._reply_beside(found)
            return {"messages": messages}
        if "instruction" in found and "output" in found:
            answer = {"role": "assistant", "content": as_text(found.use("output"), "`output`")}
            messages = [*_alpaca_prompt(found), answer]
            for reply in messages[1::2]:
                self._notes.check_reply(reply["content"])
            return {"messages": messages}
        if "prompt" in found and "completion" in found:
            self._notes.check_reply(found["completion"])
            if "rejected" not in found and not self._is_literal:
                note_repeated_prompt(found["prompt"], [found["completion"]], self._notes)
            return _same_kind(**{name: self._side(found, name) for name in ("prompt", "completion")})
        return None

    def _reply_beside(self, found: Found) -> list[Message]:
        """A reply in a column of its own, beside `messages` or `text`."""
        for name in filter(found.__contains__, ("completion", "output")):
            reply = self._side(found, name)
            if isinstance(reply, str):
                reply = [{"role": "assistant", "content": reply}] if reply.strip() else []
            if reply:
                return reply
        return []

    def _prompt(self, found: Found) -> Any:
        if "prompt" in found:
            return self._side(found, "prompt")
        if isinstance(found.get("messages"), str) and not found["messages"].lstrip().startswith("["):
            return [{"role": "user", "content": found.use("messages")}]
        if "messages" in found:
            return self._messages.read(found.use("messages"), _CHAT)
        return _alpaca_prompt(found) if "instruction" in found else None

    def _side(self, found: Found, name: str) -> Any:
        """A column that holds either text or messages."""
        value, what = found.use(name), f"`{name}`"
        holds_messages = self._config.format in ("messages", "sharegpt") or _OF_MESSAGES.search(found.theirs[name])
        if holds_messages and is_list_of_messages(value):
            return self._messages.read(value, what)
        return self._messages.read(value, what) if isinstance(value, list | dict) else as_text(value, what)

    def _segment(self, item: Any) -> Record:
        if not isinstance(item, dict) or not {"text", "label"} <= item.keys():
            raise BadRow(f"each segment needs `text` and `label`, but one is {show(item)}.")
        self._notes.unread(PART, {key: value for key, value in item.items() if key not in ("text", "label")})
        text, label = as_text(item["text"], "a segment's `text`"), as_flag(item["label"], "a segment's `label`")
        return {"text": text, "label": label}


def _alpaca_prompt(found: Found) -> list[Message]:
    messages = []
    for pair in as_structure(found.use("history", []), list, "`history`"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f"`history` must hold pairs of a question and its answer, not {show(pair)}.")
        messages += [
            {"role": role, "content": as_text(text, "`history`")} for role, text in zip(("user", "assistant"), pair)
        ]
    texts = (as_text(found.use(name, ""), f"`{name}`") for name in ("instruction", "input"))
    return [*messages, {"role": "user", "content": "\n".join(filter(None, texts))}]


def _same_kind(**fields: Any) -> Record:
    """Where one field is messages, text in the others becomes a message too."""
    if all(isinstance(value, str) for value in fields.values()):
        return fields
    roles = {name: "user" if name == "prompt" else "assistant" for name in fields}
    return {
        name: [{"role": roles[name], "content": value}] if isinstance(value, str) else value
        for name, value in fields.items()
    }


def _is_judgement(label: Any, row: Record) -> bool:
    """A `label` of 0 or 1 may as well be a class."""
    return plain_name(label) in ("true", "false") or find_column(row, "kto_tag") is not None


def _ends_with_reply(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and messages[-1]["role"] == "assistant"
