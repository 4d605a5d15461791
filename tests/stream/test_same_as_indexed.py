"""An option means the same in a stream as in indexed data."""

from collections import Counter
from pathlib import Path

import pytest

from tests.released import positions
from tests.released.inputs import write_inputs
from tests.samples import chats, documents, first_ids, numbered, write_jsonl
from tuning_data import DataError

TEXT = [{"input_ids": [number] * (5 + number % 23)} for number in range(100, 160)]
COUNTS = "rows_read", "rows_kept", "rows_cut", "dropped", "notes", "tokens", "trained_tokens", "tokens_cut"


@pytest.fixture
def both(make):
    return lambda *given, **keys: (make(*given, **keys), make(*given, **keys, streaming=True, buffer_size=16))


@pytest.mark.parametrize(
    ("entry", "keys"),
    [
        ({"path": chats(50), "max_samples": 30}, {"train_on": "last", "default_system": "s"}),
        ({"path": chats(50), "max_length": 60}, {"overflow": "drop", "packing": True}),
        (
            {"path": [*chats(30), {"x": 1}], "handlers": [lambda row: None if "7 " in str(row) else row]},
            {"on_bad_row": "skip"},
        ),
        ({"path": TEXT}, {"stage": "pt", "max_length": 8, "packing": False, "overlap": 2, "bos_every_row": True}),
        ({"path": TEXT}, {"stage": "pt", "max_length": 8, "pack_documents": "best_fit"}),
    ],
)
def test_the_documents_and_the_counts_are_equal(both, entry, keys):
    indexed, streamed = both(entry, **keys)
    assert sorted(documents(streamed.train_dataset)) == sorted(documents(indexed.train_dataset))
    one, other = (data.report.to_dict()["datasets"]["rows"] for data in (indexed, streamed))
    assert [one[name] for name in COUNTS] == [other[name] for name in COUNTS]


@pytest.mark.parametrize("seed", range(3))
def test_a_fraction_holds_out_the_same_rows_but_for_the_last_few(both, seed):
    exact, close = (set(first_ids(data.eval_dataset)) for data in both(numbered(300), eval_size=0.2, seed=seed))
    assert len(exact) == 60 and (exact <= close or close <= exact) and len(exact ^ close) < 20


def test_a_count_holds_out_as_many_rows_and_in_a_stream_the_first(both):
    indexed, streamed = both(numbered(40), eval_size=5)
    assert first_ids(streamed.eval_dataset) == list(range(100, 105)) != first_ids(indexed.eval_dataset)
    for data in (indexed, streamed):
        assert sorted(first_ids(data.train_dataset) + first_ids(data.eval_dataset)) == list(range(100, 140))
        assert data.report.datasets["rows"].rows_held_out == 5


@pytest.mark.parametrize("packing", [False, True])
def test_subsample_by_rows_takes_a_share_of_every_long_document(both, packing):
    entry = {"path": numbered(40, length=400), "subsample": 0.25, "subsample_by": "rows"}
    for data in both(entry, stage="pt", max_length=10, packing=packing):
        rows = Counter(first_ids(data.train_dataset))
        assert rows.total() == pytest.approx(400, abs=2) and len(rows) == 40 and max(rows.values()) < 25
        assert data.report.datasets["rows"].tokens == 10 * rows.total()


def test_rows_that_subsampling_leaves_nothing_of_are_counted(both):
    for data in both({"path": chats(200), "subsample": 0.25, "subsample_by": "rows"}, max_length=70):
        served, report = len(list(data.train_dataset)), data.report.datasets["rows"]
        assert served == pytest.approx(50, abs=4) and 0 < report.rows_cut < served
        assert (report.rows_kept, report.dropped) == (served, {"subsample": 200 - served})


@pytest.mark.parametrize("unit", ["documents", "rows"])
def test_weights_are_shares_of_what_subsampling_leaves(both, unit):
    entries = [{"path": numbered(1600, first=1000), "subsample": 0.25, "subsample_by": unit}, numbered(900, first=3000)]
    for data in both(datasets=entries, mix="interleave"):
        served = Counter(index < 3000 for index in first_ids(data.train_dataset))
        assert served[True] / served.total() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("repeats", "times"), [(3, {3}), (2.5, {2, 3}), (0.25, {1})])
@pytest.mark.parametrize("lanes", [1, 3])
def test_repeats_serve_each_row_so_often(make, repeats, times, lanes):
    entry = {"path": [*numbered(120), {"x": 1}], "repeats": repeats, "on_bad_row": "skip"}
    indexed, streamed = make(entry), make(entry, streaming=True, buffer_size=64, lanes=lanes)
    for data in (indexed, streamed):
        served, report = Counter(first_ids(data.train_dataset)), data.report.datasets["rows"]
        assert served.total() == pytest.approx(120 * repeats, abs=2) and set(served.values()) == times
        assert (report.rows_read, report.rows_kept, report.repeats) == (121, len(served), repeats)
        assert report.tokens == 4 * served.total() and f"{repeats:.2f}" in str(data.report)
        assert len(Path(report.rejected_file).read_text().splitlines()) == 1


