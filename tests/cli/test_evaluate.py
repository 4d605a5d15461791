"""`tuning-data evaluate`, and the figures that `train` ends with, against figures worked out a row at a time."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, LlamaForSequenceClassification

from tests.processes import SCRIPTS, command, fork_two, train
from tests.samples import ROOT, chats, saved, sentences, tiny, tiny_llama, tiny_t5, write_jsonl
from tuning_data.adapters.evaluation import rank_batches

TEXTS = [{"text": text} for text in sentences(23, low=2, high=60)]
EXCHANGES = [
    {"prompt": text, "completion": f" {other}"} for text, other in zip(sentences(13), sentences(13, 1, high=30))
]
PAIRS = [
    {"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"}
    for prompt, good, bad in zip(sentences(21), sentences(21, 1), sentences(21, 2))
]
LORA = {"use_peft": True, "lora_target_modules": "all-linear"}


@pytest.fixture
def evaluate(capsys):
    """The figures that the command prints, for a recipe of these parts."""

    def evaluate(model, *words, rows=None, data=None, batch_size=8, **sections):
        sets = {"eval_datasets": [write_jsonl("held.jsonl", rows)]} if rows else {}
        training = {"per_device_eval_batch_size": batch_size, "use_cpu": True} | sections.pop("training", {})
        recipe = {"model": model, "data": {"cache_dir": "cache", **sets, **(data or {})}, "training": training}
        Path("evaluate.json").write_text(json.dumps(recipe | sections))
        capsys.readouterr()
        assert command("evaluate", "evaluate.json", *words, "--json") == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


@torch.no_grad()
def by_tokens(model, rows, shift=1):
    counts = [sum(label != -100 for label in row["labels"][shift:]) for row in rows]
    inputs = [{name: torch.tensor([row[name]]) for name in ("input_ids", "labels")} for row in rows]
    loss = sum(model(**each).loss.item() * count for each, count in zip(inputs, counts) if count) / sum(counts)
    return pytest.approx({"loss": loss, "perplexity": math.exp(loss), "tokens": sum(counts)}, rel=1e-5)


@torch.no_grad()
def log_probs(model, tokenizer, side):
    """Of each pair's reply, and how many tokens those have."""
    sums, tokens = [], 0
    for pair in PAIRS:
        ids = torch.tensor([[*tokenizer(pair["prompt"] + pair[side]).input_ids, tokenizer.eos_token_id]])
        labels, start = ids.clone(), len(tokenizer(pair["prompt"]).input_ids)
        labels[:, :start] = -100
        sums.append(-model(ids, labels=labels).loss * (ids.shape[1] - start))
        tokens += ids.shape[1] - start
    return torch.stack(sums), tokens


def by_rewards(model, reference, tokenizer):
    def preference(model):
        return log_probs(model, tokenizer, "chosen")[0] - log_probs(model, tokenizer, "rejected")[0]

    margins = preference(model) - (preference(reference) if reference else 0)
    chosen, tokens = log_probs(model, tokenizer, "chosen")
    figures = {"loss": -logsigmoid(0.1 * margins).mean().item(), "accuracy": (margins > 0).sum().item() / len(PAIRS)}
    assert 0 < figures["accuracy"] < 1
    more = {"pairs": len(PAIRS), "tokens": tokens, "perplexity": math.exp(-chosen.sum().item() / tokens)}
    return pytest.approx(figures | more, rel=1e-4)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("rows", [1, 7, 8, 24, 25])
@pytest.mark.parametrize(("batch_size", "replicas"), [(1, 1), (3, 1), (1, 3), (4, 2), (4, 3), (8, 5)])
def test_every_row_counts_once_and_all_replicas_take_the_same_steps(rows, batch_size, replicas):
    steps = [rank_batches(rows, batch_size, replica, replicas) for replica in range(replicas)]
    counted = [sum(weight for own in steps for batch, weight in own if row in batch) for row in range(rows)]
    assert counted == pytest.approx([1] * rows) and len({str([len(batch) for batch, _ in own]) for own in steps}) == 1


