"""Seeded conversations under every stock template: what is trained depends on the replies, and on nothing else."""

import random
import re
from itertools import count, product

import pytest

from tests.samples import reply, template, trained, user
from tuning_data import DataError
from tuning_data.config import DatasetConfig
from tuning_data.encode.chat.encoder import ChatEncoder
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.errors import BadRow

SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "k"}}}
TOOLS = [{"type": "function", "function": {"name": "Func", "description": "d", "parameters": SCHEMA}}]
WORD = r"(?:Say|Why|Other)\d+"
BLANKS = "", "", " ", "\n"


def conversation(rng, calls, reasons, odd):
    """Each text is one numbered word, which tells who wrote it. `odd` allows orders that some templates refuse."""
    numbers = count(100)

    def word(kind):
        return f"{kind}{next(numbers)}"

    def thought():
        return {"reasoning_content": word("Why")} if reasons and rng.random() < 0.7 else {}

    def call():
        values = [word("Say"), [word("Say"), 1], {"a": word("Say")}, "", 3]
        arguments = {f"k{at}": value for at, value in enumerate(rng.sample(values, rng.randint(0, 3)))}
        return {"id": word("callid"), "type": "function", "function": {"name": "Func", "arguments": arguments}}

    messages = [{"role": "system", "content": word("Other")}] * (odd and rng.random() < 0.4)
    for _ in range(rng.randint(1, 2)):
        messages += (user(word("Other")) for _ in range(1 + (odd and rng.random() < 0.15)))
        for _ in range(rng.randint(1, 2) * calls):
            made = [call() for _ in range(1 + (rng.random() < 0.3))]
            messages.append(reply(rng.choice(["", "", " ", word("Say")]), tool_calls=made, **thought()))
            messages += ({"role": "tool", "tool_call_id": each["id"], "content": word("Other")} for each in made)
        if messages[-1]["role"] == "user" or rng.random() < 0.8:
            messages += (reply(word("Say"), **thought()) for _ in range(1 + (odd and rng.random() < 0.15)))
    return messages


def with_blanks(rng, messages):
    return [
        each if each["role"] == "assistant" or rng.random() < 0.3 else each | {"content": rng.choice(BLANKS)}
        for each in messages
    ]


def trained_texts(encoder, messages):
    """None where the template itself refuses the conversation, or leaves a part of it out."""
    record = {"tools": TOOLS} if any("tool_calls" in each for each in messages) else {}
    try:
        rows = encoder.render(messages, record, [at for at, each in enumerate(messages) if each["role"] == "assistant"])
    except BadRow as error:
        assert re.match("the chat template (refuses|leaves out)", str(error)), messages
        return None
    return [row.text[start:stop] for row in rows for start, stop in zip(row.spans[::2], row.spans[1::2])]


@pytest.fixture(scope="module")
def reference(tagged):
    return ReferenceTokenizer(tagged)


def test_replies_are_trained_once_whatever_the_others_wrote(reference, stock_name):
    rng, checked = random.Random(stock_name), 0
    reasoning = rng.choice(["keep", "context"])
    encoder = ChatEncoder(reference, template(stock_name), DatasetConfig(path=[], reasoning=reasoning))
    for calls, reasons, odd in product((False, True), repeat=3):
        messages = conversation(rng, calls, reasons, odd)
        if (texts := trained_texts(encoder, messages)) is None:
            continue
        words = re.findall(WORD, str([each for each in messages if each["role"] == "assistant"]))
        wanted = [word for word in words if reasoning == "keep" or word.startswith("Say")]
        assert sorted(re.findall(WORD, "".join(texts))) == sorted(wanted)
        assert trained_texts(encoder, with_blanks(rng, messages)) in (texts, None), messages
        checked += 1
    assert checked


CALL = {"type": "function", "function": {"name": "Func", "arguments": {"a": "A", "b": "B"}}}
GLM_ARGUMENTS = "".join(f"<arg_key>{key}</arg_key><arg_value>{key.upper()}</arg_value>" for key in "ab")
GLM_CALL = f"<tool_call>Func{GLM_ARGUMENTS}</tool_call>"


def trace(result="Result", **more):
    first = [user("Ask1"), reply("", tool_calls=[CALL], **more), {"role": "tool", "content": result}]
    return {"messages": [*first, reply("Say1", **more), user("Ask2"), reply("Say2", **more)], "tools": TOOLS}


def served(make, tokenizer, row, name, **keys):
    data = make([row], tokenizer, chat_template=template(name), **{"max_length": 10**4, **keys})
    return [[text.replace(" ", "") for text in trained(tokenizer, each)] for each in data.train_dataset], data


