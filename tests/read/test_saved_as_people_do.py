"""Nested columns, pandas' blank cells, and files whose names mislead."""

import gzip
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from tests.samples import chat, reply, trained, user, write_jsonl
from tuning_data import DataError

ALPACA = [{"instruction": "Name it.", "input": "A tide", "output": "Ebb"}, {"instruction": "Greet.", "output": "Hi"}]
TEXTS = {"en": "the river", "de": "der Fluss"}
DOTTED = {"prompt": "translation.en", "completion": "translation.de"}


def served(make, entry, **keys):
    data = make(entry, **keys)
    return data.train_dataset.to_list(), list(next(iter(data.report.datasets.values())).notes)


@pytest.fixture
def translated(make):
    return served(make, [{"prompt": TEXTS["en"], "completion": TEXTS["de"]}])


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"translation": TEXTS}, DOTTED),
        ({"Translation": {"EN": TEXTS["en"], "DE": TEXTS["de"], "id": 3, "fr": None}}, DOTTED),
        ({"translation": json.dumps(TEXTS)}, DOTTED),
        ({"translation": repr(TEXTS)}, DOTTED | {"system": "translation.style", "tools": "meta.tools"}),
        ({"translation.en": TEXTS["en"], "translation": {"en": None, "de": TEXTS["de"]}}, DOTTED),
        ({"a.b": {"q": TEXTS["en"]}, "c": {"text": [TEXTS["de"]]}}, {"prompt": "a.b.q", "completion": "c.text.0"}),
        ({"translation": TEXTS | {"fr": "le fleuve"}}, DOTTED | {"translation.fr": None}),
    ],
)
def test_columns_reaches_into_a_mapping(make, translated, row, columns):
    assert served(make, {"path": [row], "columns": columns}) == translated


def test_a_column_whose_own_name_has_the_dot_wins(make, translated):
    row = {"translation": TEXTS | {"en": "another"}, "translation.en": TEXTS["en"]}
    assert served(make, {"path": [row], "columns": DOTTED})[0] == translated[0]


def test_a_translation_in_parquet_and_the_keys_beside_it(make, translated):
    features = datasets.Features({"translation": datasets.Translation(["en", "de", "fr"])})
    datasets.Dataset.from_list([{"translation": TEXTS | {"fr": "le fleuve"}}], features).to_parquet("a.parquet")
    rows, (note,) = served(make, {"path": "a.parquet", "columns": DOTTED})
    assert rows == translated[0] and "`translation.fr`, which nothing reads" in note


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"translation": TEXTS}, {}, r"`columns: \{prompt: translation.en, completion: translation.de\}`"),
        ({"translation": TEXTS}, DOTTED | {"completion": "translation.fr"}, r"'translation' has \['en', 'de'\]"),
        ({"translation": "plain"}, DOTTED, "holds 'plain', which has no keys"),
        ({"other": TEXTS}, DOTTED, r"names 'translation.en', but the row has \['other'\]"),
        ({"q": "a", "all": []}, {"prompt": "q", "completion": "all.0"}, "'all.0' is blank"),
    ],
)
def test_a_name_that_reaches_nothing_says_what_is_there(make, row, columns, message):
    with pytest.raises(DataError, match=message):
        make({"path": [row], "columns": columns}).prepare()


@pytest.mark.parametrize("saved_as", ["rows", "jsonl", "json"])
def test_nan_is_a_blank_cell(make, saved_as):
    blank = dict.fromkeys(("system", "history", "tools", "images", "hint"), float("nan"))
    rows = [row | blank for row in pd.DataFrame(ALPACA).to_dict("records")]
    Path("a.json").write_text(json.dumps(rows))
    entry = {"rows": rows, "jsonl": write_jsonl("a.jsonl", rows), "json": "a.json"}[saved_as]
    assert "NaN" in Path("a.jsonl").read_text() and served(make, entry) == served(make, ALPACA)


