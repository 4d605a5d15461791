"""TRL's text and message columns as Arrow, with every value as it was written."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tuning_data.errors import DataError
from tuning_data.media.references import bytes_in, paths_in
from tuning_data.plan.pieces import Plan
from tuning_data.store.rows import IMAGE_FILES
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.columns import PlannedRows

_SCALARS = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_PLAIN_MESSAGES = pa.list_(pa.struct([("role", pa.string()), ("content", pa.string())]))
_JSON = pa.json_()
_EMPTY: dict[str, Any] = {"chat_template_kwargs": {}}  # TRL unpacks this column, so it cannot be null


class TextRows(PlannedRows):
    """The columns that the encoder kept beside each example's tokens.

    A column has an Arrow type where all its values fit one exactly. Any other is JSON text.
    """

    def __init__(self, store: TokenStore, plan: Plan, *, has_images: bool) -> None:
        super().__init__(store, plan)
        self._examples = plan.sequences[plan.offsets[:-1]] // store.sequences_per_example
        types: dict[str, set[pa.DataType]] = {}
        prompt_kinds = set()
        for record in store.extras(self._examples):
            prompt_kinds.add(type(record["prompt"]))
            for name, value in record.items():
                types.setdefault(name, set()).update(() if value is None else (_type_of(value),))
        if len(prompt_kinds) > 1:
            raise DataError(
                "Some prompts are text and others are conversations, and this stage's trainer needs them all to be "
                "of one kind. Set `format: alpaca` on the text datasets to make conversations of them."
            )
        images = {"images": IMAGE_FILES} if has_images else {}
        self.schema = pa.schema({name: _common(own) for name, own in types.items()} | images)

    def take(self, rows: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
        records, columns = list(self._store.extras(self._examples[rows])), {}
        for field in map(self.schema.field, names):
            values = [record.get(field.name, _EMPTY.get(field.name)) for record in records]
            if field.type == _JSON:
                values = [None if value is None else json.dumps(value) for value in values]
            elif field.type == IMAGE_FILES:
                values = [list(map(_as_file, references or ())) for references in values]
            columns[field.name] = pa.array(values, field.type)
        return columns


def _as_file(reference: str) -> dict[str, Any]:
    return {"path": reference} if paths_in(reference) else {"bytes": bytes_in(reference)}


def _type_of(value: Any) -> pa.DataType:
    if type(value) is list and all(map(_is_plain_message, value)):
        return _PLAIN_MESSAGES
    is_huge = type(value) is int and abs(value) >= 2**63
    return _JSON if is_huge else _SCALARS.get(type(value), _JSON)


def _common(types: set[pa.DataType]) -> pa.DataType:
    return _JSON if len(types) > 1 else next(iter(types), _SCALARS[str])


def _is_plain_message(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"role", "content"} and set(map(type, item.values())) == {str}
