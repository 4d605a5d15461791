"""The settings without which stock trainers go silently wrong. `docs/training.md` gives the reason for each."""

import logging
from typing import Any

from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError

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

    def for_stage(self, config: DataConfig, max_length: int, pad_token_id: int, train_rows: int | None) -> None:
        args = self._args
        if getattr(args, "chat_template_path", None):
            raise ConfigError(
                "`chat_template_path` would not change prepared rows. Set `chat_template` under `data` instead."
            )
        if config.stage in TOKEN_STAGES:
            self._for_prepared_tokens(config)
        if config.stage == "rm" and hasattr(self._model, "config"):
            self.set(
                self._model.config.get_text_config(),
                "pad_token_id",
                pad_token_id,
                "the score is read before the padding",
            )
        if config.stage in ("dpo", "kto"):
            self.set(args, "max_length", max_length, "the recipe's limit, by which rows were counted")
            self.set(args, "truncation_mode", "keep_start", "as rows were counted")
        if (
            config.stage == "kto"
            and args.per_device_train_batch_size > 1
            and (train_rows or 0) % args.per_device_train_batch_size == 1
        ):
            self.set(
                args, "dataloader_drop_last", True, "a last batch of one row would pair a prompt with its own answer"
            )
        if config.stage == "prompt" and config.chat_template_kwargs:
            kwargs = config.chat_template_kwargs | (getattr(args, "chat_template_kwargs", None) or {})
            self.set(args, "chat_template_kwargs", kwargs, "the trainer applies the template")
        if getattr(getattr(self._model, "config", None), "is_encoder_decoder", False):
            base = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model
            base.accepts_loss_kwargs = getattr(base, "accepts_loss_kwargs", True)
            self.set(
                base,
                "accepts_loss_kwargs",
                False,
                "the model ignores the token count, so its loss would grow with accumulation",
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
