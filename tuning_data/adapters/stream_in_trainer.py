"""A stream under a Trainer: the endless dataset, and the callback that keeps the position in checkpoints."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import torch
from msgspec.structs import replace
from transformers import TrainerCallback

from tuning_data.adapters.distributed import from_all_ranks, own_replica
from tuning_data.adapters.iterable_dataset import as_iterable_dataset, shares_of
from tuning_data.adapters.parallelism import parallelism_of
from tuning_data.adapters.settings import Settings
from tuning_data.adapters.stock_trainers import trainer_of
from tuning_data.stream.lane_rows import Row
from tuning_data.stream.lanes import Worker
from tuning_data.stream.position import Position
from tuning_data.stream.resuming import resumed
from tuning_data.stream.stream import Stream
from tuning_data.tasks.task import Task

logger = logging.getLogger(__name__)

STATE_KEY = "tuning_data_stream"
# Our value for `ignore_data_skip`. It is true, yet tells our setting from a user's `True` when arguments are reused.
_SEEKS_INSTEAD = 1
# Lanes' buffers are looked up at each checkpoint, and this often for one that another callback asks for later.
_UPDATE_EVERY_STEPS = 200


def endless_dataset(
    stream: Stream, start: Position, task: Task, settings: Settings, callbacks: list[Any], *, adds_seq_lengths: bool
) -> Any:
    """Pass after pass, so that no rank runs out. This adds to the settings and the callbacks.

    Accelerate splits the dataset by its mesh, and the DataLoader among its workers. The stream takes their word for it.
    """
    args = settings.args
    settings.set(args.accelerator_config, "dispatch_batches", False, "each rank reads its own share")
    settings.set(args, "dataloader_in_order", True, "resuming needs the batches in order")
    settings.reset("train_sampling_strategy", "a stream shuffles itself")
    settings.reset("data_seed", "a stream's order follows the recipe's `seed`")
    # GRPO and RLOO repeat each prompt across ranks, so every rank reads them all, and resumes by skipping.
    is_split = not trainer_of(task, args).generates
    batch_size = args.train_batch_size if is_split else 1
    rows = _EndlessRows(stream, start, batch_size, not task.serves_text, adds_seq_lengths, task.config.track)
    callbacks.append(StreamCallback(rows, resumes=args.ignore_data_skip is not True, seeks=is_split))
    if is_split:
        settings.set(
            args,
            "ignore_data_skip",
            args.ignore_data_skip or _SEEKS_INSTEAD,
            "the stream seeks to its saved position instead",
        )
    return as_iterable_dataset(rows, splittable=is_split)


@dataclass
class _EndlessRows:
    """A worker's rows from `start`. The callback sets that and the batch size when training begins."""

    stream: Stream
    start: Position
    batch_size: int
    arrays: bool
    adds_seq_lengths: bool
    adds_origins: bool
    # Some trainers look at the first row several times as they are built, and each look would cost a buffer.
    first_rows: dict[Worker, Row] | None = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_EndlessRows":
        return self  # the callback must reach every copy of the dataset

    def __call__(self, worker: Worker, _edition: int) -> Iterator[Row]:
        options = {"endless": True, "arrays": self.arrays, "adds_seq_lengths": self.adds_seq_lengths}
        batches = self.stream.batches(worker, self.start, self.batch_size, adds_origins=self.adds_origins, **options)
        first_rows = self.first_rows
        rows: Iterator[Row] = (row for batch in batches for row in batch.rows)
        if first_rows is not None:
            if worker in first_rows:
                rows = islice(rows, 1, None)
            else:
                first_rows[worker] = next(rows)
            yield copy.deepcopy(first_rows[worker])
        yield from rows


class StreamCallback(TrainerCallback):
    """Keeps the position in `trainer_state.json`, so that it moves with the checkpoint.

    Unless the stream `seeks`, the trainer skips rows to resume. The position then stays at the start, for its rules.
    """

    def __init__(self, rows: _EndlessRows, *, resumes: bool, seeks: bool) -> None:
        self._rows, self._resumes, self._seeks = rows, resumes, seeks
        self._beginning = self._position = rows.start
        self._stored: dict[str, Any] = {}
        self._replicas = 1
        self._batches = 0  # that each replica has had since training began

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        rows, loader = self._rows, getattr(train_dataloader, "base_dataloader", train_dataloader)
        rows.start, rows.first_rows = self._start(args, state), None
        if self._seeks:
            # After a resume, the state has the checkpoint's batch size. So ask the loader, if it is not wrapped.
            rows.batch_size = getattr(loader, "batch_size", None) or args.train_batch_size
            self._replicas = shares_of(getattr(loader, "dataset", None)) or own_replica().count
            rows.start.settle(self._replicas * max(args.dataloader_num_workers, 1), rows.batch_size)
            # Starting to iterate draws a seed. From the global generator, it would shift dropout after a resume.
            loader.generator = torch.Generator().manual_seed(args.seed)
        else:
            rows.start.settle(workers=1, batch_size=1)
        self._position, self._batches = copy.deepcopy(rows.start), 0
        self._stored = state.stateful_callbacks[STATE_KEY] = self._position.to_json()
        rows.stream.progress.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._seeks:
            return
        rows, position = self._rows, self._position
        self._batches += args.gradient_accumulation_steps
        loaded = self._batches // parallelism_of(args).sp_size  # Ulysses runs a group's batches one after another
        self._stored["served"] = position.served = rows.start.served + loaded * self._replicas * rows.batch_size
        may_save = control.should_save or control.should_evaluate or control.should_training_stop
        if may_save or state.global_step % _UPDATE_EVERY_STEPS == 0:
            own = list(rows.stream.progress.marks(position, position.turns(self._replicas, rows.batch_size)))
            position.note(chain.from_iterable(from_all_ranks(own)))
            self._stored.update(position.to_json())

    def _start(self, args: Any, state: Any) -> Position:
        stream, saved = self._rows.stream, state.stateful_callbacks.get(STATE_KEY)
        if state.global_step and self._resumes:
            if saved is None and not self._seeks:  # the first release stored none
                return replace(stream.start(edition=1), lanes=1)
            afresh = "Or set `ignore_data_skip: true` to read the stream from its start."
            return resumed(stream, saved, self._beginning, afresh)
        if state.global_step and args.process_index == 0:
            logger.warning("The stream is read from its start again, as `ignore_data_skip` is true.")
        return self._beginning.start_of(0)
