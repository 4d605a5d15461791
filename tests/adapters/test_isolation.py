"""Packs are tried on the model as it will be trained, and refused where documents would leak."""

import copy
import sys
from itertools import pairwise

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from packaging.version import Version
from peft import LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, Trainer
from trl import SFTConfig, SFTTrainer

from tests.samples import arguments, numbered, saved, tiny
from tuning_data import ConfigError

FLASH = "flash_attention_2"
LORA = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"}
HYBRID = {"layer_types": ["conv", "full_attention"]}
# Before this version of Transformers, OPT and gpt-oss really leak.
IS_OLD = Version(transformers.__version__) < Version("5.26")


@pytest.fixture
def packed(make, llama2):
    return make(numbered(8), llama2, packing=True, max_length=8)


def sharded(model):
    """As under FSDP on every rank but the first, this process holds none of its weights."""
    return model.to("meta")


def under_flash(model):
    model.config._attn_implementation = FLASH
    return model


def tiny_qwen_vl():
    text = {"vocab_size": 420, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen2_5_vl", text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize("held", [lambda model: model, sharded], ids=["whole", "sharded"])
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny("bloom"), "position_ids"),
        (lambda: tiny("mpt"), "position_ids"),
        (lambda: tiny("mamba"), "any kernel"),
        (lambda: tiny("jamba", num_experts=1, attn_layer_period=2, attn_layer_offset=1), "any kernel"),
        (lambda: tiny("falcon", alibi=True), "position_ids"),
        (lambda: tiny("lfm2", **HYBRID), r"\(conv\).* with causal-conv1d installed"),
        (
            lambda: tiny("qwen3_next", layer_types=["linear_attention", "full_attention"], num_experts=0),
            "linear_attention.* flash-linear-attention and causal-conv1d",
        ),
        (
            lambda: tiny("granitemoehybrid", layer_types=["mamba", "attention"], mamba_n_heads=4, mamba_d_state=8),
            "mamba-ssm and causal-conv1d",
        ),
        (lambda: tiny("openai-gpt"), "changed the next one's output"),
        (tiny_qwen_vl, "changed the next one's output"),
    ],
)
def test_packing_is_refused_where_it_leaks(packed, build, reason, held):
    with pytest.raises(ConfigError, match=f"{reason}.*packing: false"):
        packed.trainer_kwargs(held(build()), arguments())


@pytest.mark.parametrize(
    "held", [lambda model: model, sharded, torch.nn.Module.bfloat16], ids=["whole", "sharded", "bf16"]
)
@pytest.mark.parametrize("model_type", ["gpt2", "qwen3", "mixtral", "gemma3_text", "gpt_neox", "opt"])
def test_packing_is_allowed_where_it_isolates(packed, model_type, held):
    model = held(get_peft_model(tiny(model_type), LoraConfig(**LORA)).train())
    if model_type == "opt" and IS_OLD:
        with pytest.raises(ConfigError, match="packing: false"):
            packed.trainer_kwargs(model, arguments())
    else:
        assert packed.trainer_kwargs(model, arguments())["model"] is model


