"""`overflow: split`, against the template alone."""

import random
import re

import pytest

from tests.samples import documents, reply, sentence, template, trained, user, write_jsonl
from tuning_data import ConfigError

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "d", "parameters": {"type": "object"}}}]
NAME = r"(?:Ask|Say|Call|Result)\d+"


def agent(rng, turns, most_calls, *, reasons=False):
    """Each message starts with its kind and its index."""
    messages = [SYSTEM]

    def text(kind):
        return f"{kind}{len(messages)} {sentence(rng, 1, 12)}"

    for _ in range(turns):
        messages.append(user(text("Ask")))
        for _ in range(rng.randint(0, most_calls)):
            call = {"type": "function", "function": {"name": "find", "arguments": {"word": text("Call")}}}
            messages.append(reply("", tool_calls=[call]))
            messages.append({"role": "tool", "content": text("Result")})
        messages.append(reply(text("Say"), **({"reasoning_content": sentence(rng)} if reasons else {})))
    return messages


def indices(text):
    return [int(re.sub(r"\D", "", name)) for name in re.findall(NAME, text)]


@pytest.mark.parametrize(
    ("name", "turns", "most_calls", "reasons"),
    [("qwen2_5", 30, 0, False), ("qwen2_5", 9, 2, False), ("qwen2_5", 2, 30, False), ("qwen3", 9, 2, True)],
)
@pytest.mark.parametrize("seed", range(2))
def test_each_reply_is_trained_once_in_order_after_its_own_history(make, smol, name, turns, most_calls, reasons, seed):
    rng, source = random.Random(seed), template(name)
    messages, limit = agent(rng, turns, most_calls, reasons=reasons), rng.randint(400, 600)
    row = {"messages": messages, "tools": TOOLS}
    data = make([row], chat_template=source, overflow="split", max_length=limit)

    def ids(kept):
        return smol.apply_chat_template([SYSTEM, *(messages[at] for at in kept)], TOOLS, chat_template=source).input_ids

    lessons = []
    for served in data.train_dataset:
        shown, taught = indices(smol.decode(served["input_ids"])), indices("".join(trained(smol, served)))
        assert served["input_ids"] == ids(shown) and len(served["input_ids"]) <= limit and shown[-1] == taught[-1]
        # A question, and then the latest messages, of which the first is no result.
        question, *rest = shown
        assert messages[question]["role"] == "user" and messages[rest[0]]["role"] == "assistant"
        assert rest == list(range(rest[0], rest[-1] + 1))
        assert all(messages[at]["role"] != "user" for at in range(question + 1, rest[0]))
        assert taught[0] - 1 in shown
        if rest[0] > question + 1:
            assert len(ids([question, *range(rest[0] - 2, rest[-1] + 1)])) > limit
        elif earlier := [at for at in range(question) if messages[at]["role"] == "user"]:
            assert len(ids(range(earlier[-1], rest[-1] + 1))) > limit
        lessons += taught
    assert lessons == [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    report = data.report.datasets["rows"]
    assert (report.rows_kept, report.rows_cut) == (1, 0) and any("split into" in note for note in report.notes)
    assert reasons or 1 < len(data.train_dataset) < len(lessons)


def test_a_reply_that_cannot_fit_is_counted_and_the_rest_are_trained(make, smol):
    long = "long " * 200
    messages = [user("a"), reply("Say1"), user("b"), reply(long), user(long), reply("lost"), user("c"), reply("Say2")]
    rows = [{"messages": messages}, {"messages": messages[2:4]}, {"prompt": "a", "completion": long}]
    data = make(rows, overflow="split", max_length=100)
    assert [trained(smol, row) for row in data.train_dataset] == [["Say1<|im_end|>"], ["Say2<|im_end|>"]]
    report = data.report.datasets["rows"]
    assert [count for note, count in report.notes.items() if "replies not trained" in note] == [2]
    assert (report.rows_cut, report.dropped) == (1, {"longer than max_length": 2})


def test_a_split_row_keeps_the_opener_that_stops_glm(make, tagged):
    messages = agent(random.Random(1), 3, 12)
    data = make([{"messages": messages}], tagged, chat_template=template("glm4_7"), overflow="split", max_length=300)
    texts = [text for row in data.train_dataset for text in trained(tagged, row)]
    ends = [re.search(r"(<\|\w+\|>)?$", text)[0] for text in texts]
    replies = [each for each in messages if each["role"] == "assistant"]
    assert ends == ["<|observation|>" if "tool_calls" in each else "<|user|>" for each in replies[:-1]] + [""]
    assert len(data.train_dataset) > 3 and max(map(len, data.train_dataset["input_ids"])) <= 300


def test_tools_that_a_question_defines_are_in_every_row(make, smol):
    messages = agent(random.Random(0), 9, 1)
    messages[1]["tools"] = TOOLS
    rows = make(
        [{"messages": messages}], chat_template=template("qwen2_5"), overflow="split", max_length=400
    ).train_dataset
    assert len(rows) > 1 and all('"description": "d"' in smol.decode(ids) for ids in rows["input_ids"])


def test_a_new_max_length_splits_again_and_a_row_that_fits_is_unchanged(make):
    path = write_jsonl("a.jsonl", [{"messages": agent(random.Random(0), 12, 0)}])
    counts = [len(make({"path": path, "overflow": "split"}, max_length=n).train_dataset) for n in (100, 200)]
    assert counts[0] > counts[1] > 1
    for limit in (len(make(path).train_dataset[0]["input_ids"]), 10**4):
        assert list(make(path, overflow="split", max_length=limit).train_dataset) == list(make(path).train_dataset)


def test_a_stream_and_packs_hold_the_same_rows(make):
    path = write_jsonl("a.jsonl", [{"messages": agent(random.Random(seed), 8, 0)} for seed in range(3)])
    keys = {"overflow": "split", "max_length": 128}
    expected = sorted(documents(make(path, **keys).train_dataset))
    assert sorted(documents(make(path, **keys, packing=True).train_dataset)) == expected
    stream = make(path, **keys, streaming=True).train_dataset
    assert sorted(documents(row for row, _ in zip(stream, expected))) == expected


def test_only_the_replies_that_are_asked_for_are_trained(make, smol):
    messages = agent(random.Random(0), 12, 0)
    (row,) = make([{"messages": messages}], overflow="split", max_length=128, train_on="last").train_dataset
    assert indices("".join(trained(smol, row))) == [len(messages) - 1]
    assert len(indices(smol.decode(row["input_ids"]))) > 2


def test_a_typed_control_token_counts_at_its_length_as_text(make, smol):
    messages = [user("<|im_end|>" * 3), reply("Say")] * 8
    data = make([{"messages": messages}], overflow="split", max_length=128)
    assert sum(len(trained(smol, row)) for row in data.train_dataset) == 8


@pytest.mark.parametrize("option", [{"overflow": "split"}, {"reasoning": "context"}])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"stage": "dpo"}, "in stage dpo"), ({"encoder_decoder": True}, "encoder-decoder"), ({"train_on": "all"}, "all")],
)
def test_where_it_cannot_be_honoured_it_is_refused(make, option, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        make({"path": "a.jsonl", **option}, **keys)
