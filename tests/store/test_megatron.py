from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.megatron_core import write_with_megatron
from tests.samples import documents, first_ids
from tuning_data import DataError
from tuning_data.store.megatron import Index, MappedShard


def test_pointers_do_not_overflow():
    with open("a.idx", "wb") as file:
        Index(np.dtype("<i4"), np.full(3, 400_000_000, np.int32), np.arange(4)).write(file)
    assert np.fromfile("a.idx", "<i8", 3, offset=34 + 12).tolist() == [0, 1_600_000_000, 3_200_000_000]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("streaming", [False, True])
def test_we_read_megatrons_files(make, dtype, streaming):
    prefix = write_with_megatron("a.b", [[[5, 6], [7, 2]], [[8, 9, 2]]], dtype)
    rows = make(prefix, stage="pt", max_length=16, streaming=streaming).train_dataset
    assert sorted(ids for ids, _ in documents(rows)) == [[5, 6, 7, 2], [8, 9, 2]]


def test_indexed_data_serves_from_the_bin_itself(make):
    rows = make(write_with_megatron("a", [[[5, 6, 7]]]), stage="pt").train_dataset
    with open("a.bin", "r+b") as file:  # a copy, in memory or in the cache, would not show this
        file.write(np.uint16(9).tobytes())
    assert rows[0]["input_ids"] == [9, 6, 7]


def test_a_stream_copies_only_the_parts_that_it_has_open(make, small_shards, monkeypatch):
    prefix, copied, ids = write_with_megatron("a", [[[5] * 512]] * 200), [], MappedShard.ids
    monkeypatch.setattr(MappedShard, "ids", lambda self: copied.append(self.first_document) or ids(self))
    assert next(iter(make(prefix, stage="pt", streaming=True, buffer_size=8).train_dataset))["input_ids"]
    assert 0 < len(set(copied)) <= 10  # of 100


def test_blends_mix_with_text_and_split(make, t5):
    for name, mark in (("a", 5), ("b", 6)):
        write_with_megatron(name, [[[mark] * 7 + [100 + n]] for n in range(300)])
    data = make(
        datasets=["0.3 a 0.5 b.bin", {"path": [{"text": "x " * 900}], "weight": 0.2, "eval_size": 0}],
        stage="pt",
        max_length=8,
        eval_size=10,
    )
    assert [own.share for own in data.report.datasets.values()] == pytest.approx([0.3, 0.5, 0.2], abs=0.005)
    assert not set(map(tuple, data.eval_dataset["a"]["input_ids"])) & set(map(tuple, data.train_dataset["input_ids"]))
    raw = make("a b", t5, stage="ul2", max_length=32).train_dataset["input_ids"]
    assert Counter(index for ids in raw for index in ids)[6] == 2100


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("a.bin", lambda data: data[:-2], "truncated"),
        ("a.idx", lambda data: data[:-8], "truncated"),
        ("a.idx", lambda data: b"nonsense" * 9, "not a Megatron index"),
        ("a.idx", lambda data: data[:17] + b"\7" + data[18:], "integer"),
        ("a.bin", lambda data: b"\xff" * len(data), "65535, beyond the tokenizer's vocabulary"),
        ("a.bin", None, "both"),
    ],
)
def test_a_bad_pair_says_so(make, file, damage, message):
    write_with_megatron("a", [[[1, 2, 3]], [[4, 5]]])
    Path(file).write_bytes(damage(Path(file).read_bytes())) if damage else Path(file).unlink()
    with pytest.raises(DataError, match=message):
        make("a", stage="pt").prepare()


@pytest.mark.parametrize("size", [3, 0.3])
def test_a_streamed_prefix_never_trains_on_its_held_out_documents(make, size):
    prefix = write_with_megatron("a", [[[number] * 4] for number in range(100, 130)])
    data = make(prefix, stage="pt", packing=False, streaming=True, eval_size=size)
    assert sorted(first_ids(data.eval_dataset) + first_ids(data.train_dataset)) == list(range(100, 130))


def test_a_prefix_may_start_at_home(make, monkeypatch, tmp_path):
    write_with_megatron("a", [[[5, 6]]])
    monkeypatch.setenv("HOME", str(tmp_path))
    assert make("~/a", stage="pt").train_dataset["input_ids"] == [[5, 6]]


def test_a_document_too_long_to_count_is_refused(make):
    with open("a.idx", "wb") as index, open("a.bin", "wb") as tokens:
        Index(np.dtype("u1"), np.full(2, 2**30, np.int32), np.array([0, 2])).write(index)
        tokens.truncate(2**31)  # sparse, so it takes no room
    with pytest.raises(DataError, match="over 2 billion tokens"):
        make("a", stage="pt").prepare()


def test_a_prefix_is_for_pt_and_ul2(make):
    with pytest.raises(DataError, match="fits the stages pt and ul2"):
        make(write_with_megatron("a", [[[5, 6]]])).prepare()


def test_a_saved_folder_notices_that_its_prefix_has_changed(make):
    make(write_with_megatron("a", [[[5, 6]]]), stage="pt", tokenized_path="saved").prepare()
    with pytest.raises(DataError, match=r"a\.bin of dataset 'a' is new or has changed"):
        make(write_with_megatron("a", [[[5, 7]]]), stage="pt", tokenized_path="saved").prepare()