def test_the_trial_leaves_no_trace(make, llama2):
    model = tiny("mistral", sliding_window=64).train()
    model.model.norm.eval()
    config, random_state = copy.deepcopy(model.config), torch.get_rng_state()
    make(numbered(8), llama2, packing=True, max_length=128).trainer_kwargs(model, arguments())
    assert model.training and not model.model.norm.training and model.config == config
    assert torch.get_rng_state().equal(random_state) and all(each.grad is None for each in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_model_given_by_name_is_checked_before_the_first_step(packed, llama2):
    with pytest.raises(ConfigError, match="Bloom.*position_ids"):
        SFTTrainer(**packed.trainer_kwargs(saved("bloom", tiny("bloom"), llama2), arguments(SFTConfig)))
    kwargs = packed.trainer_kwargs(saved("llama", tiny("llama"), llama2), arguments(SFTConfig, max_steps=1))
    assert SFTTrainer(**kwargs, peft_config=LoraConfig(**LORA)).train().training_loss > 0


@pytest.mark.parametrize("kind", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_are_refused_whoever_adds_them(packed, kind):
    adapter = kind(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match="virtual tokens"):
        packed.trainer_kwargs(get_peft_model(tiny("llama"), adapter), arguments())
    kwargs = packed.trainer_kwargs(tiny("llama"), arguments(SFTConfig, loss_type="nll"))
    with pytest.raises(ConfigError, match="virtual tokens"):
        SFTTrainer(**kwargs, peft_config=adapter)


def test_a_trial_that_fails_is_no_pass(packed):
    model = tiny("llama")
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ConfigError, match=r"trial of LlamaForCausalLM failed \(ZeroDivisionError"):
        packed.trainer_kwargs(model, arguments())
    model = tiny("llama")
    torch.nn.init.zeros_(model.model.norm.weight)
    with pytest.raises(ConfigError, match="gradients are zero"):
        packed.trainer_kwargs(model, arguments())


def test_a_model_that_counts_positions_through_the_pack_is_refused(packed):
    model = tiny("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, ids: torch.arange(ids[0].shape[1]).expand_as(ids[0]))
    with pytest.raises(ConfigError, match="depended on its place in the pack"):
        packed.trainer_kwargs(model, arguments())


def test_a_module_that_cannot_be_tried_is_said(packed, caplog):
    Trainer(**packed.trainer_kwargs(torch.nn.Linear(1, 1), arguments()))
    assert "not checked for leaks into each other, as Linear is not a Transformers model" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "batch_size", "leaks"), [("llama", 2, False), ("nemotron", 1, False), ("nemotron", 2, True)]
)
def test_flash_attention_needs_the_model_to_pass_on_the_boundaries(packed, model_type, batch_size, leaks):
    model, args = under_flash(tiny(model_type)), arguments(per_device_train_batch_size=batch_size)
    if leaks:
        with pytest.raises(ConfigError, match=f"small model of its config, under {FLASH}"):
            packed.trainer_kwargs(model, args)
    else:
        assert packed.trainer_kwargs(model, args)["model"].config._attn_implementation == FLASH


@pytest.mark.parametrize(
    ("model_type", "attention", "is_flat"),
    [("llama", FLASH, True), ("llama", "flex_attention", True), ("lfm2", FLASH, False)],
)
def test_a_token_budget_is_one_line_only_where_attention_skips_other_documents(
    make, llama2, caplog, model_type, attention, is_flat
):
    rows = [{"input_ids": [10 + n] * (2 + n * 7 % 30)} for n in range(100)]
    model = tiny(model_type, **HYBRID if model_type == "lfm2" else {})
    model.config._attn_implementation = attention
    kwargs = make(rows, llama2, max_length=32, batch_tokens=200).trainer_kwargs(model, arguments())
    batches = [kwargs["data_collator"]([row]) for row in kwargs["train_dataset"]]
    assert all(("cu_seq_lens_q" in batch) == is_flat and batch["input_ids"].numel() <= 200 for batch in batches)
    assert sum(int((batch["input_ids"] >= 10).sum()) for batch in batches) == sum(len(row["input_ids"]) for row in rows)
    assert ("Batches are padded" in caplog.text) != is_flat


def conv_within_documents(states, weight, bias=None, activation=None, seq_idx=None, **_):
    """What the kernel of `causal-conv1d` computes."""
    starts = [] if seq_idx is None else (seq_idx.flatten().diff().nonzero().flatten() + 1).tolist()
    padding, channels = weight.shape[-1] - 1, states.shape[1]
    parts = [states[..., start:stop] for start, stop in pairwise([0, *starts, states.shape[-1]])]
    convolve = torch.nn.functional.conv1d
    return torch.cat(
        [convolve(part, weight[:, None], bias, padding=padding, groups=channels)[..., :-padding] for part in parts], -1
    )


