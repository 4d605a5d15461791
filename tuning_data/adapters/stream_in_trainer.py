"""A stream under a Trainer: the endless dataset, and the callback that keeps the position in checkpoints."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import TrainerCallback

from tuning_data.adapters.distributed import from_all_ranks
from tuning_data.adapters.iterable_dataset import as_iterable_dataset
from tuning_data.adapters.settings import Settings
from tuning_data.adapters.stock_trainers import trainer_of
from tuning_data.stream.lanes import Lane
from tuning_data.stream.position import Hardware, LanePosition, Position
from tuning_data.stream.stream import Stream
from tuning_data.tasks.task import Task

logger = logging.getLogger(__name__)

STATE_KEY = "tuning_data_stream"
# Our value for `ignore_data_skip`. It is true, yet tells our setting from a user's `True` when arguments are reused.
_SEEKS_INSTEAD = 1
# Lanes' buffers are looked up at each checkpoint, and this often for one that another callback asks for later.
_UPDATE_EVERY_STEPS = 200


def endless_dataset(
    stream: Stream, task: Task, settings: Settings, callbacks: list[Any], *, adds_seq_lengths: bool
) -> Any:
    """Pass after pass, so that no rank runs out. This adds to the settings and the callbacks."""
    args = settings.args
    settings.set(args.accelerator_config, "dispatch_batches", False, "each rank reads its own share")
    settings.set(args, "dataloader_in_order", True, "resuming counts on it")
    settings.reset("train_sampling_strategy", "a stream shuffles itself")
    settings.reset("data_seed", "a stream's order follows the recipe's `seed`")
    # GRPO and RLOO repeat each prompt across ranks, so every rank reads them all, and resumes by skipping.
    is_split = not trainer_of(task, args).generates
    start = stream.start(Hardware(args.world_size, args.dataloader_num_workers, args.train_batch_size))
    reader = _EndlessReader(stream, start, is_split, not task.serves_text, adds_seq_lengths)
    if is_split:
        callbacks.append(StreamCallback(reader, resumes=args.ignore_data_skip is not True))
        settings.set(args, "ignore_data_skip", args.ignore_data_skip or _SEEKS_INSTEAD, "the stream seeks instead")
    return as_iterable_dataset(reader, splittable=is_split)


@dataclass
class _EndlessReader:
    """Reads a lane from `start`, which the callback sets when training begins."""

    stream: Stream
    start: Position
    is_split: bool
    arrays: bool
    adds_seq_lengths: bool

    def __deepcopy__(self, memo: dict[int, Any]) -> "_EndlessReader":
        return self  # the callback must reach every copy of the dataset

    def __call__(self, lane: Lane) -> Iterator[dict[str, Any]]:
        stream, start, hardware = self.stream, self.start, self.start.hardware
        if self.is_split and lane.count == 1 < hardware.ranks * hardware.lanes_per_rank:
            # The dataset was not split, so a trainer is only looking at its first row.
            stream, start = replace(stream, buffers=stream.buffers.with_size(1)), stream.start(Hardware())
        rows = stream.read(lane, start, endless=True, arrays=self.arrays, adds_seq_lengths=self.adds_seq_lengths)
        return (row.columns for row in rows)


class StreamCallback(TrainerCallback):
    """Keeps the position in `trainer_state.json`, so that it moves with the checkpoint."""

    def __init__(self, reader: _EndlessReader, *, resumes: bool) -> None:
        self._reader, self._resumes = reader, resumes
        self._position = reader.start
        self._stored: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        reader, batch_size = self._reader, state.train_batch_size or args.train_batch_size
        reader.start = reader.stream.start(Hardware(args.world_size, args.dataloader_num_workers, batch_size))
        if state.global_step and self._resumes:
            afresh = "Or set `ignore_data_skip: true` to read the stream from its start."
            reader.start = reader.start.restored(state.stateful_callbacks.get(STATE_KEY), afresh)
        elif state.global_step and args.process_index == 0:
            logger.warning("The stream is read from its start again, as `ignore_data_skip` is true.")
        self._position = copy.deepcopy(reader.start)
        self._stored = state.stateful_callbacks[STATE_KEY] = self._position.to_json()
        reader.stream.progress.clear()
        # Starting to iterate draws a seed. From the global generator, it would shift dropout after a resume.
        loader = getattr(train_dataloader, "base_dataloader", train_dataloader)
        loader.generator = torch.Generator().manual_seed(args.seed)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.batches += args.gradient_accumulation_steps
        self._stored["batches"] = self._position.batches
        may_save = control.should_save or control.should_evaluate or control.should_training_stop
        if may_save or state.global_step % _UPDATE_EVERY_STEPS == 0:
            for lanes in from_all_ranks(self._own_lanes()):
                self._position.lanes |= lanes
            self._stored.update(self._position.to_json())

    def _own_lanes(self) -> dict[int, LanePosition]:
        progress = self._reader.stream.progress
        served = {lane: self._position.of_lane(lane).rows for lane in progress.lanes()}
        return {
            lane.index: LanePosition(buffer, rows)
            for lane, rows in served.items()
            if (buffer := progress.buffer_holding(lane, rows))
        }
