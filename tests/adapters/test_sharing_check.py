"""What `share_prefixes` cannot reproduce is refused, with the reason; and its flash attention is checked on a CPU."""

import random
from itertools import pairwise

import pytest
import torch
import trl
from accelerate import ParallelismConfig
from peft import PromptTuningConfig
from transformers import Trainer
from transformers import modeling_flash_attention_utils as flash

from tests.adapters.test_sharing import CHATML, SFT, model_of, pairs
from tests.plan.test_share import as_row, forest
from tests.processes import command
from tests.samples import arguments, chats, numbered, saved, tiny, tiny_t5, write_jsonl
from tests.traces import distinct_prefixes, traces
from tuning_data import ConfigError, DataError
from tuning_data.adapters.sharing import attention, blocks
from tuning_data.adapters.sharing.hooks import TREE_HOOKS
from tuning_data.collators import PaddedCollator
from tuning_data.collators._tree import collate_tree

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
LONGROPE = DYNAMIC | {"rope_type": "longrope", "original_max_position_embeddings": 500}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.fixture
def shared(make, llama2):
    return make(numbered(8), llama2, share_prefixes=True, max_length=512)


@pytest.mark.parametrize("held", ["cpu", "meta"], ids=["whole", "sharded"])
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, r"recurrent or other layers \(conv\)"),
        ("mamba", {}, "recurrent|changed the output of another"),
        ("nemotron", {}, "not given the keyword arguments"),
        ("stablelm", {}, "not given the keyword arguments"),
        ("bloom", {}, "changed the output of another"),
        ("falcon", {}, "not the same as without sharing"),
        ("doge", {}, "makes an attention mask of its own"),
        ("phimoe", {"sliding_window": 400}, "not the same as without sharing"),  # only its mask knows of the window
        ("llama4_text", {"intermediate_size_mlp": 32, "num_local_experts": 2}, "index in the flattened batch"),
        ("mixtral", {"output_router_logits": True}, "auxiliary loss"),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 400}, "once one row has over 400 tokens"),
        ("llama", {"rope_parameters": LONGROPE}, "once one row has over 500 tokens"),
    ],
)
def test_a_model_that_cannot_share_is_refused_and_left_as_it_was(shared, family, options, reason, held):
    model = tiny(family, **options).to(held)
    own_attention = model.config._attn_implementation
    with pytest.raises(ConfigError, match=f"({reason}).*Remove `share_prefixes`"):
        shared.trainer_kwargs(model, arguments())
    assert model.config._attn_implementation == own_attention
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_half_precision_and_sharded_weights_pass_and_a_small_error_does_not(shared, monkeypatch):
    for model in (model_of("mistral").bfloat16(), model_of("mistral").to("meta")):
        assert shared.trainer_kwargs(model, arguments())["model"] is model
    visible = blocks.Block.visible
    monkeypatch.setattr(blocks.Block, "visible", lambda block, tree, window: visible(block, tree, window - 1))
    with pytest.raises(ConfigError, match="small model of its config, a sequence's output was not the same"):
        shared.trainer_kwargs(tiny("mistral", sliding_window=40).bfloat16(), arguments())


def test_positions_that_are_rescaled_only_past_max_length_pass(make, llama2):
    model = tiny("llama", rope_parameters=LONGROPE)
    data = make(numbered(8), llama2, share_prefixes=True, max_length=500)
    assert data.trainer_kwargs(model, arguments())["model"] is model


def test_an_auxiliary_loss_is_refused_only_where_the_trainer_adds_it(shared):
    Trainer(**shared.trainer_kwargs(tiny("mixtral"), arguments()))
    trl.SFTTrainer(**shared.trainer_kwargs(tiny("mixtral"), arguments(trl.SFTConfig, router_aux_loss_coef=0.0)))
    with pytest.raises(ConfigError, match="auxiliary loss"):
        shared.trainer_kwargs(tiny("mixtral"), arguments(trl.SFTConfig))
    with pytest.raises(ConfigError, match="auxiliary loss"):
        trl.SFTTrainer(**shared.trainer_kwargs(tiny("mixtral"), arguments())).train()


