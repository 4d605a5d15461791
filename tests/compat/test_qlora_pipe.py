import json
from pathlib import Path

import pytest

from tests.compat.configs import axolotl, qlora_pipe
from tests.samples import write_jsonl
from tuning_data import ConfigError
from tuning_data.compat import load_recipe

QLORA_PIPE = """
model = 'm'
lora_rank = 8
epochs = 2
batch_size_tokens = 200
dataset_combination_mode = 'interleave'
dataset_interleave_stopping_strategy = 'all_exhausted'
[optimizer]
lr = 5e-5
[[datasets]]
dataset_type = 'axolotl'
dataset_path = 'inner.yml'
sequence_len = 100
eval_size = 0.2
sample_weight = 3
[[datasets]]
dataset_type = 'textfile'
dataset_path = '*.txt'
sequence_len = 10
num_repeats = 2
"""


def test_qlora_pipe(opened, smol):
    Path("inner.yml").write_text(json.dumps(axolotl(type="alpaca")))
    Path("book.txt").write_text("line\n" * 100)
    data = opened(QLORA_PIPE)
    instructions, book = data.report.datasets.values()
    assert (instructions.tokens / book.tokens, book.rows_read, len(data.eval_dataset)) == (
        pytest.approx(3, rel=0.05),
        1,
        2,
    )
    assert (data.config.batch_tokens, list(data.report.datasets)) == (200, ["dataset0", "dataset1"])
    text_alone = opened("[[datasets]]\ndataset_type = 'doclist'\ndataset_path = 'book.txt'\nsequence_len = 10\n")
    assert {(ids[0], len(ids)) for ids in text_alone.train_dataset["input_ids"][:-1]} == {(smol.bos_token_id, 10)}


def test_qlora_pipe_token_ids_and_keys_of_the_trainer(opened):
    path = write_jsonl("a.jsonl", [{"input_ids": [5] * length} for length in (3, 4, 9)])
    data = opened(
        {"datasets": [qlora_pipe("pretokenized", path, eval_size=1)], "group_by_length": True, "eval_steps": 7}
    )
    assert sorted(map(len, [*data.train_dataset["input_ids"], *data.eval_dataset["input_ids"]])) == [3, 4]
    expected = {"train_sampling_strategy": "group_by_length", "eval_steps": 7, "eval_strategy": "steps"}
    assert load_recipe("theirs.yaml").training.items() >= expected.items()


@pytest.mark.parametrize(
    ("top", "named"),
    [
        ({"rl": "dpo"}, "one stage, but these datasets are for dpo, pt"),
        ({"test_datasets": [{"path": "a"}]}, "test_datasets"),
    ],
)
def test_what_an_axolotl_file_within_qlora_pipe_cannot_hold(top, named):
    Path("inner.yml").write_text(json.dumps(axolotl(top=top)))
    with pytest.raises(ConfigError, match=named):
        load_recipe({"datasets": [qlora_pipe("axolotl", "inner.yml"), qlora_pipe("textfile", "a.txt")]})
