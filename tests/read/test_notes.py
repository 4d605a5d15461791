"""Keys that nothing reads are in the report's notes, and no others."""

import pytest

from tests.samples import chat, reply, template, trained, user, write_jsonl
from tuning_data import DataModule

CALL = {"name": "f", "arguments": {"a": 1}}
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
PAIR = {"prompt": [user("a")], "chosen": "b", "rejected": "c"}


def conversation(*messages, **columns):
    return {"messages": [user("a"), *messages], **columns}


@pytest.fixture
def notes(make, llama2):
    def notes(row, name="qwen2_5", stage="sft", **keys):
        data = make({"path": [row], **keys}, llama2, stage=stage, chat_template=template(name))
        return data.report.datasets["rows"].notes

    return notes


@pytest.mark.parametrize(
    ("row", "options", "where"),
    [
        (chat("a", "b") | {"hint": "h"}, {}, "column `hint`"),
        ({"text": "a", "hint": 0}, {"stage": "pt"}, "column `hint`"),
        (PAIR | {"hint": ["h"]}, {"stage": "dpo"}, "column `hint`"),
        (conversation(reply("b", hint=False)), {}, "key `hint` in a message (assistant)"),
        (conversation(reply([{"type": "text", "text": "b", "hint": "h"}])), {}, "`hint` in a content part"),
        ({"segments": [{"text": "a b", "label": True, "hint": "h"}]}, {}, "`hint` in a content part"),
        (conversation(reply("", tool_calls=[{"function": CALL, "hint": "h"}])), {}, "`hint` in a tool call"),
        (chat("a", "b") | {"tools": [TOOL | {"hint": "h"}]}, {"name": "gptoss"}, "`hint` in a tool,"),
        (chat("a", "b") | {"tools": [{"function": TOOL, "hint": "h"}]}, {"name": "gptoss"}, "`hint` in a tool,"),
        (chat("a", "b") | {"chat_template_kwargs": {"hint": 1}}, {}, "`hint` in the template's arguments"),
    ],
)
def test_a_key_that_nothing_reads_is_noted_until_it_is_set_to_null(notes, row, options, where):
    ((note, count),) = notes(row, **options).items()
    assert where in note and "null" in note and count == 1
    assert not notes(row, columns={"Hint": None}, **options)


@pytest.mark.parametrize(
    ("row", "options", "key"),
    [
        ({"messages": [user("a", name="Ann"), reply("b")]}, {}, "name"),  # the template spells it, for calls
        ({"messages": [user("a", loss=True), reply("b")]}, {}, "loss"),
        (conversation(reply("b", train=True, weight=0)), {}, "weight"),
        (conversation(reply("b", reasoning_content="c", thinking="d")), {"name": "gptoss"}, "thinking"),
        (conversation(reply([{"type": "redacted_thinking", "data": "x"}]), reply("b")), {}, "redacted_thinking"),
        (conversation(reply("b"), user([{"type": "tool_result", "is_error": True}])), {}, "is_error"),
        (chat("a", "b") | {"documents": [{"text": "lost"}]}, {}, "documents"),
        (chat("a", "b") | {"rejected_response": "c"}, {}, "rejected_response"),
        (chat("12 + 30", "b") | {"answer": "2"}, {}, "answer"),
        (chat("a", "b") | {"image_url": "a.png"}, {}, "image_url"),
        (conversation(reply("b", function_calls=2)), {}, "function_calls"),
        ({"messages": [user("a", tools=["search"]), reply("b")]}, {}, "tools"),
        ({"messages": [user("a", value="other"), reply("b")]}, {}, "content"),
        (chat("a", "b") | {"output": "c"}, {}, "output"),
        (chat("a", "b") | {"text": "c"}, {"format": "text"}, "messages"),
        ({"text": "a b", "label": "positive"}, {}, "label"),
        ({"text": "a b", "tools": [TOOL]}, {}, "tools"),
        ({"input_ids": [5, 6], "token_type_ids": [0, 1], "weights": [1, 2]}, {}, "weights"),
        (PAIR | {"margin": 1}, {"stage": "dpo"}, "margin"),
        (PAIR | {"\x1b[2J": 1}, {"stage": "dpo"}, r"\x1b[2J"),
    ],
)
def test_a_key_that_has_no_effect_here_is_noted(notes, row, options, key):
    (note,) = notes(row, **options)
    assert f"`{key}`" in note


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (chat("a", "b") | dict.fromkeys(("id", "conversationId", "created_at", "Timestamp", "uuid", "source"), 7), {}),
        (chat("a", "b") | {"hint": None, "other": " ", "more": [], "tools": "[]"}, {}),
        (conversation(reply("b", id="m", timestamp=1, annotations=[], refusal=None)), {}),
        (chat("a", "b") | {"prompt": "a", "response": "b"}, {}),
        (chat("a", "b") | {"tools": [TOOL | {"hint": "h"}]}, {}),  # the template prints the tool whole
        (chat("a", "b") | {"chat_template_kwargs": {"enable_thinking": False}}, {"name": "qwen3"}),
        (PAIR | {"margin": 1}, {"stage": "rm"}),
        ({"prompt": "a", "hint": "h"}, {"stage": "prompt"}),  # for the reward functions
        ({"My Hint": "h"}, {"handlers": {"name": "template", "template": "{{ my_hint }} b"}}),
        ({"hint": "h"}, {"handlers": lambda row: row | {"text": row["hint"] + " b"}}),
    ],
)
def test_bookkeeping_and_what_is_read_have_no_note(notes, row, options):
    assert not notes(row, **options)


