"""Mixing: a deterministic weighted interleave. Weights of 2 and 1 give A B A A B A.

Each row has a cost, which is 1 or its tokens. Its *due time* is the cost of its dataset's rows up to it, divided by the
dataset's weight. The mix is all rows in the order of their due times, up to the time at which the stop rule ends it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tuning_data.config import MixUnit, StopRule
from tuning_data.errors import ConfigError
from tuning_data.plan.pieces import Plan
from tuning_data.report import DatasetReport
from tuning_data.store.ragged import Ragged

MAX_ROWS = 2**31 - 1


@dataclass(frozen=True)
class Mix:
    """The rules of one mix. `order` applies them to whole datasets, and a stream to the rows that it has read."""

    weights: Sequence[float]
    unit: MixUnit
    stop: StopRule

    @property
    def repeats(self) -> bool:
        """Whether a dataset that runs out before the end starts again."""
        return self.stop == "all_exhausted"

    def costs(self, plan: Plan, spans: Ragged, rows_made: np.ndarray | None = None) -> np.ndarray:
        """A stream mixes documents before they are cut, and gives in `rows_made` how many rows each will become."""
        if self.unit == "rows":
            return np.ones(len(plan), np.int8) if rows_made is None else rows_made
        return plan.row_lengths if self.unit == "tokens" else plan.trained_lengths(spans)

    def due_times(self, dataset: int, costs: np.ndarray, spent: float = 0) -> np.ndarray:
        """A row is due halfway through its cost, so that no dataset is ever a whole row ahead or behind."""
        times = np.cumsum(costs, dtype=np.float64)
        times -= costs / 2
        times += spent
        times /= self.weights[dataset]
        return times

    def end(self, ran_out_at: Sequence[float]) -> float:
        """When the mix ends, given when each dataset first runs out. For one that has not yet, that is infinity."""
        return (min if self.stop == "first_exhausted" else max)(ran_out_at, default=0)

    def order(self, costs: Sequence[np.ndarray], rngs: Sequence[np.random.Generator]) -> np.ndarray:
        """The whole mix, as positions among all the datasets' rows end to end.

        A dataset gives all its rows, in a fresh random order, before it repeats any.
        """
        durations = [float(cost.sum()) / weight for cost, weight in zip(costs, self.weights)]
        end = self.end(durations)
        passes = [end / duration if self.repeats else 1 for duration in durations]
        if self.repeats and sum(len(cost) * count for cost, count in zip(costs, passes)) > MAX_ROWS:
            raise ConfigError("These weights repeat a dataset past 2 billion rows. Change `weight` or `stop`.")
        rows, times, first = [], [], 0
        for dataset, (cost, rng) in enumerate(zip(costs, rngs)):
            shuffled = np.tile(np.arange(len(cost), dtype=np.int32), (int(np.ceil(passes[dataset])), 1))
            shuffled = rng.permuted(shuffled, axis=1).ravel()
            times.append(due_by(self.due_times(dataset, cost[shuffled]), end))
            rows.append(shuffled[: len(times[-1])] + first)
            first += len(cost)
        merged_times = np.concatenate(times)
        del times
        return np.concatenate(rows)[np.argsort(merged_times, kind="stable")]


def due_by(times: np.ndarray, time: float) -> np.ndarray:
    return times[: np.searchsorted(times, time, "right")]


def next_counts(pending: Sequence[np.ndarray], room: int) -> list[int]:
    """How many of each dataset's rows in hand come next, given their due times, to fill about `room` places.

    It stops where a dataset's rows in hand do, since that dataset's next rows may be due before the others'.
    """
    filled_at = np.sort(np.concatenate(pending))[:room][-1]
    time = min(filled_at, *(times[-1] for times in pending if len(times)))
    return [len(due_by(times, time)) for times in pending]


def set_shares(reports: Mapping[str, DatasetReport], rows: Mapping[str, int], unit: MixUnit) -> None:
    """`rows` is how many rows each dataset has given."""
    spent = {name: rows[name] if unit == "rows" else getattr(own, unit) for name, own in reports.items()}
    for name, own in reports.items():
        own.share = spent[name] / max(sum(spent.values()), 1)
