import base64
import copy
import json
from pathlib import Path

import datasets
import pytest
import trl
from transformers import LlamaForSequenceClassification, Trainer

from tests.processes import command
from tests.samples import arguments, chat, documents, reply, template, tiny_llama, trained, user, write_jsonl
from tuning_data import ConfigError, DataError, DataModule, apply_tokenizer, register_handler
from tuning_data.compat import load_recipe

END = "<|im_end|>"
REGISTRY = {
    "plain": {"file_name": "alpaca.jsonl"},
    "narrow": {"file_name": "alpaca.jsonl", "columns": {"prompt": "instruction", "response": "output"}},
    "tagged": {
        "file_name": "talk.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "log"},
        "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"},
    },
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "question", "chosen": "chosen", "rejected": "rejected"},
    },
    "far": {"hf_hub_url": "set", "subset": "en", "split": "dev", "folder": "f", "num_samples": 5},
}


@pytest.fixture(autouse=True)
def files(in_own_folder, monkeypatch, tmp_path):
    monkeypatch.setattr("tuning_data.pipeline.default_cache_dir", lambda: tmp_path / "cache")
    write_jsonl(
        "data/alpaca.jsonl",
        [{"instruction": f"q{n}", "input": "more" * (n != 1), "output": f"a{n}"} for n in range(10)],
    )
    write_jsonl(
        "data/talk.jsonl",
        [{"log": [{"who": who, "said": text, "keep": text != "b"} for who, text in zip(["me", "it"] * 2, "abcd")]}],
    )
    write_jsonl("data/pairs.jsonl", [{"question": "q", "system": "s", "chosen": "yes", "rejected": "no"}])
    Path("data/dataset_info.json").write_text(json.dumps(REGISTRY))


@pytest.fixture
def opened(smol, capsys):
    """Their config opened as it is, after checking that `convert` prints a recipe that means the same."""

    def opened(keys):
        path = "theirs.toml" if isinstance(keys, str) else "theirs.yaml"
        Path(path).write_text(keys if isinstance(keys, str) else json.dumps(keys))
        assert command("convert", path) == 0
        Path("ours.yaml").write_text(capsys.readouterr().out)
        recipe = load_recipe(path)
        assert load_recipe("ours.yaml") == recipe
        arguments(trl.DPOConfig, **recipe.training)
        trl.ModelConfig(**{key: value for key, value in recipe.model.items() if key != "trust_remote_code"})
        return DataModule(path, smol)

    return opened


def texts(tokenizer, data):
    return [tokenizer.decode(ids) for ids in data.train_dataset["input_ids"]]


def test_llama_factory(opened, smol, caplog):
    keys = {
        "model_name_or_path": "m",
        "dataset": "plain, narrow,tagged",
        "template": "qwen",
        "max_samples": 1,
        "mask_history": True,
    }
    keys |= {"default_system": "sys", "lora_rank": 4, "warmup_ratio": 0.1, "plot_loss": True, "cutoff_len": 99}
    data = opened(keys)
    expected = [chat("q0\nmore", "a0"), chat("q0", "a0"), chat(*"abcd")]
    assert texts(smol, data) == [
        smol.apply_chat_template([{"role": "system", "content": "sys"}, *row["messages"]], tokenize=False)
        for row in expected
    ]
    assert trained(smol, data.train_dataset[2]) == ["d" + END]
    caplog.clear()
    recipe = load_recipe("theirs.yaml")
    assert (recipe.model["lora_r"], recipe.model["lora_alpha"], recipe.training, recipe.data.max_length) == (
        4,
        8,
        {"warmup_steps": 0.1},
        99,
    )
    assert caplog.text.count("template: qwen") == caplog.text.count("plot_loss") == 1


def test_llama_factory_mixes_splits_and_other_stages(opened, smol):
    data = opened(
        {
            "dataset": ["plain", "narrow"],
            "mix_strategy": "interleave_over",
            "interleave_probs": "0.75,0.25",
            "val_size": 4,
        }
    )
    assert len(data.eval_dataset) == 4 and data.report.datasets["plain"].share == pytest.approx(0.75)
    assert opened({"dataset": "pairs", "stage": "dpo", "cutoff_len": 64}).train_dataset[0] == {
        "prompt": [user("q")],
        "chosen": [reply("yes")],
        "rejected": [reply("no")],
    }
    assert texts(smol, opened({"dataset": "plain", "stage": "pt", "max_samples": 2})) == [f"q0\nmore{END}q1{END}"]