@pytest.mark.parametrize(
    ("batch_size", "data", "trainer"),
    [
        (1, {}, "sft"),
        (5, {}, "sft"),
        (5, {}, "trainer"),
        (2, {"packing": True}, "sft"),
        (3, {"packing": True}, "trainer"),
        (3, {"batch_tokens": 300}, "sft"),
        (2, {"packing": True, "share_prefixes": True}, "sft"),
        (2, {"share_prefixes": True}, "trainer"),
    ],
    ids=str,
)
def test_the_loss_is_over_all_trained_tokens(evaluate, make, llama2, base_folder, batch_size, data, trainer):
    wanted = by_tokens(load(base_folder), make(EXCHANGES, llama2).train_dataset)
    data = {"max_length": 256, **data}
    assert evaluate(base_folder, rows=EXCHANGES, data=data, batch_size=batch_size, trainer=trainer) == {"held": wanted}
    assert sorted(path.name for path in Path().iterdir()) == ["cache", "evaluate.json", "held.jsonl"]


@pytest.mark.parametrize("data", [{}, {"pack_documents": "best_fit"}, {"isolate_documents": False}], ids=str)
def test_documents_count_as_if_they_were_not_packed(evaluate, make, llama2, base_folder, data):
    keys = {"stage": "pt", "max_length": 48}
    wanted = by_tokens(load(base_folder), make(TEXTS, llama2, packing=False, **keys).train_dataset)
    assert evaluate(base_folder, rows=TEXTS, data=keys | data, batch_size=3) == {"held": wanted}


def test_an_encoder_decoder_model(evaluate, make, t5):
    folder = saved("t5", model := tiny_t5(t5), t5)
    wanted = by_tokens(model, make(EXCHANGES, t5).train_dataset, shift=0)
    assert evaluate(folder, rows=EXCHANGES, batch_size=5) == {"held": wanted}
    denoised = [
        evaluate(folder, rows=TEXTS, data={"stage": "ul2", "max_length": 48, "packing": packs}, batch_size=size)["held"]
        for size, packs in ((1, True), (6, False))
    ]
    assert denoised[0] == pytest.approx(denoised[1], rel=1e-5) and denoised[0]["tokens"] > 100


def test_a_reward_models_accuracy_is_over_all_pairs_of_each_set(evaluate, make, llama2):
    model = tiny_llama(llama2, LlamaForSequenceClassification, num_labels=1, pad_token_id=llama2.eos_token_id)
    sets, wanted = {"most": PAIRS[:20], "few": PAIRS[16:]}, {}
    for name, pairs in sets.items():
        chosen, rejected = (
            torch.cat(
                [model(torch.tensor([ids])).logits for ids in make(pairs, llama2, stage="rm").train_dataset[side]]
            )
            for side in ("chosen_ids", "rejected_ids")
        )
        loss, right = -logsigmoid(chosen - rejected).mean().item(), (chosen > rejected).sum().item()
        wanted[name] = pytest.approx({"loss": loss, "accuracy": right / len(pairs), "pairs": len(pairs)}, rel=1e-5)
    data = {"stage": "rm", "eval_datasets": [write_jsonl(f"{name}.jsonl", pairs) for name, pairs in sets.items()]}
    assert evaluate(saved("rm", model, llama2), data=data) == wanted

    still = {"learning_rate": 0.0, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "eval_most_accuracy"}
    assert train("rm", PAIRS, data=data, training=still | best) == 0
    results = json.loads(Path("out/eval_results.json").read_text())
    assert {name: {key: results[f"eval_{name}_{key}"] for key in wanted[name].expected} for name in sets} == wanted
    assert "eval_accuracy" not in results and "eval_few_margin" in results


@pytest.mark.parametrize("lora", [{}, LORA], ids=["whole", "adapter"])
@pytest.mark.parametrize("more", [{}, {"precompute_ref_log_probs": True}], ids=str)
def test_dpo_is_measured_against_the_model_that_it_started_from(evaluate, capsys, llama2, base_folder, lora, more):
    data = {"stage": "dpo", "eval_datasets": [write_jsonl("held.jsonl", PAIRS)]}
    training = {"learning_rate": 3e-3, "save_strategy": "steps", "save_steps": 2} | more
    assert train({"model_name_or_path": base_folder, **lora}, PAIRS[:9], data=data, training=training) == 0
    printed = capsys.readouterr().out.splitlines()[-1].split()
    model = PeftModel.from_pretrained(load(base_folder), "out") if lora else load("out")
    for name in ("out", "out/checkpoint-2"):
        figures = evaluate(name, data=data, training=more)
        assert figures == {"held": by_rewards(model, load(base_folder), llama2)}
    assert printed[:4] == ["held", f"{figures['held']['loss']:.4f}", f"{figures['held']['accuracy']:.4f}", "21"]


