"""Seeing to it that the `phases` reach the model, and one after another."""

import logging
from collections.abc import Sequence
from itertools import chain, islice
from math import ceil
from typing import Any

import numpy as np
from transformers import TrainerCallback

from tuning_data.adapters.lazy_dataset import TextDataset
from tuning_data.adapters.serving import Serving
from tuning_data.adapters.settings import Settings
from tuning_data.errors import ConfigError

logger = logging.getLogger(__name__)

_REASON = "the `phases` must stay in order"
_ROWS_CHECKED = 4096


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
        raise ConfigError("In stage kto, `phases` need a `cache_dir` that can be written to. Choose another.")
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
        if state.max_steps < steps and args.process_index == 0:
            ends = np.cumsum(self._sizes) * steps / sum(self._sizes)
            logger.warning(
                "Training stops after %s steps, before the `phases` are over: they end at about the steps %s.",
                state.max_steps,
                ", ".join(str(ceil(end)) for end in ends),
            )


class ReachCheck(TrainerCallback):
    """How many steps the phases of a stream take is known only afterwards."""

    def __init__(self, serving: Serving) -> None:
        self._serving = serving

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        phases = self._serving.report.phases
        if phases and not (phases[-1].served or phases[-1].note) and args.process_index == 0:
            logger.warning("Training ended before the last of the `phases`. Raise `max_steps`, or lower their `size`s.")