def test_llamatuner_and_registries(opened, make, smol):
    far = opened(REGISTRY).config.datasets[-1]
    assert (far.path, far.hub, far.subset, far.split, far.data_dir, far.num_samples) == (
        "set",
        "huggingface",
        "en",
        "dev",
        "f",
        5,
    )
    Path("data/dataset_info.json").rename("data/dataset_info.yaml")
    data = opened({"dataset": "plain", "dataset_dir": "data", "eval_dataset_size": 0.2})
    assert (data.config.max_length, len(data.eval_dataset)) == (1024, 2)
    assert (
        len(make(datasets=[{"path": "plain", "max_samples": 3}, "data/alpaca.jsonl"], dataset_dir="data").train_dataset)
        == 13
    )
    with pytest.raises(ConfigError, match="Did you mean 'plain'"):
        make("plian", dataset_dir="data")


def fms(*handlers, **entry):
    steps = [{"name": name, "arguments": {"remove_columns": "all", "fn_kwargs": keys}} for name, keys in handlers]
    return {"datasets": [{"name": "d", "data_paths": ["data/alpaca.jsonl"], "data_handlers": steps, **entry}]}


MASKING = "tokenize_and_apply_input_masking", {"input_column_name": "instruction", "output_column_name": "output"}


@pytest.mark.parametrize(
    ("keys", "text", "learnt"),
    [
        (fms(MASKING), "q0 a0", " a0"),
        (
            fms(
                ("tokenize_and_apply_instruction_masking", {"input_field_name": "input", "output_field_name": "output"})
            ),
            "more a0",
            " a0",
        ),
        (
            fms(
                (
                    "apply_custom_jinja_template",
                    {"formatted_text_column_name": "f", "template": "{{input}}/{{element['output']}}"},
                )
            ),
            "more/a0",
            "more/a0",
        ),
        (
            fms(("apply_custom_data_formatting_template", {"dataset_text_field": "f", "template": "{% {{output}}"})),
            "{% a0",
            "{% a0",
        ),
        (
            fms(
                ("rename_columns", {"column_mapping": {"output": "t"}}),
                ("retain_columns", {"columns": ["t"]}),
                ("add_tokenizer_eos_token", {"text_column_name": "t"}),
            ),
            "a0",
            "a0",
        ),
        (
            fms(
                ("skip_large_text", {"column_name": "input", "max_length": 0}),
                ("tokenize", {"text_column_name": "output"}),
                ("duplicate_columns", {"existing_column_name": "input_ids", "new_column_name": "labels"}),
                ("skip_samples_with_large_columns", {"column_name": "input_ids", "max_allowed_length": 50}),
            ),
            "a1",
            "a1",
        ),
        ({"training_data_path": "data/alpaca.jsonl"}, "more a0", " a0"),
        (
            {
                "training_data_path": "data/alpaca.jsonl",
                "data_formatter_template": "é{{input}}\\n#:{{output}}",
                "response_template": "\\n#:",
            },
            "émore\n#:a0",
            "a0",
        ),
    ],
)
def test_fms_handlers_and_flags(opened, smol, keys, text, learnt):
    data = opened(keys)
    assert (texts(smol, data)[0], trained(smol, data.train_dataset[0])) == (text + END, [learnt + END])


def test_fms_sampling_splits_and_templates(opened, smol):
    shares = [
        (0.7, {"train": 0.6, "validation": 0.2}),
        (0.2, {"train": 1}),
        (0.1, {"train": 0.5}),
        (None, {"validation": 0.3}),
    ]
    entries = [
        fms(MASKING, name=f"d{n}", sampling=weight, split=split)["datasets"][0]
        for n, (weight, split) in enumerate(shares)
    ]
    data = opened({"datasets": entries})
    assert len(data.eval_dataset) == 5 and [own.share for own in data.report.datasets.values()] == pytest.approx(
        [0.7, 0.2, 0.1], abs=0.02
    )
    source = template("llama3")
    Path("t.jinja").write_text(source)
    rows = fms(
        ("apply_tokenizer_chat_template", {"formatted_text_column_name": "f"}),
        data_paths=[write_jsonl("c.jsonl", [chat("a", "b")])],
    )
    ways = {
        "chat_template": source.replace("= messages", "= messages['messages']"),
        "chat_template_path": "t.jinja",
        "chat_template_base64": base64.b64encode(source.encode()).decode(),
    }
    for key, value in ways.items():
        assert (
            trained(smol, opened(rows | {"dataprocessor": {key: value}}).train_dataset[0])[0].strip() == "b<|eot_id|>"
        )


