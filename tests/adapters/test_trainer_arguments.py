"""Each argument of a trainer that concerns data is honoured, or logged as overridden, or refused."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Seq2SeqTrainingArguments, Trainer
from trl import GRPOConfig, RewardConfig, SFTConfig, SFTTrainer
from trl.experimental.cpo import CPOConfig
from trl.experimental.orpo import ORPOConfig

from tests.processes import log_of, train
from tests.samples import arguments, numbered, reply, saved, template, tiny, tiny_t5, user
from tuning_data import ConfigError

PAIR = {"prompt": [user("a")], "chosen": [reply("river")], "rejected": [reply("stone")]}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Does it."}}]


def widths(kwargs):
    return {kwargs["data_collator"]([row])["input_ids"].shape[1] for row in kwargs["train_dataset"]}


@pytest.mark.parametrize(
    "keys", [{}, {"packing": True}, {"batch_tokens": 64}, {"stage": "pt"}, {"stage": "rm"}], ids=str
)
def test_pad_to_multiple_of(make, llama2, keys):
    is_reward = keys.get("stage") == "rm"
    data = make(
        [PAIR] if is_reward else numbered(5, 5), llama2, max_length=45, chat_template=template("mistral"), **keys
    )
    kwargs = data.trainer_kwargs(
        tiny("llama"), arguments(RewardConfig if is_reward else SFTConfig, pad_to_multiple_of=16)
    )
    assert {width % 16 for width in widths(kwargs)} == {0}
    assert data.collator.pad_to_multiple_of is None


def test_pad_to_multiple_of_for_denoising(make, t5):
    data = make(numbered(4, 30), t5, stage="ul2", max_length=32, encoder_decoder=False)
    assert widths(data.trainer_kwargs(tiny("llama"), arguments(SFTConfig, pad_to_multiple_of=64))) == {64}


@pytest.mark.parametrize(("attention", "width"), [("sdpa", 128), ("eager", 5)])
def test_trls_auto_pads_for_sdpa_only(make, llama2, attention, width):
    args, model = arguments(SFTConfig), tiny("llama")
    args.pad_to_multiple_of = "auto"  # TRL leaves it so on some GPUs only
    model.set_attn_implementation(attention)
    assert widths(make(numbered(2, 5), llama2).trainer_kwargs(model, args)) == {width}


def test_padding_to_a_multiple_changes_no_loss(make, llama2):
    data, losses = make(numbered(6, 5), llama2, packing=True, max_length=12), []
    for multiple in (None, 16):
        args = arguments(SFTConfig, pad_to_multiple_of=multiple, max_steps=1)
        losses.append(SFTTrainer(**data.trainer_kwargs(tiny("llama"), args)).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_the_trainers_pad_token_pads(make, llama2):
    args = arguments(SFTConfig)
    args.pad_token = "<s>"
    kwargs = make([{"input_ids": [9, 9]}, {"input_ids": [9] * 3}], llama2).trainer_kwargs(tiny("llama"), args)
    assert kwargs["data_collator"](list(kwargs["train_dataset"]))["input_ids"].tolist() == [[9, 9, 1], [9, 9, 9]]


def test_packs_are_not_cut_up_among_ranks(make, llama2, caplog):
    args = arguments(accelerator_config={"dispatch_batches": True})
    make(numbered(4), llama2, packing=True).trainer_kwargs(tiny("llama"), args)
    assert args.accelerator_config.dispatch_batches is False and "dispatch_batches=False" in caplog.text


@pytest.mark.parametrize("dtype_key", ["dtype", "torch_dtype"])
def test_model_init_kwargs_reach_the_model(base_folder, dtype_key):
    training = {"model_init_kwargs": {dtype_key: "bfloat16", "attention_dropout": 0.25}}
    assert train(base_folder, numbered(2), training=training) == 0
    model = AutoModelForCausalLM.from_pretrained("out")
    assert (model.dtype, model.config.attention_dropout) == (torch.bfloat16, 0.25)
    model = {"model_name_or_path": base_folder, "dtype": "float32"}
    assert "differ in `dtype`" in train(model, numbered(2), training=training)


def test_model_init_kwargs_reach_a_model_given_by_name(make, llama2):
    args = arguments(SFTConfig, model_init_kwargs={"attn_implementation": "eager"})
    kwargs = make(numbered(4), llama2, packing=True).trainer_kwargs(saved("base", tiny("llama"), llama2), args)
    assert SFTTrainer(**kwargs).model.config._attn_implementation == "eager"
    args = arguments(SFTConfig, model_init_kwargs={"attn_implementation": "flex_attention"})
    kwargs = make(numbered(4), llama2, batch_tokens=2048).trainer_kwargs("base", args)
    assert kwargs["data_collator"]([kwargs["train_dataset"][0]])["input_ids"].shape == (1, 16)


@pytest.mark.parametrize(
    "given",
    [
        {"packing": True},
        {"packing_strategy": "wrapped"},
        {"eval_packing": True},
        {"assistant_only_loss": True},
        {"completion_only_loss": True},
        {"padding_free": True},
        {"dataset_text_field": "body"},
        {"dataset_num_proc": 2},
        {"shuffle_dataset": True},
        {"max_length": 2},
    ],
    ids=str,
)
def test_what_the_recipe_decides_is_logged(make, llama2, caplog, given):
    kwargs = make(numbered(2), llama2).trainer_kwargs(tiny("llama"), arguments(SFTConfig, **given))
    ((name, value),) = given.items()
    assert getattr(kwargs["args"], name) != value and f" {name}=" in caplog.text


def test_a_stream_says_that_it_keeps_its_own_order(make, llama2, caplog):
    args = arguments(max_steps=1, data_seed=3, train_sampling_strategy="group_by_length")
    Trainer(**make(numbered(8), llama2, streaming=True).trainer_kwargs(tiny("llama"), args)).train()
    assert "data_seed=None" in caplog.text and "train_sampling_strategy='random'" in caplog.text


def test_pairs_are_not_grouped_by_length_and_say_so(base_folder, capsys):
    data, training = {"stage": "dpo", "chat_template": "chatml"}, {"train_sampling_strategy": "group_by_length"}
    assert train(base_folder, [PAIR], data=data, training=training) == 0
    assert "no length to group by" in capsys.readouterr().err


def test_prompts_keep_their_trainers_sampler_and_say_so(make, smol, caplog):
    args = arguments(GRPOConfig, train_sampling_strategy="sequential")
    make([{"prompt": [user("a")]}], smol, stage="prompt").trainer_kwargs(tiny("llama", vocab_size=len(smol)), args)
    assert "has its own sampler" in caplog.text


def test_the_trainers_template_kwargs_win_and_say_so(make, llama2, caplog):
    keys = {"stage": "prompt", "chat_template": template("qwen3"), "chat_template_kwargs": {"enable_thinking": False}}
    args = arguments(GRPOConfig, chat_template_kwargs={"enable_thinking": True})
    make([{"prompt": [user("a")]}], llama2, **keys).trainer_kwargs(tiny("llama"), args)
    assert args.chat_template_kwargs == {"enable_thinking": True} and "override the recipe's" in caplog.text


@pytest.mark.parametrize(
    ("keys", "config", "given", "message"),
    [
        ({}, SFTConfig, {"chat_template_path": "a.jinja"}, "Set `chat_template` under `data`"),
        ({}, SFTConfig, {"eos_token": "<|new|>"}, "Set `tokenizer.eos_token`"),
        (
            {"eval_size": 1},
            Seq2SeqTrainingArguments,
            {"predict_with_generate": True},
            "each answer as part of its prompt",
        ),
        ({"batch_tokens": 2048}, SFTConfig, {"auto_find_batch_size": True}, "lower `batch_tokens`"),
        ({"streaming": True}, SFTConfig, {"max_steps": 1, "accelerator_config": {"split_batches": True}}, "own share"),
    ],
)
def test_what_cannot_be_served_is_refused(make, llama2, keys, config, given, message):
    with pytest.raises(ConfigError, match=message):
        make(numbered(4), llama2, **keys).trainer_kwargs(tiny("llama"), arguments(config, **given))


def test_an_encoder_decoder_may_generate_and_takes_no_token_budget(make, t5):
    rows, args = (
        [{"prompt": word, "completion": "yes"} for word in "ab"],
        arguments(Seq2SeqTrainingArguments, predict_with_generate=True),
    )
    assert len(make(rows, t5, eval_size=1).trainer_kwargs(tiny_t5(t5), args)["eval_dataset"]) == 1
    with pytest.raises(ConfigError, match="batch_tokens"):
        make(rows, t5, batch_tokens=2048).trainer_kwargs(tiny_t5(t5), args)


@pytest.mark.parametrize(("packing", "shape"), [(False, (4, 4)), (True, (1, 16))])
def test_a_plain_loop_takes_a_token_budget_one_row_at_a_time(make, caplog, packing, shape):
    data = make(numbered(8), max_length=8, batch_tokens=16, packing=packing)
    assert [batch["input_ids"].shape for batch in data.train_dataloader(1)] == [shape] * 2
    assert ("one long sequence" in caplog.text) == packing
    with pytest.raises(ConfigError, match="batch size of 1"):
        data.train_dataloader(2)


@pytest.mark.parametrize(
    ("trainer", "keys"), [("orpo", {}), ("cpo", {}), ("CPO", {"loss_type": "simpo", "cpo_alpha": 0.0})]
)
def test_orpo_and_cpo_learn_the_preference(base_folder, trainer, keys):
    data = {"stage": "dpo", "chat_template": "chatml", "eval_datasets": ["rows.jsonl"]}
    training = {"max_steps": 5, "learning_rate": 1e-2, "logging_steps": 1, **keys}
    assert train(base_folder, [PAIR] * 2, data=data, training=training, trainer=trainer) == 0
    first, *_, last = (entry["rewards/margins"] for entry in log_of("out") if "loss" in entry)
    assert last > max(first, 0)


@pytest.mark.parametrize("config", [ORPOConfig, CPOConfig])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"streaming": True}, "no stream"),
        ({"eval_datasets": [[PAIR], [PAIR]]}, "merge_eval"),
        ({"datasets": [[PAIR | {"tools": TOOLS}]]}, "`tools`"),
    ],
)
def test_what_orpo_and_cpo_cannot_take_is_refused(make, llama2, config, keys, message):
    data = make(None, llama2, **{"datasets": [[PAIR]], "stage": "dpo", "chat_template": template("qwen2_5")} | keys)
    with pytest.raises(ConfigError, match=message):
        data.trainer_kwargs(tiny("llama"), arguments(config, max_steps=1))
