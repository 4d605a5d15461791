"""Which of a row's columns did not go into its record."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from tuning_data.config.section import listed
from tuning_data.read.column_names import Found
from tuning_data.read.columns import plain_name
from tuning_data.read.shards import Record

# Columns that often repeat the record's text, and are then no loss. A prompt may have been put into a longer text.
_REPEATS: dict[str, Callable[[str, str], bool]] = {
    **dict.fromkeys(("system", "prompt", "context", "query", "documents", "question"), operator.contains),
    **dict.fromkeys(("completion", "output", "answer"), operator.eq),
}


def unread_columns(names: Iterable[str], row: Record, found: Found, record: Record) -> Record:
    """Those among `names`, with their values."""
    ours = {theirs: ours for ours, theirs in found.theirs.items()}
    unread = {}
    for name in names:
        if ours.get(name) in found.used or record.get(name) is row[name]:  # read, or passed on as it is
            continue
        matches = _REPEATS.get(ours.get(name) or plain_name(name))
        if not (matches and all(_holds(record, each, matches) for each in listed(row[name]))):
            unread[name] = row[name]
    return unread


def _holds(value: Any, part: Any, matches: Callable[[str, str], bool]) -> bool:
    if isinstance(value, str):
        return isinstance(part, str) and matches(value.strip(), part.strip())
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return (isinstance(part, dict) and value == part) or any(_holds(item, part, matches) for item in items)
