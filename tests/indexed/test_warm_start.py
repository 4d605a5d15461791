"""A start reads only the files that changed, and many small files cost little."""

import gzip
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.processes import command
from tests.samples import chat, first_ids, numbered, write_jsonl
from tuning_data import DataError
from tuning_data.read.local_file import LocalFile
from tuning_data.store import file_index
from tuning_data.store.stamps import Stamp


@pytest.fixture
def read(monkeypatch):
    """The names of the files that are read, or hashed whole."""
    names, read_into, file_digest = set(), LocalFile.read_into, file_index.file_digest
    monkeypatch.setattr(LocalFile, "read_into", lambda file, *rest: names.add(file.name) or read_into(file, *rest))
    monkeypatch.setattr(file_index, "file_digest", lambda file: names.add(str(file)) or file_digest(file))
    return names


@pytest.fixture
def folder(small_shards):
    rows = [chat(f"question {number}", "answer") for number in range(200)]
    Path(write_jsonl("d/a.jsonl", rows[:50])).write_text(Path("d/a.jsonl").read_text() + "broken\n")
    Path("d/b.jsonl.gz").write_bytes(gzip.compress(Path(write_jsonl("plain", rows[50:100])).read_bytes()))
    Path("d/c.json").write_text(json.dumps(rows[100:150]))
    pq.write_table(pa.Table.from_pylist(rows[150:]), "d/d.parquet", row_group_size=10)
    Path("d/e.csv").write_text("prompt,completion\n" + "".join(f"question {at},answer\n" for at in range(99)))
    Path("d/f.txt").write_text("a line\n")
    return {"dataset": "d", "on_bad_row": "skip"}


def all_of(data):
    rows = data._served().train
    places = rows.origins(rows.lengths.argsort())
    return data.train_dataset.to_list(), [places.places(row) for row in range(len(rows.lengths))], data.report


@pytest.mark.parametrize("keys", [{}, {"tokenized_path": "saved"}])
def test_a_warm_start_reads_no_file_and_gives_the_same(make, folder, read, keys):
    cold = all_of(make(**folder, **keys))
    rejected = Path(cold[2].datasets["d"].rejected_file).read_text()
    assert len(read) == 6 and json.loads(rejected)["row"] == "broken"
    read.clear()
    assert all_of(make(**folder, **keys)) == cold and not read
    assert Path(cold[2].datasets["d"].rejected_file).read_text() == rejected


def test_other_planning_options_read_no_file(make, folder, read):
    make(**folder).prepare()
    read.clear()
    data = make({"path": "d", "max_samples": 70, "name": "other"}, on_bad_row="skip", max_length=64, eval_size=2)
    assert data.report.datasets["other"].rows_read == 70 and not read


def test_max_samples_reads_no_further_than_it_must(make, folder, read):
    def rows(count):
        read.clear()
        return make({"path": "d", "max_samples": count}, on_bad_row="skip").report.datasets["d"].rows_read

    assert rows(20) == 20 and read == {"d/a.jsonl"}
    assert rows(20) == 20 and not read
    assert rows(60) == 60 and read == {"d/a.jsonl", "d/b.jsonl.gz"}
    assert rows(None) == 301 and "d/a.jsonl" not in read


