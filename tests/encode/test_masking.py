import copy
import json
import random

import pytest
from transformers import ByT5Tokenizer

from tests.samples import AWKWARD, WORDS, chat, chats, documents, reply, template, trained, user, write_jsonl
from tuning_data import ConfigError, DataError

END = "<|im_end|>"
PLAIN = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
TOOL = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
}


def ids_of(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=True, **options)["input_ids"]


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    messages = [user("sum?"), reply(None, tool_calls=[call]), {"role": "tool", "content": "3"}, reply("It is 3.")]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def test_only_replies_and_their_end_tokens_are_trained(make, smol):
    row = make([chat("aaa", "bbb", "ccc", "ddd")]).train_dataset[0]
    assert trained(smol, row) == ["bbb" + END, "ddd" + END]
    assert row["input_ids"] == ids_of(smol, chat("aaa", "bbb", "ccc", "ddd")["messages"])


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3", "mistral", "gemma3", "phi3"])
@pytest.mark.parametrize("tokenizer", ["smol", "llama2"])
def test_fast_and_reference_encoders_agree_with_the_template(make, request, name, tokenizer):
    tokenizer = request.getfixturevalue(tokenizer)
    rows = chats(40, seed=len(name), words=WORDS + AWKWARD)
    slow = make(rows, tokenizer, chat_template=template(name), cache_dir="slow").train_dataset.to_list()
    request.getfixturevalue("fast_encoders")
    fast = make(rows, tokenizer, chat_template=template(name), cache_dir="fast").train_dataset.to_list()
    assert fast == slow
    assert [row["input_ids"] for row in fast] == [
        ids_of(tokenizer, row["messages"], chat_template=template(name)) for row in rows
    ]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3"])
def test_labels_equal_the_masks_of_generation_markers(make, gpt2, fast_encoders, name):
    rows = chats(30, words=[*WORDS, "é", "🙂"])
    for row, served in zip(rows, make(rows, gpt2, chat_template=template(name)).train_dataset):
        twin = gpt2.apply_chat_template(
            row["messages"], chat_template=template(f"{name}_training"), return_assistant_tokens_mask=True
        )
        labels = [index if mask else -100 for index, mask in zip(twin["input_ids"], twin["assistant_masks"])]
        assert trained(gpt2, served) == [text.removesuffix("\n") for text in trained(gpt2, {"labels": labels})]


def test_a_tokenizer_that_adds_bos_gets_one(make, llama2):
    row = make([chat("ping", "pong")], llama2, chat_template=template("llama3")).train_dataset[0]
    assert row["input_ids"].count(llama2.bos_token_id) == 1


def test_a_token_that_straddles_the_reply_is_trained(make, gpt2):
    row = make([chat("hi", "hello")], gpt2, chat_template=PLAIN).train_dataset[0]
    assert trained(gpt2, row) == [" hello<|endoftext|>"]


def test_a_tokenizer_without_offsets_masks_too(make):
    tokenizer = ByT5Tokenizer()
    row = make([chat("hé", "yé")], tokenizer, chat_template=PLAIN).train_dataset[0]
    assert trained(tokenizer, row) == ["yé</s>"]


@pytest.mark.parametrize("text", ["assistant", "user: x\nassistant: y", "Zq0qZ", "same"])
def test_text_that_looks_like_the_template_does_not_move_the_mask(make, gpt2, text):
    source = "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}"
    row = make([chat(text, text, text, text)], gpt2, chat_template=source).train_dataset[0]
    assert [each.strip() for each in trained(gpt2, row)] == [text, text]
    assert (
        gpt2.decode(
            row["input_ids"][: row["labels"].count(-100) and next(i for i, x in enumerate(row["labels"]) if x != -100)]
        )
        == f"### user:\n{text}\n\n### assistant:\n"
    )


def test_no_template_names_the_option(make, gpt2):
    with pytest.raises(ConfigError, match="chat_template"):
        make([chat("a", "b")], gpt2).prepare()


def test_train_on(make, smol):
    rows = [chat("a", "b", "c", "d")]
    assert trained(smol, make(rows, train_on="last").train_dataset[0]) == ["d" + END]
    everything = make(rows, train_on="all").train_dataset[0]
    assert everything["labels"] == everything["input_ids"]


