"""The settings without which stock trainers go silently wrong. `docs/training.md` gives the reason for each."""

import logging
from typing import Any

from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError
from tuning_data.serve.built import Terms

logger = logging.getLogger(__name__)

SFT_DEFAULT_LENGTH = 1024
TOKEN_STAGES = ("pt", "sft", "rm", "ul2")


class Settings:
    """Changes a trainer's arguments and model, and logs what it changed."""

    def __init__(self, model: Any, args: Any) -> None:
        self._model, self._args = model, args
        self._changes: list[str] = []

    def set(self, owner: Any, name: str, value: Any, reason: str) -> None:
        if getattr(owner, name, value) != value:
            setattr(owner, name, value)
            self._changes.append(f"{name}={value!r} ({reason})")

    def log(self) -> None:
        if self._changes and self._args.process_index == 0:
            logger.warning("Set for the trainer: %s.", "; ".join(self._changes))

    def for_stage(self, config: DataConfig, terms: list[Terms], pad_token_id: int, train_rows: int | None) -> None:
        args, model = self._args, self._model
        if getattr(args, "chat_template_path", None):
            raise ConfigError(
                "`chat_template_path` would not change prepared rows. Set `chat_template` under `data` instead."
            )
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

    def _for_text(self, config: DataConfig, terms: list[Terms]) -> None:
        """These trainers tokenize for themselves, and treat the rows of every dataset alike."""
        args = self._args
        _agreed([each.template_digest for each in terms], "chat_template", config.stage)
        if config.stage == "prompt":
            if kwargs := _agreed([each.template_kwargs for each in terms], "chat_template_kwargs", config.stage):
                kwargs = kwargs | (getattr(args, "chat_template_kwargs", None) or {})
                self.set(args, "chat_template_kwargs", kwargs, "the trainer applies the template")
            return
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
        for name in ("packing", "padding_free", "assistant_only_loss"):
            if getattr(args, name, False):
                self.set(args, name, False, "the recipe decides this")
        if config.batch_tokens:
            for name in ("per_device_train_batch_size", "per_device_eval_batch_size"):
                self.set(args, name, 1, "with `batch_tokens`, each row is a batch")


def _agreed(values: list[Any], key: str, stage: str) -> Any:
    if any(value != values[0] for value in values):
        raise ConfigError(
            f"The trainer of stage {stage} takes one `{key}`, and the datasets differ. Set it under `data`."
        )
    return values[0] if values else None
