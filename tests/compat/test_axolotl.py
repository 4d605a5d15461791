import json
import shutil
from pathlib import Path

import pytest
from transformers import Trainer

from tests.compat.configs import END, axolotl, texts
from tests.processes import command, log_of
from tests.samples import arguments, chat, documents, reply, tiny_llama, trained, user, write_jsonl
from tuning_data import ConfigError, DataError
from tuning_data.compat import load_recipe


def test_axolotl_instructions(opened, smol):
    first, second, *_ = texts(
        smol, opened(axolotl(type="alpaca", top={"micro_batch_size": 2, "adapter": "lora", "lora_r": 4}))
    )
    opening = "Below is an instruction that describes a task"
    ending = ". Write a response that appropriately completes the request.\n\n### Instruction:\n"
    context = ", paired with an input that provides further context"
    assert first == f"{opening}{context}{ending}q0\n\n### Input:\nmore\n\n### Response:\na0{END}"
    assert second == f"{opening}{ending}q1\n\n### Response:\na1{END}"
    own = {
        "system_prompt": "{S}",
        "system_format": "[{system}]",
        "format": "{instruction}|{input}\n",
        "no_input_format": "{{{instruction}}}\n",
    }
    data = opened(axolotl(type=own, split="train[:2]"))
    assert texts(smol, data) == [f"[{{S}}]q0|more\na0{END}", f"[{{S}}]{{q1}}\na1{END}"]
    assert trained(smol, data.train_dataset[0]) == ["a0" + END]


def test_axolotl_other_types(opened, smol):
    mapping = {
        "message_property_mappings": {"role": "who", "content": "said"},
        "roles": {"user": ["me"], "assistant": ["it"]},
    }
    write_jsonl(
        "data/talk.jsonl",
        [{"log": [{"who": who, "said": text, "keep": text == "d"} for who, text in zip(["me", "it"] * 2, "abcd")]}],
    )
    cases = [
        (
            axolotl(
                "data/talk.jsonl", type="chat_template", field_messages="log", message_field_training="keep", **mapping
            ),
            ["d" + END],
        ),
        (
            axolotl(
                write_jsonl(
                    "s.jsonl", [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]
                ),
                type="sharegpt",
            ),
            ["b" + END],
        ),
        (axolotl("json", type="completion", field="output", data_files="data/alpaca.jsonl"), ["a0" + END]),
        (
            axolotl(
                write_jsonl("i.jsonl", [{"segments": [{"label": False, "text": "a"}, {"label": True, "text": " b"}]}]),
                type="input_output",
            ),
            [" b"],
        ),
        (
            axolotl(write_jsonl("p.jsonl", [{"input_ids": [1, 2], "attention_mask": [1, 1], "labels": [-100, 2]}])),
            [END],
        ),
        ({"pretraining_dataset": [{"path": "data/pairs.jsonl", "text_column": "chosen"}]}, ["yes" + END]),
    ]
    for keys, expected in cases:
        assert trained(smol, next(iter(opened(keys).train_dataset))) == expected


@pytest.mark.parametrize(
    ("rl", "kind", "expected"),
    [
        (
            "dpo",
            "chatml.intel",
            {
                "prompt": [{"role": "system", "content": "s"}, user("q")],
                "chosen": [reply("yes")],
                "rejected": [reply("no")],
            },
        ),
        (
            "ipo",
            "llama3.default",
            {
                "prompt": [{"role": "system", "content": "s"}, user("q")],
                "chosen": [reply("yes")],
                "rejected": [reply("no")],
            },
        ),
        (
            "dpo",
            {"field_prompt": "question", "prompt_format": "{system}:{prompt}", "chosen_format": " {chosen}"},
            {"prompt": "s:q", "chosen": " yes", "rejected": "no"},
        ),
        (
            "kto",
            {"field_prompt": "question", "field_completion": "chosen", "field_label": "ok"},
            {"prompt": "q", "completion": "yes", "label": True},
        ),
    ],
)
def test_axolotl_preferences(opened, rl, kind, expected):
    path = write_jsonl("p.jsonl", [{"question": "q", "system": "s", "chosen": "yes", "rejected": "no", "ok": True}])
    assert opened(axolotl(path, {"rl": rl}, type=kind)).train_dataset[0] == expected


