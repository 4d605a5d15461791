"""Conversations in any provider's or tool's spelling, to one spelling: that of OpenAI's chat API.

A message has `role`, and may have `content` (text, or parts), `reasoning_content`, `tool_calls` (arguments as a
mapping), `tool_call_id` and `train`. A reply whose calls are text already has `CALLS_AS_TEXT` in place of `tool_calls`.
Other keys pass through to the template.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from tuning_data.config import MESSAGE_KEYS
from tuning_data.config.dataset import ROLES
from tuning_data.errors import BadRow, show
from tuning_data.read.columns import as_flag, as_structure, as_text, plain_name, take
from tuning_data.read.json_files import check_depth
from tuning_data.read.notes import CALL, PART, Notes
from tuning_data.read.parts import TRAIN_KEYS, Content, kind_of, read_parts, result_content
from tuning_data.read.reply_parts import ReplyPart, joined
from tuning_data.read.tools import has_definitions, read_calls

Message = dict[str, Any]

CALLS_AS_TEXT = "function_calls"
TOOLS_IN_MESSAGE = "tools", "functions"

_ROLES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    "tool_call": "function_call",
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "environment"), "tool"),
}
_ROLES_OF_ITEMS = {"call": "assistant", "reasoning": "assistant", "result": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_OWN_KEYS = {"role", "content", "parts", "tool_calls", "function_call", *TRAIN_KEYS, *_REASONING_KEYS}
_SPELLINGS = {"reasoning_content": _REASONING_KEYS, "train": TRAIN_KEYS}
_NO_PARTS = Content()
_THINKING_BLOCK = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class MessageReader:
    """Reads a conversation in any spelling that we know, and gives messages with OpenAI's roles and keys."""

    def __init__(self, roles: Mapping[str, str], columns: Mapping[str, str | None], notes: Notes) -> None:
        self._roles = _ROLES | {plain_name(theirs): ours for theirs, ours in roles.items()}
        self._plain_roles = {theirs: ours for theirs, ours in self._roles.items() if ours != "function_call"}
        self._notes = notes
        self.met_media = False  # saves a second look at every message of every row
        self._keys = {"from": "role", "value": "content"}
        self._keys |= {plain_name(columns[ours]): ours for ours in MESSAGE_KEYS if columns.get(ours)}
        nulls = {plain_name(name) for name, theirs in columns.items() if not theirs} - {"role", "content"}
        self._unread = {spelling for name in nulls for spelling in _SPELLINGS.get(name, [name])}

    def read(self, value: Any, what: str) -> list[Message]:
        if type(value) is not list:
            value = [value] if isinstance(value, Mapping) else as_structure(value, list, what)
        messages: list[Message] = []
        is_plain, surplus = True, 0  # one of theirs may be several of ours
        for raw in value:
            try:  # nearly every message is two keys in one of the two spellings
                role, content = (raw["role"], raw["content"]) if "role" in raw else (raw["from"], raw["value"])
                if len(raw) == 2 and type(content) is str and content and not content.isspace():
                    messages.append({"role": self._plain_roles[role], "content": content})
                    continue
            except (KeyError, TypeError):
                pass
            ours = self._messages(raw, f"message {len(messages) - surplus + 1} of {what}")
            messages += ours
            is_plain, surplus = False, surplus + len(ours) - 1
        return messages if is_plain else self._finished(messages)

    def role_of(self, raw: Any) -> str | None:
        """Ours, for what is plainly a message: it has a role that we know, and something to say."""
        if not isinstance(raw, dict):
            return None
        fields = {self._keys.get(name := plain_name(key), name): value for key, value in raw.items()}
        says_something = not fields.keys().isdisjoint(("content", "parts", "tool_calls", "function_call"))
        return self._roles.get(plain_name(fields.get("role"))) if says_something else None

    def _messages(self, raw: Any, what: str) -> list[Message]:
        if type(raw) is not dict and not isinstance(raw, Mapping):
            raise BadRow(f"{what} must have a role and content, but is {show(raw)}.")
        check_depth(raw)
        fields: dict[str, Any] = {}
        for key, value in raw.items():
            name = key if key in _OWN_KEYS else plain_name(key)
            name = self._keys.get(name, name)
            is_blank = value is None or (isinstance(value, float) and math.isnan(value))  # as pandas leaves it
            if not is_blank and name not in self._unread:
                if name == "content" and name in fields and fields[name] != value:  # it has both `content` and `value`
                    self._notes.unread(PART, {name: fields[name]})
                fields[name if name in _OWN_KEYS else key] = value
        if "role" in fields or "parts" in fields:  # Gemini's first speaker may go unnamed
            messages = self._with_role(fields.pop("role", "user"), fields, what)
        elif role := _ROLES_OF_ITEMS.get(kind_of(raw) or ""):  # a Responses item is a message of one part
            flags = {key: fields[key] for key in TRAIN_KEYS if key in fields}
            item = {key: value for key, value in raw.items() if key not in flags}
            messages = self._with_role(role, {"parts": [item], **flags}, what)
        elif len(fields) > 1 and all(plain_name(key) in self._roles for key in fields):  # {"human": ..., "gpt": ...}
            messages = [each for role in fields for each in self._with_role(role, {"content": fields[role]}, what)]
        elif str(fields.get("type")).endswith(("_call", "_output")):
            raise BadRow(f"{what} is of the type {show(fields['type'])}. Only calls of functions can be trained on.")
        else:
            raise BadRow(
                f"{what} has no role; its keys are {show(list(raw))}. "
                "Map them with `columns: {role: ..., content: ...}`."
            )
        if not messages:
            raise BadRow(f"{what} has neither content nor a tool call; its keys are {show(list(raw))}.")
        return messages

    def _with_role(self, spelt_role: Any, fields: dict[str, Any], what: str) -> list[Message]:
        """One message, after those of any results that it holds."""
        role = self._roles.get(plain_name(spelt_role))
        if role is None:
            raise BadRow(
                f"{what} has the unknown role {show(spelt_role)}. "
                f"Map it with `roles: {{{show(spelt_role)}: user}}` (or system, assistant, tool)."
            )
        if fields.get("type") == "message":
            del fields["type"]
        if fields.get("refusal") and not fields.get("content"):
            fields["content"] = fields.pop("refusal")
        if role == "system" and not fields.keys().isdisjoint(TOOLS_IN_MESSAGE) and "parts" not in fields:
            fields.setdefault("content", "")
        if type(fields.get("content")) is str and role != "function_call":
            content, own = _NO_PARTS, {"content": fields.pop("content")}
        else:
            content, own = self._content(fields, role, what)
            role = "assistant" if role == "function_call" else role
        if reasoning := _take_reasoning(fields, what) or "".join(content.thoughts):
            own["reasoning_content"] = reasoning
        if calls := content.calls + self._take_calls(fields, what):
            own["tool_calls"] = calls
        train = _take_train(fields, role, what) if fields else {}
        message = {"role": role, **(self._passed_on(fields, role) if fields else {}), **own, **train}
        results = [result | train for result in content.results] if train else content.results
        if role == "assistant" and "content" not in own and (content.calls or content.thoughts):
            return [*results, ReplyPart(message)]
        return [*results, message] if "content" in own or has_calls(message) else list(results)

    def _content(self, fields: dict[str, Any], role: str, what: str) -> tuple[Content, Message]:
        """All that it holds, and the message's `content` if it has any."""
        has_parts = "content" not in fields and "parts" in fields
        value = take(fields, "content", "parts")
        if role == "function_call":
            block = _THINKING_BLOCK.fullmatch(value) if isinstance(value, str) else None
            calls = read_calls(block[2] if block else value, what, self._notes)
            if len(calls) == 1 and "id" not in calls[0] and (identity := take(fields, "tool_call_id", "call_id")):
                calls = [{"id": identity, **calls[0]}]
            return Content(thoughts=[block[1].strip("\n")] if block else [], calls=calls), {}
        if value is None:
            return Content(), {}
        if has_parts and not isinstance(value, list):
            value = [value]
        kinds = {kind_of(part) for part in value} if isinstance(value, list) else None
        if role == "tool" and not has_parts and kinds != {"result"}:
            return Content(), {"content": result_content(value, what, self._notes)}
        if not (has_parts or (isinstance(value, list) and all(isinstance(part, Mapping) for part in value))):
            return Content(), {"content": as_text(value, f"the content of {what}")}
        content = read_parts(value, what, self._notes)
        if content.calls and role != "assistant":
            raise BadRow(f"{what} holds a tool call, but its role is {role}. Only the assistant makes calls.")
        return content, {"content": content.text_or_parts} if content.shown or not value else {}

    def _take_calls(self, fields: dict[str, Any], what: str) -> list[dict[str, Any]]:
        if CALLS_AS_TEXT in fields and not _is_calls_as_text(fields[CALLS_AS_TEXT]):
            other = fields.pop(CALLS_AS_TEXT)
            if has_definitions(other) and not fields.get("tool_calls"):
                return read_calls(other, what, self._notes)
            self._notes.unread(CALL, {CALLS_AS_TEXT: other})
        for key in ("tool_calls", "function_call"):
            if fields.get(key):
                return read_calls(fields.pop(key), what, self._notes)
        return []

    def _passed_on(self, rest: dict[str, Any], role: str) -> dict[str, Any]:
        """The keys that are left for the template. All are noted, but for those that are sure to be read."""
        passed_on = {}
        for key, value in rest.items():
            if key in _OWN_KEYS:
                continue
            passed_on[key] = value
            if self._notes.is_worth_noting(key) and not _is_sure_to_be_read(role, key, value):
                self._notes.passed_on(role, {key: value})
        if len(passed_on) < len(rest):
            self._notes.unread(role, {key: value for key, value in rest.items() if key in _OWN_KEYS})
        return passed_on

    def _finished(self, messages: list[Message]) -> list[Message]:
        if ReplyPart in map(type, messages):
            messages = joined(messages)
        for message in messages:
            if isinstance(content := message.get("content"), list):
                self.met_media |= any("text" not in part for part in content)
            elif message["role"] == "assistant" and not has_calls(message) and message.get("train", True):
                self._notes.check_reply(content)
        return messages


