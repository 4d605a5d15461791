"""Other libraries' private names: where we use them, and a test for each that fails when the library changes it."""

import ast
import dataclasses
import importlib
import inspect
import json
import logging
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
import torch
import transformers
import trl
from accelerate import PartialState
from datasets.iterable_dataset import _BaseExamplesIterable
from datasets.table import InMemoryTable

from tests.samples import ROOT, arguments, chats, numbered, tiny_llama, tiny_t5
from tuning_data.adapters.distributed import current_device
from tuning_data.adapters.iterable_dataset import _Examples
from tuning_data.adapters.models import attention_of, set_attention
from tuning_data.adapters.settings import BY_LENGTH, DECIDED_BY_RECIPE
from tuning_data.adapters.stock_trainers import TRAINERS
from tuning_data.adapters.trainer_kwargs import SFT_DEFAULT_LENGTH
from tuning_data.encode.chat import template_watcher

ALLOWED = {
    "adapters/distributed.py": {"_shared_state"},
    "adapters/evaluation.py": {"_metrics", "_stored_metrics"},  # `tests/cli/test_evaluate.py` checks the accuracies
    "adapters/iterable_dataset.py": {"_BaseExamplesIterable", "_ex_iterable"},
    "adapters/loaders.py": {"_is_accelerate_prepared"},  # `tests/stream/test_replicas.py` checks it and the one above
    "adapters/models.py": {"_attn_implementation"},
    "adapters/tracking/token_losses.py": {"_saved_self", "_saved_target"},  # `test_tracked_losses.py` checks them
    "encode/chat/template_watcher.py": {"_compile_jinja_template"},
    "indexed/workers.py": {"_processes", "_result_queue", "_writer"},  # `tests/indexed/test_stopping.py` uses them
    "media/processor.py": {"_get_num_multimodal_tokens"},  # `tests/media/test_files.py` counts the runs that it saves
    "read/scripts.py": {"_split_generators", "_generate_examples"},  # what a dataset script is written to have
}
PUBLIC_IN_PYTHON = {"_replace", "_exit"}


def test_private_names_are_used_in_the_named_modules_only():
    """A base class's own attributes, reached through `self`, are covered by the tests below."""
    found = {}
    for file in (ROOT / "tuning_data").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        ours = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
        ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        names = {node.attr for node in attributes} - ours - PUBLIC_IN_PYTHON
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and not node.module.startswith("tuning_data"):
                names |= {*node.module.split("."), *(alias.name for alias in node.names)}
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
                names.add(str(getattr(node.args[1], "value", "")))
        if private := {name for name in names if re.match("_[^_]", name)}:
            found[file.relative_to(ROOT / "tuning_data").as_posix()] = private
    assert found == ALLOWED


def test_the_table_that_we_subclass_has_no_state_that_we_do_not_know_of(make):
    assert vars(InMemoryTable(pa.table({"a": [1]}))).keys() == {"table", "_schema", "_batches", "_offsets"}
    dataset = make(numbered(3)).train_dataset
    assert dataset._indices is None and dataset.select([2, 0])._indices is not None
    assert dataset.format.keys() == {"type", "format_kwargs", "columns", "output_all_columns"}
    dataset[0], dataset[1:], dataset.select([2, 0])[:], list(dataset.iter(2)), dataset.with_format("numpy")[0]
    assert "table" not in vars(dataset.data)  # none of that built the whole


def test_the_iterable_that_we_subclass_has_the_protocol_that_we_answer():
    methods = dict(inspect.getmembers(_BaseExamplesIterable, inspect.isfunction))
    left_to_us = {name for name, method in methods.items() if "NotImplementedError" in inspect.getsource(method)}
    assert left_to_us and left_to_us <= vars(_Examples).keys()
    for name, ours in vars(_Examples).items():
        if isinstance(ours, property):
            assert isinstance(getattr(_BaseExamplesIterable, name), property)
        elif inspect.isfunction(ours) and name != "__init__":
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(methods[name]).parameters)
    assert vars(_BaseExamplesIterable()).keys() == {"_state_dict"}


def test_our_folder_has_the_files_and_the_state_that_save_to_disk_writes(make):
    make(numbered(3), tokenized_path="ours").prepare()
    datasets.DatasetDict(train=datasets.load_from_disk("ours")["train"]).save_to_disk("theirs")
    ours, theirs = (json.loads(Path(folder, "train/state.json").read_text()) for folder in ("ours", "theirs"))
    assert ours | {"_fingerprint": ""} == theirs | {"_fingerprint": ""} and theirs["_fingerprint"]
    assert all(Path("ours", file.relative_to("theirs")).exists() for file in Path("theirs").rglob("*"))


def test_a_script_is_still_written_with_these_two_methods():
    assert {"_split_generators", "_generate_examples"} <= set(dir(datasets.GeneratorBasedBuilder))


