"""From examples to rows of the stage's shape. Indexed and streamed data both come through here."""

from dataclasses import dataclass, replace

import numpy as np

from tuning_data.config import DataConfig
from tuning_data.errors import DataError
from tuning_data.plan.corpus import Corpus
from tuning_data.plan.cut import cut_lengths, join, split_each, trains_within
from tuning_data.plan.denoisers import Mixture
from tuning_data.plan.pack import best_fit
from tuning_data.plan.rows import Plan
from tuning_data.report import NOTHING_TO_TRAIN
from tuning_data.store.block import Trait
from tuning_data.store.ragged import Ragged


@dataclass(frozen=True)
class Shaper:
    config: DataConfig
    encoder_decoder: bool = False
    bos_id: int | None = None
    mixture: Mixture | None = None

    @property
    def joins(self) -> bool:
        return self.config.packs and self.config.stage != "sft" and self.config.pack_documents == "join"

    def usable(self, corpus: Corpus) -> np.ndarray:
        """The examples that still teach something at `max_length`. The ledger takes the rest."""
        options, stage = corpus.config, self.config.stage
        examples = np.arange(len(corpus.example_rows), dtype=np.int32)
        lengths = corpus.store.lengths[corpus.sequences(examples)].reshape(-1, corpus.width)
        too_long = (lengths.max(axis=1) > options.max_length) & ~self._is_document(corpus, examples)
        if options.overflow == "error" and too_long.any():
            first = int(too_long.argmax())
            raise DataError(
                f"{corpus.place(int(corpus.example_rows[first]))}: the row has {lengths[first].max()} tokens, and "
                f"`max_length` is {options.max_length}. Raise it, or set `overflow` to truncate or drop."
            )
        if options.overflow == "drop" or stage == "prompt":  # a prompt without its end is no prompt
            corpus.note_cut(examples, lengths.sum(axis=1) * too_long)
            examples, lengths = corpus.drop(examples, too_long, "longer than max_length"), lengths[~too_long]

        kept = self.kept_lengths(corpus, examples)
        spans = corpus.store.spans.take(corpus.sequences(examples))
        # A decoder predicts every token but the first.
        first_trained = int(stage in ("pt", "sft") and not self.encoder_decoder)
        teaches = trains_within(spans, kept, first_trained).reshape(-1, corpus.width).any(axis=1)
        if stage == "dpo":  # its trainer drops a prompt that fills the row, even if one side ends with the prompt
            teaches &= spans.values[::2, 0] < options.max_length
        cut = lengths.sum(axis=1) - kept.reshape(-1, corpus.width).sum(axis=1) * teaches
        corpus.note_cut(examples, cut)
        was_cut = (lengths.max(axis=1) > options.max_length)[~teaches]
        lost_rows = corpus.example_rows[examples[~teaches]]
        reason = "chosen equals rejected" if stage in ("rm", "dpo") else NOTHING_TO_TRAIN
        corpus.note_loss(lost_rows[~was_cut], reason)
        corpus.note_loss(lost_rows[was_cut], f"{reason} within max_length")
        return examples[teaches]

    def kept_lengths(self, corpus: Corpus, examples: np.ndarray) -> np.ndarray:
        """Of each sequence. A document keeps all its tokens."""
        sequences = corpus.sequences(examples)
        lengths = corpus.store.lengths[sequences]
        if corpus.width == 2 or self.config.stage not in ("pt", "sft", "ul2"):
            return np.minimum(lengths, corpus.config.max_length)
        cut = np.flatnonzero((lengths > corpus.config.max_length) & ~self._is_document(corpus, examples))
        lengths[cut] = cut_lengths(lengths[cut], corpus.store.spans.take(sequences[cut]), corpus.config.max_length)
        return lengths

    def rows(self, corpus: Corpus, examples: np.ndarray, rng: np.random.Generator) -> Plan:
        """One dataset's rows, before mixing and packing."""
        sequences, lengths = corpus.sequences(examples), self.kept_lengths(corpus, examples)
        if corpus.width == 2 or not len(examples):
            return Plan.of_prefixes(sequences, lengths, corpus.width)
        if self.mixture:
            return self._denoising_rows(self.mixture, sequences, lengths, rng)
        has_bos = None
        if self.config.bos_every_row and self.bos_id is not None:
            firsts = corpus.store.slices(sequences, np.zeros_like(sequences), np.ones_like(sequences))
            has_bos = np.concatenate(firsts) == self.bos_id
        windows = join if self.joins else split_each
        return windows(sequences, lengths, corpus.config.max_length, self.config.overlap, has_bos)

    def costs(self, plan: Plan, spans: Ragged) -> np.ndarray:
        """What each row counts for in a mix."""
        if self.config.mix_by == "rows":
            return np.ones(len(plan), np.int8)
        return plan.row_lengths if self.config.mix_by == "tokens" else plan.trained_lengths(spans)

    def packed(self, plan: Plan, capacity: int) -> Plan:
        packs_rows = self.config.packs and not (self.joins or self.encoder_decoder or self.mixture)
        return plan.grouped(best_fit(plan.row_lengths, capacity)) if packs_rows and len(plan) else plan

    def _denoising_rows(
        self, mixture: Mixture, sequences: np.ndarray, lengths: np.ndarray, rng: np.random.Generator
    ) -> Plan:
        """Each row is as long as its denoiser needs to fill the encoder."""
        if self.joins:
            sizes, kinds = mixture.draw_enough(int(lengths.sum()), rng)
            plan = join(sequences, lengths, sizes)
            return replace(plan, kinds=kinds[: len(plan)])
        plans, starts = [], np.zeros_like(lengths)
        while len(sequences):  # a round takes the next row of every document that has one
            sizes, kinds = mixture.draw(len(sequences), rng)
            stops = np.minimum(starts + sizes, lengths).astype(np.int32)
            plans.append(Plan(sequences, starts, stops, starts, np.arange(len(sequences) + 1), kinds))
            sequences, starts, lengths = (column[stops < lengths] for column in (sequences, stops, lengths))
        plan = Plan.concatenate(plans)
        return plan.take(np.lexsort((plan.starts, plan.sequences)))

    @staticmethod
    def _is_document(corpus: Corpus, examples: np.ndarray) -> np.ndarray:
        return (corpus.traits[corpus.example_rows[examples]] & Trait.DOCUMENT).astype(bool)
