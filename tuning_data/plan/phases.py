"""Phases: mixes that follow one another. A dataset goes on where the phase before left it.

Due times start again at 0 in each phase. A phase ends when its rows have cost its `size`, or by the stop rule.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from tuning_data.config import DataConfig
from tuning_data.errors import ConfigError, show
from tuning_data.plan.mix import MAX_ROWS, Mix, due_by
from tuning_data.report import PhaseReport, PhaseShare
from tuning_data.store.ragged import offsets_of

_ROUNDING_ERROR = 1e-6  # a stream's costs may be fractions, and how they were summed must not decide a tie
_WHAT_FOLLOWS = {
    "first_exhausted": "it ends early. To repeat rows instead, set `stop: all_exhausted`",
    "all_exhausted": "rows are repeated",
    "all_exhausted_without_replacement": "its other datasets fill in for as long as they last",
}


@dataclass(frozen=True)
class Phase:
    """Phase `number`, counted from 1. Its mix has a weight for each of the `names`, which is 0 for one left out."""

    number: int
    size: int | None
    mix: Mix
    names: Sequence[str]

    @property
    def datasets(self) -> list[int]:
        return [dataset for dataset, weight in enumerate(self.mix.weights) if weight]

    def end(self, ran_out_at: Iterable[float]) -> float:
        """The time at which the stop rule ends it. Datasets that repeat can fill any `size`."""
        return inf if self.size and self.mix.repeats else self.mix.end(list(ran_out_at))

    def head_start(self, cost: int) -> np.ndarray:
        """What each dataset has spent by the time that the mix has spent `cost`, if every row costs 1."""
        weights, datasets = np.array(self.mix.weights), self.datasets
        spent = np.floor(max(cost - len(datasets), 0) / weights.sum() * weights + 0.5)
        while spent.sum() < cost:
            spent[datasets[np.argmin((spent[datasets] + 0.5) / weights[datasets])]] += 1
        return spent

    def lacking(self, ran_out_at: Mapping[int, float], time: float) -> list[int]:
        """The datasets that ran out before this time. Without a `size`, a phase asks for nothing that is not there."""
        return [dataset for dataset, own in ran_out_at.items() if self.size and own < time]

    def shortage(self, datasets: Iterable[int]) -> str:
        names = " and ".join(show(self.names[dataset]) for dataset in datasets)
        return f"Phase {self.number} asks for more than is left of {names}, so {_WHAT_FOLLOWS[self.mix.stop]}."

    def report(self, spent: Sequence[float], sizes: Sequence[float | None], lacking: Sequence[int]) -> PhaseReport:
        """From what each dataset has spent in it, and what one copy of each of its rows costs, if that is known."""
        total, shares = sum(spent), {}
        for dataset in self.datasets:
            own, size = spent[dataset], sizes[dataset]
            shares[self.names[dataset]] = PhaseShare(round(own), own / (total or 1), own / size if size else None)
        note = self.shortage(lacking) if lacking else None
        return PhaseReport(f"phase {self.number}", self.size, round(total), self.mix.unit, shares, note)


def phases_of(config: DataConfig) -> list[Phase]:
    names = [str(entry.name) for entry in config.resolved()[0]] if config.phases else []
    return [
        Phase(number, own.size, Mix([own.weights.get(name, 0.0) for name in names], config.mix_by, config.stop), names)
        for number, own in enumerate(config.phases, 1)
    ]


def due_first(
    times: Sequence[np.ndarray], costs: Sequence[np.ndarray], budget: float, parts: Sequence[float] | None = None
) -> np.ndarray:
    """The rows that come first and cost about `budget`, as positions among all the given rows end to end.

    The last row is the one of which half is still within the budget, or else its dataset's own among the `parts`.
    """
    order = np.argsort(np.concatenate(times), kind="stable")
    own = np.concatenate(costs)[order]
    part = np.repeat(parts, list(map(len, costs)))[order] if parts else 0.5
    reached = np.cumsum(own, dtype=np.float64) - own * (1 - part)
    return order[: np.searchsorted(reached, budget - _ROUNDING_ERROR)]


def counts_among(order: np.ndarray, times: Sequence[np.ndarray]) -> list[int]:
    """How many rows each dataset has in a result of `due_first`."""
    datasets = np.searchsorted(offsets_of(list(map(len, times))), order, "right") - 1
    return np.bincount(datasets, minlength=len(times)).tolist()


def order_of_phases(
    phases: Sequence[Phase], costs: Sequence[np.ndarray], copies: Sequence[float], rngs: Sequence[np.random.Generator]
) -> Iterator[tuple[np.ndarray, PhaseReport]]:
    """Each phase's rows, as positions among all the datasets' rows end to end.

    A dataset's rows may be so many `copies` of the same, one after another, as `repeats` makes them.
    """
    firsts = offsets_of(list(map(len, costs))).tolist()
    supplies = [_Supply(*each) for each in zip(costs, copies, rngs, firsts)]
    for phase in phases:
        order, spent, lacking = _take(phase, {dataset: supplies[dataset] for dataset in phase.datasets})
        report = phase.report(spent, [supply.cost / times for supply, times in zip(supplies, copies)], lacking)
        if not len(order) and not report.note:
            cause = (
                f"its `size` is less than half a row's {phase.mix.unit}"
                if phase.size
                else "the recipe's `stop` rule ends it at once"
            )
            report.note = f"Phase {phase.number} has no rows, as {cause}."
        yield order, report


class _Supply:
    """One dataset's rows, pass after pass. Each copy of them is in a fresh random order."""

    def __init__(self, costs: np.ndarray, copies: float, rng: np.random.Generator, first: int) -> None:
        self.costs, self._rng, self.first = costs, rng, first
        self.cost = self.unseen_cost = self._cost_in_hand = float(costs.sum())
        self.dearest = float(costs.max())
        self._copy_rows = min(max(round(len(costs) / copies), 1), len(costs))
        self._rows = self._passes(1)

    def upcoming(self, cost: float, *, repeats: bool) -> np.ndarray:
        """Rows that cost more than this, or all that are left."""
        if repeats and (missing := cost + self.dearest - self._cost_in_hand) > 0:
            self._rows = np.concatenate([self._rows, self._passes(passes := ceil(missing / self.cost))])
            self._cost_in_hand += passes * self.cost
        count = ceil(cost / self.cost * len(self.costs)) + 1
        while count < len(self._rows) and self.costs[self._rows[:count]].sum() <= cost:
            count *= 2
        return self._rows[:count]

    def take(self, count: int) -> float:
        """Returns their cost."""
        cost = float(self.costs[self._rows[:count]].sum())
        self._rows, self.unseen_cost = self._rows[count:], max(self.unseen_cost - cost, 0)
        self._cost_in_hand -= cost
        return cost

    def _passes(self, count: int) -> np.ndarray:
        if count * len(self.costs) > MAX_ROWS:
            raise ConfigError("These `phases` repeat a dataset past 2 billion rows. Check `size` and `mix_by`.")
        rows = np.tile(np.arange(len(self.costs), dtype=np.int32), (count, 1))
        for copy in np.split(rows, range(self._copy_rows, len(self.costs), self._copy_rows), axis=1):
            self._rng.permuted(copy, axis=1, out=copy)
        return rows.ravel()


