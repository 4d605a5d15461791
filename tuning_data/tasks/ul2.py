"""Stage ul2: an encoder-decoder model learns to restore the spans that were masked out of a text."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from tuning_data.encode.chat.turns import any_of
from tuning_data.encode.examples import Examples
from tuning_data.encode.sentinels import DenoisingTokens
from tuning_data.errors import BadRow, ConfigError, show
from tuning_data.plan.denoisers import Limits, Mixture
from tuning_data.plan.pieces import Plan
from tuning_data.plan.planner import CutRule, RowPlanner
from tuning_data.read.formats import RecordReader
from tuning_data.read.shards import Record
from tuning_data.store.rows import Rows
from tuning_data.store.token_store import TokenStore
from tuning_data.tasks.columns import UncorruptedRows
from tuning_data.tasks.pt import DocumentEncoder
from tuning_data.tasks.task import Task


class DenoisingEncoder(DocumentEncoder):
    """A document without BOS, which holds nothing that looks like a sentinel."""

    _is_opened = False

    def encode(self, record: Record) -> Examples:
        if typed := self._numbered_tokens.search(record.get("text", "")):
            raise BadRow(f"the text holds {show(typed[0])}, which would be taken for a sentinel. Remove it.")
        return super().encode(record)

    @cached_property
    def _numbered_tokens(self) -> re.Pattern[str]:
        return re.compile(any_of(token for token in self._reference.added_tokens if re.search(r"\d", token)))


class Denoising(Task):
    """Rows are `input_ids` as they were written, and a `denoiser`. The collator masks them anew in each epoch."""

    records = RecordReader.document
    encoder = DenoisingEncoder
    cut_rule = CutRule(keeps="whole replies")
    collator = "UL2Collator"
    trainers: tuple[str, ...] = ("seq2seq",)
    has_noise = True

    @cached_property
    def planner(self) -> RowPlanner:
        joins = self.config.packs and self.config.pack_documents == "join"
        # By itself, a document needs a token before its EOS.
        cut_rule = self.cut_rule if joins else replace(self.cut_rule, first_trained=1)
        return RowPlanner(self.config, cut_rule, "join" if joins else None, denoisers=self._denoisers)

    def rows(self, store: TokenStore, plan: Plan) -> Rows:
        return UncorruptedRows(store, plan)

    def collator_options(self, pad_token_id: int) -> dict[str, Any]:
        config = self.config
        sizes = {"max_length": config.max_length, "encoder_decoder": self.support.encoder_decoder}
        return {
            "tokenizer": self.tokenizer,
            "seed": config.seed,
            "joined": self.joins_documents,
            **sizes,
            **dict(config.ul2),
        }

    def check(self) -> None:
        super().check()
        training, evaluation = self.config.resolved()
        if any(entry.max_length != self.config.max_length for entry in training + evaluation):
            raise ConfigError(
                "Stage ul2 takes one `max_length`, the encoder's. Set it under `data`, and remove it from the "
                "datasets' own entries."
            )
        self._denoisers.raw_lengths  # noqa: B018 - it refuses a denoiser that has no room

    def warnings(self) -> list[str]:
        shortfalls = self._denoisers.shortfalls()
        return [f"To keep its noise rate and span length, {'; '.join(shortfalls)}."] if shortfalls else []

    @cached_property
    def _denoisers(self) -> Mixture:
        config, tokens = self.config, DenoisingTokens(self.tokenizer, self.config.ul2)
        limits = Limits.of(
            config.ul2, len(tokens.sentinels), config.max_length, encoder_decoder=self.support.encoder_decoder
        )
        return Mixture(config.ul2, tokens.prefixes, limits)


TASK = Denoising
