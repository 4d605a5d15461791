"""A handler may return a list of rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.samples import first_ids, reply, trained, user, write_jsonl
from tuning_data import DataError
from tuning_data.store.rows import as_dicts
from tuning_data.stream.lanes import Lane


def source_rows(count):
    """Row `n`, from 1, has `n % 4` answers: the ids `10 * n`, `10 * n + 1` and so on."""
    return [{"answers": [10 * number + at for at in range(number % 4)]} for number in range(1, count + 1)]


def each_answer(row):
    return [{"input_ids": [answer] * 3} for answer in row["answers"]]


@pytest.mark.parametrize("streaming", [False, True])
def test_every_made_row_is_kept_or_counted(make, small_shards, streaming):
    def without_seconds(row):
        return [] if row["input_ids"][0] % 10 == 1 else row

    def spoiling_thirds(row):
        return [{"input_ids": "x"} if row["input_ids"][0] % 10 == 2 else row]

    entry = {"path": write_jsonl("a.jsonl", source_rows(100)), "max_samples": 80, "on_bad_row": "skip"}
    data = make(entry | {"handlers": [each_answer, without_seconds, spoiling_thirds]}, streaming=streaming)
    assert sorted(first_ids(data.train_dataset)) == [10 * number for number in range(1, 81) if number % 4]
    report = data.report.datasets["a"]
    assert report.dropped == {"handler each_answer": 20, "handler without_seconds": 40, "bad row": 20}
    assert (report.rows_read, report.rows_kept, list(report.notes.values())) == (140, 60, [40])
    entries = list(map(json.loads, Path(report.rejected_file).read_text().splitlines()))
    assert {each["place"] for each in entries} == {f"a.jsonl:{line}" for line in range(3, 81, 4)}
    assert all(each["reason"].startswith("in row 3 of the 3 that handlers made of it, `input_ids`") for each in entries)


def test_a_bad_row_beyond_max_samples_is_not_seen_and_one_within_is(make):
    entry = {"path": write_jsonl("a.jsonl", [*source_rows(3), {"answers": ["x"]}]), "handlers": [each_answer]}
    assert len(make(entry | {"max_samples": 3}).train_dataset) == 6
    with pytest.raises(DataError, match=r"^a\.jsonl:4: `input_ids`"):
        make(entry | {"max_samples": 4}).prepare()


@pytest.mark.parametrize(
    ("handlers", "message"),
    [
        ([lambda row: [row, "b"]], "must return a dict, a list of dicts or None, not a list that holds 'b'"),
        ([lambda row: [{"text": (each for each in "a")}] * 2, "append_eos"], "made a row that cannot be copied"),
    ],
)
def test_a_list_of_other_things_is_a_bad_row(make, handlers, message):
    with pytest.raises(DataError, match=rf"^a\.jsonl:1: .*{message}"):
        make({"path": write_jsonl("a.jsonl", [{"text": "a"}]), "handlers": handlers}).prepare()


def test_a_change_in_place_does_not_reach_siblings(make, smol):
    def forked(row):
        return [{"messages": row["messages"], "answer": answer} for answer in row["answers"]]

    def answered(row):
        row["messages"].append(reply(row.pop("answer")))
        return row

    data = make({"path": [{"messages": [user("q")], "answers": ["a", "b"]}], "handlers": [forked, answered]})
    assert [trained(smol, row) for row in data.train_dataset] == [["a<|im_end|>"], ["b<|im_end|>"]]


@pytest.mark.parametrize("way", ["indexed", "saved", "streamed"])
@pytest.mark.parametrize("form", ["lines", "parquet", "many files"])
def test_origins_are_the_sources(make, small_shards, form, way):
    rows = source_rows(120)
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), path := "a.parquet", row_group_size=50)
        places = [f"a.parquet, row {number}" for number in range(1, 121)]
    elif form == "lines":
        path, places = write_jsonl("a.jsonl", rows), [f"a.jsonl:{line}" for line in range(1, 121)]
    else:
        files = [write_jsonl(f"d/{at:03}.jsonl", rows[at : at + 3]) for at in range(0, 120, 3)]
        path, places = "d", [f"{file}:{line}" for file in files for line in (1, 2, 3)]
    keys = {"saved": {"tokenized_path": "saved"}, "streamed": {"streaming": True}}.get(way, {})
    entry = {"path": path, "handlers": [each_answer]}
    served = make(entry, **keys)._served().train
    if way == "streamed":
        served = next(served.buffers.of_lanes({Lane(1, 2, 0): None}, served.start().rules, 0)[0]).rows
    indices = np.arange(len(served.lengths))
    origins, ids = served.origins(indices), first_ids(as_dicts(served, indices, ["input_ids"], arrays=True))
    assert len(ids) >= 60
    for piece in origins.pieces.values:
        piece["line"] += Path(origins.files[piece["file"]].path).read_bytes()[: piece["offset"]].count(b"\n")
        piece["offset"] = 0
    assert [origins.places(at) for at in indices] == [[places[first // 10 - 1]] for first in ids]


def test_a_stream_draws_its_repeats_from_all_made_rows(make):
    entry = {"path": source_rows(200), "handlers": [each_answer], "repeats": 0.5}
    ids = first_ids(make(entry, streaming=True).train_dataset)
    assert 120 < len(ids) < 180 and 0.35 < np.mean(np.array(ids) > 1000) < 0.65


@pytest.mark.parametrize("spelt", [list, json.dumps])
def test_a_recipe_explodes_a_column_without_code(make, smol, spelt):
    rows = [{"prompt": "Q", "Completion": spelt(each)} for each in ([" a", " b"], [])] + [
        {"prompt": "Q", "completion": "c"}
    ]
    data = make({"path": rows, "handlers": {"name": "explode_column", "column": "completion"}}, on_bad_row="skip")
    assert [smol.decode(ids) for ids in data.train_dataset["input_ids"]] == ["Q a<|im_end|>", "Q b<|im_end|>"]
    report = data.report.datasets["rows"]
    assert (report.rows_read, sorted(report.dropped.values())) == (4, [1, 1]) and "row 3: handler" in report.bad_rows[0]
