"""Prepared rows as the `datasets` objects and the collator that both a trainer and a plain loop take."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from tuning_data import collators
from tuning_data.adapters.distributed import has_other_ranks
from tuning_data.adapters.image_columns import with_images_column, with_images_decoded
from tuning_data.adapters.iterable_dataset import one_pass_dataset
from tuning_data.adapters.lazy_dataset import as_dataset
from tuning_data.indexed.prepare import Prepared
from tuning_data.media import Medium
from tuning_data.media.processor import MediaProcessor
from tuning_data.pipeline import Pipeline
from tuning_data.report import Report
from tuning_data.store.rows import Rows, WithColumn
from tuning_data.stream.prepare import report_so_far
from tuning_data.stream.stream import Stream

_EVALUATION_EPOCH = 2**26  # fixed, and one that training never reaches
_FIRST_ROWS = 128  # of a stream, that are read to see which media it has
NEEDS_THE_MODEL = "only the model knows their positions. To pack them, use the collator from `trainer_kwargs`"
_PACKED = {"PaddedCollator": "PackedCollator", "MediaCollator": "PackedMediaCollator"}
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

    @property
    def known_rows(self) -> list[Rows]:
        """Every set. Of a stream, only its first rows."""
        train = self.train.sample(_FIRST_ROWS).rows if isinstance(self.train, Stream) else self.train
        return [rows for rows in (train, *self.evaluation.values()) if rows is not None]

    @cached_property
    def media(self) -> list[Medium]:
        """Those that rows have. Of a stream, only its first rows and the recipe's `columns` tell."""
        if not self.task.taken_media:
            return []
        named = self.task.named_media if isinstance(self.train, Stream) else []
        names = {name for rows in self.known_rows for name in rows.schema.names}
        return [medium for medium in self.task.taken_media if medium.column in names or medium in named]

    @property
    def possible_media(self) -> list[Medium]:
        """A stream may yet have any, unless the `columns` of all its datasets leave it unread."""
        if not isinstance(self.train, Stream):
            return self.media
        columns = [entry.columns for entry in self.pipeline.training]
        return [
            medium
            for medium in self.task.taken_media
            if any(own.get(medium.column, True) for own in columns) or medium in self.media
        ]

    @cached_property
    def train_dataset(self) -> Any:
        if self.train is None:
            return None
        if isinstance(self.train, Stream):
            return self.for_streaming(one_pass_dataset(self.train))
        return self.for_training(self.train)

    @cached_property
    def eval_dataset(self) -> Any:
        return one_or_many({name: self.for_evaluation(rows) for name, rows in self.evaluation.items()})

    @cached_property
    def collator(self) -> Any:
        """Rows of text are only put in a list."""
        if self.task.collator is None:
            return list
        return self._collator("MediaCollator" if self.packs_need_the_model else self.task.collator, self.pad_token_id)

    @property
    def packs_need_the_model(self) -> bool:
        """Its tokens may have positions on several axes, which only `trainer_kwargs` can ask it for."""
        is_packed = self.task.collator == "PackedMediaCollator"
        return is_packed and MediaProcessor(self.task.processor).may_need_position_axes and bool(self.media)

    @property
    def packs_lines(self) -> bool:
        """Whether `collator` has the documents of a row share a line of the batch."""
        return keeps_documents_apart(self.task.collator) and not self.packs_need_the_model

    def collator_for(self, pad_token_id: int, *, packed: bool) -> Any:
        """For a task whose rows can be laid out in either way."""
        padded, name = next(pair for pair in _PACKED.items() if self.task.collator in pair)
        return self._collator(name if packed else padded, pad_token_id)

    @property
    def unjoined_collator(self) -> Any:
        """For the rows of `unjoined`. None where the trainer's own does as well."""
        needs_own = self.unjoined and self.task.has_noise
        return self._collator(str(self.task.collator), self.pad_token_id, joined=False) if needs_own else None

    def _collator(self, name: str, pad_token_id: int, **changes: Any) -> Any:
        collator = getattr(collators, name)(**self.task.collator_options(pad_token_id) | changes)
        if not isinstance(collator, collators.MediaCollator):
            return collator
        if not isinstance(self.train, Stream):  # whose first rows need not be read for this
            collator.media.refuse_clashing(self.media)
        if has_other_ranks():
            collator.stand_ins = [each for each in self.possible_media if each not in self.task.media_refusals]
        if isinstance(collator, collators.PackedMediaCollator) and collator.media.may_need_position_axes:
            collator.unpacked = dict.fromkeys(self.task.taken_media, NEEDS_THE_MODEL)  # a stream may yet bring some
        return collator

    def for_training(self, rows: Rows) -> Any:
        if not self.task.has_noise:
            return self._dataset(rows)
        self.epoch.share_memory_()  # so that it reaches persistent workers
        dataset = as_dataset(WithColumn(rows, _NOISE_KEY, partial(_noise_keys, self.epoch)))
        dataset.set_epoch = self.epoch.fill_
        return dataset

    def for_evaluation(self, rows: Rows) -> Any:
        fixed_noise = partial(_noise_keys, _EVALUATION_EPOCH)
        return self._dataset(WithColumn(rows, _NOISE_KEY, fixed_noise) if self.task.has_noise else rows)

    def for_streaming(self, dataset: Any) -> Any:
        if not (self.task.serves_text and self.task.taken_media):
            return dataset
        return with_images_decoded(dataset, self.task.config.media_dir, has_images=bool(self.media))

    def _dataset(self, rows: Rows) -> Any:
        needs_images = self.task.serves_text and self.media
        return as_dataset(with_images_column(rows) if needs_images else rows, self.task.config.media_dir)


def keeps_documents_apart(collator: str | None) -> bool:
    return collator in _PACKED.values()


def one_or_many(named: dict[str, Any]) -> Any:
    """As trainers take evaluation sets: None, the only one, or all of them by name."""
    return named if len(named) > 1 else next(iter(named.values()), None)


def _noise_keys(epoch: Any, rows: np.ndarray) -> np.ndarray:
    return rows + (int(epoch) << 36)