def test_axolotl_reward_models_keep_their_prompt(opened, smol):
    path = write_jsonl("p.jsonl", [{"input": "q", "chosen": "yes", "rejected": "no"}])
    row = opened(axolotl(path, {"reward_model": True}, type="bradley_terry.chat_template")).train_dataset[0]
    assert row["chosen_ids"] == smol.apply_chat_template([user("q"), reply("yes")])["input_ids"]


def test_axolotl_keys_of_the_trainer(opened):
    opened(axolotl(top={"group_by_length": True, "eval_steps": 5, "bf16": "auto", "val_set_size": 0.2}))
    assert load_recipe("theirs.yaml").training == {
        "train_sampling_strategy": "group_by_length",
        "eval_steps": 5,
        "eval_strategy": "steps",
    }


def test_axolotl_merges_its_evaluation_sets_and_packs(opened, caplog):
    tests = [{"path": write_jsonl(f"{n}.jsonl", [{"input_ids": [n] * 30}, {"input_ids": [n] * 9}])} for n in (5, 6)]
    top = {"test_datasets": tests, "eval_sequence_len": 20, "sample_packing": True, "eot_tokens": [END]}
    data = opened(axolotl(top=top))
    assert sorted(ids for ids, _ in documents(data.eval_dataset)) == [[5] * 9, [6] * 9]
    assert len(data.train_dataset) == 1 and "best-fit" in caplog.text and "`eot_tokens` is not needed" in caplog.text


def test_axolotl_pretraining_data_may_be_a_path_alone(opened, smol):
    data = opened({"pretraining_dataset": write_jsonl("a.jsonl", [{"text": "a b"}])})
    assert (data.config.stage, [trained(smol, row) for row in data.train_dataset]) == ("pt", [["a b" + END]])


def test_axolotl_trains_every_role_when_all_are_listed(opened):
    path = write_jsonl("a.jsonl", [chat("a", "b")])
    row = opened(axolotl(path, type="chat_template", roles_to_train=["system", "human", "gpt"])).train_dataset[0]
    assert row["labels"] == row["input_ids"]


@pytest.mark.parametrize(
    ("rl", "row", "replies"),
    [
        (
            "dpo",
            {"chosen": chat("q", "yes")["messages"], "rejected": chat("q", "no")["messages"]},
            {"chosen": [reply("yes")], "rejected": [reply("no")]},
        ),
        (
            "kto",
            {"completion": chat("q", "no")["messages"], "label": False},
            {"completion": [reply("no")], "label": False},
        ),
    ],
)
def test_axolotl_replies_that_hold_their_prompt(opened, rl, row, replies):
    data = opened(axolotl(write_jsonl("a.jsonl", [row]), {"rl": rl}, type="llama3.argilla_chat"))
    assert data.train_dataset[0] == {"prompt": [user("q")], **replies}


OPENING, ENDING = "Below is an instruction that describes a task", "appropriately completes the request."
WITH_INPUT = f"{OPENING}, paired with an input that provides further context. Write a response that {ENDING}"
WITHOUT_INPUT = f"{OPENING}. Write a response that {ENDING}"


@pytest.mark.parametrize(
    ("style", "first", "second"),
    [
        ("chat", "SYSTEM: {}\nUSER: q0\nmore\nASSISTANT:", "SYSTEM: {}\nUSER: q1\nASSISTANT:"),
        (
            "phi",
            "<|system|>\n{}<|end|>\n<|user|>\nq0<|end|>more<|assistant|>",
            "<|system|>\n{}<|end|>\n<|user|>\nq1<|end|>\n<|assistant|>\n",
        ),
        (
            "chatml",
            "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nq0\nmore<|im_end|>\n<|im_start|>assistant\n",
            "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nq1<|im_end|>\n<|im_start|>assistant\n",
        ),
    ],
)
def test_alpaca_styles_have_their_layout_and_real_turn_tokens(opened, smol, style, first, second):
    rows = opened(axolotl(type=f"alpaca:{style}")).train_dataset
    for number, prompt in enumerate((first.format(WITH_INPUT), second.format(WITHOUT_INPUT))):
        assert rows[number]["input_ids"] == smol(f"{prompt}a{number}{END}")["input_ids"]
        assert trained(smol, rows[number]) == [f"a{number}{END}"]


