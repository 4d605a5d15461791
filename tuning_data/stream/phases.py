"""One lane's way through the `phases`. Lanes do not wait for each other, so each makes its own part of every phase.

A lane's part is as large as its share of the phase's slots. With `mix_by: rows` and no packing, a phase so ends at the
same slot in all lanes. Each also takes its own stretch of the phase's mix, so that the lanes' rows add up to that mix.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import Annotated, Any

import msgspec
import numpy as np

from tuning_data.errors import show
from tuning_data.plan.mix import due_by, next_counts
from tuning_data.plan.phases import Phase, counts_among, due_first
from tuning_data.ranks import is_main_process
from tuning_data.report import PhaseReport
from tuning_data.store.ragged import offsets_of
from tuning_data.stream.dataset_reader import DatasetReader
from tuning_data.stream.lanes import Lane
from tuning_data.stream.position import Count

logger = logging.getLogger(__name__)

_GOLDEN_RATIO = 0.618034  # whose multiples spread most evenly

Cost = Annotated[float, msgspec.Meta(ge=-(2**62), le=2**62)]


class PhaseCounts(msgspec.Struct):
    """What a lane, or several, have made of one dataset in the phases so far."""

    spent: list[Cost] = []  # by phase
    lacking_in: list[Count] = []  # the phases that asked for more of it than was left, counted from 0
    size: Cost | None = None  # what one copy of its rows costs, once they have been read

    def plus(self, other: "PhaseCounts") -> "PhaseCounts":
        spent = [one + another for one, another in zip(self.spent, other.spent)]
        size = None if self.size is None or other.size is None else self.size + other.size
        return PhaseCounts(spent, sorted({*self.lacking_in, *other.lacking_in}), size)


class _Account(msgspec.Struct):
    """One dataset in one lane. All of these are sums of costs since the lane began, as its reader counts them."""

    counts: PhaseCounts
    used: Cost = 0  # up to the last example that went into a buffer
    phase_start: Cost = 0
    origin: Cost = 0  # from which its due times count
    ran_out: Cost | None = None  # in this pass


class PhaseState(msgspec.Struct):
    """It is stored in positions, so its fields keep their names. `phase` counts from 0."""

    accounts: list[_Account]
    phase: Count = 0

    def fits(self, phases: Sequence[Phase]) -> bool:
        count = len(without_end(phases))
        return self.phase < count and [len(own.counts.spent) for own in self.accounts] == [count] * len(phases[0].names)

    def has_begun(self, phase: int) -> bool:
        return self.phase > phase or any(account.counts.spent[phase] for account in self.accounts)


def without_end(phases: Sequence[Phase]) -> Sequence[Phase]:
    """A last phase that has a `size` is followed by an endless one with the same weights."""
    return [*phases, replace(phases[-1], size=None)] if phases and phases[-1].size else phases


class LanePhases:
    """Says which examples come next from a lane's readers, whose weights are all 1."""

    def __init__(
        self,
        phases: Sequence[Phase],
        lane: Lane,
        readers: Sequence[DatasetReader],
        saved: PhaseState | None,
        warned: set[object],
    ) -> None:
        self._phases = without_end(phases)
        self._lane, self._readers, self._warned = lane, readers, warned
        self._slots = offsets_of([phase.size or 0 for phase in self._phases]).tolist()
        self.state = saved or PhaseState([_Account(PhaseCounts([0.0] * len(self._phases))) for _ in readers])
        if not saved:
            self._begin(len(self._phases) - 1 if lane.epoch else 0)
            if lane.epoch:
                warn_of_later_epoch(lane)
        self.ends_pass = False

    def next_examples(self, room: int) -> Iterator[tuple[DatasetReader, int]]:
        """How many examples to take from which reader, for one buffer. They are all of one phase."""
        phase, accounts = self._phases[self.state.phase], self.state.accounts
        if self.ends_pass:
            self._warn("The stream has run out of rows for the last of its `phases`, and repeats them from here on.")
        self.ends_pass, parts = False, [self._rounding_point(dataset) for dataset in phase.datasets]
        while room > 0:
            if (budget := self._budget()) <= 0:
                return self._begin(self.state.phase + 1)
            ran_out_at = self._refill(phase)
            self._warn_of_long_documents(phase)
            end = phase.end(ran_out_at.values())
            times = [due_by(self._due_times(phase, *each), end) for each in zip(phase.datasets, parts)]
            if not any(map(len, times)):
                self._note_lacking(phase, phase.lacking(ran_out_at, np.nextafter(end, inf)))
                return self._begin(self.state.phase + 1) if phase.size else self._start_pass(phase)
            times = [own[:count] for own, count in zip(times, next_counts(times, room))]
            costs = [self._readers[dataset].pending_costs[: len(own)] for dataset, own in zip(phase.datasets, times)]
            order = due_first(times, costs, budget, parts)
            self._note_lacking(phase, phase.lacking(ran_out_at, np.concatenate(times)[order].max(initial=0)))
            for dataset, count in zip(phase.datasets, counts_among(order, times)):
                if count:
                    reader, account = self._readers[dataset], accounts[dataset]
                    used = float(reader.pending[count - 1] + reader.pending_costs[count - 1] / 2)
                    account.counts.spent[self.state.phase] += used - account.used
                    account.used = used
                    yield reader, count
            if len(order) < sum(map(len, times)):
                return self._begin(self.state.phase + 1)
            room -= len(order)
        return None

    def _begin(self, number: int) -> None:
        self.state.phase, phase = number, self._phases[number]
        ahead = phase.head_start(self._lane.share_of(*self._slots[number : number + 2]).start)
        for account, cost in zip(self.state.accounts, ahead.tolist()):
            account.phase_start, account.origin = account.used, account.used - cost

    def _budget(self) -> float:
        """What is left of this lane's part of the phase."""
        number = self.state.phase
        if not self._phases[number].size:
            return inf
        spent = sum(account.used - account.phase_start for account in self.state.accounts)
        return len(self._lane.share_of(*self._slots[number : number + 2])) - spent

    def _rounding_point(self, dataset: int) -> float:
        """How much of an example must fit for it to be taken. Each lane has another, so that their errors cancel."""
        index, lanes = self._lane.index, self._lane.count
        shift = int(lanes * _GOLDEN_RATIO * (dataset + self.state.phase * len(self._readers)))
        return ((index + shift) % lanes + 0.5) / lanes

    def _due_times(self, phase: Phase, dataset: int, part: float) -> np.ndarray:
        """An example that costs 1 stays due at its middle, as the lane's head start has seen to those."""
        reader = self._readers[dataset]
        return self._time(phase, dataset, reader.pending + (part - 0.5) * np.maximum(reader.pending_costs - 1, 0))

    def _time(self, phase: Phase, dataset: int, cost: Any) -> Any:
        return (cost - self.state.accounts[dataset].origin) / phase.mix.weights[dataset]

    def _refill(self, phase: Phase) -> dict[int, float]:
        """Have every reader that can hold examples. Returns when each dataset ran out, which may be infinity."""
        ran_out_at = {}
        for dataset in phase.datasets:
            reader, account = self._readers[dataset], self.state.accounts[dataset]
            if not reader.refill():
                reader.check_not_empty()
                account.ran_out = account.used if account.ran_out is None else account.ran_out
                if account.counts.size is None:
                    account.counts.size = account.used / (reader.config.repeats or 1)
                if phase.mix.repeats:
                    reader.repeat()
                elif not reader.state.has_rows:  # a lane that was dealt none of a tiny dataset has not exhausted it
                    self._warn_of_tiny_dataset(phase, dataset)
                    continue
            ran_out_at[dataset] = inf if account.ran_out is None else self._time(phase, dataset, account.ran_out)
        return ran_out_at

    def _start_pass(self, phase: Phase) -> None:
        """Datasets that ran out start again. The rest go on, so that a large one is read to its end in time."""
        self.ends_pass = True
        spent = [dataset for dataset in phase.datasets if not len(self._readers[dataset].pending)]
        for dataset in spent:
            self._readers[dataset].start_over()
        for account in self.state.accounts:
            account.ran_out = None
        if spent == phase.datasets:
            self._begin(self.state.phase)

    def _note_lacking(self, phase: Phase, datasets: list[int]) -> None:
        for dataset in datasets:
            if self.state.phase not in (phases := self.state.accounts[dataset].counts.lacking_in):
                phases.append(self.state.phase)
            self._warn(phase.shortage([dataset]))

    def _warn_of_long_documents(self, phase: Phase) -> None:
        own_part = (phase.size or inf) / self._lane.count
        for dataset in phase.datasets:
            if self._readers[dataset].pending_costs.max(initial=0) > max(own_part, 1):
                self._warn(
                    f"{show(phase.names[dataset])} has documents that are longer than a lane's part of phase "
                    f"{phase.number}, so that phase's size and shares are only approximate. A lane is one of the "
                    "stream's independent readers. Set `tokenized_path` to make them exact."
                )

    def _warn_of_tiny_dataset(self, phase: Phase, dataset: int) -> None:
        if phase.size:
            self._warn(
                f"{show(phase.names[dataset])} has too few rows for each of the stream's {self._lane.count} lanes "
                f"(its independent readers) to get one, so phase {phase.number} may hold less of it than its weight "
                "asks for, or none. Set `tokenized_path` to make the shares exact."
            )

    def _warn(self, message: str) -> None:
        """On any rank, as its lanes may be the only ones that it is true of."""
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def warn_of_later_epoch(lane: Lane) -> None:
    if lane.index == 0 and is_main_process():
        logger.warning(
            "A stream goes through its `phases` only in epoch 0. In any other epoch, or once it is shuffled, it uses "
            "only the last phase's weights."
        )


def phase_reports(phases: Sequence[Phase], counts: Sequence[PhaseCounts]) -> list[PhaseReport]:
    """`counts` are by dataset."""
    reports = [
        phase.report(
            [own.spent[at] for own in counts],
            [own.size for own in counts],
            [dataset for dataset, own in enumerate(counts) if at in own.lacking_in],
        )
        for at, phase in enumerate(without_end(phases))
    ]
    return reports[: len(phases)] + [replace(own, name="afterwards") for own in reports[len(phases) :] if own.served]
