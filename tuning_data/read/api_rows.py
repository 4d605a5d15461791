"""Rows that are a request to one of OpenAI's APIs, which keep the conversation in `input`."""

from collections.abc import Mapping
from typing import Any

from tuning_data.errors import BadRow, show
from tuning_data.read.columns import as_structure, find_column, is_list_of_messages
from tuning_data.read.shards import Record


def with_messages(row: Record, input_name: str, output_name: str) -> Record | None:
    """The row with `messages` in place of its `input`. None if it is no such request."""
    given, output = row[input_name], row.get(output_name)
    rest = {name: value for name, value in row.items() if name != input_name}
    if isinstance(given, str) and given.startswith("{") and '"messages":' in given:  # a table's cell
        given = as_structure(given, dict, "`input`")
    if isinstance(given, Mapping):  # a preference's
        return _flattened(given, rest) if "messages" in given else None
    if given is None or not (is_list_of_messages(given) or is_list_of_messages(output)):
        return None
    instructions = rest.pop(find_column(rest, "instructions") or "", None)
    messages: list[Any] = [{"role": "system", "content": instructions}] if instructions else []
    messages += (
        as_structure(given, list, "`input`") if is_list_of_messages(given) else [{"role": "user", "content": given}]
    )
    if is_list_of_messages(output):
        messages += as_structure(rest.pop(output_name), list, "`output`")
    return rest | {"messages": messages}


def _flattened(request: Mapping[str, Any], rest: Record) -> Record:
    if twice := [name for name, value in request.items() if value and rest.get(name) and rest[name] != value]:
        raise BadRow(f"{show(twice[0])} is both a column and a key of `input`, and the two differ. Remove one.")
    return rest | {name: value for name, value in request.items() if value or not rest.get(name)}
