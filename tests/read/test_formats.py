import copy
import json

import pytest

from tests.samples import chat, documents, reply, trained, user, write_jsonl
from tuning_data import ConfigError, DataError

SYSTEM = {"role": "system", "content": "s"}
WHOLE = [SYSTEM, user("a"), reply("b"), user("c\nd"), reply("e")]
TURNS = [("human", "a"), ("gpt", "b"), ("Human", "c\nd"), ("GPT", "e")]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": WHOLE, "id": 7}, {}),
        ({"Messages ": json.dumps(WHOLE), "text": "ignored"}, {}),
        ({"conversations": [{"from": role, "value": text} for role, text in TURNS], "system": "s"}, {}),
        ({"instruction": "c", "input": "d", "output": "e", "system": "s", "history": [["a", "b"]], "text": "x"}, {}),
        ({"instruction": "c", "context": "d", "response": "e", "system": "s", "history": [["a", "b"]]}, {}),
        (
            {"q": "c\nd", "a": "e", "system": "s", "history": [["a", "b"]]},
            {"format": "alpaca", "columns": {"prompt": "q", "completion": "a"}},
        ),
        (
            {"log": [{"who": "rules", "said": "s"}, *({"who": role, "said": text} for role, text in TURNS)]},
            {"columns": {"messages": "log", "role": "who", "content": "said"}, "roles": {"rules": "system"}},
        ),
        (
            {
                "messages": [
                    SYSTEM,
                    *({"role": role, "content": each["content"]} for role, each in zip("xzyz", WHOLE[1:])),
                ]
            },
            {"roles": {"user": ["x", "y"], "assistant": "z"}},
        ),
        ({"messages": tuple(WHOLE)}, {}),
        ({"messages": [*WHOLE[:-1], reply(None, refusal="e")]}, {}),
    ],
)
def test_every_layout_of_one_conversation(make, smol, row, options):
    served = make({"path": [row], **options}).train_dataset[0]
    assert served["input_ids"] == smol.apply_chat_template(WHOLE)["input_ids"]
    assert trained(smol, served) == ["b<|im_end|>", "e<|im_end|>"]


def test_replies_within_a_prompt_are_not_trained(make, smol):
    assert trained(smol, make([{"prompt": WHOLE[:-1], "completion": WHOLE[-1:]}]).train_dataset[0]) == ["e<|im_end|>"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"input_ids": [5, 6, 2]}, [([5, 6, 2], [5, 6, 2])]),
        ({"input_ids": [5, 6, 2], "labels": [-100, 6, -100]}, [([5, 6, 2], [-100, 6, -100])]),
        ({"input_ids": [5, 6, 2], "completion_mask": [0, 0, 1]}, [([5, 6, 2], [-100, -100, 2])]),
        ({"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}, [([5, 6], [5, 6])]),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, [([5, 6], [5, 6]), ([7, 8], [7, 8])]),
    ],
)
def test_pretokenized_rows(make, row, expected):
    assert documents(make([row]).train_dataset) == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "'narrator'.*roles"),
        ({"problem": "q", "solution": "a"}, "problem.*solution.*columns"),
        ({"messages": [user("a"), {"role": "assistant"}]}, "neither content nor a tool call"),
        ({"messages": ["hello"]}, "role and content"),
        ({"messages": []}, "empty"),
        ({"Text": "a", "TEXT": "b"}, r"\['Text', 'TEXT'\] could each be 'text'"),
        ({"messages": [user("a"), reply([{"type": "text", "text": "b", "weight": 0}])]}, "Set it on a whole message"),
        ({"instruction": "a", "output": 1.5}, "must be text"),
        ({"prompt": "a", "completion": "b", "system": "s"}, "`system` would be lost"),
        ({"prompt": "a", "query": "b", "response": "c"}, "`query` would be lost"),
        (chat("a", "b") | {"history": [["c", "d"]]}, "`history` would be lost"),
        ({"messages": [user("a"), reply("", tool_calls=[{"name": "f", "with": {"a": 1}}])]}, "no `arguments`"),
        ({"messages": [user("a"), reply("<think>b</think>c", reasoning_content="d")]}, "both in a field and inline"),
        (chat("a", "\ud83d"), "half of a character"),
        ({"input_ids": [1, 10**6]}, "tokenizer"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "unshifted"),
        ({"input_ids": [1, 2], "labels": [2]}, "must match"),
        ({"input_ids": [1.5]}, "whole numbers"),
        ({"prompt": "p", "chosen": "a", "rejected": "b"}, "does not fit stage sft; it fits rm, dpo, kto, prompt"),
        (chat("a", "b") | {"label": False}, "it fits kto"),
        (chat("a", "b") | {"images": ["x.png"]}, "processor"),
        (chat("a", "b") | {"audios": ["x.wav"]}, "audio"),
        ({"messages": [user([{"type": "image", "path": "x.png"}]), reply("b")]}, "processor"),
        (chat("a", "b") | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        (chat("a", "b") | {"tools": json.loads("[" + '{"a":' * 70 + "1" + "}" * 70 + "]")}, "64 levels"),
    ],
)
def test_a_bad_row_names_its_place_and_cause(make, row, message):
    with pytest.raises(DataError, match=rf"^a\.jsonl:2: .*{message}"):
        make(write_jsonl("a.jsonl", [chat("a", "b"), row])).prepare()