def test_json_is_decoded_by_the_method_that_we_override(make):
    dataset = make([{"prompt": "q", "tests": {"a": 0.3}}], stage="prompt").train_dataset
    assert dataset[0]["tests"] == dataset["tests"][0] == {"a": 0.3}


def test_losing_the_template_sandbox_is_slower_and_says_so(make, smol, monkeypatch, caplog):
    assert template_watcher._sandbox().sandboxed
    monkeypatch.setattr(template_watcher, "_sandbox", template_watcher._sandbox.__wrapped__)
    with monkeypatch.context() as patch:
        patch.delattr("transformers.utils.chat_template_utils._compile_jinja_template")
        assert template_watcher._sandbox() is None and "twice as long" in caplog.text
    monkeypatch.setattr(template_watcher, "_sandbox", lambda: None)
    assert make(chats(3)).train_dataset["input_ids"] == [
        smol.apply_chat_template(row["messages"])["input_ids"] for row in chats(3)
    ]


def test_a_models_attention_is_read_and_set_where_transformers_keeps_it(llama2):
    model = tiny_llama(llama2)
    model.set_attn_implementation("eager")
    assert attention_of(model, None) == "eager"
    set_attention(model.config, "sdpa")
    assert type(model)(model.config)(torch.tensor([[1]]), output_attentions=True).attentions in (None, ())


def test_sharded_weights_are_marked_as_we_expect():
    assert hasattr(torch.distributed.tensor.DTensor, "device_mesh")
    assert "ds_numel" in inspect.getsource(transformers.trainer_pt_utils.get_model_param_count)  # DeepSpeed's


def test_accelerates_state_shows_whether_it_has_started(monkeypatch):
    monkeypatch.setattr(PartialState, "_shared_state", type(PartialState._shared_state)())
    assert current_device() == torch.device("cpu") and not PartialState._shared_state
    PartialState(cpu=True).device = torch.device("meta")
    assert current_device() == torch.device("meta")


def test_trainer_reads_whether_a_model_takes_the_count_of_tokens(t5):
    for accepts in (True, False):
        model = tiny_t5(t5)
        model.accepts_loss_kwargs = accepts
        assert transformers.Trainer(model, arguments()).model_accepts_loss_kwargs is accepts


@pytest.mark.filterwarnings("ignore::trl.import_utils.TRLExperimentalWarning")
def test_the_trainers_and_their_arguments_have_the_names_that_we_use():
    fields = {}
    for key, trainer in TRAINERS.items():
        library = importlib.import_module(trainer.module)
        parameters = inspect.signature(getattr(library, trainer.name)).parameters
        assert ("peft_config" in parameters) == trainer.is_of_trl
        assert ("ref_model" in parameters) == trainer.has_reference_model
        assert ("reward_funcs" in parameters) == trainer.generates
        fields[key] = {field.name: field for field in dataclasses.fields(getattr(library, trainer.arguments))}
    everywhere = {"train_sampling_strategy", "length_column_name", "data_seed", "ignore_data_skip"}
    of_sft = {"dataset_kwargs", "max_length", "chat_template_path", "eos_token", "pad_to_multiple_of"}
    assert everywhere <= fields["trainer"].keys() and {*DECIDED_BY_RECIPE, *of_sft} <= fields["sft"].keys()
    assert {"sortish_sampler", "predict_with_generate"} <= fields["seq2seq"].keys()
    assert {"truncation_mode", "precompute_ref_log_probs", "model_init_kwargs"} <= fields["dpo"].keys()
    assert all("max_length" in fields[key] for key in ("reward", "dpo", "kto", "orpo", "cpo"))
    assert all("chat_template_kwargs" in fields[key] for key in ("grpo", "rloo"))
    assert fields["sft"]["max_length"].default == SFT_DEFAULT_LENGTH
    assert set(BY_LENGTH) <= set(fields["trainer"]["train_sampling_strategy"].metadata["choices"])


def test_a_setting_that_cannot_be_made_is_named(make, smol, t5, monkeypatch, caplog):
    args = arguments(trl.SFTConfig)
    monkeypatch.delattr(trl.SFTConfig, "max_length")
    del args.max_length
    make(numbered(3)).trainer_kwargs(tiny_llama(smol), args)
    assert "max_length=None (rows are cut already), as SFTConfig has no such setting" in caplog.text
    make([{"prompt": "a", "completion": "b"}], t5).trainer_kwargs(None, arguments())
    assert "accepts_loss_kwargs=False (or the loss would grow with accumulation), as the model is not" in caplog.text
    make([{"prompt": "a", "chosen": "b", "rejected": "c"}], stage="dpo").trainer_kwargs(tiny_llama(smol), arguments())
    assert "max_length=2048" in caplog.records[-1].getMessage() and caplog.records[-1].levelno == logging.WARNING
