import json
from pathlib import Path

import pytest

from tests.compat.configs import END, texts
from tests.processes import command, log_of
from tests.samples import chat, reply, trained, user, write_jsonl
from tuning_data import ConfigError
from tuning_data.compat import load_recipe

ALPACA = {"path": "data/alpaca.jsonl", "source": "local", "converter": "alpaca"}
SIDES = {side: chat("q", text)["messages"] for side, text in (("chosen", "yes"), ("rejected", "no"))}


def v1(listed=None, **keys):
    Path("data/list.yaml").write_text(json.dumps(listed or {"plain": ALPACA}))
    return {"model": "m", "model_class": "llm", "train_dataset": "data/list.yaml", **keys}


def in_parts(messages, weights):
    return [
        {"role": message["role"], "content": [{"type": "text", "value": message["content"]}], "loss_weight": weight}
        for message, weight in zip(messages, weights)
    ]


def test_a_list_of_datasets_with_converters_and_sizes(opened, smol):
    talk = write_jsonl("t.jsonl", [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}])
    listed = {"plain": ALPACA, "few": ALPACA | {"size": 6, "weight": 0.5}}
    listed["talk"] = {"path": talk, "source": "local", "converter": "sharegpt", "weight": 2}
    data = opened(v1(listed, cutoff_len=99))
    first, last = (smol.apply_chat_template(chat(*two)["messages"], tokenize=False) for two in (("q0more", "a0"), "ab"))
    rows = texts(smol, data)
    assert (rows[0], rows[-2:], len(rows), data.config.max_length) == (first, [last] * 2, 15, 99)
    assert trained(smol, data.train_dataset[0]) == ["a0" + END]


def test_a_file_of_their_own_messages(opened, smol):
    path = write_jsonl("a.jsonl", [{"messages": in_parts(chat(*"abcd")["messages"], (0.0, 0.0, 0.0, 1.0))}])
    data = opened(v1(train_dataset=path, eval_dataset=path))
    assert trained(smol, data.train_dataset[0]) == trained(smol, data.eval_dataset[0]) == ["d" + END]


def test_the_stage_follows_from_the_converter_the_loss_or_the_class(opened, smol):
    expected = {"prompt": [user("q")], "chosen": [reply("yes")], "rejected": [reply("no")]}
    listed = {"p": {"path": write_jsonl("p.jsonl", [SIDES | {"prompt": "q"}]), "source": "local", "converter": "pair"}}
    assert opened(v1(listed)).train_dataset[0] == expected
    row = opened(v1(listed, model_class="cls")).train_dataset[0]
    assert row["chosen_ids"] == smol.apply_chat_template(SIDES["chosen"])["input_ids"]
    own = write_jsonl("o.jsonl", [{f"{side}_messages": in_parts(each, (0.0, 1.0)) for side, each in SIDES.items()}])
    assert opened(v1(train_dataset=own, pref_beta=0.2)).train_dataset[0] == expected
    assert load_recipe(v1(train_dataset=own), ["stage=dpo"]).data.stage == "dpo"


def test_datasets_and_their_list_may_be_on_the_hub(monkeypatch):
    keys = v1({"far": {"path": "set", "split": "dev", "streaming": True}}, train_dataset="team/lists/a.yaml")
    files = {("team/lists", "a.yaml"): "data/list.yaml"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *place, repo_type: files[place])
    data = load_recipe(keys | {"eval_dataset": "data/list.yaml"}).data
    assert [(entry.name, entry.hub, entry.split) for entry in data.datasets + data.eval_datasets] == [
        ("far", "huggingface", "dev"),
        ("far_eval", "huggingface", "dev"),
    ]
    assert data.streaming
    with pytest.raises(ConfigError, match="no file here, and the Hub does not give it"):
        load_recipe(keys, ["train_dataset=team/lists/b.yaml"])


def test_keys_of_the_model_and_the_trainer(caplog):
    keys = v1(micro_batch_size=2, global_batch_size=16, dp_size=2, flash_attn="eager", save_epochs=1)
    keys["peft_config"] = {"name": "lora", "r": 4, "use_dora": True, "lora_alpah": 3}
    keys["quant_config"] = {"name": "bnb", "quantization_bit": 4}
    keys["dist_config"] = {"name": "deepspeed", "config_file": "ds.json"}
    recipe = load_recipe(keys | {"resume_from_checkpoint": "auto"}, ["model=other"], trains=True)
    assert recipe.model == {
        "model_name_or_path": "other",
        "attn_implementation": "eager",
        "use_peft": True,
        "use_dora": True,
        "lora_r": 4,
        "lora_alpha": 16,
        "lora_dropout": 0.05,
        "lora_target_modules": "all-linear",
        "load_in_4bit": True,
        "use_bnb_nested_quant": True,
    }
    assert recipe.training == {
        "learning_rate": 1e-4,
        "lr_scheduler_type": "constant",
        "weight_decay": 0.01,
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "deepspeed": "ds.json",
        "resume_from_checkpoint": True,
        "save_strategy": "epoch",
    }
    assert "`peft_config.lora_alpah` is left out. Did you mean 'lora_alpha'?" in caplog.text


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ({"optim_config": {"name": "muon"}}, "optim_config=null"),
        ({"peft_config": {"name": "oft"}}, "peft_config.name=lora"),
        ({"micro_batch_size": 4, "global_batch_size": 6}, "global_batch_size=8"),
    ],
)
def test_what_only_stops_training(opened, keys, remedy):
    assert len(opened(v1(**keys)).train_dataset) == 10
    with pytest.raises(ConfigError, match=f"`{remedy}`"):
        load_recipe("theirs.yaml", trains=True)
    assert load_recipe("theirs.yaml", [remedy], trains=True).data.datasets


def test_it_trains_with_batches_of_so_many_tokens(model_folder, caplog):
    keys = v1(batching_strategy="dynamic_batching", cutoff_len=64, micro_batch_size=2, max_steps=2)
    keys |= {"dist_config": {"name": "fsdp2"}, "peft_config": {"name": "freeze"}, "report_to": "none"}
    assert load_recipe(keys).data.batch_tokens == 128
    assert "takes the place of `dist_config`" in caplog.text and "would train every layer" in caplog.text
    Path("theirs.yaml").write_text(json.dumps(keys))
    assert command("train", "theirs.yaml", f"model={model_folder}", "peft_config.name=lora") == 0
    assert [entry["learning_rate"] for entry in log_of("out")[:2]] == [1e-4] * 2
    assert Path("out/adapter_config.json").exists()
