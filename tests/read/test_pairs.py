"""Preference pairs, however a row divides the prompt from the replies."""

import csv
import json

import datasets
import pytest
import trl
from transformers import LlamaForSequenceClassification

from tests.samples import arguments, reply, tiny_llama, user
from tuning_data import DataError

PAIR = {"prompt": [user("Is it high?")], "chosen": [reply("It's high.")], "rejected": [reply("No.")]}


def pair(*texts):
    return dict(zip(("prompt", "chosen", "rejected")[-len(texts) :], texts))


def notes(data):
    return next(iter(data.report.datasets.values())).notes


def sheet(row, write=json.dumps):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, [each if isinstance(each, str) else write(each) for each in row.values()]])
    return "a.csv"


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        (pair("Q: Tide? A:", "Q: Tide? A: High.", "Q: Tide? A: Low."), pair("Q: Tide? A:", " High.", " Low.")),
        (pair("Tide?\n", "Tide?\nHigh.", "Tide?\nLow."), pair("Tide?\n", "High.", "Low.")),
        (pair("Tide?\n", "\nTide? High.", "Tide? Low."), pair("Tide?", " High.", " Low.")),
        (pair("潮水高吗", "潮水高吗是", "潮水高吗不"), pair("潮水高吗", "是", "不")),
        ({"prompt": "Tide", "completion": "Tide in", "rejected": "Tide out"}, pair("Tide", " in", " out")),
    ],
)
def test_a_prompt_that_both_sides_repeat_is_there_once_and_counted(make, row, wanted):
    data = make([row, wanted], stage="dpo")
    assert data.train_dataset.to_list() == [wanted] * 2
    assert [("repeated" in note, count) for note, count in notes(data).items()] == [(True, 1)]
    for stage in ("rm", "kto"):
        assert make([row], stage=stage).train_dataset.to_list() == make([wanted], stage=stage).train_dataset.to_list()


@pytest.mark.parametrize("row", [pair("A", "Apples", "Ants"), pair("你好", "你好！请讲", "你好。")])
def test_a_reply_that_only_looks_like_a_repeat_stays(make, row):
    data = make([row], stage="dpo")
    assert data.train_dataset[0] == row and not notes(data)


@pytest.mark.parametrize(
    ("row", "stage"),
    [
        ({"instruction": "the tide", "chosen": "the tide is in", "rejected": "the tide"}, "dpo"),
        ({"prompt": "the tide", "completion": "the tide is in", "label": True}, "kto"),
        ({"prompt": "the tide", "completion": "the tide is in"}, "sft"),
        (pair("Tide?", "Tide? High.", " Low."), "dpo"),
    ],
)
def test_a_reply_that_may_quote_its_prompt_is_noted(make, row, stage):
    (note,) = notes(data := make([row], stage=stage))
    assert stage != "dpo" or row["chosen"] in str(data.train_dataset[0]["chosen"])
    assert "begins with its prompt" in note


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("问：潮水高吗？答：是的。", "问：潮水高吗？答：不高。", "问：潮水高吗？答："),
        ("问：潮水高吗？答：很高。", "问：潮水高吗？答：很低。", "问：潮水高吗？答："),
        ("问：GPS 准吗？答：准。", "问：GPS 准吗？答：不准。", "问：GPS 准吗？答："),
        ("潮水高吗是的", "潮水高吗不高", "潮水高吗"),
        ("Human: 你好 Assistant: 是的：高", "Human: 你好 Assistant: 是的：低", "Human: 你好 Assistant:"),
        ("问：高吗？答：高。", "问：高吗？答：高。不对", "问：高吗？答："),
        ("น้ำขึ้นไหมใช่", "น้ำขึ้นไหมไม่", "น้ำขึ้นไหม"),
        ("Q:tide?A:high", "Q:tide?A:hidden", "Q:tide?A:"),
        ("The tide's high", "The tide's low", "The tide's"),
        ("See a.b.high", "See a.b.low", "See"),
    ],
)
def test_what_the_sides_share_is_the_prompt(make, chosen, rejected, prompt):
    wanted = pair(prompt, chosen.removeprefix(prompt), rejected.removeprefix(prompt))
    assert make([pair(chosen, rejected)], stage="dpo").train_dataset[0] == wanted


@pytest.mark.parametrize(
    "row",
    [
        pair("Fair winds.", "Bye."),
        pair("Fair", "Fail"),
        pair("I'm glad", "I'd rather not") | {"query": None},
        pair("<think>3.14", "<think>3.15"),
        pair("我觉得很好", "我不知道"),
        pair([reply("Fair winds.")], [reply("Bye.")]),
        pair([user("Hello"), reply("Fair winds.")], [user("Hi"), reply("Bye.")]),
    ],
)
def test_a_reward_model_scores_sides_that_share_nothing_as_trl_does(make, smol, row):
    model = tiny_llama(smol, LlamaForSequenceClassification, num_labels=1)
    own = trl.RewardTrainer(model, arguments(trl.RewardConfig), None, datasets.Dataset.from_list([row]), None, smol)
    assert make([row], stage="rm").train_dataset[0].items() <= own.train_dataset[0].items()
    with pytest.raises(DataError, match="no `?prompt"):
        make([row], stage="dpo").prepare()