def axolotl(path="data/alpaca.jsonl", top=None, **entry):
    return {"base_model": "m", "datasets": [{"path": path, **entry}], **(top or {})}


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


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"dataset": "plain", "template": "x", "tool_format": "glm4"}, "tool_format"),
        ({"dataset": "missing", "template": "x"}, "no dataset 'missing'"),
        ({"a": {"om_hub_url": "x/y"}}, "om_hub_url"),
        ({"dataset": "plain", "template": "x", "train_on_prompt": True, "mask_history": True}, "mask_history"),
        ({"dataset": "plain", "dataset_dir": "nowhere"}, "no dataset_info.json"),
        ({"dataset": "plain", "dataset_dir": "REMOTE:not a name"}, "cannot fetch the registry"),
        ({"datasets": fms(sampling=1)["datasets"] + fms(name="e")["datasets"]}, "`sampling`.*every dataset"),
        ({"dataprocessor": {"chat_template": "a", "chat_template_path": "b"}, **fms()}, "one of the three ways"),
        ({"data_config_path": "d.yaml", "training_data_path": "a.jsonl"}, "training_data_path"),
        (axolotl(type={"format": "{instruction!r:>9}"}), "format specification"),
        ({"dataprocessor": {"type": "odm"}, **fms()}, "odm"),
        ({"dataprocessor": {"chat_template_base64": "abc"}, **fms()}, "chat_template_base64"),
        (fms(smapling=0.5), "smapling.*Did you mean 'sampling'"),
        (axolotl(type="gpteacher"), "gpteacher"),
        (axolotl(type="chat_template", train_on_eos="none"), "train_on_eos"),
        (axolotl(type={"format": "{instruction.__class__}"}), "may name only"),
        (axolotl(top={"rl": "ebft"}), "ebft"),
        (axolotl(top={"special_tokens": {"mask_token": "x"}}), "mask_token"),
        (axolotl(type="chat_template", roles_to_train=[]), "roles_to_train"),
        (axolotl(type="chat_template", roles={1: ["u"]}), "unknown role"),
    ],
)
def test_what_we_cannot_honour_is_named(keys, named):
    with pytest.raises(ConfigError, match=named):
        load_recipe(keys)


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


def test_llama_factory_keys_of_the_model_and_the_trainer(opened, caplog):
    keys = {"model_name_or_path": "m", "trust_remote_code": True, "finetuning_type": "freeze"}
    opened(keys | {"dataset": "pairs", "stage": "dpo", "pref_loss": "hinge"})
    recipe = load_recipe("theirs.yaml")
    assert recipe.model == {"model_name_or_path": "m", "trust_remote_code": True} and recipe.data.trust_remote_code
    assert recipe.training == {"loss_type": "hinge"} and "would train every layer" in caplog.text


def test_llama_factory_packs_and_may_evaluate_on_what_it_trains_on(opened):
    data = opened({"dataset": "plain", "eval_dataset": "plain", "template": "x", "neat_packing": True})
    assert len(data.train_dataset) == 1 and len(documents(data.train_dataset)) == 10
    assert list(data.report.eval_datasets) == ["plain_eval"]


def test_llama_factory_needs_no_registry_for_a_tokenized_path(opened, caplog):
    keys = {"dataset": "plain", "dataset_dir": "data", "tokenized_path": "saved"}
    rows = opened(keys).train_dataset.to_list()
    Path("data").rename("gone")
    assert opened(keys).train_dataset.to_list() == rows and "registry is not at hand" in caplog.text


BOTH_HUBS = {"hf_hub_url": "team/hf", "ms_hub_url": "team/ms"}


