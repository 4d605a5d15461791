"""What each key affects, and which keys are refused or have no effect."""

import json
from typing import Annotated

import datasets
import pytest
import trl
from transformers import Seq2SeqTrainingArguments, TrainingArguments

from tests.processes import command, train
from tests.released import positions
from tests.released.inputs import FORMATS, write_inputs
from tests.samples import ROOT, SMOL, arguments, chat, numbered, template, tiny_llama, tiny_t5, write_jsonl
from tuning_data import ConfigError, DataConfig, DataError, DataModule, DatasetConfig
from tuning_data.config.effects import Affects, keys_of_the_result, keys_that_affect

ABSENT = "absent.jsonl"  # reading it would be a `DataError`
TWO = [ABSENT, "gone.jsonl"]


def no_effect(caplog):
    return [each.getMessage() for each in caplog.records if "has no effect" in each.getMessage()]


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"pack_documents": "best_fit", "packing": True}, "`pack_documents` has no effect in stage sft."),
        ({"pack_documents": "best_fit", "stage": "pt", "packing": False}, "`pack_documents` has no effect without"),
        ({"isolate_documents": False, "stage": "pt", "packing": False}, "`isolate_documents` has no effect without"),
        ({"train_on": "last", "stage": "dpo"}, "`train_on` has no effect in stage dpo."),
        ({"datasets": [{"path": ABSENT, "default_system": "s"}], "stage": "pt"}, "`default_system` has no effect"),
        ({"overflow": "drop", "stage": "pt"}, "`overflow` has no effect in stage pt."),
        ({"packing": True, "encoder_decoder": True}, "`packing` has no effect in stage sft with an encoder-decoder"),
        ({"train_on": "all", "encoder_decoder": True}, "`train_on: all` has no effect"),
        ({"datasets": TWO, "stop": "all_exhausted"}, "`stop` has no effect unless datasets are interleaved"),
        ({"datasets": TWO, "mix_by": "tokens", "mix": "concat"}, "`mix_by` has no effect unless"),
        ({"datasets": [{"path": ABSENT, "weight": 2}]}, "`weight` has no effect with one dataset."),
        ({"streaming": True, "executor": "ray"}, "`executor` has no effect on a stream's training rows"),
        ({"streaming": True, "num_workers": 4}, "`num_workers` has no effect on a stream's training rows"),
        ({"buffer_size": 8}, "`buffer_size` has no effect without `streaming`."),
        ({"buffer_size": 8, "streaming": True, "tokenized_path": "saved"}, "`buffer_size` has no effect on a"),
        ({"rebuild": True}, "`rebuild` has no effect without"),
        ({"merge_eval": True}, "`merge_eval` has no effect without"),
        ({"datasets": [{"path": ABSENT, "subsample_by": "rows"}]}, "`subsample_by` has no effect without `subsample`"),
        ({"datasets": [{"path": ABSENT, "delimiter": ";"}]}, "`delimiter` has no effect on dataset 'absent'"),
        ({"datasets": [{"path": "a.csv", "document": "file"}]}, "`document` has no effect on dataset 'a'"),
        ({"datasets": [{"path": ABSENT, "revision": "v1"}]}, "`revision` has no effect on dataset 'absent'"),
        ({"datasets": [{"path": ABSENT, "split": "test"}]}, "`split` has no effect on dataset 'absent'"),
        ({"datasets": [{"path": ABSENT, "subset": "en"}]}, "`subset` has no effect on dataset 'absent'"),
    ],
)
def test_an_option_that_has_no_effect_is_named_before_any_data_is_read(make, caplog, keys, warning):
    make(**{"datasets": [ABSENT]} | keys)
    (logged,) = no_effect(caplog)
    assert logged.startswith(warning) and caplog.records[-1].name.startswith("tuning_data")


@pytest.mark.parametrize(
    "keys",
    [
        {"stage": "pt", "pack_documents": "best_fit", "isolate_documents": False, "chat_template": "chatml"},
        {"stage": "dpo", "packing": False, "train_on": "assistant", "overflow": "drop"},
        {"datasets": TWO, "mix": "interleave", "stop": "all_exhausted", "mix_by": "tokens"},
        {"streaming": True, "buffer_size": 8, "num_workers": 2, "eval_size": 2, "merge_eval": True},
        {"datasets": [{"path": "folder", "delimiter": ";"}, {"path": "team/set", "revision": "v1"}]},
        {"datasets": [{"path": "folder", "split": "test"}, {"path": ABSENT, "split": "train"}]},
    ],
)
def test_options_that_have_an_effect_are_not_warned_of(make, caplog, keys):
    make(**{"datasets": [ABSENT]} | keys)
    assert no_effect(caplog) == []


