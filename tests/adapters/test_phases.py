"""The order of `phases` reaches the model, in every stock trainer."""

import json
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl
from torch.utils.data import RandomSampler
from transformers import LlamaForSequenceClassification, Trainer, TrainingArguments
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests.phased import KINDS_OF_DATA, PHASED, check_phases, math_in
from tests.processes import fork_two
from tests.samples import ROOT, arguments, saved, tiny_llama
from tests.stream.steps import hardware, steps_of
from tuning_data import ConfigError
from tuning_data.adapters.phase_order import OrderCheck
from tuning_data.store.disk import CannotWrite

KINDS = Trainer, TrainingArguments


def ids_of(steps):
    return [row[0] for row in chain.from_iterable(steps)]


@pytest.mark.parametrize("kind", KINDS_OF_DATA)
def test_a_trainer_sees_the_phases_in_order_also_after_a_resume(make, llama2, kind, caplog):
    def trained(kinds, layout, resume=None):
        data = make(tokenizer=llama2, **PHASED, **KINDS_OF_DATA[kind])
        return steps_of(kinds, data, tiny_llama(llama2), resume, **hardware(*layout), max_steps=30, save_steps=19)

    steps = trained((trl.SFTTrainer, trl.SFTConfig), (2, 4, 2))
    check_phases(ids := ids_of(steps))
    assert math_in(ids[200:]) == {"streamed": pytest.approx(30, abs=5), "saved and streamed": 30}.get(kind, 4)
    assert ("train_sampling_strategy='sequential'" in caplog.text) == ("streamed" not in kind)
    assert trained(KINDS, (0, 4, 2), "out/checkpoint-19") == steps[19:]


@pytest.mark.parametrize("kind", KINDS_OF_DATA)
def test_a_run_that_is_too_short_for_its_phases_is_told(make, llama2, kind, caplog):
    words = "before the last" if "streamed" in kind else "end at about the steps 10, 13"
    for steps in (11 if "streamed" in kind else 13, 10):
        assert words not in caplog.text
        data = make(tokenizer=llama2, **PHASED, **KINDS_OF_DATA[kind])
        steps_of(KINDS, data, tiny_llama(llama2), **hardware(2, 8, 2), max_steps=steps, save_strategy="no")
    assert words in caplog.text


def test_indexed_phases_resume_only_with_steps_of_the_same_size(make, llama2, caplog):
    def trained(layout, resume=None, **options):
        return steps_of(
            KINDS, make(tokenizer=llama2, **PHASED), tiny_llama(llama2), resume, **hardware(*layout), **options
        )

    steps = trained((0, 8, 1))
    assert trained((0, 4, 2), "out/checkpoint-3") == steps[3:]
    with pytest.raises(ConfigError, match="took 25 steps and would now take 13"):
        trained((0, 16, 1), "out/checkpoint-3")
    assert trained((0, 16, 1), "out/checkpoint-3", ignore_data_skip=True)[0] == steps[0] + steps[1]
    assert "begin again from the first" in caplog.text


def test_an_endless_saved_stream_says_that_it_repeats(make, llama2, caplog):
    data = make(tokenizer=llama2, **PHASED, **KINDS_OF_DATA["saved and streamed"])
    ids = ids_of(steps_of(KINDS, data, tiny_llama(llama2), max_steps=7, per_device_train_batch_size=40))
    assert sorted(ids[160:200]) == sorted(ids[200:240]) == sorted(ids[240:]) and ids[200:240] != ids[240:]
    assert caplog.text.count("repeats that phase's 40 rows") == 1


@pytest.mark.parametrize("stop", ["first_exhausted", "all_exhausted", "all_exhausted_without_replacement"])
def test_an_endless_stream_keeps_to_the_last_weights_pass_after_pass(make, llama2, stop, caplog):
    data = make(tokenizer=llama2, **PHASED, streaming=True, stop=stop, buffer_size=30)
    ids = ids_of(steps_of(KINDS, data, tiny_llama(llama2), max_steps=10, per_device_train_batch_size=156))
    assert math_in(ids[200:]) == pytest.approx(4 * 110 - 46 if "without" in stop else 1020, abs=3)
    assert len(set(ids)) == 390 and caplog.text.count("repeats them from here on") == 1


def test_two_ranks_with_workers_see_the_phases_in_order(llama2):
    fork_two(ROOT / "tests/scripts/replicas.py", "phases", saved("tokenizer", llama2))
    ranks = [json.loads(Path(f"phases-{rank}.json").read_text()) for rank in range(2)]
    assert len(ranks[0]) == 2 * len(KINDS_OF_DATA)
    for name in ranks[0]:
        check_phases(ids_of(chain.from_iterable(zip(ranks[0][name], ranks[1][name]))))