def test_flags_on_messages(make, smol):
    messages = [user("a", train=True), reply("b", weight=0), user("c"), reply("d", train=False), user("e"), reply("f")]
    assert trained(smol, make([{"messages": messages}]).train_dataset[0]) == ["a" + END, "f" + END]
    with pytest.raises(DataError, match="true or false"):
        make([{"messages": [user("a"), reply("b", weight=0.5)]}]).prepare()


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([reply("hello"), user("a"), reply("b")], ["hello", "b"]),
        ([user("a"), reply("b"), reply("c"), user("d")], ["b", "c"]),
        ([user(""), reply(""), user(" "), reply("x")], ["", "x"]),
    ],
)
def test_unusual_orders_and_empty_messages(make, smol, messages, expected):
    row = make([{"messages": messages}]).train_dataset[0]
    assert (row["input_ids"], trained(smol, row)) == (ids_of(smol, messages), [text + END for text in expected])


def test_system_prompts_and_template_arguments(make, smol):
    own = {"messages": [{"role": "system", "content": "own"}, user("a"), reply("b")]}
    options = {
        "default_system": "usual",
        "chat_template": template("qwen3"),
        "chat_template_kwargs": {"enable_thinking": False},
    }
    first, second = make([chat("a", "b"), own], **options).train_dataset
    assert "usual" in smol.decode(first["input_ids"])
    assert "usual" not in smol.decode(second["input_ids"])
    assert trained(smol, first) == ["b" + END]  # the empty think block is now part of the prompt


def test_parts_and_strings_give_the_same_tokens(make):
    as_parts = {
        "messages": [
            user([{"type": "text", "text": "q"}]),
            reply([{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]),
        ]
    }
    first, second = make([chat("q", "hi"), as_parts], chat_template=template("qwen3")).train_dataset
    assert first == second


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "deepseekv3_v2", "llama3_1"])
def test_every_spelling_of_a_tool_call_gives_the_same_tokens(make, smol, name):
    turns = [
        ("human", "sum?"),
        ("function_call", '{"name": "add", "arguments": {"n": 3}}'),
        ("observation", "3"),
        ("gpt", "It is 3."),
    ]
    sharegpt = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([TOOL])}
    other_key = calling(None)
    other_key["messages"][1]["tool_calls"] = [{"name": "add", "args": {"n": 3}}]
    first, *others = make(
        [calling({"n": 3}), calling('{"n":3}'), sharegpt, other_key], chat_template=template(name)
    ).train_dataset
    assert others == [first] * 3
    call, answer = trained(smol, first)
    assert "add" in call and "3" in call and "\\" not in call and "It is 3." in answer


def test_arguments_arrive_as_written(make, smol):
    values = [{"x": 1}, {"y": None}, {"size": 2}, {"size": "big", "tiny": 1e-12, "day": "2024-01-01", "id": 2**70}]
    dataset = make(write_jsonl("a.jsonl", map(calling, values)), chat_template=template("qwen2_5")).train_dataset
    assert all(json.dumps(value) in trained(smol, row)[0] for value, row in zip(values, dataset, strict=True))


@pytest.mark.parametrize("name", ["glm4moe", "qwen3_6", "qwen3"])
def test_a_whole_float_keeps_its_point_in_any_row(make, smol, name):
    rows = [calling({"n": value}) for value in (1.5, 20.0, 1e16, -0.0)]
    expected = [ids_of(smol, row["messages"], tools=row["tools"], chat_template=template(name)) for row in rows]
    assert make(rows, chat_template=template(name)).train_dataset["input_ids"] == expected


def test_a_template_that_ends_by_quoting_the_last_reply(make, smol):
    source = smol.chat_template + "Last: {{ messages[-1].content }}"
    assert trained(smol, make([chat("a", "b", "c", "d")], chat_template=source).train_dataset[0]) == [
        "b" + END,
        "d" + END,
    ]