@pytest.mark.parametrize("path", sorted((ROOT / "recipes").glob("*.yaml")), ids=lambda path: path.name)
def test_our_recipes_set_nothing_in_vain(path, caplog, monkeypatch, smol, t5):
    monkeypatch.chdir(ROOT)
    DataModule(path, t5 if path.stem == "ul2" else smol)
    assert no_effect(caplog) == []


def test_a_warning_comes_once_and_follows_the_model_and_the_folder(make, gpt2, caplog):
    data = make([{"prompt": "a", "completion": " b"}], gpt2, packing=True, rebuild=True)
    data.prepare().trainer_kwargs(tiny_t5(gpt2), arguments(Seq2SeqTrainingArguments))
    assert [warning.split()[0] for warning in no_effect(caplog)] == ["`rebuild`", "`packing`"]
    make(numbered(3), pack_documents="best_fit", tokenized_path="saved").prepare()
    caplog.clear()
    make(tokenized_path="saved", buffer_size=8).prepare()
    assert no_effect(caplog) == ["`buffer_size` has no effect without `streaming`."]


def test_the_commands_warn_once(capsys, model_folder):
    words = write_jsonl("a.jsonl", numbered(3)), "--model", SMOL, "data.cache_dir=cache", "data.pack_documents=best_fit"
    for name in ("prepare", "inspect"):
        assert command(name, *words) == 0 and capsys.readouterr().err.count("`pack_documents` has no effect") == 1
    assert train(model_folder, numbered(3), reward_functions=["accuracy_reward"]) == 0
    assert "`reward_functions` has no effect" in capsys.readouterr().err


def test_what_an_encoder_decoder_does_not_support_is_refused_before_any_data_is_read(make, t5, gpt2):
    with pytest.raises(ConfigError, match="`batch_tokens` is not supported in stage sft with an encoder-decoder"):
        make(ABSENT, batch_tokens=4096, encoder_decoder=True)
    with pytest.raises(ConfigError, match="`batch_tokens` is not supported"):
        make(ABSENT, t5, batch_tokens=4096).prepare()
    with pytest.raises(ConfigError, match="`batch_tokens` is not supported"):
        make(ABSENT, gpt2, batch_tokens=4096).trainer_kwargs(tiny_t5(gpt2), arguments())
    with pytest.raises(ConfigError, match="Stage dpo does not support encoder-decoder models. Use sft or ul2."):
        make(ABSENT, gpt2, stage="dpo").trainer_kwargs(tiny_t5(gpt2), arguments())
    # The tokenizer is only a guess, which the model corrects.
    kwargs = make(numbered(3), t5, batch_tokens=4096).trainer_kwargs(tiny_llama(t5), arguments())
    assert len(kwargs["train_dataset"]) == 1


@pytest.mark.parametrize(
    ("keys", "kind", "options", "message"),
    [
        ({"streaming": True}, TrainingArguments, {}, "max_steps"),
        ({"batch_tokens": 4096}, TrainingArguments, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"eval_size": 1}, Seq2SeqTrainingArguments, {"predict_with_generate": True}, "predict_with_generate"),
        (
            {"stage": "dpo", "streaming": True},
            trl.DPOConfig,
            {"max_steps": 1, "precompute_ref_log_probs": True},
            "precompute_ref_log_probs",
        ),
        (
            {"stage": "dpo", "datasets": [ABSENT, {"path": "b.jsonl", "chat_template": template("llama3")}]},
            trl.DPOConfig,
            {},
            "takes one `chat_template`",
        ),
    ],
)
def test_what_a_trainer_does_not_support_is_refused_before_any_data_is_read(make, smol, keys, kind, options, message):
    with pytest.raises(ConfigError, match=message):
        make(**{"datasets": [ABSENT]} | keys).trainer_kwargs(tiny_llama(smol), arguments(kind, **options))


def test_the_train_command_and_a_loop_refuse_before_reading_too(make, model_folder):
    keys = {"datasets": [ABSENT], "streaming": True}
    assert "max_steps" in train(model_folder, [], data=keys, training={"max_steps": -1})
    with pytest.raises(ConfigError, match="batch size of 1"):
        make(ABSENT, batch_tokens=4096).train_dataloader(2)


