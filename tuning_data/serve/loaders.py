"""Dataloaders for a plain Accelerate loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, Sampler, get_worker_info

from tuning_data.errors import ConfigError
from tuning_data.plan.sample import generator
from tuning_data.serve.lanes import Lane
from tuning_data.serve.resume import LanePosition, Layout, Position, from_all_ranks
from tuning_data.serve.stream import Stream
from tuning_data.store.block import IGNORE

Collator = Callable[[list[dict[str, Any]]], Any]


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


class StreamLoader:
    """This rank's batches of one pass, on its device. It is split already, and `accelerator.prepare` passes it on.

    A rank that runs out before another gets batches that carry no loss. `accelerator.register_for_checkpointing`
    saves and restores its position; every rank must take part in both.
    """

    def __init__(
        self, stream: Stream, collator: Collator, batch_size: int, num_workers: int = 0, **options: Any
    ) -> None:
        self._stream, self._collator, self._options = stream, collator, options
        self._batch_size, self._workers = batch_size, num_workers
        self._position = self._start()
        if options.keys() & {"drop_last", "shuffle", "sampler"}:
            raise ConfigError(
                "A stream shuffles itself and evens out its ranks. Remove `drop_last`, `shuffle` and `sampler`."
            )

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position.epoch:
            self._position = self._start(epoch)

    def state_dict(self) -> dict[str, Any]:
        position, (rank, ranks) = self._position, _rank_and_ranks()
        position.layout = self._start().layout
        own = {index: lane for index, lane in position.lanes.items() if index % ranks == rank}
        for other, (lanes, worker) in enumerate(from_all_ranks((own, position.next_workers.get(rank, 0)))):
            position.lanes |= lanes
            position.next_workers[other] = worker
        return position.to_json()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = self._start().restored(state, "Or leave it unloaded, to read the stream from its start.")

    def __iter__(self) -> Iterator[Any]:
        position, (rank, ranks) = self._position, _rank_and_ranks()
        lanes = _LaneBatches(self._stream, self._collator, self._batch_size, position, rank, ranks)
        options = {"generator": torch.Generator(), **self._options, "persistent_workers": False}
        batches = iter(DataLoader(lanes, batch_size=None, collate_fn=_unchanged, num_workers=self._workers, **options))
        device = PartialState().device if PartialState._shared_state else torch.device("cpu")
        while True:
            item = next(batches, None)
            if not any(from_all_ranks(item is not None)):
                break
            if item is not None:
                position.lanes[item.lane] = item.position
                position.next_workers[rank] = item.lane // ranks + 1
            yield send_to_device(self._filler() if item is None else item.batch, device)
        self._position = self._start(position.epoch + 1)

    def _start(self, epoch: int = 0) -> Position:
        position = Position.start(self._stream, Layout(_rank_and_ranks()[1], self._workers, self._batch_size))
        position.epoch = epoch
        return position

    def _filler(self) -> Any:
        if self._collator is list:  # rows of text
            return []
        ids = [0, 0]
        batch = self._collator([dict.fromkeys(("input_ids", "labels", "chosen_ids", "rejected_ids"), ids)])
        if isinstance(batch, dict) and "labels" in batch:  # a count of one makes the loss 0, where a mean would be NaN
            batch |= {"labels": torch.full_like(batch["labels"], IGNORE), "num_items_in_batch": torch.tensor(1)}
        return batch


@dataclass
class _Item:
    batch: Any
    lane: int
    position: LanePosition


class _LaneBatches(IterableDataset):
    def __init__(
        self, stream: Stream, collator: Collator, batch_size: int, position: Position, rank: int, ranks: int
    ) -> None:
        self._stream, self._collator, self._batch_size = stream, collator, batch_size
        self._position, self._rank, self._ranks = position, rank, ranks

    def __iter__(self) -> Iterator[_Item]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        worker = (worker + self._position.next_workers.get(self._rank, 0)) % workers
        lane = Lane(self._rank + self._ranks * worker, self._ranks * workers, self._position.epoch)
        start = self._position.lanes.get(lane.index, LanePosition())
        rows, given = self._stream.rows(lane, start.mark, start.rows, endless=False, arrays=True), start.rows
        while batch := list(islice(rows, self._batch_size)):
            given += len(batch)
            yield _Item(self._collator([row for row, _ in batch]), lane.index, LanePosition(batch[-1][1], given))


def _rank_and_ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _unchanged(item: Any) -> Any:
    return item