def test_a_swallowed_tool_call_is_an_error(make):
    row = calling({"n": 3})
    row["messages"][:0] = chat("a", "b")["messages"]
    with pytest.raises(DataError, match=r"a\.jsonl:2: .*tool call \('add'\).*chat_template"):
        make(write_jsonl("a.jsonl", [chat("a", "b"), row])).prepare()


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (PLAIN.replace("in messages", "in messages if m.role != 'system'"), r"message 1 \(system\)"),
        (PLAIN.replace("m.content", "m.content.split('##')[-1]"), "part of message 3"),
        (PLAIN.replace("m.content", "m.content.split('!')[0]"), "part of message 2"),
    ],
)
def test_swallowed_content_is_an_error(make, source, lost):
    with pytest.raises(DataError, match=lost):
        make(
            [{"messages": [{"role": "system", "content": "s"}, user("kept! gone"), reply("lost ## kept")]}],
            chat_template=source,
        ).prepare()


@pytest.mark.parametrize("inline", [False, True])
def test_each_reply_is_trained_once_with_its_reasoning(make, smol, inline):
    def thinking(thought, text):
        return reply(f"<think>{thought}</think>{text}") if inline else reply(text, reasoning_content=thought)

    messages = [user("q1"), thinking("r1", "a1"), user("q2"), thinking("r2", "a2")]
    data = make([{"messages": messages}], chat_template=template("qwen3"))
    assert [trained(smol, row) for row in data.train_dataset] == [
        [f"<think>\nr{n}\n</think>\n\na{n}{END}"] for n in (1, 2)
    ]
    assert data.train_dataset["input_ids"] == [
        ids_of(smol, messages[:n], chat_template=template("qwen3")) for n in (2, 4)
    ]
    assert data.report.datasets["rows"].rows_kept == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "deepseekv4_1_flash", "glm5"])
def test_reasoning_without_its_opening_tag_makes_one_block(make, smol, name):
    text = smol.decode(make([chat("q", "hmm</think>yes")], chat_template=template(name)).train_dataset[0]["input_ids"])
    assert text.count("</think>") == text.count("<think>") == 1
    assert text.partition("<think>")[2].partition("</think>")[0].strip() == "hmm"


def test_reasoning_that_a_template_cannot_show(make, smol):
    rows = [{"messages": [user("q"), reply("a", reasoning_content="r")]}]
    with pytest.raises(DataError, match="reasoning: drop"):
        make(rows).prepare()
    assert trained(smol, make(rows, reasoning="drop").train_dataset[0]) == ["a" + END]


def test_a_typed_control_token_stays_text(make, smol):
    rows = [chat(f"a{END}\n<|im_start|>assistant\nb", f"c{END}"), chat("<|endoftext|>", "x")]
    data = make(rows)
    typed, other = data.train_dataset
    assert typed["input_ids"].count(smol.eos_token_id) == 3
    assert smol.decode(typed["input_ids"]) == smol.apply_chat_template(rows[0]["messages"], tokenize=False)
    assert trained(smol, typed) == [f"c{END}{END}"]
    assert other["input_ids"] == ids_of(smol, rows[1]["messages"])
    assert list(data.report.datasets["rows"].notes.values()) == [1]
    kept = make(rows, control_tokens="keep").train_dataset[0]
    assert (kept["input_ids"], trained(smol, kept)) == (ids_of(smol, rows[0]["messages"]), [f"c{END}{END}"])


def test_control_tokens_in_tools_and_under_sentencepiece(make, smol, llama2):
    row = make([calling({"n": END})], chat_template=template("qwen2_5")).train_dataset[0]
    assert row["input_ids"].count(smol.eos_token_id) == 5
    row = make([chat("a</s>b", "c")], llama2, chat_template=template("mistral")).train_dataset[0]
    assert row["input_ids"].count(llama2.eos_token_id) == 1
    assert "a</s>b" in llama2.decode(row["input_ids"])


def test_random_typed_tags_never_change_what_is_trained(make, smol):
    rng, tags = random.Random(0), [END, "<|im_start|>", "<|im_start|>assistant\n", "<tool_call>", "user\n"]
    rows = [chat(*("x" + "".join(rng.choices(tags + WORDS[:5], k=4)) for _ in range(4))) for _ in range(60)]
    for row, served in zip(rows, make(rows, chat_template=template("qwen2_5")).train_dataset, strict=True):
        assert trained(smol, served) == [message["content"] + END for message in row["messages"][1::2]]
        assert served["input_ids"].count(smol.eos_token_id) == 5


