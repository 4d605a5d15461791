"""Seeing to it that the `phases` reach the model, and one after another."""

import logging
from collections.abc import Sequence
from itertools import chain, islice
from math import ceil
from typing import Any

import numpy as np
from transformers import TrainerCallback

from tuning_data.adapters.lazy_dataset import TextDataset
from tuning_data.adapters.settings import Settings
from tuning_data.adapters.stream_in_trainer import STATE_KEY
from tuning_data.errors import ConfigError
from tuning_data.stream.position import Position, decoded
from tuning_data.stream.stream import Stream

logger = logging.getLogger(__name__)

_REASON = "the `phases` must stay in order"
_ROWS_CHECKED = 4096
_STEPS_KEY = "tuning_data_phase_steps"


def set_for_phases(settings: Settings, *, generates: bool, streams: bool) -> None:
    args = settings.args
    if generates:
        settings.set(args, "shuffle_dataset", False, _REASON)
    elif not streams:
        settings.set(args, "train_sampling_strategy", "sequential", _REASON)
    settings.set(args, "dataloader_in_order", True, _REASON)


class _UnshuffledText(TextDataset):
    def shuffle(self, *args: Any, **options: Any) -> "_UnshuffledText":
        return self


def never_shuffled(dataset: Any) -> Any:
    """`KTOTrainer` shuffles its dataset whatever its arguments say. Each phase is in a random order already."""
    if not isinstance(dataset, TextDataset):
        raise ConfigError(
            "In stage kto, `phases` need a `cache_dir` that can be written to. Set it to a writable folder."
        )
    dataset.__class__ = _UnshuffledText
    return dataset


class OrderCheck(TrainerCallback):
    """Looks at the sampler and the steps that the trainer has ended up with. `sizes` are the phases' rows."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        batches = getattr(train_dataloader, "batch_sampler", None)
        batches = getattr(batches, "batch_sampler", batches)  # before Accelerate deals them out to the ranks
        if batches is None:
            logger.warning("The trainer's dataloader shows no sampler, so the order of the `phases` is not checked.")
            return
        rows = list(dict.fromkeys(islice(chain.from_iterable(batches), _ROWS_CHECKED)))  # GRPO repeats each
        if rows != sorted(rows):
            raise ConfigError(
                f"The trainer's {type(getattr(batches, 'sampler', batches)).__name__} would reorder the `phases`. "
                "Leave `train_sampling_strategy` and `shuffle_dataset` as `trainer_kwargs` has set them."
            )
        steps = len(train_dataloader) / args.gradient_accumulation_steps
        _refuse_other_steps(args, state, ceil(steps))
        if state.max_steps % ceil(steps) and args.process_index == 0:
            ends = np.cumsum(self._sizes) * steps / sum(self._sizes)
            logger.warning(
                "Training stops after %s steps, in the middle of the `phases`. They end at about the steps %s, and "
                "then begin again.",
                state.max_steps,
                ", ".join(str(ceil(end)) for end in ends),
            )


def _refuse_other_steps(args: Any, state: Any, steps: int) -> None:
    """A trainer resumes by skipping so many steps, whatever their size."""
    saved = state.stateful_callbacks.get(_STEPS_KEY, steps)
    if state.global_step and args.ignore_data_skip:
        logger.warning("The `phases` begin again from the first, as `ignore_data_skip` is true.")
    elif state.global_step and saved != steps:
        raise ConfigError(
            f"The checkpoint's `phases` took {saved} steps and would now take {steps}, so training would resume in "
            "the wrong place. Resume with the same data and the same global batch size (batch size times ranks times "
            "accumulation steps). To begin these phases from the first, set `ignore_data_skip: true`."
        )
    state.stateful_callbacks[_STEPS_KEY] = steps


class ReachCheck(TrainerCallback):
    """How many steps the phases of a stream take is known only afterwards, from its position."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        marks = decoded(state.stateful_callbacks[STATE_KEY], Position, "").marks.values()
        if marks and not any(map(self._stream.buffers.has_served_last_phase, marks)) and args.process_index == 0:
            logger.warning("Training ended before the last of the `phases`. Raise `max_steps`, or lower their `size`s.")
