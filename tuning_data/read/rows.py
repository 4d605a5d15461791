"""One row of a source, through its dataset's handlers, to the rows that they make of it.

Each of those is a row from here on: it is kept, dropped or bad by itself, and the report counts it.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import msgspec

from tuning_data.errors import BadRow, Dropped
from tuning_data.read.columns import without_blanks
from tuning_data.read.groups import Grouping, Groups
from tuning_data.read.handlers import Handler
from tuning_data.read.notes import Note
from tuning_data.read.shards import Codec, Record


class ReadRow(msgspec.Struct, gc=False):
    record: Record
    notes: list[Note]
    groups: Groups


Outcome = ReadRow | BadRow | Dropped


def _as_it_is(row: Record) -> tuple[Record, list[Note]]:
    return row, []


@dataclass
class RowReader:
    """Gives an outcome for each row that the handlers make, and so at least one."""

    handlers: Sequence[Handler] = ()
    tokenizer: Any = None
    records: Callable[[Record], tuple[Record, list[Note]]] = _as_it_is
    grouping: Grouping | None = None

    def outcomes(self, codec: Codec, raw: Any) -> list[Outcome]:
        try:
            row = codec.parse(raw)
            if self.handlers or self.grouping:
                return self._from_step(0, without_blanks(row), {})
            record, notes = self.records(without_blanks(row) if len(row) > 1 else row)
        except BadRow as error:
            return [error]
        return [ReadRow(record, notes, {})]

    def _from_step(self, step: int, row: Record, groups: Groups) -> list[Outcome]:
        if grouping := self.grouping:  # at each step, as a handler may add the column or remove it
            groups = groups | grouping.in_columns(row)
        try:
            if step == len(self.handlers):
                record, notes = self.records(row)
                return [ReadRow(record, notes, grouping.completed(groups, row, record, notes) if grouping else groups)]
            made = self.handlers[step](row, self.tokenizer)
            if len(made) > 1 and step + 1 < len(self.handlers):
                made = list(map(_unshared, made))
        except (BadRow, Dropped) as refusal:
            return [refusal]
        return [outcome for each in made for outcome in self._from_step(step + 1, each, groups)]


def _unshared(row: Record) -> Record:
    """Rows that were made from one hold the same lists and mappings, which a later handler may change in place."""
    try:
        return deepcopy(row)
    except (TypeError, RecursionError) as error:
        raise BadRow(f"a handler made a row that cannot be copied ({error}). Have it return plain values.") from None
