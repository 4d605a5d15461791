"""URLs and the Hub, against a server on loopback."""

import email.utils
import gzip
import io
import json
import random
import time
import zipfile
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tenacity

from tests.processes import ENVIRONMENT, python
from tests.samples import first_ids, numbered
from tests.servers import FileServer
from tuning_data import DataError
from tuning_data.read.files import File

CONTENT = "".join(json.dumps(row) + "\n" for row in numbered(400, 20)).encode()
with zipfile.ZipFile(ZIPPED := io.BytesIO(), "w") as archive:
    archive.writestr("a.jsonl", CONTENT)
WEB_FILES = {"/a.jsonl": CONTENT, "/a.jsonl.gz": gzip.compress(CONTENT), "/a.jsonl.zip": ZIPPED.getvalue()}
CARD = """\
---
configs:
- config_name: first
  data_files: one.jsonl
- config_name: second
  data_files:
  - split: dev
    path: two.jsonl
---
"""
HUB_FILES = {
    "README.md": CARD.encode(),
    "dataset_info.json": b'{"far": {"hf_hub_url": "team/set", "subset": "second", "columns": {"prompt": "text"}}}',
    "one.jsonl": b'{"text": "wrong"}\n',
    "two.jsonl": b'{"text": "007"}\n{"text": "2024-01-01"}\n',
}


@pytest.fixture
def waits(monkeypatch):
    """The seconds that would have been waited before each new try."""
    seconds, begin = [], tenacity.Retrying.__init__
    monkeypatch.setattr(tenacity.Retrying, "__init__", lambda self, **rules: begin(self, seconds.append, **rules))
    return seconds


@pytest.fixture
def server(waits):
    with FileServer(WEB_FILES) as server:
        server.commit(HUB_FILES)
        yield server


def padded(first):
    """A megabyte that does not compress away, so that it arrives in many reads."""
    rng = random.Random(first)
    rows = (row | {"id": rng.randbytes(1250).hex()} for row in numbered(400, first=first))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz?signature=x", "a.jsonl.zip"])
def test_urls(make, server, name, streaming):
    assert sorted(first_ids(make(f"{server.url}/{name}", streaming=streaming).train_dataset)) == list(range(100, 500))


def test_other_file_systems(make):
    fsspec.filesystem("memory").pipe("/bucket/part/a.jsonl", CONTENT)
    for url in ("memory://bucket/part/a.jsonl", "memory://bucket/part", "memory://bucket/*/*.jsonl"):
        assert len(make(url).train_dataset) == 400


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz"])
def test_a_download_that_keeps_dropping_ends_since_it_makes_progress(make, server, waits, name, has_ranges, streaming):
    server.files[f"/{name}"] = gzip.compress(padded(100)) if name.endswith("gz") else padded(100)
    server.has_ranges = has_ranges
    server.before_body = lambda start: 50_000 * (1 if has_ranges else server.gets)
    data = make(f"{server.url}/{name}", streaming=streaming)
    assert sorted(first_ids(data.train_dataset)) == list(range(100, 500)) and len(waits) > 5


def test_a_url_that_makes_no_progress_is_reported(make, server, waits, caplog):
    data = make(f"{server.url}/a.jsonl?signature=hidden", streaming=True).prepare()
    server.before_body = lambda start: 0
    with pytest.raises(DataError, match=r"Cannot read http://127\.0\.0\.1:\d+/a\.jsonl: "):
        list(data.train_dataset)
    assert waits == [0.5, 1, 2, 4] and "trying again in 0.5 s" in caplog.text


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("status", [404, 403])
def test_a_refusal_is_final(make, server, waits, name, status, streaming):
    server.files[f"/{name}"], server.before_body = CONTENT, lambda start: (status, {})
    with pytest.raises(DataError, match=f"Cannot read .*{name}: .*answered {status}") as error:
        make(f"{server.url}/{name}?signature=hidden", streaming=streaming).prepare()
    assert server.gets == 1 and not waits and "hidden" not in str(error.value)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured(make, server, waits, status):
    asked = iter(["7", email.utils.formatdate(time.time() + 100, usegmt=True), "soon"])
    server.before_body = lambda start: next(((status, {"Retry-After": value}) for value in asked), None)
    assert len(make(f"{server.url}/a.jsonl").train_dataset) == 400
    assert waits == [7, pytest.approx(100, abs=30), 2]
    server.before_body = lambda start: (status, {"Retry-After": "86400"})
    with pytest.raises(DataError, match=f"answered {status}, and asked to wait 86400 s"):
        make(f"{server.url}/a.jsonl").prepare()


