"""`decontaminate` drops the training rows that quote a benchmark, and says which."""

import json
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.megatron_core import write_with_megatron
from tests.processes import command
from tests.samples import chat, chats, reply, user, write_jsonl
from tuning_data import ConfigError, DataError
from tuning_data.stream.resuming import resumed

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["indexed", "streamed"])
REASON = "contaminated by a benchmark"
FERRY = "When does the first ferry leave the north harbour?"
DUCKS = "Janet keeps ducks that lay sixteen eggs a day,\nand she sells the rest at the market for two dollars each."
EXAM = [{"question": FERRY, "answer": "10:00"}, {"question": DUCKS, "answer": "18"}]


@pytest.fixture
def make(make, small_smol):
    write_jsonl("exam.jsonl", EXAM)
    return lambda *given, **keys: make(*given, **{"tokenizer": small_smol, "decontaminate": ["exam.jsonl"]} | keys)


def polluted(count=60):
    """Lines 10, 30, 50... quote the first question, and lines 20, 40, 60... the second."""
    rows = [chat("When?", "10:00"), *chats(count - 1)]
    for line in range(10, count + 1, 10):
        rows[line - 1] = chat(f"Row {line}. {FERRY.upper()}", "a") if line % 20 else chat(f"Row {line}", DUCKS[:-20])
    return write_jsonl("a.jsonl", rows)


def listed(report):
    return [json.loads(line) for line in Path(report.rejected_file).read_text().splitlines()]


def only_report(data):
    list(data.train_dataset)
    (report,) = data.report.datasets.values()
    assert report.rows_read == report.rows_kept + sum(report.dropped.values())
    return report


@pytest.mark.parametrize("keys", [{}, {"streaming": True, "buffer_size": 16}, {"tokenized_path": "saved"}], ids=str)
def test_they_are_dropped_counted_and_listed_at_every_start(make, small_smol, small_shards, keys):
    path = polluted()
    for _ in range(2):
        data = make(path, **keys)
        report, texts = only_report(data), [small_smol.decode(row["input_ids"]) for row in data.train_dataset]
        assert len(texts) == 54 and not any("Row" in text for text in texts) and report.dropped == {REASON: 6}
        assert f"all contaminated rows are in {report.rejected_file}" in str(data.report)
        entries = sorted(listed(report), key=lambda entry: entry["place"])
        expected = [(f"a.jsonl:{line}", f"exam.jsonl:{1 if line % 20 else 2}") for line in range(10, 61, 10)]
        assert [(entry["place"], entry["benchmark"]) for entry in entries] == expected
        assert entries[0]["quote"] == FERRY.lower()[:-1] and entries[0]["row"] == Path(path).read_text().split("\n")[9]
        if "tokenized_path" not in keys:
            Path(report.rejected_file).unlink()


@pytest.mark.parametrize(
    ("stage", "row"),
    [
        ("sft", lambda text: {"system": text, **chat("q", "a")}),
        ("sft", lambda text: chat([{"type": "text", "text": each} for each in text.split("\n")], "a")),
        ("sft", lambda text: {"messages": [user("q"), {"role": "tool", "content": {"found": text}}, reply("a")]}),
        ("dpo", lambda text: {"prompt": [user("q")], "chosen": "a", "rejected": text}),
        ("rm", lambda text: {"prompt": text[:46], "chosen": " a", "rejected": text[46:]}),
        ("kto", lambda text: {"prompt": "q", "completion": text, "label": False}),
        ("prompt", lambda text: {"prompt": [user("q")], "solution": text, "rejected": "a"}),
        ("pt", lambda text: {"text": f"{'Before. ' * 50}{text} After."}),
    ],
)
def test_every_text_of_a_row_is_searched(make, stage, row):
    rows = [row(DUCKS[:-27].replace(" the", "").replace("ducks", "hens")), row(DUCKS[:-27])]
    report = only_report(make(rows, stage=stage, max_length=96))
    assert report.dropped == {REASON: 1} and listed(report)[0]["place"] == "rows, row 2"


def test_token_ids_are_searched_as_their_text(make, small_smol):
    clean, quoting = (small_smol.encode(text) for text in ("A clean text.", f"So: {FERRY}"))
    pairs = [{"chosen_ids": clean, "rejected_ids": ids} for ids in (clean[:2], quoting)]
    prefix = write_with_megatron("tokens", [[clean], [quoting]])
    for path, stage in (([{"input_ids": clean}, {"input_ids": quoting}], "sft"), (pairs, "rm"), (prefix, "pt")):
        assert [entry["place"][-5:] for entry in listed(only_report(make(path, stage=stage)))] == ["row 2"]


