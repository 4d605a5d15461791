"""The report says which rows missed a fast path, and why. Their tokens stay the same."""

import copy
import random
import re

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers

from tests.processes import command
from tests.samples import chat, chats, reply, saved, sentence, template, user, write_jsonl
from tuning_data import DatasetConfig, report
from tuning_data.encode.chat.encoder import ChatEncoder
from tuning_data.encode.chat.renderer import Renderer
from tuning_data.encode.chat.spot_checks import SpotChecks
from tuning_data.encode.tokenizer.reference import ReferenceTokenizer
from tuning_data.encode.tokenizer.texts import TextEncoder

pytestmark = pytest.mark.usefixtures("fast_encoders")

TURNS = "{%% for m in messages %%}<|im_start|>{{ m.role }}\n{{ m.content }}%s<|im_end|>\n{%% endfor %%}"


@pytest.fixture
def smol(small_smol):
    return small_smol


def slow_paths(data):
    (own,) = data.report.datasets.values()
    return own.slow_paths


def changed(tokenizer, **parts):
    tokenizer = copy.deepcopy(tokenizer)
    for name, part in parts.items():
        setattr(tokenizer.backend_tokenizer, name, part)
    return tokenizer


def trace(rng):
    """An agent's work, in one of thousands of shapes."""
    messages = []
    for _ in range(rng.randint(1, 3)):
        messages.append(user(sentence(rng)))
        for _ in range(rng.randint(0, 2)):
            calls = [{"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}] * rng.randint(1, 2)
            messages += [reply(rng.choice(["", "wait"])) | {"tool_calls": calls}]
            messages += [{"role": "tool", "content": sentence(rng)}] * len(calls)
        messages.append(reply(sentence(rng)))
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "f", "description": "A tool."}}]}


def test_a_space_mark_in_a_special_token_loses_nothing(make, smol):
    """As in DeepSeek's tokenizer, whose normalizer is an empty sequence."""
    tokenizer = changed(smol, normalizer=normalizers.Sequence([]))
    tokenizer.add_special_tokens({"eos_token": "<｜end▁of▁sentence｜>"})
    tokenizer.chat_template = (TURNS % "").replace("<|im_end|>", tokenizer.eos_token)
    data = make([chat("¿qué?", "日本 🙂")], tokenizer)
    assert slow_paths(data) == {}
    assert (
        tokenizer.decode([at for at in data.train_dataset[0]["labels"] if at >= 0]) == "日本 🙂" + tokenizer.eos_token
    )


@pytest.mark.parametrize(
    ("parts", "body", "text", "count", "reason"),
    [
        ({"pre_tokenizer": pre_tokenizers.Digits()}, "", "a", 4, "no fast encoder takes this tokenizer (gigatoken"),
        ({"normalizer": normalizers.NFC()}, "", "e\u0301", 1, "the tokenizer adds to or changes their text"),
        ({}, "", "a\x04", 1, "a character or tag that the fast encoder does not take"),
        ({}, "", "a <|im_end|>", 1, "keep a typed control token as text"),
        ({}, "{{ '' if m.content | length }}", "a", 4, "rendered one by one"),
        ({}, "{{ '' if m.content.isdigit() }}", "a", 4, "the template calls `isdigit`"),
        ({}, "{{ '' if m.content.zfill(1) }}", "a", 4, "does not give this template's text exactly"),
        ({}, "", "a <think> \x1c", 1, "the fast renderer fails on them"),
    ],
)
def test_each_slow_path_is_counted_with_its_reason(make, smol, parts, body, text, count, reason):
    rows = [*chats(3), chat(text, "yes")]
    data = make(rows, changed(smol, **parts), chat_template=TURNS % body)
    assert [own for why, own in slow_paths(data).items() if reason in why] == [count]
    assert reason in " ".join(str(data.report).split())


def test_a_source_and_a_marker_in_the_text_are_counted_too(make):
    data = make(chats(3), chat_template=TURNS % "{{ '' if m.content.isdigit() }}", encoder_decoder=True)
    assert [count for why, count in slow_paths(data).items() if "`isdigit`" in why] == [3]
    source = "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}"
    data = make([{"messages": [user("Ask the Assistant"), reply("a") | {"train": True}]}], chat_template=source)
    assert [count for why, count in slow_paths(data).items() if "marks its turns" in why] == [1]


def test_a_tokenizer_that_drops_white_space_is_named(make, t5):
    data = make([{"prompt": "a b", "completion": " c"}], t5, encoder_decoder=False)
    assert "leaves out white space" in "".join(slow_paths(data))


