from collections import Counter

import numpy as np
import pytest

from tests.plan.ledgers import pieces, planned, shard
from tuning_data import DataError
from tuning_data.plan.cut import join, split_each
from tuning_data.plan.pieces import BOS
from tuning_data.plan.planner import CutRule
from tuning_data.plan.run import plan_run

TWO_REPLIES = [[3, 6, 9, 12]]


@pytest.mark.parametrize(
    ("keeps", "limit", "kept"),
    [("whole replies", 12, 12), ("whole replies", 11, 6), ("whole replies", 5, 5), ("what fits", 11, 11)],
)
def test_a_long_example_is_cut_by_its_tasks_rule(keeps, limit, kept):
    plan = plan_run(*planned(shard([12], TWO_REPLIES), rule=CutRule(keeps), max_length=limit), [])
    assert pieces(plan.train) == [[(0, 0, kept)]] and plan.report.datasets["a"].tokens_cut == 12 - kept


@pytest.mark.parametrize(
    ("rule", "keys", "reason"),
    [
        (CutRule("nothing"), {"max_length": 11}, "longer than max_length"),
        (CutRule(), {"max_length": 11, "overflow": "drop"}, "longer than max_length"),
        (CutRule(reason="no use"), {"max_length": 3}, "no use within max_length"),
    ],
)
def test_what_is_not_kept_is_counted(rule, keys, reason):
    plan = plan_run(*planned(shard([12, 2], [*TWO_REPLIES, [0, 2]]), rule=rule, **keys), [])
    assert pieces(plan.train) == [[(1, 0, 2)]] and plan.report.datasets["a"].dropped == {reason: 1}


def test_a_decoder_learns_nothing_from_a_first_token_alone():
    for first_trained, examples in ((0, [0, 1]), (1, [1])):
        planner, (ledger,) = planned(shard([1, 2]), rule=CutRule(first_trained=first_trained))
        assert planner.usable(ledger).tolist() == examples


def test_a_pair_stays_in_one_row_and_may_need_room_after_its_prompt():
    pair = shard([4, 9, 3, 9], [[4, 4], [2, 9], [1, 3], [1, 9]], sides=2)
    for needs_room, rows in ((False, 2), (True, 1)):
        rule = CutRule(prompt_must_leave_room=needs_room)
        served = pieces(plan_run(*planned(pair, rule=rule, sides=2, max_length=4), []).train)
        assert len(served) == rows and served[-1] == [(2, 0, 3), (3, 0, 4)]


def test_overflow_error_names_the_line_and_spares_documents():
    with pytest.raises(DataError, match="^b:2: the row has 9 tokens"):
        plan_run(*planned(shard([9], documents=True), shard([4, 9]), max_length=4, overflow="error"), [])


@pytest.mark.parametrize("windows", [join, split_each])
@pytest.mark.parametrize("seed", range(25))
def test_windows_train_every_token_of_every_document_once(windows, seed):
    rng = np.random.default_rng(seed)
    lengths, size = rng.integers(1, 40, 20), int(rng.integers(3, 20))
    overlap, has_bos = int(rng.integers(size - 1)), rng.random(20) < 0.5 if seed % 2 else None
    plan = windows(np.arange(20), lengths, size, overlap, has_bos)
    own = (column[plan.sequences != BOS] for column in (plan.sequences, plan.train_from, plan.stops))
    trained = Counter((document, at) for document, first, stop in zip(*own) for at in range(first, stop))
    assert trained == Counter((document, at) for document, length in enumerate(lengths) for at in range(length))
    assert plan.row_lengths.max() <= size