def test_a_folder_refuses_a_way_of_serving_that_its_stage_lacks(make):
    with pytest.raises(DataError, match="cannot be used with this recipe: `batch_tokens` is not supported in stage rm"):
        make(tokenized_path=FORMATS / "v1" / "rm", batch_tokens=4096).prepare()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_datasets": [{"path": "b.jsonl", "weight": 2}]}, "no meaning under `eval_datasets`"),
        ({"instruction_template": "Q:"}, "needs a `response_template`"),
        ({"datasets": [{"path": ABSENT, "num_samples": 3, "repeats": 2}]}, "both set a dataset's size"),
        ({"streaming": True, "deduplicate": True}, "does not support `num_samples` or `deduplicate`"),
        ({"streaming": True, "lanes": 0}, "lanes: Input should be greater"),
    ],
)
def test_options_that_contradict_each_other_are_refused(make, keys, message):
    with pytest.raises(ConfigError, match=message):
        make(**{"datasets": [ABSENT]} | keys)


def test_a_folders_rows_that_exceed_the_token_budget_are_named(make, caplog):
    make(numbered(3, length=30), tokenized_path="saved").prepare()
    make(tokenized_path="saved", batch_tokens=30).train_dataloader(1)
    assert not caplog.text
    make(tokenized_path="saved", batch_tokens=20).train_dataloader(1)
    assert "exceed `batch_tokens`, as a row has 30 tokens" in caplog.text


def test_another_tools_folder_is_streamed_in_buffers_and_nothing_says_otherwise(make, caplog):
    rows = [{"input_ids": [n, 5], "labels": [n, 5], "attention_mask": [1, 1]} for n in range(10, 50)]
    datasets.Dataset.from_list(rows).save_to_disk("theirs")
    small, large = (make(ABSENT, tokenized_path="theirs", streaming=True, buffer_size=size) for size in (4, 64))
    assert list(small.train_dataset) != list(large.train_dataset) and no_effect(caplog) == []


def test_every_key_says_what_it_affects():
    for section in (DataConfig, DatasetConfig):
        assert keys_that_affect(section, *Affects) == list(section.model_fields)

    class Careless(DataConfig):
        untagged: bool = False

    with pytest.raises(TypeError, match="Careless.untagged does not say what it affects"):
        keys_of_the_result(Careless)


def test_a_folder_stores_every_key_that_the_first_release_stored():
    stored = json.loads((FORMATS / "v1" / "rm" / "tuning_data.json").read_text())["provenance"]
    assert stored["options"].keys() <= set(keys_of_the_result(DataConfig))
    assert stored["datasets"][0]["options"].keys() - {"own_template"} <= set(keys_of_the_result(DatasetConfig))


class LaterConfig(DataConfig):
    """As a later release might have it."""

    watch: Annotated[bool, Affects.SERVING] = False
    order: Annotated[str, Affects.PLAN] = "as before"
    shout: Annotated[bool, Affects.TOKENS] = False


def test_what_was_stored_opens_once_there_are_new_keys(smol):
    write_inputs()
    folder = {"tokenized_path": FORMATS / "v1" / "tokenized", "cache_dir": "cache"}
    assert len(DataModule(LaterConfig(**folder, watch=True), smol).train_dataset) == 1
    with pytest.raises(DataError, match="`order` was 'as before' and is now 'new'"):
        DataModule(LaterConfig(**folder, order="new"), smol).prepare()

    stream = {"streaming": True, "buffer_size": 16, **positions.CASES["small_files"][0]}
    batches, expected = positions.resumed("small_files", None, DataModule(LaterConfig(**stream, watch=True), smol))
    assert batches == expected
    with pytest.raises(ConfigError, match="other `data` options"):
        positions.resumed("small_files", None, DataModule(LaterConfig(**stream, order="new"), smol))


def test_the_cache_key_follows_the_tags(smol, tmp_path):
    for keys, sets in (({}, 1), ({"watch": True, "order": "new"}, 1), ({"shout": True}, 2)):
        DataModule(LaterConfig(datasets=[[chat("a", "b")]], cache_dir="cache", **keys), smol).prepare()
        assert len(list(tmp_path.glob("cache/shards/*"))) == sets
