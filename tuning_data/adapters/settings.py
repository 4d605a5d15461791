"""The settings without which stock trainers go silently wrong. `docs/training.md` gives the reason for each."""

import dataclasses
import logging
from typing import Any

from tuning_data.adapters.models import keep_4bit_weights_trainable, unwrapped
from tuning_data.adapters.stock_trainers import StockTrainer, is_arguments_of
from tuning_data.errors import show
from tuning_data.hashing import digest
from tuning_data.indexed.workers import usable_cores
from tuning_data.pipeline import Pipeline

logger = logging.getLogger(__name__)

_ROWS_WORTH_A_PROCESS = 1000
BY_LENGTH = "group_by_length", "batch_rebalance"  # values of `train_sampling_strategy`
# `SFTConfig`'s arguments for preparing rows, which the recipe has done. Each names what takes its place.
DECIDED_BY_RECIPE = {
    **dict.fromkeys(("packing", "packing_strategy", "eval_packing"), "the recipe's `packing` decides"),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "the recipe's `train_on` decides"),
    "padding_free": "the recipe's `packing` and `batch_tokens` decide",
    "truncation_mode": "the recipe's `overflow` decides",
    "dataset_text_field": "the recipe's `columns` decides",
    "dataset_num_proc": "the recipe's `num_workers` decides",
    "shuffle_dataset": "the trainer's sampler shuffles",
}


class Settings:
    """Changes a trainer's arguments and model. It logs what it changed, and what it could not."""

    def __init__(self, model: Any, args: Any) -> None:
        self.model, self.args = model, args
        self._changes: list[str] = []
        self._failures: list[str] = []

    def set(self, owner: Any, name: str, value: Any, reason: str) -> None:
        if not hasattr(owner, name):
            lacking = "the model is not loaded yet" if owner is None else f"{type(owner).__name__} has no such setting"
            self._failures.append(f"{name}={value!r} ({reason}), as {lacking}")
        elif getattr(owner, name) != value:
            setattr(owner, name, value)
            self._changes.append(f"{name}={value!r} ({reason})")

    def reset(self, name: str, reason: str) -> None:
        """An argument that would have no effect goes back to its default. Not every trainer has each of these."""
        for field in dataclasses.fields(self.args):
            if field.name == name:
                self.set(self.args, name, field.default, reason)

    def log(self) -> None:
        if self._changes and self.args.process_index == 0:
            logger.warning("Set for the trainer: %s.", "; ".join(self._changes))
        if self._failures and self.args.process_index == 0:
            logger.warning("Could not be set for the trainer, so set it yourself: %s.", "; ".join(self._failures))


def set_for_model(settings: Settings, pipeline: Pipeline, trainer: StockTrainer, pad_token_id: int) -> None:
    model = settings.model
    keep_4bit_weights_trainable(model)
    if trainer.peft_task == "SEQ_CLS" and hasattr(model, "config"):  # for a name, the trainer sets it as it loads
        settings.set(
            model.config.get_text_config(),
            "pad_token_id",
            pad_token_id,
            "the score is read at the last token before the padding",
        )
    if pipeline.task.support.encoder_decoder:
        # Trainer reads this if it is there, and otherwise guesses from the signature of `forward`.
        if (inner := unwrapped(model) or model) is not None and not isinstance(inner, str):
            inner.accepts_loss_kwargs = getattr(inner, "accepts_loss_kwargs", True)
        settings.set(inner, "accepts_loss_kwargs", False, "or the loss would grow with accumulation")


def set_for_tokens(settings: Settings, pipeline: Pipeline) -> None:
    """For a trainer that is served finished rows, and must leave them alone."""
    args = settings.args
    settings.set(args, "remove_unused_columns", False, "the collator needs every column")
    if is_arguments_of("sft", args):
        skipping = (getattr(args, "dataset_kwargs", None) or {}) | {"skip_prepare_dataset": True}
        settings.set(args, "dataset_kwargs", skipping, "rows are prepared already")
    if is_arguments_of("sft", args) or is_arguments_of("reward", args) or hasattr(args, "max_length"):
        settings.set(args, "max_length", None, "rows are cut already")
    for name, reason in DECIDED_BY_RECIPE.items():
        settings.reset(name, reason)
    if pipeline.config.batch_tokens:
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
            settings.set(args, name, 1, "with `batch_tokens`, each row is a batch")