def _take(phase: Phase, supplies: dict[int, _Supply]) -> tuple[np.ndarray, list[float], list[int]]:
    """The phase's rows, what each dataset spends on them, and the datasets that have too few."""
    mix, budget = phase.mix, phase.size or inf
    ran_out_at = {dataset: supply.unseen_cost / mix.weights[dataset] for dataset, supply in supplies.items()}
    end = phase.end(ran_out_at.values())
    # Until a dataset runs out, none is more than a row off its share. So the phase is full by this time.
    latest = end if end < inf else (budget + sum(own.dearest for own in supplies.values())) / sum(mix.weights)
    rows, times, costs = [], [], []
    for dataset, supply in supplies.items():
        own = supply.upcoming(min(latest * mix.weights[dataset], budget), repeats=mix.repeats)
        times.append(due_by(mix.due_times(dataset, supply.costs[own]), end))
        costs.append(supply.costs[own[: len(times[-1])]])
        rows.append(own[: len(times[-1])] + supply.first)
    order, spent = due_first(times, costs, budget), [0.0] * len(mix.weights)
    for (dataset, supply), count in zip(supplies.items(), counts_among(order, times)):
        spent[dataset] = supply.take(count)
    is_full = len(order) < sum(map(len, times)) or sum(spent) >= budget
    reached = np.concatenate(times)[order].max(initial=0) if is_full else np.nextafter(end, inf)
    return np.concatenate(rows)[order], spent, phase.lacking(ran_out_at, reached)


def shuffled_within(sizes: Sequence[int], rng: np.random.Generator) -> np.ndarray:
    """A random order of rows in which none leaves its phase, given how many each phase has."""
    return np.concatenate([first + rng.permutation(size) for first, size in zip(offsets_of(sizes).tolist(), sizes)])
