"""`split_by` keeps a prompt, or a column's value, on one side."""

import random
import re

import pytest

from tests.megatron_core import write_with_megatron
from tests.processes import command
from tests.samples import chat, first_ids, reply, user, write_jsonl
from tuning_data import ConfigError, DataError
from tuning_data.module import serving_of

both_ways = pytest.mark.parametrize("streaming", [False, True], ids=["indexed", "streamed"])
SYSTEM = {"role": "system", "content": "Be brief."}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# Each makes rows that ask "Café?\nN<number>".
FORMS = {
    "messages": ("sft", lambda ask: [chat(ask, "a", "more", "b"), {"messages": [SYSTEM, user(ask), reply("c")]}]),
    "sharegpt": ("sft", lambda ask: [{"conversations": [{"from": "human", "value": ask}, reply("a")]}]),
    "alpaca": ("sft", lambda ask: [dict(zip(("instruction", "input", "output"), (*ask.split("\n"), "a")))]),
    "strings": ("sft", lambda ask: [{"prompt": ask.replace("é", "e\u0301") + " ", "completion": "a"}]),
    "parts": ("sft", lambda ask: [chat(parts(*ask.split("\n")), "a")]),
    "dpo": ("dpo", lambda ask: [{"prompt": [user(ask)], "chosen": side, "rejected": "z"} for side in "abc"]),
    "rm": ("rm", lambda ask: [{"chosen": chat(ask, "a")["messages"], "rejected": chat(ask, "b")["messages"]}]),
    "transcripts": (
        "dpo",
        lambda ask: [
            {side: f"\n\nHuman: {ask}\n\nAssistant: {start} {side}" for side in ("chosen", "rejected")}
            for start in ("Sure", "No.\n\nHuman: Why?\n\nAssistant: It is")
        ],
    ),
    "kto": ("kto", lambda ask: [{"prompt": ask, "completion": side, "label": side == "a"} for side in "ab"]),
    "prompt": ("prompt", lambda ask: [{"prompt": [SYSTEM, user(ask)], "solution": "a"}]),
}


def asking(numbers, form="messages"):
    rows = [row for number in numbers for row in FORMS[form][1](f"Café?\nN{number}")]
    random.Random(form).shuffle(rows)
    return rows


def asked(tokenizer, dataset):
    texts = (str(row.get("prompt") or tokenizer.decode(row.get("input_ids") or row["chosen_ids"])) for row in dataset)
    return {int(re.search(r"N(\d+)", text)[1]) for text in texts}


def customers(count=60, spelt=int, first=100):
    """A row's first id is `first` plus its number, and its customer is that number modulo 20."""
    return [{"input_ids": [first + number] * 3, "customer": spelt(number % 20)} for number in range(count)]


def customers_in(dataset):
    return {first % 20 for first in first_ids(dataset)}


@pytest.fixture
def make(make, small_smol):
    return lambda *given, **keys: make(*given, tokenizer=small_smol, **keys)


@pytest.mark.parametrize("size", [0.25, 7])
@pytest.mark.parametrize("form", list(FORMS)[1:])
def test_every_stage_and_format_holds_out_the_same_prompts(make, small_smol, form, size):
    keys = {"eval_size": size, "split_by": "prompt"}
    held = asked(small_smol, make(asking(range(40)), **keys).eval_dataset)
    assert len(held) == 7 if size == 7 else 4 < len(held) < 16
    for streaming in (False, True):
        data = make({"path": asking(range(40), form), "name": form}, stage=FORMS[form][0], streaming=streaming, **keys)
        assert asked(small_smol, data.eval_dataset) == held
        assert asked(small_smol, data.train_dataset) == set(range(40)) - held
        report = data.report.datasets[form]
        assert (report.dropped, report.rows_held_out) == ({}, len(asking(held, form)))


def test_a_fraction_does_not_depend_on_the_other_prompts_but_on_the_seed(make, small_smol):
    def held(numbers, **keys):
        return asked(small_smol, make(asking(numbers), eval_size=0.3, split_by="Prompt", **keys).eval_dataset)

    assert held(range(20, 50)) == {number for number in held(range(80)) if 20 <= number < 50}
    assert held(range(80), seed=1) != held(range(80))