def test_a_blank_input_that_pandas_wrote_is_no_input(opened, smol):
    path = write_jsonl("a.jsonl", [{"instruction": "q", "input": float("nan"), "output": "a"}])
    assert texts(smol, opened(axolotl(path, type="alpaca:chat"))) == [
        f"SYSTEM: {WITHOUT_INPUT}\nUSER: q\nASSISTANT:a{END}"
    ]


def test_jeopardy_is_alpaca_with_other_columns(opened, smol):
    data = opened(axolotl(write_jsonl("j.jsonl", [{"question": "q", "category": "c", "answer": "a"}]), type="jeopardy"))
    assert texts(smol, data) == [
        f"{WITH_INPUT}\n\n### Instruction:\nq\n\n### Input:\nc\n\n### Response:\nwhat is a{END}"
    ]


@pytest.mark.parametrize("streaming", [False, True])
def test_min_sample_len_counts_tokens_with_the_template(opened, smol, streaming):
    rows = [chat("q", "a" + " b" * words) for words in range(4)]
    lengths = [len(smol.apply_chat_template(row["messages"])["input_ids"]) for row in rows]
    top = {"min_sample_len": lengths[2], "streaming": streaming}
    data = opened(axolotl(write_jsonl("a.jsonl", rows), top, type="chat_template"))
    assert sorted(len(row["input_ids"]) for row in data.train_dataset) == lengths[2:]
    assert data.report.datasets["a"].dropped == {"shorter than min_length": 2}


def test_min_length_judges_documents_and_pairs_whole_and_errors_still_name_their_row(make):
    text = make([{"text": "a" + " a" * 8}, {"text": "b"}], min_length=5, max_length=8)
    assert [len(ids) for ids in text.train_dataset["input_ids"]] == [8, 2]
    pairs = [{"prompt": "q", "chosen": " a", "rejected": " b" * words} for words in (1, 9)]
    assert list(make(pairs, stage="dpo", min_length=5).train_dataset["rejected"]) == [" b" * 9]
    path = write_jsonl("a.jsonl", [{"input_ids": [5] * length} for length in (2, 9)])
    with pytest.raises(DataError, match="a.jsonl:2: the row has 9 tokens"):
        make(path, min_length=3, max_length=8, overflow="error").prepare()


SYSTEM = {"role": "system", "content": "secret"}
OWN_NAMES = {"field_messages": "log", "message_field_role": "who", "roles": {"system": ["boss"]}}


@pytest.mark.parametrize(
    ("row", "entry"),
    [
        ({"messages": [SYSTEM, user("q"), reply("a")]}, {}),
        ({"messages": json.dumps([SYSTEM, user("q"), reply("a")])}, {}),
        ({"system": "secret", **chat("q", "a")}, {}),
        (
            {"conversations": [{"from": who, "value": text} for who, text in zip(("system", "human", "gpt"), "sqa")]},
            {"message_property_mappings": {"role": "from", "content": "value"}},
        ),
        ({"log": [{"who": who, "content": text} for who, text in zip(("boss", "human", "gpt"), "sqa")]}, OWN_NAMES),
    ],
)
def test_drop_system_message(opened, smol, row, entry):
    data = opened(axolotl(write_jsonl("a.jsonl", [row]), type="chat_template", drop_system_message=True, **entry))
    assert texts(smol, data) == [smol.apply_chat_template([user("q"), reply("a")], tokenize=False)]


def test_drop_system_message_leaves_a_prompt_that_is_text(opened):
    path = write_jsonl("a.jsonl", [{"messages": "q", "chosen": "yes", "rejected": "no"}])
    data = opened(axolotl(path, {"rl": "dpo"}, type="chat_template.default", drop_system_message=True))
    assert data.train_dataset[0]["prompt"] == [user("q")]


def test_pretraining_data_of_the_type_completion(opened, smol):
    data = opened({"pretraining_dataset": [{"path": "data/pairs.jsonl", "type": "completion", "field": "rejected"}]})
    assert (data.config.stage, [trained(smol, row) for row in data.train_dataset]) == ("pt", [["no" + END]])


