"""What preparing hands over to serving."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tuning_data.config import DataConfig
from tuning_data.report import Report
from tuning_data.serve.rows import Rows
from tuning_data.serve.stream import Stream


class Terms(NamedTuple):
    """What a training dataset asks of a trainer that tokenizes for itself."""

    name: str
    max_length: int
    overflow: str
    template_digest: str
    template_kwargs: dict[str, Any]


@dataclass
class Built:
    """The last three are what the rows were made with, which the recipe of a `tokenized_path` need not repeat."""

    train: Rows | Stream
    evaluation: dict[str, Rows]
    report: Report
    config: DataConfig
    chat_template: str | None
    terms: list[Terms]
