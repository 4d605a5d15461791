"""Rows as people store them, to the record that the stage needs.

Records have TRL's columns: `text`; `messages`; `prompt` and `completion`, with `label` for KTO; `prompt`, `chosen`
and `rejected`; `prompt` with whatever reward functions need; and also `segments`, or `input_ids` and `labels`.
"""

import math
import os
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from typing import Any

from tuning_data.config import COLUMN_ALIASES, COLUMNS, MESSAGE_KEYS, DatasetConfig, Stage
from tuning_data.errors import BadRow, show
from tuning_data.read.columns import as_flag, as_nested, as_structure, as_text, find_column, plain_name
from tuning_data.read.images import gather_images
from tuning_data.read.json_files import check_depth
from tuning_data.read.messages import Message, MessageReader, read_tools
from tuning_data.read.shards import Record

TOKEN_COLUMNS = (
    "input_ids",
    "labels",
    "attention_mask",
    "completion_mask",
    "assistant_masks",
    "seq_lengths",
    "position_ids",
)

# The column that marks each format. A row is read by the first of these that it has and the stage can use.
_MARKS = {
    "pretokenized": "input_ids",
    "messages": "messages",
    "sharegpt": "messages",
    "alpaca": "instruction",
    "prompt_completion": "prompt",
    "segments": "segments",
    "text": "text",
}
# A row may lack these although `columns` maps them.
_OPTIONAL = {
    "input",
    "history",
    "system",
    "tools",
    "margin",
    "images",
    "videos",
    "audios",
    "chat_template_kwargs",
    "documents",
}
_ALPACA_ALIASES = {"prompt": "instruction", "query": "input", "context": "input", "completion": "output"}


class _DoesNotFit(Exception):
    pass