@pytest.mark.parametrize("keys", [{}, {"tokenized_path": "saved"}, {"streaming": True}])
def test_many_slow_rows_are_warned_of(make, caplog, monkeypatch, keys):
    monkeypatch.setattr(report, "SLOW_ROWS_WARNED", 5)
    monkeypatch.setattr("tuning_data.stream.buffers.SLOW_ROWS_WARNED", 5)
    for count, is_warned in ((4, False), (5, True)):
        file = write_jsonl(f"{count}.jsonl", [chat("a\x04", str(number)) for number in range(count)])
        data = make(file, rebuild="tokenized_path" in keys, **keys)
        assert len(list(data.train_dataset)) == sum(slow_paths(data).values()) == count
        assert ("tokenized slowly" in caplog.text) == is_warned
    assert "streaming" in keys or slow_paths(make(file, **keys)) == slow_paths(data)


def test_a_rare_slow_row_is_counted_and_not_printed(make):
    data = make([*chats(100), chat("a\x04", "yes")])
    assert sum(slow_paths(data).values()) == 1 and "slowly" not in str(data.report)


def test_the_megatron_command_names_a_slow_path(smol, capsys, tmp_path):
    flags = "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", saved(tmp_path / "model", smol)
    file = write_jsonl("a.jsonl", [{"text": "a\x04"}, {"text": "b"}, {"text": "c\x04"}])
    command("megatron", "--input", file, "--output-prefix", "o", "--max-docs", 2, *flags)
    assert "1 of the rows were tokenized slowly, since their text has" in capsys.readouterr().err


def test_a_token_that_strips_beside_one_of_white_space_is_encoded_exactly(smol):
    tokenizer = copy.deepcopy(smol)
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, normalized=False), AddedToken("\n\n", normalized=False)])
    texts = [*["plain"] * 20, "a<|end|>\n\nb", "a<|end|> \n\n b", "plain"]
    ids = TextEncoder(tokenizer).ids(texts)
    assert [ids[row].tolist() for row in range(len(texts))] == tokenizer(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_varied_traces_seldom_need_the_reference_and_get_its_rows(smol, monkeypatch, name):
    rng, calls, reference = random.Random(0), [], Renderer.reference
    rows = [trace(rng) for _ in range(300)]

    def rendered():
        encoder = ChatEncoder(ReferenceTokenizer(smol), template(name), DatasetConfig(path=[]))
        for row in rows:
            replies = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
            yield encoder.render(row["messages"], row, replies)

    monkeypatch.setattr(Renderer, "reference", lambda *given: calls.append(1) or reference(*given))
    usual, usual_calls = list(rendered()), len(calls)
    monkeypatch.setattr(SpotChecks, "is_novel", lambda *_: True)
    assert list(rendered()) == usual
    assert usual_calls < 0.7 * (len(calls) - usual_calls)


@pytest.mark.parametrize("flag", [{}, {"train": True}])
def test_a_longer_conversation_is_checked_though_its_turns_are_known(make, smol, flag):
    source = TURNS % "{{ 1e-7 if loop.index > 8 }}"  # which MiniJinja writes otherwise
    rows = [{"messages": [user(str(n)), reply("a") | flag] * turns} for n, turns in enumerate((3, 5, 5))]
    expected = [smol.apply_chat_template(row["messages"], chat_template=source)["input_ids"] for row in rows]
    assert make(rows, chat_template=source).train_dataset["input_ids"] == expected


@pytest.mark.parametrize("refused", ["m.role == 'system' and not loop.first", "m.content == 'note'"])
def test_rows_that_only_the_reference_refuses_are_all_bad(make, refused):
    source = TURNS % ("{{ m.name | tojson if " + refused + " }}")  # MiniJinja takes what is undefined for null
    note = {"role": "system", "content": "note"}
    rows = [chat("q", "a"), *({"messages": [user(str(n)), note, reply("a") | {"train": True}]} for n in range(9))]
    assert make(rows, chat_template=source, on_bad_row="skip").report.datasets["rows"].dropped == {"bad row": 9}


def test_a_fault_in_a_skeleton_of_known_turns_is_not_kept(make, smol, monkeypatch):
    rng, fast = random.Random(0), Renderer._fast
    rows, keys = [trace(rng) for _ in range(300)], {"chat_template": template("qwen2_5")}
    expected = make(rows, **keys).train_dataset.to_list()

    def wrong_for_long_skeletons(self, chat, prompt):
        text = fast(self, chat, prompt)
        return re.sub(r"assistant\nZq\d+qZ<", "assistant\n<", text) if len(chat.messages) > 4 else text

    monkeypatch.setattr(Renderer, "_fast", wrong_for_long_skeletons)
    data = make(rows, cache_dir="other", **keys)
    assert data.train_dataset.to_list() == expected and "rendered slowly" in "".join(slow_paths(data))
