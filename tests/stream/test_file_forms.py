"""However a file is saved, its rows are shuffled and mixed as a plain file's are."""

import bz2
import gc
import gzip
import io
import json
import lzma
import pickle
import random
import tempfile
import zipfile
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.samples import first_ids, numbered, write_jsonl
from tuning_data import DataError
from tuning_data.read.files import File

ROWS = 1500


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def zipped(content):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("rows.jsonl", content)
    return archive.getvalue()


def as_parquet(rows):
    pa.parquet.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "lz4": lambda content: pa.compress(content, "lz4", asbytes=True),
    "zip": zipped,
}
FORMS = {
    "jsonl": as_lines,
    "json": lambda rows: json.dumps(rows, indent=2).encode(),
    "parquet": as_parquet,
    "csv": lambda rows: "".join(["input_ids\n", *(f'"{row["input_ids"]}"\n' for row in rows)]).encode(),
    **{f"jsonl.{name}": lambda rows, pack=PACKERS[name]: pack(as_lines(rows)) for name in ("gz", "zst")},
}


def saved(form, first=10_000, place=""):
    with fsspec.open(path := f"{place}{first}.{form}", "wb") as file:
        file.write(FORMS[form](numbered(ROWS, first=first)))
    return path


@pytest.fixture
def stream(make, monkeypatch):
    monkeypatch.setattr("tuning_data.read.shards.SHARD_BYTES", 4096)
    return lambda *given, **keys: make(*given, **{"streaming": True, "buffer_size": 200} | keys)


@pytest.fixture
def no_spool(monkeypatch):
    monkeypatch.setattr("tuning_data.stream.spool.SPOOL_BYTES", 0)


def shares_by_tenth(data):
    return [np.mean(tenth < 20_000) for tenth in np.array_split(np.array(first_ids(data.train_dataset)), 10)]


@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_each_tenth_of_a_pass_holds_half_of_each_of_two_equal_files(make, form):
    data = make(datasets=[saved("jsonl"), saved(form, 20_000)], streaming=True, buffer_size=300)
    assert shares_by_tenth(data) == pytest.approx([0.5] * 10, abs=0.02)


@pytest.mark.parametrize("form", ["json", "parquet", "jsonl.gz"])
def test_so_it_does_where_sizes_are_estimated(stream, no_spool, form):
    data = stream(datasets=[saved("jsonl"), saved(form, 20_000)])
    assert shares_by_tenth(data) == pytest.approx([0.5] * 10, abs=0.08)


@pytest.mark.parametrize(
    ("keys", "share"),
    [({"max_samples": 500}, 0.75), ({"subsample": 1 / 3}, 0.75), ({"repeats": 3}, 0.25), ({"repeats": 1.5}, 0.4)],
    ids=str,
)
def test_a_dataset_that_is_thinned_or_repeated_is_spread_over_the_pass(stream, no_spool, keys, share):
    data = stream(datasets=[saved("jsonl"), {"path": saved("jsonl", 20_000), **keys}])
    assert shares_by_tenth(data) == pytest.approx([share] * 10, abs=0.08)


@pytest.mark.parametrize("packer", PACKERS)
def test_the_ratio_of_compression_is_told_from_a_files_start(monkeypatch, packer):
    monkeypatch.setattr("tuning_data.read.files._SAMPLE_BYTES", 1 << 30 if packer == "bz2" else 300_000)
    rng = random.Random(0)
    content = as_lines({"text": rng.randbytes(20).hex(), "filling": "x" * 100} for _ in range(30_000))
    size = Path(name := f"a.jsonl.{packer}").write_bytes(PACKERS[packer](content))
    assert File(name).compression_ratio() == pytest.approx(len(content) / size, rel=0.12)


@pytest.mark.parametrize(
    "entry", [*({"path": form} for form in FORMS), {"path": "jsonl", "max_samples": 1200}], ids=str
)
def test_rows_are_shuffled_over_the_whole_file_and_anew_each_epoch(stream, caplog, entry):
    dataset = stream(entry | {"path": saved(entry["path"])}).train_dataset
    first = first_ids(dataset)
    dataset.set_epoch(1)
    assert sorted(first) == list(range(10_000, 10_000 + entry.get("max_samples", ROWS)))
    for order in (sorted(first), first_ids(dataset)):
        assert abs(np.corrcoef(np.argsort(first), np.argsort(order))[0, 1]) < 0.4
    assert not caplog.text