@pytest.mark.parametrize("write", [json.dumps, repr, lambda value: json.dumps(value, indent=1, sort_keys=True)])
@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        PAIR | {"prompt": "Is it high?"},
        pair(PAIR["prompt"] + PAIR["chosen"], PAIR["prompt"] + PAIR["rejected"]),
        pair("Is it high?", *({"from": "gpt", "value": text} for text in ("It's high.", "No."))),
        {"messages": PAIR["prompt"], "chosen": PAIR["chosen"], "rejected": PAIR["rejected"]},
    ],
)
def test_a_sheets_cells_may_spell_out_messages(make, row, write):
    assert make(sheet(row, write), stage="dpo").train_dataset.to_list() == [PAIR]


@pytest.mark.parametrize("prompt", [PAIR["prompt"], "Is it high?"])
def test_so_may_those_of_a_prompt_and_its_completion(make, prompt):
    row = {"prompt": prompt, "completion": PAIR["chosen"]}
    assert make(sheet(row)).train_dataset.to_list() == make([row]).train_dataset.to_list()


@pytest.mark.parametrize(
    ("sides", "entry"),
    [
        (([{"id": 1, "type": "a"}], [{"id": 2}]), {}),
        (({"role": "cook", "pay": 1}, {"role": "cook", "pay": 2}), {}),
        (({"from": "USD", "value": 1}, {"from": "USD", "value": 2}), {}),
        ((PAIR["prompt"] + PAIR["chosen"], PAIR["prompt"] + PAIR["rejected"]), {}),
        ((PAIR["chosen"], {"error": "sorry"}), {}),
        (([*PAIR["chosen"], 1], [*PAIR["rejected"], 2]), {}),
        (({"log": PAIR["chosen"]}, {"log": PAIR["rejected"]}), {}),
        ((PAIR["chosen"], PAIR["rejected"]), {"format": "prompt_completion"}),
    ],
)
def test_a_reply_that_is_other_json_stays_text(make, sides, entry):
    served = make({"path": sheet(pair("Write JSON.", *sides)), **entry}, stage="dpo").train_dataset[0]
    assert served == pair("Write JSON.", *map(json.dumps, sides))


@pytest.mark.parametrize(
    ("prompt", "written", "is_noted"),
    [
        ("Write a chat.", PAIR["prompt"] + PAIR["chosen"], True),
        ("Write a message.", reply("Hi"), True),
        ([user("Write a message.")], PAIR["chosen"], True),
        (json.dumps(user("Hi")) + " Is it valid?", "Yes", False),
    ],
)
def test_json_that_the_model_is_to_read_or_write_stays_text(make, smol, prompt, written, is_noted):
    data = make([{"prompt": prompt, "completion": json.dumps(written)}])
    assert json.dumps(written) in smol.decode(data.train_dataset[0]["input_ids"])
    assert ["kept as text" in note for note in notes(data)] == [True] * is_noted


@pytest.mark.parametrize(
    ("row", "stage"),
    [
        ({"prompt": user("q"), "completion": reply("a")}, "sft"),
        ({"prompt": [user("q")], "completion": reply("a")}, "sft"),
        ({"messages": [user("q")], "completion": [reply("a")]}, "sft"),
        ({"messages": [user("q"), reply("a")], "rejected_response": [reply("b")]}, "dpo"),
        (pair(user("q"), reply("a"), reply("b")), "dpo"),
        ({"prompt": [user("q")]}, "prompt"),
    ],
)
def test_a_sheet_gives_what_the_rows_that_it_was_saved_from_give(make, row, stage):
    data = make(sheet(row, lambda value: " " * 30 + json.dumps(value)), stage=stage)
    assert data.train_dataset.to_list() == make([row], stage=stage).train_dataset.to_list() and not notes(data)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": json.dumps([reply("a")])[:-4]},
        {"prompt": json.dumps([user("q")])[:-4], "completion": "a"},
        {"prompt": json.dumps(user("q")), "completion": "a"},
        {"instruction": "q", "output": json.dumps([reply("a")])},
    ],
)
def test_messages_that_stay_text_are_counted(make, row):
    assert ["kept as text" in note for note in notes(make([row]))] == [True]


def test_a_cells_messages_may_have_any_keys_roles_and_text(make):
    sides = ([{"said": "what is }", "Who": "user"}, {"said": text, "Who": "model"}] for text in "ab")
    entry = {"path": sheet(pair(*sides)), "columns": {"role": "who", "content": "said"}}
    assert make(entry, stage="dpo").train_dataset[0] == pair([user("what is }")], [reply("a")], [reply("b")])


def test_format_prompt_completion_keeps_a_repeated_prompt(make):
    row = pair("the tide", "the tide is in", "the tide is out")
    assert make({"path": [row], "format": "prompt_completion"}, stage="dpo").train_dataset[0] == row


def test_a_blank_prompt_is_a_fault_for_a_reward_model_too(make):
    with pytest.raises(DataError, match="no `prompt`"):
        make([pair(float("nan"), "Fair winds.", "Bye.")], stage="rm").prepare()


@pytest.mark.parametrize(
    ("rejected", "message"),
    [(json.dumps(PAIR["rejected"])[:-3], "not valid JSON"), (f"{PAIR['rejected']} + open('x')", "neither JSON")],
)
def test_a_cell_that_is_cut_short_or_is_code_is_a_bad_row(make, rejected, message):
    with pytest.raises(DataError, match=f"a.csv:2: `rejected` is {message}"):
        make(sheet(PAIR | {"rejected": rejected}), stage="dpo").prepare()
