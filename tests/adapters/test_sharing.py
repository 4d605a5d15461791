"""With `share_prefixes`, stock trainers get the same loss and gradients from fewer tokens."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
import trl
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests.processes import SCRIPTS, fork_two
from tests.samples import answer, arguments, documents, reply, saved, sentence, sentences, template, tiny, user
from tests.traces import SYSTEM, distinct_prefixes, traces

SFT = {"chat_template": template("qwen3"), "max_length": 2048}
CHATML = {"chat_template": "chatml"}
WINDOW = {"sliding_window": 40}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "router_aux_loss_coef": 0.0}
FAMILIES = {
    "llama": {"num_key_value_heads": 1},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": EXPERTS,
    "mistral": WINDOW,
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 2.0, "attn_implementation": "eager", **WINDOW},
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"], **WINDOW},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "router_aux_loss_coef": 0.0, **WINDOW},
    "deepseek_v3": {"kv_lora_rank": 8, "q_lora_rank": 8},
    "phi3": {"bos_token_id": 1, "eos_token_id": 2},
    "olmo2": {},
    "granite": {},
    "gpt_neox": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def model_of(family="llama", **more):
    """Large weights make attention matter, so that a wrong key shows."""
    return tiny(family, initializer_range=0.2, **FAMILIES[family] | more)


def pairs(count):
    rng = random.Random(0)
    sides = ({side: [reply(sentence(rng, 2, 30))] for side in ("chosen", "rejected")} for _ in range(count))
    return [{"prompt": [SYSTEM, user(sentence(rng, 3, 60))], **own} for own in sides]


class FirstStep(TrainerCallback):
    """Trains for one step, and keeps its loss, its gradient and the tokens that each model computed."""

    def __init__(self, trainer):
        self.tokens, self.gradient = {}, None
        for name in ("model", "ref_model"):
            if (model := getattr(trainer, name, None)) is not None:
                model.get_input_embeddings().register_forward_hook(self._counter(self.tokens.setdefault(name, [])))
        trainer.add_callback(self)
        self.loss = trainer.train().training_loss
        self.log = trainer.state.log_history[0]

    def _counter(self, counts):
        return lambda module, inputs, output: counts.append(inputs[0].numel())

    def on_step_begin(self, *_, **__):
        for counts in self.tokens.values():
            counts.clear()  # of the trial

    def on_pre_optimizer_step(self, *_, model, **__):
        self.gradient = torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])

    def assert_same_as(self, plain):
        assert self.loss == pytest.approx(plain.loss, rel=1e-5, abs=1e-6)
        assert (self.gradient - plain.gradient).norm() < 1e-4 * plain.gradient.norm()


def one_step(kind=TrainingArguments, **options):
    usual = {
        "max_steps": 1,
        "logging_steps": 1,
        "per_device_train_batch_size": 64,
        "max_grad_norm": 0,
        "activation_checkpointing": False,
    }
    return arguments(kind, **usual | options)


@pytest.fixture
def sft_step(make, llama2):
    def sft_step(model, shares, data=None, trainer=Trainer, options=None, rows=None, **more):
        module = make(rows or traces(3), llama2, **SFT | (data or {}), share_prefixes=shares)
        args = one_step(trl.SFTConfig if trainer is trl.SFTTrainer else TrainingArguments, **options or {})
        torch.manual_seed(0)  # for an adapter's weights
        return FirstStep(trainer(**module.trainer_kwargs(model, args), **more))

    return sft_step


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_same_loss_and_gradients(sft_step, family):
    shared, plain = (sft_step(model_of(family), shares) for shares in (True, False))
    shared.assert_same_as(plain)
    assert sum(shared.tokens["model"]) < 0.6 * sum(plain.tokens["model"])


@pytest.mark.parametrize("packing", [True, False])
def test_each_distinct_prefix_is_computed_once(make, llama2, sft_step, packing):
    distinct = distinct_prefixes(documents(make(traces(3), llama2, **SFT).train_dataset))
    assert sft_step(model_of(), True, {"packing": packing}).tokens["model"] == [distinct]


@pytest.mark.parametrize("trainer", [Trainer, trl.SFTTrainer])
@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 64},
        {"activation_checkpointing": True},
        {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}},
        {"label_smoothing_factor": 0.1},
        {"dataloader_num_workers": 1},
    ],
    ids=lambda options: list(options)[-1],
)
def test_the_trainers_options_hold(sft_step, trainer, options):
    shared = sft_step(model_of("gemma3_text"), True, {"packing": True}, trainer, options)
    shared.assert_same_as(sft_step(model_of("gemma3_text"), False, None, trainer, options))


def test_lora_on_a_model_given_by_name(sft_step, llama2):
    name, lora = saved("model", model_of(), llama2), {"target_modules": "all-linear", "init_lora_weights": False}
    options = {"activation_checkpointing": True, "pad_to_multiple_of": 8}
    shared, plain = (
        sft_step(name, shares, None, trl.SFTTrainer, options, peft_config=LoraConfig(task_type="CAUSAL_LM", **lora))
        for shares in (True, False)
    )
    shared.assert_same_as(plain)


@pytest.mark.parametrize(
    "keys",
    [
        {"packing": True, "tokenized_path": "saved"},
        {"streaming": True},
        {"streaming": True, "tokenized_path": "saved"},
    ],
    ids=str,
)
def test_saved_and_streamed_rows(sft_step, keys):
    shared = sft_step(model_of(), True, keys, options={"per_device_train_batch_size": 3 if "streaming" in keys else 64})
    shared.assert_same_as(sft_step(model_of(), False))


def test_a_stream_resumes_with_the_same_steps(make, llama2):
    def losses(checkpoint=None):
        data = make(traces(8), llama2, streaming=True, buffer_size=7, packing=True, share_prefixes=True, **SFT)
        args = one_step(per_device_train_batch_size=1, max_steps=5, save_strategy="steps", save_steps=3)
        trainer = Trainer(**data.trainer_kwargs(model_of(), args))
        trainer.train(checkpoint)
        return [entry["loss"] for entry in trainer.state.log_history[3:5]]

    assert losses() == losses("out/checkpoint-3")


def test_a_model_that_the_trainer_will_move_reads_trees_without_our_callbacks(make, llama2, sft_step, monkeypatch):
    monkeypatch.setattr("tuning_data.adapters.sharing.callback.is_on_its_device", lambda *_: False)
    kwargs = make(traces(3), llama2, share_prefixes=True, **SFT).trainer_kwargs(model_of(), one_step())
    FirstStep(Trainer(**kwargs | {"callbacks": []})).assert_same_as(sft_step(model_of(), False))


def test_copies_of_a_row_each_count(sft_step):
    rows = traces(1) * 2 + traces(2)
    sft_step(model_of(), True, rows=rows).assert_same_as(sft_step(model_of(), False, rows=rows))


@pytest.mark.parametrize("keys", [{}, {"isolate_documents": False}, {"bos_every_row": True, "overlap": 9}], ids=str)
def test_pretraining(make, llama2, keys):
    rows = [{"text": text} for text in sentences(12, low=2, high=150)]
    modules = (make(rows, llama2, stage="pt", max_length=300, share_prefixes=on, **keys) for on in (True, False))
    shared, plain = (FirstStep(Trainer(**data.trainer_kwargs(model_of(), one_step()))) for data in modules)
    shared.assert_same_as(plain)


@pytest.mark.parametrize("trainer", [Trainer, trl.SFTTrainer])
def test_evaluation_and_its_metrics(make, llama2, trainer):
    def metrics(prediction):
        guesses, labels = prediction.predictions[:, :-1].argmax(-1), prediction.label_ids[:, 1:]
        return {"guesses": int(guesses[labels != -100].sum()), "labels": int(labels[labels != -100].sum())}

    def evaluated(shares):
        data = make(traces(1), llama2, eval_datasets=[traces(3)], share_prefixes=shares, **SFT)
        args = one_step(trl.SFTConfig, per_device_eval_batch_size=64)
        found = trainer(**data.trainer_kwargs(model_of(), args), compute_metrics=metrics).evaluate()
        return [found[f"eval_{name}"] for name in ("loss", "guesses", "labels")]

    assert evaluated(True) == pytest.approx(evaluated(False), rel=1e-6)


def pair_step(make, tokenizer, shares, name, family="llama", options=None, rows=None, **more):
    stage = {"Reward": "rm", "KTO": "kto"}.get(name, "dpo")
    data = make(rows or pairs(4), tokenizer, stage=stage, share_prefixes=shares, **CHATML)
    trainer, kind = (
        (ORPOTrainer, ORPOConfig) if name == "ORPO" else (getattr(trl, name + end) for end in ("Trainer", "Config"))
    )
    model = saved(family, model_of(family), tokenizer)
    loader = AutoModelForSequenceClassification if stage == "rm" else AutoModelForCausalLM
    torch.manual_seed(0)  # for the score's weights, and an adapter's
    model = loader.from_pretrained(model, **({"num_labels": 1} if stage == "rm" else {}))
    return FirstStep(trainer(**data.trainer_kwargs(model, one_step(kind, **options or {})), **more))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("DPO", "llama"),
        ("DPO", "gemma3_text"),
        ("DPO", "gpt2"),
        ("KTO", "qwen3"),
        ("ORPO", "llama"),
        ("Reward", "mistral"),
    ],
)
def test_pairs_share_their_prompt_in_the_reference_model_too(make, llama2, name, family):
    options = {"activation_checkpointing": family == "llama"}
    shared, plain = (pair_step(make, llama2, shares, name, family, options) for shares in (True, False))
    shared.assert_same_as(plain)
    figures = [key for key in plain.log if key.startswith(("entropy", "mean_token", "logps", "rewards", "margin"))]
    assert figures and [shared.log[key] for key in figures] == pytest.approx(
        [plain.log[key] for key in figures], abs=1e-3
    )
    assert ("ref_model" in shared.tokens) == (name in ("DPO", "KTO"))
    assert all(0 < sum(shared.tokens[model]) < 0.6 * sum(plain.tokens[model]) for model in plain.tokens)


@pytest.mark.parametrize("lora", [True, False])
def test_the_output_layer_scores_only_the_replies(make, llama2, monkeypatch, lora):
    scored, score = [], trl.trainer.utils._ChunkedLogProbFunction.apply
    monkeypatch.setattr(
        trl.trainer.utils._ChunkedLogProbFunction, "apply", lambda *given: scored.append(len(given[0])) or score(*given)
    )
    pair_step(make, llama2, True, "DPO", **({"peft_config": LoraConfig(task_type="CAUSAL_LM")} if lora else {}))
    replies = make(pairs(4), llama2, stage="dpo", **CHATML).report.datasets["rows"].trained_tokens
    assert scored == [pytest.approx(replies, abs=8)] * 2  # TRL also scores the line break after each of them


def test_a_reference_model_of_the_users_own(make, llama2):
    shared, plain = (pair_step(make, llama2, on, "DPO", ref_model=model_of("qwen2")) for on in (True, False))
    shared.assert_same_as(plain)
    assert shared.loss != pytest.approx(0.693, abs=0.01) and shared.tokens["ref_model"] == shared.tokens["model"]


def test_a_reward_model_with_margins(make, llama2):
    rows = [row | {"margin": at / 2} for at, row in enumerate(pairs(4))]
    shared, plain = (pair_step(make, llama2, on, "Reward", rows=rows) for on in (True, False))
    shared.assert_same_as(plain)
    assert sum(shared.tokens["model"]) < 0.6 * sum(plain.tokens["model"])


def test_batches_are_folded_only_while_the_trainer_is_at_work(make, llama2):
    def lines_of(action):
        seen.clear()
        action()
        return seen.copy()

    def own_call():
        for each in (model, reference):
            each(ids := torch.arange(10, 22).view(2, 6), attention_mask=torch.ones_like(ids), use_cache=False)

    model, reference, seen = model_of(), model_of("qwen2"), []
    for each in (model, reference):
        each.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(len(ids[0])))
    shared, plain = (
        make(pairs(6), llama2, stage="dpo", eval_size=2, share_prefixes=on, **CHATML) for on in (True, False)
    )
    args = one_step(trl.DPOConfig, per_device_eval_batch_size=1, eval_strategy="steps")
    trainer = trl.DPOTrainer(**shared.trainer_kwargs(model, args), ref_model=reference)
    assert lines_of(trainer.train) == [1] * 6 and lines_of(own_call) == [2, 2]
    assert lines_of(trainer.evaluate) == [2, 2, 1, 1] and lines_of(own_call) == [2, 2]

    args = one_step(trl.DPOConfig, precompute_ref_log_probs=True)
    assert lines_of(lambda: trl.DPOTrainer(**shared.trainer_kwargs(model, args), ref_model=reference))[-2:] == [1, 1]
    plain.trainer_kwargs(model, args)
    assert lines_of(own_call)[0] == 2


@pytest.mark.parametrize("precompute", [True, False])
def test_dpo_with_lora(make, llama2, precompute):
    lora = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "init_lora_weights": False}
    options = {"precompute_ref_log_probs": precompute}
    shared, plain = (
        pair_step(make, llama2, on, "DPO", options=options, peft_config=LoraConfig(**lora)) for on in (True, False)
    )
    assert shared.loss == pytest.approx(plain.loss, rel=1e-3)  # it is a difference of sums of hundreds
    assert (shared.gradient - plain.gradient).norm() < 1e-3 * plain.gradient.norm()


@pytest.mark.parametrize(("name", "family"), [("GRPO", "gpt2"), ("RLOO", "mistral")])
def test_trainers_that_generate_share_each_prompt_among_its_replies(make, llama2, name, family):
    def step(shares):
        data = make(
            [{"prompt": row["prompt"]} for row in pairs(2)], llama2, stage="prompt", share_prefixes=shares, **CHATML
        )
        options = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6, "beta": 0.1}
        model = AutoModelForCausalLM.from_pretrained(saved("model", model_of(family), llama2))
        kwargs = data.trainer_kwargs(model, one_step(getattr(trl, f"{name}Config"), **options))
        lengths = lambda completions, **_: [len(each[0]["content"]) for each in completions]  # noqa: E731
        return FirstStep(getattr(trl, f"{name}Trainer")(**kwargs, reward_funcs=lengths))

    shared, plain = step(True), step(False)
    assert (shared.gradient - plain.gradient).norm() < 1e-4 * plain.gradient.norm()
    assert all(shared.tokens[model][-1] < 0.4 * plain.tokens[model][-1] for model in ("model", "ref_model"))


def test_two_processes_take_the_step_of_one(llama2):
    saved("model", model_of(), llama2)
    fork_two(SCRIPTS / "two_ranks_sharing.py")
    errors = json.loads(Path("errors.json").read_text())
    assert len(errors) == 3 and all(0 < error < 1e-4 for error in errors.values()), errors


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_model_generates_throughout_and_is_saved_without_a_trace(make, llama2, stage):
    class Asks(TrainerCallback):
        def on_step_end(self, *_, model, processing_class, **__):
            answers.append(answer(model, processing_class, "the river"))

    def trained(shares):
        data = make(traces(2) if stage == "sft" else pairs(4), llama2, stage=stage, share_prefixes=shares, **SFT)
        name, model = stage.upper(), AutoModelForCausalLM.from_pretrained(saved("model", model_of(), llama2))
        args = one_step(getattr(trl, f"{name}Config"), max_steps=2, optim="sgd", learning_rate=0.01)
        trainer = getattr(trl, f"{name}Trainer")(**data.trainer_kwargs(model, args))
        trainer.add_callback(Asks)
        trainer.train()
        trainer.save_model(str(shares))
        answers.append(answer(copy.deepcopy(model), trainer.processing_class, "the river", use_cache=False))
        assert model.config._attn_implementation == "sdpa"
        return {file.name: file.read_bytes() for file in Path(str(shares)).iterdir()}

    answers = []
    shared, plain = trained(True), trained(False)
    assert answers[:3] == answers[3:] and all(answers) and shared.keys() == plain.keys()
    assert shared["config.json"] == plain["config.json"]
    assert not any(b"tuning_data_tree" in content or b"prefix_tree" in content for content in shared.values())


def test_an_interrupted_step_leaves_a_model_that_generates(make, llama2):
    def interrupt(*_):
        raise KeyboardInterrupt

    kwargs = make(traces(1), llama2, share_prefixes=True, **SFT).trainer_kwargs(model := model_of(), one_step())
    expected = answer(model, kwargs["processing_class"], "a")
    with model.model.layers[0].self_attn.q_proj.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        Trainer(**kwargs).train()
    assert answer(model, kwargs["processing_class"], "a") == expected


def test_calls_that_cannot_be_folded_go_through_unchanged(make, llama2, caplog):
    model, plain = model_of("gpt2").eval(), model_of("gpt2").eval()
    make(pairs(2), llama2, stage="dpo", share_prefixes=True, **CHATML).trainer_kwargs(model, one_step(trl.DPOConfig))
    ids, whole = torch.arange(10, 22).view(2, 6), torch.ones(2, 6, dtype=torch.long)
    gapped = whole.index_fill(1, torch.tensor([2]), 0)
    for more in ({}, {"attention_mask": gapped}, {"attention_mask": whole, "token_type_ids": whole}):
        assert model(ids, use_cache=False, **more).logits.equal(plain(ids, use_cache=False, **more).logits)
    assert "no effect on batches that have token_type_ids" in caplog.text