@pytest.mark.parametrize(
    ("registry", "prefers_modelscope", "expected"),
    [
        ("ONLINE", "", ("set", "huggingface", None)),
        ({"set": BOTH_HUBS}, "", ("team/hf", "huggingface", None)),
        ({"set": BOTH_HUBS}, "1", ("team/ms", "modelscope", None)),
        ({"set": {"ms_hub_url": "team/ms"}}, "", ("team/ms", "modelscope", None)),
        ({"set": {"cloud_file_name": "memory://bucket/rows"}}, "", ("memory://bucket/rows", None, "json")),
    ],
)
def test_where_a_registry_entry_is_read_from(monkeypatch, registry, prefers_modelscope, expected):
    monkeypatch.setenv("USE_MODELSCOPE_HUB", prefers_modelscope)
    (entry,) = load_recipe({"dataset": "set", "dataset_dir": registry}).data.datasets
    assert (entry.path, entry.hub, entry.file_type) == expected


def test_fms_flags_beside_a_data_config(opened, smol, caplog):
    copying = "duplicate_columns", {"existing_column_name": "output", "new_column_name": "body"}
    Path("d.yaml").write_text(json.dumps(fms(copying)))
    data = opened({"data_config_path": "d.yaml", "dataset_text_field": "body", "packing": True})
    assert sorted(smol.decode(labels) for _, labels in documents(data.train_dataset)) == [
        f"a{n}{END}" for n in range(10)
    ]
    assert len(data.train_dataset) == 1 and "best-fit" in caplog.text


@pytest.mark.parametrize(
    ("flags", "learnt"),
    [
        ({"dataset_text_field": "body"}, "c d"),
        ({"dataset_conversation_field": "log", "instruction_template": "user", "response_template": "assistant"}, "b"),
    ],
)
def test_fms_reads_validation_data_as_it_reads_training_data(opened, smol, flags, learnt):
    path = write_jsonl("a.jsonl", [{"log": chat("a", "b")["messages"], "body": "c d"}])
    data = opened({"training_data_path": path, "validation_data_path": path} | flags)
    assert trained(smol, data.train_dataset[0]) == trained(smol, data.eval_dataset[0]) == [learnt + END]


IMAGE_FIELDS = {"dataset_text_field": "log", "dataset_image_field": "photo"}


@pytest.mark.parametrize(
    "keys",
    [
        {"training_data_path": "a.jsonl", **IMAGE_FIELDS},
        fms(("prepare_multimodal_data_processor", {"fields_name": IMAGE_FIELDS, "processor_kwargs": {}})),
    ],
)
def test_fms_image_fields(opened, keys):
    (entry,) = opened(keys).config.datasets
    assert (entry.format, entry.columns) == ("messages", {"messages": "log", "images": "photo"})


def test_an_fms_handler_that_we_do_not_know_is_the_users_own(opened, smol, caplog):
    register_handler("shout")(lambda row, column: {"text": row[column].upper()})
    assert texts(smol, opened(fms(("shout", {"column": "output"}))))[0] == "A0" + END
    assert "`shout` is taken for a handler of your own" in caplog.text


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


def qlora_pipe(kind, path, **more):
    return {"dataset_type": kind, "dataset_path": path, "sequence_len": 5, **more}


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
    [({"rl": "dpo"}, "one stage, and these are for dpo, pt"), ({"test_datasets": [{"path": "a"}]}, "test_datasets")],
)
def test_what_an_axolotl_file_within_qlora_pipe_cannot_hold(top, named):
    Path("inner.yml").write_text(json.dumps(axolotl(top=top)))
    with pytest.raises(ConfigError, match=named):
        load_recipe({"datasets": [qlora_pipe("axolotl", "inner.yml"), qlora_pipe("textfile", "a.txt")]})


def test_their_folder_is_never_rebuilt(make):
    datasets.Dataset.from_list([SFT]).save_to_disk("theirs")
    with pytest.raises(DataError, match="another tool, and is never overwritten"):
        make("data/alpaca.jsonl", tokenized_path="theirs", rebuild=True).prepare()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            axolotl(top={"tokens": ["a"], "special_tokens": {"additional_special_tokens": ["b"], "eos_token": "c"}}),
            {"add_tokens": ["a", "b"], "eos_token": "c"},
        ),
        (axolotl(top={"tokenizer_config": "t", "special_tokens": {"unk_token": "u"}}), {"name_or_path": "t"}),
        (
            {
                "dataset": "plain",
                "template": "x",
                "add_tokens": "a, b",
                "add_special_tokens": "c",
                "resize_vocab": True,
            },
            {"add_tokens": ["a", "b", "c"]},
        ),
        (
            {"training_data_path": "a.jsonl", "add_special_tokens": "a b", "tokenizer_name_or_path": "t"},
            {"add_tokens": ["a", "b"], "name_or_path": "t"},
        ),
    ],
)
def test_their_tokens_become_the_tokenizer_section(keys, expected):
    assert load_recipe(keys).tokenizer.model_dump(exclude_defaults=True) == expected


