"""A stream's position as it is stored, and the callback that keeps it in a Trainer's checkpoints."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec
import torch
from transformers import TrainerCallback

from tuning_data.errors import ConfigError, DataError
from tuning_data.serve.lanes import Count, Lane, Mark
from tuning_data.serve.stream import Stream

STATE_VERSION = 1
STATE_KEY = "tuning_data_stream"
# Our value for `ignore_data_skip`. It is true, yet tells our setting from a user's `True` when arguments are reused.
SEEKS_INSTEAD = 1

# An older mark is as right as a newer one, only slower to resume from. This bounds how much older it can be.
_MARK_EVERY_STEPS = 200


class Layout(msgspec.Struct):
    ranks: int
    workers: int
    batch_size: int


class LanePosition(msgspec.Struct):
    mark: Mark = msgspec.field(default_factory=Mark)
    rows: Count = 0


class Position(msgspec.Struct):
    version: int
    recipe: str
    layout: Layout
    epoch: Count = 0
    batches: Count = 0
    lanes: dict[int, LanePosition] = {}
    next_workers: dict[int, Count] = {}  # by rank
    encoding: str = ""  # optional, as the first release did not store it

    @classmethod
    def start(cls, stream: Stream, layout: Layout) -> "Position":
        return cls(STATE_VERSION, stream.fingerprint, layout, encoding=stream.encoding)

    def restored(self, saved: Any, afresh: str) -> "Position":
        """`saved`, if it suits this run. `afresh` tells the user how to go on without it."""
        version = saved.get("version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version != STATE_VERSION:
            raise DataError(
                f"The stream's position has format version {version}, and this release reads {STATE_VERSION}. "
                "Upgrade tuning-data."
            )
        try:
            position = msgspec.json.decode(msgspec.json.encode(saved), type=Position)  # all of it must be JSON
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"The checkpoint holds no usable position of the stream ({error}). {afresh}") from None
        if position.layout != self.layout:
            was = position.layout
            raise ConfigError(
                f"The stream was saved with {was.ranks} ranks, {was.workers} DataLoader workers and a batch size of "
                f"{was.batch_size}, and each has its own share of the rows. Resume with those numbers. {afresh}"
            )
        if position.recipe != self.recipe:
            raise ConfigError(
                f"The stream was saved with other `data` options or files. Resume with the same. {afresh}"
            )
        if position.encoding not in ("", self.encoding):
            raise ConfigError(
                "The stream was saved with another tokenizer or chat template, or other arguments to its handlers. "
                f"Resume with the same. {afresh}"
            )
        return position

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self, str_keys=True)


def from_all_ranks(value: Any) -> list[Any]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [value]
    gathered = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(gathered, value)
    return gathered


class EndlessReader:
    """Pass after pass, so that no rank runs out. A DataLoader takes batches from its workers in turn."""

    def __init__(self, stream: Stream, layout: Layout, *, arrays: bool, is_split: bool) -> None:
        self.stream, self.start = stream, Position.start(stream, layout)
        self._workers = max(layout.workers, 1)
        self._arrays = arrays
        self._expects_lanes = is_split and layout.ranks * self._workers > 1

    def __deepcopy__(self, memo: dict[int, Any]) -> "EndlessReader":
        return self  # the callback must reach every copy of the dataset

    def read(self, lane: Lane) -> Iterator[dict[str, Any]]:
        stream, start = self.stream, self.start
        if self._expects_lanes and lane.count == 1:  # a trainer is looking at the first row
            stream, start = replace(stream, source=stream.source.with_buffer(1)), Position.start(stream, start.layout)
        elif lane.count % self._workers == 0:  # after a restart the first worker is asked first, whosever turn it is
            ranks = lane.count // self._workers
            lane = lane._replace(index=(lane.index + start.batches * ranks) % lane.count)
        mark = start.lanes.get(lane.index, LanePosition()).mark
        return (
            row
            for row, _ in stream.rows(
                lane, mark, self.rows_given(lane, start.batches), endless=True, arrays=self._arrays
            )
        )

    def rows_given(self, lane: Lane, batches: int) -> int:
        worker = lane.index // max(lane.count // self._workers, 1)
        return len(range(worker, batches, self._workers)) * self.start.layout.batch_size


class StreamCallback(TrainerCallback):
    """Keeps the position in `trainer_state.json`, so that it moves with the checkpoint."""

    def __init__(self, reader: EndlessReader, *, resumes: bool) -> None:
        self._reader, self._resumes = reader, resumes
        self._position = reader.start
        self._stored: dict[str, Any] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        reader = self._reader
        layout = Layout(args.world_size, args.dataloader_num_workers, state.train_batch_size or args.train_batch_size)
        reader.start = Position.start(reader.stream, layout)
        if state.global_step and self._resumes:
            afresh = "Or set `ignore_data_skip: true` to read the stream from its start."
            reader.start = reader.start.restored(state.stateful_callbacks.get(STATE_KEY), afresh)
        self._position = copy.deepcopy(reader.start)
        self._stored = state.stateful_callbacks[STATE_KEY] = self._position.to_json()
        reader.stream.journal.clear()
        # Starting to iterate draws a seed. From the global generator, it would shift dropout after a resume.
        loader = getattr(train_dataloader, "base_dataloader", train_dataloader)
        loader.generator = torch.Generator().manual_seed(args.seed)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._position.batches += args.gradient_accumulation_steps
        self._stored["batches"] = self._position.batches
        if (
            control.should_save
            or control.should_evaluate
            or control.should_training_stop
            or state.global_step % _MARK_EVERY_STEPS == 0
        ):
            for marks in from_all_ranks(self._own_marks()):
                self._position.lanes |= marks
            self._stored.update(self._position.to_json())

    def _own_marks(self) -> dict[int, LanePosition]:
        reader, journal = self._reader, self._reader.stream.journal
        given = {lane: reader.rows_given(lane, self._position.batches) for lane in journal.lanes()}
        return {
            lane.index: LanePosition(mark, rows)
            for lane, rows in given.items()
            if (mark := journal.mark_before(lane, rows))
        }
