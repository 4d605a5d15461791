"""Each provider's and tool's spelling gives the tokens of OpenAI's chat spelling, and no note."""

import csv
import json
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.samples import chat, reply, template, trained, user, write_jsonl
from tuning_data import DataError
from tuning_data.read.messages import MessageReader
from tuning_data.read.notes import Notes
from tuning_data.read.tools import read_tools

QWEN = template("qwen3")
SCHEMA = {"type": "object", "properties": {"type": {"type": "string"}, "city": {"type": "string"}}}
FUNCTION = {"name": "weather", "description": "Looks up.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
COLD, WARM = '{"is": "cold"}', '{"is": "warm"}'
SYSTEM = {"role": "system", "content": "Be brief."}


def result(content, **more):
    return {"role": "tool", "content": content, **more}


def text(words, kind="text", key="text"):
    return {"type": kind, key: words}


OPENAI = [
    SYSTEM,
    user("Where to?"),
    reply("Looking.", reasoning_content="Why.", tool_calls=[{"type": "function", "function": f} for f in (OSLO, ROME)]),
    result(COLD),
    result(WARM),
    reply("Rome."),
]
UPPER_CASE = {"type": "OBJECT", "properties": {"type": {"type": "STRING"}, "city": {"type": "STRING"}}}
RESPONSES_ITEMS = [
    {"type": "message", "role": "user", "content": [text("Where to?", "input_text")]},
    {"type": "reasoning", "id": "r", "summary": [text("Why.", "summary_text")], "encrypted_content": "x"},
    {"type": "message", "role": "assistant", "status": "completed", "content": [text("Looking.", "output_text")]},
    *(
        {"type": "function_call", "id": "f", "call_id": at, "name": "weather", "arguments": json.dumps(f["arguments"])}
        for at, f in (("a", OSLO), ("b", ROME))
    ),
    {"type": "function_call_output", "call_id": "b", "output": WARM},
    {"type": "function_call_output", "call_id": "a", "output": [text(COLD, "input_text")]},
    {"type": "reasoning", "id": "s", "summary": []},
    {"type": "message", "role": "assistant", "content": [text("Rome.", "output_text") | {"annotations": []}]},
]
SPELLINGS = {
    "anthropic": {
        "system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}],
        "tools": [{"type": "custom", "name": "weather", "description": "Looks up.", "input_schema": SCHEMA}],
        "messages": [
            user([text("Where to?")]),
            reply(
                [
                    {"type": "thinking", "thinking": "Why.", "signature": "x"},
                    text("Looking."),
                    {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
                    {"type": "tool_use", "id": "b", "name": "weather", "input": {"city": "Rome"}},
                ]
            ),
            user(
                [
                    {"type": "tool_result", "tool_use_id": "b", "content": [text(WARM)], "is_error": False},
                    {"type": "tool_result", "tool_use_id": "a", "content": COLD},
                ]
            ),
            reply("Rome."),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "user", "parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [FUNCTION | {"parameters": UPPER_CASE}]}],
        "contents": [
            {"parts": [{"text": "Where to?"}]},
            {"role": "model", "parts": [{"text": "Why.", "thought": True}, {"text": "Looking."}]},
            {
                "role": "model",
                "parts": [
                    {"functionCall": {"name": "weather", "args": {"city": "Oslo"}}, "thoughtSignature": "x"},
                    {"function_call": {"name": "weather", "args": {"city": "Rome"}}},
                ],
            },
            {
                "role": "user",
                "parts": [{"functionResponse": {"name": "weather", "response": json.loads(r)}} for r in (COLD, WARM)],
            },
            {"role": "model", "parts": {"text": "Rome."}},
        ],
    },
    "bedrock": {
        "system": [{"text": "Be brief."}],
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "weather", "description": "Looks up.", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": [
            user([{"text": "Where to?"}]),
            reply(
                [
                    {"reasoningContent": {"reasoningText": {"text": "Why.", "signature": "x"}}},
                    {"text": "Looking."},
                    {"toolUse": {"toolUseId": "a", "name": "weather", "input": {"city": "Oslo"}}},
                    {"toolUse": {"toolUseId": "b", "name": "weather", "input": {"city": "Rome"}}},
                ]
            ),
            user(
                [
                    {"toolResult": {"toolUseId": "a", "content": [{"json": {"is": "cold"}}]}},
                    {"toolResult": {"toolUseId": "b", "content": [{"text": WARM}]}},
                ]
            ),
            reply([{"text": "Rome."}]),
        ],
    },
    "responses": {"instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}], "input": RESPONSES_ITEMS},
    "responses, with output": {
        "instructions": "Be brief.",
        "tools": TOOLS,
        "input": RESPONSES_ITEMS[:-2],
        "output": RESPONSES_ITEMS[-2:],
    },
    "responses, from a question": {
        "instructions": "Be brief.",
        "tools": json.dumps(FUNCTION),
        "input": "Where to?",
        "output": RESPONSES_ITEMS[1:],
    },
    "ms-swift": {
        "tools": json.dumps(TOOLS),
        "messages": [
            *OPENAI[:2],
            reply("<think>\nWhy.\n</think>\n\nLooking.", loss=True),
            *({"role": "tool_call", "content": json.dumps(call)} for call in (OSLO, ROME)),
            *({"role": "tool_response", "content": each} for each in (COLD, WARM)),
            reply("Rome."),
        ],
    },
    "llama-factory v1": {
        "tools": json.dumps(TOOLS),
        "messages": [
            {"role": "system", "content": [text("Be brief.", key="value")], "loss_weight": 0.0},
            user([text("Where to?", key="value")], loss_weight=0.0),
            reply(
                [
                    text("Why.", "reasoning", "value"),
                    text("Looking.", key="value"),
                    *(text(json.dumps(call), "tool_call", "value") for call in (OSLO, ROME)),
                ],
                loss_weight=1.0,
            ),
            *(result([text(each, key="value")], loss_weight=0.0) for each in (COLD, WARM)),
            reply([text("Rome.", key="value")], loss_weight=1.0),
        ],
    },
    "sharegpt": {
        "system": "Be brief.",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": speaker, "value": value}
            for speaker, value in (
                ("human", "Where to?"),
                ("gpt", "Looking."),
                ("function_call", f"<think>\nWhy.\n</think>{json.dumps(OSLO)}"),
                ("function_call", json.dumps(ROME)),
                ("observation", COLD),
                ("observation", WARM),
                ("gpt", "Rome."),
            )
        ],
    },
    "hermes": {
        "tools": TOOLS,
        "messages": [
            *OPENAI[:3],
            result("\n".join(f"<tool_response>\n{each}\n</tool_response>" for each in (COLD, WARM))),
            OPENAI[-1],
        ],
    },
    "tools in the system message": {"messages": [SYSTEM | {"tools": TOOLS}, *OPENAI[1:]]},
    "tools in both places": {"messages": [SYSTEM | {"functions": json.dumps(TOOLS)}, *OPENAI[1:]], "tools": TOOLS},
    "developer": {"messages": [SYSTEM | {"role": "developer"}, *OPENAI[1:]], "tools": TOOLS},
    "calls listed as function_calls": {
        "tools": TOOLS,
        "messages": [
            *OPENAI[:2],
            reply("Looking.", reasoning="Why.", reasoning_content="Why.", function_calls=[OSLO, ROME]),
            *({"role": "environment", "content": each} for each in (COLD, WARM)),
            OPENAI[-1],
        ],
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_agent_trace_in_each_spelling(make, llama2, name):
    data = make(write_jsonl("a.jsonl", [SPELLINGS[name]]), llama2, chat_template=QWEN)
    (row,) = data.train_dataset
    assert row["input_ids"] == llama2.apply_chat_template(OPENAI, TOOLS, chat_template=QWEN)["input_ids"]
    calls, answer = trained(llama2, row)
    assert all(word in calls for word in ("Why.", "Looking.", "Oslo", "Rome")) and "cold" not in calls + answer
    assert answer.endswith("Rome.<|im_end|>") and not data.report.datasets["a"].notes


def test_parquet_does_not_give_a_call_the_arguments_of_others(make, llama2):
    def row(**arguments):
        return {"contents": [{"role": "model", "parts": [{"functionCall": {"name": "f", "args": arguments}}]}]}

    rows = [row(a=1), row(b=2)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    stored, given = (
        make(each, llama2, chat_template=template("qwen2_5")).train_dataset for each in ("a.parquet", rows)
    )
    assert list(stored) == list(given)


def test_gemini_s_other_tools_stay_and_its_types_are_plain_at_any_depth():
    either = {"anyOf": [{"type": "STRING", "enum": ["A"]}], "default": {"type": "A"}}
    function, search = read_tools([{"functionDeclarations": [{"name": "f", "parameters": either}], "googleSearch": {}}])
    assert function["function"]["parameters"] == either | {"anyOf": [{"type": "string", "enum": ["A"]}]}
    assert search == {"googleSearch": {}}


def read(messages):
    return MessageReader({}, {}, Notes((), ())).read(messages, "the conversation")


def test_a_question_may_follow_results_in_one_message():
    blocks = [{"type": "tool_result", "tool_use_id": "a"}, text("And now?")]
    assert read([user(blocks)]) == [result("", tool_call_id="a"), user("And now?")]


@pytest.mark.parametrize(
    "output",
    [[], [{"type": "text", "id": 1}], [{"type": "image", "size": 2}], [{"toolResult": "ok"}], {"type": "text"}],
)
def test_a_result_that_only_looks_like_parts_stays_json(output):
    assert read([result(output)]) == [result(json.dumps(output))]


def test_reasoning_that_is_stored_apart_joins_its_reply():
    thoughts = [reply([text(words, "thinking", "thinking")]) for words in ("One.", "Two.")]
    assert read([*thoughts, reply("So.")]) == [reply("So.", reasoning_content="One.\n\nTwo.")]
    assert read([*thoughts[:1], user("So?")]) == [reply("", reasoning_content="One."), user("So?")]
    assert read([user("So?"), {"type": "reasoning", "summary": []}]) == [user("So?")]


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}, "png;base64,AA"),
        ({"inlineData": {"mimeType": "image/png", "data": "AA"}}, "data:image/png;base64,AA"),
        ({"fileData": {"mimeType": "image/png", "fileUri": "a.png"}}, "a.png"),
        ({"type": "input_image", "image_url": "a.png", "detail": "low"}, "a.png"),
        ({"type": "image_url", "value": "a.png"}, "a.png"),
    ],
)
def test_an_image_in_each_spelling(part, source):
    ((image,),) = (message["content"] for message in read([user([part])]))
    assert image.keys() == {"type", "image"} and image["image"].endswith(source)


def call_turn(**more):
    return {"role": "tool_call", "content": json.dumps(OSLO), **more}


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([reply("a", loss_weight=0.5)], "`loss_weight` of message 1 .* trained or not"),
        ([reply("a", loss_scale=2)], "`loss_scale`"),
        ([user([{"type": "tool_use", "name": "f", "input": {}}])], "Only the assistant makes calls"),
        ([user([{"inlineData": {"mimeType": "application/pdf", "data": "AA"}}])], "'application/pdf'"),
        ([{"type": "web_search_call", "id": "a"}], "'web_search_call'. Only calls of functions"),
    ],
)
def test_what_has_no_place_in_a_record_is_a_bad_row(make, messages, cause):
    with pytest.raises(DataError, match=cause):
        make([{"messages": messages}]).prepare()


