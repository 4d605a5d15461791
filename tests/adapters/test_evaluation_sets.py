"""Several evaluation sets in a stock trainer, and a recipe that has nothing else."""

import pytest
from transformers import LlamaForSequenceClassification, Trainer, TrainingArguments
from trl import RewardConfig, RewardTrainer, SFTConfig

from tests.processes import command
from tests.samples import arguments, chats, numbered, tiny, tiny_llama, write_jsonl
from tuning_data import ConfigError

BEST = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
BEST |= {"load_best_model_at_end": True}


def named(**sets):
    return [{"name": name, "path": rows} for name, rows in sets.items()]


@pytest.mark.parametrize(
    ("kind", "metric", "sets", "message"),
    [
        (SFTConfig, None, "ab", "eval_a_loss, eval_a_mean_token_accuracy, eval_b_loss.*merge_eval"),
        (SFTConfig, "eval_c_loss", "ab", "Choose from: eval_a_loss"),
        (TrainingArguments, "bleu", "ab", "Choose from: eval_a_loss, eval_b_loss"),
        (TrainingArguments, "a_loss", "a", "one evaluation set.*Choose from: eval_loss"),
    ],
)
def test_a_metric_that_will_not_be_there_is_refused_before_data_is_read(make, llama2, kind, metric, sets, message):
    data = make("gone.jsonl", llama2, eval_datasets=named(**dict.fromkeys(sets, "gone.jsonl")))
    with pytest.raises(ConfigError, match=message):
        data.trainer_kwargs(tiny("llama"), arguments(kind, **BEST, metric_for_best_model=metric))


@pytest.mark.parametrize(("metric", "keys"), [("eval_a_loss", {}), ("b_loss", {}), (None, {"merge_eval": True})])
def test_the_best_model_is_loaded(make, llama2, metric, keys):
    data = make(numbered(4), llama2, eval_datasets=named(a=numbered(2), b=numbered(3)), **keys)
    trainer = Trainer(**data.trainer_kwargs(tiny("llama"), arguments(**BEST, metric_for_best_model=metric)))
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-2")


def test_each_set_keeps_trls_own_metrics(make, llama2, caplog):
    pair = {"prompt": "the", "chosen": " river", "rejected": " stone"}
    sets = named(a=[pair], a_b=[pair | {"chosen": " stone", "rejected": " river"}])
    data, model = (
        make([pair], llama2, stage="rm", eval_datasets=sets),
        tiny_llama(llama2, LlamaForSequenceClassification, num_labels=1),
    )
    args = arguments(RewardConfig, **BEST, metric_for_best_model="accuracy")
    trainer = RewardTrainer(**data.trainer_kwargs(model, args))
    trainer.train()
    metrics = trainer.evaluate()
    assert {metrics["eval_a_accuracy"], metrics["eval_a_b_accuracy"]} == {0, 1}
    assert "last evaluation set alone" in caplog.text and "'eval_a_accuracy'" in caplog.text


def test_a_recipe_with_only_evaluation_sets(make, llama2, caplog):
    data = make(None, llama2, eval_datasets=[numbered(3)], streaming=True)
    assert "`streaming` has no effect without `datasets`" in caplog.text
    assert (data.train_dataset, len(data.eval_dataset), data.report.train_rows) == (None, 3, 0)
    assert Trainer(**data.trainer_kwargs(tiny("llama"), arguments())).evaluate()["eval_loss"] > 0
    with pytest.raises(ConfigError, match="only `eval_datasets`"):
        data.train_dataloader(1)


@pytest.mark.parametrize("name", ["prepare", "inspect"])
def test_the_other_commands_take_such_a_recipe(capsys, model_folder, name):
    write_jsonl("r.json", [{"eval_datasets": [write_jsonl("held.jsonl", chats(3))], "cache_dir": "cache"}])
    assert command(name, "r.json", "--model", model_folder) == 0
    assert "0 rows for training; 3 for evaluation." in capsys.readouterr().out
