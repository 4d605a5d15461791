"""Every stock template that TRL ships, with its `_training` twin as the outside reference."""

import re
from itertools import groupby

import numpy as np
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.samples import TEMPLATES, arguments, reply, template, tiny, trained, user
from tuning_data import DataError

PLAIN = [user("Ask1"), reply("Say1"), user("Ask2"), reply("Say2")]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "Func", "arguments": {"key": "Value"}}}
SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "k"}}}
TOOLS = [{"type": "function", "function": {"name": "Func", "description": "d", "parameters": SCHEMA}}]


@pytest.fixture
def tokenizer(tagged):
    return tagged


def as_wanted(tokenizer, name):
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in PLAIN]
    return PLAIN if "Ask1" in rendered_or_nothing(tokenizer, name, {"messages": PLAIN}) else as_parts


def essence(text):
    """Twins differ among themselves on white space, on an empty think block, and on an EOS after the last turn."""
    return re.sub(r"</?think>|(?<=<\|end\|>)</s>", "", re.sub(r"[\s▁]", "", text))


def test_plain_conversation(make, tokenizer, stock_name):
    messages = as_wanted(tokenizer, stock_name)
    (row,) = make([{"messages": PLAIN}], tokenizer, chat_template=template(stock_name)).train_dataset
    assert row["input_ids"] == tokenizer.apply_chat_template(messages, chat_template=template(stock_name))["input_ids"]
    spans = trained(tokenizer, row)
    assert [re.findall(r"Ask\d|Say\d|assistant(?!>)|Assistant", span) for span in spans] == [["Say1"], ["Say2"]]
    assert spans[0].partition("Say1")[2].strip().endswith(">")

    twin = template(f"{stock_name}_training" if (TEMPLATES / f"{stock_name}_training.jinja").exists() else stock_name)
    options = {"return_assistant_tokens_mask": True, **tokenizer.special_tokens_map}
    (text,), (marked,) = render_jinja_template([messages], chat_template=twin, **options)
    if marked and text == tokenizer.apply_chat_template(messages, chat_template=template(stock_name), tokenize=False):
        assert essence("".join(spans)) == essence("".join(text[start:stop] for start, stop in marked))


def test_calls_and_reasoning_are_trained_once_or_refused(make, tokenizer, stock_name):
    result = {"role": "tool", "name": "Func", "tool_call_id": "abcdefghi", "content": "Result"}
    rows = {
        ("Value", "Say2"): {
            "messages": [user("Ask1"), reply("", tool_calls=[CALL]), result, reply("Say2")],
            "tools": TOOLS,
        },
        ("Value", "Say1", "Say2"): {
            "messages": [user("Ask1"), reply("Say1", tool_calls=[CALL]), result, reply("Say2")],
            "tools": TOOLS,
        },
        ("Why1", "Say1", "Why2", "Say2"): {
            "messages": [
                user("Ask1"),
                reply("Say1", reasoning_content="Why1"),
                user("Ask2"),
                reply("Say2", thinking="Why2"),
            ]
        },
    }
    for expected, row in rows.items():
        try:
            served = make([row], tokenizer, chat_template=template(stock_name), max_length=10**4).train_dataset
        except DataError as error:
            assert "chat_template" in str(error)
            assert not all(word in rendered_or_nothing(tokenizer, stock_name, row) for word in expected)
        else:
            text = "".join(span for each in served for span in trained(tokenizer, each))
            assert sorted(re.findall(r"Ask\d|Say\d|Why\d|Value|Result", text)) == sorted(expected)


def rendered_or_nothing(tokenizer, name, row):
    try:
        texts = (
            tokenizer.apply_chat_template(
                row["messages"][:stop], row.get("tools"), chat_template=template(name), tokenize=False
            )
            for stop in (2, 4)
        )
        return "".join(texts)
    except Exception:
        return ""


def test_the_model_is_made_to_stop_where_each_reply_ends(make, tokenizer, stock_name, caplog):
    model = tiny("llama", vocab_size=len(tokenizer))
    kwargs = make([{"messages": PLAIN}], tokenizer, chat_template=template(stock_name)).trainer_kwargs(
        model, arguments()
    )
    stops = set(np.atleast_1d(model.generation_config.eos_token_id).tolist())
    first, last = (
        [*run] for is_trained, run in groupby(kwargs["train_dataset"][0]["labels"], (-100).__ne__) if is_trained
    )
    assert not stops & {*first[:-1], *last[:-2]}
    if stock_name.startswith("gptoss"):  # its <|end|> closes earlier replies, and also the reasoning within a reply
        assert last[-1] in stops
    elif stock_name.startswith("laguna"):
        assert "'</assistant>'" in caplog.text and "no token to stop at" in caplog.text
    else:
        assert first[-1] in stops and (last[-1] in stops or last[-1] not in tokenizer.added_tokens_decoder)
