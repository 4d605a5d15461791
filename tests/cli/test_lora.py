"""LoRA and QLoRA through `tuning-data train`, and how one stage leads to the next."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)

from tests.processes import command, log_of, train
from tests.samples import answer, arguments, chat, chats, numbered, reply, saved, tiny, user, write_jsonl

ROWS = [chat("the river", "a stone")]
PAIRS = [{"prompt": [user("a")], "chosen": [reply("river")], "rejected": [reply("stone")]}]
FAST = {"learning_rate": 1e-2, "logging_steps": 1}


def lora(name, **more):
    return {"model_name_or_path": name, "use_peft": True, "lora_target_modules": "all-linear", **more}


@pytest.fixture(scope="module")
def taught(tmp_path_factory, base_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("taught"))
        assert train(lora(base_folder), ROWS, data={"chat_template": "chatml"}, training=FAST | {"max_steps": 40}) == 0
    return folder / "out"


@pytest.fixture
def adapter(taught):
    """One that has learnt `ROWS` by heart, with ChatML's tokens."""
    return str(shutil.copytree(taught, "adapter"))


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_lowers_the_loss_of_packs(base_folder, bits):
    data = {"chat_template": "chatml", "packing": True, "eval_datasets": [write_jsonl("eval.jsonl", chats(8))]}
    training = FAST | {"max_steps": 8, "eval_on_start": True, "eval_strategy": "steps", "eval_steps": 8}
    assert train(lora(base_folder, **{f"load_in_{bits}bit": True}), chats(8), data=data, training=training) == 0
    first, *_, last = (entry["eval_loss"] for entry in log_of("out") if "eval_loss" in entry)
    assert last < first - 0.5
    weights = load_file("out/adapter_model.safetensors")
    assert all(each.abs().max() > 0 for name, each in weights.items() if "lora_B" in name)
    assert command("merge", "out", "merged") == 0
    assert AutoModelForCausalLM.from_pretrained("merged").get_input_embeddings().num_embeddings == 422


def test_4_bit_weights_are_kept_from_the_cpu_kernel_that_cannot_train(base_folder, make, llama2):
    quantized = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(base_folder, **quantized)
    layer = model.model.layers[0].mlp.up_proj
    assert hasattr(layer, "support_avx512bf16_for_cpu")
    layer.support_avx512bf16_for_cpu = True  # as bitsandbytes sets it on such a CPU
    make(numbered(2), llama2).trainer_kwargs(model, arguments())
    assert not layer.support_avx512bf16_for_cpu


def test_qlora_names_what_it_lacks(base_folder, monkeypatch):
    assert "use_peft: true" in train({"model_name_or_path": base_folder, "load_in_4bit": True}, ROWS)
    monkeypatch.setattr("tuning_data.cli.models.find_spec", lambda name: None)
    assert "the extra `qlora`" in train(lora(base_folder, load_in_4bit=True), ROWS)


@pytest.mark.parametrize("named_as", ["model", "key", "quantized"])
def test_an_adapter_is_trained_further(adapter, base_folder, named_as):
    model = {
        "model": adapter,
        "key": lora(base_folder, adapter_name_or_path=adapter),
        "quantized": {"model_name_or_path": adapter, "load_in_8bit": True},
    }
    assert train(model[named_as], ROWS, training={"learning_rate": 1e-4, "logging_steps": 1}) == 0
    assert log_of("out")[0]["loss"] < log_of(adapter)[0]["loss"] / 4
    old, new = (load_file(f"{folder}/adapter_model.safetensors") for folder in (adapter, "out"))
    assert old.keys() == new.keys() and not all(old[name].equal(new[name]) for name in old if "lora_" in name)
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == base_folder
    loaded, tokenizer = AutoPeftModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out")
    stops = GenerationConfig.from_pretrained("out")
    assert answer(loaded, tokenizer, "the river", generation_config=stops) == "a stone<|im_end|>"


