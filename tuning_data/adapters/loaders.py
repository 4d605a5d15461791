"""Dataloaders for a plain Accelerate loop. No model is seen here, so none is checked or changed."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, Sampler

from tuning_data.adapters.serving import Serving, one_or_many
from tuning_data.adapters.stream_in_loop import StreamLoader
from tuning_data.collators import PackedCollator
from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError
from tuning_data.plan.seeds import generator
from tuning_data.ranks import is_main_process
from tuning_data.store.rows import Rows
from tuning_data.stream.stream import Stream
from tuning_data.tasks.token_batches import in_token_batches

logger = logging.getLogger(__name__)


def train_dataloader(serving: Serving, batch_size: int, **options: Any) -> Any:
    config = serving.pipeline.config
    if isinstance(serving.train, Stream):
        return StreamLoader(serving.train, serving.collator, batch_size, **options)
    assert serving.train is not None
    dataset = serving.for_training(_batched(serving, serving.train))
    if config.batch_tokens and isinstance(serving.collator, PackedCollator) and is_main_process():
        logger.warning(
            "With `packing`, each batch of `batch_tokens` is one long line, which is several times slower under "
            "sdpa and eager attention. Unless the model uses flash or flex attention, remove `packing`."
        )
    sampler = EpochSampler(len(dataset), config.seed, serving.epoch.fill_)
    return DataLoader(dataset, batch_size, sampler=sampler, collate_fn=serving.collator, **options)


def eval_dataloader(serving: Serving, batch_size: int, **options: Any) -> Any:
    if serving.evaluation:
        check_batch_size(serving.pipeline.config, batch_size)
    datasets = {name: serving.for_evaluation(_batched(serving, rows)) for name, rows in serving.evaluation.items()}
    return one_or_many(
        {name: DataLoader(own, batch_size, collate_fn=serving.collator, **options) for name, own in datasets.items()}
    )


def check_batch_size(config: DataConfig, batch_size: int) -> None:
    if config.batch_tokens and batch_size != 1:
        raise ConfigError("With `batch_tokens`, each row is a whole batch. Pass a batch size of 1.")


def _batched(serving: Serving, rows: Rows) -> Rows:
    budget, flatten = serving.pipeline.config.batch_tokens, isinstance(serving.collator, PackedCollator)
    return in_token_batches(rows, budget, flatten=flatten) if budget else rows


class EpochSampler(Sampler):
    """An order that depends on the seed and the epoch alone. Without `set_epoch`, each pass is the next epoch."""

    def __init__(self, size: int, seed: int, on_epoch: Callable[[int], None]) -> None:
        self._size, self._seed, self._on_epoch = size, seed, on_epoch
        self._epoch = 0

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        self._on_epoch(epoch)
        yield from generator(self._seed, "epoch", epoch).permutation(self._size).tolist()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