def test_a_stream_gives_every_row_before_it_repeats_any_and_draws_anew_each_epoch(make):
    loader = make({"path": numbered(64), "repeats": 1.5}, streaming=True, buffer_size=16).train_dataloader(96)
    first, second = (batch["input_ids"][:, 0].tolist() for _ in range(2) for batch in loader)
    assert len(set(first[:64])) == 64 and len(set(first[64:])) == 32 and set(first[64:]) != set(second[64:])


def test_repeats_of_rows_too_few_for_the_lanes(make):
    dataset = make({"path": numbered(1), "repeats": 2}, streaming=True, lanes=4).train_dataset
    assert first_ids(dataset) == [100, 100]
    with pytest.raises(DataError, match="left empty"):
        list(make({"path": numbered(3, length=1), "repeats": 10**9}, streaming=True).train_dataset)


@pytest.mark.parametrize("seed", range(4))
def test_a_lane_that_is_seldom_dealt_a_usable_row_still_gives_its_repeats(make, seed):
    for name, length in (("a", 4), ("b", 1), ("c", 1)):
        write_jsonl(f"files/{name}.jsonl", numbered(1, length))
    assert len(list(make({"path": "files", "repeats": 10}, streaming=True, lanes=2, seed=seed).train_dataset)) == 10
    with pytest.raises(DataError, match="Raise `repeats`"):
        list(make({"path": numbered(1), "repeats": 1e-9}, streaming=True, seed=seed).train_dataset)


def test_repeats_with_subsampling_count_no_row_twice(both):
    entry = {"path": numbered(200), "repeats": 3, "subsample": 0.5, "subsample_by": "rows"}
    for data in both(entry):
        served, report = len(list(data.train_dataset)), data.report.datasets["rows"]
        assert served == pytest.approx(300, abs=4) and 150 < report.rows_kept <= report.rows_read == 200


@pytest.mark.parametrize("keys", [{}, {"packing": True}, {"tokenized_path": "saved"}], ids=str)
def test_batch_tokens_fills_batches_with_the_same_documents(make, keys):
    keys = {"max_length": 32, "batch_tokens": 96} | keys
    found = []
    for data in (make(TEXT, **keys), make(TEXT, **keys, streaming=True, buffer_size=30)):
        batches = list(data.train_dataloader(1))
        assert all(batch["input_ids"].numel() <= 96 for batch in batches) and len(batches) < 16
        widths = [batch["input_ids"].shape[1] for batch in batches[:6]]
        assert keys.get("packing") or widths != sorted(widths, reverse=True)
        labels = Counter(index for batch in batches for index in batch["labels"].flatten().tolist())
        found.append({index: count for index, count in labels.items() if index >= 100})
    assert found[0].keys() == found[1].keys() == set(range(100, 160)) and found[0] == found[1]


@pytest.mark.parametrize("unit", ["rows", "tokens"])
def test_share_is_of_what_was_served_and_not_of_what_was_read_ahead(make, unit):
    entries = [{"path": numbered(300), "weight": 3}, {"path": numbered(3000, first=1000), "weight": 1}]
    whole, begun = (make(datasets=entries, streaming=True, mix_by=unit, buffer_size=size) for size in (16384, 200))
    served = Counter(index < 1000 for index in first_ids(whole.train_dataset))
    next(iter(begun.train_dataloader(4, num_workers=1)))
    assert served[True] / served.total() == 0.75
    assert [[own.share for own in data.report.datasets.values()] for data in (whole, begun)] == [[0.75, 0.25]] * 2


def test_a_run_that_began_subsampling_by_documents_goes_on_so_from_its_later_checkpoints(smol, caplog):
    write_inputs()
    data = positions.data_of("subsample_by_rows", {"smol": smol})
    old, later, fresh = (data.train_dataloader(2) for _ in range(3))
    old.load_state_dict(positions.sample_of("subsample_by_rows")["position"])
    list(old)
    assert "goes on being subsampled by documents" in caplog.text
    later.load_state_dict(old.state_dict())
    fresh.set_epoch(1)
    one, other, new = ([batch["input_ids"].tolist() for batch in loader] for loader in (old, later, fresh))
    assert one == other != new
    with pytest.raises(DataError, match="edition 99.*Upgrade"):
        later.load_state_dict(old.state_dict() | {"rules": {"edition": 99}})