def test_llama_factorys_adapter_is_trained_further(adapter, base_folder):
    write_jsonl("data/rows.jsonl", [{"instruction": "the river", "output": "a stone"}])
    Path("data/dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"}}))
    theirs = {"model_name_or_path": base_folder, "adapter_name_or_path": adapter, "finetuning_type": "lora"}
    theirs |= {"dataset": "rows", "template": "chatml", "max_steps": 1, "logging_steps": 1, "output_dir": "out"}
    Path("theirs.yaml").write_text(json.dumps(theirs))
    assert command("train", "theirs.yaml", "data.cache_dir=cache", "training.report_to=none") == 0
    assert log_of("out")[0]["loss"] < log_of(adapter)[0]["loss"] / 4
    Path("theirs.yaml").write_text(json.dumps(theirs | {"create_new_adapter": True}))
    assert "tuning-data merge" in command("train", "theirs.yaml", "data.cache_dir=cache")


def test_dpo_goes_on_from_an_adapter_and_is_measured_against_it(adapter):
    assert train(adapter, PAIRS, data={"stage": "dpo"}, training=FAST) == 0
    first, second, _ = log_of("out")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-3) and second["loss"] < first["loss"]
    references = [entry["logps/chosen"] - entry["rewards/chosen"] / 0.1 for entry in (first, second)]
    assert references[1] == pytest.approx(references[0], abs=1e-3)


def test_a_merged_model_behaves_as_its_adapter_did_and_leads_on(adapter):
    assert command("merge", adapter, "merged") == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained("merged"), AutoTokenizer.from_pretrained("merged")
    assert answer(model, tokenizer, "the river") == "a stone<|im_end|>"
    assert model.config.eos_token_id == tokenizer.eos_token_id == 421
    ids = torch.tensor([[5, 420, 421]])
    expected = AutoPeftModelForCausalLM.from_pretrained(adapter)(ids).logits
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-3, rtol=1e-3)

    assert train("merged", PAIRS, data={"stage": "dpo"}) == 0
    assert train(lora("merged"), PAIRS, data={"stage": "rm"}, training=FAST | {"max_steps": 8, "output_dir": "rm"}) == 0
    assert command("merge", "rm", "judge") == 0
    judge, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained("judge"),
        AutoTokenizer.from_pretrained("judge"),
    )
    sides = [PAIRS[0]["prompt"] + PAIRS[0][side] for side in ("chosen", "rejected")]
    chosen, rejected = judge(**tokenizer.apply_chat_template(sides, padding=True, return_tensors="pt")).logits
    assert chosen > rejected + 1


def test_merging_onto_a_model_that_has_moved(adapter, base_folder):
    config = Path(adapter, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": None}))
    assert "does not name its model" in command("merge", adapter, "merged")
    assert command("merge", adapter, "merged", "--model", base_folder, "--dtype", "bfloat16") == 0
    assert AutoModelForCausalLM.from_pretrained("merged").dtype == torch.bfloat16


def test_what_cannot_go_on_from_an_adapter_is_told_to_merge(adapter):
    assert "is for CAUSAL_LM, and RewardTrainer trains SEQ_CLS. Run `tuning-data merge" in train(
        adapter, PAIRS, data={"stage": "rm"}
    )
    assert "cannot gain new tokens. Run `tuning-data merge" in train(
        adapter, ROWS, tokenizer={"add_tokens": ["<|sea|>"]}
    )


def test_a_missing_adapter_stops_training_only(base_folder):
    model, data = lora(base_folder, adapter_name_or_path="./later"), {"chat_template": "chatml"}
    assert "Cannot load the adapter of ./later" in train(model, ROWS, data=data)
    assert command("prepare", "recipe.json") == 0


def test_what_cannot_be_merged_is_refused_and_leaves_nothing(adapter, base_folder):
    assert "has no adapter_config.json" in command("merge", base_folder, "merged")
    assert "exists already, and will not be overwritten" in command("merge", adapter, adapter)
    assert command("merge", adapter, "merged", "--dtype", "bf16") == 2
    wider = saved("wider", tiny("llama", hidden_size=96))
    assert "it does not fit wider" in command("merge", adapter, "merged", "--model", wider)
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    folder = saved("prompt", get_peft_model(AutoModelForCausalLM.from_pretrained(base_folder), prompt))
    assert "virtual tokens" in command("merge", folder, "merged") and not Path("merged").exists()
