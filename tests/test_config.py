from pathlib import Path

import pytest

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
        ({"stage": "dpo", "packing": True}, "cannot be packed"),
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
        (RECIPE.replace("64", "!!int "), "Mend the syntax"),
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
