"""Tool definitions and tool calls, from each provider's spelling to that of OpenAI's chat API."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from tuning_data.errors import BadRow, show
from tuning_data.read.columns import as_nested, as_structure, filled, take
from tuning_data.read.json_files import parse_json
from tuning_data.read.notes import CALL, FUNCTION, TOOL, Notes

Tool = dict[str, Any]

_MAPPINGS = dict, Mapping  # the first is far quicker to check
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_DECLARATIONS = "functionDeclarations", "function_declarations"
_WRAPPER_KEYS = frozenset({"type", "function"})
_USUAL_KEYS = frozenset({"name", "description", "parameters"})
_MAX_REMEMBERED_CHARS = 50_000


def read_tools(value: Any) -> list[Tool]:
    return _tools_in_text(value) if isinstance(value, str) and len(value) < _MAX_REMEMBERED_CHARS else _tools(value)


def has_definitions(value: Any) -> bool:
    """Whether a message's `tools` or `function_calls` are mappings, and not a count or a list of names."""
    if isinstance(value, str):
        return value.lstrip(" \n[").startswith("{")
    return isinstance(value[0] if isinstance(value, list) and value else value, Mapping)


def note_unusual_keys(tools: list[Tool], notes: Notes) -> None:
    for tool in tools:
        function = tool.get("function")
        if isinstance(function, dict) and not (tool.keys() <= _WRAPPER_KEYS and function.keys() <= _USUAL_KEYS):
            notes.passed_on(TOOL, {key: value for key, value in tool.items() if key not in _WRAPPER_KEYS})
            notes.passed_on(FUNCTION, {key: value for key, value in function.items() if key not in _USUAL_KEYS})


def _tools(value: Any) -> list[Tool]:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parse_json(value, "`tools`")
    if isinstance(value, Mapping) and not value.keys().isdisjoint(("tools", "functionCallingConfig")):
        value = value.get("tools", [])  # a `toolConfig`. Gemini's has only settings
    elif isinstance(value, Mapping) and not value.keys().isdisjoint(("name", "function", *_DECLARATIONS)):
        value = [value]
    return [
        each for tool in as_structure(value, list, "`tools`") for each in _as_openai(as_nested(tool, dict, "a tool"))
    ]


_tools_in_text = lru_cache(maxsize=256)(_tools)  # many rows offer the same tools


def _as_openai(tool: Tool) -> Iterator[Tool]:
    """A tool that is no function, such as a built-in search, stays as it is."""
    if "function" in tool:
        yield tool
    elif declarations := next(filter(None, map(tool.get, _DECLARATIONS)), None):
        for each in as_structure(declarations, list, "`functionDeclarations`"):
            yield _wrapped(_with_plain_types(as_structure(each, dict, "a tool")))
        if others := {key: value for key, value in filled(tool).items() if value is not declarations}:
            yield others
    elif "toolSpec" in tool:
        yield _wrapped(as_structure(tool["toolSpec"], dict, "a tool"))
    else:
        yield _wrapped(tool) if "name" in tool else tool


def _wrapped(flat: Tool) -> Tool:
    function = {}
    for key, value in flat.items():
        if key in _SCHEMA_KEYS and flat.get("parameters") is None:
            function["parameters"] = value["json"] if isinstance(value, dict) and value.keys() == {"json"} else value
        elif key != "cache_control" and not (key == "type" and value in ("function", "custom")):
            function[key] = value
    return {"type": "function", "function": function}


def _with_plain_types(schema: Any) -> Any:
    """Gemini writes JSON Schema's types in upper case."""
    if isinstance(schema, list):
        return list(map(_with_plain_types, schema))
    if not isinstance(schema, dict):
        return schema
    plain: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            plain[key] = value.lower()
        elif key == "properties" and isinstance(value, dict):
            plain[key] = {name: _with_plain_types(each) for name, each in value.items()}
        else:
            plain[key] = _with_plain_types(value) if key in ("parameters", "response", "items", "anyOf") else value
    return plain


def read_calls(value: Any, what: str, notes: Notes) -> list[dict[str, Any]]:
    """From one call or a list of them, which may be JSON text."""
    value = parse_json(value, f"the tool call of {what}") if isinstance(value, str) else value
    return [_call(call, what, notes) for call in (value if isinstance(value, list) else [value])]


def _call(raw: Any, what: str, notes: Notes) -> dict[str, Any]:
    call = filled(raw) if isinstance(raw, _MAPPINGS) else {}
    inner = call.pop("function", None)
    function = filled(inner) if inner and isinstance(inner, _MAPPINGS) else call
    name, identity = function.pop("name", None), take(call, "call_id", "id", "toolUseId")
    if not isinstance(name, str):
        raise BadRow(f"a tool call of {what} needs a `name` and `arguments`, but is {show(raw)}.")
    call.pop("type", None)
    spelt = [key for key in _ARGUMENT_KEYS if key in function]
    if not spelt and (others := [key for key in function if key != "type" and notes.is_worth_noting(key)]):
        raise BadRow(f"a tool call of {what} has {show(others)} and no `arguments`. Rename the key.")
    arguments: Any = next((function.pop(key) for key in spelt if function[key]), {})
    arguments = as_nested(arguments, dict, f"the arguments of a tool call of {what}")
    if call or function:
        notes.unread(CALL, call | function)
    read = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return read if identity is None else {"id": identity, **read}
