"""URLs and the Hub, against a server on loopback."""

import gzip
import hashlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import fsspec
import numpy as np
import pytest

from tests.processes import ENVIRONMENT, python
from tests.samples import first_ids, numbered
from tuning_data import DataError

CONTENT = "".join(json.dumps(row) + "\n" for row in numbered(400, 20)).encode()
with zipfile.ZipFile(ZIPPED := io.BytesIO(), "w") as archive:
    archive.writestr("a.jsonl", CONTENT)
WEB_FILES = {"/a.jsonl": CONTENT, "/a.jsonl.gz": gzip.compress(CONTENT), "/a.jsonl.zip": ZIPPED.getvalue()}
COMMIT = "a" * 40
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


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def do_POST(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        path = unquote(urlsplit(self.path).path)
        is_hub = "/datasets/" in path
        body = self.hub(path) if is_hub else WEB_FILES.get(path)
        if is_hub and self.headers["Authorization"] != "Bearer secret":
            body = None
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("ETag", f'"{hashlib.sha1(body or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if with_body and body:
            self.server.gets += 1
            self.wfile.write(body[: len(body) * 3 // 4] if self.server.gets in self.server.breaks else body)

    def hub(self, path):
        if "/resolve/" in path:
            return HUB_FILES.get(path.split("/", 6)[-1])
        files = [{"type": "file", "path": name, "size": len(body), "oid": COMMIT} for name, body in HUB_FILES.items()]
        if "/tree/" in path:
            return json.dumps(files).encode() if path.rstrip("/").count("/") == 6 else None
        info = {"id": "team/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in HUB_FILES]}
        return json.dumps([] if "paths-info" in path else info).encode()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("tuning_data.read.retries.RETRY_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.gets, server.breaks, server.url = 0, (), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz?signature=x", "a.jsonl.zip"])
def test_urls(make, server, name, streaming):
    assert sorted(first_ids(make(f"{server.url}/{name}", streaming=streaming).train_dataset)) == list(range(100, 500))


def test_other_file_systems(make):
    fsspec.filesystem("memory").pipe("/bucket/part/a.jsonl", CONTENT)
    for url in ("memory://bucket/part/a.jsonl", "memory://bucket/part", "memory://bucket/*/*.jsonl"):
        assert len(make(url).train_dataset) == 400


def test_a_stream_that_breaks_off_goes_on_where_it_was(make, server, small_shards, caplog):
    data = make(f"{server.url}/a.jsonl", streaming=True, buffer_size=16).prepare()
    server.breaks = {server.gets + 1, server.gets + 2}
    assert sorted(first_ids(data.train_dataset)) == list(range(100, 500))
    assert "trying again" in caplog.text


def test_a_url_that_keeps_failing_is_reported(make, server):
    data = make(f"{server.url}/a.jsonl?signature=hidden", streaming=True).prepare()
    server.breaks = range(1000)
    with pytest.raises(DataError, match=r"Cannot read http://127\.0\.0\.1:\d+/a\.jsonl: "):
        list(data.train_dataset)
    with pytest.raises(DataError, match="Cannot read"):
        make(f"{server.url}/missing.jsonl").prepare()


HUB_SCRIPT = """
from tuning_data import DataError, DatasetConfig
from tuning_data.read.sources import Source

def texts(download, **keys):
    config = DatasetConfig(**{"path": "team/set", "token": "secret", "subset": "second", "split": "dev"} | keys)
    try:
        shards = [shard for part in Source.find(config, download=download).parts() for shard in part.shards()]
        return [shard.codec.parse(raw)["text"] for shard in shards for _, raw in shard.rows]
    except DataError as error:
        return str(error)

assert texts(True) == texts(False) == texts(True, revision="a" * 40) == ["007", "2024-01-01"], texts(True)
(part,) = Source.find(DatasetConfig(path="team/set", token="secret", subset="second", split="dev")).parts()
assert part.source.startswith("hf://datasets/team/set"), part.source  # and not the copy's place on this machine
assert texts(True, subset=None, split=None, data_files="one.jsonl") == ["wrong"]
assert "Did you mean 'dev'" in texts(True, split="devv")
assert texts(True, split="dev[:1]") == ["007"], texts(True, split="dev[:1]")
assert "token" in texts(True, path="team/other", token="wrong")
"""


def test_hub_datasets_arrive_as_written(server, tmp_path):
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    result = python("-c", HUB_SCRIPT, env=ENVIRONMENT | variables)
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
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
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
