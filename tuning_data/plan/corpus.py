"""One dataset's examples, and the ledger of what becomes of its rows."""

from collections.abc import Callable, Sequence

import numpy as np

from tuning_data.config import DatasetConfig
from tuning_data.report import DatasetReport
from tuning_data.store.block import Trait
from tuning_data.store.ragged import offsets_of
from tuning_data.store.tokens import TokenStore

_NOTES = {
    Trait.TYPED_CONTROL_TOKEN: "with a typed control token kept as text",
    Trait.ROW_PER_REPLY: "served as a row for each reply, since the template drops earlier reasoning",
    Trait.REASONING_MOVED: "with reasoning moved to where the template reads it, or removed by `reasoning: drop`",
    Trait.NO_END_TOKEN: "with a reply that the template ends with no token",
    Trait.TOOLS_NOT_SHOWN: "with `tools` that the template does not show; describe them in the system prompt",
    Trait.COLUMN_UNREAD: (
        "with a `system`, `prompt`, `context`, `query` or `documents` that is not part of what is trained; "
        "map it under `columns`, or set it to null there"
    ),
    Trait.JUDGED_BAD: "with `label` 0, and trained all the same; use stage kto for judged replies, or set `format`",
}


class Corpus:
    """Rows and examples count from this dataset's first. `places` tell where each shard's rows came from."""

    def __init__(
        self, config: DatasetConfig, store: TokenStore, shards: range, places: Sequence[Callable[[int], str]]
    ) -> None:
        self.config = config
        self.name = str(config.name)
        self.store, self.shards = store, shards
        self._places = places
        keys, traits, example_rows, rejections = [], [], [], []
        first_row = 0
        for index in shards:
            shard = store.shard(index)
            keys.append(shard.row_keys.copy())
            traits.append(shard.row_traits.copy())
            example_rows.append(shard.example_rows + first_row)
            rejections += [(first_row + rejection.row, rejection.reason) for rejection in shard.rejections]
            first_row += len(shard.row_keys)
        self._first_rows = offsets_of([len(part) for part in keys])
        self.keys = np.concatenate(keys)[: config.max_samples]
        self.traits = np.concatenate(traits)[: config.max_samples]
        rows = np.concatenate(example_rows)
        self.example_rows = rows[: np.searchsorted(rows, len(self.keys))]
        self.first_sequence = int(store.first_sequences[shards.start])
        self.width = max(int(store.first_sequences[-1]) // max(int(store.first_examples[-1]), 1), 1)

        self._reasons: list[str] = ["not selected"]
        self._fates = np.zeros(len(self.keys), np.uint8)
        for reason in dict.fromkeys(reason for _, reason in rejections):
            self.note_loss([row for row, its in rejections if its == reason and row < len(self.keys)], reason)
        self._is_served = np.zeros(len(self.keys), bool)
        self._is_held_out = np.zeros(len(self.keys), bool)
        self._tokens_cut = np.zeros(len(self.keys), np.int32)

    def sequences(self, examples: np.ndarray) -> np.ndarray:
        """Numbered as in the store."""
        firsts = self.first_sequence + examples * self.width
        return firsts if self.width == 1 else (firsts[:, None] + np.arange(self.width)).ravel()

    def rows_of(self, sequences: np.ndarray) -> np.ndarray:
        """The rows of those sequences that are this dataset's."""
        examples = (sequences - self.first_sequence) // self.width
        return self.example_rows[examples[(examples >= 0) & (examples < len(self.example_rows))]]

    def place(self, row: int) -> str:
        shard = int(np.searchsorted(self._first_rows, row, "right")) - 1
        return self._places[shard](row - int(self._first_rows[shard]))

    def drop(self, examples: np.ndarray, lost: np.ndarray, reason: str) -> np.ndarray:
        """The examples that remain."""
        self.note_loss(self.example_rows[examples[lost]], reason)
        return examples[~lost]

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

    def note_held_out(self, keys: frozenset[int]) -> None:
        """For a stream, which passes over the rows that were set aside for evaluation before it began."""
        if keys:
            rows = [row for row, key in enumerate(self.keys.tolist()) if key in keys]
            self._is_served[rows] = self._is_held_out[rows] = True

    def report(self) -> DatasetReport:
        served = self._is_served
        dropped = np.bincount(self._fates[~served], minlength=len(self._reasons)).tolist()
        notes = {note: int(np.count_nonzero(self.traits[served] & trait)) for trait, note in _NOTES.items()}
        return DatasetReport(
            rows_read=len(served),
            rows_kept=int(served.sum()),
            rows_cut=int(np.count_nonzero(self._tokens_cut[served])),
            rows_held_out=int(self._is_held_out.sum()),
            dropped={reason: count for reason, count in zip(self._reasons, dropped) if count},
            notes={note: count for note, count in notes.items() if count},
            tokens_cut=int(self._tokens_cut[served].sum()),
        )