class RecordReader:
    def __init__(self, config: DatasetConfig, stage: Stage, *, takes_images: bool) -> None:
        self._takes_images = takes_images
        self._config = config
        self._stage = stage
        self._messages = MessageReader(config.roles, config.columns)
        self._names = lru_cache(maxsize=256)(self._find_names)
        self._builders: dict[str, Callable[[Record, Record], Record]] = {
            "pt": self._document,
            "sft": self._supervised,
            "rm": self._reward_pair,
            "dpo": self._pair,
            "kto": self._judged,
            "prompt": self._prompt_only,
            "ul2": self._document,
        }

    def read(self, row: Record) -> Record:
        found = {ours: row[theirs] for ours, theirs in self._names(tuple(row)) if row[theirs] is not None}
        if found.get("videos") or found.get("audios"):
            raise BadRow("the row has video or audio, which cannot be trained on. Remove those rows or columns.")
        try:
            record = self._builders[self._stage](found, row)
        except _DoesNotFit:
            raise BadRow(self._misfit(found, row)) from None
        if self._takes_images or self._messages.met_images or found.get("images"):
            self._messages.met_images = False
            return self._with_images(record, found.get("images"))
        return record

    def _with_images(self, record: Record, column: Any) -> Record:
        lists = [
            name
            for name in ("messages", "prompt", "completion", "chosen", "rejected")
            if isinstance(record.get(name), list)
        ]
        if not lists and not column:
            return record
        if not self._takes_images:
            raise BadRow(
                "the row has images. Pass the model's processor, as in `DataModule(..., processor=processor)`."
            )
        messages, images = gather_images(
            [message for name in lists for message in record[name]], column, self._config.media_dir
        )
        if images and self._stage != "sft":
            raise BadRow(f"the row has images, which stage {self._stage} cannot train on. Only sft can.")
        remaining = iter(messages)
        return (
            record
            | {name: list(islice(remaining, len(record[name]))) for name in lists}
            | ({"images": images} if images else {})
        )

    def _find_names(self, columns: tuple[str, ...]) -> list[tuple[str, str]]:
        """Pairs of our name and the row's, for the columns that the format reads."""
        given = {ours: theirs for ours, theirs in self._config.columns.items() if ours not in MESSAGE_KEYS}
        mapped = {ours: theirs for ours, theirs in given.items() if theirs}
        names = {ours: name for ours, theirs in mapped.items() if (name := find_column(columns, theirs))}
        if missing := [theirs for ours, theirs in mapped.items() if ours not in names and ours not in _OPTIONAL]:
            raise BadRow(f"`columns` names {show(missing[0])}, but the row has {show(list(columns))}.")
        rest = [column for column in columns if column not in names.values()]
        for spelling in (*COLUMNS, *COLUMN_ALIASES, "query", "context"):
            if (ours := COLUMN_ALIASES.get(spelling, spelling)) not in names and (name := find_column(rest, spelling)):
                names[ours] = name
        chosen = [_MARKS[self._config.format]] if self._config.format in _MARKS else mapped.keys() & _MARKS.values()
        if "instruction" in (chosen or names.keys() - (given.keys() - mapped.keys())):
            for alias, ours in _ALPACA_ALIASES.items():
                if alias in names and (ours not in names or (alias in mapped and ours not in mapped)):
                    names[ours] = names.pop(alias)
        hidden = (set(_MARKS.values()) - set(chosen) if chosen else set()) | (given.keys() - mapped.keys())
        hidden |= {"query", "context"} if "input" in hidden else set()
        return [(ours, theirs) for ours, theirs in names.items() if ours not in hidden]

    def _misfit(self, found: Record, row: Record) -> str:
        fitting = []
        for stage, build in self._builders.items():
            try:
                build(found, row)
                fitting.append(stage)
            except (_DoesNotFit, BadRow):
                pass
        columns = show([name for name, value in row.items() if value is not None])
        remedy = "Map your names with `columns`, such as `columns: {prompt: question, completion: answer}`."
        if not fitting:
            format_name = "any known format" if self._config.format == "auto" else f"format {self._config.format}"
            return f"the columns {columns} do not make {format_name}. {remedy}"
        return (
            f"a row with the columns {columns} does not fit stage {self._stage}; it fits {', '.join(fitting)}. "
            "Change `stage`, or add or map (`columns`) what is missing."
        )

    def _document(self, found: Record, row: Record) -> Record:
        if "input_ids" in found:
            return {name: as_structure(found[name], list, f"`{name}`") for name in TOKEN_COLUMNS if name in found}
        if "text" in found:
            return {"text": as_text(found["text"], "`text`")}
        raise _DoesNotFit

    def _supervised(self, found: Record, row: Record) -> Record:
        if "input_ids" in found:
            return self._document(found, row)
        record = self._exchange(found)
        if record is None and "segments" in found:
            return {"segments": [_segment(item) for item in as_structure(found["segments"], list, "`segments`")]}
        if record is None:
            if found.keys() & {"instruction", "prompt", "chosen"}:  # its `text` would be a part taken for the whole
                raise _DoesNotFit
            return self._document(found, row)
        # Judged data holds replies to avoid, so it is read as plain conversations only by an explicit `format`.
        if "label" in found and self._config.format == "auto" and plain_name(found["label"]) in ("true", "false"):
            raise _DoesNotFit
        if "chosen" in found and not _ends_with_reply(record.get("messages", [])):
            raise _DoesNotFit
        return self._with_context(record, found)

    def _reward_pair(self, found: Record, row: Record) -> Record:
        if "chosen_ids" in found and "rejected_ids" in found:
            record = {name: as_structure(found[name], list, f"`{name}`") for name in ("chosen_ids", "rejected_ids")}
        else:
            record = self._pair(found, row)
        return record | ({"margin": _margin(found["margin"])} if found.get("margin", "") != "" else {})

    def _pair(self, found: Record, row: Record) -> Record:
        if "chosen" not in found or "rejected" not in found:
            raise _DoesNotFit
        chosen, rejected = (self._text_or_messages(found[name], f"`{name}`") for name in ("chosen", "rejected"))
        if type(chosen) is not type(rejected):
            raise BadRow("`chosen` and `rejected` must both be text or both be messages.")
        prompt, earlier = self._prompt(found), list[Message]()
        opening = chosen[0] if isinstance(chosen, list) and chosen else {"role": "assistant"}
        if isinstance(prompt, list) and opening in prompt and opening["role"] != "assistant":  # the sides repeat it
            earlier, prompt = prompt[: prompt.index(opening)], None
        elif opening["role"] == "system" or (opening["role"] == "user" and isinstance(prompt, str)):
            prompt = None
        if prompt is None:
            shared = _shared_start(chosen, rejected)
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
            if isinstance(prompt, list):
                prompt = earlier + prompt
            elif not prompt.strip() or any(find_column(row, name) for name in ("question", "query", "input")):
                raise BadRow(
                    f"the row has no `prompt`; its columns are {show(list(row))}. Map it, as in `columns: "
                    f"{{prompt: question}}`."
                )
        return self._with_context(_same_kind(prompt=prompt, chosen=chosen, rejected=rejected), found)

    def _judged(self, found: Record, row: Record) -> Record:
        if "chosen" in found:
            return self._pair(found, row)
        record = self._exchange(found) if "label" in found else None
        if record is None:
            raise _DoesNotFit
        if messages := record.pop("messages", None):
            record = {"prompt": messages[:-1], "completion": messages[-1:]}
        if isinstance(record.get("completion"), list | None) and not _ends_with_reply(record.get("completion")):
            raise BadRow("the conversation must end with the assistant's reply that `label` judges.")
        return self._with_context(record, found) | {"label": as_flag(found["label"], "`label`")}

    def _prompt_only(self, found: Record, row: Record) -> Record:
        prompt = self._prompt(found)
        if prompt is None:
            raise _DoesNotFit
        read = {"messages", "instruction", "input", "history", "prompt", "system", "tools", "chat_template_kwargs"}
        used = {theirs for ours, theirs in self._names(tuple(row)) if ours in read}
        extras = {name: value for name, value in row.items() if name not in used and name != "prompt"}
        check_depth(extras)
        if _ends_with_reply(prompt):
            *prompt, reply = prompt
            extras.setdefault("reference", reply.get("content"))
        return self._with_context({"prompt": prompt}, found) | extras

    def _exchange(self, found: Record) -> Record | None:
        """`messages`, or `prompt` and `completion`, where the row has both sides."""
        if "messages" in found:
            return {"messages": self._messages.read(found["messages"], "the conversation")}
        if "instruction" in found and "output" in found:
            reply = {"role": "assistant", "content": as_text(found["output"], "`output`")}
            return {"messages": [*_alpaca_prompt(found), reply]}
        if "prompt" in found and "completion" in found:
            return _same_kind(
                **{name: self._text_or_messages(found[name], f"`{name}`") for name in ("prompt", "completion")}
            )
        return None

    def _prompt(self, found: Record) -> Any:
        if "prompt" in found:
            return self._text_or_messages(found["prompt"], "`prompt`")
        if isinstance(found.get("messages"), str) and not found["messages"].lstrip().startswith("["):
            return [{"role": "user", "content": found["messages"]}]
        if "messages" in found:
            return self._messages.read(found["messages"], "the conversation")
        return _alpaca_prompt(found) if "instruction" in found else None

    def _text_or_messages(self, value: Any, what: str) -> Any:
        is_json_cell = isinstance(value, str) and value.startswith(('[{"role"', '[{"content"', '[{"from"'))
        if self._config.format in ("messages", "sharegpt") and is_json_cell:
            return self._messages.read(value, what)
        return self._messages.read(value, what) if isinstance(value, list | dict) else as_text(value, what)

    def _with_context(self, record: Record, found: Record) -> Record:
        """Add what a conversation takes from the columns beside it."""
        lead = "messages" if "messages" in record else "prompt"
        messages = record[lead]
        if len(found) > 1:
            self._refuse_unused(found, lead, takes_template=not isinstance(messages, str))
        if isinstance(messages, str):
            return record
        if not messages:
            raise BadRow("the conversation is empty, or its two sides share no prompt.")
        system = found.get("system") or self._config.default_system
        if system and messages[0]["role"] not in ("system", "developer"):
            record[lead] = [{"role": "system", "content": as_text(system, "`system`")}, *messages]
        if len(found) == 1:
            return record
        if "tools" in found and (tools := read_tools(found["tools"])):
            record["tools"] = tools
        if found.get("chat_template_kwargs"):
            kwargs = as_nested(found["chat_template_kwargs"], dict, "`chat_template_kwargs`")
            record["chat_template_kwargs"] = {key: value for key, value in kwargs.items() if value is not None}
        if isinstance(found.get("documents"), list) and found["documents"] and isinstance(found["documents"][0], dict):
            documents = as_nested(found["documents"], list, "`documents`")
            record["chat_template_kwargs"] = record.get("chat_template_kwargs", {}) | {"documents": documents}
        return record

    def _refuse_unused(self, found: Record, lead: str, *, takes_template: bool) -> None:
        names = [] if takes_template else ["system", "tools"]
        if "instruction" not in found:
            is_guessed = "prompt" in found and "prompt" not in self._config.columns
            names += ["history", "input", "query", "context"] if is_guessed else ["history"]
        for name in filter(found.get, names):
            raise BadRow(
                f"`{name}` would be lost beside `{lead}`. Set `format: alpaca` to make a conversation that uses it, "
                f"or `columns: {{{_ALPACA_ALIASES.get(name, name)}: null}}` to leave it unread."
            )