def test_their_eos_is_checked_and_their_pad_token_is_not(smol):
    assert (
        len(DataModule(axolotl(type="alpaca", top={"special_tokens": {"pad_token": "<pad>"}}), smol).train_dataset)
        == 10
    )
    with pytest.raises(ConfigError, match="eos_token.*apply_tokenizer"):
        DataModule(axolotl(type="alpaca", top={"special_tokens": {"eos_token": "<|end|>"}}), smol)


@pytest.mark.parametrize(
    "keys",
    [
        {"dataset": "pairs", "stage": "rm", "template": "chatml"},
        axolotl("data/pairs.jsonl", {"rl": "dpo"}, type="chatml.intel"),
        axolotl("chat.jsonl", {"chat_template": "chatml"}, type="chat_template"),
    ],
)
def test_their_chatml_serves_a_base_model_and_yields_to_a_models_own(keys, llama2, smol):
    write_jsonl("chat.jsonl", [chat("q", "yes")])
    base, args = copy.deepcopy(llama2), trl.DPOConfig if "rl" in keys else trl.SFTConfig
    apply_tokenizer(keys, base)
    for tokenizer, is_chatml in ((base, True), (smol, False)):
        served = DataModule(keys, tokenizer).trainer_kwargs(tiny_llama(tokenizer), arguments(args))["processing_class"]
        text = served.apply_chat_template([user("q")], tokenize=False)
        assert END in served.get_added_vocab() and (text == f"<|im_start|>user\nq{END}\n") == is_chatml


SIMPO = {"loss_type": "simpo", "simpo_gamma": 0.3}
WHOLE_SIDES = {"path": "sides.jsonl", "type": "chat_template.argilla"}


@pytest.mark.parametrize(
    ("keys", "trainer", "expected"),
    [
        (
            {"dataset": "pairs", "template": "x", "stage": "dpo", "pref_loss": "orpo", "pref_beta": 0.2},
            "orpo",
            {"beta": 0.2},
        ),
        (
            {"dataset": "pairs", "template": "x", "stage": "dpo", "pref_loss": "simpo", "simpo_gamma": 0.3},
            "cpo",
            SIMPO | {"cpo_alpha": 0},
        ),
        (axolotl(top={"rl": "orpo", "orpo_alpha": 0.2}, **WHOLE_SIDES), "orpo", {"beta": 0.2}),
        (
            axolotl(top={"rl": "simpo", "simpo_gamma": 0.3, "cpo_alpha": 0.5}, **WHOLE_SIDES),
            "cpo",
            SIMPO | {"cpo_alpha": 0.5},
        ),
    ],
)
def test_their_orpo_and_simpo_train(keys, trainer, expected, base_folder):
    sides = {side: chat("q", text)["messages"] for side, text in (("chosen", "yes"), ("rejected", "no"))}
    write_jsonl("sides.jsonl", [{"prompt": "q", **sides}])
    recipe = load_recipe(keys)
    assert recipe.trainer == trainer and expected.items() <= recipe.training.items()
    Path("theirs.yaml").write_text(json.dumps(keys))
    quick = "training.max_steps=1", "training.report_to=none", "data.chat_template=chatml"
    assert command("train", "theirs.yaml", "--model", base_folder, *quick) == 0


def test_their_lora_keys():
    theirs = axolotl(top={"adapter": "qlora", "load_in_4bit": True, "lora_target_linear": True, "lora_model_dir": "a"})
    expected = {
        "use_peft": True,
        "load_in_4bit": True,
        "lora_target_modules": "all-linear",
        "adapter_name_or_path": "a",
    }
    assert expected.items() <= load_recipe(theirs).model.items()
    theirs = {"training_data_path": "a.jsonl", "peft_method": "lora", "r": 4, "target_modules": ["q_proj"]}
    assert load_recipe(theirs).model == {"use_peft": True, "lora_r": 4, "lora_target_modules": ["q_proj"]}
