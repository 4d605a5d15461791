import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import zstandard

from tests.samples import chat, chats, first_ids, numbered, reply, template, trained, user, write_jsonl
from tuning_data import DataError, DatasetConfig
from tuning_data.read.sources import Source

ROWS = [
    {"prompt": f'Q{n}; é,\n"so"', "completion": text}
    for n, text in enumerate(["NA", "007", "None", " true", "2024-01-01"])
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table_text(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def zipped(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, LINES)
    return content.getvalue()


def written(name, content):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


@pytest.fixture
def clean(make):
    return make(ROWS).train_dataset.to_list()


FILES = {
    "bom.jsonl": "\ufeff" + LINES,
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n \n" + LINES.replace("\n", "\n\n").rstrip(),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff", 1),
    "lines.json": LINES,
    "UPPER.JSONL": LINES.replace('"prompt"', '"Prompt"'),
    "array.json": json.dumps(ROWS),
    "array.jsonl": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "indented.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "nan.jsonl": LINES.replace("}", ', "score": NaN}'),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.json.zst": zstandard.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": zstandard.compress(LINES[:100].encode()) + zstandard.compress(LINES[100:].encode()),
    "a.jsonl.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.csv.xz": lzma.compress(table_text().encode()),
    "a.jsonl.zip": zipped("a.jsonl"),
    "plain.csv": table_text(),
    "excel.CSV": "\ufeffsep=;\r\n" + table_text(";").replace("\n", "\r\n"),
    "semicolons.csv": table_text(";", (" Prompt", "COMPLETION ")),
    "titled.csv": "Export of questions, March\n,\n" + table_text() + ",\n\n",
    "tabs.tsv": table_text("\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(make, clean, small_shards, name):
    assert make(written(name, FILES[name])).train_dataset.to_list() == clean


def test_cells_stay_strings(make, smol):
    dataset = make(written("a.csv", table_text())).train_dataset
    assert [smol.decode(row["input_ids"]) for row in dataset] == [
        row["prompt"] + row["completion"] + "<|im_end|>" for row in ROWS
    ]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", ["lines.json", "array.jsonl", "plain.csv"])
def test_other_encodings_are_refused_until_named(make, clean, name, encoding):
    text = FILES[name].lstrip("\ufeff").replace("\\u00e9", "é")
    with pytest.raises(DataError, match="`encoding`"):
        make(written(name, text.encode(encoding))).prepare()
    assert make({"path": name, "encoding": encoding}).train_dataset.to_list() == clean


def test_spaces_after_the_delimiter_and_unquoted_files(make):
    expected = make([{"prompt": '"a" x', "completion": "b, c"}]).train_dataset.to_list()
    assert make(written("a.csv", 'prompt, completion\n"""a"" x", "b, c"\n')).train_dataset.to_list() == expected
    assert (
        make({"path": written("a.tsv", 'prompt\tcompletion\n"a" x\tb, c\n'), "quoted": False}).train_dataset.to_list()
        == expected
    )


def test_typed_sources(make, clean):
    table, dataset = pa.Table.from_pylist(ROWS), datasets.Dataset.from_list(ROWS)
    pyarrow.parquet.write_table(table, "a.parquet", row_group_size=2)
    pyarrow.feather.write_feather(table, "a.arrow")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("saved")
    datasets.load_from_disk("saved")["train"].map(lambda row: {"prompt": "stray cache file"})
    reordered = dataset.select([4, 3, 2, 1, 0]).select([4, 3, 2, 1, 0])
    for source in (
        "a.parquet",
        Path("a.arrow"),
        "saved",
        "saved/train",
        dataset,
        reordered,
        dataset.to_iterable_dataset(),
    ):
        assert make(source).train_dataset.to_list() == clean
    assert len(make({"path": "saved", "split": "test"}).train_dataset) == 1


def test_json_columns_of_a_dataset(make, smol):
    rows = [chat("q", "a"), chat("q", "a")]
    rows[1]["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": {"x": None}}}]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    assert '{"x": null}' in trained(smol, make(dataset, chat_template=template("qwen2_5")).train_dataset[1])[0]


