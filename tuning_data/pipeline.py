"""`Pipeline`: a settled config joined with a tokenizer. Both `indexed/` and `stream/` run one."""

import logging
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tuning_data.config import DataConfig, DatasetConfig
from tuning_data.config.dataset import BY_ROW
from tuning_data.config.effects import Affects, keys_that_affect
from tuning_data.encode.chat.template_setting import template_text
from tuning_data.encode.chat.turn_tokens import TurnTokens, turn_tokens
from tuning_data.encode.tokenizer.texts import TextEncoder
from tuning_data.errors import show
from tuning_data.hashing import digest
from tuning_data.plan.run import MERGED_EVAL
from tuning_data.ranks import is_main_process
from tuning_data.read.benchmarks import Benchmarks
from tuning_data.read.groups import Grouping
from tuning_data.read.handlers import Handler
from tuning_data.store.cache import default_cache_dir
from tuning_data.store.tokenized_path import Manifest
from tuning_data.tasks.shard_encoder import ShardEncoder
from tuning_data.tasks.task import Task

logger = logging.getLogger(__name__)

# Version 1 of a stream's position holds `recipe_digest`, so which keys of the first release it covers is frozen. These
# two are its exceptions to what the keys' tags say.
_ALSO_IN_DIGEST = {"streaming", "buffer_size", "batch_tokens", "on_bad_row", "trust_remote_code"}
_NOT_IN_DIGEST = {"datasets", "eval_datasets", "decontaminate", "path", "handlers"}


