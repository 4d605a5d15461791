"""Lanes make a stream's rows, and workers share out the work. All of this is arithmetic on the numbers of slots.

The stream is one sequence of *slots*. With 2 lanes and a stride of 3, slots 0 to 2 hold the first rows of lane 0, slots
3 to 5 those of lane 1, slots 6 to 8 the next rows of lane 0, and so on. A batch is a run of slots.
"""

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from tuning_data.plan.seeds import Literally


class Lane(NamedTuple):
    """Lane `index` of `count`: an independent reader, with its own share of the rows. Each `epoch` has its order."""

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    epoch: int = 0
    stride: int = 1

    def share_of(self, start: int, stop: int) -> range:
        """If these slots are numbered from 0 lane by lane, the numbers of its own."""

        def in_lanes_before(lane: int, slot: int) -> int:
            rounds, rest = divmod(slot, self.count * self.stride)
            return rounds * lane * self.stride + min(rest, lane * self.stride)

        return range(
            *(in_lanes_before(lane, stop) - in_lanes_before(lane, start) for lane in (self.index, self.index + 1))
        )

    @property
    def seed_text(self) -> Literally:
        """It seeds each buffer's shuffle, which saved positions count on. It must never change."""
        return Literally(f"Lane(index={self.index}, count={self.count}, variant={self.epoch})")


class Worker(NamedTuple):
    """One of the `count` DataLoader workers of all replicas, which makes every `count`-th batch from `index` on.

    A replica that has no workers is one itself.
    """

    index: int = 0  # type: ignore[assignment]
    count: int = 1  # type: ignore[assignment]
    epoch: int = 0

    def split(self, index: int, count: int) -> "Worker":
        """One of `count` that take turns at this one's batches, as the workers of one DataLoader do."""
        return Worker(self.index + self.count * index, self.count * count, self.epoch)


class Turns(NamedTuple):
    """How many lanes take turns, and how many slots each fills in a turn."""

    lanes: int
    stride: int

    def rows_before(self, slot: int, lane: int) -> int:
        """How many of the lane's rows come before this slot."""
        rounds, rest = divmod(slot, self.lanes * self.stride)
        return rounds * self.stride + min(max(rest - lane * self.stride, 0), self.stride)

    def slot_of(self, lane: int, row: int) -> int:
        rounds, rest = divmod(row, self.stride)
        return (rounds * self.lanes + lane) * self.stride + rest

    def rows_in(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """What fills these slots, turn by turn: a lane, and the start and stop of its rows."""
        lanes, stride = self
        while start < stop:
            turn, used = divmod(start, stride)
            count, row = min(stride - used, stop - start), turn // lanes * stride + used
            yield turn % lanes, row, row + count
            start += count

    def lanes_of(self, worker: Worker, start: int, batch_size: int) -> list[int]:
        """The lanes that a worker will ever need, if batches are dealt out from slot `start` on."""
        period = gcd(worker.count * batch_size, self.lanes * self.stride)  # after which its batches meet the same lanes
        first = start + worker.index * batch_size
        offsets = ((lane * self.stride - first) % period for lane in range(self.lanes))
        return [lane for lane, offset in enumerate(offsets) if offset < batch_size or offset + self.stride > period]

    def are_apart(self, workers: int, start: int, batch_size: int) -> bool:
        """Whether no lane is needed by two of so many workers."""
        slots = workers * batch_size  # in one batch of each
        has_whole_turns = start % self.stride == 0 and batch_size % self.stride == 0
        return workers == 1 or (has_whole_turns and (self.lanes * self.stride) % slots == 0)
