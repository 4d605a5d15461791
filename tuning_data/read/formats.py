"""Rows as people store them, to the record that a task needs. Records have TRL's column names."""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from tuning_data.config import DatasetConfig
from tuning_data.config.section import listed
from tuning_data.errors import BadRow, ConfigError, Dropped, show
from tuning_data.read.column_names import ALPACA_ALIASES, ColumnNames
from tuning_data.read.columns import as_flag, as_nested, as_structure, as_text, find_column, plain_name
from tuning_data.read.handlers import Handler
from tuning_data.read.images import gather_images
from tuning_data.read.json_files import check_depth
from tuning_data.read.messages import Message, MessageReader, read_tools
from tuning_data.read.preferences import as_margin, separated
from tuning_data.read.shards import Record
from tuning_data.store.block import RowFlag

_TOKEN_COLUMNS = (
    *("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "seq_lengths", "position_ids"),
)
# Columns that look like a part of the prompt, and that some formats have no place for.
_BESIDE_THE_PROMPT = frozenset({"system", "prompt", "context", "query", "documents"})


# Makes one kind of record from a row's columns under our names, and the whole row. Raises `DoesNotFit` or `BadRow`.
RecordKind = Callable[["RecordReader", Record, Record], Record]


class DoesNotFit(Exception):
    """The row lacks the columns for this kind of record."""


class ImageSupport(NamedTuple):
    has_processor: bool
    refusal: str | None  # where the recipe's options rule images out


class RecordReader:
    """Turns one dataset's rows into records of one kind: it runs the handlers, finds the columns and reads them.

    Each public method below is a kind of record, and each task names one, such as `RecordReader.pair`. The kinds of
    the other stages are tried on a row that does not fit, so that the message can say where it would.
    """

    def __init__(
        self,
        config: DatasetConfig,
        stage: str,
        kinds_by_stage: Mapping[str, RecordKind],
        handlers: Sequence[Handler],
        tokenizer: Any,
        images: ImageSupport,
    ) -> None:
        self._config, self._stage = config, stage
        self._kind, self._kinds_by_stage = kinds_by_stage[stage], kinds_by_stage
        self._handlers, self._tokenizer, self._images = handlers, tokenizer, images
        self._messages = MessageReader(config.roles, config.columns)
        self._column_names = ColumnNames(config)

    def __call__(self, row: Record) -> tuple[Record, int]:
        """The record, and the `RowFlag`s that reading found. Raises `BadRow` or `Dropped`."""
        for handler in self._handlers:
            if (handled := handler(row, self._tokenizer)) is None:
                raise Dropped(f"handler {handler.name}")
            row = handled
        found = {ours: row[theirs] for ours, theirs in self._column_names.pairs(tuple(row)) if row[theirs] is not None}
        if found.get("videos") or found.get("audios"):
            raise BadRow("the row has video or audio, which cannot be trained on. Remove those rows or columns.")
        self._messages.met_images = False
        try:
            record = self._kind(self, found, row)
        except DoesNotFit:
            raise BadRow(self._misfit(found, row)) from None
        flags = self._flags(found, record) if len(found) > 1 else 0
        if self._images.has_processor or self._messages.met_images or found.get("images"):
            record = self._with_images(record, found.get("images"))
        return record, flags

    def _flags(self, found: Record, record: Record) -> int:
        if "messages" not in record and "prompt" not in record:
            return 0
        beside = (found[name] for name in _BESIDE_THE_PROMPT.intersection(found))
        texts = [text for value in beside for text in listed(value) if isinstance(text, str) and text.strip(" \n[]")]
        flags = 0 if all(_holds(record, text.strip()) for text in texts) else RowFlag.COLUMN_UNREAD
        is_guessed = self._kind is RecordReader.supervised and self._config.format == "auto"
        return flags | (RowFlag.JUDGED_BAD if is_guessed and str(found.get("label")) in ("0", "0.0") else 0)

    def _with_images(self, record: Record, column: Any) -> Record:
        lists = [
            name
            for name in ("messages", "prompt", "completion", "chosen", "rejected")
            if isinstance(record.get(name), list)
        ]
        if not lists and not column:
            return record
        is_supervised = self._kind is RecordReader.supervised
        only_sft = f"the row has images, which stage {self._stage} cannot train on. Only sft can."
        if not (is_supervised or self._images.has_processor):
            raise BadRow(only_sft)
        if not self._images.has_processor:
            raise BadRow(
                "the row has images. Pass the model's processor, as in `DataModule(..., processor=processor)`."
            )
        messages, images = gather_images(
            [message for name in lists for message in record[name]], column, self._config.media_dir
        )
        if images and not is_supervised:
            raise BadRow(only_sft)
        if images and self._images.refusal:
            raise ConfigError(self._images.refusal)
        remaining = iter(messages)
        return (
            record
            | {name: list(islice(remaining, len(record[name]))) for name in lists}
            | ({"images": images} if images else {})
        )

    def _misfit(self, found: Record, row: Record) -> str:
        fitting = []
        for stage, kind in self._kinds_by_stage.items():
            try:
                kind(self, found, row)
                fitting.append(stage)
            except (DoesNotFit, BadRow):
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

    def document(self, found: Record, row: Record) -> Record:
        """`text`, or `input_ids` with whatever masks go with them."""
        if "input_ids" in found:
            return {name: as_structure(found[name], list, f"`{name}`") for name in _TOKEN_COLUMNS if name in found}
        if "text" in found:
            return {"text": as_text(found["text"], "`text`")}
        raise DoesNotFit

    def supervised(self, found: Record, row: Record) -> Record:
        """`messages`; `prompt` and `completion`; `segments`; or a document."""
        if "input_ids" in found:
            return self.document(found, row)
        record = self._exchange(found)
        if record is None and "segments" in found:
            return {"segments": [_segment(item) for item in as_structure(found["segments"], list, "`segments`")]}
        if record is None:
            if found.keys() & {"instruction", "prompt", "chosen"}:  # its `text` would be a part taken for the whole
                raise DoesNotFit
            return self._whole_text(found, row)
        # Judged data holds replies to avoid, so it is read as plain conversations only by an explicit `format`.
        if "label" in found and self._config.format == "auto" and _is_judgement(found["label"], row):
            raise DoesNotFit
        if "chosen" in found and not _ends_with_reply(record.get("messages", [])):
            raise DoesNotFit
        return self._with_context(record, found)

    def _whole_text(self, found: Record, row: Record) -> Record:
        record = self.document(found, row)
        is_guessed = self._config.format == "auto" and "text" not in self._config.columns
        replies = [message.get("content") for message in self._reply_beside(found)] if is_guessed else []
        if not all(isinstance(reply, str) and reply.strip() in record["text"] for reply in replies):
            raise BadRow(
                "the row has a reply that is not in its `text`, and would be lost. "
                "Set `columns: {prompt: text}` to train it, or `format: text` to train the text alone."
            )
        return record

    def reward_pair(self, found: Record, row: Record) -> Record:
        """A pair, or its `chosen_ids` and `rejected_ids`; and a `margin` if the row has one."""
        if "chosen_ids" in found and "rejected_ids" in found:
            record = {name: as_structure(found[name], list, f"`{name}`") for name in ("chosen_ids", "rejected_ids")}
        else:
            record = self.pair(found, row)
        return record | ({"margin": as_margin(found["margin"])} if found.get("margin", "") != "" else {})

    def pair(self, found: Record, row: Record) -> Record:
        """`prompt`, `chosen` and `rejected`."""
        if "chosen" not in found or "rejected" not in found:
            raise DoesNotFit
        chosen, rejected = (self._text_or_messages(found[name], f"`{name}`") for name in ("chosen", "rejected"))
        return self._with_context(_same_kind(**separated(self._prompt(found), chosen, rejected, row)), found)

    def judged(self, found: Record, row: Record) -> Record:
        """`prompt`, `completion` and `label`; or a pair."""
        if "chosen" in found:
            return self.pair(found, row)
        record = self._exchange(found) if "label" in found else None
        if record is None:
            raise DoesNotFit
        if messages := record.pop("messages", None):
            record = {"prompt": messages[:-1], "completion": messages[-1:]}
        if isinstance(record.get("completion"), list | None) and not _ends_with_reply(record.get("completion")):
            raise BadRow("the conversation must end with the assistant's reply that `label` judges.")
        return self._with_context(record, found) | {"label": as_flag(found["label"], "`label`")}

    def prompt_only(self, found: Record, row: Record) -> Record:
        """`prompt`, with the row's other columns for the reward functions."""
        prompt = self._prompt(found)
        if prompt is None:
            raise DoesNotFit
        read = {"messages", "instruction", "input", "history", "prompt", "system", "tools", "chat_template_kwargs"}
        used: set[str | None] = {theirs for ours, theirs in self._column_names.pairs(tuple(row)) if ours in read}
        used |= {find_column(row, name) for name in self._column_names.unread & {"tools", "chat_template_kwargs"}}
        extras = {name: value for name, value in row.items() if name not in used and name != "prompt"}
        check_depth(extras)
        if _ends_with_reply(prompt):
            *prompt, reply = prompt
            extras.setdefault("reference", reply.get("content"))
        return self._with_context({"prompt": prompt}, found) | extras

    def _exchange(self, found: Record) -> Record | None:
        """`messages`, or `prompt` and `completion`, where the row has both sides."""
        if "messages" in found:
            messages = self._messages.read(found["messages"], "the conversation")
            if len(found) > 1 and not _ends_with_reply(messages):
                messages += self._reply_beside(found)
            return {"messages": messages}
        if "instruction" in found and "output" in found:
            answer = {"role": "assistant", "content": as_text(found["output"], "`output`")}
            return {"messages": [*_alpaca_prompt(found), answer]}
        if "prompt" in found and "completion" in found:
            return _same_kind(
                **{name: self._text_or_messages(found[name], f"`{name}`") for name in ("prompt", "completion")}
            )
        return None

    def _reply_beside(self, found: Record) -> list[Message]:
        """A reply in a column of its own, beside `messages` or `text`."""
        for name in filter(found.__contains__, ("completion", "output")):
            reply = self._text_or_messages(found[name], f"`{name}`")
            if isinstance(reply, str):
                reply = [{"role": "assistant", "content": reply}] if reply.strip() else []
            if reply:
                return reply
        return []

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
        if name := next(filter(found.get, names), None):
            raise BadRow(
                f"`{name}` would be lost beside `{lead}`. Set `format: alpaca` to make a conversation that uses it, "
                f"or `columns: {{{ALPACA_ALIASES.get(name, name)}: null}}` to leave it unread."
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


def _holds(value: Any, text: str) -> bool:
    if isinstance(value, str):
        return text in value
    return isinstance(value, dict | list) and any(
        _holds(item, text) for item in (value.values() if isinstance(value, dict) else value)
    )


def _is_judgement(label: Any, row: Record) -> bool:
    """A `label` of 0 or 1 may as well be a class."""
    return plain_name(label) in ("true", "false") or find_column(row, "kto_tag") is not None


def _ends_with_reply(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and messages[-1]["role"] == "assistant"


def _segment(item: Any) -> Record:
    if not isinstance(item, dict) or not {"text", "label"} <= item.keys():
        raise BadRow(f"each segment needs `text` and `label`, but one is {show(item)}.")
    return {"text": as_text(item["text"], "a segment's `text`"), "label": as_flag(item["label"], "a segment's `label`")}
