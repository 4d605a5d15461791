import importlib
import sys
from pathlib import Path

import pytest

from tests.samples import trained, write_jsonl
from tuning_data import ConfigError, DataError, register_handler

ROWS = [{"Question": "one", "answer": "1", "junk": "x"}, {"Question": "a long question", "answer": "2", "junk": "y"}]


def texts(tokenizer, data):
    return [tokenizer.decode(ids) for ids in data.train_dataset["input_ids"]]


def test_a_chain_of_built_in_handlers(make, smol):
    handlers = [
        {"name": "rename_columns", "columns": {"question": "q"}},
        {"name": "remove_columns", "columns": ["junk"]},
        {"name": "filter_length", "column": "q", "max": 5},
        {"name": "duplicate_column", "column": "answer", "to": "again"},
        {"name": "template", "template": "{{ bos_token }}{{ q }}={{ row['again'] }} {{ row | length }}"},
        "append_eos",
        {"name": "select_columns", "columns": "text"},
    ]
    data = make({"path": ROWS, "handlers": handlers})
    assert texts(smol, data) == ["<|im_start|>one=1 3<|im_end|>"]
    assert data.report.datasets["rows"].dropped == {"handler filter_length": 1}


def test_registered_and_passed_functions(make, smol):
    @register_handler
    def exclaim(row, *, times, tokenizer):
        return row | {"completion": row["answer"] + "!" * times + tokenizer.eos_token}

    entry = {"path": ROWS, "handlers": [{"name": "exclaim", "times": 2}, lambda row: row | {"prompt": "say\n"}]}
    assert trained(smol, make(entry).train_dataset[0]) == ["1!!<|im_end|>"]


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (
            lambda row: {"text": str(1 / (2 - int(row["answer"])))},
            "a.jsonl:2: handler '<lambda>' failed: ZeroDivisionError",
        ),
        ({"name": "template", "template": "{{ row.get('missing') }}"}, "null value"),
        (lambda row: [row], "must return a dict"),
        ({"name": "template", "template": "{{ missing }}"}, "a.jsonl:1: handler 'template'.*missing"),
        ({"name": "template", "template": "{{ answer.__class__.__mro__ }}"}, "SecurityError"),
    ],
)
def test_a_failure_names_the_handler_and_the_row(make, handler, message):
    with pytest.raises(DataError, match=message):
        make({"path": write_jsonl("a.jsonl", ROWS), "handlers": [handler]}).prepare()


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        ("apend_eos", "Did you mean 'append_eos'"),
        ("os.system", "Unknown handler"),
        ({"name": "filter_length", "maximum": 3}, "column, min, max"),
        ({"name": "template", "template": "{{ open"}, "line 1"),
    ],
)
def test_a_wrong_entry_is_refused_before_any_reading(make, handler, message):
    with pytest.raises(ConfigError, match=message):
        make({"path": "not-there.jsonl", "handlers": [handler]})


MODULE = """
WORD = "first"
class Joiner:
    def join(self, text):
        return text + " b"
def helper(text):
    return Joiner().join(text + " a")
def handler(row):
    return {"text": helper(WORD) + " c"}
"""


@pytest.mark.parametrize(("old", "new"), [("first", "other"), (" a", " x"), (" b", " y"), (" c", " z")])
def test_editing_any_code_that_a_handler_reaches_invalidates_the_cache(make, smol, monkeypatch, tmp_path, old, new):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for source in (MODULE, MODULE.replace(f'"{old}"', f'"{new}"'), MODULE + "# a comment\n"):
        Path("own_handlers.py").write_text(source)
        sys.modules.pop("own_handlers", None)
        handler = importlib.import_module("own_handlers").handler
        assert texts(smol, make({"path": ROWS[:1], "handlers": [handler]})) == [handler({})["text"] + "<|im_end|>"]
    assert len(list(Path("cache").rglob("*.shard"))) == 2


def test_enclosed_values_are_part_of_the_key(make, smol):
    def saying(word):
        return lambda row: {"text": word}

    for word in ("one", "two"):
        assert texts(smol, make({"path": ROWS[:1], "handlers": [saying(word)]})) == [word + "<|im_end|>"]