def test_dpo_that_went_on_with_an_adapter_is_measured_against_that(evaluate, llama2, base_folder):
    first = {"learning_rate": 1e-2, "output_dir": "first"}
    assert train({"model_name_or_path": base_folder, **LORA}, EXCHANGES, training=first) == 0
    assert train("first", PAIRS[:9], data={"stage": "dpo"}, training={"learning_rate": 3e-3}) == 0
    model, reference = (PeftModel.from_pretrained(load(base_folder), name) for name in ("out", "first"))
    assert evaluate("out", rows=PAIRS, data={"stage": "dpo"}) == {"held": by_rewards(model, reference, llama2)}
    shutil.move("first", "moved")
    assert "which is not there. Name the model" in command("evaluate", "evaluate.json")
    assert evaluate("out", "--reference", "moved", rows=PAIRS, data={"stage": "dpo"}) == {
        "held": by_rewards(model, reference, llama2)
    }


def test_the_record_of_a_reference_model(evaluate, capsys, llama2, base_folder):
    shutil.copytree(base_folder, "start")
    folder = saved("tuned", tiny("llama", initializer_range=0.2), llama2)
    assert evaluate(folder, rows=PAIRS, data={"stage": "dpo"}) == {"held": by_rewards(load(folder), None, llama2)}
    assert command("evaluate", "evaluate.json") == 0 and "--reference" in capsys.readouterr().err
    shutil.copy(ROOT / "tests/formats/v1/reference_model.json", folder)
    wanted = by_rewards(load(folder), load("start"), llama2)
    assert evaluate(folder, rows=PAIRS, data={"stage": "dpo"}) == {"held": wanted}
    for content, message in (("{", "Cannot read"), ('{"version": 2, "model": {}}', "from a later release")):
        Path(folder, "reference_model.json").write_text(content)
        assert message in command("evaluate", "evaluate.json")


@pytest.mark.parametrize("trainer", ["orpo", "cpo"])
def test_the_trainers_without_a_reference_model(evaluate, base_folder, trainer):
    data, training = (
        {"stage": "dpo"},
        {"eval_on_start": True, "eval_strategy": "epoch", "per_device_eval_batch_size": 1},
    )
    figures = evaluate(base_folder, rows=PAIRS, data=data, batch_size=4, trainer=trainer)["held"]
    assert (
        train(base_folder, PAIRS, data=data | {"eval_datasets": "held.jsonl"}, training=training, trainer=trainer) == 0
    )
    own = json.loads(Path("out/trainer_state.json").read_text())["log_history"][0]
    assert figures == pytest.approx({"loss": own["eval_loss"], "accuracy": own["eval_rewards/accuracies"], "pairs": 21})


def test_kto_gives_the_loss_of_good_and_of_bad_replies(evaluate, llama2, base_folder):
    (good, good_tokens), (bad, bad_tokens) = (
        log_probs(load(base_folder), llama2, side) for side in ("chosen", "rejected")
    )
    good, bad, tokens = -good.sum().item(), -bad.sum().item(), good_tokens + bad_tokens
    wanted = {"loss": (good + bad) / tokens, "perplexity": math.exp((good + bad) / tokens), "tokens": tokens}
    wanted |= {"good_loss": good / good_tokens, "bad_loss": bad / bad_tokens, "rows": 42}
    figures = evaluate(base_folder, rows=PAIRS, data={"stage": "kto"}, training={"dataloader_drop_last": True})
    assert figures == {"held": pytest.approx(wanted, rel=1e-5)}


@pytest.mark.parametrize(("trainer", "batch_size"), [("grpo", 1), ("grpo", 5), ("rloo", 8)])
def test_stage_prompt_gives_the_mean_reward_over_all_prompts(evaluate, base_folder, trainer, batch_size):
    Path("length_reward.py").write_text(
        "def length(prompts, **_):\n    return [float(len(prompt)) for prompt in prompts]\n"
    )
    sets = [write_jsonl(f"{count}.jsonl", [{"prompt": text} for text in sentences(count)]) for count in (2, 7)]
    keys = {"reward_functions": ["length"], "training": {"max_completion_length": 2, "num_generations": 2, "beta": 0.1}}
    data = {"stage": "prompt", "eval_datasets": sets}
    assert evaluate(
        base_folder, "--import", "length_reward.py", data=data, batch_size=batch_size, trainer=trainer, **keys
    ) == {
        str(count): {"reward": pytest.approx(sum(map(len, sentences(count))) / count), "prompts": count}
        for count in (2, 7)
    }


def test_a_model_ties_with_its_copy_under_mixed_precision(evaluate, base_folder):
    copy = shutil.copytree(base_folder, "copy")
    figures = evaluate(copy, "--reference", base_folder, rows=PAIRS, data={"stage": "dpo"}, training={"bf16": True})
    assert (figures["held"]["accuracy"], figures["held"]["loss"]) == (0, pytest.approx(math.log(2)))