def test_a_count_does_not_depend_on_what_a_stage_drops(make, small_smol):
    keys = {"eval_size": 6, "split_by": "prompt", "overflow": "drop", "max_length": 64}
    long, *others = asked(small_smol, make(asking(range(30), "sharegpt"), **keys).eval_dataset)
    rows = [chat(f"Café?\nN{number}", "a " * (100 if number == long else 1)) for number in range(30)]
    assert asked(small_smol, make(rows, **keys).eval_dataset) == set(others)


@both_ways
def test_a_held_out_prompt_is_not_trained_through_another_dataset(make, small_smol, streaming):
    entries = [
        {"path": asking(range(30)), "name": "a", "eval_size": 5, "split_by": "prompt"},
        {"path": asking(range(40), "alpaca"), "name": "b"},
        {"path": asking(range(30)), "name": "copy"},
    ]
    data = make(datasets=entries, streaming=streaming)
    assert asked(small_smol, data.train_dataset) == set(range(40)) - asked(small_smol, data.eval_dataset)
    dropped = [own.dropped for own in data.report.datasets.values()]
    assert dropped == [{}, {"same prompt as a held-out row": 5}, {"copy of a held-out row": 10}]


@both_ways
@pytest.mark.parametrize("size", [0.3, 8])
def test_a_column_is_one_group_however_it_is_spelt(make, streaming, size):
    rows = [*customers(), *customers(20, str, 200), *customers(20, float, 300), *customers(20, " {}.0".format, 400)]
    data = make(rows, eval_size=size, split_by="Customer", streaming=streaming)
    held = customers_in(data.eval_dataset)
    assert customers_in(data.train_dataset) == set(range(20)) - held and len(data.eval_dataset) == 6 * len(held)
    assert held == customers_in(make(rows[::-1], eval_size=size, split_by="customer").eval_dataset)
    assert len(held) == 2 if size == 8 else len(held) > 2
    assert not (report := data.report.datasets["rows"]).notes and not report.dropped


def test_a_column_may_be_nested_added_or_removed(make):
    def renamed(row):
        return row | {"customer": row["person"]}

    keys = {"eval_size": 0.3, "split_by": "customer"}
    held = customers_in(make(customers(), **keys).eval_dataset)
    nested = [{"input_ids": row["input_ids"], "about": {"Person": row["customer"], "mood": 1}} for row in customers()]
    data = make(nested, eval_size=0.3, split_by="about.person")
    assert customers_in(data.eval_dataset) == held
    assert [note.split("`")[1] for note in data.report.datasets["rows"].notes] == ["about.mood"]
    only_ids = {"name": "select_columns", "columns": "input_ids"}
    people = [{"input_ids": row["input_ids"], "person": row["customer"]} for row in customers()]
    for rows, handlers in ((customers(), [only_ids]), (people, [renamed, only_ids])):
        assert customers_in(make({"path": rows, "handlers": handlers}, **keys).eval_dataset) == held


@both_ways
def test_a_held_out_customer_is_not_trained_through_a_dataset_that_has_the_column(make, streaming):
    entries = [
        {"path": customers(), "name": "a", "eval_size": 9},
        {"path": customers(20, str, 200), "name": "b", "split_by": "row"},
        {"path": [{"input_ids": [19 + 20 * 50] * 3}], "name": "c"},
    ]
    data = make(datasets=entries, split_by="customer", streaming=streaming)
    ids = first_ids(data.train_dataset)
    assert len(ids) == 51 + 17 + 1 and customers_in(data.eval_dataset).isdisjoint(n % 20 for n in ids if n < 1000)
    assert data.report.datasets["b"].dropped == {"same customer as a held-out row": 3}
    assert [len(own.notes) for own in data.report.datasets.values()] == [0, 0, 1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [({}, r"the row has \['input_ids'\]"), *(({"customer": blank}, "it is blank") for blank in (None, " "))],
)
def test_a_row_without_the_column_is_bad(make, row, cause):
    path = write_jsonl("a.jsonl", [*customers(), {"input_ids": [5, 6]} | row])
    with pytest.raises(DataError, match=rf"^a\.jsonl:61: `split_by` names 'customer', but {cause}\. Fill"):
        make(path, eval_size=0.3, split_by="customer").prepare()
    data = make(path, eval_size=3, split_by="customer", on_bad_row="skip")
    assert len(data.eval_dataset) == 3 and data.report.datasets["a"].dropped == {"bad row": 1}