def test_batches_by_tokens_keep_their_phases_and_are_not_served_by_length(make, llama2):
    rows = [{"input_ids": [10 + at] * (2 + at % 9)} for at in range(400)]
    sets = [{"name": "a", "path": rows[:200]}, {"name": "b", "path": rows[200:]}]
    phases = [{"size": 200, "weights": {"a": 1}}, {"weights": {"b": 1}}]
    data = make(tokenizer=llama2, datasets=sets, phases=phases, batch_tokens=40, max_length=10, packing=True)
    steps = steps_of(KINDS, data, tiny_llama(llama2), max_steps=-1, num_train_epochs=1, save_strategy="no")
    assert sorted(ids_of(steps)[:200]) == list(range(10, 210)) and len(ids_of(steps)) == 400
    widths = [len(step[0]) for step in steps[:20]]
    assert widths != sorted(widths, reverse=True)


def rewards(completions, **_):
    return [0.0] * len(completions)


@pytest.mark.parametrize(
    ("stage", "kind", "settings", "streaming"),
    [
        ("dpo", trl.DPOTrainer, trl.DPOConfig, False),
        ("dpo", ORPOTrainer, ORPOConfig, False),
        ("dpo", CPOTrainer, CPOConfig, False),
        ("kto", trl.KTOTrainer, trl.KTOConfig, False),
        ("kto", trl.KTOTrainer, trl.KTOConfig, True),
        ("rm", trl.RewardTrainer, trl.RewardConfig, False),
        ("prompt", trl.GRPOTrainer, trl.GRPOConfig, False),
        ("prompt", trl.RLOOTrainer, trl.RLOOConfig, True),
    ],
)
def test_the_trainers_of_other_stages_keep_the_order(make, smol, model_folder, stage, kind, settings, streaming):
    tokenizer = type(smol).from_pretrained(model_folder)
    sides = {} if stage == "prompt" else {"chosen": " yes", "rejected": " no"}
    sets = [{"name": word, "path": [{"prompt": f"{word} {at}", **sides} for at in range(30)]} for word in ("a", "the")]
    phases = [{"size": 12, "weights": {"a": 1}}, {"size": 12, "weights": {"the": 1}}]
    data = make(tokenizer=tokenizer, stage=stage, datasets=sets, phases=phases, streaming=streaming, track=True)
    model = tiny_llama(tokenizer, LlamaForSequenceClassification, num_labels=1) if stage == "rm" else model_folder
    more = {"num_generations": 2, "per_device_train_batch_size": 8} if stage == "prompt" else {}
    args = arguments(settings, **{"max_steps": 6, "per_device_train_batch_size": 4} | more)
    trainer, steps = kind(**data.trainer_kwargs(model, args), **({"reward_funcs": rewards} if more else {})), []

    def note(_, inputs, *__):
        if more:
            steps.append({row["prompt"].split()[0] for row in inputs})
        else:
            ids = inputs["input_ids" if "input_ids" in inputs else "chosen_input_ids"]
            steps.append({text.split()[0] for text in tokenizer.batch_decode(ids, skip_special_tokens=True)})
        return torch.zeros(())

    trainer.training_step = note
    trainer.train()
    assert steps == [{"a"}] * 3 + [{"the"}] * 3


def test_kto_without_a_cache_is_refused(make, llama2, monkeypatch):
    def full(*_):
        raise CannotWrite("No room.")

    monkeypatch.setattr("tuning_data.indexed.prepare.cached_text", full)
    rows = [{"prompt": "a", "chosen": " yes", "rejected": " no"}]
    data = make(rows, llama2, stage="kto", phases=[{"weights": {"rows": 1}}])
    with pytest.raises(ConfigError, match="`cache_dir` that can be written"):
        data.trainer_kwargs(tiny_llama(llama2), arguments(trl.KTOConfig))


@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_a_strategy_that_reorders_is_refused(make, llama2, strategy):
    with pytest.raises(ConfigError, match=f"{strategy}` would reorder the `phases`"):
        make(tokenizer=llama2, **PHASED).trainer_kwargs(tiny_llama(llama2), arguments(train_sampling_strategy=strategy))


def test_a_sampler_that_reorders_is_refused(make, llama2):
    class Shuffling(Trainer):
        def _get_train_sampler(self, dataset=None):
            return RandomSampler(dataset)

    trainer = Shuffling(**make(tokenizer=llama2, **PHASED).trainer_kwargs(tiny_llama(llama2), arguments()))
    with pytest.raises(ConfigError, match="RandomSampler would reorder the `phases`"):
        trainer.train()


def test_a_loader_that_hides_its_sampler_is_said_to_be_unchecked(caplog):
    OrderCheck([1]).on_train_begin(None, None, None, train_dataloader=SimpleNamespace())
    assert "is not checked" in caplog.text
