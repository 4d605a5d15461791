"""A stream as a `datasets.IterableDataset`, which is split into lanes by whoever asks it for a share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from datasets import IterableDataset
from datasets.iterable_dataset import _BaseExamplesIterable

from tuning_data.serve.lanes import Lane, Mark
from tuning_data.serve.stream import Stream

_SPLITTABLE = 720720  # any number of lanes will do; this many is a multiple of the usual ones


class Reader(Protocol):
    def read(self, lane: Lane) -> Iterator[dict[str, Any]]: ...


@dataclass
class _OnePass:
    stream: Stream

    def read(self, lane: Lane) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self.stream.rows(lane, Mark(), 0, endless=False, arrays=False))


def one_pass_dataset(stream: Stream) -> IterableDataset:
    return IterableDataset(_Examples(_OnePass(stream), Lane(), _SPLITTABLE))


def endless_dataset(reader: Reader, *, splittable: bool) -> IterableDataset:
    return IterableDataset(_Examples(reader, Lane(), _SPLITTABLE if splittable else 1))


class _Examples(_BaseExamplesIterable):
    """`datasets` and Accelerate split a stream by asking this for a share, which `from_generator` would hide."""

    sleep_on_threads_shutdown = False

    def __init__(self, reader: Reader, lane: Lane, shards: int) -> None:
        super().__init__()
        self._reader, self._lane, self._shards = reader, lane, shards

    def __iter__(self) -> Iterator[tuple[int, dict[str, Any]]]:
        state: dict[str, Any] = self._state_dict or {"rows": 0}
        for number, row in enumerate(self._reader.read(self._lane)):
            if number >= state["rows"]:
                state["rows"] += 1
                yield number, row

    @property
    def num_shards(self) -> int:
        return self._shards

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Examples":
        if self._shards == 1:
            return self
        lane = self._lane._replace(
            index=self._lane.index + self._lane.count * index, count=self._lane.count * num_shards
        )
        return _Examples(self._reader, lane, self._shards)

    def split_shard_indices_by_worker(self, num_shards: int, index: int, contiguous: bool = True) -> list[int]:
        return [index] if index < self._shards else []

    def reshard_data_sources(self) -> "_Examples":
        return self

    def shuffle_data_sources(self, generator: np.random.Generator) -> "_Examples":
        variant = int(np.random.default_rng(generator.bit_generator.state["state"]["state"]).integers(2**30))
        return _Examples(self._reader, self._lane._replace(variant=self._lane.variant ^ variant), self._shards)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"rows": 0, "type": "tuning_data"}
        return self._state_dict
