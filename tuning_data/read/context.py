"""What a conversation takes from the columns beside it: a system prompt, tools, and arguments for the template."""

import re
from typing import Any

from tuning_data.config import DatasetConfig
from tuning_data.errors import BadRow
from tuning_data.read.column_names import ALPACA_ALIASES, Found
from tuning_data.read.columns import as_nested, as_text, filled
from tuning_data.read.json_files import parse_json
from tuning_data.read.messages import Message, MessageReader
from tuning_data.read.notes import TEMPLATE_ARGUMENTS, Notes
from tuning_data.read.shards import Record
from tuning_data.read.tools import note_unusual_keys, read_tools

_PARTS_IN_A_CELL = re.compile(r'\[\{\s*"(type":\s*")?text"|\{("role":\s*"\w+",\s*)?"parts":')


class ContextReader:
    """Adds those columns to a record, and refuses a row in which they would be lost."""

    def __init__(self, config: DatasetConfig, messages: MessageReader, notes: Notes) -> None:
        self._config, self._messages, self._notes = config, messages, notes

    def added_to(self, record: Record, found: Found, *, may_be_empty: bool = False) -> Record:
        """With `may_be_empty`, the record is a pair whose sides need share no prompt."""
        lead = "messages" if "messages" in record else "prompt"
        messages = record[lead]
        if len(found) > 1:
            self._refuse_unused(found, lead, takes_template=not isinstance(messages, str))
        if isinstance(messages, str):
            return record
        if not (opening := messages or (may_be_empty and record["chosen"])):
            raise BadRow(
                "the conversation is empty, or `chosen` and `rejected` share no prompt. Give the row a prompt, or "
                "remove it."
            )
        if (found.get("system") or self._config.default_system) and opening[0]["role"] not in ("system", "developer"):
            record[lead] = [self._system_message(found.use("system") or self._config.default_system), *messages]
        if len(found) == 1:
            return record
        if "tools" in found and (tools := read_tools(found.use("tools"))):
            record["tools"] = tools
            note_unusual_keys(tools, self._notes)
        if found.get("chat_template_kwargs"):
            kwargs = as_nested(found.use("chat_template_kwargs"), dict, "`chat_template_kwargs`")
            record["chat_template_kwargs"] = filled(kwargs)
        if isinstance(found.get("documents"), list) and found["documents"] and isinstance(found["documents"][0], dict):
            documents = as_nested(found.use("documents"), list, "`documents`")
            record["chat_template_kwargs"] = record.get("chat_template_kwargs", {}) | {"documents": documents}
        if "chat_template_kwargs" in record:
            self._notes.passed_on(TEMPLATE_ARGUMENTS, record["chat_template_kwargs"])
        return record

    def _system_message(self, system: Any) -> Message:
        """From text, from a list of parts, or from a message of any role."""
        if isinstance(system, str) and _PARTS_IN_A_CELL.match(system):
            system = parse_json(system, "`system`")
        if not isinstance(system, list | dict):
            return {"role": "system", "content": as_text(system, "`system`")}
        message = {"parts": system} if isinstance(system, list) or "text" in system else system
        return self._messages.read(message | {"role": "system"}, "`system`")[-1]

    def _refuse_unused(self, found: Found, lead: str, *, takes_template: bool) -> None:
        names = [] if takes_template else ["system", "tools"]
        if "instruction" not in found:
            is_guessed = "prompt" in found and "prompt" not in self._config.columns
            names += ["history", "input", "query", "context"] if is_guessed else ["history"]
        if name := next(filter(found.get, names), None):
            raise BadRow(
                f"`{name}` would be lost beside `{lead}`. Set `format: alpaca` to make a conversation that uses it, "
                f"or `columns: {{{ALPACA_ALIASES.get(name, name)}: null}}` to leave it unread."
            )
