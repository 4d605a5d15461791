"""What has been held out for evaluation, and so may not be trained through any dataset."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from tuning_data.config.dataset import BY_ROW
from tuning_data.plan.ledger import RowLedger

_COPY = "copy of a held-out row"


class HeldOut:
    """The keys and the groups of the evaluation examples of some datasets."""

    def __init__(self, examples: Mapping[RowLedger, np.ndarray]) -> None:
        keys = [np.zeros(0, np.uint64)]
        self._groups: dict[tuple[str, str], np.ndarray] = {}  # by a dataset's name and its `split_by`
        for ledger, own in examples.items():
            rows, split_by = ledger.example_rows[own], ledger.config.split_by
            keys.append(ledger.keys[rows])
            self._groups[ledger.name, split_by] = np.unique(ledger.groups(split_by)[rows])
        self._keys = np.unique(np.concatenate(keys))

    @cached_property
    def keys(self) -> frozenset[int]:
        return frozenset(self._keys.tolist())

    def without_leaks(self, ledger: RowLedger, examples: np.ndarray) -> np.ndarray:
        if not self._groups:
            return examples
        examples = ledger.drop(examples, _among(ledger.keys[ledger.example_rows[examples]], self._keys), _COPY)
        for (_, split_by), groups in self._groups.items():
            if split_by != BY_ROW:
                leaks = _among(ledger.groups(split_by)[ledger.example_rows[examples]], groups)
                examples = ledger.drop(examples, leaks, f"same {split_by} as a held-out row")
        return examples

    def note_passed_over(self, ledger: RowLedger) -> None:
        """For a stream, which tokenizes no row that has one of the `keys`. Some are held out, and the rest copies."""
        rows, split_by = np.flatnonzero(_among(ledger.keys, self._keys)), ledger.config.split_by
        ledger.note_loss(rows, _COPY)
        if (own := self._groups.get((ledger.name, split_by))) is not None:
            ledger.note_held_out(rows[_among(ledger.groups(split_by)[rows], own)])


def _among(values: np.ndarray, rising: np.ndarray) -> np.ndarray:
    """Unlike `np.isin`, it does not sort all that is held out for each chunk of a stream."""
    return np.searchsorted(rising, values, "right") > np.searchsorted(rising, values)
