"""Rows over the limit of size, which is made small here."""

import gzip
import json
import random
import tracemalloc
from itertools import islice
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.processes import command
from tests.samples import first_ids, numbered, write_jsonl
from tuning_data import DataError, DatasetConfig
from tuning_data.errors import BadRow
from tuning_data.read.sources import Source

LIMIT = 1000
BITS = ["a", "word ", " ", '"', '""', "\\", '\\"', "\n", ",", ", ", "[", "]", "{", "}", "é", "😀", " " * 50]
OVERSIZED = object()


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for module in ("csv_files", "csv_rows", "gathering", "json_files", "lines", "tables", "text_files"):
        monkeypatch.setattr(f"tuning_data.read.{module}.MAX_ROW_BYTES", LIMIT)
    for module in ("csv_files", "csv_rows"):
        monkeypatch.setattr(f"tuning_data.read.{module}.LONG_ROW_CHARS", 100)
    monkeypatch.setattr("tuning_data.read.oversized.PIECE_SIZE", 40)
    monkeypatch.setattr("tuning_data.read.shards.SHARD_BYTES", 200)


def written(name, text, encoding="utf-8", **keys):
    content = text.encode(encoding)
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return {"path": name, "encoding": encoding, **keys}


def shards_of(entry):
    return (shard for part in Source.find(DatasetConfig(**entry)).parts() for shard in part.shards())


def read(entry):
    """Each row's text, with its line, or else its number."""
    found = []
    for shard in shards_of(entry):
        for row, (line, raw) in enumerate(shard.rows):
            try:
                text = shard.codec.parse(raw)["text"]
            except BadRow as error:
                assert "64 MiB" in str(error) and shard.is_oversized and row == len(shard.rows) - 1
                text = OVERSIZED
            found.append((shard.count_first_line() + line if shard.count_first_line() else shard.first_row + row, text))
    return found


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


def as_is(text):
    return text


def on_one_line(text):
    return text.replace("\n", "|")


def plain_cell(text):
    return on_one_line(text).replace(",", ";")


def as_json(text, indent=None):
    return json.dumps({"in": [{}, [text[:9]]], "text": text}, ensure_ascii=False, indent=indent)


# The suffix and keys; what opens the file, parts the rows and closes it; the text that fits, and how it is written.
LAYOUTS = {
    "json lines": ("jsonl", {}, "", "\n", "", as_is, as_json),
    "json array": ("json", {}, "[\n", " ,\n", "]", as_is, lambda text: as_json(text, 1)),
    "json values": ("json", {}, "", "\n", "", as_is, lambda text: as_json(text, 1)),
    "lines": ("txt", {}, "", "\n\n", "\n", on_one_line, as_is),
    "paragraphs": (
        *("txt", {"document": "paragraph"}, "\n", "\n" + " " * 50 + "\n\n", ""),
        *(lambda text: text.replace("\n", ".\n" + " " * 45 + "."), as_is),
    ),
    "quoted cells": ("csv", {}, "id,text\n", "\n", "", as_is, lambda text: f"{quoted(text[:9])},{quoted(text)}"),
    "spaced cells": ("csv", {}, "id, text\n", "\n\n", "\n", as_is, lambda text: f'1",   {quoted(text)}'),
    "plain cells": ("csv", {}, "text,id\n", "\n", "\n", plain_cell, lambda text: text + ',"\n"'),
    "no quoting": ("csv", {"quoted": False}, "id,text\n", "\n", "", plain_cell, lambda text: f'",{text}'),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rows_around_oversized_ones_keep_their_text_and_their_lines(layout):
    suffix, keys, opening, between, closing, fitted, write = LAYOUTS[layout]
    for seed in range(20):
        rng, content, expected = random.Random(seed), opening, []
        for row in range(rng.randint(1, 12)):
            size, text = rng.choice([0, 5, 30, 150, 400, 1300, 2500]), "x"
            while len(text) < size:
                text += fitted(rng.choice(BITS))
            content += between * bool(row)
            expected.append((content.count("\n") + 1, text if size < LIMIT else OVERSIZED))
            content += write(text)
        content = (content + closing).replace("\n", rng.choice(["\n", "\r\n"]))
        name, encoding = f"{seed}.{suffix}{rng.choice(['', '.gz'])}", rng.choice(["utf-8", "utf-8", "utf-16"])
        assert read(written(name, content, encoding, **keys)) == expected, seed


@pytest.mark.parametrize(
    ("name", "keys", "content"),
    [
        ("a.csv", {}, lambda size: "text\n" + quoted('"\n' * 200 + "a" * (size - 400 - len("text")))),
        ("a.json", {}, lambda size: '[{"text":"' + "a" * (size - 11) + '"}]'),
        ("a.txt", {"document": "paragraph"}, lambda size: "a" * size + "\n"),
        ("a.md", {}, lambda size: "a" * size),
    ],
)
def test_a_row_may_be_as_large_as_the_limit(name, keys, content):
    assert read(written(name, content(LIMIT), **keys))[0][1] is not OVERSIZED
    assert [text for _, text in read(written(name, content(LIMIT + 1), **keys))] == [OVERSIZED]


def test_rows_of_tables_keep_their_numbers():
    texts = ["a" * 2 * LIMIT if row in (0, 7, 8, 299) else str(row) for row in range(300)]
    table = pa.table({"text": texts})
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=100)
    pyarrow.feather.write_feather(table, "a.arrow")
    with pa.ipc.new_stream("stream.arrow", table.schema) as writer:
        writer.write_table(table, 50)
    sources = [datasets.Dataset(table)]
    for name in ("a.parquet", "a.arrow", "stream.arrow"):
        Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
        sources += [name, f"{name}.gz"]
    expected = [(row, text if len(text) < LIMIT else OVERSIZED) for row, text in enumerate(texts, 1)]
    for source in sources:
        assert read({"path": source}) == expected


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_skipped_rows_are_counted_and_later_ones_named_rightly(make, name, streaming):
    huge = {"input_ids": [1] * LIMIT}
    lines = list(map(json.dumps, [huge, *numbered(20), huge, huge, {"input_ids": [-1]}]))
    entry = written(name, "\n".join(lines) if name == "a.jsonl" else "[" + ",\n".join(lines) + "]")
    data = make(entry, on_bad_row="skip", streaming=streaming)
    assert sorted(first_ids(data.train_dataset)) == list(range(100, 120))
    if not streaming:
        places = [message.partition(": ")[0] for message in data.report.datasets["a"].bad_rows]
        assert places == [f"{name}:1", f"{name}:22", f"{name}:23", f"{name}:24" + ", row 24" * (name == "a.json")]


