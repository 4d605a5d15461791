"""A stream as a `datasets.IterableDataset`, which whoever asks it for a share splits among workers.

This subclasses a private class of `datasets`. `tests/adapters/test_private_names.py` notices when that changes.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from datasets import IterableDataset
from datasets.iterable_dataset import _BaseExamplesIterable

from tuning_data.stream.lanes import Worker
from tuning_data.stream.position import EDITION, refuse_unknown
from tuning_data.stream.stream import Stream

_SPLITTABLE = 720720  # any number of workers will do; this many is a multiple of the usual ones

# It is also given the edition that the dataset's own `state_dict` holds.
RowsOfWorker = Callable[[Worker, int], Iterator[dict[str, Any]]]


def as_iterable_dataset(rows: RowsOfWorker, *, splittable: bool = True) -> IterableDataset:
    return IterableDataset(_Examples(rows, Worker(), _SPLITTABLE if splittable else 1))


def one_pass_dataset(stream: Stream) -> IterableDataset:
    return as_iterable_dataset(partial(_one_pass, stream))


def shares_of(dataset: Any) -> int | None:
    """Into how many shares `shard` has split this dataset. None unless it is ours, perhaps mapped or filtered."""
    examples = getattr(dataset, "_ex_iterable", None)
    while examples is not None and not isinstance(examples, _Examples):
        examples = getattr(examples, "ex_iterable", None)
    return examples and examples.worker.count


def _one_pass(stream: Stream, worker: Worker, edition: int) -> Iterator[dict[str, Any]]:
    batches = stream.batches(worker, stream.start(edition=edition), 1, endless=False, arrays=False)
    return (row for batch in batches for row in batch.rows)


class _Examples(_BaseExamplesIterable):
    """`datasets` and Accelerate split a stream by asking this for a share, which `from_generator` would hide."""

    sleep_on_threads_shutdown = False

    def __init__(self, rows: RowsOfWorker, worker: Worker, shards: int) -> None:
        super().__init__()
        self._rows, self.worker, self._shards = rows, worker, shards

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        state: dict[str, Any] = self._state_dict or {"rows": 0, "edition": None}
        state["edition"] = state["edition"] or (1 if state["rows"] else EDITION)  # the first release stored none
        refuse_unknown("edition", state["edition"], EDITION)
        for number, row in enumerate(self._rows(self.worker, state["edition"])):
            if number >= state["rows"]:
                state["rows"] += 1
                yield number, row

    @property
    def num_shards(self) -> int:
        return self._shards

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Examples":
        if self._shards == 1:
            return self
        return _Examples(self._rows, self.worker.split(index, num_shards), self._shards)

    def split_shard_indices_by_worker(self, num_shards: int, index: int, contiguous: bool = True) -> list[int]:
        return [index] if index < self._shards else []

    def reshard_data_sources(self) -> "_Examples":
        return self

    def shuffle_data_sources(self, generator: np.random.Generator) -> "_Examples":
        """`set_epoch` and `shuffle` both come here, and give only a generator."""
        epoch = int(np.random.default_rng(generator.bit_generator.state["state"]["state"]).integers(2**30))
        return _Examples(self._rows, self.worker._replace(epoch=self.worker.epoch ^ epoch), self._shards)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"rows": 0, "edition": None, "type": "tuning_data"}
        return self._state_dict
