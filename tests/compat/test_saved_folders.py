from pathlib import Path

import datasets
import pytest
import trl
from transformers import LlamaForSequenceClassification, Trainer

from tests.samples import arguments, documents, tiny_llama
from tuning_data import DataError

SFT = {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [-100, 6, 7], "images": None}
PACK = {"input_ids": [5, 6, 7, 8, 9, 2], "labels": [-100, 6, -100, -100, 9, -100]}
PACKED = [([5, 6], [-100, 6]), ([7, 8, 9], [-100, -100, 9])]


@pytest.mark.parametrize(
    ("splits", "row", "expected"),
    [
        (("train", "validation"), SFT, [([5, 6, 7], [-100, 6, 7])]),
        (("train_dataset", "eval_dataset"), SFT, [([5, 6, 7], [-100, 6, 7])]),
        ((), {"input_ids": [5] * 3000, "attention_mask": [1] * 3000}, [([5] * 3000, [5] * 3000)]),
        (("train",), PACK | {"attention_mask": [1] * 6, "position_ids": [0, 1, 0, 1, 2, 0]}, PACKED),
        (("train",), PACK | {"attention_mask": [1, 1, 2, 2, 2, 0]}, PACKED),
    ],
)
def test_their_saved_folders_open_whole_and_train(make, llama2, caplog, splits, row, expected):
    dataset = datasets.Dataset.from_list([row])
    (datasets.DatasetDict(dict.fromkeys(splits, dataset)) if splits else dataset).save_to_disk("theirs")
    before = {file: file.stat().st_mtime_ns for file in Path("theirs").rglob("*")}
    data = make(tokenized_path="theirs", tokenizer=llama2)
    assert sorted(documents(data.train_dataset)) == expected and len(data.train_dataset) == 1
    assert (data.eval_dataset is not None) == (len(splits) == 2) and "cannot be verified" in caplog.text
    assert Trainer(**data.trainer_kwargs(tiny_llama(llama2), arguments(max_steps=1))).train().training_loss > 0
    assert before == {file: file.stat().st_mtime_ns for file in Path("theirs").rglob("*")}


def test_their_pairs_train_a_reward_model(make, llama2):
    row = {
        f"{side}_{name}": ids
        for side, last in (("chosen", 7), ("rejected", 8))
        for name, ids in (("input_ids", [5, last]), ("attention_mask", [1, 1]))
    }
    datasets.DatasetDict(train=datasets.Dataset.from_list([row])).save_to_disk("theirs")
    data, model = (
        make(tokenized_path="theirs", tokenizer=llama2),
        tiny_llama(llama2, LlamaForSequenceClassification, num_labels=1),
    )
    assert data.train_dataset[0] == {"chosen_ids": [5, 7], "rejected_ids": [5, 8]}
    assert (
        trl.RewardTrainer(**data.trainer_kwargs(model, arguments(trl.RewardConfig, max_steps=1))).train().training_loss
        > 0
    )
    with pytest.raises(DataError, match="stage rm"):
        make(tokenized_path="theirs", stage="dpo").prepare()


def test_their_folder_takes_a_split_and_names_the_keys_that_it_does_not(make, caplog):
    rows = [{"input_ids": [n, 5], "labels": [n, 5], "attention_mask": [1, 1]} for n in range(10, 20)]
    datasets.Dataset.from_list(rows).save_to_disk("theirs")
    data = make(tokenized_path="theirs", eval_size=2, max_length=64)
    assert (len(data.train_dataset), len(data.eval_dataset)) == (8, 2)
    assert "whatever these say: max_length." in caplog.text


def test_their_folder_is_never_rebuilt(make):
    datasets.Dataset.from_list([SFT]).save_to_disk("theirs")
    with pytest.raises(DataError, match="another tool, and is never overwritten"):
        make("data/alpaca.jsonl", tokenized_path="theirs", rebuild=True).prepare()