@pytest.mark.parametrize("result", ["", " "])
def test_an_empty_result_moves_nothing_under_gpt_oss(make, tagged, result):
    (texts,), _ = served(make, tagged, trace(result), "gptoss")
    assert texts == [
        'to=functions.Func<|channel|>commentaryjson<|message|>{"a":"A","b":"B"}<|call|>',
        "<|channel|>final<|message|>Say1<|end|>",
        "<|channel|>final<|message|>Say2<|return|>",
    ]


def test_rows_cut_from_a_conversation_keep_the_openers_that_stop_glm(make, tagged):
    texts, data = served(make, tagged, trace(reasoning_content="Why"), "glm4_7")
    assert texts == [[f"Why</think>{GLM_CALL}<|observation|>", "Why</think>Say1<|user|>"], ["Why</think>Say2"]]
    assert [count for note, count in data.report.datasets["rows"].notes.items() if "no token" in note] == [1]

    row = trace(reasoning_content="Why")
    row["messages"][-1]["train"] = False
    assert not any("no token" in note for note in served(make, tagged, row, "glm4_7")[1].report.datasets["rows"].notes)


@pytest.mark.parametrize(
    ("name", "call", "ends"),
    [
        ("qwen3", '<tool_call>\n{"name":"Func","arguments":{"a":"A","b":"B"}}\n</tool_call>', ["<|im_end|>"] * 3),
        ("glm4_7", GLM_CALL, ["<|observation|>", "<|user|>", ""]),
        (
            "gptoss",
            'to=functions.Func<|channel|>commentaryjson<|message|>{"a":"A","b":"B"}',
            ["<|call|>", "<|return|>", "<|return|>"],
        ),
    ],
)
def test_reasoning_as_context_is_shown_and_not_trained(make, tagged, name, call, ends):
    row = trace(reasoning_content="Why")
    texts, data = served(make, tagged, row, name, reasoning="context")
    assert [text for each in texts for text in each] == [text + end for text, end in zip((call, "Say1", "Say2"), ends)]
    assert data.train_dataset["input_ids"] == served(make, tagged, row, name)[1].train_dataset["input_ids"]


def test_inline_reasoning_is_context_under_a_template_that_knows_none(make, smol):
    rows = [{"messages": [user("a"), reply("<think>\nWhy.\n</think>\n\nSo."), user("b"), reply("No.")]}]
    data = make(datasets=[{"path": rows, "reasoning": "context"}, {"path": rows, "name": "kept"}])
    as_context, kept = data.train_dataset
    assert as_context["input_ids"] == kept["input_ids"] and "Why." in trained(smol, kept)[0]
    assert trained(smol, as_context) == ["So.<|im_end|>", "No.<|im_end|>"]


@pytest.mark.parametrize("reasoning", ["context", "drop"])
def test_a_stray_end_of_reasoning_does_not_hide_the_answer(make, tagged, reasoning):
    row = {"messages": [user("Ask"), reply("Say</think>", reasoning_content="Why")]}
    ((text,),), _ = served(make, tagged, row, "gptoss", reasoning=reasoning)
    assert text.endswith("Say</think><|return|>") and "Why" not in text


def test_reasoning_is_context_in_text_too(make, smol):
    rows = [{"prompt": "Q: ", "completion": "<think>why</think>\nSo."}, {"text": "Q: A:why</think>\nSo."}]
    data = make(rows, reasoning="context", response_template="A:")
    assert [trained(smol, row) for row in data.train_dataset] == [["So.<|im_end|>"]] * 2


def test_a_reply_whose_text_hangs_on_a_blank_message_is_refused(make, llama2):
    closer = "{{ '</s>' if loop.last or loop.nextitem.content else '<unk></s>' }}"
    source = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}" + closer + "{% endfor %}"
    with pytest.raises(DataError, match="beside an empty message"):
        make([{"messages": [user("a"), reply("b"), user(""), reply("c")]}], llama2, chat_template=source).prepare()


def test_an_answer_that_cannot_be_told_from_its_reasoning_is_refused(make, llama2):
    source = (
        "{% for m in messages %}<s>{{ m.role }}:{{ m.reasoning_content or '' }}{% for call in m.tool_calls or [] %}"
        "{{ '[THEN]' if m.reasoning_content else '[CALL]' }}{{ call | tojson }}{% endfor %}{{ m.content }}</s>"
        "{% endfor %}"
    )
    row = {"messages": [user("a"), reply("", reasoning_content="Why", tool_calls=[CALL])]}
    with pytest.raises(DataError, match="a reply's answer starts"):
        make([row], llama2, chat_template=source, reasoning="context").prepare()
