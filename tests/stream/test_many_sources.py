"""Streams of many datasets or files: what is held, and where, never changes the rows."""

import gzip
import json
import random
import sqlite3
import tracemalloc
from itertools import islice
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.samples import chat, first_ids, numbered, sentence, write_jsonl
from tuning_data import DataError
from tuning_data.stream import dataset_reader, in_hand, shelf
from tuning_data.tasks.shard_encoder import ShardEncoder

ROW_OF_STAGE = {
    "sft": lambda rng: chat(sentence(rng), sentence(rng)),
    "pt": lambda rng: {"text": sentence(rng, 1, 60)},
    "rm": lambda rng: {key: sentence(rng) for key in ("prompt", "chosen", "rejected")} | {"margin": rng.random()},
    "dpo": lambda rng: {key: sentence(rng) for key in ("prompt", "chosen", "rejected")},
}


def write(name, rows):
    text = Path(write_jsonl(name, rows)).read_bytes()
    if name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(text))
    elif name.endswith(".zst"):
        Path(name).write_bytes(pa.compress(text, "zstd"))
    elif name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), name)
    return name


def random_recipe(seed):
    rng, stage = random.Random(seed), list(ROW_OF_STAGE)[seed % len(ROW_OF_STAGE)]
    entries = []
    for number, (files, most_rows) in enumerate([(2, 60), (40, 2), (3, 30)]):
        for file in range(files):
            rows = [ROW_OF_STAGE[stage](rng) for _ in range(rng.randint(1, most_rows))]
            write(f"{number}/{file}.{rng.choice(['jsonl', 'jsonl.gz', 'jsonl.zst', 'parquet'])}", rows)
        entries.append({"path": str(number), "weight": rng.randint(1, 3)})
    entries[0] |= {"max_samples": 40}
    stop = rng.choice(["all_exhausted", "all_exhausted_without_replacement"])
    keys = {"stage": stage, "stop": stop, "buffer_size": rng.choice([20, 130]), "streaming": True}
    return keys | {"datasets": entries} | ({"max_length": 64, "packing": True} if stage in ("pt", "sft") else {})


@pytest.mark.parametrize("seed", range(8))
def test_neither_the_budget_nor_encoding_files_together_changes_the_rows(make, small_shards, monkeypatch, seed):
    data = make(**random_recipe(seed))
    expected, tokens = list(data.train_dataset), [own.tokens for own in data.report.datasets.values()]
    monkeypatch.setattr(in_hand, "_ROWS_IN_A_BLOCK", 3)
    monkeypatch.setattr(shelf, "HEAVY_READERS", seed % 2)
    for module, name, value in ((shelf, "MEMORY_BYTES", 6000 * (seed // 4)), (dataset_reader, "FEW_FILES", 10**6)):
        monkeypatch.setattr(module, name, value)
        assert list(data.train_dataset) == expected
        assert [own.tokens for own in data.report.datasets.values()] == tokens


@pytest.mark.parametrize("saved_apart", [False, True])
def test_small_files_resume_at_every_batch(make, llama2, monkeypatch, saved_apart):
    """The first release encoded each file by itself, and its positions have no `deals`."""
    for number, row in enumerate(numbered(90)):
        write_jsonl(f"d/{number}.jsonl", [row])
    data = make("d", llama2, streaming=True, buffer_size=67)
    with monkeypatch.context() as patch:
        patch.setattr(dataset_reader, "FEW_FILES", 10**6 if saved_apart else 32)
        loader = data.train_dataloader(9)
        steps = [(batch["input_ids"].tolist(), json.dumps(loader.state_dict())) for batch in loader]
    for done, (_, state) in enumerate(steps[:-1], 1):
        loader = data.train_dataloader(9)
        loader.load_state_dict(json.loads(state.replace(', "deals": 1', "")))
        assert [batch["input_ids"].tolist() for batch in loader] == [batch for batch, _ in steps[done:]]
        assert data.report.datasets["d"].rows_read == 90


def test_small_files_are_encoded_together_and_keep_their_places(make, llama2, monkeypatch):
    for number, row in enumerate(numbered(100)):
        Path(write_jsonl(f"d/{number}.jsonl", [row])).write_text(
            "\n" * number + json.dumps(row) + "\nbad" * (number == 7)
        )
    calls, encode = [], ShardEncoder.encode
    monkeypatch.setattr(ShardEncoder, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    data = make("d", llama2, streaming=True, on_bad_row="skip")
    assert sorted(first_ids(data.train_dataset)) == list(range(100, 200)) and len(calls) == 1
    assert data.report.datasets["d"].bad_rows[0].startswith("d/7.jsonl:9: ")
    write_jsonl("d/7.jsonl", [*numbered(1), *numbered(1, 99)])
    with pytest.raises(DataError, match="^d/7.jsonl:2: the row has 99 tokens"):
        list(make("d", llama2, streaming=True, max_length=50, overflow="error").train_dataset)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_many_datasets_hold_one_budget_and_no_open_file(make, llama2, monkeypatch, suffix):
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 1 << 20)
    content = Path(write(f"rows.{suffix}", [{"input_ids": [7] * 200, "id": "x" * 2000}] * 800)).read_bytes()
    for number in range(20):
        Path(f"{number}.{suffix}").write_bytes(content)
    data = make(None, llama2, datasets=[f"{number}.{suffix}" for number in range(20)], streaming=True, buffer_size=64)
    rows, descriptors = iter(data.train_dataset), psutil.Process().num_fds()
    tracemalloc.start()
    try:
        assert len(list(islice(rows, 200))) == 200
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 20 * 600_000  # a shard of each would be 4 MB
    assert psutil.Process().num_fds() <= descriptors + 1


def test_a_full_temporary_disk_is_named(make, llama2, monkeypatch):
    def full(*arguments, connect=sqlite3.connect, **options):
        database = connect(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")
        return database

    monkeypatch.setattr(shelf, "MEMORY_BYTES", 0)
    monkeypatch.setattr(sqlite3, "connect", full)
    with pytest.raises(DataError, match="needs a temporary file.*full.*TMPDIR"):
        list(make(numbered(9), llama2, streaming=True).train_dataset)
