"""Finding a row's columns, however their names are cased or spaced, and reading typed values from text cells."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tuning_data.errors import BadRow, show
from tuning_data.read.json_files import check_depth, parse_json

_MESSAGES_IN_A_CELL = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|parts|type|id)["']\s*:""")
_IN_PYTHONS_QUOTES = re.compile(r"\s*(\[\s*)?[\[{]\s*'")
_FLOATS = {float, np.float64, np.float32}
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


def plain_name(name: object) -> str:
    return _plain_text(str(name))


@lru_cache(maxsize=1024)
def _plain_text(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def find_column(names: Iterable[str], wanted: str) -> str | None:
    names = list(names)
    if wanted in names:
        return wanted
    matches = [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(matches) > 1:
        raise BadRow(f"the columns {show(matches)} could each be {show(wanted)}. Name one exactly under `columns`.")
    return matches[0] if matches else None


def require_column(row: Mapping[str, Any], wanted: str) -> str:
    name = find_column(row, wanted)
    if name is None:
        raise BadRow(f"there is no column {show(wanted)}; the row has {show(list(row))}.")
    return name


def filled(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without nulls, which a table gives each row for the keys of the others."""
    return {key: value for key, value in mapping.items() if value is not None}


def take(fields: dict[str, Any], *spellings: str) -> Any:
    """Remove and return the first of these that is there. What is never taken has gone unread."""
    for key in spellings:
        if key in fields:
            return fields.pop(key)
    return None


def is_list_of_messages(value: Any) -> bool:
    """Or the JSON text of one, as a table's cell holds it."""
    if isinstance(value, str):
        return bool(_MESSAGES_IN_A_CELL.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def without_blanks(row: dict[str, Any]) -> dict[str, Any]:
    """pandas fills a blank cell with NaN."""
    if _FLOATS.isdisjoint(map(type, row.values())):
        return row
    return {name: None if type(value) in _FLOATS and math.isnan(value) else value for name, value in row.items()}


def parse_cell(text: str, what: str) -> Any:
    """JSON; or the single quotes of Python, in which pandas writes a list to CSV. Nothing in it is run."""
    if _IN_PYTHONS_QUOTES.match(text):
        try:
            return ast.literal_eval(text.strip())
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise BadRow(f"{what} is neither JSON nor a plain Python value. Write it with `json.dumps`.") from None
    return parse_json(text, what)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if type(value) is int:  # its spelling is certain, unlike that of 1.50 or true
        return str(value)
    raise BadRow(f"{what} must be text, not {show(value)}. Write it as a string.")


def as_structure(value: Any, kind: type, what: str) -> Any:
    """A list or a mapping, which a table cell holds as text."""
    if isinstance(value, str):
        value = parse_cell(value, what) if value.strip() else kind()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    elif isinstance(value, tuple):
        value = list(value)
    if not isinstance(value, kind):
        raise BadRow(f"{what} must be a {'list' if kind is list else 'mapping'}, not {show(value)}.")
    return value


def as_nested(value: Any, kind: type, what: str) -> Any:
    """A structure of any shape, which a chat template will walk."""
    value = as_structure(value, kind, what)
    check_depth(value)
    return value


def as_flag(value: Any, what: str) -> bool:
    flag = _TRUTHS.get(str(value).strip().lower())
    if flag is None:
        raise BadRow(f"{what} must be true or false (or 1 or 0), not {show(value)}.")
    return flag


def to_json(value: Any) -> str:
    """As a chat template's `tojson` writes it."""
    return json.dumps(value, ensure_ascii=False, default=str)