def test_a_benchmark_may_be_any_source(make):
    nested = [{"id": at, "task": {"turns": ["a", row["question"]]}} for at, row in enumerate(EXAM)]
    pq.write_table(pa.Table.from_pylist(nested), "exam.parquet")
    Path("exam.csv").write_bytes(f'Frage;Nr\r\n{FERRY};1\r\n\r\n"{DUCKS}";2\r\n'.encode("utf-16"))
    Path("exam.txt").write_text(f"{FERRY}\n\n{DUCKS}\n")
    for entry, place in (
        ("exam.parquet", "exam.parquet, row 2"),
        ({"path": "exam.csv", "encoding": "utf-16"}, "exam.csv:4"),
        ({"path": "exam.txt", "document": "paragraph"}, "exam.txt:3"),
        ([{"cell": json.dumps([row["question"]])} for row in EXAM], "benchmark, row 2"),
    ):
        entries = listed(only_report(make(polluted(), decontaminate=[entry])))
        assert len(entries) == 6 and entries[1]["benchmark"] == place


def test_handlers_and_max_samples_choose_a_benchmarks_texts_and_other_keys_warn(make, caplog):
    long_ones = {"name": "filter_length", "column": "question", "min": 60}
    for keys, line in (({"handlers": [long_ones]}, 2), ({"max_samples": 1, "columns": {"text": "answer"}}, 1)):
        report = only_report(make(polluted(), decontaminate=[{"path": "exam.jsonl"} | keys]))
        assert [entry["benchmark"] for entry in listed(report)] == [f"exam.jsonl:{line}"] * 3
    assert caplog.text.count("has no effect") == 1 and "`columns` has no effect under `decontaminate`" in caplog.text
    make(eval_datasets=[polluted()])
    assert "`decontaminate` has no effect without `datasets`" in caplog.text


def test_what_a_benchmark_cannot_do_is_said(make, caplog):
    files = [write_jsonl("empty.jsonl", []), write_jsonl("short.jsonl", [{"a": "10:00"}])]
    assert not only_report(make(polluted(), decontaminate=files)).dropped
    assert caplog.text.count("has no text of 8 words or more, so it drops nothing") == 2
    Path("exam.jsonl").write_text(f'{json.dumps(EXAM[0])}\n{{"a": "Why?"}}\n{{"a": \n')
    with pytest.raises(DataError, match=r"^exam\.jsonl:3: .*To decontaminate without such rows"):
        make(polluted()).prepare()
    assert only_report(make(polluted(), on_bad_row="skip")).dropped == {REASON: 3}
    assert "1 bad rows" in caplog.text and "in 1 of its 2 rows, such as exam.jsonl:2" in caplog.text
    with pytest.raises(DataError, match="no data file found at gone.jsonl"):
        make(polluted(), decontaminate="gone.jsonl").prepare()


@both_ways
def test_evaluation_sets_stay_whole_and_the_same(make, streaming):
    keys = {"eval_size": 0.5, "eval_datasets": [{"path": polluted(), "name": "own"}], "streaming": streaming}
    data, plain = make("a.jsonl", **keys), make("a.jsonl", **keys, decontaminate=[])
    assert all(list(data.eval_dataset[name]) == list(plain.eval_dataset[name]) for name in ("a", "own"))
    report = only_report(data)
    assert 0 < len(listed(report)) == report.dropped[REASON] < 6
    assert len(list(plain.train_dataset)) - len(list(data.train_dataset)) == report.dropped[REASON]


@both_ways
def test_made_rows_and_bad_rows_share_the_file(make, streaming):
    def each_answer(row):
        return [chat("q", answer) for answer in row["answers"]]

    path = write_jsonl("a.jsonl", [{"answers": ["a", "b", "c"]}, {"answers": [FERRY, "d"]}, {"answers": [1.5, "e"]}])
    report = only_report(make({"path": path, "handlers": [each_answer]}, on_bad_row="skip", streaming=streaming))
    assert report.rows_kept == 5 and "all bad and contaminated rows are in" in report.remarks()[-1]
    assert {entry["place"]: "benchmark" in entry for entry in listed(report)} == {"a.jsonl:2": True, "a.jsonl:3": False}


@both_ways
def test_a_dataset_of_nothing_but_quotes_is_an_error(make, streaming):
    with pytest.raises(DataError, match="`decontaminate` names only benchmarks"):
        only_report(make([chat(FERRY, "a")], streaming=streaming))


