"""Selecting: which of a dataset's rows are used, and which of those are held out for evaluation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.config.dataset import BY_PROMPT, BY_ROW
from tuning_data.errors import DataError
from tuning_data.plan.held_out import HeldOut
from tuning_data.plan.ledger import RowLedger, not_empty
from tuning_data.plan.pieces import Plan
from tuning_data.plan.seeds import HashSampler, generator
from tuning_data.report import NOT_DRAWN
from tuning_data.store.ragged import Ragged, offsets_of

SUBSAMPLE = "subsample"  # as a reason for dropping a row


@dataclass(frozen=True)
class KeyFilter:
    """Passes about `share` of all rows by their hash alone, and none of the `excluded`. It runs before tokenizing."""

    sampler: HashSampler
    share: float
    excluded: frozenset[int] = frozenset()
    split_by: str | None = None  # the hash is then that of the row's group

    def __call__(self, key: int, groups: Mapping[str, int]) -> bool:
        if key in self.excluded or not self.share:
            return False
        own = groups.get(self.split_by, key) if self.split_by else key
        return self.share >= 1 or self.sampler.numbers(np.array([own], np.uint64))[0] < self.share


@dataclass(frozen=True)
class Selector:
    """Applies one dataset's `deduplicate`, `subsample`, `eval_size`, `num_samples` and `repeats`.

    With `sees_all_rows`, counts are exact. A stream never has all rows at hand, so it decides for each row by itself,
    with the two filters, and its counts are close. Both hold out the rows whose hashes sample lowest, except that a
    stream holds out its first rows where `eval_size` is a count of them. With `split_by`, the two agree exactly.
    """

    config: DatasetConfig
    seed: int
    sees_all_rows: bool = True

    @property
    def share_of_documents(self) -> float:
        return (self.config.subsample or 1) if self.config.subsample_by == "documents" else 1

    @property
    def share_of_rows(self) -> float:
        """Of the rows that the documents are cut into."""
        return (self.config.subsample or 1) if self.config.subsample_by == "rows" else 1

    def without_duplicates(self, ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
        if not self.config.deduplicate:
            return examples
        rows = np.unique(ledger.example_rows[examples])
        copies = np.delete(rows, np.unique(ledger.keys[rows], return_index=True)[1])
        return ledger.drop(examples, np.isin(ledger.example_rows[examples], copies), "duplicate")

    def subsample_documents(self, ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
        if self.share_of_documents == 1 or not len(examples):
            return examples
        rng = generator(self.seed, "subsample", ledger.name)
        return _draw_whole_rows(ledger, examples, rng, SUBSAMPLE, times=self.share_of_documents)

    def training_filter(self, held_out: frozenset[int]) -> KeyFilter:
        """`subsample_documents`, a row at a time."""
        return KeyFilter(HashSampler.of(self.seed, "subsample"), self.share_of_documents, held_out)

    def hold_out(self, ledger: RowLedger, examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The examples for training, and those for evaluation."""
        rows, size = np.unique(ledger.example_rows[examples]), self.config.eval_size or 0
        groups = ledger.groups(self.config.split_by)
        if self.config.split_by == BY_ROW:
            count = int(size) if size >= 1 else max(round(size * len(rows)), 1)
            held_rows = rows[_lowest(groups[rows], count, self._split_sampler)]
        else:
            held_rows = rows[self._split_sampler.numbers(groups[rows]) < self.threshold(groups)]
        if len(held_rows) in (0, len(rows)):
            raise self._one_sided(ledger, groups[rows], holds_all=bool(len(held_rows)))
        is_held = np.isin(ledger.example_rows[examples], held_rows)
        return examples[~is_held], examples[is_held]

    def threshold(self, groups: np.ndarray) -> float:
        """The groups that sample below it are held out. So that stages agree, it depends on as little as it can.

        A fraction needs no `groups`. A count needs those of all rows that were read, whether this stage can use them or
        not. It counts prompts and not their rows, of which each stage has its own number.
        """
        if (size := self.config.eval_size or 0) < 1:
            return size
        numbers, rows = np.unique(self._split_sampler.numbers(groups[groups != 0]), return_counts=True)
        count = int(size) if self.config.split_by == BY_PROMPT else np.searchsorted(np.cumsum(rows), size) + 1
        return float(numbers[count]) if count < len(numbers) else 1

    def _one_sided(self, ledger: RowLedger, groups: np.ndarray, *, holds_all: bool) -> DataError:
        config, fault = self.config, "leaves none to train on. Lower it" if holds_all else "holds out none. Raise it"
        rows = f"{len(groups)} usable rows"
        if config.split_by != BY_ROW:
            rows += f" in {len(np.unique(groups))} groups by {config.split_by}"
            fault += ", or change `split_by` or `seed`"
        dropped = ", ".join(f"{count:,} as {reason!r}" for reason, count in ledger.losses().items())
        others = f" Its other rows were dropped: {dropped}." if dropped else ""
        return DataError(f"Dataset {config.name!r} has {rows}, and `eval_size: {config.eval_size:g}` {fault}.{others}")

    def evaluation_filter(self, share: float) -> KeyFilter:
        """`hold_out`, a row at a time."""
        return KeyFilter(self._split_sampler, share, split_by=self.config.split_by)

    @property
    def _split_sampler(self) -> HashSampler:
        return HashSampler.of(self.seed, "eval")

    def resize(self, ledger: RowLedger, examples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count, times = self.config.num_samples, self.config.repeats
        if not (count or times):
            return examples
        return _draw_whole_rows(ledger, examples, rng, NOT_DRAWN, times=times or 1, count=count)

    @property
    def cycles(self) -> int:
        """How often a stream reads the dataset for its `repeats`."""
        return math.ceil(self.config.repeats or 1)

    def share_of_cycle(self, cycle: int) -> float:
        """`resize`, a cycle at a time: each but the last takes all rows."""
        return min((self.config.repeats or 1) - cycle % self.cycles, 1)

    def subsample_rows(self, ledger: RowLedger, plan: Plan, rng: np.random.Generator) -> Plan:
        if self.share_of_rows == 1:
            return plan
        wanted = len(plan) * self.share_of_rows
        # A stream rounds at random, or every small buffer would err to the same side.
        count = max(int(wanted), 1) if self.sees_all_rows else int(wanted + rng.random())
        ledger.note_loss(ledger.rows_of(plan.sequences), SUBSAMPLE)
        return plan.take(draw(len(plan), count, rng))


def hold_out_all(
    training: list[RowLedger], examples: dict[RowLedger, np.ndarray], seed: int
) -> dict[RowLedger, np.ndarray]:
    """Move each dataset's evaluation examples out of `examples`, and drop what would leak them or a benchmark.

    Benchmarks come second, so that the evaluation sets are the same with and without `decontaminate`.
    """
    held_out = {}
    for ledger in training:
        if ledger.config.eval_size:
            own = not_empty(ledger, examples[ledger])
            examples[ledger], held_out[ledger] = Selector(ledger.config, seed).hold_out(ledger, own)
    held = HeldOut(held_out)
    for ledger in training:  # a copy in another dataset would leak just as well
        examples[ledger] = ledger.without_contaminated(held.without_leaks(ledger, examples[ledger]))
    return held_out


def draw(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` of `size` positions, in order. Past `size`, all of them in each round before any comes again."""
    rounds, rest = divmod(count, size)
    return np.concatenate([np.tile(np.arange(size), rounds), np.sort(rng.permutation(size)[:rest])])


def _draw_whole_rows(
    ledger: RowLedger,
    examples: np.ndarray,
    rng: np.random.Generator,
    reason: str,
    *,
    times: float,
    count: int | None = None,
) -> np.ndarray:
    """The examples of `count` rows, or else of `times` as many as there are."""
    rows, counts = np.unique(ledger.example_rows[examples], return_counts=True)
    drawn = draw(len(rows), count or max(int(len(rows) * times + 1e-9), 1), rng)
    ledger.note_loss(np.delete(rows, drawn), reason)
    return Ragged(examples, offsets_of(counts)).take(drawn).values


def _lowest(keys: np.ndarray, count: int, sampler: HashSampler) -> np.ndarray:
    """A mask of the `count` rows that sample lowest, so that new rows displace few old ones. Copies stay together."""
    contents, copies = np.unique(keys, return_counts=True)
    order = np.argsort(sampler.numbers(contents))
    whole = int(np.searchsorted(np.cumsum(copies[order]), count, "right"))
    chosen = order[:whole].tolist()
    missing = count - int(copies[order[:whole]].sum())
    for content in order[whole:][copies[order[whole:]] <= missing]:  # pass over sets of copies that would overshoot
        if not missing:
            break
        if copies[content] <= missing:
            chosen.append(content)
            missing -= copies[content]
    return np.isin(keys, contents[chosen or order[:1]])
