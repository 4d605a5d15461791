import importlib
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import tenacity

from tests.processes import command
from tests.samples import trained, write_jsonl
from tuning_data import ConfigError, DataError, register_handler
from tuning_data.read import code_digest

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
        (lambda row: (row,), "must return a dict"),
        ({"name": "select_columns", "columns": "reply"}, "no column 'reply'; the row has .*'answer'"),
        ({"name": "rename_columns", "columns": {"junk": "answer"}}, "'answer' exists already"),
        ({"name": "duplicate_column", "column": "junk", "to": "answer"}, "'answer' exists already"),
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
        ({"column": "text"}, "needs a `name`"),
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


def test_a_handler_may_be_registered_under_another_name(make, smol):
    register_handler("first_way")(lambda row: {"text": row["answer"]})
    register_handler(name="second_way")(lambda row: {"text": row["text"] + "!"})
    assert texts(smol, make({"path": ROWS[:1], "handlers": ["first_way", "second_way"]})) == ["1!<|im_end|>"]


def holding(definition, use):
    return f"{definition}\nheld = Held()\ndef handler(row):\n    return {{'text': {use}}}"


METHOD = "    def word(self):\n        return 'WORD'"
REACHED = {
    "partial": "def say(row, word):\n    return {'text': word}\nhandler = functools.partial(say, word='WORD')",
    "module": "from own import words\ndef handler(row):\n    return {'text': words.word()}",
    "late import": "def handler(row):\n    from own.words import word\n    return {'text': word()}",
    "late relative import": "def handler(row):\n    from .words import word\n    return {'text': word()}",
    "late import of a sibling": "def handler(row):\n    from . import words\n    return {'text': words.word()}",
    "attribute": holding("class Held:\n    def __init__(self):\n        self.word = ''", "held.word")
    + "\nheld.word = 'WORD'",
    "property": holding(f"class Held:\n    @property\n{METHOD}", "held.word"),
    "cached property": holding(f"class Held:\n    @functools.cached_property\n{METHOD}", "Held.word.func(held)"),
    "slots": holding(f"class Held:\n    __slots__ = ()\n{METHOD}", "held.word()"),
    "named tuple": holding(f"class Held(typing.NamedTuple):\n{METHOD}", "held.word()"),
    "socket": "line = socket.socket()\nline.close()\ndef handler(row):\n    return {'text': line and 'WORD'}",
    "lock": "lock = threading.Lock()\ndef handler(row):\n    with lock:\n        return {'text': 'WORD'}",
    "generator": "idle = (x for x in ())\ndef handler(row):\n    return {'text': next(idle, 'WORD')}",
    "absent package": "def handler(row):\n    try:\n        import absent.part\n"
    "    except ImportError:\n        return {'text': 'WORD'}",
}


@pytest.mark.parametrize("way", REACHED)
def test_the_key_follows_a_handler_however_it_reaches_a_value(make, llama2, monkeypatch, tmp_path, way):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own").mkdir()
    sources = {"__init__": "", "words": "def word():\n    return 'WORD'"}
    sources["handlers"] = f"import functools, socket, threading, typing\n{REACHED[way]}"
    for word in ("river", "stone", "river"):
        for name, source in sources.items():
            Path("own", f"{name}.py").write_text(source.replace("WORD", word))
        for name in ("own", "own.words", "own.handlers"):
            sys.modules.pop(name, None)
        handler = importlib.import_module("own.handlers").handler
        assert word in texts(llama2, make({"path": ROWS[:1], "handlers": [handler]}, llama2))[0]
    assert len(list(Path("cache").rglob("*.shard"))) == 2


def test_a_class_that_a_notebook_defines_is_part_of_the_key(make, smol):
    for word in ("one", "two"):
        cell = {"__name__": "__main__"}
        exec(f"class Saying:\n    def __call__(self, row):\n        return {{'text': {word!r}}}", cell)
        assert texts(smol, make({"path": ROWS[:1], "handlers": [cell["Saying"]()]})) == [word + "<|im_end|>"]


def test_upgrading_a_library_that_has_no_version_attribute_changes_the_key(monkeypatch):
    def handler(row):
        return row | {"text": tenacity.__name__}

    def digests():
        code_digest._installed_version.cache_clear()
        return [code_digest.code_digest(handler, version=version) for version in (3, 4)]

    before = digests()
    with monkeypatch.context() as patch:
        patch.setattr("importlib.metadata.version", lambda name: "99")
        after = digests()
    assert not hasattr(tenacity, "__version__") and digests() == before
    assert after[0] == before[0] and after[1] != before[1]
