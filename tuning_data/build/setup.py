"""A config joined with a tokenizer: the encoders, the shaper, and the rows that a plan serves as."""

import logging
import re
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from tuning_data.build.rendezvous import turn_to_build
from tuning_data.collators import UL2Collator, VisionCollator
from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.encode.images import processor_digest
from tuning_data.encode.shard import ShardEncoder
from tuning_data.encode.template import template_text
from tuning_data.encode.texts import TextEncoder
from tuning_data.errors import ConfigError
from tuning_data.hashing import digest
from tuning_data.plan.rows import Plan
from tuning_data.plan.shape import Shaper
from tuning_data.read.handlers import Handler
from tuning_data.serve.records import records_dataset
from tuning_data.serve.rows import CausalRows, ImageRows, PairRows, RawRows, Rows, StoredRows
from tuning_data.store.cache import default_cache_dir
from tuning_data.store.tokens import TokenStore

logger = logging.getLogger(__name__)


class Setup:
    def __init__(self, config: DataConfig, tokenizer: Any, processor: Any = None) -> None:
        self.config, self.tokenizer, self.processor = config, tokenizer, processor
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
        mixture = self._denoiser(self.settled_config)._mixture if self.config.stage == "ul2" else None
        if mixture and mixture.raw_lengths.size and (shortfalls := mixture.shortfalls()):
            logger.warning("To keep its noise rate and span length, %s.", "; ".join(shortfalls))
        return Shaper(self.config, self.encoder_decoder, self.tokenizer.bos_token_id, mixture)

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

    def handlers_of(self, entry: DatasetConfig) -> list[Handler]:
        return self._handlers[entry.name]

    def encoder(self, entry: DatasetConfig) -> ShardEncoder:
        purpose = self.config.stage, self.encoder_decoder and self.config.stage == "sft"
        return ShardEncoder(
            self.texts, self.template_of(entry), self.handlers_of(entry), entry, *purpose, self.processor
        )

    def tokenizer_digest(self) -> str:
        return digest(self.texts.reference.digest, processor_digest(self.processor))

    def own_collator(self, config: DataConfig, pad_token_id: int) -> Any:
        """For rows made with `config`, where collating them takes the tokenizer or the processor."""
        if self.processor is not None and config.stage == "sft" and not (config.packs or config.batch_tokens):
            return VisionCollator(self.processor, pad_token_id, config.media_dir)
        return self._denoiser(config) if config.stage == "ul2" else None

    def _denoiser(self, config: DataConfig) -> UL2Collator:
        layout = {key: getattr(config, key) for key in ("max_length", "encoder_decoder", "seed")}
        return UL2Collator(self.tokenizer, **layout, **dict(config.ul2))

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


def served_rows(shaper: Shaper, store: TokenStore, plan: Plan) -> Rows:
    config = shaper.config
    if config.stage == "ul2":
        return RawRows(store, plan)
    if config.stage == "rm" or shaper.encoder_decoder:
        return PairRows(
            store, plan, ("chosen_ids", "rejected_ids") if config.stage == "rm" else ("input_ids", "labels")
        )
    if config.stage == "sft" and store.has_records:
        if config.packs or config.batch_tokens:
            raise ConfigError(
                "Rows with images cannot be packed: a model places each image by its row, and some let image tokens "
                "attend both ways. Remove `packing` and `batch_tokens`."
            )
        return ImageRows(store, plan)
    if config.stage in ("pt", "sft"):
        return CausalRows(store, plan, shaper.bos_id, packed=config.packs, isolated=config.isolate_documents)
    width = 2 if config.stage == "dpo" else 1
    return StoredRows(records_dataset(store.records(plan.sequences[::width] // width)))
