import json
import sys
from pathlib import Path

import pytest
from rich.text import Text

from tests.processes import command
from tests.samples import numbered, write_jsonl
from tuning_data import ConfigError, DataConfig, DataModule, DatasetConfig
from tuning_data.compat import load_recipe

RECIPE = """\
model: m
data:
  datasets:
    - a.jsonl
  max_length: 64
training:
  learning_rate: 2e-5
  save_strategy: no
"""


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_lenght": 5}, "Unknown key 'max_lenght'. Did you mean 'max_length'"),
        ({"datasets": [{"path": "a", "wieght": 1}]}, "datasets.0: Unknown key 'wieght'. Did you mean 'weight'"),
        ({"datasets": [{"name": "a"}]}, "path: This key is required"),
        ({"datasets": [3]}, "Give a path"),
        ({"datasets": []}, "Give `datasets`"),
        ({"stage": "stf"}, "stage: .*'sft'"),
        ({"max_length": True}, "Expected a number"),
        ({"max_length": -1}, "max_length"),
        ({"eval_size": 2.5}, "whole number"),
        ({"encoding": "klingon"}, "Unknown encoding"),
        ({"datasets": [{"path": "a", "weight": 1}], "mix": "concat"}, "no effect"),
        ({"datasets": [{"path": "a", "name": "x"}, {"path": "b", "name": "x"}]}, "Two datasets"),
        ({"datasets": [{"path": "a", "columns": {"question": "prompt"}}]}, "ours: yours"),
        ({"datasets": [{"path": "a", "columns": {"inputs": None, "sytem": None}}]}, "Did you mean 'system'"),
        ({"stage": "dpo", "packing": True}, "`packing` is not supported in stage dpo.* pt, sft and ul2 only"),
        ({"datasets": [{"path": "a", "roles": ["user"]}]}, "datasets.0: roles: .*dictionary"),
        ({"stage": "pt", "max_length": 8, "overlap": 8}, "no room"),
        ({"stage": "pt", "response_template": "A:"}, "stage sft only"),
        ({"batch_tokens": 100}, "longest row"),
        ({"streaming": True, "deduplicate": True}, "stream"),
        ({"chat_template": "missing.jinja"}, "neither Jinja nor"),
        ({"chat_template": "{% if %}"}, "line 1"),
    ],
)
def test_mistakes_name_the_key(smol, keys, message):
    with pytest.raises(ConfigError, match=message):
        DataModule({"datasets": ["not-there.jsonl"]} | keys, smol)


def test_the_classes_raise_config_errors_too():
    with pytest.raises(ConfigError, match="packing"):
        DataConfig(datasets=["a"], pakcing=True)
    with pytest.raises(ConfigError, match="weight"):
        DatasetConfig(path="a", weight=0)


def test_datasets_inherit_options_and_get_names_of_their_own():
    config = DataConfig(
        datasets=["x/train.jsonl", DatasetConfig(path=Path("y/train.jsonl"), max_length=9), "z/*.csv"], max_length=5
    )
    for each in (config, DataConfig(**config.model_dump())):
        assert [(entry.name, entry.max_length) for entry in each.resolved()[0]] == [
            ("train", 5),
            ("train_2", 9),
            ("z", 5),
        ]


@pytest.mark.parametrize("spelling", ["ppo", "GRPO", " Prompt"])
def test_other_spellings_of_a_stage(spelling):
    assert DataConfig(datasets="a", stage=spelling).stage == "prompt"


@pytest.mark.parametrize(
    "content", [RECIPE.encode(), RECIPE.replace("\n", "\r\n").encode("utf-8-sig"), RECIPE.encode("utf-16")]
)
def test_recipes_as_people_save_them(content):
    Path("r.yaml").write_bytes(content)
    recipe = load_recipe("r.yaml")
    assert (recipe.data.max_length, recipe.training) == (64, {"learning_rate": 2e-5, "save_strategy": "no"})