@pytest.mark.parametrize(
    ("document", "expected"),
    [(None, ["one", "two", "three"]), ("paragraph", ["one\ntwo", "three"]), ("file", ["one\ntwo\n\nthree\n"])],
)
def test_text_files(make, gpt2, document, expected):
    entry = {"path": written("a.txt", "\ufeffone\r\ntwo\r\n\r\nthree\r\n"), "document": document}
    dataset = make(entry, gpt2, stage="pt", packing=False).train_dataset
    assert [gpt2.decode(ids) for ids in dataset["input_ids"]] == [text + gpt2.eos_token for text in expected]


def test_folders_globs_and_lists_keep_their_order(make, clean):
    paths = [write_jsonl("d/a.jsonl", ROWS[:2]), write_jsonl("d/b/c.jsonl", ROWS[2:])]
    written("d/README.md", "About")
    written("d/.hidden/x.jsonl", "broken")
    for path in ("d", "d/**/*.jsonl", paths):
        assert make({"path": path}).train_dataset.to_list() == clean


def test_a_folder_of_splits_needs_one_named(make):
    write_jsonl("d/train.jsonl", ROWS[:3])
    write_jsonl("d/test.jsonl", ROWS[3:])
    with pytest.raises(DataError, match="`split`"):
        make("d").prepare()
    assert len(make({"path": "d", "split": "train"}).train_dataset) == 3


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json"])
def test_a_broken_line_is_named_whichever_shard_meets_it(make, small_shards, name):
    lines = [json.dumps(row) for row in chats(300)]
    lines[250] = lines[250].replace(":", "", 1)
    text = ("[" + ",\n".join(lines) + "]" if name == "a.json" else "\n".join(lines)).encode()
    with pytest.raises(DataError, match=rf"^{name}:251: .*not valid JSON"):
        make(written(name, gzip.compress(text) if name.endswith("gz") else text)).prepare()


