"""A config joined with a tokenizer: the encoders and the shaper that they make."""

import logging
import re
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from tuning_data.build.rendezvous import turn_to_build
from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.encode.images import processor_digest
from tuning_data.encode.sentinels import DenoisingTokens
from tuning_data.encode.shard import ShardEncoder
from tuning_data.encode.template_setting import template_text, with_fallback_settled
from tuning_data.encode.texts import TextEncoder
from tuning_data.encode.turn_tokens import TurnTokens, turn_tokens
from tuning_data.errors import ConfigError, show
from tuning_data.hashing import digest
from tuning_data.plan.denoisers import Limits, Mixture
from tuning_data.plan.shape import Shaper
from tuning_data.ranks import is_main_process
from tuning_data.read.code_digest import code_digest
from tuning_data.read.handlers import Handler
from tuning_data.report import Report
from tuning_data.serve.built import Built, Terms
from tuning_data.serve.rows import Rows
from tuning_data.serve.stream import Stream
from tuning_data.store.cache import default_cache_dir

logger = logging.getLogger(__name__)

_PROBE = " Hello, World! é 12\n"


class Setup:
    def __init__(self, config: DataConfig, tokenizer: Any, processor: Any = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self.config = config = with_fallback_settled(config, has_own_template=bool(self._own_template))
        self.training, self.evaluation = config.resolved()
        everything = self.training + self.evaluation
        self._handlers = {entry.name: [Handler.from_entry(each) for each in entry.handlers] for entry in everything}
        settings = {config.chat_template, *(entry.chat_template for entry in everything)}
        self._templates = {setting: template_text(setting) for setting in settings if setting}
        if config.bos_every_row and tokenizer.bos_token_id is None:
            logger.warning("`bos_every_row` has no effect, as the tokenizer has no BOS token.")
        if config.stage == "ul2":
            if any(entry.max_length != config.max_length for entry in everything):
                raise ConfigError("Stage ul2 takes one `max_length`, the encoder's. Remove it from the datasets.")
            self.shaper  # noqa: B018 - what cannot fit is refused now

    @cached_property
    def texts(self) -> TextEncoder:
        return TextEncoder(self.tokenizer)

    @cached_property
    def encoder_decoder(self) -> bool:
        """Unless set, told from the tokenizer: those of T5 and BART close every text and have no chat template."""
        if self.config.encoder_decoder is not None or self.config.stage not in ("sft", "ul2"):
            return bool(self.config.encoder_decoder)
        closes_texts = self.texts.reference.frame[1][:1] == [self.tokenizer.eos_token_id]
        return closes_texts and (self.config.stage == "ul2" or not (self._templates or self._own_template))

    @cached_property
    def shaper(self) -> Shaper:
        mixture = self._mixture() if self.config.stage == "ul2" else None
        return Shaper(self.config, self.encoder_decoder, self.tokenizer.bos_token_id, mixture)

    def _mixture(self) -> Mixture:
        config, tokens = self.config, DenoisingTokens(self.tokenizer, self.config.ul2)
        limits = Limits.of(config.ul2, len(tokens.sentinels), config.max_length, encoder_decoder=self.encoder_decoder)
        mixture = Mixture(config.ul2, tokens.prefixes, limits)
        if mixture.raw_lengths.size and (shortfalls := mixture.shortfalls()):
            logger.warning("To keep its noise rate and span length, %s.", "; ".join(shortfalls))
        return mixture

    def suited_to(self, model_config: Any) -> "Setup":
        """The model, once known, settles whether rows are laid out for an encoder and a decoder."""
        wanted = getattr(model_config, "is_encoder_decoder", None)
        if (
            wanted in (None, self.encoder_decoder)
            or self.config.encoder_decoder is not None
            or not self.config.datasets
        ):
            return self
        return Setup(self.config.with_keys(encoder_decoder=wanted), self.tokenizer, self.processor)

    @property
    def settled_config(self) -> DataConfig:
        return self.config.model_copy(update={"encoder_decoder": self.encoder_decoder})

    @property
    def cache_dir(self) -> Path:
        return Path(self.config.cache_dir).expanduser().absolute() if self.config.cache_dir else default_cache_dir()

    @property
    def chat_template(self) -> str | None:
        """The recipe's own, which replaces the tokenizer's."""
        own = {entry.chat_template for entry in self.training} or {self.config.chat_template}
        setting = own.pop() if len(own) == 1 else self.config.chat_template
        return self._templates[setting] if setting else None

    @property
    def _own_template(self) -> Any:
        return getattr(self.processor, "chat_template", None) or self.tokenizer.chat_template

    def template_of(self, entry: DatasetConfig | DataConfig) -> Any:
        return self._templates[entry.chat_template] if entry.chat_template else self._own_template

    def turn_tokens(self, stored_template: str | None) -> list[TurnTokens]:
        """Of each template in use. Without `datasets`, that is the one that a `tokenized_path` stores, if any."""
        if self.config.stage in ("pt", "ul2") or self.encoder_decoder:
            return []
        used = [(self.template_of(entry), entry.chat_template_kwargs) for entry in self.training]
        used = used or [(stored_template or self._own_template, self.config.chat_template_kwargs)]
        found = []
        for template, kwargs in {repr(each): each for each in used if each[0]}.values():
            found.append(tokens := turn_tokens(self.texts.reference, template, kwargs))
            # Some models' own templates spell their headers as plain text, and were trained that way.
            is_fault = tokens.missing and (template != self._own_template or not tokens.reply_ends)
            if is_fault and is_main_process():
                logger.warning(
                    "The chat template writes %s, which the vocabulary lacks, so each is spelt in pieces%s. "
                    "List them under `tokenizer.add_tokens`.",
                    show(tokens.missing),
                    "" if tokens.reply_ends else " and the model has no token to stop at",
                )
        return found

    def handlers_of(self, entry: DatasetConfig) -> list[Handler]:
        return self._handlers[entry.name]

    def encoder(self, entry: DatasetConfig) -> ShardEncoder:
        purpose = self.config.stage, self.encoder_decoder and self.config.stage == "sft"
        return ShardEncoder(
            self.texts, self.template_of(entry), self.handlers_of(entry), entry, *purpose, self.processor
        )

    def encoding_digest(self) -> str:
        """Of what `digest` leaves out and would change a stream's rows. A tokenizer counts by what it does, since one
        that is loaded from a checkpoint may be written otherwise."""
        arguments = [[handler.arguments for handler in self.handlers_of(entry)] for entry in self.training]
        templates = [self.template_of(entry) for entry in self.training]
        return digest(code_digest(arguments, version=2), templates, self.texts.reference.ids([_PROBE]).values.tolist())

    def tokenizer_digest(self) -> str:
        return digest(self.texts.reference.digest, processor_digest(self.processor))

    def built(self, train: Rows | Stream, evaluation: dict[str, Rows], report: Report) -> Built:
        terms = [
            Terms(
                str(each.name),
                each.max_length,
                each.overflow,
                digest(self.template_of(each)),
                each.chat_template_kwargs,
            )
            for each in self.training
        ]
        return Built(train, evaluation, report, self.settled_config, self.chat_template, terms)

    def rejected_file(self, entry: DatasetConfig, *distinction: object) -> Path:
        name = re.sub(r"[^\w.-]", "_", str(entry.name))[:64]
        return self.cache_dir / "rejected" / f"{name}-{digest(str(Path.cwd()), entry.paths, distinction)[:8]}.jsonl"

    def turn_to_build(self) -> AbstractContextManager[None]:
        saved = self.config.tokenized_path
        resource = Path(saved).name if saved else [Path(path).name for entry in self.training for path in entry.paths]
        return turn_to_build(self.cache_dir / "locks", digest(resource), self.digest())

    def digest(self) -> str:
        """The same on every rank of one job, and when a run is resumed. It says nothing of the data's content.

        Checkpoints hold it, so defaults are left out: a key that a later release adds must not change it.
        """
        local = {"datasets", "eval_datasets", "cache_dir", "num_workers", "executor", "rebuild", "tokenized_path"}
        entries = [
            entry.model_dump(exclude={"path", "handlers", "token"}, exclude_defaults=True)
            for entry in self.training + self.evaluation
        ]
        handlers = [[handler.name for handler in own] for own in self._handlers.values()]
        return digest(
            self.config.model_dump(exclude=local, exclude_defaults=True), entries, handlers, len(self.tokenizer)
        )
