"""Where one reply's row is the start of the next one's, they are one row."""

import pytest

from tests.samples import documents, template
from tests.traces import lessons, trace, traces
from tuning_data.encode.chat.encoder import Rendered
from tuning_data.encode.chat.merging import merged
from tuning_data.encode.examples import RecordEncoder
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer

QWEN3 = template("qwen3")


def row_for_each_reply(tokenizer, row, source):
    for at, message in enumerate(row["messages"]):
        if message["role"] == "assistant":
            prompt, ids = (
                tokenizer.apply_chat_template(row["messages"][:stop], chat_template=source, add_generation_prompt=opens)
                for stop, opens in ((at, True), (at + 1, False))
            )
            prompt, ids = prompt["input_ids"], ids["input_ids"]
            yield ids, [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]


@pytest.fixture
def unmerged(make, monkeypatch):
    def unmerged(rows, **keys):
        with monkeypatch.context() as patch:
            patch.setattr(RecordEncoder, "merges_rows", False)
            return documents(make(rows, cache_dir="unmerged", **keys).train_dataset)

    return unmerged


@pytest.mark.parametrize("keys", [{}, {"streaming": True}, {"packing": True}], ids=str)
def test_each_reply_is_trained_once_after_the_history_that_it_is_served_with(make, smol, keys):
    rows = traces(8)
    data = make(rows, chat_template=QWEN3, **keys)
    served, expected = (
        documents(data.train_dataset),
        [each for row in rows for each in row_for_each_reply(smol, row, QWEN3)],
    )
    assert lessons(served) == lessons(expected) and len(served) == 3 * 8 < len(expected)
    assert "a row for each reply or run of tool calls" in str(data.report)


@pytest.mark.parametrize(
    ("name", "merges"),
    [("qwen3_5_think", True), ("gemma4_v5", True), ("nemotron_3_nano", True), ("lfm2_2_5", True), ("gptoss", False)],
)
def test_merging_changes_no_lesson_under_other_templates(make, unmerged, name, merges):
    before = unmerged(traces(2), chat_template=template(name))
    after = documents(make(traces(2), chat_template=template(name)).train_dataset)
    assert lessons(after) == lessons(before) and (len(after) < len(before)) == merges


def test_a_reply_that_is_not_trained_stays_context(make, unmerged):
    row = trace(0)
    row["messages"][2]["train"] = False
    assert "tool_calls" in row["messages"][2]
    served = documents(make([row], chat_template=QWEN3).train_dataset)
    assert lessons(served) == lessons(unmerged([row], chat_template=QWEN3))


def test_train_on_all_trains_each_token_of_a_merged_row_once(make, unmerged):
    served = documents(make([trace(0)], chat_template=QWEN3, train_on="all").train_dataset)
    assert len(served) == 3 and all(ids == labels for ids, labels in served)
    assert set(lessons(served)) == set(lessons(unmerged([trace(0)], chat_template=QWEN3, train_on="all")))


@pytest.mark.parametrize("overflow", ["drop", "truncate"])
def test_every_reply_whose_own_row_fits_is_still_trained(make, smol, overflow):
    rows = list(row_for_each_reply(smol, trace(0), QWEN3))
    limit = len(rows[0][0]) + 3
    data = make([trace(0)], chat_template=QWEN3, overflow=overflow, max_length=limit)
    assert set(lessons(rows[:1])) <= set(lessons(documents(data.train_dataset))) < set(lessons(rows))
    assert data.report.datasets["rows"].rows_cut == 1


@pytest.mark.parametrize(("result", "count"), [(" found", 2), ("s", 3)])
def test_rows_stay_apart_where_a_token_would_reach_across_the_replys_end(smol, result, count):
    texts = "Q: one cat", f"Q: one cat{result} two", "Q: other"
    rows = [Rendered(text, [len(text) - 3, len(text)], (), 0) for text in texts]
    assert len(merged(rows, ReferenceTokenizer(smol))) == count


def test_a_folder_from_before_goes_on_with_its_rows(make, unmerged):
    keys = {"chat_template": QWEN3, "tokenized_path": "saved"}
    before = unmerged(traces(2), **keys)
    assert documents(make(traces(2), **keys).train_dataset) == before and len(before) > 2 * 3
