"""Keys of the model and the trainer: which are carried over, and what becomes of the others."""

import dataclasses
import json
from importlib import import_module
from pathlib import Path

import pytest
import trl

from tests.compat.configs import axolotl, qlora_pipe
from tests.processes import command, python
from tuning_data import ConfigError
from tuning_data.adapters.settings import DECIDED_BY_RECIPE
from tuning_data.adapters.stock_trainers import TRAINERS
from tuning_data.compat import load_recipe
from tuning_data.compat.trainer_keys import model_arguments, trainer_arguments

CONFIGS = {
    "axolotl": axolotl(type="alpaca"),
    "llama_factory": {"model_name_or_path": "m", "dataset": "plain"},
    "llama_factory_v1": {"model": "m", "train_dataset": "data/alpaca.jsonl"},
    "fms": {"model_name_or_path": "m", "training_data_path": "data/alpaca.jsonl"},
    "qlora_pipe": {"model": "m", "datasets": [qlora_pipe("textfile", "data/book.txt")]},
}
of_each_tool = pytest.mark.parametrize("keys", CONFIGS.values(), ids=CONFIGS)


def fields(kind):
    return {field.name for field in dataclasses.fields(kind) if field.init}


@pytest.mark.parametrize("name", ["sft", "reward", "dpo", "orpo", "cpo", "kto", "grpo"])
def test_the_names_read_from_source_are_those_of_the_class(name):
    kind = getattr(import_module(TRAINERS[name].module), TRAINERS[name].arguments)
    assert {each for each in trainer_arguments(name) if not each.startswith("_")} == fields(kind)


def test_they_are_read_without_importing_the_libraries():
    assert set(model_arguments()) == fields(trl.ModelConfig)
    code = f"import sys, tuning_data.compat as c; c.recipe_text({CONFIGS['axolotl']}); print(*sys.modules)"
    modules = set(python("-c", code).stdout.split())
    assert "tuning_data.compat" in modules and not modules & {"torch", "transformers", "trl"}


@of_each_tool
def test_keys_of_the_same_name_are_carried_over(keys, caplog):
    training = {"hub_model_id": "me/m", "torch_compile": True, "tf32": True, "do_train": False}
    recipe = load_recipe(keys | training | {"attn_implementation": "sdpa"})
    assert training.items() <= recipe.training.items() and recipe.model["attn_implementation"] == "sdpa"
    assert "Left out" not in caplog.text


@of_each_tool
def test_keys_of_the_data_the_launcher_and_other_trainers_are_not(keys, caplog):
    others = dict.fromkeys((*DECIDED_BY_RECIPE.keys() - {"packing", "dataset_text_field"}, "max_length", "beta"), 1)
    assert load_recipe(keys | others | {"fsdp": "full_shard"}).training == load_recipe(keys).training
    assert "max_length" in caplog.text and "takes the place of `fsdp`" in caplog.text


@pytest.mark.parametrize(
    ("top", "model", "training"),
    [
        ({"torch_compile": "auto", "tf32": "auto", "attn_implementation": "xformers", "lora_r": 4}, {}, {}),
        ({"flash_attention": True}, {"attn_implementation": "flash_attention_2"}, {}),
        ({"optim_args": {"a": 1, "b": 2}}, {}, {"optim_args": "a=1,b=2"}),
        (
            {"gradient_checkpointing": "offload", "gradient_checkpointing_kwargs": {"use_reentrant": False}},
            {},
            {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}},
        ),
        ({"reward_model": True, "center_rewards_coefficient": 0.1}, {}, {"center_rewards_coefficient": 0.1}),
        ({"rl": "kto", "kto_desirable_weight": 0.5}, {}, {"desirable_weight": 0.5}),
    ],
)
def test_values_that_axolotl_spells_its_own_way(top, model, training):
    recipe = load_recipe(axolotl(top=top))
    assert (recipe.model, recipe.training) == ({"model_name_or_path": "m"} | model, training)


@pytest.mark.parametrize(
    ("tool", "more", "remedy"),
    [
        ("llama_factory", {"finetuning_type": "oft"}, "finetuning_type=lora"),
        ("llama_factory", {"finetuning_type": "ful"}, "finetuning_type=full"),
        ("llama_factory", {"lora_rank": "big"}, "lora_rank=null"),
        ("llama_factory", {"pref_loss": "kto_pair"}, "pref_loss=sigmoid"),
        ("llama_factory", {"predict_with_generate": True}, "predict_with_generate=null"),
        ("axolotl", {"adapter": "llama-adapter"}, "adapter=lora"),
        ("axolotl", {"load_in_4bit": [4]}, "load_in_4bit=null"),
        ("fms", {"peft_method": "lora", "r": "big"}, "r=null"),
        ("qlora_pipe", {"optimizer": "adamw"}, "optimizer=null"),
        ("qlora_pipe", {"quantization": {"bnb": 4}}, "quantization.bnb=null"),
    ],
)
def test_a_key_that_we_cannot_honour_stops_training_and_not_the_data(opened, caplog, tool, more, remedy):
    expected = opened(CONFIGS[tool]).train_dataset.to_list()
    assert opened(CONFIGS[tool] | more).train_dataset.to_list() == expected
    assert remedy in caplog.text and remedy in Path("ours.yaml").read_text()
    with pytest.raises(ConfigError, match=f"As an override: `{remedy}`"):
        load_recipe("theirs.yaml", trains=True)
    assert load_recipe("theirs.yaml", [remedy], trains=True).data.datasets