@pytest.mark.parametrize(
    ("top", "expected"),
    [
        ({"evals_per_epoch": 4, "num_epochs": 2}, {"eval_strategy": "steps", "eval_steps": 0.125}),
        ({"evals_per_epoch": 1}, {"eval_strategy": "epoch", "num_train_epochs": 1}),
        ({"evals_per_epoch": 4, "eval_steps": 7}, {"eval_strategy": "steps", "eval_steps": 7}),
        ({"evals_per_epoch": 4, "val_set_size": 0}, {"eval_strategy": None, "eval_steps": None}),
        ({"saves_per_epoch": 2}, {"save_strategy": "steps", "save_steps": 0.5}),
        ({"saves_per_epoch": 2, "save_strategy": "no"}, {"save_strategy": "no", "save_steps": None}),
    ],
)
def test_evaluations_and_saves_per_epoch(top, expected):
    training = load_recipe(axolotl(top={"val_set_size": 2} | top)).training
    assert {key: training.get(key) for key in expected} == expected


def test_a_run_evaluates_and_saves_as_often_as_asked_with_the_tokenizer_that_is_named(model_folder, smol):
    Path("weights").mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path(model_folder, name), "weights")
    top = {"base_model": "weights", "tokenizer_config": model_folder, "attn_implementation": "eager"}
    top |= {"val_set_size": 2, "micro_batch_size": 2, "num_epochs": 2, "evals_per_epoch": 2, "saves_per_epoch": 1}
    Path("theirs.yaml").write_text(json.dumps(axolotl(top=top | {"report_to": "none"}, type="alpaca:chat")))
    assert command("train", "theirs.yaml") == 0
    assert sorted({entry["step"] for entry in log_of("out") if "eval_loss" in entry}) == [2, 4, 6, 8]
    assert sorted(folder.name for folder in Path("out").glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-8"]


def test_eval_sequence_len_says_that_held_out_rows_keep_the_training_length(opened, caplog):
    data = opened(axolotl(top={"val_set_size": 2, "eval_sequence_len": 8}, type="alpaca"))
    assert len(data.eval_dataset) == 2 and all(len(ids) > 8 for ids in data.eval_dataset["input_ids"])
    assert "`eval_sequence_len` has an effect on `test_datasets` only" in caplog.text


def two_datasets(**top):
    paths = [write_jsonl(f"{n}.jsonl", [{"input_ids": [n, each]} for each in range(5, 9)]) for n in (7, 6)]
    return {"base_model": "m", "datasets": [{"path": path} for path in paths], **top}


def test_unshuffled_datasets_keep_their_order_and_a_curriculum_trains_in_it(opened, smol, caplog):
    in_order = [[n, each] for n in (7, 6) for each in range(5, 9)]
    assert list(opened(two_datasets(shuffle_merged_datasets=False)).train_dataset["input_ids"]) == in_order
    assert "`shuffle_merged_datasets: false` the trainer still draws rows at random" in caplog.text
    data = opened(two_datasets(shuffle_merged_datasets=False, curriculum_sampling=True))
    args = arguments(**load_recipe("theirs.yaml").training)
    loader = Trainer(**data.trainer_kwargs(tiny_llama(smol), args)).get_train_dataloader()
    assert [ids for batch in loader for ids in batch["input_ids"].tolist()] == in_order


def test_an_order_that_cannot_be_kept_is_named(caplog):
    load_recipe(two_datasets(shuffle_merged_datasets=False, streaming=True))
    assert "`shuffle_merged_datasets: false` has no effect" in caplog.text
    for top in ({}, {"shuffle_merged_datasets": False, "sample_packing": True}):
        with pytest.raises(ConfigError, match="`curriculum_sampling` is not supported"):
            load_recipe(two_datasets(curriculum_sampling=True, **top))


def test_grpo_takes_its_section_of_trl_arguments(caplog):
    recipe = load_recipe(
        axolotl(top={"rl": "gdpo", "trl": {"beta": 0.01, "num_generatoins": 4, "reward_funcs": ["f"]}})
    )
    assert recipe.training == {"multi_objective_aggregation": "normalize_then_sum", "beta": 0.01}
    assert "Did you mean 'num_generations'" in caplog.text and "equivalent: trl.reward_funcs" in caplog.text
