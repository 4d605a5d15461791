"""The settings without which stock trainers go silently wrong. `docs/training.md` gives the reason for each."""

import dataclasses
import logging
from typing import Any

from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError, show
from tuning_data.serve.built import Terms
from tuning_data.serve.rows import Rows

logger = logging.getLogger(__name__)

SFT_DEFAULT_LENGTH = 1024
TOKEN_STAGES = ("pt", "sft", "rm", "ul2")
BY_LENGTH = "group_by_length", "batch_rebalance"  # values of `train_sampling_strategy`
# TRL's arguments for preparing rows, which the recipe has done. Each names what takes its place.
_DECIDED_BY_RECIPE = {
    **dict.fromkeys(("packing", "packing_strategy", "eval_packing"), "the recipe's `packing` decides"),
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss"), "the recipe's `train_on` decides"),
    "padding_free": "the recipe's `packing` and `batch_tokens` decide",
    "truncation_mode": "the recipe's `overflow` decides",
    "dataset_text_field": "the recipe's `columns` decides",
    "dataset_num_proc": "the recipe's `num_workers` decides",
    "shuffle_dataset": "the trainer's sampler shuffles",
}


def refuse_unservable(args: Any, config: DataConfig, train: Rows | None, evaluation: dict[str, Rows]) -> None:
    """`train` is None for a stream."""
    if getattr(args, "chat_template_path", None):
        raise ConfigError(
            "`chat_template_path` would not change prepared rows. Set `chat_template` under `data` instead."
        )
    if getattr(args, "predict_with_generate", False) and evaluation and not config.encoder_decoder:
        raise ConfigError(
            "With `predict_with_generate`, a decoder-only model would be given each answer as part of its prompt. "
            "Remove it, and generate from the saved model."
        )
    if config.batch_tokens and (args.auto_find_batch_size or args.accelerator_config.split_batches):
        raise ConfigError(
            "With `batch_tokens`, each row is a whole batch, which `auto_find_batch_size` and `split_batches` cannot "
            "divide. Remove them, and lower `batch_tokens` if need be."
        )
    if not {kind.__name__ for kind in type(args).__mro__} & {"ORPOConfig", "CPOConfig"}:
        return
    if train is None:
        raise ConfigError("The ORPO and CPO trainers take no stream. Remove `streaming`.")
    if len(evaluation) > 1:
        raise ConfigError("The ORPO and CPO trainers take one evaluation set. Set `merge_eval: true`.")
    if any("tools" in rows.features for rows in (train, *evaluation.values())):
        raise ConfigError(
            "The ORPO and CPO trainers do not show a row's `tools` to the chat template. "
            "Use DPO, or set `columns: {tools: null}`."
        )


class Settings:
    """Changes a trainer's arguments and model, and logs what it changed."""

    def __init__(self, model: Any, args: Any) -> None:
        self._model, self._args = model, args
        self._changes: list[str] = []

    def set(self, owner: Any, name: str, value: Any, reason: str) -> None:
        if getattr(owner, name, value) != value:
            setattr(owner, name, value)
            self._changes.append(f"{name}={value!r} ({reason})")

    def reset(self, name: str, reason: str) -> None:
        """An argument that would have no effect goes back to its default."""
        for field in dataclasses.fields(self._args):
            if field.name == name:
                self.set(self._args, name, field.default, reason)

    def log(self) -> None:
        if self._changes and self._args.process_index == 0:
            logger.warning("Set for the trainer: %s.", "; ".join(self._changes))

    def for_stage(self, config: DataConfig, terms: list[Terms], pad_token_id: int, train_rows: int | None) -> None:
        args, model = self._args, self._model
        self.reset("sortish_sampler", "no trainer reads it; `train_sampling_strategy` groups by length")
        self._keep_4bit_weights_trainable()
        if config.stage in TOKEN_STAGES:
            self._for_prepared_tokens(config)
        else:
            self._for_text(config, terms)
        if config.stage == "rm" and hasattr(model, "config"):
            self.set(model.config.get_text_config(), "pad_token_id", pad_token_id, "the score is read before padding")
        batch_size = args.per_device_train_batch_size
        if config.stage == "kto" and batch_size > 1 and (train_rows or 0) % batch_size == 1:
            self.set(args, "dataloader_drop_last", True, "a last batch of one would pair a prompt with its own answer")
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            base = model.get_base_model() if hasattr(model, "get_base_model") else model
            base.accepts_loss_kwargs = getattr(base, "accepts_loss_kwargs", True)
            self.set(base, "accepts_loss_kwargs", False, "or the loss would grow with accumulation")

    def _keep_4bit_weights_trainable(self) -> None:
        """On some CPUs, bitsandbytes repacks them at the first evaluation, for a kernel that has no backward pass."""
        layers = self._model.modules() if hasattr(self._model, "modules") else ()
        for layer in layers:
            if getattr(layer, "support_avx512bf16_for_cpu", False):
                layer.support_avx512bf16_for_cpu = False

    def _for_text(self, config: DataConfig, terms: list[Terms]) -> None:
        """These trainers tokenize for themselves, and treat the rows of every dataset alike."""
        args = self._args
        _agreed([each.template_digest for each in terms], "chat_template", config.stage)
        if config.stage == "prompt":
            self.reset("train_sampling_strategy", "this trainer has its own sampler")
            if kwargs := _agreed([each.template_kwargs for each in terms], "chat_template_kwargs", config.stage):
                own = getattr(args, "chat_template_kwargs", None) or {}
                if differing := [key for key in kwargs.keys() & own.keys() if kwargs[key] != own[key]]:
                    logger.warning("The trainer's `chat_template_kwargs` override the recipe's %s.", show(differing))
                self.set(args, "chat_template_kwargs", kwargs | own, "the trainer applies the template")
            return
        if args.train_sampling_strategy in BY_LENGTH:
            self.reset("train_sampling_strategy", "this trainer's rows have no length to group by")
        longest = max((each.max_length for each in terms), default=config.max_length)
        self.set(args, "max_length", longest, "the recipe's limit, by which rows were counted")
        self.set(args, "truncation_mode", "keep_start", "as rows were counted")
        for each in terms:
            if each.max_length < longest and each.overflow == "truncate":
                logger.warning(
                    "The trainer cuts every row at %s tokens, so the rows of %r that the report counts as cut at %s "
                    "keep more. To hold that dataset to its own limit, set `overflow: drop`.",
                    longest,
                    each.name,
                    each.max_length,
                )

    def _for_prepared_tokens(self, config: DataConfig) -> None:
        args = self._args
        self.set(args, "remove_unused_columns", False, "the collator needs every column")
        if hasattr(args, "dataset_kwargs"):
            skipping = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
            self.set(args, "dataset_kwargs", skipping, "rows are prepared already")
        self.set(args, "max_length", None, "rows are cut already")
        for name, reason in _DECIDED_BY_RECIPE.items():
            self.reset(name, reason)
        if config.batch_tokens:
            for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
                self.set(args, name, 1, "with `batch_tokens`, each row is a batch")


def _agreed(values: list[Any], key: str, stage: str) -> Any:
    if any(value != values[0] for value in values):
        raise ConfigError(
            f"The trainer of stage {stage} takes one `{key}`, and the datasets differ. Set it under `data`."
        )
    return values[0] if values else None