def test_what_the_trainer_loads_or_adds_is_checked_too(shared, make, llama2):
    with pytest.raises(ConfigError, match="not given the keyword arguments"):
        trl.SFTTrainer(**shared.trainer_kwargs(saved("model", tiny("nemotron"), llama2), arguments(trl.SFTConfig)))
    adapter = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ConfigError, match="PromptTuningConfig adds virtual tokens"):
        trl.SFTTrainer(**shared.trainer_kwargs(tiny("llama"), arguments(trl.SFTConfig)), peft_config=adapter)
    with pytest.raises(ConfigError, match="Linear is not a Transformers model"):
        Trainer(**shared.trainer_kwargs(torch.nn.Linear(1, 1), arguments()))
    data = make(pairs(2), llama2, stage="dpo", share_prefixes=True, **CHATML)
    with pytest.raises(ConfigError, match="in the reference model, in a trial of Bloom"):
        trl.DPOTrainer(**data.trainer_kwargs(tiny("llama"), arguments(trl.DPOConfig)), ref_model=tiny("bloom")).train()
    with pytest.raises(ConfigError, match="could not be turned into a shared one"):
        data.trainer_kwargs(tiny("llama", output_hidden_states=True), arguments(trl.DPOConfig))


def test_arguments_that_cannot_share_are_refused_before_any_data_is_read(make, shared, llama2, t5):
    data = make("absent.jsonl", llama2, share_prefixes=True)
    with pytest.raises(ConfigError, match="neftune_noise_alpha"):
        data.trainer_kwargs(tiny("llama"), arguments(neftune_noise_alpha=5))
    args = arguments()
    args.parallelism_config = ParallelismConfig(cp_size=2)
    with pytest.raises(ConfigError, match="context and sequence parallelism"):
        data.trainer_kwargs(tiny("llama"), args)
    with pytest.raises(ConfigError, match="`share_prefixes` is not supported in stage sft with an encoder-decoder"):
        data.trainer_kwargs(tiny_t5(t5), arguments())
    for keys, message in (
        ({"batch_tokens": 4096}, "set `packing: true`"),
        ({"stage": "ul2"}, "not supported in stage ul2"),
        ({"datasets": [{"path": "absent.jsonl", "columns": {"images": "a"}}]}, "images cannot share"),
    ):
        with pytest.raises(ConfigError, match=message):
            make(**{"datasets": ["absent.jsonl"]} | keys, share_prefixes=True)
    args = arguments()
    args._n_gpu = 2
    with pytest.raises(ConfigError, match="DataParallel"):
        shared.trainer_kwargs(tiny("llama"), args)