@pytest.mark.parametrize("has_ranges", [False, True])
@pytest.mark.parametrize(
    ("header", "other"),
    [
        ("ETag", lambda old: old[:600_000] + padded(500)[600_000:]),
        ("Last-Modified", lambda old: old[:600_000] + padded(500)[600_000:]),
        (None, lambda old: old + old),
        (None, lambda old: old[:9000]),
        (None, lambda old: padded(500)),
    ],
)
def test_a_url_that_changes_between_tries_is_not_spliced(make, server, small_shards, has_ranges, header, other):
    server.files["/b.jsonl"], server.has_ranges = padded(100), has_ranges
    server.headers = {"Content-Length", header} - {None}
    data, served = make(f"{server.url}/b.jsonl", streaming=True, buffer_size=8).prepare(), []

    def dropping(start):
        server.files["/b.jsonl"], server.before_body = other(padded(100)), lambda start: None
        return 500_000

    server.before_body = dropping
    with pytest.raises(DataError, match="b.jsonl changed while it was being read"):
        for row in data.train_dataset:
            served.append(row)
    assert served and max(first_ids(served)) < 500


@pytest.mark.parametrize("has_ranges", [False, True])
def test_a_response_without_a_length_is_held_to_the_length_that_another_gave(make, server, has_ranges):
    server.files["/b.jsonl"], server.has_ranges = padded(100), has_ranges
    faults = iter([None, 500_000, 9000, 600_000 - 500_000 * has_ranges])

    def dropping(start):
        server.headers = {"Content-Length"} if server.gets == 2 else set()
        return next(faults, None)

    server.before_body = dropping
    assert first_ids(make(f"{server.url}/b.jsonl").train_dataset) == list(range(100, 500))


def test_a_length_may_come_from_the_head_alone(make, server):
    server.files["/b.jsonl"], server.has_ranges, server.headers = padded(100), False, set()
    server.head_headers, server.before_body = {"Content-Length"}, lambda start: 300_000 * server.gets
    assert first_ids(make(f"{server.url}/b.jsonl").train_dataset) == list(range(100, 500))


def test_a_remote_archive_that_is_too_short_is_named(make):
    fsspec.filesystem("memory").pipe("/short/a.jsonl.zip", b"PK")
    with pytest.raises(DataError, match="Cannot read memory://short/a.jsonl.zip: BadZipFile"):
        make("memory://short/a.jsonl.zip").prepare()


def test_over_a_hundred_files_can_be_open_at_once(server):
    server.files["/b.jsonl"] = padded(100)
    with ExitStack() as stack:
        streams = [stack.enter_context(File(f"{server.url}/b.jsonl").open()) for _ in range(110)]
        assert {stream.read(10) for stream in streams} == {padded(100)[:10]}


@pytest.mark.parametrize(("on_bad_row", "place"), [("skip", r", line \d+ from byte \d+: "), ("error", ":401: ")])
def test_a_stream_downloads_nothing_to_number_a_line_that_it_skips(make, small_shards, on_bad_row, place):
    fsspec.filesystem("memory").pipe("/skips/a.jsonl", CONTENT + b"broken\n")
    data = make("memory://skips/a.jsonl", streaming=True, on_bad_row=on_bad_row)
    with pytest.raises(DataError, match=f"a.jsonl{place}"):
        list(data.train_dataset)
        raise DataError(data.report.datasets["a"].bad_rows[0])


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_file_in_a_bucket_that_is_replaced_is_not_spliced(make, small_shards, name):
    def put(first):
        fsspec.filesystem("memory").pipe(f"/changing/{name}", (gzip.compress if "gz" in name else bytes)(padded(first)))

    put(100)
    rows = iter(make(f"memory://changing/{name}", streaming=True, buffer_size=8).train_dataset)
    served = list(islice(rows, 20))
    put(500)
    with pytest.raises(DataError, match=f"changing/{name} changed while"):
        for row in rows:
            served.append(row)
    assert max(first_ids(served)) < 500