def test_a_key_that_the_template_prints_or_branches_on_is_read(make, llama2, monkeypatch):
    monkeypatch.setattr("tuning_data.encode.chat.other_keys._MAX_KNOWN", 3)
    source = (
        "{% for m in messages %}<s>{{ m.role }}{{ m.name or '' }}{{ '!' if m.mood == 'loud' }}{{ '?' if m.unsure }}:"
        "{{ m.content }}</s>{% endfor %}"
    )
    call = reply("b", mood="loud", unsure=False)
    rows = [
        {"messages": [user("a", name=name), call, {"role": "tool", "content": "c", "mood": "loud"}]} for name in "xy"
    ]
    data = make([*rows, conversation(reply("b", mood="calm"))], llama2, chat_template=source)
    assert (
        data.train_dataset[1]["input_ids"]
        == llama2.apply_chat_template(rows[1]["messages"], chat_template=source).input_ids
    )
    assert [("`mood`" in note, count) for note, count in data.report.datasets["rows"].notes.items()] == [(True, 1)]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "a", "output": ""},
        {"instruction": "a", "output": "b", "history": [["c", ""]]},
        {"question": "a", "answer": " "},
        chat("a", "\n"),
        {"prompt": "a", "completion": ""},
        {"prompt": [user("a")], "completion": [reply("")]},
    ],
)
def test_an_empty_reply_is_counted(notes, row):
    assert [("empty reply" in note, count) for note, count in notes(row).items()] == [(True, 1)]


def test_a_reply_that_is_only_a_call_or_is_untrained_is_not_empty(notes):
    assert not notes(conversation(reply("", tool_calls=[CALL]), user("b"), reply("", train=False)))


def test_notes_count_the_rows_that_are_served_wherever_they_come_from(make, smol, small_shards):
    rows = [chat("a", f"b{n}") | ({"hint": "h"} if n % 2 else {}) for n in range(60)]
    rows[1:1] = [chat("long " * 99, "b") | {"hint": "h"}, {"messages": [user("a", hint="h"), reply("b", hint="h")] * 2}]
    keys = {"max_length": 64, "overflow": "drop"}
    path = write_jsonl("a.jsonl", rows)
    expected = make(path, **keys).report.datasets["a"].notes
    assert sorted(expected.values()) == [1, 1, 30]
    assert make(path, tokenized_path="saved", **keys).report.datasets["a"].notes == expected
    assert DataModule({"tokenized_path": "saved"}, smol).report.datasets["a"].notes == expected
    assert sorted(make({"path": path, "max_samples": 6}, **keys).report.datasets["a"].notes.values()) == [1, 1, 2]


def test_a_stream_notes_keys_as_it_meets_them(make, caplog):
    data = make(write_jsonl("a.jsonl", [chat("a", "b") | {"hint": "h"}] * 3), streaming=True)
    next(iter(data.train_dataset))
    assert "3 with the column `hint`" in caplog.text


def test_the_notes_stay_few_when_each_row_has_keys_of_its_own(make, smol):
    data = make([{"prompt": "a", "completion": " b", f"note {number}": 1} for number in range(1100)])
    notes = data.report.datasets["rows"].notes
    assert len(notes) == 25 and sum(notes.values()) == 1100 and trained(smol, data.train_dataset[0]) == [" b<|im_end|>"]


def test_an_encoder_decoder_model_notes_the_keys_of_messages(make, t5):
    (note,) = make([{"messages": [user("a", name="Ann", id=1), reply("b")]}], t5).report.datasets["rows"].notes
    assert "`name`" in note
