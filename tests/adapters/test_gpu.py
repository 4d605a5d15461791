"""What only a GPU can show. `make test-gpu` runs these."""

import math

import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from tests.adapters.test_sharing import SFT, FirstStep, one_step, pairs
from tests.processes import command, log_of, train
from tests.samples import answer, arguments, chat, chats, saved, template, tiny
from tests.traces import traces

pytestmark = pytest.mark.gpu


def first_step(make, tokenizer, attention, dtype, **keys):
    """The mean loss of all rows, and the norm of its gradient."""
    # Large weights make attention matter, so that a leak shows.
    folder = saved("model", tiny("llama", hidden_size=128, initializer_range=0.2))
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, dtype=dtype)
    data = make(chats(24), tokenizer, chat_template=template("mistral"), max_length=512, **keys)
    options = {"use_cpu": False, "bf16": True, "max_steps": 1, "logging_steps": 1, "per_device_train_batch_size": 24}
    args = arguments(SFTConfig, **options)
    trainer = SFTTrainer(**data.trainer_kwargs(model, args))
    trainer.train()
    return trainer.state.log_history[0]["loss"], trainer.state.log_history[0]["grad_norm"]


@pytest.mark.parametrize("keys", [{"packing": True}, {"batch_tokens": 8192}], ids=str)
def test_packs_under_flash_attention_equal_padded_rows(make, llama2, keys):
    expected = first_step(make, llama2, "sdpa", torch.bfloat16)
    assert first_step(make, llama2, "flash_attention_2", torch.bfloat16, **keys) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["mixed", "pure"])
def test_packs_in_bf16_equal_padded_rows(make, llama2, dtype):
    expected = first_step(make, llama2, "sdpa", dtype)
    assert first_step(make, llama2, "sdpa", dtype, packing=True) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_teaches_a_base_model_to_chat_and_stop(base_folder, bits):
    model = {"model_name_or_path": base_folder, "dtype": "bfloat16", f"load_in_{bits}bit": True}
    model |= {"use_peft": True, "lora_target_modules": "all-linear"}
    training = {"use_cpu": False, "bf16": True, "max_steps": 60, "learning_rate": 1e-2, "logging_steps": 1}
    data = {"chat_template": "chatml", "packing": True}
    assert train(model, [chat("the river", "a stone")] * 2, data=data, training=training) == 0
    assert all(math.isfinite(entry["grad_norm"]) for entry in log_of("out") if "grad_norm" in entry)
    assert command("merge", "out", "merged") == 0
    merged, tokenizer = AutoModelForCausalLM.from_pretrained("merged"), AutoTokenizer.from_pretrained("merged")
    assert answer(merged, tokenizer, "the river") == "a stone<|im_end|>"


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_shared_prefixes_in_bf16_equal_padded_rows(make, llama2, name, attention, window):
    def gradient(shares):
        folder = saved("model", tiny("mistral", hidden_size=128, initializer_range=0.1, sliding_window=window), llama2)
        model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, dtype=torch.bfloat16)
        data = make(traces(3) if name == "SFT" else pairs(8), llama2, stage=name.lower(), share_prefixes=shares, **SFT)
        args = one_step(getattr(trl, f"{name}Config"), use_cpu=False, bf16=True, activation_checkpointing=True)
        return FirstStep(getattr(trl, f"{name}Trainer")(**data.trainer_kwargs(model, args))).gradient.float()

    shared, plain = gradient(True), gradient(False)
    assert (shared - plain).norm() < 0.05 * plain.norm()