HUB_SCRIPT = """
import os
from tuning_data import DataError, DatasetConfig
from tuning_data.read.sources import Source

def texts(download, **keys):
    config = DatasetConfig(**{"path": "team/set", "token": "secret", "subset": "second", "split": "dev"} | keys)
    try:
        shards = [shard for part in Source.find(config, download=download).parts() for shard in part.shards()]
        return [shard.codec.parse(raw)["text"] for shard in shards for _, raw in shard.rows]
    except DataError as error:
        return str(error)

if os.environ.get("HF_HUB_OFFLINE") == "1":
    assert texts(True) == texts(False) == texts(True, token=None) == ["007", "2024-01-01"], texts(True)
    assert texts(True, split="dev[:1]") == ["007"], texts(True, split="dev[:1]")
    assert "has not been downloaded" in texts(True, subset="first", split="train")
    raise SystemExit

assert texts(True) == texts(False) == texts(True, revision="a" * 40) == ["007", "2024-01-01"], texts(True)
(part,) = Source.find(DatasetConfig(path="team/set", token="secret", subset="second", split="dev")).parts()
assert part.source.startswith("hf://datasets/team/set"), part.source  # and not the copy's place on this machine
assert texts(True, subset=None, split=None, data_files="one.jsonl") == ["wrong"]
assert "Did you mean 'dev'" in texts(True, split="devv")
assert texts(True, split="dev[:1]") == ["007"], texts(True, split="dev[:1]")
assert "token" in texts(True, path="team/other", token="wrong")
"""


def test_hub_datasets_arrive_as_written_and_then_open_offline(server, tmp_path):
    for offline in "01":
        result = python("-c", HUB_SCRIPT, env=ENVIRONMENT | server.variables(tmp_path) | {"HF_HUB_OFFLINE": offline})
        assert result.returncode == 0, result.stderr[-3000:]
        server.commits.clear()


HUB_STREAMS = """
import gzip, io, os, pickle, time
import pyarrow.json, pyarrow.parquet
from tests.servers import FileServer

server = FileServer()
os.environ.update(server.variables("home"), HF_TOKEN="secret")
from transformers import AutoTokenizer
from tuning_data import DataError, DataModule
from tuning_data.read import shards

tokenizer, shards.SHARD_BYTES = AutoTokenizer.from_pretrained("tokenizer"), 400_000
time.sleep = (waits := []).append
old, new = (open(name, "rb").read() for name in ("old", "new"))
pyarrow.parquet.write_table(pyarrow.json.read_json("old"), table := io.BytesIO(), row_group_size=100)
files = {"a.jsonl": old, "a.jsonl.gz": gzip.compress(old), "a.parquet": table.getvalue(), "b.jsonl": old}
server.commit(files)

def stream(entry, **keys):
    return DataModule({"datasets": [entry], "streaming": True, "buffer_size": 16} | keys, tokenizer).prepare()

def check(dataset):
    assert sorted(row["input_ids"][0] for row in dataset) == list(range(100, 500))

for name, content in files.items():
    server.bytes_sent = 0
    data = stream({"path": "team/set", "data_files": name})
    check(pickle.loads(pickle.dumps(data.train_dataset)))
    assert 0.99 < server.bytes_sent / len(content) <= 1.1, (name, server.bytes_sent / len(content))

server.bytes_sent = 0
assert len(stream({"path": "team/set", "data_files": "a.jsonl"}, eval_size=5).eval_dataset) == 5
assert server.bytes_sent < len(old)

refusals = [(503, {"Retry-After": 7})]
server.before_body = lambda start: refusals.pop() if refusals else 300_000
check(stream({"path": "team/set", "data_files": "a.jsonl"}, streaming=False).train_dataset)
assert 7 in waits
server.before_body = lambda start: None

streams = [stream({"path": "team/set", "data_files": "b.jsonl"}), stream("hf://datasets/team/set/b.jsonl")]
server.commit(files | {"b.jsonl": new})
for data, has_ranges in zip(streams, (False, True)):
    server.has_ranges, server.before_body = has_ranges, lambda start: 90_000 - start % 90_000 if has_ranges else None
    check(data.train_dataset)

for headers in ({"Content-Length"}, set()):
    server.headers, server.before_body = headers, lambda start: 0
    try:
        check(data.train_dataset)
    except DataError as error:
        assert str(error).startswith("Cannot read hf://datasets/team/set/b.jsonl: "), error
    else:
        raise SystemExit("Empty responses were taken for the file.")
"""