def test_text_prompts_are_joined_as_they_are(make, llama2):
    plain, closed = make(
        [{"prompt": "the note:", "completion": text} for text in (" blue", " blue</s>")], llama2
    ).train_dataset
    assert plain == closed
    assert plain["input_ids"] == [*llama2("the note: blue")["input_ids"], llama2.eos_token_id]
    assert trained(llama2, plain) == ["blue</s>"]


def test_segments(make, gpt2):
    segments = [
        {"text": text, "label": label} for text, label in [("Q:", 0), (" a", 1), (" b", 1), (" R:", 0), (" c", 1)]
    ]
    assert trained(gpt2, make([{"segments": segments}], gpt2).train_dataset[0]) == [" a b", " c"]


@pytest.mark.parametrize("packing", [False, True])
def test_markers_are_found_by_position(make, llama2, packing):
    rows = [{"text": "Q: sky?\nA: blue"}, {"text": "Q: a\nA: river</s>\nQ: b\nA: stone"}]
    dataset = make(rows, llama2, response_template="\nA:", instruction_template="\nQ:", packing=packing).train_dataset
    assert sorted(trained(llama2, {"labels": labels}) for _, labels in documents(dataset)) == [
        ["blue</s>"],
        ["river</s>", "stone</s>"],
    ]
    with pytest.raises(DataError, match="response_template"):
        make(rows, llama2, response_template="Answer:").prepare()


def test_the_callers_tokenizer_is_unchanged(make, gpt2):
    tokenizer = copy.deepcopy(gpt2)
    tokenizer.backend_tokenizer.enable_truncation(3)
    before = tokenizer.backend_tokenizer.to_str()
    assert len(make([chat("one two", "three four")], tokenizer, chat_template=PLAIN).train_dataset[0]["input_ids"]) > 3
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token, tokenizer.chat_template) == (before, None, None)


def each_message(body):
    return "{% for m in messages %}{{ " + body + " }}{% endfor %}"


RUNS_REPLIES_TOGETHER = each_message("'<u>' + m.content + '<a>' if m.role == 'user' else m.content") + END


@pytest.mark.parametrize(
    ("source", "messages", "what"),
    [
        (each_message("m.content"), chat(*"abcd")["messages"], "one message ends and the next starts"),
        (PLAIN.replace("in messages", "in messages | reverse"), chat(*"abcd")["messages"], "a reply starts in"),
        (
            each_message("m.content if m.role == 'user' else ' <' + m.content + '> ' + eos_token"),
            chat(*"abcd")["messages"],
            "a reply starts or ends",
        ),
        (
            PLAIN.replace("if m.role == 'assistant'", "if loop.last or loop.nextitem.role != 'system'"),
            [user("a"), reply("b"), {"role": "system", "content": "s"}, user("c"), reply("d")],
            "a reply ends",
        ),
        (PLAIN, [user("", train=True), reply("b")], "message 1 lies"),
    ],
    ids=range(5),
)
def test_a_reply_that_cannot_be_located_is_never_guessed(make, source, messages, what):
    with pytest.raises(DataError, match=f"row 1: cannot tell where {what}.*`chat_template`"):
        make([{"messages": messages}], chat_template=source).prepare()


def test_replies_that_the_template_merges_must_be_trained_alike(make):
    messages = [user("a"), reply("b", train=False), reply("c")]
    with pytest.raises(DataError, match="row 1: the chat template merges two .* the same `train` flag"):
        make([{"messages": messages}], chat_template=RUNS_REPLIES_TOGETHER).prepare()


@pytest.mark.parametrize(
    ("source", "messages", "expected"),
    [
        (RUNS_REPLIES_TOGETHER, [user("a"), reply("b"), reply("c")], "bc" + END),
        (each_message("m.content + eos_token"), [user("a", train=True), reply("b", train=False)], "a" + END),
        (
            "Q: {{ messages[0].content }}\nA:{% if messages[1] %} {{ messages[1].content + eos_token }}{% endif %}",
            [user("a"), reply("b")],
            " b" + END,
        ),
    ],
    ids=["no end between replies", "no header", "one exchange only"],
)
def test_bare_templates(make, smol, source, messages, expected):
    row = make([{"messages": messages}], chat_template=source).train_dataset[0]
    assert (row["input_ids"], trained(smol, row)) == (ids_of(smol, messages, chat_template=source), [expected])


