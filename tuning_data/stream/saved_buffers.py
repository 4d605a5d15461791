"""A lane's buffers over the rows of a `tokenized_path`, which are mixed and packed already."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from tuning_data.errors import DataError
from tuning_data.plan.seeds import generator
from tuning_data.ranks import is_main_process
from tuning_data.store.ragged import offsets_of
from tuning_data.store.rows import Rows
from tuning_data.stream.buffers import Buffer, grouped
from tuning_data.stream.lanes import Lane
from tuning_data.stream.phases import warn_of_later_epoch
from tuning_data.stream.position import Mark, Rules

logger = logging.getLogger(__name__)


@dataclass
class SavedBuffers:
    """Each pass is one buffer: the lane's share of a shuffle of all rows. With `phases`, each phase is one."""

    rows: Rows
    seed: int

    def with_size(self, rows: int) -> "SavedBuffers":
        return self

    def of_lanes(self, states: dict[Lane, Any], rules: Rules, worker: int) -> list[Iterator[Buffer]]:
        """A state is the number of a buffer."""
        if not all(saved is None or (isinstance(saved, int) and 0 <= saved < 2**31) for saved in states.values()):
            raise DataError(
                "The stream's saved position does not belong to a `tokenized_path`, which this run reads. Resume "
                "with the same recipe."
            )
        rows = grouped(self.rows, rules)
        of_lane = self._phases if rows.phase_sizes else self._passes
        return [of_lane(rows, lane, saved) for lane, saved in states.items()]

    def has_served_last_phase(self, mark: Mark) -> bool:
        """Any of it."""
        return mark.buffer.state + (mark.rows > mark.buffer.rows) >= np.count_nonzero(self.rows.phase_sizes)

    def _passes(self, rows: Rows, lane: Lane, saved: int | None) -> Iterator[Buffer]:
        size = len(rows.lengths)
        for passes in count(saved or 0):
            own = slice((lane.index - passes * size) % lane.count, None, lane.count)
            order = generator(self.seed, "pass", lane.epoch, passes).permutation(size)[own].copy()
            yield Buffer(rows, order, passes, True)

    def _phases(self, rows: Rows, lane: Lane, saved: int | None) -> Iterator[Buffer]:
        """And then the last one again and again, since no other rows have its weights."""
        sizes = [size for size in rows.phase_sizes if size]
        firsts, last = offsets_of(sizes).tolist(), len(sizes) - 1
        if lane.epoch and saved is None:
            warn_of_later_epoch(lane)
        for number in count(saved or (last if lane.epoch else 0)):
            phase = min(number, last)
            if number == last + 1 and lane.index == 0 and is_main_process():
                logger.warning("After its last phase, the `tokenized_path` repeats that phase's %s rows.", sizes[last])
            slots = np.arange(sizes[phase]) + firsts[phase] + (number - phase) * sizes[last]
            order = firsts[phase] + generator(self.seed, "phase", lane.epoch, number).permutation(sizes[phase])
            yield Buffer(rows, order[slots // lane.stride % lane.count == lane.index], number, phase == last)
