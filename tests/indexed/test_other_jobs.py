"""Jobs that share a cache or a `tokenized_path`."""

import gc
import os
import pickle
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.samples import first_ids, numbered, write_jsonl
from tuning_data import DataError
from tuning_data.store import folder_use, tokenized_path
from tuning_data.store.saved_rows import SavedRows

OLD, NEW = numbered(6), numbered(9, first=300)
KEYS = {"dataset": "a.jsonl", "tokenized_path": "saved", "rebuild": True}


def beside():
    return [path.suffix for path in Path().glob(".saved.*")]


def rebuild(make, rows=NEW, **keys):
    write_jsonl("a.jsonl", rows)
    return make(**KEYS | keys).prepare()


def test_spawned_workers_serve_the_folder_that_their_job_opened(make):
    running = rebuild(make, OLD).train_dataset
    for rows in (numbered(2, first=200), NEW):
        assert first_ids(rebuild(make, rows).train_dataset) == first_ids(rows)
    loader = DataLoader(running, None, num_workers=1, multiprocessing_context="spawn")
    assert first_ids(loader) == first_ids(OLD)
    gc.collect()
    assert beside() == [".replaced"]
    del running, loader
    gc.collect()
    assert not beside()


def test_a_stream_and_the_origins_outlive_a_rebuild_too(make):
    running = rebuild(make, OLD, streaming=True)
    rebuild(make)
    stream = pickle.loads(pickle.dumps(running.train_dataset))
    assert sorted(first_ids(stream)) == first_ids(OLD)
    rows = running._served().train.buffers.rows
    assert rows.origins(rows.lengths.argsort(kind="stable")).places(5) == ["a.jsonl:6"]


def test_text_for_a_trainer_keeps_its_origins_through_a_rebuild(make):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    running = rebuild(make, [pair] * 2, stage="dpo")._served().train
    rebuild(make, [pair], stage="dpo")
    assert pickle.loads(pickle.dumps(running)).origins(np.arange(2)).places(1) == ["a.jsonl:2"]


def test_a_folder_that_is_removed_by_hand_is_named(make):
    sent_to_a_worker = pickle.dumps(rebuild(make, OLD).train_dataset)
    shutil.rmtree("saved")
    rebuild(make)
    Path("saved/tuning_data.json").write_text("{")  # as while it is being copied back
    with pytest.raises(DataError, match="saved was removed or replaced while it was in use"):
        pickle.loads(sent_to_a_worker)


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_folder_that_moves_while_it_is_opened_is_followed(make, monkeypatch, is_gone):
    manifest = (rebuild(make, OLD), tokenized_path.read_manifest(Path("saved")))[1]
    write_jsonl("b.jsonl", NEW)
    make("b.jsonl", tokenized_path="other").prepare()
    begin = folder_use.FolderUse.__init__

    def moving(use, folder, place):
        begin(use, folder, place)
        if place == folder:
            folder.rename(folder_use.name_when_replaced(folder))
            Path("other").rename("elsewhere" if is_gone else folder)

    monkeypatch.setattr(folder_use.FolderUse, "__init__", moving)
    monkeypatch.setattr(folder_use, "remove_unused", lambda *_: None)
    assert len(SavedRows(Path("saved"), manifest, "train").lengths) == len(OLD)


def test_a_folder_that_is_rebuilt_as_it_is_checked_is_not_called_damaged(make):
    manifest = (rebuild(make, OLD), tokenized_path.read_manifest(Path("saved")))[1]
    rebuild(make)
    with pytest.raises(DataError, match="^Another job rebuilt the tokenized_path saved"):
        tokenized_path.check_contents(Path("saved"), manifest, Path("cache"), thoroughly=True)


def test_a_save_leaves_another_that_is_under_way_alone(make, monkeypatch):
    write_origins = tokenized_path.write_origins

    def interrupted(*arguments):
        monkeypatch.setattr(tokenized_path, "write_origins", write_origins)
        make(**KEYS, cache_dir="another").prepare()
        return write_origins(*arguments)

    monkeypatch.setattr(tokenized_path, "write_origins", interrupted)
    assert first_ids(rebuild(make).train_dataset) == first_ids(NEW)


