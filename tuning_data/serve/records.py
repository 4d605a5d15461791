"""TRL's text and message columns as Arrow, with every value as it was written."""

import json
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, Json, List, Value

from tuning_data.errors import DataError
from tuning_data.read.shards import Record

_SCALARS = {str: "large_string", bool: "bool", int: "int64", float: "float64"}
_PLAIN_MESSAGES = List({"role": Value("string"), "content": Value("string")})


@dataclass
class ExactJson(Json):
    """`Json` decodes 0.3 as 0.30000000000000004, which would change a rendered tool call."""

    def decode_example(self, example_data: str | None, token_per_repo_id: Any = None) -> Any:
        return None if example_data is None else json.loads(example_data)


def records_dataset(records: list[Record]) -> Dataset:
    if len({type(record["prompt"]) for record in records}) > 1:
        raise DataError(
            "Some prompts are text and others are conversations, and this stage's trainer takes one kind. "
            "Set `format: alpaca` on the text datasets to make conversations of them."
        )
    features, columns = Features(), {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record.get(name, {} if name == "chat_template_kwargs" else None) for record in records]
        features[name], columns[name] = _column(values)
    table = pa.table(columns).cast(features.arrow_schema)
    return Dataset(table, info=DatasetInfo(features=features), fingerprint="records")


def with_exact_json(features: Features) -> Features:
    return Features({name: ExactJson() if isinstance(kind, Json) else kind for name, kind in features.items()})


def _column(values: list[Any]) -> tuple[Any, pa.Array]:
    present = [value for value in values if value is not None]
    kinds = set(map(type, present)) or {str}
    kind = kinds.pop()
    if not kinds and kind in _SCALARS and not (kind is int and any(abs(value) >= 2**63 for value in present)):
        return Value(_SCALARS[kind]), pa.array(values, Value(_SCALARS[kind])())
    if not kinds and kind is list and all(_is_plain_message(item) for value in present for item in value):
        return _PLAIN_MESSAGES, pa.array(values, Features(column=_PLAIN_MESSAGES).type[0].type)
    return ExactJson(), pa.array([None if value is None else json.dumps(value) for value in values], pa.json_())


def _is_plain_message(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"role", "content"} and set(map(type, item.values())) == {str}