def test_overrides():
    Path("r.yaml").write_text(RECIPE)
    overrides = [
        "data.max_length=4096",
        "data.datasets.0.weight=2",
        "model.use_peft=true",
        "data.default_system=Be brief: #1",
    ]
    recipe = load_recipe("r.yaml", overrides)
    assert (recipe.data.max_length, recipe.data.datasets[0].weight, recipe.data.default_system) == (
        4096,
        2,
        "Be brief: #1",
    )
    assert recipe.model == {"model_name_or_path": "m", "use_peft": True}
    for wrong in ("data.max_length", "data.datasets.3.weight=1", "max_length=3", "data.max_length.x=1"):
        with pytest.raises(ConfigError):
            load_recipe("r.yaml", [wrong])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE + "model: again\n", "r.yaml:9.*duplicate"),
        (RECIPE.replace("  max_length", "\tmax_length"), "r.yaml:5"),
        ("data: !!python/object/apply:os.getcwd []", "constructor"),
        ("- a\n- b\n", "keys and values"),
        ("data: &loop [*loop]", "aliases"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)), "aliases"),
        (RECIPE.replace("max_length", "64"), "Unknown key '64'"),
        (RECIPE.replace("64", "!!int "), "Fix the syntax"),
    ],
    ids=range(8),
)
def test_broken_recipes(text, message):
    Path("r.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        load_recipe("r.yaml")


def test_names_that_look_like_numbers_stay_as_typed():
    Path("r.yaml").write_text("datasets:\n- {path: a, subset: 2023.10, handlers: [{name: h, split: 0.10}]}\n")
    (entry,) = load_recipe("r.yaml", ["data.datasets.0.revision=012e3"]).data.datasets
    assert (entry.subset, entry.revision, entry.handlers[0]["split"]) == ("2023.10", "012e3", 0.1)


def test_what_is_no_recipe_is_refused(smol):
    with pytest.raises(ConfigError, match="a mapping or a file's path, not a list"):
        DataModule(["a.jsonl"], smol)
    with pytest.raises(ConfigError, match="Expected a mapping"):
        DataConfig.parse(["a.jsonl"])
    Path("rows.json").write_text(" " * (5 << 20))
    with pytest.raises(ConfigError, match="larger than a recipe can be.*under `datasets`"):
        DataModule("rows.json", smol)


@pytest.mark.parametrize("text", ["{{ messages }} and {% more %}", "[INST] be brief", "@home: yes: no"])
def test_an_override_that_is_no_yaml_is_text(text):
    assert load_recipe({"datasets": ["a"]}, [f"data.default_system={text}"]).data.default_system == text


@pytest.fixture
def options(base_folder):
    return "--model", base_folder, "data.cache_dir=cache"


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ({"data": {"datasets": ["rows.jsonl"]}}, "rows"),
        ({"datasets": ["rows.jsonl"]}, "rows"),
        ({"training_data_path": "rows.jsonl"}, "rows"),
        ([{"text": "a b"}], "given"),
        ({"text": "a b", "data": "a column"}, "given"),
    ],
)
def test_a_json_file_is_a_recipe_or_data_by_its_content(capsys, options, content, name):
    write_jsonl("rows.jsonl", numbered(1))
    assert command("prepare", write_jsonl("given.json", [content]), *options, "--json") == 0
    assert {name: own["rows_kept"] for name, own in json.loads(capsys.readouterr().out)["datasets"].items()} == {
        name: 1
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py", "--import: there is no file absent.py."),
        ("absent", "--import absent: No module named 'absent'."),
        ("needy.py", "--import needy.py: No module named 'absent'."),
    ],
)
def test_an_import_that_fails_is_named(options, name, message):
    Path("needy.py").write_text("import absent")
    assert command("prepare", "a.jsonl", *options, "--import", name) == f"Error: {message}"


def test_a_terminal_gets_the_report_at_its_own_width_and_json_as_it_is(capsys, options, monkeypatch):
    words = "prepare", write_jsonl("a_name_too_long_for_this_narrow_terminal.jsonl", numbered(3)), *options
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    assert command(*words) == 0
    lines = Text.from_ansi(capsys.readouterr().out).plain.splitlines()
    assert max(map(len, lines)) <= 80 and "3 rows for training." in lines
    assert command(*words, "--json") == 0 and json.loads(capsys.readouterr().out)["train_rows"] == 3