def test_the_megatron_command_counts_an_oversized_row(capsys):
    path = write_jsonl("a.jsonl", [{"text": "one"}, {"text": "a" * 2 * LIMIT}, {"text": "two"}])
    gpt2 = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", "openai-community/gpt2"
    assert command("megatron", "--input", path, "--output-prefix", "o", *gpt2) == 0
    assert "1 bad lines" in (errors := capsys.readouterr().err) and "a.jsonl:2: a row is larger" in errors


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text\nb\n"open\n' + "row\n" * LIMIT, "a.csv:3: .*end of data"),
        ("a.csv", 'text\nb\n"open\n' + "row\n" * LIMIT + '"row"\n', "a.csv:3: .*Close each quoted cell"),
        ("a.csv", "\n" + "a" * 2 * LIMIT + "\ntext\nb\n", "a.csv:2: where the header should be.*64 MiB"),
        ("a.csv", " " * 200 + "\ntext\nb\n", "no header"),
        ("a.json", '[{},\n{"a": [' + "{}," * LIMIT + "{}]", "a.json:2: .*end of the file"),
        ("a.json", '[{},\n"' + "a" * 2 * LIMIT, "a.json:2: .*end of the file"),
        ("a.json", '[{},\n{"a": 1,' + "{}," * LIMIT + "{}]", "a.json:2: not valid JSON"),
        ("a.json", '[{"a": "' + "a" * 500 + '",\nb}' + ",{}" * 99 + "]", "a.json:2: not valid JSON"),
        ("a.txt", "row\r" * LIMIT, "carriage return alone"),
        ("a.txt.gz", "a" * (199 + 40 * 50 - 1) + "\rrow", "carriage return alone"),
    ],
    ids=range(10),
)
def test_a_row_that_would_take_others_with_it_cannot_be_skipped(name, content, message):
    with pytest.raises(DataError, match=message):
        list(shards_of(written(name, content)))


def test_a_long_header_is_read_whole():
    assert read(written("a.csv", "x" * 300 + ",text\n1,b\n")) == [(2, "b")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "keys", "opening", "repeated"),
    [
        ("a.jsonl.gz", {}, '{"text": "', "a"),
        ("a.json.gz", {}, '[{"text": "', "a"),
        ("a.json.gz", {}, "[[", "[1],"),
        ("a.csv.gz", {}, "text\n", "ab,"),
        ("a.csv.gz", {}, 'text\n"', "a\n"),
        ("a.txt.gz", {"document": "paragraph"}, "", "a\n"),
        ("a.md.gz", {}, "", "a"),
    ],
)
def test_an_endless_row_is_known_before_it_is_read(name, keys, opening, repeated, encoding):
    entry = written(name, opening + repeated * 10**6, encoding, **keys)
    Path(name).write_bytes(Path(name).read_bytes()[:-20])  # to read it through is an error
    tracemalloc.start()
    (shard,) = islice(shards_of(entry), 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shard.is_oversized and peak < 500_000


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("others", [0, 40])
def test_an_endless_row_is_refused_without_reading_to_its_end(make, monkeypatch, streaming, others):
    """The file is damaged at its end, so the error would be another if that were reached."""
    monkeypatch.setattr("tuning_data.read.shards.SHARD_BYTES", 2**20)
    write_jsonl("d/a.jsonl", numbered(1 if streaming else 20_000))  # enough to start workers, which read ahead
    for number in range(others):
        write_jsonl(f"d/b{number}.jsonl", numbered(1))
    Path("d/c.jsonl.gz").write_bytes(gzip.compress(b"a" * 2**20) * 4 + b"damaged")
    with pytest.raises(DataError, match="c.jsonl.gz:1: a row is larger"):
        list(make("d", streaming=streaming, num_workers=2).train_dataset)
