"""Overrides of another tool's config, by its names and by ours."""

import pytest

from tests.compat.configs import axolotl, fms, qlora_pipe
from tuning_data import ConfigError
from tuning_data.compat import load_recipe

LLAMA_FACTORY = {"model_name_or_path": "m", "dataset": "plain", "cutoff_len": 99}


@pytest.mark.parametrize(
    ("keys", "override"),
    [
        (axolotl(top={"tokens": {"eos_token": "x"}}), "tokens=null"),
        (axolotl(top={"sequence_len": "long"}), "sequence_len=null"),
        (axolotl(top={"excess_length_strategy": "trunkate"}), "excess_length_strategy=truncate"),
        (axolotl(top={"special_tokens": {"mask_token": "x"}}), "special_tokens.mask_token=null"),
        (axolotl(type="chat_template", train_on_eos="none"), "datasets.0.train_on_eos=null"),
        ({"pretraining_dataset": {"path": "a", "skip": 3}}, "pretraining_dataset.skip=null"),
        (LLAMA_FACTORY | {"tool_format": "glm4"}, "tool_format=null"),
        (fms(smapling=0.5), "datasets.0.smapling=null"),
    ],
)
def test_a_refusal_names_the_override_that_clears_it(keys, override):
    with pytest.raises(ConfigError, match=f"As an override: `{override}`"):
        load_recipe(keys)
    assert len(load_recipe(keys, [override]).data.datasets) == 1


def test_theirs_apply_before_ours():
    recipe = load_recipe(LLAMA_FACTORY, ["model.lora_r=2", "lora_rank=32", "cutoff_len=512", "dataset=plain,narrow"])
    assert (recipe.model["lora_r"], recipe.model["lora_alpha"], recipe.data.max_length) == (2, 64, 512)
    assert [entry.name for entry in recipe.data.datasets] == ["plain", "narrow"] and LLAMA_FACTORY["cutoff_len"] == 99
    assert load_recipe(LLAMA_FACTORY, ["data.max_length=7", "cutoff_len=512"]).data.max_length == 7
    assert load_recipe(axolotl(top={"tokens": ["a"]}), ["tokenizer=null"]).tokenizer.add_tokens == []


def test_null_is_as_if_the_key_were_not_there():
    keys = {"model": "m", "lora_rank": 8, "datasets": [qlora_pipe("textfile", "a.txt")]}
    assert load_recipe(keys, ["lora_rank=null"]).model == {"model_name_or_path": "m"}


@pytest.mark.parametrize(
    ("override", "remedy"),
    [
        ("cutof_len=5", "Did you mean 'cutoff_len'"),
        ("max_length=5", "Did you mean 'data.max_length'"),
        ("trainig.max_steps=5", "Did you mean 'training'"),
        ("zzz=null", "Name one of that config's keys"),
        ("cutoff_len", "Cannot read the override"),
    ],
)
def test_an_override_that_nothing_reads_is_refused(override, remedy):
    with pytest.raises(ConfigError, match=remedy):
        load_recipe(LLAMA_FACTORY, [override])
