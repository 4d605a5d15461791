"""One dataset's examples, and the ledger of what becomes of its rows."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.errors import DataError
from tuning_data.report import CONTAMINATED, NOT_DRAWN, DatasetReport, bounded
from tuning_data.store.block import RowFlag
from tuning_data.store.origins import Origins
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.token_store import TokenStore

_NOT_SELECTED = "not selected"
_NOTES = {
    RowFlag.TYPED_CONTROL_TOKEN: "with a typed control token kept as text",
    RowFlag.ROW_PER_REPLY: "served as a row for each reply, since the template drops earlier reasoning",
    RowFlag.REPLIES_MERGED: (
        "served as a row for each reply or run of tool calls, since the template drops earlier reasoning"
    ),
    RowFlag.REASONING_MOVED: "with reasoning moved to where the template reads it, or removed by `reasoning: drop`",
    RowFlag.NO_END_TOKEN: "with a reply that the template ends with no token",
    RowFlag.TOOLS_NOT_SHOWN: "with `tools` that the template does not show; describe them in the system prompt",
    RowFlag.RESULT_MISPLACED: (
        "with a tool result that reads as another call's, since the template shows no ids; give each call its result"
    ),
    RowFlag.SPLIT: "split into several rows that fit `max_length`",
    RowFlag.HAS_SIBLINGS: "that a handler made, several from one; each counts as a row read",
}


class RowLedger:
    """Keeps the account of one dataset's rows while they are planned, so that each ends up kept or under a reason.

    The dataset is some `shards` of a store. Its rows and examples count from its own first; sequences count as in the
    store.
    """

    def __init__(self, config: DatasetConfig, store: TokenStore, shards: range) -> None:
        self.config = config
        self.name = str(config.name)
        self.store, self.shards = store, shards
        keys, flags, example_rows = [], [], []
        rejections: list[tuple[str, np.ndarray]] = []
        self._notes: dict[str, list[np.ndarray]] = {}
        self._slow_paths: dict[str, list[np.ndarray]] = {}
        self._grouped_by: set[str] = set()
        first_row, selected, wanted = 0, 0, config.max_samples
        for shard in store.scan(shards):
            keys.append(shard.row_keys.copy())
            flags.append(shard.row_flags.copy())
            example_rows.append(shard.example_rows + first_row)
            rejections += [(reason, rows + first_row) for reason, rows in shard.rejections.items()]
            for gathered, own in ((self._notes, shard.notes), (self._slow_paths, shard.slow_paths)):
                for text, rows in own.items():
                    gathered.setdefault(text, []).append(np.array(rows) + first_row)
            self._grouped_by.update(shard.row_groups)
            first_row += len(shard.row_keys)
            selected += shard.rows_from(wanted)
            wanted = wanted and max(wanted - shard.source_count, 0)
        self._first_rows = offsets_of(list(map(len, keys)))  # of each shard
        self.keys = np.concatenate(keys)[:selected]
        self.flags = np.concatenate(flags)[:selected]
        all_rows = np.concatenate(example_rows)
        self.example_rows = all_rows[: np.searchsorted(all_rows, len(self.keys))]
        self.first_sequence = int(store.first_sequences[shards.start])
        self.sequences_per_example = store.sequences_per_example

        self.times_drawn = 1.0  # each example, on average, by `num_samples` or `repeats`
        self._reasons: list[str] = [_NOT_SELECTED]
        self._fates = np.zeros(len(self.keys), np.uint8)
        for reason, rejected in rejections:
            self.note_loss(rejected[rejected < len(self.keys)], reason)
        self._is_served = np.zeros(len(self.keys), bool)
        self._is_held_out = np.zeros(len(self.keys), bool)
        self._tokens_cut = np.zeros(len(self.keys), np.int32)

    def sequences(self, examples: np.ndarray) -> np.ndarray:
        sides = self.sequences_per_example
        firsts = self.first_sequence + examples * sides
        return firsts if sides == 1 else (firsts[:, None] + np.arange(sides)).ravel()

    def rows_of(self, sequences: np.ndarray) -> np.ndarray:
        """The rows of those sequences that are this dataset's."""
        examples = (sequences - self.first_sequence) // self.sequences_per_example
        return self.example_rows[examples[(examples >= 0) & (examples < len(self.example_rows))]]

    def groups(self, split_by: str) -> np.ndarray:
        """For each row, a hash that it shares with the rows that must stay on its side. 0 if it could not be read."""
        if split_by not in self._grouped_by:
            return self.keys
        parts = [shard.row_groups.get(split_by, shard.row_keys).copy() for shard in self.store.scan(self.shards)]
        return np.concatenate(parts)[: len(self.keys)]

    def place(self, example: int) -> str:
        """Where a user finds the example's row."""
        origins = self.store.origins(self.store.first_examples[[self.shards.start]] + example)
        return Origins(self.store.files, Ragged(origins, np.arange(2))).places(0)[0]

    def drop(self, examples: np.ndarray, lost: np.ndarray, reason: str) -> np.ndarray:
        """The examples that remain."""
        self.note_loss(self.example_rows[examples[lost]], reason)
        return examples[~lost]

    def without_contaminated(self, examples: np.ndarray) -> np.ndarray:
        if not (is_flagged := self.flags & RowFlag.QUOTES_A_BENCHMARK > 0).any():
            return examples
        return self.drop(examples, is_flagged[self.example_rows[examples]], CONTAMINATED)

    def dropped_as(self, reason: str) -> np.ndarray:
        """For each row, whether it is counted under this reason."""
        return ~self._is_served & (self._fates == (self._reasons.index(reason) if reason in self._reasons else -1))

    def by_shard(self, is_wanted: np.ndarray) -> dict[int, np.ndarray]:
        """Some rows, as each shard numbers them."""
        rows = (np.flatnonzero(is_wanted[first:stop]) for first, stop in pairwise(self._first_rows))
        return {shard: own for shard, own in zip(self.shards, rows) if len(own)}

    def note_loss(self, rows: Sequence[int] | np.ndarray, reason: str) -> None:
        """The reason stands unless another example of the row is served after all."""
        if reason not in self._reasons:
            self._reasons.append(reason)
        self._fates[np.asarray(rows, np.int64)] = self._reasons.index(reason)

    def note_cut(self, examples: np.ndarray, tokens: np.ndarray) -> None:
        np.add.at(self._tokens_cut, self.example_rows[examples[tokens > 0]], tokens[tokens > 0])

    def note_served(self, sequences: np.ndarray, *, for_evaluation: bool = False) -> None:
        rows = self.rows_of(sequences)
        self._is_served[rows] = True
        self._is_held_out[rows] |= for_evaluation

    def note_held_out(self, rows: np.ndarray) -> None:
        """For a stream, which passes over the rows that were set aside for evaluation before it began."""
        self._is_served[rows] = self._is_held_out[rows] = True

    def losses(self) -> dict[str, int]:
        """How many rows have been dropped so far, for each reason."""
        return {reason: count for reason, count in self.report().dropped.items() if reason != _NOT_SELECTED}

    def report(self) -> DatasetReport:
        served = self._is_served
        dropped = np.bincount(self._fates[~served], minlength=len(self._reasons)).tolist()
        notes = {note: int(np.count_nonzero(self.flags[served] & flag)) for flag, note in _NOTES.items()}
        return DatasetReport(
            rows_read=len(served),
            rows_kept=int(served.sum()),
            rows_cut=int(np.count_nonzero(self._tokens_cut[served])),
            rows_held_out=int(self._is_held_out.sum()),
            dropped={reason: count for reason, count in zip(self._reasons, dropped) if count},
            notes=bounded({note: count for note, count in notes.items() if count} | _counts(self._notes, served)),
            tokens_cut=int(self._tokens_cut[served].sum()),
            slow_paths=_counts(self._slow_paths, np.ones(len(served), bool)),
        )