def test_without_shared_locks_the_earlier_folder_goes_at_once(make, monkeypatch):
    monkeypatch.setattr(folder_use, "_HAS_SHARED_LOCKS", False)
    running = rebuild(make, OLD)
    assert len(rebuild(make).train_dataset) == 9 and len(running.train_dataset) == 6 and not beside()


def asking(row):
    if row["input_ids"][0] == 102 and Path("down").exists():
        raise ConnectionError("the service is down")
    return row


def test_a_job_that_stops_at_a_bad_row_tries_it_again_and_harms_none_that_skips_it(make):
    entry = {"path": write_jsonl("a.jsonl", OLD), "handlers": [asking]}
    Path("down").touch()
    with pytest.raises(DataError, match="a.jsonl:3: .*is down"):
        make(entry).prepare()
    assert not list(Path("cache").rglob("*.shard"))

    sent_to_a_worker = pickle.dumps(make(entry, on_bad_row="skip").train_dataset)
    with pytest.raises(DataError, match="a.jsonl:3: .*is down"):
        make(entry).prepare()
    Path("down").unlink()
    assert len(make(entry).train_dataset) == 6
    resumed = make(entry, on_bad_row="skip").train_dataset
    assert first_ids(pickle.loads(sent_to_a_worker)) == first_ids(resumed) == [100, 101, 103, 104, 105]


def test_jobs_with_other_options_have_their_own_files_of_skipped_rows(make):
    Path("a.jsonl").write_text('{"text": "a"}\n' + "broken\n" * 3)
    reports = [make({"path": "a.jsonl", "max_samples": rows}, on_bad_row="skip").report for rows in (None, 2)]
    assert [Path(report.datasets["a"].rejected_file).read_text().count("\n") for report in reports] == [3, 1]


def test_a_bad_row_past_max_samples_stops_nothing(make):
    Path("a.jsonl").write_text('{"text": "a"}\nbroken\n')
    assert [len(make({"path": "a.jsonl", "max_samples": 1}).train_dataset) for _ in range(2)] == [1, 1]


def at_random(row):
    return {"input_ids": [int.from_bytes(os.urandom(1)) + 3 for _ in range(8)]}


def test_all_ranks_find_the_same_result_of_a_handler_that_draws_at_random(make):
    entries = [{"path": write_jsonl("a.jsonl", OLD), "handlers": [at_random], "name": name} for name in "abcd"]
    assert make(datasets=entries).train_dataset.to_list() == make(datasets=entries).train_dataset.to_list()


@pytest.fixture
def shared(monkeypatch):
    """A folder that every user can reach, which those of pytest are not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        monkeypatch.chdir(folder)
        yield Path(folder, "cache")


@contextmanager
def read_only(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ('{"text": "a"}', {}),
        ('{"text": "a"}', {"tokenized_path": "saved"}),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}', {"stage": "dpo"}),
    ],
)
def test_a_cache_that_can_only_be_read_serves(make, shared, caplog, row, keys):
    Path("a.jsonl").write_text(f"{row}\nbroken\n")
    Path("b.jsonl").write_text(f"{row}\n")
    keys = keys | {"cache_dir": shared, "on_bad_row": "skip"}
    expected = make("a.jsonl", **keys).train_dataset.to_list()
    shutil.rmtree("saved", ignore_errors=True)
    with read_only(shared):
        data = make(shutil.copy("a.jsonl", "copy.jsonl"), **keys)
        assert data.train_dataset.to_list() == expected
        assert len(data.train_dataset.map(lambda row: {"more": 1})) == 1  # as TRL's trainers do
        report = data.report.datasets["copy"]
        assert report.rejected_file is None and report.bad_rows[0].startswith("copy.jsonl:2")
        assert "Cannot write the skipped rows" in caplog.text
        with pytest.raises(DataError, match="Cannot write to .*cache_dir"):
            make("b.jsonl", **keys | {"tokenized_path": None}).prepare()
