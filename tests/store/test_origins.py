"""A row keeps its dataset, file and line from the reader to the rows that a batch is made of."""

import gzip
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.megatron_core import write_with_megatron
from tests.released.inputs import FORMATS
from tests.samples import arguments, numbered, reply, tiny_llama, user, write_jsonl
from tuning_data import DataError
from tuning_data.store.rows import as_dicts
from tuning_data.stream.lanes import Lane


def buffers_of(data, lane):
    stream = data._served().train
    return stream.buffers.of_lanes({lane: None}, stream.start().rules, 0)[0]


def write_numbered(name, first, count=120):
    """Each row is made of one id, which is `first` plus its line. Some lines are blank, and some rows too short."""
    rows = ({"input_ids": [first + line] * (1 + line % 9)} if line % 5 else None for line in range(1, count + 1))
    content = "".join(f"{json.dumps(row) if row else ''}\n" for row in rows).encode()
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return name


def traced(rows):
    """For each piece of each row: its dataset, its place, and the ids that it holds besides BOS."""
    indices = np.arange(len(rows.lengths))
    origins, found = rows.origins(indices), []
    for at, row in enumerate(as_dicts(rows, indices, ["input_ids"], arrays=True)):
        pieces = origins.pieces[at]
        assert pieces["tokens"].sum() == len(row["input_ids"])
        for piece, ids in zip(pieces, np.split(row["input_ids"], np.cumsum(pieces["tokens"])[:-1])):
            file = origins.files[piece["file"]]
            before = Path(file.path).read_bytes()[: piece["offset"]].count(b"\n")
            found.append((file, before + int(piece["line"]), set(ids.tolist()) - {1}))
    return found


def assert_each_piece_is_from_its_line(found):
    firsts = {("a", "a.jsonl"): 10, ("b", "b1.jsonl.gz"): 140, ("b", "b2.jsonl"): 270}
    assert {file for file, _, _ in found} == firsts.keys()
    assert all(ids == {firsts[file] + line} for file, line, ids in found)


@pytest.fixture
def mixed(make, llama2, small_shards):
    files = [write_numbered("b1.jsonl.gz", 140), write_numbered("b2.jsonl", 270)]
    entries = [{"path": write_numbered("a.jsonl", 10), "weight": 1}, {"path": files, "name": "b", "weight": 2}]
    return lambda **keys: make(datasets=entries, tokenizer=llama2, max_length=16, **keys)


SHAPES = [
    {},
    {"packing": True},
    {"stage": "pt", "bos_every_row": True, "overlap": 3},
    {"stage": "pt", "isolate_documents": False},
]


@pytest.mark.parametrize("keys", SHAPES)
@pytest.mark.parametrize("saved", [None, "saved"])
def test_indexed_rows(mixed, keys, saved):
    for _ in ("cold", "from the cache or the folder"):
        data = mixed(tokenized_path=saved, eval_size=6, merge_eval=True, **keys)
        rows = pickle.loads(pickle.dumps(data.train_dataset)).data.rows
        assert_each_piece_is_from_its_line(traced(rows) + traced(data.eval_dataset.data.rows))


@pytest.mark.parametrize("keys", SHAPES)
def test_streamed_rows(mixed, keys):
    found = []
    for lane in (Lane(0, 2), Lane(1, 2)):
        for buffer in buffers_of(mixed(streaming=True, buffer_size=32, **keys), lane):
            found += traced(buffer.rows)
            if buffer.ends_pass:
                break
    assert_each_piece_is_from_its_line(found)


@pytest.mark.parametrize("keys", SHAPES)
def test_batches_by_token_count(mixed, llama2, keys):
    data = mixed(batch_tokens=64, **keys)
    for dataset in (
        data.trainer_kwargs(tiny_llama(llama2), arguments())["train_dataset"],
        data.train_dataloader(1).dataset,
    ):
        assert_each_piece_is_from_its_line(traced(dataset.data.rows))


def places(rows):
    origins = rows.origins(np.arange(len(rows.lengths)))
    return [place for row in range(len(rows.lengths)) for place in origins.places(row)]


def test_a_source_without_lines_gives_the_rows_number(make, monkeypatch, tmp_path):
    pq.write_table(pa.Table.from_pylist(numbered(3)), "a.parquet", 2)
    Path("b.json").write_text(json.dumps(numbered(2)))
    Path("c.csv").write_text('text\n"two\nlines"\none\n')
    monkeypatch.setenv("HOME", str(tmp_path))
    sources = ["a.parquet", "b.json", "~/c.csv", write_with_megatron("d", [[[5, 6]]] * 2), numbered(1)]
    assert places(make(datasets=sources, stage="pt").train_dataset.data.rows) == [
        *("a.parquet, row 1", "a.parquet, row 2", "a.parquet, row 3", "b.json:1, row 1", "b.json:1, row 2"),
        *("~/c.csv:2", "~/c.csv:4", "d, row 1", "d, row 2", "rows, row 1"),
    ]


def test_a_lane_that_takes_every_other_row_knows_their_numbers(make):
    rows = next(buffers_of(make(numbered(9), streaming=True), Lane(1, 2))).rows
    ids = [row["input_ids"][0] for row in as_dicts(rows, np.arange(4), ["input_ids"], arrays=False)]
    assert places(rows) == [f"rows, row {index - 99}" for index in ids] and sorted(ids) == [101, 103, 105, 107]


@pytest.mark.parametrize("saved", [None, "saved"])
@pytest.mark.parametrize(("stage", "lines"), [("rm", [1, 3]), ("dpo", [1, 3]), ("kto", [1, 1, 2, 2, 3, 3])])
def test_pairs_and_text(make, stage, lines, saved):
    pairs = [{"prompt": [user("q")], "chosen": [reply("a")], "rejected": [reply(text)]} for text in "bac"]
    rows = make(write_jsonl("a.jsonl", pairs), stage=stage, tokenized_path=saved)._served().train
    assert places(rows) == [f"a.jsonl:{line}" for line in lines]


def test_a_moved_folder_still_knows_and_version_1_says_that_it_does_not(make, smol):
    rows = make(tokenized_path=shutil.copytree(FORMATS / "v2" / "packed", "moved")).train_dataset.data.rows
    assert sorted(places(rows)) == ["more.jsonl:1", "more.jsonl:2", "more.jsonl:4", "sheet.csv:3", "sheet.csv:4"]
    assert make(tokenized_path=FORMATS / "v1" / "tokenized").train_dataset.data.rows.origins(np.arange(1)) is None
    batched = make(tokenized_path=FORMATS / "v1" / "tokenized", batch_tokens=4096)
    assert batched.train_dataloader(1).dataset.data.rows.origins(np.arange(1)) is None
    unpacked = batched.trainer_kwargs(tiny_llama(smol), arguments())["train_dataset"]
    assert unpacked.data.rows.origins(np.arange(1)) is None


def test_a_stream_counts_the_lines_before_a_row_only_to_name_it(make, small_shards):
    path = write_jsonl("a.jsonl", [*numbered(99), *numbered(1, length=9)])
    with pytest.raises(DataError, match=r"^a\.jsonl:100: the row has 9 tokens"):
        list(make(path, streaming=True, max_length=8, overflow="error").train_dataset)
    buffer = next(buffers_of(make(path, streaming=True), Lane()))
    assert {"a.jsonl:1", "a.jsonl, line 1 from byte 1044"} <= set(places(buffer.rows))
