"""Interleaving. Each dataset spends its rows at a pace set by its weight, and rows are merged by when they fall due."""

from collections.abc import Sequence

import numpy as np

from tuning_data.config import StopRule
from tuning_data.errors import ConfigError

MAX_ROWS = 2**31 - 1


def due_times(costs: np.ndarray, weight: float, spent: float = 0) -> np.ndarray:
    """A row falls due halfway through its cost, so that no dataset is ever a whole row ahead or behind."""
    times = np.cumsum(costs, dtype=np.float64)
    times -= costs / 2
    times += spent
    times /= weight
    return times


def interleave(
    costs: Sequence[np.ndarray], weights: Sequence[float], stop: StopRule, rngs: Sequence[np.random.Generator]
) -> np.ndarray:
    """The order of the mix, as positions among all the datasets' rows end to end.

    A dataset gives all its rows, in a fresh random order, before it repeats any.
    """
    durations = [float(cost.sum()) / weight for cost, weight in zip(costs, weights)]
    end = min(durations) if stop == "first_exhausted" else max(durations)
    repeats = stop == "all_exhausted"
    if repeats and sum(len(cost) * end / duration for cost, duration in zip(costs, durations)) > MAX_ROWS:
        raise ConfigError("These weights repeat a dataset past 2 billion rows. Change `weight` or `stop`.")
    rows, times, first = [], [], 0
    for cost, weight, duration, rng in zip(costs, weights, durations, rngs):
        passes = int(np.ceil(end / duration)) if repeats else 1
        order = rng.permuted(np.tile(np.arange(len(cost), dtype=np.int32), (passes, 1)), axis=1).ravel()
        due = due_times(cost[order], weight)
        count = np.searchsorted(due, end, "right")
        rows.append(order[:count] + first)
        times.append(due[:count])
        first += len(cost)
    merged_times = np.concatenate(times)
    del times, due
    return np.concatenate(rows)[np.argsort(merged_times, kind="stable")]
