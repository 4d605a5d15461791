import numpy as np
import pytest

from tuning_data.plan.batch import token_batches
from tuning_data.plan.pack import best_fit


def plain_best_fit(lengths, capacity):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [at for at, load in enumerate(loads) if load + length <= capacity]
        if fitting:
            loads[max(fitting, key=loads.__getitem__)] += length
        else:
            loads.append(length)
    return loads


@pytest.mark.parametrize("seed", range(40))
def test_bulk_best_fit_equals_the_textbook_one(seed):
    rng = np.random.default_rng(seed)
    capacity = int(rng.choice([2, 9, 64, 70_000]))
    lengths = rng.integers(1, rng.integers(1, capacity + 1) + 1, rng.integers(1, 300))
    packs = best_fit(lengths, capacity)
    assert sorted(packs.values) == list(range(len(lengths)))
    assert sorted(lengths[packs[at]].sum() for at in range(len(packs))) == sorted(plain_best_fit(lengths, capacity))


def test_padded_batches_keep_to_their_budget():
    lengths = np.random.default_rng(0).integers(1, 50, 500)
    batches = token_batches(lengths, 200, flatten=False)
    costs = [len(batches[at]) * lengths[batches[at]].max() for at in range(len(batches))]
    assert sorted(batches.values) == list(range(500))
    assert max(costs) <= 200 and min(costs[:-1]) > 150