def test_a_few_long_rows_in_a_mix_are_shuffled_too(stream):
    Path("few.jsonl.gz").write_bytes(gzip.compress(as_lines(numbered(80, length=60, first=20_000))))
    data = stream(datasets=[{"path": saved("jsonl"), "weight": 19}, {"path": "few.jsonl.gz", "weight": 1}])
    order = [index for index in first_ids(data.train_dataset) if index >= 20_000]
    assert len(order) > 70 and abs(np.corrcoef(order, range(len(order)))[0, 1]) < 0.4


@pytest.mark.parametrize("other", ["escaped", "utf-16", "parquet.gz"])
def test_how_text_is_written_does_not_set_the_pace(stream, no_spool, other):
    def rows(word):
        return [{"text": f"{word} 这是一句中文的话 {number}"} for number in range(600)]

    def written(word, escapes=False):
        return "".join(json.dumps(row, ensure_ascii=escapes) + "\n" for row in rows(word))

    Path("a.jsonl").write_text(written("a"), "utf-8")
    entry = {"path": "b.parquet.gz" if other == "parquet.gz" else "b.jsonl"}
    if other == "parquet.gz":
        Path(entry["path"]).write_bytes(gzip.compress(as_parquet(rows("b"))))
    else:
        entry["encoding"] = other if other == "utf-16" else "utf-8"
        Path(entry["path"]).write_text(written("b", escapes=other == "escaped"), entry["encoding"])
    served = np.array(first_ids(stream(datasets=["a.jsonl", entry], stage="pt", packing=False).train_dataset))
    assert [np.mean(part == served[0]) for part in np.split(served, 6)] == pytest.approx([0.5] * 6, abs=0.06)


def test_a_dataset_of_unknown_size_asks_for_weights(stream, caplog):
    endless = datasets.Dataset.from_list(numbered(9)).to_iterable_dataset()
    assert len(list(stream(datasets=[numbered(9), {"path": endless, "max_samples": 5}]).train_dataset)) == 14
    assert not caplog.text
    stream(datasets=[numbered(9), {"path": endless, "name": "b"}]).prepare()
    assert "size of ['b'] is unknown" in caplog.text


def test_a_file_that_fits_in_a_buffer_is_served_as_a_plain_one(make):
    orders = [first_ids(make(saved(form), streaming=True).train_dataset) for form in ("jsonl", "jsonl.gz", "json")]
    assert orders[0] == orders[1] == orders[2]


@pytest.mark.parametrize("limit", [None, 9_000, 50_000], ids=["remote", "too large", "larger than it seems"])
def test_a_file_that_cannot_be_spooled_gets_a_warning_with_the_remedy(stream, monkeypatch, tmp_path, caplog, limit):
    if limit:
        monkeypatch.setattr("tuning_data.stream.spool.SPOOL_BYTES", limit)
    order = first_ids(stream(saved("jsonl.gz", place="" if limit else f"memory://{tmp_path.name}/")).train_dataset)
    assert max(order[:100]) < 10_300
    assert "['10000'] stream in nearly the order of their files" in caplog.text and "`tokenized_path`" in caplog.text


def test_a_spool_resumes_can_be_pickled_and_goes_with_its_stream(stream, monkeypatch, tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    (left := temporary / "tuning-data-spool-of-a-killed-job").write_text("rows")
    data = stream(path := saved("jsonl.gz"), lanes=2)
    assert first_ids(islice(pickle.loads(pickle.dumps(data.train_dataset)), 9)) == first_ids(
        islice(data.train_dataset, 9)
    )
    loader, resumed = data.train_dataloader(50), stream(path).train_dataloader(50)
    batches = iter(loader)
    list(islice(batches, 11))
    resumed.load_state_dict(loader.state_dict())
    assert [each["input_ids"].tolist() for each in resumed] == [each["input_ids"].tolist() for each in batches]
    assert len(list(temporary.glob("*spool*"))) == 2 and not left.exists()
    del resumed
    gc.collect()
    assert len(list(temporary.glob("*spool*"))) == 1


@pytest.mark.parametrize(("form", "place"), [("jsonl.gz", r"a\.jsonl\.gz:778"), ("json", r"a\.json:\d+.*row 778")])
def test_a_spooled_row_keeps_its_place(stream, form, place):
    Path(f"a.{form}").write_bytes(FORMS[form]([*numbered(777), {"x": 1}, *numbered(50)]))
    with pytest.raises(DataError, match=place):
        list(stream(f"a.{form}").train_dataset)


def test_a_spooled_file_may_not_change_either(stream):
    dataset = stream({"path": write_jsonl("a.jsonl", numbered(300)), "max_samples": 200}).train_dataset
    assert Counter(first_ids(dataset)).total() == 200
    write_jsonl("a.jsonl", numbered(301))
    with pytest.raises(DataError, match="a.jsonl.*changed"):
        list(dataset)
