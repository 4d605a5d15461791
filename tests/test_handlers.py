import importlib
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.processes import command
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


def test_values_bound_into_library_callables_are_part_of_the_key(make, smol):
    def applying(function):
        return lambda row: {"text": function(row["answer"])}

    def substituting(replace):
        return lambda row: {"text": replace("x", "12")}

    def shown(handler):
        return texts(smol, make({"path": ROWS[:1], "handlers": [handler]}))[0].removesuffix("<|im_end|>")

    assert [shown(applying(form.format)) for form in ("Q: {}", "A: {}")] == ["Q: 1", "A: 1"]
    assert [shown(substituting(re.compile(digit).sub)) for digit in "12"] == ["x2", "1x"]


def test_a_package_that_a_handler_imports_as_it_runs_is_part_of_the_key(make, smol, monkeypatch, tmp_path):
    def handler(row):
        from own_package import words

        return {"text": words.WORD}

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own_package").mkdir()
    Path("own_package/__init__.py").touch()
    for word in ("one", "two"):
        Path("own_package/words.py").write_text(f"WORD = {word!r}")
        for name in ("own_package", "own_package.words"):
            sys.modules.pop(name, None)
        assert texts(smol, make({"path": ROWS[:1], "handlers": [handler]})) == [word + "<|im_end|>"]


def test_a_row_skipped_while_a_service_was_down_says_how_to_try_again(make):
    def asking(row):
        return {"text": Path("service").read_text() if row["answer"] == "2" else "fine"}

    entry = {"path": ROWS, "handlers": [asking], "on_bad_row": "skip"}
    make(entry).prepare()
    Path("service").write_text("back")
    assert "cache prune --all" in make(entry).report.datasets["rows"].bad_rows[0]
    assert command("cache", "prune", "--all", "--cache-dir", "cache") == 0
    assert len(make(entry).train_dataset) == 2


def test_state_that_is_no_content_leaves_the_key_alone(make):
    def noting(note, shuffle, draw):
        return lambda row: note(draw()) or shuffle([1, 2]) or {"text": "a"}

    handler = noting([].append, random.Random().shuffle, np.random.default_rng().random)
    for _ in range(2):
        assert len(make({"path": ROWS, "handlers": [handler]}, tokenized_path="saved").train_dataset) == 2
