"""When a trainer's batches are followed, its losses logged, and its steps written down."""

import logging
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tuning_data.adapters.serving import Serving
from tuning_data.adapters.stock_trainers import trainer_of
from tuning_data.adapters.tracking.contents import Contents, layout_of
from tuning_data.adapters.tracking.losses import DatasetLosses
from tuning_data.adapters.tracking.parcels import follow_batches
from tuning_data.adapters.tracking.prompts import PromptFinder, is_repeat
from tuning_data.adapters.tracking.starts import Recorder, UntrackedCallback
from tuning_data.adapters.tracking.step_hook import StepHook
from tuning_data.adapters.trainer_frames import trainer_frames
from tuning_data.store.origin_column import ORIGINS
from tuning_data.store.track_folder import FOLDER, Held

logger = logging.getLogger(__name__)

_NOT_FOLLOWED = (
    "`track` has no effect, as the batches do not come straight from Accelerate's loader. That happens under "
    "sequence parallelism (Ulysses), on XLA, and with a loader of your own, whose collator must ignore the column "
    f"`{ORIGINS.name}`."
)
_NO_ORIGINS = (
    "`track` cannot tell which file and line a row is from: a `tokenized_path` of version 1 does not store that, and "
    "nor does a dataset that is not from `trainer_kwargs`. Such a folder can be made again with `rebuild: true`."
)


def tracking_callbacks(serving: Serving, args: Any) -> list[TrainerCallback]:
    if serving.train is None:
        return []
    if serving.pipeline.config.track:
        return [tracking := TrackCallback(serving, args), tracking.gathering]
    return [UntrackedCallback()] if Path(args.output_dir, FOLDER).exists() else []


class _GatheringCallback(TrainerCallback):
    """Gathers the ranks' losses once an entry is due. It comes last, so the other callbacks have said if one is.

    `on_log` would not do, as some trainers log on one rank only.
    """

    def __init__(self) -> None:
        self.losses: DatasetLosses | None = None
        self.entry: dict[str, float] = {}
        self._gathered_at: int | None = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.entry, self._gathered_at = {}, None

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.losses and control.should_log:
            self.entry, self._gathered_at = self.losses.take(), state.global_step

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._gathered_at != state.global_step:  # or `should_log` may be left over, on a rank that did not log
            self.on_step_end(args, state, control)


class TrackCallback(TrainerCallback):
    """The model has our hook only from a step's beginning to its end, so no evaluation, trial or saving meets it."""

    def __init__(self, serving: Serving, args: Any) -> None:
        self._stock = trainer_of(serving.task, args)
        self._layout = layout_of(serving.task, generates=self._stock.generates)
        self._recorder, self._is_main = Recorder(serving.pipeline), args.process_index == 0
        self.gathering = _GatheringCallback()
        # A folder of version 1 does not say which dataset a row is from, unless it has only one.
        names = list(serving.report.datasets) if serving.pipeline.config.tokenized_path else []
        self._only_dataset = names[0] if len(names) == 1 else None
        self._warned: set[str] = set()
        self._trainer: Any = None  # while it trains
        self._hook: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self._unhook()
        self._trainer = trainer = next(trainer_frames())["self"]
        # Reporters come before the callbacks that a trainer is given, and would miss what we add to an entry.
        handler = trainer.callback_handler
        others = [each for each in handler.callbacks if each is not self and each is not self.gathering]
        handler.callbacks = [self, *others, self.gathering]
        self._inbox = follow_batches(train_dataloader, self._layout, args.gradient_accumulation_steps)
        has_token_losses = self._stock.scores == "tokens"
        self.gathering.losses = DatasetLosses(trainer, self._only_dataset, self._warn) if has_token_losses else None
        self._prompts = PromptFinder(trainer) if self._stock.generates else None
        self._recorder.begin(args, state)
        if self._inbox is None:
            self._warn(_NOT_FOLLOWED)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """The trainer has just fetched this step's batches. Any before those were skipped, to resume."""
        count, inbox = self._trainer.current_gradient_accumulation_steps, self._inbox
        self._batches: list[Contents] = list(inbox)[-count:] if inbox and len(inbox) >= count else []
        self._held: list[list[Held] | None] = []  # for each batch that has been run
        self._finished = 0
        if inbox and self._batches:
            inbox.clear()
            self._hook = self._trainer.model_wrapped.register_forward_hook(StepHook(self._note), with_kwargs=True)
        else:
            self._warn(_NOT_FOLLOWED)

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._note({}, None)
        self._finished += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._note({}, None)
        self._unhook()
        held = [each for own in self._held for each in own or ()]
        if not (is_exact := None not in self._held):
            firsts = zip(self._batches, [None, *self._batches])
            held = [each for own, before in firsts if not (before and is_repeat(own, before)) for each in own.held]
        if not all(each.origins[0].path for each in held):
            self._warn(_NO_ORIGINS)
        self._recorder.record(state, held, is_exact=is_exact)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        entry, self.gathering.entry = self.gathering.entry, {}
        if entry:
            logs.update(entry)
            state.log_history[-1].update(entry)  # which is a copy

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._unhook()
        self._trainer = self.gathering.losses = self._inbox = None

    def _note(self, inputs: dict[str, Any], output: Any) -> None:
        """Once for each batch: at its first forward pass or, if none was seen, at its end."""
        if len(self._held) == self._finished < len(self._batches):
            contents = self._batches[self._finished]
            self._held.append(self._prompts.held_by(inputs, contents) if self._prompts else contents.held)
            if self.gathering.losses:
                self.gathering.losses.note(contents, inputs.get("labels"), output)
        elif output is not None and self.gathering.losses:
            self._warn(
                "The trainer runs the model more than once on a batch. `loss/<dataset>` comes from the first pass."
            )

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def _warn(self, warning: str) -> None:
        if warning not in self._warned and self._is_main:
            logger.warning("%s", warning)
        self._warned.add(warning)
