from math import inf

import numpy as np
import pytest

from tuning_data.plan.mix import Mix, next_counts


def rngs():
    return [np.random.default_rng(seed) for seed in range(3)]


def test_the_example_in_the_docstring():
    order = Mix([2, 1], "rows", "first_exhausted").order([np.ones(4), np.ones(2)], rngs())
    assert "".join("A" if row < 4 else "B" for row in order) == "ABAABA"


@pytest.mark.parametrize(
    ("stop", "counts"),
    [("first_exhausted", [3, 3]), ("all_exhausted", [10, 10]), ("all_exhausted_without_replacement", [3, 10])],
)
def test_stop_rules(stop, counts):
    mix = Mix([1, 1], "rows", stop)
    order = mix.order([np.ones(3), np.ones(10)], rngs())
    assert [(order < 3).sum(), (order >= 3).sum()] == counts
    assert (mix.end([3, inf]) < inf) == (stop == "first_exhausted")


@pytest.mark.parametrize("seed", range(20))
def test_mixing_a_buffer_at_a_time_takes_the_rows_that_mixing_all_at_once_does(seed):
    rng = np.random.default_rng(seed)
    mix = Mix(rng.uniform(0.1, 5, 3).tolist(), "tokens", "all_exhausted_without_replacement")
    times = [mix.due_times(dataset, rng.integers(1, 50, rng.integers(1, 200))) for dataset in range(3)]
    owners = np.repeat(range(3), list(map(len, times)))[np.argsort(np.concatenate(times))]
    taken, chunk = np.zeros(3, int), int(rng.integers(1, 30))
    while taken.sum() < len(owners):
        room = int(rng.integers(1, 40))
        counts = next_counts([own[first : first + chunk] for own, first in zip(times, taken)], room)
        taken += counts
        assert 0 < sum(counts) <= room and taken.tolist() == np.bincount(owners[: taken.sum()], minlength=3).tolist()
