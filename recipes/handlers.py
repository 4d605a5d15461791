"""A handler for `annealing.yaml`."""

from typing import Any

from tuning_data import register_handler


@register_handler
def row_for_each_answer(row: dict[str, Any]) -> list[dict[str, Any]]:
    question = {"role": "user", "content": row["question"]}
    return [{"messages": [question, {"role": "assistant", "content": answer}]} for answer in row["answers"]]
