import numpy as np
import pytest

from tests.plan.ledgers import planned, shard
from tuning_data.plan.run import plan_buffer, plan_run
from tuning_data.plan.select import Selector
from tuning_data.report import DatasetReport


@pytest.mark.parametrize("seed", range(10))
def test_both_ways_of_holding_out_take_the_rows_that_sample_lowest(seed):
    _, (ledger,) = planned(shard([2] * 400), eval_size=0.2)
    selector = Selector(ledger.config, seed)
    exact = set(selector.hold_out(ledger, np.arange(400))[1].tolist())
    one_by_one = {key for key in range(400) if selector.evaluation_filter(0.2)(key, {})}
    assert len(exact) == 80 and 55 < len(one_by_one) < 105 and (exact <= one_by_one or one_by_one <= exact)


@pytest.mark.parametrize("seed", range(20))
def test_every_row_is_kept_or_counted_and_none_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    shards = [shard(rng.integers(1, 30, 80).tolist(), keys=rng.integers(0, 120, 80)) for _ in range(2)]
    options = [{"subsample": 0.7}, {"repeats": 1.5}, {"num_samples": 9}, {"subsample": 0.5, "subsample_by": "rows"}]
    entries = [options[at] | {"weight": at + 1} for at in rng.choice(4, 2).tolist()]
    keys = {"deduplicate": seed % 2 == 0, "eval_size": 0.2, "max_length": 16, "seed": seed}
    planner, ledgers = planned(*shards, entries=entries, packs="best_fit", **keys)
    plan, hashes = plan_run(planner, ledgers, []), np.concatenate([ledger.keys for ledger in ledgers])
    assert all(own.rows_kept + sum(own.dropped.values()) == 80 for own in plan.report.datasets.values())
    assert sum(own.tokens for own in plan.report.datasets.values()) == plan.train.row_lengths.sum()
    held_out = np.concatenate([own.sequences for own in plan.evaluation.values()])
    assert len(held_out) and not set(hashes[held_out]) & set(hashes[plan.train.sequences])


def test_small_buffers_subsample_rows_at_the_rate_asked_for():
    rows = 0
    for seed in range(300):
        entry = {"subsample": 0.25, "subsample_by": "rows"}
        planner, (ledger,) = planned(shard([4] * 3), entries=[entry])
        report = DatasetReport(rows_read=3, rows_kept=3)
        plan, _ = plan_buffer(planner, [(ledger, np.arange(3), report)], 4, np.random.default_rng(seed))
        assert (report.rows_kept, report.dropped, report.tokens) == (
            len(plan),
            {"subsample": 3 - len(plan)},
            4 * len(plan),
        )
        rows += len(plan)
    assert rows / 900 == pytest.approx(0.25, abs=0.03)