class Pipeline:
    """Everything that decides a recipe's rows: the config in force, its task, and each dataset's template and handlers.

    `settle.py` makes one. It reads no dataset. `training` and `evaluation` are the datasets with all options filled in.
    A recipe may name a `tokenized_path` and no datasets; `saved` is then that folder's manifest, and `training` says
    what the folder was made from.
    """

    def __init__(self, task: Task, saved: Manifest | None = None) -> None:
        self.task, self.saved = task, saved
        self.config, self.tokenizer, self.processor = task.config, task.tokenizer, task.processor
        self.named_tokens: list[str] = []  # that the recipe gives the tokenizer, as `vocabulary.py` finds them
        self.training, self.evaluation = self.config.resolved()
        entries = self.training + self.evaluation
        self._handlers = {entry.name: [Handler.from_entry(each) for each in entry.handlers] for entry in entries}
        settings = {section.chat_template for section in (self.config, *entries)}
        self._templates = {setting: template_text(setting) for setting in settings if setting}
        if saved:
            self.training = [_saved_entry(each.name, each.options) for each in saved.provenance.datasets]

    @property
    def leading(self) -> list[DatasetConfig]:
        """The datasets whose template and limit the trainer is given: those for training, unless there are none."""
        return self.training or self.evaluation

    @property
    def evaluation_names(self) -> list[str]:
        if self.saved:
            return list(self.saved.splits)
        names = [str(entry.name) for entry in (*self.with_held_out_rows, *self.evaluation)]
        return [MERGED_EVAL] if names and self.config.merge_eval else names

    @property
    def with_held_out_rows(self) -> list[DatasetConfig]:
        return [entry for entry in self.training if entry.eval_size]

    @cached_property
    def texts(self) -> TextEncoder:
        return TextEncoder(self.tokenizer)

    @cached_property
    def benchmarks(self) -> Benchmarks | None:
        """The first call reads them, which a `tokenized_path` that still holds never needs."""
        return Benchmarks(self.config.benchmarks(), self.tokenizer) if self.config.decontaminate else None

    @property
    def cache_dir(self) -> Path:
        return Path(self.config.cache_dir).expanduser().absolute() if self.config.cache_dir else default_cache_dir()

    def handlers_of(self, entry: DatasetConfig) -> list[Handler]:
        return self._handlers[entry.name]

    def template_of(self, entry: DatasetConfig | DataConfig) -> Any:
        if entry.chat_template:
            return self._templates[entry.chat_template]
        return (self.saved and self.saved.chat_template) or own_template(self.tokenizer, self.processor)

    def grouping_of(self, entry: DatasetConfig) -> Grouping | None:
        """By the dataset's name, since a stream reads the rows that it holds out with a changed `entry`."""
        kinds = tuple(sorted({each.split_by for each in self.training} - {BY_ROW}))
        own = next((each for each in self.training if each.name == entry.name), None)
        return Grouping(kinds, own.split_by, bool(own.eval_size)) if own and kinds else None

    def shard_encoder(self, entry: DatasetConfig) -> ShardEncoder:
        template, handlers = self.template_of(entry), self.handlers_of(entry)
        encoder = self.task.shard_encoder(entry, self.texts, template, handlers, self.grouping_of(entry))
        is_trained = any(each.name == entry.name for each in self.training)
        return replace(encoder, benchmarks=self.benchmarks) if is_trained else encoder

    @property
    def chat_template(self) -> str | None:
        """The recipe's own, which replaces the tokenizer's in the saved model."""
        if self.saved:
            return self.saved.chat_template
        settings = {entry.chat_template for entry in self.leading}
        setting = settings.pop() if len(settings) == 1 else self.config.chat_template
        return self._templates[setting] if setting else None

    @property
    def template_digests(self) -> list[str]:
        """Of each training dataset's template."""
        if self.saved:
            return [each.template for each in self.saved.provenance.datasets]
        return [digest(self.template_of(entry)) for entry in self.leading]

    @cached_property
    def turn_tokens(self) -> list[TurnTokens]:
        """Of each template in use. The first call warns of any that the vocabulary lacks."""
        if not self.task.support.reads_conversations or self.task.support.encoder_decoder:
            return []
        used = [(self.template_of(entry), entry.chat_template_kwargs) for entry in self.leading]
        found = []
        for template, kwargs in {repr(each): each for each in used if each[0]}.values():
            found.append(tokens := turn_tokens(self.texts.reference, template, kwargs))
            # Some models' own templates spell their headers as plain text, and were trained that way.
            is_own = template == own_template(self.tokenizer, self.processor)
            if tokens.missing and not (is_own and tokens.reply_ends) and is_main_process():
                logger.warning(
                    "The chat template writes %s, which the vocabulary lacks, so each is split into several "
                    "tokens%s. List them under `tokenizer.add_tokens`.",
                    show(tokens.missing),
                    "" if tokens.reply_ends else " and the model has no token to stop at",
                )
        return found

    def rejected_file(self, entry: DatasetConfig) -> Path:
        """Where the dataset's skipped bad rows and its contaminated rows are written."""
        name = re.sub(r"[^\w.-]", "_", str(entry.name))[:64]
        benchmarks = [each.paths for each in self.config.decontaminate]
        job = digest(str(Path.cwd()), entry.paths, self.task.name, _values_for_digest(entry), *benchmarks)
        return self.cache_dir / "rejected" / f"{name}-{job[:8]}.jsonl"

    def recipe_digest(self) -> str:
        """The same on every rank of one job, and when a run is resumed. It says nothing of the data's content.

        Keys at their defaults are left out, so that a key which a later release adds does not change it.
        """
        entries = [_values_for_digest(entry) for entry in self.training + self.evaluation]
        handlers = [[handler.name for handler in own] for own in self._handlers.values()]
        left_out = self.task.serving_keys()
        values = {key: own for key, own in _values_for_digest(self.config).items() if key not in left_out}
        return digest(
            values, entries, handlers, len(self.tokenizer), *map(_values_for_digest, self.config.decontaminate)
        )


def own_template(tokenizer: Any, processor: Any) -> Any:
    return getattr(processor, "chat_template", None) or tokenizer.chat_template


def _values_for_digest(section: DataConfig | DatasetConfig) -> dict[str, Any]:
    keys = {*keys_that_affect(type(section), Affects.SOURCE, Affects.TOKENS, Affects.PLAN), *_ALSO_IN_DIGEST}
    return section.model_dump(include=keys - _NOT_IN_DIGEST, exclude_defaults=True)


def _saved_entry(name: str, options: dict[str, Any]) -> DatasetConfig:
    known = {key: value for key, value in options.items() if key in DatasetConfig.model_fields}
    return DatasetConfig.parse(known | {"name": name, "path": []})
