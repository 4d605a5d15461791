import os
import pickle
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.megatron_core import write_with_megatron
from tests.processes import python
from tests.samples import documents, first_ids
from tuning_data import DataError
from tuning_data.store.mapped_shards import MappedShard
from tuning_data.store.megatron import Index, TokenFile, merge, read_pair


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


def write_sparse(documents, tokens, ids=()):
    """Zeros that take no room, but for the `(position, id)` pairs."""
    with open("a.idx", "wb") as index, open("a.bin", "wb") as file:
        Index(np.dtype("<u2"), np.full(documents, tokens, np.int32), np.arange(documents + 1)).write(index)
        file.truncate(2 * documents * tokens)
        for position, value in ids:
            file.seek(2 * position)
            file.write(np.uint16(value).tobytes())
    return "a"


def mappings():
    return sum(each.path == str(Path("a.bin").resolve()) for each in psutil.Process().memory_maps(grouped=False))


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the process's mappings")


@needs_linux
def test_indexed_data_serves_from_one_mapping_of_a_very_large_bin(make):
    prefix = write_sparse(2**13, 2**24, [(0, 5), (2**37 - 2**24, 7)])  # 256 GiB
    entries = [{"path": prefix, "name": name} for name in "ab"]
    rows = make(datasets=entries, stage="pt", packing=False, max_length=2**24).train_dataset
    assert len(rows) == 2**14 and mappings() == 1 and not list(Path("cache").rglob("*.shard"))
    assert pickle.loads(pickle.dumps(rows)).with_format("arrow")[2**13 - 1]["input_ids"][0][0].as_py() == 7
    assert mappings() == 1


SPAWNED = """
import pickle, psutil
opened = [shard.open() for shard in pickle.load(open("shards", "rb"))]
print(sum(each.path.endswith("/a.bin") for each in psutil.Process().memory_maps(grouped=False)))
"""


@needs_linux
def test_another_process_maps_the_bin_once_if_it_is_the_same():
    shards = MappedShard.all_of(write_sparse(64, 2**26))
    opened = [shard.open() for shard in shards]
    Path("shards").write_bytes(pickle.dumps(shards))
    assert len(opened) == 64 and Path("shards").stat().st_size < 10_000 and python("-c", SPAWNED).stdout == "1\n"
    replace("a.bin", b"")
    assert "DataError: a.bin changed while" in python("-c", SPAWNED).stderr


@needs_linux
def test_a_stream_maps_nothing(make):
    rows = iter(make(write_sparse(2**17, 2**14), stage="pt", streaming=True, buffer_size=2).train_dataset)
    assert next(rows)["input_ids"] and mappings() == 0


@pytest.mark.parametrize(
    ("tokens", "ids", "expected"),
    [
        (0, [], (0, 0)),
        (2, [(0, 9), (1, 4)], (4, 9)),
        (2**30, [], (0, 0)),
        (2**30, [(2**29 + 1, 9), (2**29 + 2**18 + 3, 11)], (0, 11)),
        (2**30 + 1, [(0, 3), (2**30, 12)], (0, 12)),
    ],
)
def test_the_range_of_ids_counts_holes_as_zeros(tokens, ids, expected):
    assert read_pair(write_sparse(1, tokens, ids))[0].id_range() == expected


def replace(name, content=None):
    Path("new").write_bytes(Path(name).read_bytes() if content is None else content)
    Path("new").replace(name)


def rewrite(name):
    """Keeps the size and the time of modification."""
    before = Path(name).stat()
    with open(name, "r+b") as file:
        file.write(b"\7")
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("change", [replace, rewrite, lambda name: os.truncate(name, 0), os.remove])
@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_a_pair_that_changes_while_it_is_in_use_is_an_error(make, llama2, small_shards, name, change):
    prefix = write_with_megatron("a", [[[5] * 512]] * 200)
    indexed = make(prefix, llama2, stage="pt").train_dataset
    stream = iter(make(prefix, llama2, stage="pt", streaming=True, buffer_size=2).train_dataset)
    unopened, sent = MappedShard.all_of(prefix)[0], pickle.dumps(indexed)
    assert indexed[0]["input_ids"] and next(stream)["input_ids"]
    change(name)
    uses = (
        lambda: indexed[1],
        lambda: list(stream),
        lambda: pickle.loads(sent)[0],
        lambda: unopened.open().tokens.ids,
    )
    for use in (*uses, unopened.file.id_range):
        with pytest.raises(DataError, match=f"^{name} (changed|was removed) while it was being read"):
            use()


def test_a_pair_that_changes_while_it_is_merged_leaves_nothing(monkeypatch):
    prefixes, copy = [write_with_megatron(name, [[[5, 6]]]) for name in "ab"], shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", lambda *files: rewrite("a.bin") or copy(*files))
    with pytest.raises(DataError, match=r"a\.bin changed"):
        merge(prefixes, "both")
    assert not list(Path().glob("*both*"))


def test_rows_are_served_after_a_change_of_folder_or_of_mode(make, monkeypatch):
    rows = make(write_with_megatron("a", [[[5, 6, 7]]]), stage="pt").train_dataset
    Path("a.bin").chmod(0o400)
    monkeypatch.chdir("cache")
    assert rows[0]["input_ids"] == [5, 6, 7]


def test_a_stream_copies_only_the_parts_that_it_has_open(make, small_shards, monkeypatch):
    prefix, copied, ids = write_with_megatron("a", [[[5] * 512]] * 200), [], MappedShard.ids
    monkeypatch.setattr(MappedShard, "ids", lambda self: copied.append(self.first_document) or ids(self))
    assert next(iter(make(prefix, stage="pt", streaming=True, buffer_size=8).train_dataset))["input_ids"]
    assert 0 < len(set(copied)) <= 10  # of 100


def test_a_pair_without_documents_is_empty(make):
    with pytest.raises(DataError, match="'a' is empty"):
        make(write_sparse(0, 1), stage="pt").prepare()


def test_a_warm_start_reads_no_token(make, llama2, gpt2, monkeypatch):
    prefix = write_with_megatron("a", [[[500 + number] * 9] for number in range(40)], np.uint16)
    make(prefix, gpt2, stage="pt").prepare()
    cold = make(prefix, gpt2, stage="pt", eval_size=0.2).eval_dataset.to_list()
    monkeypatch.delattr(TokenFile, "id_range")
    monkeypatch.delattr(MappedShard, "ids")
    assert make(prefix, gpt2, stage="pt", eval_size=0.2).eval_dataset.to_list() == cold
    with pytest.raises(DataError, match="holds the id 539"):
        make(prefix, llama2, stage="pt").prepare()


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