@pytest.mark.parametrize("keys", [{}, {"tokenized_path": "saved", "rebuild": True}])
def test_an_edit_that_keeps_size_and_time_is_seen(make, read, keys):
    paths = [write_jsonl("a.jsonl", numbered(5)), write_jsonl("b.jsonl", numbered(1, first=300))]
    make({"path": paths}, **keys).prepare()
    before = Path("b.jsonl").stat()
    write_jsonl("b.jsonl", numbered(1, first=400))
    os.utime("b.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    read.clear()
    assert first_ids(make({"path": paths}, **keys).train_dataset)[-1] == 400 and read == {"b.jsonl"}


def test_other_options_for_reading_read_again(make):
    Path("a.txt").write_text("one\ntwo\n\nthree\n")
    kinds = "line", "paragraph", "file"
    assert [len(make({"path": "a.txt", "document": kind}).train_dataset) for kind in kinds] == [3, 2, 1]


@pytest.mark.parametrize("pattern", ["*.index", "*.shard"])
def test_a_damaged_index_or_lost_shards_cost_only_time(make, folder, pattern):
    cold = all_of(make(**folder))
    for file in sorted(Path("cache").rglob(pattern))[::2]:
        file.write_bytes(file.read_bytes()[::-1])
    assert all_of(make(**folder)) == cold


def test_an_index_of_other_facts_is_as_none():
    stamp, index = Stamp.of("."), file_index.FileIndex(Path("cache"), ["a"], "key", str)
    index.put("a", stamp, "text")
    index.save()
    found = [file_index.FileIndex(Path("cache"), ["a"], "key", kind).get("a", stamp) for kind in (str, int)]
    assert found == ["text", None]


def test_a_file_whose_stamp_lies_cannot_poison_the_cache(make, monkeypatch):
    stamp = Stamp.of(write_jsonl("a.jsonl", numbered(5)))
    monkeypatch.setattr(Stamp, "of_status", lambda *_: stamp)
    make("a.jsonl").prepare()
    write_jsonl("a.jsonl", numbered(5, first=200))
    next(Path("cache").rglob("*.shard")).unlink()
    with pytest.raises(DataError, match="a.jsonl changed"):
        make("a.jsonl").prepare()


def test_pruning_removes_indexes(make, folder):
    make(**folder).prepare()
    assert command("cache", "prune", "--all", "--cache-dir", "cache") == 0 and not list(Path("cache").rglob("*.index"))


@pytest.fixture
def small_files():
    """Files of a few rows each, of two kinds. Gives each row's first id and place."""
    rng, expected = random.Random(0), []
    for number in range(500):
        rows = numbered(rng.randint(1, 3), first=100 + len(expected))
        if number % 7:
            name = write_jsonl(f"d/{number:03}.jsonl", rows)
            places = [f"{name}:{line + 1}" for line in range(len(rows))]
        else:
            Path("d").mkdir(exist_ok=True)
            pq.write_table(pa.Table.from_pylist(rows), name := f"d/{number:03}.parquet", row_group_size=2)
            places = [f"{name}, row {row + 1}" for row in range(len(rows))]
        expected += zip(first_ids(rows), places)
    return expected


def test_small_files_are_encoded_together_and_keep_their_places(make, small_files, read):
    rows = make("d")._served().train
    origins = rows.origins(rows.lengths.argsort(kind="stable"))
    assert [(100 + row, *origins.places(row)) for row in range(len(rows.lengths))] == small_files
    assert 1 < len(shards := set(Path("cache").rglob("*.shard"))) < 20

    read.clear()
    Path("d/250-new.jsonl").write_text('\n{"input_ids": [7, 7]}\nbroken\n')
    data = make("d", on_bad_row="skip")
    assert sorted(first_ids(data.train_dataset)) == [7, *(first for first, _ in small_files)]
    assert data.report.datasets["d"].bad_rows[0].startswith("d/250-new.jsonl:3: ")
    assert len(set(Path("cache").rglob("*.shard")) - shards) <= 2 and len(read) < 400
    assert first_ids(make({"path": "d", "max_samples": 77}, on_bad_row="skip").train_dataset) == list(range(100, 177))


def test_a_bundle_may_hold_known_and_new_shards_of_one_file(make):
    write_jsonl("d/b.jsonl", numbered(1))
    pq.write_table(pa.Table.from_pylist(numbered(20, first=2000)), "d/a.parquet", row_group_size=1)
    make({"path": "d", "max_samples": 3}).prepare()
    for number in range(40):
        write_jsonl(f"d/c{number}.jsonl", numbered(1))
    assert first_ids(make("d").train_dataset) == [*range(2000, 2020), *[100] * 41]


def test_a_broken_file_past_max_samples_stops_nothing(make):
    for number, row in enumerate(numbered(40)):
        write_jsonl(f"d/{number:02}.jsonl", [row])
    Path("d/04.jsonl.gz").write_bytes(b"no archive")
    assert first_ids(make({"path": "d", "max_samples": 5}).train_dataset) == list(range(100, 105))
    for rows in (6, None):
        with pytest.raises(DataError, match="Cannot read d/04.jsonl.gz"):
            make({"path": "d", "max_samples": rows}).prepare()