def _counts(rows_by_text: dict[str, list[np.ndarray]], is_counted: np.ndarray) -> dict[str, int]:
    all_rows = {text: np.concatenate(parts) for text, parts in rows_by_text.items()}
    counts = {text: int(np.count_nonzero(is_counted[rows[rows < len(is_counted)]])) for text, rows in all_rows.items()}
    return {text: count for text, count in counts.items() if count}


def not_empty(ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
    if not len(examples):
        raise nothing_left(ledger.name, ledger.report())
    return examples


def nothing_left(name: str, report: DatasetReport) -> DataError:
    reasons = ", ".join(f"{count:,} as {reason!r}" for reason, count in report.dropped.items())
    if report.rows_held_out and CONTAMINATED not in report.dropped:
        return DataError(f"Dataset {name!r} has no row to train on but those held out. Lower `eval_size`.")
    if not reasons:
        return DataError(f"Dataset {name!r} is empty: it has no rows. Check its `path`.")
    remedy = "Raise `max_length`" if "max_length" in reasons else "Check its rows, handlers and `train_on`"
    remedy = "Raise `repeats`" if NOT_DRAWN in report.dropped else remedy
    remedy = "Check that `decontaminate` names only benchmarks" if CONTAMINATED in report.dropped else remedy
    return DataError(f"Dataset {name!r} is left empty: all rows were dropped ({reasons}). {remedy}.")