def test_a_call_stays_apart_from_text_that_is_flagged_otherwise():
    assert [each.get("train") for each in read([reply("a", loss=False), call_turn()])] == [False, None]


def test_a_call_s_id_may_stand_on_its_turn():
    assert read([call_turn(tool_call_id="a")])[0]["tool_calls"][0]["id"] == "a"


def test_what_holds_nothing_is_passed_over(make, smol):
    signed = {"role": "model", "parts": [{"text": "b"}, {"thoughtSignature": "x"}], "function_calls": "[]"}
    data = make([{"contents": [user("a"), signed], "toolConfig": {"functionCallingConfig": {"mode": "AUTO"}}}])
    assert data.train_dataset[0]["input_ids"] == smol.apply_chat_template([user("a"), reply("b")]).input_ids
    assert not data.report.datasets["rows"].notes
    assert read([{"role": "system", "tools": TOOLS}]) == [{"role": "system", "tools": TOOLS, "content": ""}]


def as_sheet(row):
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    return "a.csv"


@pytest.mark.parametrize(
    "name", ["anthropic", "gemini", "bedrock", "responses, with output", "responses, from a question"]
)
def test_a_sheet_s_cells_may_hold_the_json(make, llama2, name):
    (row,) = make(as_sheet(SPELLINGS[name]), llama2, chat_template=QWEN).train_dataset
    assert row["input_ids"] == llama2.apply_chat_template(OPENAI, TOOLS, chat_template=QWEN)["input_ids"]