def set_for_prompts(settings: Settings, pipeline: Pipeline) -> None:
    """For a trainer that generates replies."""
    settings.reset("train_sampling_strategy", "this trainer has its own sampler")
    if kwargs := next((entry.chat_template_kwargs for entry in pipeline.leading), None):
        own = getattr(settings.args, "chat_template_kwargs", None) or {}
        if differing := [key for key in kwargs.keys() & own.keys() if kwargs[key] != own[key]]:
            logger.warning("The trainer's `chat_template_kwargs` override the recipe's %s.", show(differing))
        settings.set(settings.args, "chat_template_kwargs", kwargs | own, "the trainer applies the template")


def set_for_text(settings: Settings, pipeline: Pipeline, *, trains: bool) -> None:
    """For a trainer that tokenizes and cuts for itself, and treats the rows of every dataset alike."""
    args = settings.args
    if args.train_sampling_strategy in BY_LENGTH:
        settings.reset("train_sampling_strategy", "this trainer's rows have no length to group by")
    # An evaluation set's higher limit must not lengthen the rows that are trained.
    cuts_training = trains and any(entry.overflow == "truncate" for entry in pipeline.training)
    limits = [entry.max_length for entry in pipeline.training + ([] if cuts_training else pipeline.evaluation)]
    longest = max(limits, default=pipeline.config.max_length)
    settings.set(args, "max_length", longest, "the recipe's limit, which the report counts by")
    if hasattr(args, "truncation_mode"):  # the trainers without it always keep the start
        settings.set(args, "truncation_mode", "keep_start", "the report counts on keeping the start of a row")
    for entry in pipeline.evaluation:
        if entry.max_length > longest:
            logger.warning(
                "The trainer cuts the rows of %r at %s tokens too, and drops those whose prompt is that long. "
                "To keep them, set `overflow: drop` on the training data.",
                entry.name,
                longest,
            )
    for entry in (pipeline.training if trains else pipeline.with_held_out_rows) + pipeline.evaluation:
        if entry.max_length < longest and entry.overflow == "truncate":
            logger.warning(
                "The trainer cuts every row at %s tokens, so long rows of %r keep more than the %s tokens that the "
                "report counts. To hold that dataset to its own limit, set `overflow: drop`.",
                longest,
                entry.name,
                entry.max_length,
            )


def set_for_tokenizing(settings: Settings, pipeline: Pipeline, rows: int) -> None:
    """For a trainer that tokenizes for itself, by default on one core."""
    workers = pipeline.config.num_workers
    processes = min(usable_cores() if workers is None else workers, rows // _ROWS_WORTH_A_PROCESS)
    if processes > 1 and getattr(settings.args, "dataset_num_proc", 1) is None:
        settings.set(settings.args, "dataset_num_proc", processes, "to tokenize on several cores")


def warn_of_other_templates(pipeline: Pipeline) -> None:
    """For a trainer that applies the template itself."""
    for entry in pipeline.evaluation:
        if digest(pipeline.template_of(entry)) != pipeline.template_digests[0]:
            logger.warning("The trainer renders %r with the training data's chat template, not its own.", entry.name)


def without_batch_of_one(dataset: Any, settings: Settings, *, is_evaluated: bool) -> Any:
    """KTO compares each prompt with the reply of another row of its batch, so a batch needs two rows."""
    args, reason = settings.args, "a last batch of one would pair a prompt with its own answer"
    if len(dataset) % args.per_device_train_batch_size != 1 or args.dataloader_drop_last:
        return dataset
    if not is_evaluated:
        settings.set(args, "dataloader_drop_last", True, reason)
        return dataset
    # That setting would drop evaluation rows too.
    if args.process_index == 0:
        logger.warning("The first training row is served twice, as %s.", reason)
    return dataset.select([*range(len(dataset)), 0])


def warn_of_dropped_rows(args: Any, evaluation_rows: dict[str, int]) -> None:
    for name, rows in evaluation_rows.items() if args.dataloader_drop_last and args.process_index == 0 else ():
        if lost := rows % (args.eval_batch_size * args.world_size):
            logger.warning(
                "With `dataloader_drop_last`, the trainer's own evaluations leave out %s of the %s rows of %r.",
                lost,
                rows,
                name,
            )
