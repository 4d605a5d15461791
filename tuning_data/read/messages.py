"""Conversations in OpenAI's and ShareGPT's spellings, to one spelling.

A message has `role`, and may have `content` (text, or parts), `reasoning_content`, `tool_calls` (arguments as a
mapping) and `train`. Other keys pass through to the template.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tuning_data.config import MESSAGE_KEYS
from tuning_data.config.dataset import ROLES
from tuning_data.errors import BadRow, show
from tuning_data.read.columns import as_flag, as_nested, as_structure, as_text, plain_name
from tuning_data.read.json_files import check_depth, parse_json

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ROLES},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_OWN_KEYS = {"role", "content", "tool_calls", "function_call", "train", "weight", *_REASONING_KEYS}
_SPELLINGS = {"reasoning_content": _REASONING_KEYS, "train": ("train", "weight")}
_THINKING_BLOCK = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class MessageReader:
    """Reads a conversation in any spelling that we know, and gives messages with OpenAI's roles and keys."""

    def __init__(self, roles: Mapping[str, str], columns: Mapping[str, str | None]) -> None:
        self._roles = _ROLES | {plain_name(theirs): ours for theirs, ours in roles.items()}
        self._plain_roles = {theirs: ours for theirs, ours in self._roles.items() if ours != "function_call"}
        self.met_images = False  # saves a second look at every message of every row
        self._keys = {"from": "role", "value": "content"}
        self._keys |= {plain_name(columns[ours]): ours for ours in MESSAGE_KEYS if columns.get(ours)}
        unread = (ours for ours in _SPELLINGS if ours in columns and not columns[ours])
        self._unread = {spelling for ours in unread for spelling in _SPELLINGS[ours]}

    def read(self, value: Any, what: str) -> list[Message]:
        if type(value) is not list:
            value = [value] if isinstance(value, Mapping) else as_structure(value, list, what)
        messages = []
        for message in value:
            try:  # nearly every message is two keys in one of the two spellings
                role, content = (
                    (message["role"], message["content"]) if "role" in message else (message["from"], message["value"])
                )
                if len(message) == 2 and type(content) is str:
                    messages.append({"role": self._plain_roles[role], "content": content})
                    continue
            except (KeyError, TypeError):
                pass
            messages.append(self._message(message, f"message {len(messages) + 1} of {what}"))
        return messages

    def _message(self, raw: Any, what: str) -> Message:
        if not isinstance(raw, dict | Mapping):
            raise BadRow(f"{what} must have a role and content, but is {show(raw)}.")
        check_depth(raw)
        fields = {}
        for key, value in raw.items():
            name = key if key in _OWN_KEYS else plain_name(key)
            name = self._keys.get(name, name)
            if value is not None and name not in self._unread:
                fields[name if name in _OWN_KEYS else key] = value
        if fields.get("refusal") and not fields.get("content"):
            fields["content"] = fields.pop("refusal")
        if "role" not in fields:
            raise BadRow(
                f"{what} has no role; its keys are {show(list(raw))}. "
                "Map them with `columns: {role: ..., content: ...}`."
            )
        role = self._roles.get(plain_name(fields["role"]))
        if role is None:
            raise BadRow(
                f"{what} has the unknown role {show(fields['role'])}. "
                f"Map it with `roles: {{{show(fields['role'])}: user}}` (or system, assistant, tool)."
            )
        message = {"role": role} | {key: value for key, value in fields.items() if key not in _OWN_KEYS}
        if role == "function_call":
            message |= _sharegpt_call(fields.get("content"), what)
        elif "content" in fields:
            message |= _content(fields["content"], role, what)
            self.met_images |= isinstance(message["content"], list) and any(
                "text" not in part for part in message["content"]
            )
        if reasoning := next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None):
            message["reasoning_content"] = as_text(reasoning, f"the reasoning of {what}")
        if calls := _tool_calls(fields.get("tool_calls") or fields.get("function_call") or [], what):
            message["tool_calls"] = calls
        if "train" in fields or "weight" in fields:
            message["train"] = as_flag(fields.get("train", fields.get("weight")), f"`train` or `weight` of {what}")
        if "content" not in message and "tool_calls" not in message:
            raise BadRow(f"{what} has neither content nor a tool call; its keys are {show(list(raw))}.")
        return message


def read_tools(value: Any) -> list[dict[str, Any]]:
    return _tools_in_text(value) if isinstance(value, str) and len(value) < 50_000 else _tools(value)


def _tools(value: Any) -> list[dict[str, Any]]:
    tools = [as_nested(tool, dict, "a tool") for tool in as_structure(value, list, "`tools`")]
    return [
        {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool for tool in tools
    ]


_tools_in_text = lru_cache(maxsize=256)(_tools)  # many rows offer the same tools


def _content(value: Any, role: str, what: str) -> Message:
    is_parts = isinstance(value, list) and all(isinstance(part, Mapping) and "type" in part for part in value)
    if role == "tool" and not isinstance(value, str) and not (is_parts and all("text" in part for part in value)):
        return {"content": to_json(value)}
    if not is_parts:
        return {"content": as_text(value, f"the content of {what}")}
    parts, thoughts = [], []
    for part in value:
        if part.get("train") is not None or part.get("weight") is not None:
            raise BadRow(f"a part of {what} has `train` or `weight`. Flag whole messages, or use `format: segments`.")
        if part["type"] in ("text", "input_text", "output_text"):
            parts.append({"type": "text", "text": as_text(part.get("text"), f"a text part of {what}")})
        elif part["type"] in ("thinking", "reasoning"):
            thoughts.append(as_text(part.get(part["type"]) or part.get("text"), f"the reasoning of {what}"))
        elif part["type"] in ("image", "image_url"):
            parts.append({key: item for key, item in part.items() if item is not None})
        else:
            raise BadRow(f"{what} has a part of type {show(part['type'])}. Only text and images can be trained on.")
    is_one_text = len(parts) <= 1 and all(part["type"] == "text" for part in parts)
    content = "".join(part["text"] for part in parts) if is_one_text else parts
    return {"content": content} | ({"reasoning_content": "".join(thoughts)} if thoughts else {})


def _sharegpt_call(value: Any, what: str) -> Message:
    message: Message = {"role": "assistant"}
    if isinstance(value, str) and (block := _THINKING_BLOCK.fullmatch(value)):
        message["reasoning_content"], value = block[1].strip("\n"), block[2]
    return message | {"tool_calls": _tool_calls(value, what)}


def _tool_calls(value: Any, what: str) -> list[dict[str, Any]]:
    value = parse_json(value, f"the tool call of {what}") if isinstance(value, str) else value
    return [_tool_call(call, what) for call in (value if isinstance(value, list) else [value])]


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call of {what} needs a `name` and `arguments`, but is {show(call)}.")
    spelt = [key for key, value in function.items() if key not in ("name", "id", "type", "index") and value is not None]
    if spelt and not set(spelt) & set(_ARGUMENT_KEYS):
        raise BadRow(f"a tool call of {what} has {show(spelt)} and no `arguments`. Rename the key.")
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    arguments = as_nested(arguments, dict, f"the arguments of a tool call of {what}")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def to_json(value: Any) -> str:
    """As a chat template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False, default=str)
