import json
from pathlib import Path

import pytest

from tests.compat.configs import END, REGISTRY, texts
from tests.processes import command
from tests.samples import chat, documents, reply, trained, user
from tuning_data import ConfigError
from tuning_data.compat import load_recipe


def test_llama_factory(opened, smol, caplog):
    keys = {
        "model_name_or_path": "m",
        "dataset": "plain, narrow,tagged",
        "template": "qwen",
        "max_samples": 1,
        "mask_history": True,
    }
    keys |= {"default_system": "sys", "lora_rank": 4, "warmup_ratio": 0.1, "plot_loss": True, "cutoff_len": 99}
    data = opened(keys)
    expected = [chat("q0\nmore", "a0"), chat("q0", "a0"), chat(*"abcd")]
    assert texts(smol, data) == [
        smol.apply_chat_template([{"role": "system", "content": "sys"}, *row["messages"]], tokenize=False)
        for row in expected
    ]
    assert trained(smol, data.train_dataset[2]) == ["d" + END]
    caplog.clear()
    recipe = load_recipe("theirs.yaml")
    assert (recipe.model["lora_r"], recipe.model["lora_alpha"], recipe.training, recipe.data.max_length) == (
        4,
        8,
        {"warmup_steps": 0.1},
        99,
    )
    assert caplog.text.count("template: qwen") == caplog.text.count("plot_loss") == 1


def test_llama_factory_mixes_splits_and_other_stages(opened, smol):
    data = opened(
        {
            "dataset": ["plain", "narrow"],
            "mix_strategy": "interleave_over",
            "interleave_probs": "0.75,0.25",
            "val_size": 4,
        }
    )
    assert len(data.eval_dataset) == 4 and data.report.datasets["plain"].share == pytest.approx(0.75)
    assert opened({"dataset": "pairs", "stage": "dpo", "cutoff_len": 64}).train_dataset[0] == {
        "prompt": [user("q")],
        "chosen": [reply("yes")],
        "rejected": [reply("no")],
    }
    assert texts(smol, opened({"dataset": "plain", "stage": "pt", "max_samples": 2})) == [f"q0\nmore{END}q1{END}"]


def test_llamatuner_and_registries(opened, make, smol):
    far = opened(REGISTRY).config.datasets[-1]
    assert (far.path, far.hub, far.subset, far.split, far.data_dir, far.num_samples) == (
        "set",
        "huggingface",
        "en",
        "dev",
        "f",
        5,
    )
    Path("data/dataset_info.json").rename("data/dataset_info.yaml")
    data = opened({"dataset": "plain", "dataset_dir": "data", "eval_dataset_size": 0.2})
    assert (data.config.max_length, len(data.eval_dataset)) == (1024, 2)
    assert (
        len(make(datasets=[{"path": "plain", "max_samples": 3}, "data/alpaca.jsonl"], dataset_dir="data").train_dataset)
        == 13
    )
    with pytest.raises(ConfigError, match="Did you mean 'plain'"):
        make("plian", dataset_dir="data")


def test_llama_factory_keys_of_the_model_and_the_trainer(opened, caplog):
    keys = {"model_name_or_path": "m", "trust_remote_code": True, "finetuning_type": "freeze"}
    opened(keys | {"dataset": "pairs", "stage": "dpo", "pref_loss": "hinge"})
    recipe = load_recipe("theirs.yaml")
    assert recipe.model == {"model_name_or_path": "m", "trust_remote_code": True} and recipe.data.trust_remote_code
    assert recipe.training == {"loss_type": "hinge"} and "would train every layer" in caplog.text


def test_llama_factory_packs_and_may_evaluate_on_what_it_trains_on(opened):
    data = opened({"dataset": "plain", "eval_dataset": "plain", "template": "x", "neat_packing": True})
    assert len(data.train_dataset) == 1 and len(documents(data.train_dataset)) == 10
    assert list(data.report.eval_datasets) == ["plain_eval"]


def test_llama_factory_needs_no_registry_for_a_tokenized_path(opened, caplog):
    keys = {"dataset": "plain", "dataset_dir": "data", "tokenized_path": "saved"}
    rows = opened(keys).train_dataset.to_list()
    Path("data").rename("gone")
    assert opened(keys).train_dataset.to_list() == rows and "registry was not found" in caplog.text


BOTH_HUBS = {"hf_hub_url": "team/hf", "ms_hub_url": "team/ms"}


@pytest.mark.parametrize(
    ("registry", "prefers_modelscope", "expected"),
    [
        ("ONLINE", "", ("set", "huggingface", None)),
        ({"set": BOTH_HUBS}, "", ("team/hf", "huggingface", None)),
        ({"set": BOTH_HUBS}, "1", ("team/ms", "modelscope", None)),
        ({"set": {"ms_hub_url": "team/ms"}}, "", ("team/ms", "modelscope", None)),
        ({"set": {"cloud_file_name": "memory://bucket/rows"}}, "", ("memory://bucket/rows", None, "json")),
    ],
)
def test_where_a_registry_entry_is_read_from(monkeypatch, registry, prefers_modelscope, expected):
    monkeypatch.setenv("USE_MODELSCOPE_HUB", prefers_modelscope)
    (entry,) = load_recipe({"dataset": "set", "dataset_dir": registry}).data.datasets
    assert (entry.path, entry.hub, entry.file_type) == expected


@pytest.mark.parametrize(
    ("keys", "do_train"),
    [
        ({}, None),
        ({"do_eval": False}, None),
        ({"do_train": True, "do_eval": True}, None),
        ({"do_train": False}, False),
        ({"do_eval": True}, False),
        ({"do_predict": True}, False),
    ],
)
def test_a_config_that_only_evaluates_says_so(keys, do_train):
    assert load_recipe({"dataset": "plain", "val_size": 2} | keys).training.get("do_train") is do_train


def test_disable_shuffling_holds_unless_rows_are_packed(caplog):
    keys = {"dataset": "plain", "template": "x", "disable_shuffling": True}
    assert load_recipe(keys).training == {"train_sampling_strategy": "sequential"}
    assert load_recipe(keys | {"packing": True}).training == {} and "made without `disable_shuffling`" in caplog.text


@pytest.mark.parametrize(("theirs", "ours"), [("fa2", "flash_attention_2"), ("disabled", "eager"), ("auto", None)])
def test_flash_attn_names_the_attention(theirs, ours):
    keys = {"model_name_or_path": "m", "dataset": "plain", "flash_attn": theirs}
    assert load_recipe(keys).model.get("attn_implementation") == ours


def test_a_config_with_only_an_evaluation_set_is_evaluated(model_folder):
    keys = {"model_name_or_path": model_folder, "eval_dataset": "plain", "do_eval": True, "report_to": "none"}
    Path("theirs.yaml").write_text(json.dumps(keys))
    assert command("train", "theirs.yaml") == 0
    assert "eval_loss" in Path("out/eval_results.json").read_text() and not list(Path("out").glob("*.safetensors"))