def test_nan_in_a_message_a_margin_and_a_reply(make):
    messages = pd.DataFrame([user("a"), reply("b", weight=1)]).assign(tool_calls=float("nan")).to_dict("records")
    assert served(make, [{"messages": messages}]) == served(make, [chat("a", "b")])
    pair = {"prompt": "a", "chosen": " b", "rejected": " c"}
    assert served(make, [pair | {"margin": float("nan")}], stage="rm") == served(make, [pair], stage="rm")
    with pytest.raises(DataError, match="'output' is blank"):
        make([{"instruction": "a", "output": float("nan")}]).prepare()


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(ALPACA, indent=2),
        "\ufeff\n" + json.dumps(ALPACA),
        "\n".join(map(json.dumps, ALPACA)),
        pd.DataFrame(ALPACA).to_csv(),
        pd.DataFrame(ALPACA).to_csv(sep="\t", index=False),
        "sep=;\n" + pd.DataFrame(ALPACA).to_csv(sep=";", index=False),
    ],
    ids=["indented array", "array", "lines", "csv", "tsv", "excel"],
)
def test_rows_in_a_file_named_txt_are_read_as_what_they_are(make, content):
    Path("a.txt").write_text(content)
    Path("a.TXT.gz").write_bytes(gzip.compress(content.encode()))
    assert served(make, "a.txt") == served(make, "a.TXT.gz") == served(make, ALPACA)


@pytest.mark.parametrize(
    ("line", "entry"),
    [
        ('{"level": "info", "took": 3}', {}),
        ("[1] The input, the output and the text.", {}),
        ("Given text, images, and other such things, it answers, or not", {}),
        ('{"system": "up"}', {}),
        ('{"text": "hello"} is how a row looks.', {}),
        ("History, text, and context\nmatter here", {}),
        (json.dumps(ALPACA[0]), {"format": "text"}),
        (json.dumps(ALPACA[0]), {"file_type": "text"}),
        (json.dumps(ALPACA[0]), {"document": "line"}),
    ],
)
def test_other_text_stays_text(make, smol, line, entry):
    Path("a.txt").write_text(line)
    dataset = make({"path": "a.txt", **entry}, stage="pt", packing=False).train_dataset
    assert [trained(smol, row)[0].removesuffix(smol.eos_token) for row in dataset] == line.split("\n")


def test_json_in_a_txt_file_whose_columns_we_do_not_know(make, caplog):
    rows = [{"problem": "long " * 20_000, "solution": "b"}]
    Path("a.txt").write_text(json.dumps(rows, indent=1))
    with pytest.raises(DataError, match="'problem', 'solution'. do not match any known format"):
        make("a.txt").prepare()
    assert "Reading a.txt as json" in caplog.text
    Path("a.txt").write_text(json.dumps(ALPACA[0] | {"output": "long " * 20_000}))
    assert make("a.txt").report.datasets["a"].rows_cut == 1 and not served(make, "a.txt")[1]
    Path("a.txt").write_text(json.dumps(rows[0] | {"problem": "a"}))
    assert "set `file_type: json`" in served(make, "a.txt")[1][0]


@pytest.mark.parametrize(
    ("more", "columns", "unread"),
    [
        ({"meta": {"sys": "Be brief."}}, {"system": "meta.sy"}, "meta.sys"),
        ({"info": "[plain]"}, {"system": "info.style"}, "info"),
        ({"all": [{"text": "a", "score": 3}, {"text": "b"}]}, {"completion": "all.0.text"}, "all.0.score"),
    ],
)
def test_what_a_dotted_name_passes_over_is_noted(make, more, columns, unread):
    (note,) = served(make, {"path": [{"translation": TEXTS} | more], "columns": DOTTED | columns})[1][-1:]
    assert f"`{unread}`, which nothing reads" in note


def test_an_empty_txt_file_is_empty_text(make):
    Path("a.txt").touch()
    with pytest.raises(DataError, match="is empty"):
        make("a.txt").prepare()
