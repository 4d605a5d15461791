"""A saved folder's README, whose code is run here as a user would run it."""

import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.samples import chats, numbered, reply, saved, sentences, template, tiny_t5, user
from tuning_data import DataModule, apply_tokenizer

PAIRS = [{"prompt": [user(text)], "chosen": [reply("river")], "rejected": [reply("stone")]} for text in sentences(9)]
QUICK = '"out", max_steps=1, use_cpu=True, bf16=False, logging_steps=1, disable_tqdm=True, save_strategy="no"'


def readme():
    return Path("saved/README.md").read_text()


def trainer_of_readme(more=""):
    (code,) = re.findall(r"```python\n(.*?)```", readme(), re.DOTALL)
    assert "import tuning_data" not in code
    names = {"your_reward_function": lambda completions, **_: [1.0] * len(completions)}
    exec(code.replace('"out"', QUICK + more), names)
    return names["trainer"]


@pytest.mark.parametrize(
    "keys", [{"stage": "pt"}, {"packing": True}, {"packing": True, "share_prefixes": True}, {}], ids=str
)
def test_stock_trl_gets_the_loss_of_the_documents_alone(make, base_folder, keys):
    rows = [{"input_ids": list(range(3 + first, 400)) * times} for first, times in ((0, 3), (9, 1), (200, 1))]
    data = make(rows, AutoTokenizer.from_pretrained(base_folder), tokenized_path="saved", **keys).prepare()
    model = AutoModelForCausalLM.from_pretrained(base_folder)
    documents = [torch.tensor([row["input_ids"]]) for row in rows]
    losses = [model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in documents]
    wanted = sum(losses) / sum(ids.shape[1] - 1 for ids in documents)
    assert trainer_of_readme().state.log_history[0]["loss"] == pytest.approx(wanted, rel=1e-5)
    assert base_folder in readme() and all(f"'{name}': " in readme() for name in data.train_dataset.column_names)
    assert ("pack of documents" in readme()) == bool(keys)


@pytest.mark.parametrize(("stage", "sets"), [("rm", 0), ("dpo", 1), ("kto", 2), ("prompt", 0)])
def test_the_other_stages_train_with_the_recipes_template(make, base_folder, stage, sets):
    keys = {"stage": stage, "chat_template": template("mistral"), "eval_datasets": [PAIRS] * sets, "max_length": 99}
    make(PAIRS, AutoTokenizer.from_pretrained(base_folder), tokenized_path="saved", **keys).prepare()
    trainer = trainer_of_readme(", max_completion_length=2" * (stage == "prompt"))
    assert trainer.state.global_step == 1 and trainer.processing_class.chat_template == template("mistral")
    assert len(trainer.eval_dataset or ()) == [0, 9, 2][sets]


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_the_tokens_that_the_recipe_added_are_added_again(base_folder, stage):
    data = {"stage": stage, "datasets": [PAIRS if stage == "dpo" else chats(3)], "chat_template": "chatml"}
    data |= {"tokenized_path": "saved", "cache_dir": "cache"}
    recipe = {"tokenizer": {"add_tokens": ["<|sea|>"], "eos_token": "<|im_end|>"}, "data": data}
    apply_tokenizer(recipe, tokenizer := AutoTokenizer.from_pretrained(base_folder))
    DataModule(recipe, tokenizer).prepare()
    own = trainer_of_readme().processing_class
    assert own.get_added_vocab() == tokenizer.get_added_vocab() and own.eos_token == "<|im_end|>"


def test_an_encoder_decoder_model_trains(make, t5):
    tokenizer = AutoTokenizer.from_pretrained(saved("t5", tiny_t5(t5), t5))
    make(chats(3), tokenizer, tokenized_path="saved").prepare()
    assert trainer_of_readme().state.global_step == 1


def test_rows_that_need_our_collator_say_so(make, t5):
    make(numbered(3), t5, stage="ul2", tokenized_path="saved").prepare()
    assert "UL2Collator" in readme() and "```python" not in readme()


def test_names_stay_text(make):
    make([{"prompt": "a", "```\n# x": 1}], stage="prompt", tokenized_path="saved").prepare()
    assert "'```\\n# x'\n" in readme() and "\n# x" not in readme()


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_rebuild_replaces_it_unless_it_was_edited(make, is_edited):
    make(numbered(3), tokenized_path="saved").prepare()
    Path("saved/README.md").write_text(readme() + "Mine." * is_edited)
    assert len(make(None, tokenized_path="saved").train_dataset) == 3
    make(numbered(4), tokenized_path="saved", rebuild=True).prepare()
    assert ("Mine." in readme(), "4 rows" in readme()) == (is_edited, not is_edited)


def test_a_damaged_manifest_cannot_vouch_for_it(make):
    make(numbered(3), tokenized_path="saved").prepare()
    Path("saved/README.md").write_text("Mine.")
    Path("saved/tuning_data.json").write_text("{")
    assert len(make(numbered(4), tokenized_path="saved", rebuild=True).train_dataset) == 4 and readme() == "Mine."
