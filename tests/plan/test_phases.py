"""The order of phases, against a reference that takes one row at a time."""

import random
from math import inf

import numpy as np
import pytest

from tuning_data import ConfigError
from tuning_data.plan.mix import Mix
from tuning_data.plan.phases import Phase, order_of_phases, shuffled_within

STOPS = "first_exhausted", "all_exhausted", "all_exhausted_without_replacement"


def phases(entries, stop="first_exhausted"):
    return [Phase(at, size, Mix(weights, "tokens", stop), "abcd") for at, (size, weights) in enumerate(entries, 1)]


def ordered(entries, costs, stop="first_exhausted"):
    rngs = [np.random.default_rng(seed) for seed in range(len(costs))]
    return list(order_of_phases(phases(entries, stop), [np.array(own) for own in costs], [1] * len(costs), rngs))


def one_row_at_a_time(entries, counts, costs, stop):
    """Each phase's datasets in turn. All the rows of a dataset cost the same."""
    used, result = [0] * len(counts), []
    for size, weights in entries:
        active, taken = [at for at, weight in enumerate(weights) if weight], []
        ran_out_at = [max(counts[at] - used[at], 0) * costs[at] / weights[at] for at in active]
        end = inf if size and stop == "all_exhausted" else (min if stop == "first_exhausted" else max)(ran_out_at)
        while left := [at for at in active if used[at] < counts[at] or stop == "all_exhausted"]:
            time, at = min(((taken.count(at) + 0.5) * costs[at] / weights[at], at) for at in left)
            if time > end or sum(costs[each] for each in taken) + costs[at] / 2 >= (size or inf):
                break
            taken.append(at)
            used[at] += 1
        result.append(taken)
    return result


@pytest.mark.parametrize("seed", range(150))
def test_any_phases_give_what_taking_one_row_at_a_time_does(seed):
    rng, stop = random.Random(seed), STOPS[seed % 3]
    counts = [rng.randint(1, 40) for _ in range(rng.randint(1, 4))]
    costs = [rng.choice([1, 1, 3, 8]) for _ in counts]
    entries = [(rng.randint(1, 70), [rng.choice([0, 0.3, 1, 1, 4]) for _ in counts]) for _ in range(rng.randint(1, 4))]
    entries = [(size, weights if any(weights) else [1] * len(counts)) for size, weights in entries]
    entries[-1] = rng.choice([None, entries[-1][0]]), entries[-1][1]
    result = ordered(entries, [[cost] * count for cost, count in zip(costs, counts)], stop)
    dataset_of = np.repeat(np.arange(len(counts)), counts)
    assert [dataset_of[order].tolist() for order, _ in result] == one_row_at_a_time(entries, counts, costs, stop)

    whole = np.concatenate([order for order, _ in result])
    for dataset, count in enumerate(counts):  # all rows come before any comes again, whatever the phase
        own = whole[dataset_of[whole] == dataset].tolist()
        assert all(len(set(own[at : at + count])) == len(own[at : at + count]) for at in range(0, len(own), count))
    for (size, _), (order, report) in zip(entries, result):
        assert report.served == sum(costs[dataset] for dataset in dataset_of[order])
        assert report.note or not size or abs(report.served - size) <= max(costs) / 2


@pytest.mark.parametrize("seed", range(20))
def test_rows_of_unlike_cost_fill_each_size_in_its_proportions(seed):
    rng = np.random.default_rng(seed)
    costs = [rng.integers(seed % 2, 50, 30), rng.integers(1, 20, 500)]
    for order, report in ordered([(4000, [3, 1]), (2000, [1, 4])], costs, "all_exhausted"):
        assert abs(np.concatenate(costs)[order].sum() - report.size) <= 25
        assert abs(costs[0][order[order < 30]].sum() - {4000: 3000, 2000: 400}[report.size]) < 50


@pytest.mark.parametrize("stop", STOPS)
def test_a_dataset_that_just_suffices_is_no_shortage(stop):
    reports = [report for _, report in ordered([(160, [9, 1]), (40, [1, 3])], [[1] * 154, [1] * 46], stop)]
    assert [(report.served, report.note) for report in reports] == [(160, None), (40, None)]


@pytest.mark.parametrize("weights", [[9, 1], [1, 1, 1], [0.2, 0, 5, 1.1], [1e-4, 7]])
def test_a_head_start_is_what_the_first_rows_of_the_mix_spend(weights):
    (phase,) = phases([(300, weights)])
    ((order, _),) = ordered([(300, weights)], [[1] * 300] * len(weights))
    for rows in range(300):
        assert phase.head_start(rows).tolist() == np.bincount(order[:rows] // 300, minlength=len(weights)).tolist()


def test_a_size_that_no_memory_could_hold_is_refused():
    with pytest.raises(ConfigError, match="past 2 billion rows"):
        ordered([(10**13, [1])], [[1, 1]], "all_exhausted")


def test_a_shuffle_keeps_rows_in_their_phases():
    order = shuffled_within([30, 0, 20], np.random.default_rng(0)).tolist()
    assert sorted(order[:30]) + sorted(order[30:]) == list(range(50)) != order