def test_the_first_of_several_calls_says_whether_they_are_trained():
    ((calls, train),) = ((each["tool_calls"], each["train"]) for each in read([call_turn(loss=False), call_turn()]))
    assert len(calls) == 2 and not train


@pytest.mark.parametrize("flag", [{"loss": False}, {"loss_weight": 0.0}, {"Loss Scale": "0"}, {"training": False}])
def test_a_reply_is_left_untrained_in_each_spelling(make, smol, flag):
    data = make([{"messages": [user("a"), reply("b", **flag), user("c"), reply("d")]}])
    assert trained(smol, data.train_dataset[0]) == ["d<|im_end|>"] and not data.report.datasets["rows"].notes


def test_a_weight_of_0_on_a_question_asks_for_nothing(make):
    row = make([{"messages": [user("a", loss_weight=0.0), reply("b")]}], train_on="all").train_dataset[0]
    assert row["labels"][1:] == row["input_ids"][1:]


def test_results_follow_their_calls_unless_the_template_shows_ids(make, llama2):
    ids = "abcdefghi", "jklmnopqr"
    calls = [{"id": each, "type": "function", "function": call} for each, call in zip(ids, (OSLO, ROME))]
    messages = [user("?"), reply("", tool_calls=calls), result(WARM, tool_call_id=ids[1])]
    messages += result(COLD, tool_call_id=ids[0]), reply("Rome.")

    def served(messages, name):
        return make([{"messages": messages}], llama2, chat_template=template(name)).train_dataset[0]["input_ids"]

    def expected(messages, name):
        return llama2.apply_chat_template(messages, chat_template=template(name))["input_ids"]

    in_order = [messages[at] for at in (0, 1, 3, 2, 4)]
    assert served(messages, "qwen2_5") == expected(in_order, "qwen2_5")
    apart = [reply("", tool_calls=[call]) for call in calls]
    assert served([user("?"), *apart, *messages[2:]], "qwen2_5") == expected(
        [user("?"), *apart, *in_order[2:]], "qwen2_5"
    )
    rows = [{"messages": messages}, {"messages": [*messages[:3], reply("Rome.")]}]
    notes = make(rows, llama2, chat_template=template("qwen2_5")).report.datasets["rows"].notes
    assert [("another call's" in note, count) for note, count in notes.items()] == [(True, 1)]
    shows_ids = "{% for m in messages %}<s>{{ m.role }} {{ m | tojson }}</s>{% endfor %}"
    text = llama2.decode(make([{"messages": messages}], llama2, chat_template=shows_ids).train_dataset[0]["input_ids"])
    assert text.index("warm") < text.index("cold")

    named = [reply("", tool_calls=[OSLO, ROME | {"name": "time"}]), result(WARM, name="time")]
    text = llama2.decode(served([user("?"), *named, result(COLD, name="weather"), reply("Rome.")], "qwen2_5"))
    assert text.index("cold") < text.index("warm")
    with pytest.raises(DataError, match="only some are trained"):
        served([*messages[:2], messages[2] | {"train": True}, *messages[3:]], "qwen2_5")