def test_megatrons_files_have_no_column(make):
    write_with_megatron("tokens", [[5, 6], [7, 8]])
    with pytest.raises(DataError, match="tokens, row 1: `split_by` names"):
        make("tokens", stage="pt", eval_size=1, split_by="customer").prepare()


@both_ways
@pytest.mark.parametrize(("size", "remedy"), [(0.0001, "Raise it"), (0.9999, "Lower"), (60, "Lower")])
def test_a_side_that_is_left_empty_is_an_error(make, streaming, size, remedy):
    with pytest.raises(DataError, match=f"(?=.*`eval_size).*{remedy}"):
        list(make(customers(), eval_size=size, split_by="customer", streaming=streaming).train_dataset)


def test_rows_without_a_prompt_are_noted_and_copies_still_go_by_the_whole_row(make):
    rows = [*asking(range(20)), *asking(range(5)), *({"text": f"Text {number}"} for number in range(30))]
    report = make(rows, eval_size=0.3, split_by="prompt", deduplicate=True).report.datasets["rows"]
    assert report.dropped == {"duplicate": 10} and list(report.notes.values()) == [30]


@both_ways
def test_the_rows_that_a_handler_makes_of_one_stay_together(make, streaming):
    def tripled(row):
        return [{"input_ids": [row["input_ids"][0] + step] * 3} for step in (0, 20, 40)]

    data = make({"path": customers(20), "handlers": [tripled]}, eval_size=0.3, streaming=streaming)
    held = customers_in(data.eval_dataset)
    assert len(data.eval_dataset) == 3 * len(held) and customers_in(data.train_dataset) == set(range(20)) - held
    assert data.report.datasets["rows"].rows_held_out == 3 * len(held)


def test_it_is_refused_or_warned_of_where_it_means_nothing(make, caplog):
    with pytest.raises(ConfigError, match="`split_by: prompt` is not supported in stage pt"):
        make(customers(), stage="pt", eval_size=1, split_by="prompt")
    make(datasets=[customers(), {"path": customers(), "eval_size": 1}], split_by="customer")
    assert not caplog.text
    make(datasets=[{"path": customers(), "split_by": "customer"}, {"path": customers(), "eval_size": 1}])
    assert "`split_by` has no effect without an `eval_size` for the same dataset" in caplog.text


def test_evaluating_alone_and_a_saved_folder_hold_out_the_same(make):
    keys = {"eval_size": 0.3, "split_by": "customer"}
    held = first_ids(make(customers(), **keys, tokenized_path="saved").eval_dataset)
    assert first_ids(serving_of(make(customers(), **keys), to_train=False).eval_dataset) == held
    assert first_ids(make(tokenized_path="saved").eval_dataset) == held
    with pytest.raises(DataError, match="`split_by` of dataset 'rows' was 'customer' and is now 'row'"):
        make(customers(), eval_size=0.3, tokenized_path="saved").prepare()


@pytest.mark.parametrize(("column", "words"), [("customer", "5 rows for training"), ("custmer", "with no 'custmer'")])
def test_a_sample_of_one_group_can_be_inspected(smol_folder, capsys, column, words):
    path, keys = write_jsonl("a.jsonl", customers(spelt=lambda _: 1)), ("data.eval_size=0.001", "data.cache_dir=cache")
    assert command("inspect", path, "--model", smol_folder, f"data.split_by={column}", *keys, "--sample", "5") == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("size", [0.25, 10])
def test_subsample_thins_only_the_training_rows_and_a_count_gets_a_warning(make, small_smol, size, caplog):
    keys = {"eval_size": size, "split_by": "prompt"}
    whole, thinned = (make({"path": asking(range(60)), "subsample": share}, **keys) for share in (1, 0.1))
    assert asked(small_smol, thinned.eval_dataset) == asked(small_smol, whole.eval_dataset)
    assert len(thinned.train_dataset) == len(whole.train_dataset) // 10
    assert ("give a fraction" in caplog.text) == (size == 10)


@pytest.mark.parametrize("prompt", [{}, {"prompt": "N?"}])
def test_a_prompt_that_depends_on_the_replies_is_noted(make, prompt):
    rows = [{"chosen": f"N? {number} It is yes", "rejected": f"N? {number} It is no"} | prompt for number in range(9)]
    notes = make(rows, stage="dpo", split_by="prompt").report.datasets["rows"].notes
    assert any("two sides begin with" in note for note in notes) != bool(prompt)