def test_a_stream_from_the_hub_downloads_each_byte_once_and_holds_to_its_commit(gpt2):
    gpt2.save_pretrained("tokenizer")
    for name, first in (("old", 100), ("new", 500)):
        Path(name).write_bytes(padded(first))
    result = python("-c", HUB_STREAMS)
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_password_in_a_url_is_not_stored(make, server):
    make(server.url.replace("//", "//me:secret@") + "/a.jsonl", tokenized_path="saved").prepare()
    assert not any(b"secret" in file.read_bytes() for file in Path("saved").rglob("*.*"))


HUB_COMMANDS = """
import sys
from transformers import AutoTokenizer
from tests.processes import command
from tuning_data import DataModule

source = "--hf-dataset", "team/set", "--hf-config", "second", "--hf-split", "dev"
tokenizer = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "tokenizer"
assert command("megatron", *source, *tokenizer, "--output-prefix", "whole") == 0
assert command("megatron", *source, *tokenizer, "--output-prefix", "streamed", "--hf-streaming") == 0

keys = {"dataset_dir": "REMOTE:team/set", "datasets": [{"path": "far", "split": "dev"}], "stage": "pt"}
assert DataModule(keys, AutoTokenizer.from_pretrained("tokenizer")).report.datasets["far"].rows_kept == 2
"""


def test_the_megatron_command_and_a_registry_read_from_the_hub(server, tmp_path, gpt2):
    gpt2.save_pretrained("tokenizer")
    variables = server.variables(tmp_path)
    result = python("-c", HUB_COMMANDS, env=ENVIRONMENT | variables | {"HF_TOKEN": "secret"})
    assert result.returncode == 0, result.stderr[-3000:]
    expected = [index for text in ("007", "2024-01-01") for index in gpt2(text)["input_ids"]]
    for prefix in ("whole", "streamed"):
        assert np.fromfile(f"{prefix}_text_document.bin", np.uint16).tolist() == expected


def test_a_file_elsewhere_is_read_in_ranges_that_keep_its_line_numbers(make, small_shards):
    fsspec.filesystem("memory").pipe("/ranges/a.jsonl", CONTENT + b"broken\n")
    data = make("memory://ranges/a.jsonl", on_bad_row="skip")
    assert first_ids(data.train_dataset) == list(range(100, 500))
    assert data.report.datasets["a"].bad_rows[0].startswith("memory://ranges/a.jsonl:401: ")


@pytest.mark.parametrize(
    ("url", "message"),
    [("memory://splits", "^/splits holds files of several splits"), ("nothing://a/b", "^Cannot read nothing://a/b: ")],
)
def test_a_url_that_cannot_be_listed_is_named(make, url, message):
    fsspec.filesystem("memory").pipe({"/splits/train.jsonl": CONTENT, "/splits/test.jsonl": CONTENT})
    with pytest.raises(DataError, match=message):
        make(url).prepare()


def test_a_saved_folder_knows_its_url_without_fetching_it(make, server):
    make(f"{server.url}/a.jsonl?signature=old", tokenized_path="saved").prepare()
    gets = server.gets
    assert len(make(f"{server.url}/a.jsonl?signature=new", tokenized_path="saved").train_dataset) == 400
    with pytest.raises(DataError, match="the source of dataset 'a' has changed"):
        make(f"{server.url}/a.jsonl.gz", tokenized_path="saved").prepare()
    assert server.gets == gets