@pytest.mark.parametrize(("name", "role"), [("llama3_1", "system"), ("qwen3", "system"), ("gptoss", "developer")])
def test_developer_is_system_unless_the_template_knows_it(make, llama2, name, role):
    rows = [{"messages": [SYSTEM | {"role": "developer"}, user("a"), reply(each)]} for each in ("b", " c ")]
    for row, served in zip(rows, make(rows, llama2, chat_template=template(name)).train_dataset):
        messages = [SYSTEM | {"role": role}, *row["messages"][1:]]
        assert served["input_ids"] == llama2.apply_chat_template(messages, chat_template=template(name))["input_ids"]


def test_a_template_that_knows_developer_gets_it(make, llama2):
    source = "{% for m in messages %}<s>{{ 'D' if m.role == 'developer' else m.role }}:{{ m.content }}</s>{% endfor %}"
    row = {"messages": [SYSTEM | {"role": "developer"}, user("a"), reply("b")]}
    assert "D:Be brief." in llama2.decode(make([row], llama2, chat_template=source).train_dataset[0]["input_ids"])


def test_tags_around_a_result_stay_where_the_template_adds_none(make, smol):
    messages = [user("a"), reply("b"), result("<tool_response>\nc\n</tool_response>"), reply("d")]
    assert (
        make([{"messages": messages}]).train_dataset[0]["input_ids"] == smol.apply_chat_template(messages)["input_ids"]
    )