def test_an_evaluation_set_with_a_higher_limit_or_another_template(evaluate, capsys, base_folder):
    rows = [pair | {"prompt": "the " * 40} for pair in PAIRS[:5]] + [pair | {"prompt": "a"} for pair in PAIRS[:3]]
    sets = [{"path": write_jsonl("held.jsonl", rows), "max_length": 512}]
    data = {"stage": "dpo", "max_length": 24, "eval_datasets": sets}
    assert train(base_folder, rows, data=data) == 0 and "drops 5 rows of 'held'" in capsys.readouterr().err
    figures = evaluate("out", data=data)
    assert figures == evaluate("out", data=data | {"datasets": ["rows.jsonl"]}) and figures["held"]["pairs"] == 8
    assert train(base_folder, PAIRS, data=data | {"max_length": 40, "overflow": "drop"}) == 0
    assert json.loads(Path("out/eval_results.json").read_text())["eval_pairs"] == 8
    sets[0] |= {"max_samples": 5, "chat_template": "{{ messages }}"}
    assert "None is left" in train(base_folder, rows, data=data)
    assert "renders 'held' with the training data's chat template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "stage", "training"),
    [
        ({}, "sft", {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps", "save_strategy": "best"}),
        ({"load_in_4bit": True}, "sft", {}),
        ({}, "kto", {"per_device_train_batch_size": 1}),
    ],
    ids=str,
)
def test_what_only_training_needs_is_not_asked_for(evaluate, base_folder, model, stage, training):
    keys = {"rows": PAIRS if stage == "kto" else EXCHANGES, "data": {"stage": stage}}
    figures = evaluate({"model_name_or_path": base_folder, **model}, **keys, training=training)["held"]
    assert figures["loss"] == pytest.approx(evaluate(base_folder, **keys)["held"]["loss"], rel=0.05 if model else 1e-6)


@pytest.mark.parametrize("metric", ["eval_rows_perplexity", "rows_los", "accuracy"])
def test_train_refuses_a_metric_that_its_trainer_does_not_measure(base_folder, metric):
    data, training = {"eval_size": 1, "eval_datasets": "rows.jsonl"}, {"eval_strategy": "epoch"}
    message = train(base_folder, EXCHANGES, data=data, training=training | {"metric_for_best_model": metric})
    assert "does not measure" in message and "eval_rows_2_loss" in message


def test_the_reference_follows_a_merge_and_not_another_run(evaluate, base_folder):
    model = {"model_name_or_path": base_folder, **LORA}
    assert train(model, PAIRS, data={"stage": "dpo"}, training={"learning_rate": 3e-3}) == 0
    assert command("merge", "out", "merged") == 0
    merged, adapter = (evaluate(name, rows=PAIRS, data={"stage": "dpo"})["held"] for name in ("merged", "out"))
    assert merged == pytest.approx(adapter, rel=1e-4)
    assert train(base_folder, EXCHANGES) == 0 and not Path("out/reference_model.json").exists()


@pytest.mark.parametrize("data", [{}, {"streaming": True}, {"tokenized_path": "saved"}], ids=str)
def test_train_ends_with_the_figures_that_evaluate_gives_for_its_adapter(evaluate, capsys, base_folder, data):
    data = data | {"eval_size": 5, "eval_datasets": [write_jsonl("other.jsonl", EXCHANGES[:3])]}
    assert (
        train({"model_name_or_path": base_folder, **LORA}, EXCHANGES, data=data, training={"learning_rate": 0.01}) == 0
    )
    printed = [line.split() for line in capsys.readouterr().out.splitlines()[-2:]]
    figures = evaluate("out", data=data | {"datasets": ["rows.jsonl"]}, batch_size=2)
    assert [[name, float(loss), int(tokens)] for name, loss, _, tokens in printed] == [
        [name, pytest.approx(own["loss"], abs=1e-4), own["tokens"]] for name, own in figures.items()
    ]
    assert list(figures) == ["rows", "other"]
    assert command("evaluate", "recipe.json", "--json") == 0
    output = capsys.readouterr()
    assert (
        json.loads(output.out)["other"] != pytest.approx(figures["other"], abs=1e-3) and "add --model out" in output.err
    )


def test_training_data_is_not_read_and_a_data_file_will_do(evaluate, capsys, base_folder):
    figures = evaluate(base_folder, rows=EXCHANGES, data={"datasets": ["gone.jsonl"]})
    assert command("evaluate", "held.jsonl", "data.cache_dir=cache", "--model", base_folder, "--json") == 0
    assert json.loads(capsys.readouterr().out) == figures


def test_no_mix_is_made_of_the_datasets_that_rows_are_held_out_of(evaluate, capsys, base_folder):
    sizes = {"a": (13, {"eval_size": 1}), "b": (3, {"eval_size": 1, "weight": 99}), "c": (2, {"weight": 1})}
    sets = [{"path": write_jsonl(f"{name}.jsonl", EXCHANGES[:rows]), **keys} for name, (rows, keys) in sizes.items()]
    assert list(evaluate(base_folder, data={"datasets": sets})) == ["a", "b"]
    assert command("evaluate", "evaluate.json") == 0 and "mix" not in capsys.readouterr().err


def test_do_train_false_evaluates_and_trains_nothing(capsys, make, llama2, base_folder):
    data = {"eval_datasets": [write_jsonl("held.jsonl", EXCHANGES)]}
    assert train({"model_name_or_path": base_folder, **LORA}, EXCHANGES, data=data, training={"do_train": False}) == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["all_results.json", "eval_results.json"]
    results = json.loads(Path("out/eval_results.json").read_text())
    wanted = by_tokens(load(base_folder), make(EXCHANGES, llama2).train_dataset)
    assert {name.removeprefix("eval_"): value for name, value in results.items()} == wanted
    assert f"{results['eval_loss']:.4f}" in capsys.readouterr().out
    assert train(base_folder, EXCHANGES, data=data) == 0
    trained = Path("out/eval_results.json").read_text()
    assert train(base_folder, EXCHANGES, data=data, training={"do_train": False}) == 0
    assert Path("out/eval_results.json").read_text() == trained and "add --model out" in capsys.readouterr().err
    assert "nothing to evaluate on" in train(base_folder, EXCHANGES, training={"do_train": False})
    assert "only `eval_datasets`" in train(base_folder, EXCHANGES, data=data | {"datasets": None})


def test_a_loss_that_is_no_number_is_null_in_json(evaluate, capsys, llama2):
    model = tiny("llama")
    model.lm_head.weight.data[5] = torch.nan
    assert evaluate(saved("broken", model, llama2), rows=EXCHANGES)["held"]["loss"] is None
    assert command("evaluate", "evaluate.json", "--reference", "any") == 0
    output = capsys.readouterr()
    assert "nan" in output.out and "--reference has no effect" in output.err


def test_joined_documents_of_a_saved_folder_are_said_to_depend_on_packing(base_folder, capsys):
    assert train(base_folder, TEXTS, data={"stage": "pt", "eval_size": 4, "tokenized_path": "saved"}) == 0
    assert "the metrics depend on packing" in capsys.readouterr().err


def test_two_processes_give_the_figures_of_one(evaluate, model_folder, base_folder):
    sets = [write_jsonl(f"{count}.jsonl", chats(count)) for count in (1, 13)]
    alone = evaluate(model_folder, data={"eval_datasets": sets, "packing": True, "max_length": 128}, batch_size=2)
    fork_two(SCRIPTS / "command_into_file.py", "evaluate", "evaluate.json", "--json")
    together = json.loads(Path("printed.txt").read_text())
    assert together == {name: pytest.approx(own, rel=1e-5) for name, own in alone.items()}

    data = {"stage": "dpo", "eval_datasets": [write_jsonl("held.jsonl", PAIRS)]}
    training = {"learning_rate": 3e-3, "per_device_train_batch_size": 2, "max_steps": 3}
    assert train(base_folder, PAIRS[:9], data=data, training=training | {"do_train": False}) == 0
    fork_two(ROOT / "tuning_data" / "__main__.py", "train", "recipe.json", "training.do_train=true")
    results = json.loads(Path("out/eval_results.json").read_text())
    alone = evaluate("out", data=data)["held"]
    assert results["eval_loss"] == pytest.approx(alone["loss"], rel=1e-5) and results["eval_pairs"] == 21
    assert 0 < results["eval_rewards/accuracies"] == alone["accuracy"] < 1


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_gpu_gives_the_figures_of_a_cpu(evaluate, base_folder, stage):
    keys = {"rows": PAIRS if stage == "dpo" else EXCHANGES, "data": {"stage": stage}}
    on_gpu = evaluate(base_folder, **keys, training={"use_cpu": False, "bf16": False})["held"]
    assert on_gpu == pytest.approx(evaluate(base_folder, **keys)["held"], rel=1e-3)