def test_the_cache_follows_the_benchmarks_content_and_places(make):
    assert only_report(make(polluted())).dropped == {REASON: 6}
    Path("exam.jsonl").write_text("\n" + Path("exam.jsonl").read_text())
    assert listed(only_report(make("a.jsonl")))[0]["benchmark"] == "exam.jsonl:2"
    Path("exam.jsonl").write_text(Path("exam.jsonl").read_text().replace("north", "south"))
    assert only_report(make("a.jsonl")).dropped == {REASON: 3}
    assert not only_report(make("a.jsonl", decontaminate=[])).dropped


def test_a_saved_folder_knows_its_benchmarks(make):
    def rows(*given, **keys):
        return len(make(*given, tokenized_path="saved", **keys).train_dataset)

    assert rows(polluted()) == rows(decontaminate=[]) == rows() == 54
    with pytest.raises(DataError, match="`decontaminate` had 1 entries and now has 0"):
        rows("a.jsonl", decontaminate=[])
    Path("exam.jsonl").unlink()
    assert rows("a.jsonl") == 54
    write_jsonl("exam.jsonl", EXAM[:1])
    with pytest.raises(DataError, match="the file exam.jsonl of benchmark 'exam' is new or has changed"):
        rows("a.jsonl")
    assert rows("a.jsonl", rebuild=True) == 57


def test_a_stream_resumes_with_a_moved_benchmark_and_not_with_a_changed_one(make):
    def resume(**keys):
        stream = make("a.jsonl", streaming=True, **keys)._served().train
        return resumed(stream, saved, stream.start(), "")

    saved = make(polluted(), streaming=True)._served().train.start().to_json()
    resume(decontaminate=[shutil.copy("exam.jsonl", "moved.jsonl")])
    for benchmarks in ([], [EXAM[:1]]):
        with pytest.raises(ConfigError, match="`decontaminate` has changed"):
            resume(decontaminate=benchmarks)


def test_a_streams_workers_each_list_their_rows(make):
    data = make(polluted(), streaming=True)
    loader = data.train_dataloader(3, num_workers=2, multiprocessing_context="fork")
    assert sum(len(batch["input_ids"]) for batch in loader) >= 48
    report = data.report.datasets["a"]
    assert report.remarks()[-1].endswith("or in another worker's file beside it")
    files = Path(report.rejected_file).parent.glob("*.jsonl")
    places = {json.loads(line)["place"] for file in files for line in file.read_text().splitlines()}
    assert places == {f"a.jsonl:{line}" for line in range(10, 61, 10)}


def test_inspect_shows_no_row_that_is_dropped(make, smol_folder, capsys):
    words = "--model", smol_folder, "data.decontaminate=[exam.jsonl]", "data.cache_dir=cache", "--rows", "10", "--json"
    assert command("inspect", polluted(20), *words) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [sample["place"] for sample in shown["samples"]][-2:] == ["a.jsonl:9", "a.jsonl:11"]
    assert shown["report"]["datasets"]["a"]["dropped"] == {REASON: 2}


def test_forked_workers_find_them_too(make):
    rows = [{"text": f"{number} {'Filler. ' * 700}{FERRY * (number % 50 == 0)}"} for number in range(100)]
    assert make(rows, stage="pt", num_workers=2).report.datasets["rows"].dropped == {REASON: 2}


def test_the_first_row_of_a_table_without_a_header_counts(make):
    Path("exam.tsv").write_text(f"{FERRY}\t18\nWhich of the seven blue lamps is by the river?\t3\n")
    assert {row["benchmark"] for row in listed(only_report(make(polluted(), decontaminate=["exam.tsv"])))} == {
        "exam.tsv, header"
    }


def test_a_column_that_is_named_like_a_messages_key_is_searched(make):
    rows = [{"prompt": "a", "type": FERRY}, {"prompt": "b", "type": "c"}]
    assert only_report(make(rows, stage="prompt")).dropped == {REASON: 1}


@pytest.mark.parametrize("path", ["rows", "saved", "some/exam"])
def test_a_benchmark_with_splits_asks_which(make, caplog, path):
    splits = datasets.DatasetDict(dict.fromkeys(("train", "test"), datasets.Dataset.from_list(EXAM)))
    splits.save_to_disk("saved")
    for split in ("test", None):
        assert "only its `train` split is searched for" not in caplog.text
        make(chats(2), decontaminate=[{"path": splits if path == "rows" else path, "split": split}, "exam.jsonl"])
    assert caplog.text.count("only its `train` split is searched for") == 1
