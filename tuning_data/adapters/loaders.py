"""Dataloaders for a plain Accelerate loop. No model is seen here, so none is checked or changed."""

import logging
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch.utils.data import BatchSampler, DataLoader, Sampler

from tuning_data.adapters.distributed import Replica, current_device
from tuning_data.adapters.serving import Serving, one_or_many
from tuning_data.adapters.stream_in_loop import StreamLoader
from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError, show
from tuning_data.plan.phases import shuffled_within
from tuning_data.plan.seeds import generator
from tuning_data.ranks import is_main_process
from tuning_data.store.rows import Rows
from tuning_data.stream.stream import Stream
from tuning_data.tasks.token_batches import TokenBatches, in_token_batches

logger = logging.getLogger(__name__)


def train_dataloader(serving: Serving, batch_size: int, replica: Replica | None, **options: Any) -> Any:
    config, token_batches = serving.pipeline.config, _token_batches(serving)
    if token_batches and token_batches.flatten and is_main_process():
        logger.warning(
            "With `packing`, each batch of `batch_tokens` is flattened into one long sequence, which is several "
            "times slower under sdpa and eager attention. Unless the model uses flash or flex attention, remove "
            "`packing`."
        )
    if isinstance(train := serving.train, Stream):
        return StreamLoader(train, train.start(token_batches), serving.collator, batch_size, replica, **options)
    assert train is not None
    dataset = serving.for_training(rows := _batched(serving, train))
    sampler = EpochSampler(rows.phase_sizes or [len(dataset)], config.seed, serving.epoch.fill_)
    if replica is None:
        return DataLoader(dataset, batch_size, sampler=sampler, collate_fn=serving.collator, **options)
    batches = BatchSampler(sampler, batch_size, options.pop("drop_last", False))
    own = BatchSamplerShard(batches, replica.count, replica.index) if replica.count > 1 else batches
    loader = DataLoaderShard(dataset, current_device(), batch_sampler=own, collate_fn=serving.collator, **options)
    loader._is_accelerate_prepared = True  # or `accelerator.prepare` would split it again
    return loader


def given_replica(rank: int | None, world_size: int | None) -> Replica | None:
    if rank is None and world_size is None:
        return None
    if not (isinstance(rank, Integral) and isinstance(world_size, Integral) and 0 <= int(rank) < int(world_size)):
        raise ConfigError(
            f"Give both `rank` and `world_size`, with 0 <= rank < world_size, not {show(rank)} and {show(world_size)}."
        )
    return Replica(int(rank), int(world_size))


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


def _token_batches(serving: Serving) -> TokenBatches | None:
    budget = serving.pipeline.config.batch_tokens
    return TokenBatches(budget, serving.packs_lines) if budget else None


def _batched(serving: Serving, rows: Rows) -> Rows:
    token_batches = _token_batches(serving)
    return in_token_batches(rows, token_batches) if token_batches else rows


class EpochSampler(Sampler):
    """An order that depends on the seed and the epoch alone. Without `set_epoch`, each pass is the next epoch.

    `sizes` are those of the phases, which no row leaves.
    """

    def __init__(self, sizes: Sequence[int], seed: int, on_epoch: Callable[[int], None]) -> None:
        self._sizes, self._seed, self._on_epoch = sizes, seed, on_epoch
        self._epoch = 0

    def __len__(self) -> int:
        return sum(self._sizes)

    def __iter__(self) -> Iterator[int]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        self._on_epoch(epoch)
        yield from shuffled_within(self._sizes, generator(self._seed, "epoch", epoch)).tolist()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