def test_commands_that_train_nothing_only_warn_of_such_a_key(model_folder, capsys):
    Path("theirs.yaml").write_text(json.dumps(CONFIGS["llama_factory"] | {"finetuning_type": "oft"}))
    for words in (("convert",), ("prepare", "--model", model_folder), ("inspect", "--model", model_folder)):
        assert command(*words, "theirs.yaml") == 0 and "`finetuning_type: oft`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tool", "more", "warning"),
    [
        ("llama_factory", {"use_galore": True, "use_muon": False}, "would train without `use_galore`, and so"),
        ("llama_factory", {"image_max_pixels": 9}, "rows are made without `image_max_pixels`"),
        ("axolotl", {"unfrozen_parameters": ["lm_head"]}, "would train without `unfrozen_parameters`"),
        (
            "axolotl",
            {"adapter": "lora", "lora_target_linear": True, "lora_target_modules": ["lm_head"]},
            "not on lm_head",
        ),
        ("axolotl", {"lora_r": 4}, "Without LoRA, these have no effect: `lora_r`"),
        ("axolotl", {"hub_model_id": "me/m"}, "`hub_model_id` alone uploads nothing"),
        ("fms", {"peft_method": "pt"}, "`peft_method: pt` is not carried over"),
        ("qlora_pipe", {"optimizer": {"type": "sgd"}}, "no exact equivalent: optimizer.type."),
    ],
)
def test_a_key_that_would_change_the_result_gets_its_own_warning(caplog, tool, more, warning):
    load_recipe(CONFIGS[tool] | more, trains=True)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("tool", "key", "meant"),
    [
        ("axolotl", "sequence_lenn", "sequence_len"),
        ("axolotl", "sample-packing", "sample_packing"),
        ("axolotl", "sequence_length", "sequence_len"),
        ("axolotl", "adaptor", "adapter"),
        ("axolotl", "adam_beta3", None),
        ("axolotl", "wandb_name", None),
        ("llama_factory", "cutof_len", "cutoff_len"),
        ("llama_factory", "leanring_rate", "learning_rate"),
        ("fms", "max_seq_lenght", "max_seq_length"),
        ("qlora_pipe", "epoch", "epochs"),
    ],
)
def test_a_slip_gets_a_suggestion_and_a_real_key_does_not(caplog, tool, key, meant):
    load_recipe(CONFIGS[tool] | {key: 1})
    assert (f"`{key}` is left out. Did you mean {meant!r}?" if meant else f"no exact equivalent: {key}.") in caplog.text


def test_train_refuses_such_a_key_and_does_without_flash_attention_on_a_cpu(model_folder, capsys):
    keys = {
        "finetuning_type": "oft",
        "flash_attn": "fa2",
        "activation_offloading": True,
        "use_cpu": True,
        "max_steps": 1,
        "report_to": "none",
    }
    Path("theirs.yaml").write_text(json.dumps(CONFIGS["llama_factory"] | keys))
    assert "finetuning_type=lora" in command("train", "theirs.yaml", "--model", model_folder)
    assert command("train", "theirs.yaml", "--model", model_folder, "finetuning_type=lora") == 0
    assert "flash_attention_2` needs a GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tool", "more", "wanted"),
    [
        ("axolotl", {"warmup_steps": 100, "warmup_ratio": 0}, {"warmup_steps": 100}),
        ("axolotl", {"save_strategy": "best", "saves_per_epoch": 2}, {"save_strategy": "best"}),
        ("axolotl", {"eval_steps": 1, "fp16": "auto"}, {"eval_strategy": None, "fp16": None}),
        ("axolotl", {"rl": "dpo", "dpo_loss_type": ["hinge"], "dpo_beta": 0.3}, {"loss_type": ["hinge"], "beta": 0.3}),
        ("llama_factory", {"stage": "kto", "kto_chosen_weight": 2}, {"desirable_weight": 2}),
        ("llama_factory", {"stage": "dpo", "dpo_label_smoothing": 0.1}, {"label_smoothing": 0.1}),
    ],
    ids=str,
)
def test_keys_that_bear_on_each_other_or_on_the_loss(tool, more, wanted):
    training = load_recipe(CONFIGS[tool] | more).training
    assert {key: training.get(key) for key in wanted} == wanted


def test_another_model_keeps_their_lora():
    model = load_recipe(CONFIGS["axolotl"] | {"adapter": "lora"}, ["model=other"]).model
    assert (model["model_name_or_path"], model["use_peft"]) == ("other", True)