def has_calls(message: Message) -> bool:
    return "tool_calls" in message or CALLS_AS_TEXT in message


def _is_sure_to_be_read(role: str, key: str, value: Any) -> bool:
    if role in ("assistant", "tool"):
        return key == (CALLS_AS_TEXT if role == "assistant" else "name")
    return key in TOOLS_IN_MESSAGE and has_definitions(value)


def _is_calls_as_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip(" \n[]"))


def _take_reasoning(fields: dict[str, Any], what: str) -> str:
    """Some servers send it under two names."""
    if fields.keys().isdisjoint(_REASONING_KEYS):
        return ""
    reasoning = next((fields[key] for key in _REASONING_KEYS if fields.get(key)), "")
    for key in _REASONING_KEYS:
        if fields.get(key) == reasoning:
            del fields[key]
    return as_text(reasoning, f"the reasoning of {what}")


def _take_train(fields: dict[str, Any], role: str, what: str) -> Message:
    if fields.keys().isdisjoint(TRAIN_KEYS):
        return {}
    spelt = [key for key in TRAIN_KEYS if key in fields]
    key, value = spelt[0], fields[spelt[0]]
    try:
        train = as_flag(value, f"`{key}` of {what}")
    except BadRow as error:
        raise BadRow(
            f"{error} A message is trained or not. To ignore the key, set `columns: {{train: null}}`."
        ) from None
    if role != "assistant" and key in ("loss", "loss_scale") and train:
        return {}  # ms-swift heeds these on replies only, so it is left unread
    for key_that_agrees in (each for each in spelt if fields[each] == value):
        del fields[key_that_agrees]
    # LLaMA-Factory gives every other role's message a weight of 0, which asks for nothing.
    return {"train": train} if train or role == "assistant" or key in ("train", "weight") else {}