def test_a_hybrid_packs_into_one_line_once_its_kernel_isolates(make, llama2, monkeypatch):
    monkeypatch.setattr(sys.modules[type(tiny("lfm2", **HYBRID)).__module__], "causal_conv1d_fn", conv_within_documents)
    rows, results = [{"input_ids": list(range(10 + n, 14 + 2 * n))} for n in range(12)], []
    for packing in (False, True):
        args = arguments(max_steps=1, logging_steps=1, per_device_train_batch_size=12)
        data = make(rows, llama2, packing=packing, max_length=32)
        trainer = Trainer(**data.trainer_kwargs(tiny("lfm2", **HYBRID, initializer_range=0.3), args))
        trainer.train()
        results.append([trainer.state.log_history[0][key] for key in ("loss", "grad_norm")])
    assert len(data.train_dataset) > 1 and len(next(iter(trainer.get_train_dataloader()))["input_ids"]) == 1
    assert results[1] == pytest.approx(results[0], rel=1e-4)


def split(config, **options):
    args = arguments(SFTConfig, **options)
    args.parallelism_config = config
    return args


def test_context_parallelism_takes_no_packs_and_even_widths(packed, make, llama2):
    with pytest.raises(ConfigError, match="context parallelism"):
        packed.trainer_kwargs(tiny("llama"), split(ParallelismConfig(cp_size=2)))
    with pytest.raises(ConfigError, match="context parallelism"):
        packed.trainer_kwargs("a/name", split(ParallelismConfig(cp_size=2)))
    kwargs = make(numbered(2, 5), llama2).trainer_kwargs(tiny("llama"), split(ParallelismConfig(cp_size=2)))
    assert kwargs["data_collator"](list(kwargs["train_dataset"]))["input_ids"].shape == (2, 8)


def test_context_parallelism_from_a_launch_config_is_seen(packed, monkeypatch):
    args = arguments()
    monkeypatch.setenv("ACCELERATE_USE_PARALLELISM_CONFIG", "true")
    monkeypatch.setenv("PARALLELISM_CONFIG_CP_SIZE", "2")
    with pytest.raises(ConfigError, match="context parallelism"):
        packed.trainer_kwargs(tiny("llama"), args)


def ulysses(**handler):
    return ParallelismConfig(sp_size=2, sp_backend="deepspeed", sp_handler=DeepSpeedSequenceParallelConfig(**handler))


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(
    ("fixed", "width"), [({}, 10), ({"sp_seq_length": 16, "sp_seq_length_is_variable": False}, 16)]
)
def test_ulysses_gets_positions_and_only_tensors_that_it_can_cut(make, llama2, packing, fixed, width):
    data = make(numbered(3, 3) if packing else numbered(1, 9), llama2, packing=packing, max_length=9)
    args = split(ulysses(**fixed), per_device_train_batch_size=1)
    kwargs = data.trainer_kwargs(under_flash(tiny("llama")), args)
    batch = kwargs["data_collator"](list(kwargs["train_dataset"]))
    assert batch["position_ids"][0, :9].tolist() == ([0, 1, 2] * 3 if packing else list(range(9)))
    assert {value.shape for value in batch.values() if torch.is_tensor(value)} == {(1, width)}


def test_what_ulysses_cannot_take_is_refused(packed, make, llama2):
    with pytest.raises(ConfigError, match="Ulysses.*only under flash attention"):
        packed.trainer_kwargs(tiny("llama"), split(ulysses(), per_device_train_batch_size=1))
    with pytest.raises(ConfigError, match="Ulysses.*Remove `batch_tokens`"):
        make(numbered(4), llama2, max_length=8, batch_tokens=8).trainer_kwargs(tiny("llama"), split(ulysses()))


def test_data_parallel_takes_no_packs(packed):
    args = arguments()
    args._n_gpu = 2  # as in one process that sees two GPUs
    with pytest.raises(ConfigError, match="DataParallel.*accelerate launch"):
        packed.trainer_kwargs(tiny("llama"), args)


def test_the_trial_runs_in_inference_mode_too(make, llama2):
    data, model = make(numbered(4), llama2, packing=True), tiny("llama")
    with torch.inference_mode():
        assert "position_ids" in data.trainer_kwargs(model, arguments())["data_collator"]([data.train_dataset[0]])