def test_skipped_rows_are_counted_shown_and_written(make):
    path = write_jsonl("a.jsonl", [chat("a", "b"), {"x": 1}, chat("c", "d"), {"messages": [user("alone")]}])
    for _ in ("cold", "from the cache"):
        report = make(path, on_bad_row="skip").report.datasets["a"]
        assert (report.rows_read, report.rows_kept, report.dropped) == (4, 2, {"bad row": 1, "nothing to train": 1})
        assert report.bad_rows[0].startswith("a.jsonl:2")
        with open(report.rejected_file) as file:
            assert [(entry["place"], entry["row"]) for entry in map(json.loads, file)] == [("a.jsonl:2", '{"x": 1}')]
    with pytest.raises(DataError, match=r"a\.jsonl:2"):
        make(path).prepare()


def test_a_dataset_of_bad_rows_is_an_error_that_names_it(make):
    with pytest.raises(DataError, match=r"'broken' is left empty.*first bad row"):
        make(datasets=[[chat("a", "b")], {"path": [{"x": 1}], "name": "broken"}], on_bad_row="skip").prepare()


def test_a_last_reply_may_have_a_column_of_its_own(make, smol):
    row = make([chat("a", "b", "c") | {"response": "d"}]).train_dataset[0]
    assert trained(smol, row) == ["b<|im_end|>", "d<|im_end|>"]
    assert trained(smol, make([chat("a", "b", "c") | {"output": ""}]).train_dataset[0]) == ["b<|im_end|>"]


@pytest.mark.parametrize("beside", [{"output": 0}, {"completion": [reply("0")]}, {"completion": "", "output": "0"}])
def test_a_reply_of_any_type_is_trained_or_refused(make, smol, beside):
    assert trained(smol, make([chat("a", "b", "c") | beside]).train_dataset[0]) == ["b<|im_end|>", "0<|im_end|>"]
    with pytest.raises(DataError, match="reply that is not in its `text`"):
        make([{"text": "2 - 2?"} | beside]).prepare()


