"""A stream in a plain Accelerate loop: a loader that keeps its own position."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from msgspec.structs import replace
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tuning_data.adapters.distributed import Replica, current_device, from_all_ranks, own_replica
from tuning_data.errors import ConfigError, show
from tuning_data.store.block import IGNORE
from tuning_data.stream.lanes import Worker
from tuning_data.stream.position import Mark, Position
from tuning_data.stream.resuming import resumed
from tuning_data.stream.stream import Stream

Collator = Callable[[list[dict[str, Any]]], Any]


class StreamLoader:
    """This replica's batches of one pass, on its device. It is split already, and `accelerator.prepare` passes it on.

    A replica that runs out before another gets batches that carry no loss. `accelerator.register_for_checkpointing`
    saves and restores its position. Every rank must take part in iterating, saving and loading.
    """

    def __init__(
        self,
        stream: Stream,
        start: Position,
        collator: Collator,
        batch_size: int,
        replica: Replica | None,
        num_workers: int = 0,
        **options: Any,
    ) -> None:
        self._stream, self._collator, self._options = stream, collator, options
        self._batch_size, self._given_replica, self._workers = batch_size, replica, num_workers
        self._start, self._position = start, start.start_of(0)
        if options.keys() & {"drop_last", "shuffle", "sampler"}:
            raise ConfigError(
                "A stream shuffles itself and gives every rank the same number of batches. Remove `drop_last`, "
                "`shuffle` and `sampler`."
            )
        if not (isinstance(batch_size, Integral) and batch_size > 0):
            raise ConfigError(f"The batch size must be a whole number above 0, not {show(batch_size)}.")

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._position.epoch:
            self._position = self._position.start_of(epoch)

    def state_dict(self) -> dict[str, Any]:
        for marks in self._from_all_replicas(self._position.marks):
            self._position.note(marks.items())
        return self._position.to_json()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        afresh = "Or do not load this state, to read the stream from its start."
        self._position = resumed(self._stream, state, self._start, afresh)

    def __iter__(self) -> Iterator[Any]:
        position, replica, device = self._position, self._replica, current_device()
        turns = position.settle(replica.count * max(self._workers, 1), self._batch_size)
        start, slots_in_step = position.served, replica.count * self._batch_size
        # Only a replica whose lanes are its own may get ahead: the marks of shared ones could not say so.
        may_get_ahead = turns.are_apart(replica.count, start, self._batch_size)
        batches = self._own_batches(replace(position, marks=dict(position.marks)), replica)
        own = next(batches, None)
        while (step := self._earliest_step(own)) is not None:
            position.served = start + (step + 1) * slots_in_step
            if own is not None and (own.step == step or may_get_ahead):
                position.note(own.marks.items())
                yield send_to_device(own.batch, device)
                own = next(batches, None)
            else:
                yield send_to_device(self._filler(), device)
        self._position = position.start_of(position.epoch + 1)

    @property
    def _replica(self) -> Replica:
        """It is asked anew each time, as the accelerator may be made after the loader."""
        return self._given_replica or own_replica()

    def _from_all_replicas(self, value: Any) -> list[Any]:
        return from_all_ranks(value) if self._replica.count > 1 else [value]

    def _earliest_step(self, own: "_StepBatch | None") -> int | None:
        """Among the next batches of all replicas. None once none has any."""
        steps = self._from_all_replicas(None if own is None else own.step)
        return min((step for step in steps if step is not None), default=None)

    def _own_batches(self, start: Position, replica: Replica) -> Iterator["_StepBatch"]:
        dataset = _StepBatches(self._stream, self._collator, start, replica, self._batch_size)
        options = {"generator": torch.Generator(), **self._options, "persistent_workers": False, "in_order": True}
        return filter(None, DataLoader(dataset, None, collate_fn=_unchanged, num_workers=self._workers, **options))

    def _filler(self) -> Any:
        if self._collator is list:  # rows of text
            return []
        ids = [0, 0]
        batch = self._collator([dict.fromkeys(("input_ids", "labels", "chosen_ids", "rejected_ids"), ids)])
        if isinstance(batch, dict) and "labels" in batch:  # a count of one makes the loss 0, where a mean would be NaN
            batch |= {"labels": torch.full_like(batch["labels"], IGNORE), "num_items_in_batch": torch.tensor(1)}
        return batch


class _StepBatch(NamedTuple):
    """A replica's batch in one step, counted from where this pass was taken up; and where its lanes are after it."""

    step: int
    batch: Any
    marks: dict[int, Mark]


@dataclass
class _StepBatches(IterableDataset):
    """Where a worker's slots are all empty, it gives None, so that the DataLoader's workers stay in step."""

    stream: Stream
    collator: Collator
    start: Position
    replica: Replica
    batch_size: int

    def __iter__(self) -> Iterator[_StepBatch | None]:
        info = get_worker_info()
        index, workers = (info.id, info.num_workers) if info else (0, 1)
        worker = Worker(*self.replica, self.start.epoch).split(index, workers)
        batches = self.stream.batches(worker, self.start, self.batch_size, endless=False, arrays=True)
        for step, batch in zip(count(index, workers), batches):
            yield _StepBatch(step, self.collator(batch.rows), batch.marks) if batch.rows else None


def _unchanged(item: Any) -> Any:
    return item
