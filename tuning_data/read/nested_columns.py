"""Columns within columns, which a recipe names with dots: `translation.en`, or `answers.text.0`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tuning_data.errors import BadRow, show
from tuning_data.read.columns import find_column, parse_cell, plain_name, without_blanks
from tuning_data.read.shards import Record


class NestedColumns:
    """Gives a row a column for each dotted name, unless it has one that is called so."""

    def __init__(self, names: Mapping[str, bool]) -> None:
        """`names` says of each dotted name whether every row must have it."""
        self._names = names
        self._outer = {plain_name(name[:at]) for name in names for at, char in enumerate(name) if char == "."}

    def added_to(self, row: Record) -> Record:
        nested = {}
        for name, is_required in self._names.items():
            if not find_column(row, name):
                try:
                    nested[name] = reach(row, name)
                except BadRow as error:
                    if is_required:
                        raise BadRow(f"`columns` names {show(name)}, but {error}") from None
        return row | without_blanks(nested)

    def is_outer(self, name: str) -> bool:
        return plain_name(name) in self._outer

    def by_their_keys(self, unread: Record, outer: str = "") -> Record:
        """A column that was reached into is not unread as a whole. Its other keys are, under their dotted names."""
        names: Record = {}
        for key, value in unread.items():
            name = f"{outer}{key}"
            inner = opened(value) if self.is_outer(name) else None
            if isinstance(inner, list):  # to name one item is to pass over the others
                inner = {at: item for at, item in enumerate(inner) if self.is_outer(f"{name}.{at}")}
            if isinstance(inner, Mapping):
                names |= self.by_their_keys(dict(inner), f"{name}.")
            elif not (outer and find_column(self._names, name)):
                names[name] = value
        return names


def texts_within(name: str, value: Any) -> list[str]:
    """For a remedy: the dotted names of a mapping's texts, if it has several. They are quoted where YAML needs it."""
    keys = [key for key, each in value.items() if isinstance(each, str)] if isinstance(value, Mapping) else []
    names = [f"{name}.{key}" for key in keys] if len(keys) > 1 else []
    return [each if each.replace(".", "_").isidentifier() else show(each) for each in names]


def reach(row: Record, name: str) -> Any:
    """The value of a column, or of one within it. Raises `BadRow` if there is none."""
    return _reach(row, name.split("."), "the row")


def _reach(value: Any, steps: list[str], what: str) -> Any:
    if not steps or value is None:
        return value
    value = opened(value)
    if isinstance(value, Mapping):
        for taken in range(len(steps), 0, -1):  # a key may hold dots itself
            if (key := find_column(value, ".".join(steps[:taken]))) is not None:
                return _reach(value[key], steps[taken:], show(key))
        raise BadRow(f"{what} has {show(list(value))}.")
    if isinstance(value, list | tuple) and steps[0].isdecimal():
        position = int(steps[0][:18])
        return _reach(value[position], steps[1:], f"item {position} of {what}") if position < len(value) else None
    raise BadRow(f"{what} holds {show(value)}, which has no keys.")


def opened(value: Any) -> Any:
    """A table's cell holds a list or a mapping as text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(BadRow):
            return parse_cell(value, "it")
    return value