def test_rows_longer_than_a_shard_are_read_once(make, small_shards):
    rows = chats(40, low=1, high=400)
    assert (
        make(write_jsonl("a.jsonl", rows), max_length=10**5).train_dataset.to_list()
        == make(rows, max_length=10**5).train_dataset.to_list()
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.json", json.dumps(ROWS)[:-1], "end of the file"),
        ("a.json", "[" * 100_000, "nested"),
        ("a.jsonl", '{"a":' * 100_000, "nested"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "Cannot read"),
        ("a.jsonl.zst", zstandard.compress(LINES.encode() * 50)[:-5], "Cannot read"),
        ("a.jsonl.zip", zipped("a.jsonl", "b.jsonl"), "2 files"),
        ("a.parquet", "no", "Cannot read"),
        ("a.xlsx", "no", "file_type"),
        ("a.csv", "prompt,completion\na,b,c\n", "a.csv:2: .*3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"open,b\nc,d\n', "a.csv:3: .*quote"),
        ("a.csv", "question,kind\nwhy,text\nhow,chat\n", "a.csv:2: .*'question', 'kind'"),
        ("a.tsv", 'prompt\tcompletion\n"Hi" she said\tb\n', "quoted: false"),
        ("a.csv", "prompt,Prompt\na,b\n", "twice"),
        ("a.csv", "sep=;\n", "no header"),
        ("a.jsonl", '{"text": ' + "1" * 5000 + "}", "a.jsonl:1: the row is not usable JSON"),
        ("a.txt", "one\ntwo\ncafé".encode("cp1252"), "a.txt:3: .*not UTF-8.*`encoding`"),
        ("a.txt", "one".encode("utf-16-le"), "a.txt:1: .*zero bytes.*`encoding`"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_broken_files(make, name, content, message):
    with pytest.raises(DataError, match=message):
        make(written(name, content)).prepare()


def test_a_missing_file_suggests_its_neighbour(make):
    write_jsonl("data/train.jsonl", ROWS)
    with pytest.raises(DataError, match=r"data/trian\.jsonl.*'train\.jsonl'"):
        make("data/trian.jsonl").prepare()


@pytest.mark.parametrize(("name", "opening"), [("a.jsonl", ""), ("a.json", "[")])
def test_a_huge_row_is_refused(make, name, opening):
    with pytest.raises(DataError, match=f"{name}:2: .*64 MiB"):
        make(written(name, opening + '\n{"text": "' + "a" * (140 << 20))).prepare()


def test_a_large_array_is_read_in_bounded_memory():
    row = json.dumps({"text": "x" * 2000})
    path = written("a.json", "[" + ",".join([row] * 30_000) + "]")
    tracemalloc.start()
    rows = sum(len(shard.rows) for part in Source.find(DatasetConfig(path=path)).parts() for shard in part.shards())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 30_000
    assert peak < Path(path).stat().st_size / 2


def numbers_in(make, entry):
    return first_ids(make(entry).train_dataset)


def write_numbered(*names):
    for number, name in enumerate(names):
        write_jsonl(name, numbered(1, first=number))


def test_split_and_subset_choose_among_local_files(make, caplog):
    write_numbered("d/train.jsonl", "d/eval.jsonl", "e/en/a.jsonl", "e/fr/a.jsonl", "f/all.jsonl", "f/test.jsonl")
    with pytest.raises(DataError, match="several splits"):
        make("d").prepare()
    assert numbers_in(make, {"path": "e", "subset": "fr"}) == [3]
    assert not caplog.text
    assert numbers_in(make, {"path": "d/*.jsonl", "split": "train"}) == [1, 0] and "d/eval.jsonl is read" in caplog.text
    assert numbers_in(make, {"path": "e", "subset": "de"}) == [2, 3] and "no folder 'de'" in caplog.text
    assert numbers_in(make, "f") == [4, 5] and "f/test.jsonl with the rest" in caplog.text


def test_no_data_file_is_hidden_by_its_name(make):
    write_numbered("g/chat2.jsonl", "g/license.2024.jsonl", "g/notice.jsonl")
    written("g/LICENSE.txt", "not data")
    datasets.Dataset.from_list(numbered(1, first=9)).save_to_disk("g/chat")
    assert numbers_in(make, "g/*") == [9, 0, 1, 2]


def test_parquet_gives_no_call_the_arguments_of_another(make):
    def row(name, value):
        call = {"type": "function", "function": {"name": "f", "arguments": {name: value}}}
        schema = {"type": "object", "properties": {name: {"type": "string"}}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        return {"messages": [user("q"), reply("", tool_calls=[call])], "tools": tools}

    rows = [row("city", "Rome"), row("n", 1)]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    typed, written_out = (make(source, chat_template=template("qwen3")) for source in ("a.parquet", rows))
    assert typed.train_dataset.to_list() == written_out.train_dataset.to_list()


def test_parquet_keeps_the_nulls_of_other_columns(make):
    pyarrow.parquet.write_table(
        pa.Table.from_pylist([{"prompt": "a", "parameters": {"lo": None, "hi": 3}}]), "a.parquet"
    )
    assert make("a.parquet", stage="prompt").train_dataset[0]["parameters"] == {"lo": None, "hi": 3}


@pytest.fixture
def small_rows(small_shards, monkeypatch):
    for module in ("gathering", "lines", "tables", "text_files"):
        monkeypatch.setattr(f"tuning_data.read.{module}.MAX_ROW_BYTES", 2000)


@pytest.mark.parametrize(
    ("entry", "place"),
    [
        ({"path": "a.txt.gz"}, "a.txt.gz:3"),
        ({"path": "a.txt", "document": "paragraph"}, "a.txt:3"),
        ({"path": "a.txt", "document": "file"}, "a.txt:1"),
        ({"path": "a.parquet"}, "a.parquet, row 3"),
    ],
)
def test_every_reader_names_the_place_of_a_huge_row(make, small_rows, entry, place):
    lines = ["one", "", "a" * 9000, "two"]
    written("a.txt.gz", gzip.compress(Path(written("a.txt", "\n".join(lines))).read_bytes()))
    pyarrow.parquet.write_table(pa.table({"text": lines}), "a.parquet")
    with pytest.raises(DataError, match=f"^{place}: a row is larger than the limit"):
        make(entry).prepare()


@pytest.mark.parametrize("name", ["a.parquet", "a.parquet.gz"])
def test_a_table_of_many_shards_keeps_its_order_and_row_numbers(make, small_shards, name):
    pyarrow.parquet.write_table(pa.Table.from_pylist([*numbered(300), {"input_ids": [-1]}]), "a.parquet")
    written("a.parquet.gz", gzip.compress(Path("a.parquet").read_bytes()))
    data = make(name, on_bad_row="skip")
    assert first_ids(data.train_dataset) == list(range(100, 400))
    assert data.report.datasets["a"].bad_rows[0].startswith(f"{name}, row 301: ")
    assert len(list(Path("cache").rglob("*.shard"))) > 3


def test_a_datasets_transform_applies_and_its_rows_keep_their_numbers(make, monkeypatch):
    monkeypatch.setattr("tuning_data.read.tables._PART_ROWS", 2)
    dataset = datasets.Dataset.from_dict({"number": [5, 6, 7, -1, 9]})
    data = make(dataset.with_transform(lambda rows: {"input_ids": [[n, n] for n in rows["number"]]}), on_bad_row="skip")
    assert first_ids(data.train_dataset) == [5, 6, 7, 9]
    assert data.report.datasets["rows"].bad_rows[0].startswith("rows, row 4: ")


def test_data_files_choose_and_order_the_files_of_a_folder(make):
    write_numbered("d/x/a.jsonl", "d/x/b1.jsonl", "d/x/b2.jsonl", "d/x/c.jsonl", "d/a.jsonl")
    assert numbers_in(make, {"path": "d", "data_dir": "x", "data_files": ["b*.jsonl", "a.jsonl"]}) == [1, 2, 0]
    with pytest.raises(DataError, match="nothing in d matches 'c.jsonl'. Check `data_files`"):
        make({"path": "d", "data_files": ["a.jsonl", "c.jsonl"]}).prepare()


def test_files_of_unknown_type_in_a_folder_are_named(make, caplog):
    write_numbered("d/a.jsonl", "d/b.dump")
    assert numbers_in(make, "d") == [0] and "unknown type: ['d/b.dump']" in caplog.text
    assert numbers_in(make, {"path": "d", "file_type": "json"}) == [0, 1]


def test_a_split_that_is_not_there_is_never_taken_for_the_whole(make):
    write_numbered("d/all.jsonl")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    for path, split, message in (
        ("d", "test", "No file in d is named after the split 'test'"),
        ("saved", "trian", "no split 'trian'.*Did you mean 'train'"),
        ("d", "train[:1]", "only Hub datasets take the split.*max_samples"),
    ):
        with pytest.raises(DataError, match=message):
            make({"path": path, "split": split}).prepare()


def test_a_damaged_save_to_disk_folder_is_named(make):
    datasets.Dataset.from_list(ROWS).save_to_disk("saved")
    written("saved/state.json", "{")
    with pytest.raises(DataError, match="Cannot read saved: "):
        make("saved").prepare()
    with pytest.raises(DataError, match="tokenized_path saved cannot be opened"):
        make(tokenized_path="saved").prepare()


@pytest.mark.parametrize("saved", [None, "saved"])
@pytest.mark.parametrize("path", ["~no-such-user/a.jsonl", "a" * 300], ids=["home", "long"])
def test_a_path_that_the_system_refuses_is_a_data_error(make, path, saved):
    with pytest.raises(DataError, match="Cannot read"):
        make(path, tokenized_path=saved).prepare()


def test_a_row_that_cannot_be_parsed_is_written_to_the_rejected_file_too(make):
    report = make(written("a.csv", "prompt,completion\na,b\nc,d,e\n"), on_bad_row="skip").report.datasets["a"]
    entry = json.loads(Path(report.rejected_file).read_text())
    assert entry["place"] == "a.csv:3" and "['c', 'd', 'e']" in entry["row"]


@pytest.mark.parametrize("blank_lines", [29, 30, 31, 500])
def test_a_header_below_many_blank_lines_is_found(make, blank_lines):
    Path("a.csv").write_text("\n" * blank_lines + "text\none\ntwo\n")
    assert make("a.csv").report.datasets["a"].rows_kept == 2