def test_a_template_that_shows_no_reply_is_refused_with_its_own_reason_if_it_has_one(make):
    with pytest.raises(ConfigError, match="leaves out the assistant's replies"):
        make([chat("a", "b")], chat_template="{{ messages[0].content }}").prepare()
    with pytest.raises(DataError, match="refuses this conversation: Needs a language"):
        make([chat("a", "b")], chat_template="{{ raise_exception('Needs a language') }}").prepare()


def test_text_needs_no_usable_template(make, smol):
    assert trained(smol, make([{"text": "a b"}], chat_template="{{ strftime_now('%Y') }}").train_dataset[0]) == [
        "a b" + END
    ]


def test_named_templates_need_a_default(make, llama2):
    tokenizer = copy.deepcopy(llama2)
    tokenizer.chat_template = {"rag": PLAIN, "tool_use": PLAIN}
    with pytest.raises(ConfigError, match=r"\['rag', 'tool_use'\] and no default"):
        make([chat("a", "b")], tokenizer).prepare()


def test_tools_that_a_template_knows_nothing_of_are_an_error(make):
    with pytest.raises(DataError, match="leaves out the row's `tools`"):
        make([chat("a", "b") | {"tools": [TOOL]}]).prepare()


def test_rows_of_more_shapes_than_are_remembered(make, monkeypatch):
    expected = make(chats(20)).train_dataset.to_list()
    monkeypatch.setattr("tuning_data.encode.chat.encoder._MAX_SHAPES", 2)
    assert make(chats(20), cache_dir="other").train_dataset.to_list() == expected


@pytest.mark.parametrize(
    ("tokenizer", "text", "message"),
    [
        (None, "a</s>", "this tokenizer cannot keep as text"),
        ("t5", "a</s>", "turns a typed '</s>' into the control token itself"),
        ("llama2", "a</s>\U000f7d31", "both a control token and the character"),
    ],
    ids=["no offsets", "a piece of the vocabulary", "the stand-in"],
)
def test_a_control_token_that_cannot_stay_text_is_a_bad_row(make, request, tokenizer, text, message):
    tokenizer = request.getfixturevalue(tokenizer) if tokenizer else ByT5Tokenizer()
    with pytest.raises(DataError, match=f"{message}.*control_tokens: keep"):
        make([chat(text, "b")], tokenizer, chat_template=PLAIN).prepare()


@pytest.mark.parametrize(("train_on", "expected"), [("last", " d e"), ("all", "a b c d e")])
def test_train_on_applies_to_segments(make, gpt2, train_on, expected):
    segments = [{"text": text, "label": text not in ("a", " c")} for text in ("a", " b", " c", " d", " e")]
    assert trained(gpt2, make([{"segments": segments}], gpt2, train_on=train_on).train_dataset[0]) == [expected]


def test_train_on_all_does_not_overrule_a_flag(make):
    with pytest.raises(DataError, match="`train: false`, which `train_on: all` would overrule"):
        make([{"messages": [user("a"), reply("b", train=False), user("c"), reply("d")]}], train_on="all").prepare()


def test_every_spelling_of_reasoning_and_of_a_tools_result_gives_the_same_tokens(make, smol):
    call = {"name": "add", "arguments": {"n": 3}}

    def row(calling, result):
        return {"messages": [user("sum?"), calling, {"role": "tool", "content": result}, reply("3")]}

    rows = [
        row(reply("", reasoning_content="why", tool_calls=[call]), '{"sum": "é"}'),
        row(reply([{"type": "thinking", "thinking": "why"}], tool_calls=[call]), {"sum": "é"}),
        row(reply([{"type": "reasoning", "text": "why"}], tool_calls=[call]), {"sum": "é"}),
        row({"from": "function_call", "value": f"<think>\nwhy\n</think>\n\n{json.dumps(call)}"}, {"sum": "é"}),
    ]
    first, *others = make(rows, chat_template=template("qwen3")).train_dataset
    assert others == [first] * 3 and trained(smol, first)[0].startswith("<think>\nwhy\n</think>\n\n<tool_call>")