def test_a_reply_beside_text_is_never_lost(make, smol):
    rows = [{"text": "Why? ", "response": "So."}]
    with pytest.raises(DataError, match="reply that is not in its `text`"):
        make(rows).prepare()
    assert trained(smol, make({"path": rows, "columns": {"prompt": "text"}}).train_dataset[0]) == [" So.<|im_end|>"]
    assert len(make({"path": rows, "format": "text"}).train_dataset) == 1
    assert len(make([{"text": "Why? So.", "response": "So."}]).train_dataset) == 1


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"instruction": "a", "input": "b", "context": "lost", "output": "c"}, "context"),
        ({"messages": WHOLE, "system": "lost"}, "system"),
        (chat("a", "b") | {"documents": ["lost"]}, "documents"),
        (chat("a", "b") | {"prompt": "lost"}, "prompt"),
    ],
)
def test_a_column_that_goes_unread_is_counted(make, row, column):
    def notes(row, **keys):
        return make({"path": [row], **keys}).report.datasets["rows"].notes

    ((note, count),) = notes(row).items()
    assert f"`{column}`" in note and count == 1
    assert not notes(row | {column: "a"})
    assert not notes(row, columns={"input" if column == "context" else column: None})


def test_replies_judged_bad_are_not_trained_in_silence(make):
    with pytest.raises(DataError, match="it fits .*kto"):
        make([chat("a", "b") | {"kto_tag": 0}]).prepare()
    rows = [chat("a", "b") | {"label": label} for label in (0, 1, 0)]
    assert list(make(rows).report.datasets["rows"].notes.values()) == [2]
    assert not make({"path": rows, "format": "messages"}).report.datasets["rows"].notes


def test_keys_within_messages_can_be_left_unread(make, smol):
    rows = [{"messages": [user("a"), reply("b", thinking="why", weight=0.5)]}]
    data = make({"path": rows, "columns": {"reasoning_content": None, "train": None}})
    assert trained(smol, data.train_dataset[0]) == ["b<|im_end|>"]


def test_a_bad_row_with_an_image_does_not_spoil_the_next(make):
    rows = [{"messages": [user([{"type": "image"}]), {"role": "nobody", "content": "b"}]}, chat("a", "b")]
    assert len(make(rows, on_bad_row="skip").train_dataset) == 1


def test_a_mask_of_another_length_is_refused_for_an_encoder(make, t5):
    with pytest.raises(DataError, match="`attention_mask` has 1 values"):
        make([{"input_ids": [5, 6], "attention_mask": [1], "labels": [7]}], t5).prepare()


def test_a_mapped_column_must_be_there_unless_it_is_optional(make):
    columns = {"prompt": "q", "completion": "a", "system": "rules"}
    assert len(make({"path": [{"q": "x", "a": " y"}], "columns": columns}).train_dataset) == 1
    with pytest.raises(DataError, match=r"`columns` names 'a', but the row has \['q', 'completion'\]"):
        make({"path": [{"q": "x", "completion": " y"}], "columns": columns}).prepare()


def test_a_row_of_padding_alone_is_dropped_and_counted(make):
    data = make([{"input_ids": [0, 0], "attention_mask": [0, 0]}, {"input_ids": [5, 6]}])
    assert data.train_dataset["input_ids"] == [[5, 6]]
    assert data.report.datasets["rows"].dropped == {"nothing to train": 1}


def test_documents_reach_a_template_that_reads_them(make, smol):
    row = chat("a", "b") | {"documents": [{"title": "Rivers", "text": "They flow."}]}
    source = "{% for each in documents or [] %}{{ each.title }}: {{ each.text }}\n{% endfor %}" + smol.chat_template
    data = make([row], chat_template=source)
    expected = smol.apply_chat_template(row["messages"], documents=row["documents"], chat_template=source)
    assert data.train_dataset[0]["input_ids"] == expected["input_ids"] and not data.report.datasets["rows"].notes


def test_a_value_from_python_that_has_no_json_is_a_bad_row(make):
    with pytest.raises(DataError, match="row 1: a value cannot be written as JSON"):
        make([{"messages": [user("a", seen=10**5000), reply("b")]}]).prepare()


def test_text_needs_a_tokenizer_with_eos(make, llama2):
    tokenizer = copy.deepcopy(llama2)
    tokenizer.eos_token = None
    with pytest.raises(ConfigError, match="no EOS token"):
        make([{"text": "a"}], tokenizer).prepare()
