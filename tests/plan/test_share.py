"""Prefix trees, and packs whose size is their distinct tokens."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.plan.ledgers import planned, shard
from tests.traces import distinct_prefixes
from tuning_data.collators._tree import collate_tree
from tuning_data.plan import share
from tuning_data.plan.prefix_tree import PrefixTree
from tuning_data.plan.run import plan_run
from tuning_data.store.ragged import Ragged
from tuning_data.store.rows import as_dicts
from tuning_data.tasks.columns import CausalRows


def forest(rng, count, longest=12, letters=3):
    """Sequences that often start as an earlier one does, or equal it, each with a span to train."""
    sequences = [[]]
    for _ in range(count):
        start = rng.choice(sequences)[: rng.randint(0, longest)]
        sequences.append((start + rng.choices(range(letters), k=rng.randint(2 * (len(start) < 2), 6)))[:longest])
    return [(ids, sorted(rng.sample(range(1, len(ids) + 1), 2))) for ids in sequences[1:]]


def packs_of(sequences, rows=None, entries=None, packs="best_fit", **keys):
    """The packs as a collator is given them, and the report."""
    block = shard([len(ids) for ids, _ in sequences], [span for _, span in sequences])
    block = replace(block, tokens=replace(block.tokens, ids=Ragged.of([ids for ids, _ in sequences])))
    block = block if rows is None else replace(block, example_rows=np.array(rows, np.int32))
    planner, ledgers = planned(block, entries=entries, packs=packs, **{"share_prefixes": True} | keys)
    run = plan_run(replace(planner, common_prefixes="of rows"), ledgers, [])
    served = CausalRows(ledgers[0].store, run.train, None, packed=True, isolated=True)
    return as_dicts(served, np.arange(len(run.train)), served.schema.names, arrays=False), run.report


def as_row(ids, span):
    return {"input_ids": ids, "labels": [each if span[0] <= at < span[1] else -100 for at, each in enumerate(ids)]}


def lessons_in(batch):
    """Read from the line as the model does: each node's path, and the label one place on."""
    tree, ids, labels = batch["prefix_tree"], batch["input_ids"][0].numpy(), batch["labels"][0].tolist()
    assert labels[0] == -100 and batch["position_ids"][0].tolist() == [
        len(tree.ancestors(at)) for at in range(len(ids))
    ]
    paths = ([each for each in range(at + 1) if at < tree.ends[each]] for at in range(len(ids)))
    return sorted((*ids[path].tolist(), label) for path, label in zip(paths, labels[1:]) if label != -100)


def lessons_of(sequences):
    return sorted(tuple(ids[: at + 1]) for ids, span in sequences for at in range(*span))


def test_the_worked_example_is_true():
    tree = PrefixTree([np.frombuffer(text, np.uint8) for text in (b"abcd", b"abe", b"xy")])
    assert tree.in_line(np.frombuffer(b"abcdabexy", np.uint8)).tobytes() == b"abcdexy"
    assert tree.depths.tolist() == [0, 1, 2, 3, 2, 0, 1] and tree.paths.values.tolist() == [0, 1, 2, 3, 0, 1, 4, 5, 6]
    assert tree.branch_edges.tolist() == [0, 4, 5, 7]


@pytest.mark.parametrize("seed", range(40))
def test_a_batch_teaches_what_its_rows_do_and_each_lesson_as_often(seed):
    sequences = forest(random.Random(seed), 1 + seed)
    assert lessons_in(collate_tree([as_row(*each) for each in sequences])) == lessons_of(sequences)
    untrained = collate_tree([as_row(ids, (0, 0)) for ids, _ in sequences])
    assert untrained["input_ids"].numel() == distinct_prefixes(sequences)


@pytest.mark.parametrize("seed", range(60))
def test_packs_lose_nothing_and_never_compute_more_than_max_length(seed, monkeypatch):
    monkeypatch.setattr(share, "_SORT_KEY_TOKENS", 1 if seed % 2 else 1 << 20)
    rng, limit = random.Random(seed), 40 + seed
    sequences = forest(rng, 80, longest=40, letters=2 + seed % 5)
    repeats = 1 + seed % 3
    packs, report = packs_of(sequences, entries=[{"repeats": repeats}], max_length=limit)
    batches = [collate_tree([pack]) for pack in packs]
    assert sorted(lesson for batch in batches for lesson in lessons_in(batch)) == lessons_of(sequences * repeats)
    sizes = [batch["input_ids"].numel() for batch in batches]
    assert max(sizes) <= limit and sum(sizes) <= report.datasets["a"].tokens - report.shared_tokens


def conversation(system, number, turns=3):
    """A row for each turn, of which only the last 5 tokens are trained and not in the history of the next."""
    history = [system] * 100
    for turn in range(turns):
        history = history + [1000 + number] * 10 + [1 + turn] * 10
        yield history + [0] * 5, (len(history), len(history) + 5)


def test_conversations_stay_together_and_so_do_those_with_one_system_prompt():
    sequences = [row for number in range(40) for row in conversation(7 + number % 2, number)]
    packs, report = packs_of(sequences, max_length=100 + 4 * 75)
    assert [len(pack["seq_lengths"]) for pack in packs] == [12] * 10 and report.pack_fill == 1
    assert all(collate_tree([pack])["input_ids"].numel() == 400 for pack in packs)
    assert report.shared_tokens == report.datasets["a"].tokens - 4000


def test_without_packing_a_row_is_one_conversation_or_as_much_of_it_as_fits():
    sequences = [row for number in range(4) for row in conversation(7, number)]
    packs, _ = packs_of(sequences, np.arange(12) // 3, packs=None, max_length=999)
    assert [(len(pack["seq_lengths"]), pack["input_ids"][100]) for pack in packs] == [(3, 1000 + n) for n in range(4)]
    packs, _ = packs_of(sequences, np.arange(12) // 3, packs=None, max_length=170)
    assert [len(pack["seq_lengths"]) for pack in packs] == [1, 2] * 4


def test_the_copies_of_a_repeated_row_are_not_drawn_together():
    sequences = [([7] * 20 + [number] * (30 + number), (48 + number, 50 + number)) for number in range(8, 28)]
    packs, _ = packs_of(sequences, entries=[{"repeats": 3}], max_length=90)
    assert [len(pack["seq_lengths"]) for pack in packs].count(3) == 0
    assert sum(len(pack["seq_lengths"]) for pack in packs) == 60


def test_rows_that_share_a_few_words_are_not_sorted_into_packs():
    sequences = [([number % 4] * 3 + [10 + number] * 17, (10, 20)) for number in range(40)]
    packs, _ = packs_of(sequences, max_length=80)
    assert all(sorted(pack["input_ids"][::20]) == [0, 1, 2, 3] for pack in packs)


def test_the_saving_of_many_rows_is_estimated_from_a_sample():
    sequences = [row for number in range(2000) for row in conversation(7, number)]
    exact, estimate = (packs_of(sequences, max_length=1000, share_prefixes=on)[1].shared_tokens for on in (True, False))
    assert estimate == pytest.approx(exact, rel=0.03) and estimate != exact
