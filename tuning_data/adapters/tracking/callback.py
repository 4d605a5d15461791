"""When a trainer's batches are followed, its losses logged, and its steps written down."""

import logging
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from tuning_data.adapters.distributed import from_all_ranks, own_replica
from tuning_data.adapters.serving import Serving
from tuning_data.adapters.stock_trainers import trainer_of
from tuning_data.adapters.tracking.contents import Contents, layout_of
from tuning_data.adapters.tracking.decoding import decoder_of
from tuning_data.adapters.tracking.losses import DatasetLosses
from tuning_data.adapters.tracking.parcels import follow_batches
from tuning_data.adapters.tracking.prompts import PromptFinder, is_repeat
from tuning_data.adapters.tracking.step_hook import StepHook
from tuning_data.adapters.trainer_frames import trainer_frames
from tuning_data.store.track_folder import FOLDER, Held, StepWriter, forget_after, note_start

logger = logging.getLogger(__name__)

_NOT_FOLLOWED = (
    "`track` has no effect, as the batches do not come straight from Accelerate's loader. "
    "That is so under sequence parallelism (Ulysses), on XLA, and with a loader of your own."
)
_NO_ORIGINS = (
    "`track` cannot tell which file and line a row is from: a `tokenized_path` of version 1 does not store that, and "
    "nor does a dataset that is not from `trainer_kwargs`. Such a folder can be made again with `rebuild: true`."
)


def tracking_callbacks(serving: Serving, args: Any) -> list[TrainerCallback]:
    if serving.train is None:
        return []
    if serving.pipeline.config.track:
        return [TrackCallback(serving, args)]
    return [_UntrackedCallback()] if Path(args.output_dir, FOLDER).exists() else []


class _UntrackedCallback(TrainerCallback):
    """For a run without `track` in the folder of one with it, whose record must not pass for this run's."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.local_process_index == 0:
            forget_after(Path(args.output_dir), state.global_step)
            if Path(args.output_dir, FOLDER).exists():
                note_start(Path(args.output_dir), state.global_step)


class TrackCallback(TrainerCallback):
    """The model has our hook only from a step's beginning to its end, so no evaluation, trial or saving meets it."""

    def __init__(self, serving: Serving, args: Any) -> None:
        self._stock = trainer_of(serving.task, args)
        self._layout = layout_of(serving.task, generates=self._stock.generates)
        self._tokenizer, self._is_main = serving.pipeline.tokenizer, args.process_index == 0
        self._paths = [path for entry in serving.pipeline.training for path in entry.paths]
        # A folder of version 1 does not say which dataset a row is from, unless it has only one.
        names = list(serving.report.datasets) if serving.pipeline.config.tokenized_path else []
        self._only_dataset = names[0] if len(names) == 1 else None
        self._warned: set[str] = set()
        self._trainer: Any = None  # while it trains
        self._hook: Any = None
        self._losses: DatasetLosses | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any = None, **_: Any) -> None:
        self._unhook()
        self._trainer = trainer = next(trainer_frames())["self"]
        # Reporters come before the callbacks that a trainer is given, and would miss what we add to an entry.
        trainer.callback_handler.callbacks.sort(key=lambda callback: callback is not self)
        self._inbox = follow_batches(train_dataloader, self._layout, args.gradient_accumulation_steps)
        has_token_losses = self._stock.scores == "tokens"
        self._losses = DatasetLosses(trainer, self._only_dataset, self._warn) if has_token_losses else None
        self._prompts = PromptFinder(trainer) if self._stock.generates else None

        folder, replica = Path(args.output_dir).absolute(), own_replica()
        if args.local_process_index == 0:
            forget_after(folder, state.global_step)
        from_all_ranks(None)  # no rank writes before every node has cleared up
        if args.local_process_index == 0:
            note_start(folder, state.global_step, replica.count, decoder_of(self._tokenizer), self._paths)
        leads_its_replica = args.process_index % max(args.world_size // replica.count, 1) == 0
        self._writer = StepWriter(folder, state.global_step, replica.index) if leads_its_replica else None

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
        if self._writer and held:
            self._writer.write(state.global_step, held, is_exact=is_exact)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self._losses and logs.keys() >= {"loss", "learning_rate"}:  # the trainer's own entry, which every rank makes
            losses = self._losses.take()
            logs.update(losses)
            state.log_history[-1].update(losses)  # which is a copy

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._unhook()
        self._trainer = self._losses = self._inbox = None

    def _note(self, inputs: dict[str, Any], output: Any) -> None:
        """Once for each batch: at its forward pass or, if none was seen, at its end."""
        if len(self._held) == self._finished < len(self._batches):
            contents = self._batches[self._finished]
            self._held.append(self._prompts.held_by(inputs, contents) if self._prompts else contents.held)
            if self._losses:
                self._losses.note(contents, output)

    def _unhook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None

    def _warn(self, warning: str) -> None:
        if warning not in self._warned and self._is_main:
            logger.warning("%s", warning)
        self._warned.add(warning)