def test_without_a_model_batches_are_plain_and_a_warning_says_so(make, llama2, caplog):
    model = model_of()
    shared, plain = (make(traces(2), llama2, share_prefixes=on, packing=on, **SFT) for on in (True, False))
    losses = [model(**next(iter(data.train_dataloader(64)))).loss.item() for data in (shared, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and caplog.text.count("needs `trainer_kwargs`") == 1


def test_a_folder_differs_only_where_sharing_changes_its_rows(make):
    make(pairs(2), stage="rm", tokenized_path="pairs").prepare()
    for keys in ({"datasets": [pairs(2)], "stage": "rm"}, {}):
        assert "prefixes saves about" in str(make(**keys, tokenized_path="pairs", share_prefixes=True).report)
    make(chats(2), tokenized_path="chats", share_prefixes=True).prepare()
    assert "prefixes saves about" in str(make(tokenized_path="chats").report)
    with pytest.raises(DataError, match="`share_prefixes` was True and is now False"):
        make(chats(2), tokenized_path="chats").prepare()


@pytest.mark.parametrize("name", ["prepare", "inspect"])
def test_the_commands_say_what_it_would_save_and_suggest_it_when_that_is_much(capsys, make, smol_folder, name):
    def said(rows, *more):
        assert command(name, write_jsonl("a.jsonl", rows), "--model", smol_folder, "data.cache_dir=cache", *more) == 0
        return " ".join(capsys.readouterr().out.split())

    packs = make(pairs(4), stage="rm").train_dataset
    sides = [[(row[side], None) for side in ("chosen_ids", "rejected_ids")] for row in packs]
    prompts = sum(
        len(chosen[0]) + len(rejected[0]) - distinct_prefixes([chosen, rejected]) for chosen, rejected in sides
    )
    assert f"would save about {prompts:,} of" in (text := said(pairs(4), "data.stage=dpo"))
    assert "set `share_prefixes: true`" in text
    advice = "set `share_prefixes: true` and `packing: true` and `batch_tokens: null`."
    assert advice in said(chats(9), "data.batch_tokens=4096")
    assert "would save about" in (text := said(chats(9, low=60, high=90))) and "share_prefixes" not in text
    assert "Sharing prefixes saves about" in said(chats(9), "data.share_prefixes=true")


def flash_on_a_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    """By flash attention's manual: a causal mask and a window are aligned to the last query and key."""
    outputs, window = [], options["sliding_window"] or 10**9
    for (start, stop), (first, last) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k)):
        assert options["is_causal"] and stop - start <= max_seqlen_q and last - first <= max_seqlen_k
        distances = torch.arange(last - stop + start, last)[:, None] - torch.arange(first, last)
        states = (each.transpose(0, 1) for each in (query[start:stop], key[first:last], value[first:last]))
        mask = (distances >= 0) & (distances < window)
        attended = torch.nn.functional.scaled_dot_product_attention(
            *states, mask, scale=options["softmax_scale"], enable_gqa=True
        )
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


def use_as_flash(monkeypatch, kernel):
    kernels = (None, kernel, None, flash._pad_input, flash._unpad_input), (dict, None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda _: kernels)


def test_the_trial_guards_flash_attention(shared, monkeypatch):
    def ignores_ancestors(query, key, value, cu_seqlens_q, cu_seqlens_k, **options):
        own = torch.cat([torch.arange(last - size, last) for last, size in zip(cu_seqlens_k[1:], cu_seqlens_q.diff())])
        return flash_on_a_cpu(query, key[own], value[own], cu_seqlens_q, cu_seqlens_q, **options)

    model = model_of("mistral")
    model.config._attn_implementation = "flash_attention_2"
    use_as_flash(monkeypatch, flash_on_a_cpu)
    assert Trainer(**shared.trainer_kwargs(model, arguments(max_steps=1))).train().training_loss > 0
    use_as_flash(monkeypatch, ignores_ancestors)
    with pytest.raises(ConfigError, match="under flash_attention_2, a sequence's output was not the same"):
        shared.trainer_kwargs(model, arguments())


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["sdpa", "eager", "flash_attention_2"])
def test_any_tree_gives_the_plain_gradients(monkeypatch, kind, seed):
    def gradient(batch):
        return torch.cat([each.flatten() for each in torch.autograd.grad(model(**batch).loss, model.parameters())])

    use_as_flash(monkeypatch, flash_on_a_cpu)
    monkeypatch.setattr(attention, "_SMALLEST_BLOCK_ON_CPU", 1 + seed)
    monkeypatch.setattr(attention, "_MOST_KEY_COPIES", 1 + seed % 2 * 99)
    rows = [as_row([each + 5 for each in ids], span) for ids, span in forest(random.Random(seed), 14, longest=30)]
    model = model_of("gemma3_text", sliding_window=2 + seed, num_key_value_heads=1)
    expected = gradient(PaddedCollator(0)(rows))
    model.config._attn_implementation = kind
    TREE_HOOKS.add_to(model)
    assert (gradient(collate_tree(rows)) - expected).norm() < 1e-4 * expected.norm()


def test_many_short_rows_under_a_long_prompt_do_not_each_copy_it():
    sequences = [as_row([*range(4000), 5000 + number, *range(20)], (4001, 4021)) for number in range(200)]
    tree = collate_tree(sequences)["prefix_tree"]
    assert sum(len(block.keys) for block in blocks.dense_blocks(tree, None, 128)) < 5 * len(tree)
