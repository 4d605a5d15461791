"""A stream in a plain Accelerate loop: a loader that keeps its own position."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tuning_data.adapters.distributed import current_device, from_all_ranks, rank_and_ranks
from tuning_data.errors import ConfigError
from tuning_data.store.block import IGNORE
from tuning_data.stream.lanes import Lane
from tuning_data.stream.position import EDITION, Hardware, LanePosition, Position
from tuning_data.stream.stream import Stream

Collator = Callable[[list[dict[str, Any]]], Any]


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
            self._position = self._start(epoch, self._position.edition)

    def state_dict(self) -> dict[str, Any]:
        position, (rank, ranks) = self._position, rank_and_ranks()
        position.hardware = self._hardware
        own = {index: lane for index, lane in position.lanes.items() if index % ranks == rank}
        for other, (lanes, worker) in enumerate(from_all_ranks((own, position.next_workers.get(rank, 0)))):
            position.lanes |= lanes
            position.next_workers[other] = worker
        return position.to_json()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = self._start().restored(state, "Or leave it unloaded, to read the stream from its start.")

    def __iter__(self) -> Iterator[Any]:
        position, (rank, ranks) = self._position, rank_and_ranks()
        position.hardware = self._hardware
        lanes = _LaneBatches(self._stream, self._collator, position, Lane(rank, ranks, position.epoch))
        options = {"generator": torch.Generator(), **self._options, "persistent_workers": False}
        batches = iter(DataLoader(lanes, batch_size=None, collate_fn=_unchanged, num_workers=self._workers, **options))
        device = current_device()
        while True:
            item = next(batches, None)
            if not any(from_all_ranks(item is not None)):
                break
            if item is not None:
                position.lanes[item.lane] = item.position
                position.next_workers[rank] = item.lane // ranks + 1
            yield send_to_device(self._filler() if item is None else item.batch, device)
        self._position = self._start(position.epoch + 1, position.edition)

    @property
    def _hardware(self) -> Hardware:
        """It is asked anew each time, as the process group may start after the loader is made."""
        return Hardware(rank_and_ranks()[1], self._workers, self._batch_size)

    def _start(self, epoch: int = 0, edition: int = EDITION) -> Position:
        return self._stream.start(self._hardware, epoch, edition)

    def _filler(self) -> Any:
        if self._collator is list:  # rows of text
            return []
        ids = [0, 0]
        batch = self._collator([dict.fromkeys(("input_ids", "labels", "chosen_ids", "rejected_ids"), ids)])
        if isinstance(batch, dict) and "labels" in batch:  # a count of one makes the loss 0, where a mean would be NaN
            batch |= {"labels": torch.full_like(batch["labels"], IGNORE), "num_items_in_batch": torch.tensor(1)}
        return batch


@dataclass
class _LaneBatch:
    """A batch, and where its lane is once it has been served."""

    batch: Any
    lane: int
    position: LanePosition


@dataclass
class _LaneBatches(IterableDataset):
    """Each worker makes whole batches from its own part of the rank's lane."""

    stream: Stream
    collator: Collator
    position: Position
    lane_of_rank: Lane

    def __iter__(self) -> Iterator[_LaneBatch]:
        worker = get_worker_info()
        lane = self.lane_of_rank.split(worker.id, worker.num_workers) if worker else self.lane_of_rank
        rows = self.stream.read(lane, self.position, endless=False, arrays=True)
        while batch := list(islice(rows, self.position.hardware.batch_size)):
            last = batch[-1]
            yield _LaneBatch(
                self.collator([row.columns for row in batch]), last.lane, LanePosition(last.buffer, last.served)
            )


def _unchanged(item: Any) -> Any:
    return item
