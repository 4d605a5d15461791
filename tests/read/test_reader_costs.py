"""What readers hold while a stream leaves them half read, and what they ask of a remote file."""

import gzip
import io
import json
import os
import pickle
import random
import tracemalloc
import weakref
from pathlib import Path

import datasets
import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tuning_data import DataError, DatasetConfig
from tuning_data.read.sources import Source
from tuning_data.stream.first_look import _first_rows

TEXTS = [random.Random(row).randbytes(1000).hex() for row in range(2500)]  # three shards
TABLE = pa.table({"text": TEXTS, "reversed": [text[::-5] for text in TEXTS], "number": range(len(TEXTS))})
LINES = [json.dumps({"text": text}) for text in TEXTS]


def parquet(**options):
    pyarrow.parquet.write_table(TABLE, content := io.BytesIO(), **options)
    return content.getvalue()


def arrow_stream():
    with pa.ipc.new_stream(content := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, 100)
    return content.getvalue()


FILES = {
    "a.jsonl": lambda: "\n".join(LINES).encode(),
    "a.json": lambda: f"[{','.join(LINES)}]".encode(),
    "a.csv": lambda: "\n".join(["text", *TEXTS]).encode(),
    "a.txt": lambda: "\n\n".join(TEXTS).encode(),
    "a.arrow": arrow_stream,
    "a.parquet": lambda: parquet(use_dictionary=False, data_page_size=1 << 14, write_batch_size=8),
}


def written(name, encoding="utf-8"):
    content = FILES[name.removesuffix(".gz")]()
    content = content if encoding == "utf-8" else content.decode().encode(encoding)
    Path(name).write_bytes(gzip.compress(content, 0) if name.endswith(".gz") else content)
    return name


def parts_of(path, **keys):
    return Source.find(DatasetConfig(path=path, **keys)).parts()


def most_held(parts):
    """The bytes that reading holds between shards."""
    next(_first_rows(parts, 1))  # so that what a first use imports or caches is not counted
    most, before = 0, pa.total_allocated_bytes()
    shards = _first_rows(parts, len(TEXTS) + 1)
    tracemalloc.start()
    while item := next(shards, None):
        shard = weakref.ref(item)
        del item
        assert shard() is None
        most = max(most, tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - before)
    tracemalloc.stop()
    return most


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {}) for name in ("a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.csv.gz", "a.arrow", "a.arrow.gz")),
        ("a.jsonl", {"encoding": "utf-16"}),
        ("a.txt", {"document": "paragraph"}),
        ("a.txt", {"document": "file"}),
    ],
)
def test_a_suspended_reader_holds_little(name, keys):
    assert 0 < most_held(parts_of(written(name, keys.get("encoding", "utf-8")), **keys)) < 300_000


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz"])
def test_a_suspended_parquet_reader_holds_a_batch_and_not_its_row_group(name):
    assert most_held(parts_of(written(name))) < TABLE.nbytes / 4


def test_a_suspended_reader_of_python_rows_holds_little():
    for rows in (TABLE.to_pylist(), datasets.Dataset(TABLE).shuffle(0)):
        assert most_held(parts_of(rows)) < 300_000


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.arrow.gz"])
def test_a_suspended_reader_holds_no_descriptor(name):
    shards, before = parts_of(written(name))[0].shards(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    next(shards)
    assert len(os.listdir("/proc/self/fd")) <= before  # noqa: PTH208


def test_the_checksum_of_a_compressed_arrow_stream_counts():
    content = Path(written("a.arrow.gz")).read_bytes()
    Path("a.arrow.gz").write_bytes(content.replace(TEXTS[0][:8].encode(), b"changed!", 1))
    with pytest.raises(DataError, match="Cannot read a.arrow.gz"):
        list(parts_of("a.arrow.gz")[0].shards())


@pytest.fixture
def requests():
    """The size of each download from `counted://`."""
    sizes = []

    class Download(io.BytesIO):
        def read(self, size=-1):
            sizes.append(len(content := super().read(size)))
            return content

    class Counted(MemoryFileSystem):
        protocol, cachable, store, pseudo_dirs = "counted", False, {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("counted://"))

        def _open(self, path, mode="rb", **keys):
            return Download(self.store[path].getvalue()) if mode == "rb" else super()._open(path, mode, **keys)

    fsspec.register_implementation("counted", Counted, clobber=True)
    return sizes


@pytest.mark.parametrize(
    ("name", "content", "most_requests"),
    [
        ("a.jsonl", FILES["a.jsonl"], 4),
        ("small_groups.parquet", lambda: parquet(row_group_size=250), 11),
        ("one_group.parquet", FILES["a.parquet"], 15),
        ("a.arrow", arrow_stream, 25),
    ],
)
def test_a_remote_file_is_downloaded_once_in_few_requests(requests, name, content, most_requests):
    fsspec.filesystem("counted").pipe(name, content := content())
    parts = pickle.loads(pickle.dumps(parts_of(f"counted://{name}")))
    shards = [shard for part in parts for shard in part.shards()]
    assert [shard.codec.parse(raw)["text"] for shard in shards for _, raw in shard.rows] == TEXTS
    assert sum(requests) < 1.05 * len(content) and len(requests) <= most_requests


def test_a_suspended_reader_of_remote_lines_holds_little(requests):
    fsspec.filesystem("counted").pipe("a.jsonl", FILES["a.jsonl"]())
    assert most_held(parts_of("counted://a.jsonl")) < 300_000


def test_the_parts_of_a_parquet_file_share_its_footer():
    Path("a.parquet").write_bytes(parquet(row_group_size=25))
    parts = parts_of("a.parquet")
    assert len(pickle.dumps(parts)) < 1.1 * len(pickle.dumps(parts[0]))
