from collections import Counter

import numpy as np
import pytest

from tests.samples import chat, documents, first_ids, numbered, sentences
from tuning_data import ConfigError, DataError


def dataset(name, count, first, length=4, **keys):
    return {"name": name, "path": numbered(count, length, first), **keys}


def test_one_dataset_stays_in_file_order(make):
    assert first_ids(make(numbered(50)).train_dataset) == list(range(100, 150))


@pytest.mark.parametrize("mix_by", ["rows", "tokens", "trained_tokens"])
@pytest.mark.parametrize("stop", ["first_exhausted", "all_exhausted"])
def test_weights_are_met_evenly_along_the_run(make, mix_by, stop):
    rng = np.random.default_rng(0)

    def rows(mark, count, longest, untrained):
        lengths = rng.integers(untrained + 2, longest, count).tolist()
        return [{"input_ids": [mark] * n, "labels": [-100] * untrained + [mark] * (n - untrained)} for n in lengths]

    entries = [(rows(0, 3000, 9, 1), 0.7), (rows(1, 1500, 30, 6), 0.2), (rows(2, 900, 20, 0), 0.1)]
    data = make(datasets=[{"path": own, "weight": 10 * weight} for own, weight in entries], mix_by=mix_by, stop=stop)
    served = data.train_dataset.to_list()
    cost = {
        "rows": lambda row: 1,
        "tokens": lambda row: len(row["labels"]),
        "trained_tokens": lambda row: sum(x >= 0 for x in row["labels"]),
    }[mix_by]
    for part in (served, served[: len(served) // 3], served[-len(served) // 3 :]):
        spent = np.bincount(first_ids(part), list(map(cost, part)))
        assert spent / spent.sum() == pytest.approx([0.7, 0.2, 0.1], abs=0.005)
    assert [own.share for own in data.report.datasets.values()] == pytest.approx([0.7, 0.2, 0.1], abs=0.005)
    assert all(own.rows_read == own.rows_kept + sum(own.dropped.values()) for own in data.report.datasets.values())


@pytest.mark.parametrize(
    ("stop", "small", "large"),
    [
        ("first_exhausted", [1, 1], [1] * 2),
        ("all_exhausted", [4, 5], [1] * 9),
        ("all_exhausted_without_replacement", [1, 1], [1] * 9),
    ],
)
def test_stop_rules(make, stop, small, large):
    data = make(datasets=[dataset("a", 2, 100), dataset("b", 9, 200)], mix="interleave", stop=stop)
    counts = Counter(first_ids(data.train_dataset))
    assert [sorted(n for index, n in counts.items() if index // 100 == own) for own in (1, 2)] == [small, large]
    assert data.report.datasets["a"].repeats == sum(small) / 2
    assert sum(data.report.datasets["b"].dropped.values()) == 9 - len(large)


def test_a_packed_mix_stays_even(make):
    data = make(
        datasets=[dataset("a", 900, 1000, 3, weight=3), dataset("b", 300, 2000, 7, weight=1)],
        packing=True,
        max_length=32,
    )
    marks = [ids[0] // 1000 for ids, _ in documents(data.train_dataset)]
    assert marks[: len(marks) // 4].count(1) / (len(marks) // 4) == pytest.approx(0.75, abs=0.05)


def test_text_mixes_into_conversations_and_is_split(make, smol):
    text = " ".join(sentences(20))
    rows = make(datasets=[[chat("a", "b")], [{"text": text}]], max_length=64, overflow="error").train_dataset.to_list()
    assert smol.decode([index for row in rows[1:] for index in row["labels"]]) == text + smol.eos_token


@pytest.mark.parametrize(
    ("keys", "counts"),
    [
        ({"num_samples": 4}, {1: 4}),
        ({"num_samples": 25}, {2: 5, 3: 5}),
        ({"repeats": 2}, {2: 10}),
        ({"subsample": 0.3}, {1: 3}),
    ],
)
def test_sampling_is_seeded_and_fair(make, keys, counts):
    first, again, other = (
        first_ids(make(dataset("a", 10, 100, **keys), seed=seed).train_dataset) for seed in (1, 1, 2)
    )
    assert Counter(Counter(first).values()) == counts
    assert first == again and (first != other or "repeats" in keys)


def test_max_samples_ignores_what_follows(make):
    assert first_ids(make({"path": [*numbered(3), {"broken": 1}], "max_samples": 2}).train_dataset) == [100, 101]


def test_subsampling_rows_of_text(make):
    entry = {"path": [{"input_ids": list(range(400))}], "subsample": 0.25, "subsample_by": "rows"}
    assert len(make(entry, stage="pt", max_length=10).train_dataset) == 10


def test_deduplication_and_lengths_per_dataset(make):
    data = make(datasets=[{"path": numbered(3) * 2, "deduplicate": True}, dataset("b", 1, 200, 9, max_length=5)])
    assert list(map(len, data.train_dataset["input_ids"])) == [4, 4, 4, 5]
    assert data.report.datasets["rows"].dropped == {"duplicate": 3}


def test_copies_never_cross_the_split(make):
    data = make(datasets=[{"path": numbered(50) * 2, "eval_size": 10, "num_samples": 500}, dataset("copy", 50, 100)])
    held = first_ids(data.eval_dataset)
    assert len(held) == 10 and not set(held) & set(first_ids(data.train_dataset))
    assert data.report.datasets["copy"].dropped == {"copy of a held-out row": 5}


def test_pieces_of_a_document_never_cross_the_split(make):
    data = make(numbered(20, 25), stage="pt", max_length=8, eval_size=0.2)
    held, kept = (
        {index for ids in part["input_ids"] for index in ids} for part in (data.eval_dataset, data.train_dataset)
    )
    assert (len(held), len(kept), held & kept) == (4, 16, set())


def test_appending_rows_moves_few_old_ones(make):
    before, after = (set(first_ids(make(numbered(count), eval_size=0.1).eval_dataset)) for count in (1000, 1100))
    assert (len(before), len(after)) == (100, 110)
    assert len(before ^ {index for index in after if index < 1100}) <= 10


def test_evaluation_sets_keep_their_names_or_merge(make):
    keys = {
        "datasets": [dataset("a", 9, 100), dataset("b", 9, 200, eval_size=0)],
        "eval_datasets": [dataset("c", 3, 300)],
        "eval_size": 2,
    }
    assert {name: len(own) for name, own in make(**keys).eval_dataset.items()} == {"a": 2, "c": 3}
    assert len(make(**keys, merge_eval=True).eval_dataset) == 5
    assert make(numbered(3)).eval_dataset is None
    with pytest.raises(DataError, match="leaves none"):
        make(numbered(3), eval_size=3).prepare()


@pytest.mark.parametrize("seed", range(5))
def test_a_count_is_met_by_passing_over_copies_that_would_overshoot_it(make, seed):
    data = make(numbered(30) * 5 + numbered(6, first=200), eval_size=7, seed=seed)
    held = first_ids(data.eval_dataset)
    assert len(held) == 7 and not set(held) & set(first_ids(data.train_dataset))


@pytest.mark.parametrize(
    ("stop", "error", "message"),
    [
        ("first_exhausted", DataError, "'b' gives no row before the mix stops"),
        ("all_exhausted", ConfigError, "past 2 billion rows"),
    ],
)
def test_weights_too_far_apart_are_refused(make, stop, error, message):
    with pytest.raises(error, match=f"{message}.*`weight`"):
        make(datasets=[dataset("a", 5, 100), dataset("b", 5, 200, weight=1e-10)], stop=stop).prepare()


@pytest.mark.parametrize(
    ("large", "keys"),
    [
        ({"path": numbered(100)}, {}),
        ({"path": numbered(1, 400)}, {"stage": "pt", "max_length": 4}),
        ({"path": numbered(100), "num_samples": 32}, {"stop": "all_exhausted"}),
    ],
    ids=["rows", "one long document", "drawn"],
)
def test_repeats_is_below_one_for_a_dataset_that_is_served_in_part(make, large, keys):
    entries = [large | {"name": "large", "weight": 1}, {"path": numbered(32, first=900), "name": "small", "weight": 1}]
    report = make(datasets=entries, **keys).report
    assert [own.repeats for own in report.datasets.values()] == [0.32, 1]
    assert " 0.32\n" in str(report) and "large: 68% of its training rows go unused" in str(report)
    assert str(report).count("unused") == 1
