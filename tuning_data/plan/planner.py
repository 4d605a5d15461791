"""From one dataset's examples to rows that fit `max_length`, by the rules that its task gives."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from tuning_data.config import DataConfig
from tuning_data.errors import DataError
from tuning_data.plan.cut import cut_lengths, join, split_each, trains_within, without_lone_ends
from tuning_data.plan.denoisers import Mixture
from tuning_data.plan.ledger import RowLedger
from tuning_data.plan.pack import best_fit
from tuning_data.plan.pieces import Plan
from tuning_data.plan.share import share_saved, shared_packs
from tuning_data.report import NOTHING_TO_TRAIN
from tuning_data.store.block import RowFlag
from tuning_data.store.ragged import sums
from tuning_data.store.token_store import TokenStore

# "join" puts documents end to end and cuts them into rows. "best_fit" groups whole rows.
Packing = Literal["join", "best_fit"] | None
# Where a task's data has prefixes to share. Those of rows need planning, and a pair's two sides are together anyway.
CommonPrefixes = Literal["of rows", "of pairs"] | None


@dataclass(frozen=True)
class CutRule:
    """What `overflow: truncate` does with an example that is too long, and when an example still teaches something.

    Documents are never cut. They are split into as many rows as they need.
    """

    keeps: Literal["whole replies", "what fits", "nothing"] = "what fits"
    first_trained: int = 0  # 1 where each token is predicted from those before it, so that the first never is
    prompt_must_leave_room: bool = False  # even if only the other side of the pair has tokens within the limit
    reason: str = NOTHING_TO_TRAIN  # under which an example that teaches nothing is counted


@dataclass(frozen=True)
class RowPlanner:
    """Cuts and packs for one task. Indexed and streamed data both come through here."""

    config: DataConfig
    cut_rule: CutRule
    packing: Packing = None
    bos_id: int | None = None
    denoisers: Mixture | None = None
    common_prefixes: CommonPrefixes = None

    @property
    def groups_by_prefix(self) -> bool:
        return self.config.share_prefixes and self.common_prefixes == "of rows"

    @property
    def sharing_needs(self) -> list[str]:
        """The settings that would have the recipe save its `shared_tokens`."""
        lacking = {
            "share_prefixes: true": True,
            "packing: true": self.common_prefixes == "of rows" and not self.packing,
            "batch_tokens: null": self.config.batch_tokens,
        }
        could_share = self.common_prefixes and not self.config.share_prefixes
        return [setting for setting, lacks in lacking.items() if lacks and could_share]

    def usable(self, ledger: RowLedger) -> np.ndarray:
        """The examples that still teach something at `max_length`. The ledger counts the rest."""
        options, rule, sides = ledger.config, self.cut_rule, ledger.sequences_per_example
        examples = np.arange(len(ledger.example_rows), dtype=np.int32)
        lengths = ledger.store.lengths[ledger.sequences(examples)].reshape(-1, sides)
        if options.min_length:
            too_short = _longest_of_its_row(ledger, lengths) < options.min_length
            examples, lengths = ledger.drop(examples, too_short, "shorter than min_length"), lengths[~too_short]
        too_long = (lengths.max(axis=1) > options.max_length) & ~_is_document(ledger, examples)
        if options.overflow == "error" and too_long.any():
            first = int(too_long.argmax())
            raise DataError(
                f"{ledger.place(int(examples[first]))}: the row has {lengths[first].max()} tokens, and "
                f"`max_length` is {options.max_length}. Raise it, or set `overflow` to truncate, drop or split."
            )
        if options.overflow in ("drop", "split") or rule.keeps == "nothing":
            too_long[too_long] = ~_has_merged_reply_that_fits(ledger, examples[too_long])
            ledger.note_cut(examples, lengths.sum(axis=1) * too_long)
            examples, lengths = ledger.drop(examples, too_long, "longer than max_length"), lengths[~too_long]

        kept = self.kept_lengths(ledger, examples)
        spans = ledger.store.spans.take(ledger.sequences(examples))
        teaches = trains_within(spans, kept, rule.first_trained).reshape(-1, sides).any(axis=1)
        if rule.prompt_must_leave_room:
            teaches &= spans.values[::sides, 0] < options.max_length
        ledger.note_cut(examples, lengths.sum(axis=1) - kept.reshape(-1, sides).sum(axis=1) * teaches)
        was_cut = (lengths.max(axis=1) > options.max_length)[~teaches]
        lost_rows = ledger.example_rows[examples[~teaches]]
        ledger.note_loss(lost_rows[~was_cut], rule.reason)
        ledger.note_loss(lost_rows[was_cut], f"{rule.reason} within max_length")
        return examples[teaches]

    def kept_lengths(self, ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
        """Of each sequence. A document keeps all its tokens."""
        sequences, limit = ledger.sequences(examples), ledger.config.max_length
        lengths = ledger.store.lengths[sequences]
        if self.cut_rule.keeps != "whole replies":
            return np.minimum(lengths, limit)
        cut = np.flatnonzero((lengths > limit) & ~_is_document(ledger, examples))
        lengths[cut] = cut_lengths(lengths[cut], ledger.store.spans.take(sequences[cut]), limit)
        return lengths

    def unsplit(self, ledger: RowLedger, examples: np.ndarray) -> Plan:
        """A row for each example. Documents are still whole, however long."""
        kept = self.kept_lengths(ledger, examples)
        return Plan.of_prefixes(ledger.sequences(examples), kept, ledger.sequences_per_example)

    def rows_made(self, ledger: RowLedger, unsplit: Plan) -> np.ndarray:
        """About how many rows each example will become. A plain mix needs only proportions, but a phase has a size."""
        length: float = ledger.config.max_length * ledger.sequences_per_example
        if self.denoisers and self.config.phases:
            length = self.denoisers.mean_length
        overlap = self.config.overlap if self.config.phases else 0
        if self.packing == "join":
            return unsplit.row_lengths / (length - overlap)
        return np.ceil(np.maximum(unsplit.row_lengths - overlap, 1) / (length - overlap))

    def overlap_made(self, rows_made: np.ndarray) -> np.ndarray:
        """The tokens that `overlap` adds to examples, given their `rows_made`."""
        return self.config.overlap * (rows_made - (self.packing != "join"))

    def rows(self, ledger: RowLedger, examples: np.ndarray, rng: np.random.Generator) -> Plan:
        """One dataset's rows, before mixing and `packed`."""
        if ledger.sequences_per_example > 1 or not len(examples):
            return self.unsplit(ledger, examples)
        sequences, lengths = ledger.sequences(examples), self.kept_lengths(ledger, examples)
        if self.denoisers:
            return self._denoising_rows(self.denoisers, sequences, lengths, rng)
        has_bos = None
        if self.config.bos_every_row and self.bos_id is not None:
            firsts = ledger.store.slices(sequences, np.zeros_like(sequences), np.ones_like(sequences))
            has_bos = np.concatenate(firsts) == self.bos_id
        windows = join if self.packing == "join" else split_each
        return windows(sequences, lengths, ledger.config.max_length, self.config.overlap, has_bos)

    def packed(self, plan: Plan, store: TokenStore, capacity: int) -> Plan:
        if self.groups_by_prefix and len(plan):
            return shared_packs(plan, store, capacity, mixes_rows=bool(self.packing))
        return plan.grouped(best_fit(plan.row_lengths, capacity)) if self.packing == "best_fit" and len(plan) else plan

    def shared_tokens(self, unpacked: Plan, store: TokenStore, capacity: int) -> int | None:
        """About how many tokens `share_prefixes` would save. None where the data cannot tell, or it is refused."""
        has_media = self.common_prefixes == "of rows" and store.has_extras
        if not self.common_prefixes or has_media:
            return None
        return round(share_saved(unpacked, store, capacity) * int(unpacked.piece_lengths.sum()))

    def _denoising_rows(
        self, denoisers: Mixture, sequences: np.ndarray, lengths: np.ndarray, rng: np.random.Generator
    ) -> Plan:
        """Each row is as long as its denoiser needs to fill the encoder."""
        if self.packing == "join":
            sizes, kinds = denoisers.draw_enough(int(lengths.sum()), rng)
            plan = join(sequences, lengths, sizes)
            return replace(plan, kinds=kinds[: len(plan)])
        plans, starts = [], np.zeros_like(lengths)
        while len(sequences):  # a round takes the next row of every document that has one
            sizes, kinds = denoisers.draw(len(sequences), rng)
            stops = np.minimum(starts + sizes, lengths).astype(np.int32)
            plans.append(Plan(sequences, starts, stops, starts, np.arange(len(sequences) + 1), kinds))
            sequences, starts, lengths = (column[stops < lengths] for column in (sequences, stops, lengths))
        plan = Plan.concatenate(plans)
        return without_lone_ends(plan.take(np.lexsort((plan.starts, plan.sequences))))


def _is_document(ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
    return (ledger.flags[ledger.example_rows[examples]] & RowFlag.DOCUMENT).astype(bool)


def _longest_of_its_row(ledger: RowLedger, lengths: np.ndarray) -> np.ndarray:
    """For each of the ledger's examples. A row is judged whole, so that none of its replies goes uncounted."""
    longest = np.zeros(len(ledger.keys), lengths.dtype)
    np.maximum.at(longest, ledger.example_rows, lengths.max(axis=1))
    return longest[ledger.example_rows]


def _has_merged_reply_that_fits(ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
    """Such a row is cut and not dropped, as that reply's own row would have been short enough."""
    fits = (ledger.flags[ledger.example_rows[examples]] & RowFlag.REPLIES_MERGED).astype(bool)
    spans = ledger.store.spans.take(ledger.sequences(examples[fits]))
    fits[fits] = sums(spans.values[:, 1] <= ledger.config.max_length, spans.offsets) > 0
    return fits
