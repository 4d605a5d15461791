"""Local files that change while they are read."""

import gzip
import os
import shutil
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.processes import command
from tests.samples import SMOL, first_ids, numbered, write_jsonl
from tuning_data import DataError
from tuning_data.indexed import prepare
from tuning_data.read.shards import Shard
from tuning_data.store import stamps

ROWS = numbered(600)


def write(name, rows):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name, row_group_size=50)
    elif name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(Path(write_jsonl("plain", rows)).read_bytes()))
    else:
        write_jsonl(name, rows)
    return name


def keeping_size_and_time(name):
    status = Path(name).stat()
    Path(name).write_bytes(Path(name).read_bytes().replace(b"1", b"2"))
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "emptied": lambda name: Path(name).write_bytes(b""),
    "appended": lambda name: Path(name).write_bytes(2 * Path(name).read_bytes()),
    "replaced": lambda name: Path(write(f"new-{name}", ROWS[::-1])).replace(name),
    "removed": os.remove,
    "disguised": keeping_size_and_time,
}


@pytest.fixture
def at_third_shard(monkeypatch, small_shards):
    def at_third_shard(action):
        seen, digest = [], Shard.digest

        def counting(shard):
            seen.append(shard)
            if len(seen) == 3:
                action()
            return digest(shard)

        monkeypatch.setattr(Shard, "digest", counting)

    return at_third_shard


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_build_names_the_file_and_keeps_nothing(make, at_third_shard, name, change):
    at_third_shard(lambda: CHANGES[change](name))
    with pytest.raises(DataError, match=f"^{name} (changed|was removed) while it was being read"):
        make(write(name, ROWS), tokenized_path="saved", on_bad_row="skip").prepare()
    assert not list(Path().glob("*saved*"))
    assert first_ids(make(write(name, ROWS[:90])).train_dataset) == first_ids(ROWS[:90])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_stream_names_the_file(make, small_shards, name, change):
    rows = iter(make(write(name, ROWS), streaming=True, buffer_size=16).train_dataset)
    served = list(islice(rows, 20))
    CHANGES[change](name)
    with pytest.raises(DataError, match=f"^{name} (changed|was removed) while"):
        for row in rows:
            served.append(row)
    assert len(set(first_ids(served))) == len(served) and set(first_ids(served)) < set(first_ids(ROWS))


def test_a_change_between_two_passes_is_refused(make):
    data = make(write("a.jsonl", ROWS), streaming=True)
    assert len(list(data.train_dataset)) == 600
    write("a.jsonl", ROWS[:10])
    with pytest.raises(DataError, match="a.jsonl changed"):
        list(data.train_dataset)


def test_a_file_that_was_read_already_may_not_change_either(make, at_third_shard):
    at_third_shard(lambda: write("a.jsonl", ROWS[:2]))
    with pytest.raises(DataError, match="^a.jsonl changed"):
        make({"path": [write("a.jsonl", ROWS[:1]), write("b.jsonl", ROWS)]}).prepare()


def test_a_saved_folder_is_made_from_the_files_that_it_describes(make, monkeypatch):
    describe = prepare.provenance_of
    monkeypatch.setattr(prepare, "provenance_of", lambda pipeline: [describe(pipeline), write("a.jsonl", ROWS[:2])][0])
    with pytest.raises(DataError, match="^a.jsonl changed"):
        make(write("a.jsonl", ROWS), tokenized_path="saved").prepare()
    assert not Path("saved").exists()


def test_a_file_that_joins_a_folder_meanwhile_waits_for_the_next_start(make, at_third_shard):
    at_third_shard(lambda: write("d/b.jsonl", ROWS[:1]))
    assert len(make(Path(write("d/a.jsonl", ROWS)).parent, tokenized_path="saved").train_dataset) == 600


def test_a_path_through_a_link_and_back_is_the_systems(make):
    write("real/sub/b.jsonl", ROWS[:1]), write("real/a.jsonl", ROWS[:2]), write("a.jsonl", ROWS[:3])
    Path("link").symlink_to("real/sub")
    assert len(make("link/../a.jsonl").train_dataset) == 2


@pytest.mark.parametrize(("kind", "holds"), [("ext4", False), ("fuse.gcsfuse", True)])
def test_another_inode_is_another_file_unless_the_disk_renumbers_them(monkeypatch, kind, holds):
    mounts = [SimpleNamespace(fstype=kind, mountpoint=Path.cwd()), SimpleNamespace(fstype="fuse", mountpoint="/other")]
    monkeypatch.setattr(stamps.psutil, "disk_partitions", lambda **_: mounts)
    assert stamps.Stamp(1, 2, 3, 4, ()).holds(stamps.Stamp(1, 2, 3, 5, ()), "a.jsonl") == holds


def test_the_megatron_command_writes_nothing(small_shards, monkeypatch):
    write_jsonl("a.jsonl", [{"text": f"row {number}"} for number in range(600)])
    split = Shard.rows.func
    monkeypatch.setattr(Shard, "rows", property(lambda shard: [CHANGES["emptied"]("a.jsonl"), split(shard)][1]))
    tokenizer = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", SMOL
    assert command("megatron", "--input", "a.jsonl", "--output-prefix", "out", *tokenizer)
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize("action", [lambda: Path("a.jsonl").chmod(0o400), lambda: os.link("a.jsonl", "backup")])
def test_permissions_and_links_are_no_change(make, at_third_shard, action):
    at_third_shard(action)
    assert first_ids(make(write("a.jsonl", ROWS)).train_dataset) == first_ids(ROWS)


def test_a_stream_outlives_a_change_of_the_working_folder(make, monkeypatch):
    data = make(write("a.jsonl", ROWS), streaming=True).prepare()
    monkeypatch.chdir(shutil.copytree(Path.cwd(), "other", ignore=lambda *_: ["other", "a.jsonl"]))
    assert len(list(data.train_dataset)) == 600


@pytest.mark.parametrize(("changed", "wait"), [(99.995, 0.015), (99.0, 1.0), (99.5, None), (97.0, None), (101.5, None)])
def test_a_stamp_waits_out_the_tick_of_a_fresh_file(monkeypatch, changed, wait):
    waits, stamp = [], stamps.Stamp(0, 0, round(changed * 1e9), 0, ())
    monkeypatch.setattr(stamps.Stamp, "of_status", lambda _: stamp)
    monkeypatch.setattr(stamps, "time", type("Clock", (), {"time": lambda: 100.0, "sleep": waits.append}))
    assert stamps.Stamp.of(".") == stamp and waits == ([pytest.approx(wait)] if wait else [])