@pytest.mark.parametrize("name", ["olmo3_instruct", "olmo3_think"])
@pytest.mark.parametrize("content", [None, "", "Looking."])
def test_olmo_s_calls_under_its_own_template(make, llama2, name, content):
    messages = [
        SYSTEM | {"functions": json.dumps(TOOLS), "function_calls": None},
        user("Where to?"),
        reply(content, function_calls='weather(city="Oslo")\nweather(city="Rome")'),
        {"role": "environment", "content": COLD},
        reply("Rome."),
    ]
    data = make([{"messages": messages}], llama2, chat_template=template(name))
    (row,) = data.train_dataset
    assert row["input_ids"] == llama2.apply_chat_template(messages, chat_template=template(name))["input_ids"]
    calls = f"{content or ''}<function_calls>{messages[2]['function_calls']}</function_calls><|im_end|>"
    assert trained(llama2, row) == [calls, "Rome.</s>"] and not data.report.datasets["rows"].notes
    with pytest.raises(DataError, match=r"leaves out a tool call \('weather"):
        make([{"messages": messages}], llama2, chat_template=QWEN).prepare()


@pytest.mark.parametrize("tools", [TOOLS, json.dumps(TOOLS)])
def test_tools_stay_in_the_system_message_where_the_template_looks_there(make, llama2, tools):
    source, rest = template("phi4_mini"), [user("a"), reply("b")]
    expected = llama2.apply_chat_template([SYSTEM | {"tools": json.dumps(TOOLS)}, *rest], chat_template=source)
    row = make([{"messages": [SYSTEM | {"tools": tools}, *rest]}], llama2, chat_template=source).train_dataset[0]
    assert row["input_ids"] == expected["input_ids"]


def test_tools_in_the_system_message_are_not_lost_to_a_trainer(make):
    row = {"prompt": [SYSTEM | {"tools": TOOLS}, user("a")], "chosen": "b", "rejected": "c"}
    assert json.loads(make([row], stage="dpo", chat_template=QWEN).train_dataset[0]["tools"]) == TOOLS
    with pytest.raises(DataError, match="do not show a row's `tools`"):
        make([row], stage="prompt", chat_template=QWEN).prepare()


PROMPT = [SYSTEM, user("q")]
GOOD, BAD = [reply("good")], [reply("bad")]


@pytest.mark.parametrize(
    "row",
    [
        {"input": {"messages": PROMPT, "tools": []}, "preferred_output": GOOD, "non_preferred_output": BAD},
        {"messages": PROMPT + GOOD, "rejected_response": "bad"},
        {"messages": PROMPT + GOOD, "rejected_response": BAD},
        {"messages": PROMPT + GOOD, "rejected_messages": PROMPT + BAD},
        {"system": "Be brief.", "query": "q", "response": "good", "rejected_response": "bad"},
        {"prompt": PROMPT, "completion": GOOD, "rejected_response": BAD},
        {"chosen_messages": PROMPT + GOOD, "rejected_messages": PROMPT + BAD},
        {"prompt": PROMPT, "Chosen Response": "good", "Rejected Response": "bad"},
        {"system": "Be brief.", "question": "q", "chosen": "good", "rejected": "bad"},
        {"system": "Be brief.", "input": "q", "accepted": "good", "rejected": "bad"},
        {"prompt": PROMPT, "chosen": "good", "rejected_response": "bad", "parallel_tool_calls": True},
        {"question": "q", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD},
    ],
)
def test_a_preference_in_each_spelling(make, row):
    data = make([row], stage="dpo")
    assert data.train_dataset[0] == {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD}
    assert not data.report.datasets["rows"].notes
    assert sorted(make([row], stage="kto").train_dataset["label"]) == [False, True]


def test_a_preference_in_a_sheet(make):
    row = {"input": {"messages": PROMPT}, "preferred_output": GOOD, "non_preferred_output": BAD}
    assert make(as_sheet(row), stage="dpo").train_dataset[0] == {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD}


def test_everyday_names_make_no_pair_in_a_row_that_has_a_reply(make, smol):
    row = {"prompt": "q", "completion": " a", "accepted": 3, "rejected": 1}
    assert trained(smol, make([row]).train_dataset[0]) == [" a<|im_end|>"]
    assert make([row | {"label": True}], stage="kto").train_dataset["completion"] == [" a"]