def _alpaca_prompt(found: Record) -> list[Message]:
    messages = []
    for pair in as_structure(found.get("history", []), list, "`history`"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise BadRow(f"`history` must hold pairs of a question and its answer, not {show(pair)}.")
        messages += [
            {"role": role, "content": as_text(text, "`history`")} for role, text in zip(("user", "assistant"), pair)
        ]
    texts = (as_text(found.get(name, ""), f"`{name}`") for name in ("instruction", "input"))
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


def _shared_start(chosen: Any, rejected: Any) -> int:
    """The length of an implicit prompt. It leaves each side a reply, and ends text before a word's space."""
    if isinstance(chosen, str):
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - these are not paths
        return max(shared.rfind(" "), shared.rfind("\n") + 1)
    limit = max(min(len(chosen), len(rejected)) - 1, 0)
    return next((index for index in range(limit) if chosen[index] != rejected[index]), limit)


def _ends_with_reply(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and messages[-1]["role"] == "assistant"


def _segment(item: Any) -> Record:
    if not isinstance(item, dict) or not {"text", "label"} <= item.keys():
        raise BadRow(f"each segment needs `text` and `label`, but one is {show(item)}.")
    return {"text": as_text(item["text"], "a segment's `text`"), "label": as_flag(item["label"], "a segment's `label`")}


def _margin(value: Any) -> float:
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise BadRow(f"`margin` must be a number such as 0.5, not {show(value)}.")
