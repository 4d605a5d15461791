"""Prepared rows as the `datasets` objects and the collator that both a trainer and a plain loop take."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tuning_data import collators
from tuning_data.adapters.iterable_dataset import one_pass_dataset
from tuning_data.adapters.lazy_dataset import as_dataset
from tuning_data.indexed.prepare import Prepared
from tuning_data.pipeline import Pipeline
from tuning_data.report import Report
from tuning_data.store.rows import Rows, WithColumn
from tuning_data.stream.prepare import report_so_far
from tuning_data.stream.stream import Stream

_EVALUATION_EPOCH = 2**26  # fixed, and one that training never reaches
_NOISE_KEY = pa.field("noise_key", pa.int64())


class Serving:
    """One recipe's prepared data, and the epoch that its training has reached."""

    def __init__(self, pipeline: Pipeline, data: Prepared[Any]) -> None:
        self.pipeline, self.task, self._data = pipeline, pipeline.task, data
        self.train: Rows | Stream | None = data.train
        self.evaluation, self.unjoined = data.evaluation, data.unjoined
        self.epoch = torch.zeros((), dtype=torch.int64)
        # Any id would do, since padding is masked by position.
        ids = pipeline.tokenizer.pad_token_id, pipeline.tokenizer.eos_token_id, 0
        self.pad_token_id: int = next(each for each in ids if each is not None)

    @property
    def report(self) -> Report:
        return report_so_far(self.pipeline, self._data) if isinstance(self.train, Stream) else self._data.report

    @cached_property
    def train_dataset(self) -> Any:
        if self.train is None:
            return None
        return one_pass_dataset(self.train) if isinstance(self.train, Stream) else self.for_training(self.train)

    @cached_property
    def eval_dataset(self) -> Any:
        return one_or_many({name: self.for_evaluation(rows) for name, rows in self.evaluation.items()})

    @cached_property
    def collator(self) -> Any:
        """Rows of text are only put in a list."""
        if self.task.collator is None:
            return list
        return self._collator()

    @property
    def unjoined_collator(self) -> Any:
        """For the rows of `unjoined`. None where the trainer's own does as well."""
        return self._collator(joined=False) if self.unjoined and self.task.has_noise else None

    def _collator(self, **changes: Any) -> Any:
        return getattr(collators, str(self.task.collator))(**self.task.collator_options(self.pad_token_id) | changes)

    def for_training(self, rows: Rows) -> Any:
        if not self.task.has_noise:
            return as_dataset(rows)
        self.epoch.share_memory_()  # so that it reaches persistent workers
        dataset = as_dataset(WithColumn(rows, _NOISE_KEY, partial(_noise_keys, self.epoch)))
        dataset.set_epoch = self.epoch.fill_
        return dataset

    def for_evaluation(self, rows: Rows) -> Any:
        fixed_noise = partial(_noise_keys, _EVALUATION_EPOCH)
        return as_dataset(WithColumn(rows, _NOISE_KEY, fixed_noise) if self.task.has_noise else rows)


def one_or_many(named: dict[str, Any]) -> Any:
    """As trainers take evaluation sets: None, the only one, or all of them by name."""
    return named if len(named) > 1 else next(iter(named.values()), None)


def _noise_keys(epoch: Any, rows: np.ndarray) -> np.ndarray:
    return rows + (int(epoch) << 36)
