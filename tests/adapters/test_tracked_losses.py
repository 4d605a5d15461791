"""`loss/<dataset>`, against the cross-entropy of logits that the tests make themselves."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations import integration_utils
from trl import SFTConfig, SFTTrainer

from tests.processes import SCRIPTS, fork_two
from tests.released.inputs import FORMATS
from tests.samples import WORDS, arguments, chat, saved, tiny, tiny_llama, tiny_t5, write_jsonl
from tests.tasks.test_images import ROW, processor, tiny_llava, vision  # noqa: F401 - two are fixtures
from tests.tracked import Witness, logged_losses, mean_losses, trace, two_files

ARGUMENTS = {Trainer: TrainingArguments, SFTTrainer: SFTConfig, Seq2SeqTrainer: Seq2SeqTrainingArguments}
STEPS = {"max_steps": 4, "logging_steps": 2, "per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}


@pytest.fixture
def build(make, llama2, small_shards):
    def build(kind=Trainer, model=None, keys=None, tokenizer=llama2, more=None, **options):
        keys = {"datasets": two_files(), "max_length": 16, "track": True} | (keys or {})
        args = arguments(ARGUMENTS[kind], **STEPS | {"learning_rate": 1e-2} | options)
        return kind(**make(tokenizer=tokenizer, **keys).trainer_kwargs(model or tiny("llama"), args) | (more or {}))

    return build


def assert_right(trainer, resume=None, tolerance=1e-5, **options):
    witness = Witness(trainer, **options)
    trainer.train(resume)
    logged = logged_losses(trainer.state.log_history)
    for step in {step + step % 2 for step in witness.inputs}:
        expected = witness.entry([step - 1, step])
        assert len(expected) == 2 and logged[step] == pytest.approx(expected, rel=tolerance)
    assert witness.inputs
    return witness


SHAPES = [
    {},
    {"packing": True, "tokenized_path": "saved"},
    {"stage": "pt", "bos_every_row": True, "overlap": 2, "streaming": True},
    {"stage": "pt", "pack_documents": "best_fit", "isolate_documents": False},
    {"packing": True, "batch_tokens": 48},
    {"batch_tokens": 48, "streaming": True, "tokenized_path": "saved"},
]


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
@pytest.mark.parametrize("keys", SHAPES, ids=str)
def test_each_shape_of_batch(build, kind, keys):
    witness = assert_right(build(kind, keys=keys | {"eval_size": 2}, eval_strategy="steps", eval_steps=1))
    assert [trace("out", step) for step in (1, 4)] == [witness.places(step) for step in (1, 4)]


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_shared_prefixes_that_cross_datasets(build, kind):
    """A tree sorts its sequences, and here the two datasets' rows have the same untrained start."""
    datasets = []
    for name, first in (("a", 100), ("b", 200)):
        replies = [[first + line] * (2 + line % 3) for line in range(1, 30)]
        rows = [{"input_ids": [5, 6, 7, *ids], "labels": [-100] * 3 + ids} for ids in replies]
        datasets.append(write_jsonl(f"shared/{name}.jsonl", rows))
    witness = assert_right(build(kind, keys={"datasets": datasets, "packing": True, "share_prefixes": True}))
    assert all(inputs["input_ids"][0].tolist().count(5) == 1 for inputs in witness.inputs[1])


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_lora_with_checkpointing_and_workers(build, kind):
    model = get_peft_model(tiny("llama"), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    options = {"activation_checkpointing": True, "dataloader_num_workers": 2, "dataloader_prefetch_factor": 4}
    witness = assert_right(build(kind, model, {"packing": True}, **options))
    assert trace("out", 3) == witness.places(3)


@pytest.mark.parametrize("streaming", [False, True])
def test_after_a_resume(build, streaming):
    build(keys={"streaming": streaming, "track": False}, max_steps=2, save_strategy="steps").train()
    assert list(assert_right(build(keys={"streaming": streaming}), "out/checkpoint-2").inputs) == [3, 4]


@pytest.mark.parametrize("is_encoder_decoder", [True, False])
def test_ul2(build, t5, is_encoder_decoder):
    keys = {"stage": "ul2", "max_length": 32, "ul2": {"denoisers": "t5"}, "encoder_decoder": is_encoder_decoder}
    kind, model = (Seq2SeqTrainer, tiny_t5(t5)) if is_encoder_decoder else (SFTTrainer, tiny_llama(t5))
    witness = assert_right(build(kind, model, keys, t5, max_steps=2, gradient_accumulation_steps=1))
    assert set(trace("out", 1)) >= set(witness.places(1)) != set()
    assert "«<extra_id_0>" in "".join(trace("out", 1, "--text"))


def test_weighted_by_tokens_they_give_the_trainers_own(build):
    trainer = build(SFTTrainer, keys={"packing": True}, logging_steps=1)
    witness = Witness(trainer)
    trainer.train()
    for entry in trainer.state.log_history[:4]:
        tokens = {name: len(own) for name, own in witness.losses[entry["step"]].items()}
        total = sum(entry[f"loss/{name}"] * count for name, count in tokens.items())
        assert total / sum(tokens.values()) == pytest.approx(entry["loss"], rel=1e-5)


def assert_each_step_is_its_rows(trainer):
    """With one row to a step, its dataset has the trainer's loss, and the other has no key."""
    trainer.train()
    names = [Path(trace("out", step)[0].partition(":")[0]).stem for step in (1, 2)]
    expected = [{f"loss/{name}": pytest.approx(entry["loss"])} for name, entry in zip(names, trainer.state.log_history)]
    assert list(logged_losses(trainer.state.log_history).values()) == expected and sorted(names) == ["a", "b"]


ONE_ROW = {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}


def test_an_encoder_decoder(build, t5):
    datasets = [write_jsonl(f"pairs/{name}.jsonl", [chat("In German?", f"Es ist {name}.")]) for name in "ab"]
    assert_each_step_is_its_rows(build(Seq2SeqTrainer, tiny_t5(t5), {"datasets": datasets}, t5, **ONE_ROW))
    assert trace("out", 1, "--text")[1::3] in (["In German?</s>", f"«Es ist {name}.</s>»"] for name in "ab")


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_images(vision, processor, kind):  # noqa: F811
    data = vision(datasets=[write_jsonl("a.jsonl", [ROW]), write_jsonl("b.jsonl", [chat("Who?", "No.")])], track=True)
    assert_each_step_is_its_rows(
        kind(**data.trainer_kwargs(tiny_llava(processor), arguments(ARGUMENTS[kind], **ONE_ROW)))
    )


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_label_smoothing(build, kind, monkeypatch):
    monkeypatch.setattr("tuning_data.adapters.tracking.token_losses._LOGITS_AT_ONCE", {"cpu": 2000})
    trainer = build(kind, tiny("llama", initializer_range=0.3), label_smoothing_factor=0.2)
    assert_right(trainer, loss=torch.nn.CrossEntropyLoss(reduction="none", label_smoothing=0.2))


def test_dft(build):
    def loss(logits, labels):
        plain = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return plain * (-plain).exp()

    assert_right(build(SFTTrainer, loss_type="dft"), loss=loss)


def test_a_compiled_loss(build):
    model = tiny("llama")
    model.loss_function = torch.compile(model.loss_function, backend="aot_eager", dynamic=True)
    assert_right(build(model=model, max_steps=2))


def test_a_routers_loss_is_left_out_and_said(build, caplog):
    model = tiny("mixtral", output_router_logits=True, router_aux_loss_coef=1.0, num_local_experts=2)
    assert_right(build(model=model))
    assert caplog.text.count("auxiliary loss") == 1


def squared_logits(logits, **_):
    return logits.square().mean()


def with_own_loss():
    model = tiny("llama")
    model.loss_function = squared_logits
    return model


def all_ids_reversed(rows):
    ids = torch.tensor([row["input_ids"][:3].tolist() for row in reversed(rows)])
    return {"input_ids": ids, "labels": ids}


UNSPLITTABLE = {
    "`compute_loss_func`": lambda: {"more": {"compute_loss_func": lambda output, *_, **__: output.logits.mean()}},
    "keeps neither logits nor a loss for each token": lambda: {"model": with_own_loss()},
    "a collator or trainer of your own": lambda: {"more": {"data_collator": all_ids_reversed}},
    "trained on other tokens": lambda: {
        "model": get_peft_model(tiny("llama"), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        "keys": {"datasets": [write_jsonl("c.jsonl", [{"input_ids": [101] * 3, "labels": [101] * 3}] * 9)]},
    },
}


@pytest.mark.parametrize("reason", UNSPLITTABLE)
def test_what_cannot_be_split_is_said_once_and_still_traced(build, caplog, reason):
    trainer = build(**UNSPLITTABLE[reason]())
    trainer.train()
    assert logged_losses(trainer.state.log_history) == {2: {}, 4: {}} and caplog.text.count(reason) == 1
    assert len(trace("out", 1)) == 6


@pytest.mark.parametrize("stage", ["sft", "ul2"])
def test_a_collator_that_reorders_an_encoder_decoders_rows(build, t5, caplog, stage):
    texts = {name: [" ".join(words)] * 9 for name, words in (("a", WORDS[:12]), ("b", WORDS[12:]))}
    row = (lambda text: chat(text, text)) if stage == "sft" else (lambda text: {"text": text})
    datasets = [write_jsonl(f"texts/{name}.jsonl", map(row, own)) for name, own in texts.items()]
    keys = {
        "datasets": datasets,
        "stage": stage,
        "max_length": 32,
        **({"ul2": {"denoisers": "t5"}} if stage == "ul2" else {}),
    }
    for step, is_logged in ((1, True), (-1, False)):
        trainer = build(Seq2SeqTrainer, tiny_t5(t5), keys, t5, max_steps=2, per_device_train_batch_size=8)
        trainer.data_collator = lambda rows, ours=trainer.data_collator, step=step: ours(rows[::step])
        trainer.train()
        assert bool(logged_losses(trainer.state.log_history)[2]) == is_logged == ("other tokens" not in caplog.text)


def test_a_trainer_that_reorders_a_batchs_lines(build, caplog):
    trainer = build()
    usual = trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **more: usual(model, {k: v.flip(0) for k, v in inputs.items()}, **more)
    trainer.train()
    assert logged_losses(trainer.state.log_history) == {2: {}, 4: {}} and "changes the batch" in caplog.text


def test_a_second_pass_over_a_batch_is_said(build, caplog):
    trainer = build()
    usual = trainer.compute_loss
    trainer.compute_loss = lambda *given, **more: usual(*given, **more) + usual(*given, **more)
    trainer.train()
    assert len(logged_losses(trainer.state.log_history)[2]) == 2 and caplog.text.count("comes from the first pass") == 1


def test_an_entry_for_each_epoch_that_a_trainer_has_trimmed(build):
    trainer = build(max_steps=-1, num_train_epochs=1, logging_strategy="epoch")
    usual, witness = trainer.log, Witness(trainer)
    trainer.log = lambda logs, *more: usual({key: logs[key] for key in logs.keys() - {"learning_rate"}}, *more)
    trainer.train()
    assert logged_losses(trainer.state.log_history) == {12: pytest.approx(witness.entry(range(1, 13)), rel=1e-5)}


def test_sums_that_wait_for_a_late_entry(build, monkeypatch):
    monkeypatch.setattr("tuning_data.adapters.tracking.losses._WAITING_BATCHES", 3)
    assert_right(build())


def test_reporters_get_them(build, monkeypatch):
    entries = []

    class Reporter(TrainerCallback):
        def on_log(self, *_, logs, **__):
            entries.append(dict(logs))

    monkeypatch.setitem(integration_utils.INTEGRATION_TO_CALLBACK, "tensorboard", Reporter)
    trainer = build(report_to=["tensorboard"])
    trainer.train()
    assert [entry["loss/b"] for entry in entries[:2]] == [entry["loss/b"] for entry in trainer.state.log_history[:2]]


@pytest.mark.parametrize("keys", [{"packing": True, "tokenized_path": "saved"}, {"streaming": True}], ids=str)
def test_nothing_else_changes(build, keys):
    runs = []
    for track in (False, True):
        trainer = build(SFTTrainer, tiny("llama", attention_dropout=0.3), keys | {"track": track})
        witness = Witness(trainer, scores=False)
        trainer.train()
        names = [list(inputs) for inputs in witness.inputs[1]]
        runs.append((names, [entry.get("loss") for entry in trainer.state.log_history], trainer.model.state_dict()))
        assert not trainer.model._forward_hooks
    assert runs[0][:2] == runs[1][:2]
    torch.testing.assert_close(runs[0][2], runs[1][2], rtol=0, atol=0)


def test_a_callback_may_copy_and_run_the_model_and_look_at_the_loader(build):
    class Looker(TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            ids = torch.tensor([[101, 101, 101]])
            model(input_ids=ids, labels=ids)
            assert len(pickle.dumps(model._forward_hooks)) < 200
            copy.deepcopy(model._forward_hooks).popitem()[1](model, (), {}, None)

        def on_step_end(self, *_, train_dataloader, **__):
            assert next(iter(train_dataloader)).keys() == {"input_ids", "attention_mask", "labels"}
            pickle.dumps(train_dataloader.collate_fn)  # as spawned workers need

    trainer = build()
    trainer.add_callback(Looker)
    assert_right(trainer)


def test_where_it_has_no_effect_it_says_so_once(make, llama2, caplog):
    class WithOwnLoader(Trainer):
        def get_train_dataloader(self):
            return DataLoader(self.train_dataset, collate_fn=self.data_collator)

    data = make(datasets=two_files(), tokenizer=llama2, track=True)
    WithOwnLoader(**data.trainer_kwargs(tiny("llama"), arguments(max_steps=2))).train()
    assert caplog.text.count("do not come straight from") == 1 and "loop of your own" not in caplog.text
    batches = [next(iter(data.train_dataloader(2))) for _ in range(2)]
    assert caplog.text.count("no effect on a loop of your own") == 1 and len(batches[0]) == 3


@pytest.mark.parametrize("datasets", [1, 2])
def test_a_folder_of_version_1(make, smol, caplog, datasets):
    manifest = Path(shutil.copytree(FORMATS / "v1" / "tokenized", "old"), "tuning_data.json")
    content = json.loads(manifest.read_text())
    report = next(iter(content["report"]["datasets"].values()))
    content["report"]["datasets"] = {name: copy.deepcopy(report) for name in "ab"[:datasets]}
    manifest.write_text(json.dumps(content))
    trainer = Trainer(**make(tokenized_path="old", track=True).trainer_kwargs(tiny_llama(smol), arguments(**ONE_ROW)))
    trainer.train()
    entry = trainer.state.log_history[0]
    assert logged_losses([entry])[1] == ({"loss/a": pytest.approx(entry["loss"])} if datasets == 1 else {})
    assert caplog.text.count("version 1") == 1 and ("which dataset" in caplog.text) == (datasets == 2)
    with pytest.raises(AssertionError, match="of version 1 does not store"):
        trace("out", 1)
    title, *text = trace("out", 1, "--text")
    assert title.startswith("(unknown file and line)") and "«" in "".join(text)


def test_two_ranks_and_then_one(build, llama2):
    two_files()
    fork_two(SCRIPTS / "two_ranks_tracked.py", saved("tokenizer", llama2))
    ranks = [json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1)]
    for folder in ("indexed", "stream"):
        runs = [rank[folder] for rank in ranks]
        logging = runs if folder == "indexed" else runs[:1]
        for step in (2, 4):
            expected = mean_losses(run["losses"][str(each)] for run in runs for each in (step - 1, step))
            assert all(logged_losses(run["history"])[step] == pytest.approx(expected, rel=1e-5) for run in logging)
            assert trace(folder, step) == [place for run in runs for place in run["places"][str(step)]]

    before = trace("stream", 2)
    (file,) = Path("stream/_track").glob("*/rows-1-1")
    file.rename("elsewhere")
    with pytest.raises(AssertionError, match="lacks the rows that data-parallel rank 1 had at step 2"):
        trace("stream", 2)
    Path("elsewhere").rename(file)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tuning_data.read.shards.SHARD_BYTES", 2 << 20)  # as the ranks had it
        alone = build(SFTTrainer, keys={"streaming": True, "packing": True}, output_dir="stream")
        witness = assert_right(alone, "stream/checkpoint-2")
    assert [trace("stream", step) for step in (2, 3, 4)] == [before, witness.places(3), witness.places(4)]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"label_smoothing_factor": 0.1}, {"torch_compile": True}], ids=str)
@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_in_bf16_with_pinned_batches(build, kind, options):
    on_gpu = {"use_cpu": False, "bf16": True, "dataloader_pin_memory": True, "dataloader_num_workers": 1}
    loss = torch.nn.CrossEntropyLoss(reduction="none", label_smoothing=options.get("label_smoothing_factor", 0))
    assert_right(build(kind, **on_gpu, **options), tolerance=0.01, loss=loss)