def test_a_rejected_reply_needs_a_chosen_one(make):
    with pytest.raises(DataError, match="it fits prompt"):
        make([{"prompt": PROMPT, "rejected_response": "bad"}], stage="dpo").prepare()
    with pytest.raises(DataError, match="`chosen` holds no reply"):
        make([{"messages": PROMPT, "rejected_response": "bad"}], stage="dpo").prepare()


@pytest.mark.parametrize(
    "sheet",
    [
        "Question;Answer\nWhy, then?;So.\n",
        "Our FAQ, March;\n\nID;QUESTION ; answer\n1;Why, then?;So.\n",
        'query,response\n"Why, then?",So.\n',
        'contents\n"[{""parts"": [""Why, then?""]}, {""role"": ""model"", ""parts"": [""So.""]}]"\n',
    ],
)
def test_a_sheet_of_questions_and_answers_is_a_conversation(make, smol, sheet):
    Path("a.csv").write_text(sheet)
    data = make("a.csv")
    assert (
        data.train_dataset[0]["input_ids"] == smol.apply_chat_template(chat("Why, then?", "So.")["messages"]).input_ids
    )
    assert not data.report.datasets["a"].notes


def test_a_question_s_answer_reaches_the_reward_functions(make):
    row = make([{"question": "q", "answer": "7"}], stage="prompt").train_dataset[0]
    assert row == {"prompt": [user("q")], "answer": "7"}


def test_everyday_names_yield_to_a_telling_column(make, smol):
    row = {"text": "whole", "question": "q", "answer": "a", "accepted": True}
    assert trained(smol, make([row]).train_dataset[0]) == ["whole<|im_end|>"]
    with pytest.raises(DataError, match="do not match format text"):
        make({"path": [{"question": "q", "answer": "a"}], "format": "text"}).prepare()


def test_an_exchange_may_be_one_mapping():
    assert read([{"human": "a", "assistant": "b"}]) == chat("a", "b")["messages"]


@pytest.mark.parametrize(
    ("turns", "order", "counted"), [("abc A ? C B", "ABC", 0), ("ab B ? A", "BA", 1), ("a ? b A", "A", 1)]
)
def test_results_that_a_question_parts_are_sorted_or_counted(make, llama2, turns, order, counted):
    """Small letters are a reply's calls, and a capital is the result of one."""

    def message(turn):
        if turn.islower():
            return reply("", tool_calls=[{"id": letter, **OSLO} for letter in turn])
        return result(f"={turn}", tool_call_id=turn.lower()) if turn.isupper() else user(turn)

    messages = [user("?"), *map(message, turns.split()), reply("So.")]
    data = make([{"messages": messages}], llama2, chat_template=template("qwen2_5"))
    assert "".join(re.findall("=(.)", llama2.decode(data.train_dataset[0]["input_ids"]))) == order
    assert sum(data.report.datasets["rows"].notes.values()) == counted


def test_a_request_does_not_overwrite_the_row_s_columns(make):
    def served(inner):
        row = {"input": {"messages": PROMPT, "tools": inner}, "tools": TOOLS, "chosen": GOOD, "rejected": BAD}
        return make([row], stage="dpo", chat_template=QWEN).train_dataset[0]

    assert json.loads(served([])["tools"]) == TOOLS
    with pytest.raises(DataError, match="'tools' is both a column and a key of `input`"):
        served([{"name": "other"}])


def test_a_failed_and_empty_result_of_bedrock_s_is_empty_and_noted():
    notes, block = Notes((), ()), {"toolResult": {"toolUseId": "a", "status": "error", "content": [{"text": ""}]}}
    assert MessageReader({}, {}, notes).read([user([block])], "it") == [result("", tool_call_id="a")]
    assert ["`is_error`" in note for note in notes.found] == [True]


def test_a_part_of_no_known_kind_is_never_passed_over(make):
    with pytest.raises(DataError, match=r"a part of type \['url'\]"):
        make([{"messages": [user([{"text": "a"}, {"url": "a.png"}]), reply("b")]}]).prepare()


def test_a_flag_that_a_preference_cannot_heed_is_counted(make):
    data = make([{"messages": [user("q"), reply("a", loss=False)], "rejected_response": "b"}], stage="dpo")
    assert [("only stage sft" in note, count) for note, count in data.report.datasets["rows"].notes.items()] == [
        (True, 1)
    ]
