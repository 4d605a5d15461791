"""The shard cache and `tokenized_path`."""

import copy
import errno
import json
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import datasets
import pytest
import torch
from torch.utils.data import DataLoader

from tests.processes import python
from tests.samples import ROOT, SMOL, chat, chats, first_ids, numbered, template, trained, write_jsonl
from tuning_data import ConfigError, DataError
from tuning_data.encode.shard import ShardEncoder


@pytest.fixture
def encoded(monkeypatch):
    """The number of rows in each shard that gets encoded."""
    sizes, encode = [], ShardEncoder.encode

    def counting(self, shard, **options):
        sizes.append(len(shard.rows))
        return encode(self, shard, **options)

    monkeypatch.setattr(ShardEncoder, "encode", counting)
    return sizes


@pytest.fixture
def saved(make):
    keys = {
        "datasets": [write_jsonl("a.jsonl", chats(20))],
        "eval_size": 2,
        "packing": True,
        "max_length": 128,
        "tokenized_path": "saved",
    }
    return keys, make(**keys).train_dataset.to_list()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_planning_options_paths_and_padding_tokenize_nothing(make, smol, encoded):
    make(write_jsonl("a.jsonl", chats(20))).prepare()
    padding = copy.deepcopy(smol)
    padding("x", padding="max_length", truncation=True, max_length=4)
    padding.pad_token = "<|endoftext|>"
    make(
        {"path": shutil.copy("a.jsonl", "b.jsonl"), "weight": 2},
        padding,
        max_length=64,
        packing=True,
        seed=1,
        eval_size=2,
    ).prepare()
    assert encoded == [20]


def test_an_edit_never_gets_old_tokens(make, smol):
    for text in ("one", "two"):
        write_jsonl("a.jsonl", [chat("q", text)])
        os.utime("a.jsonl", (1, 1))  # the same size and time
        assert trained(smol, make("a.jsonl").train_dataset[0]) == [text + "<|im_end|>"]


def test_another_tokenizer_template_or_option_never_gets_old_tokens(make, smol, gpt2):
    extended = copy.deepcopy(smol)
    extended.add_tokens(["a b"])
    variants = [
        {},
        {"tokenizer": extended},
        {"chat_template": template("llama3")},
        {"train_on": "all"},
        {"default_system": "s"},
    ]
    variants.append({"tokenizer": gpt2, "chat_template": smol.chat_template})
    assert len({str(make([chat("q", "a b")], **keys).train_dataset[0]) for keys in variants}) == len(variants)


def test_appending_or_adding_a_file_encodes_only_the_new_part(make, encoded, small_shards):
    rows = numbered(300)
    make(write_jsonl("d/a.jsonl", rows[:200])).prepare()
    last_shard = encoded[-1]
    encoded.clear()
    write_jsonl("d/a.jsonl", rows[:250])
    write_jsonl("d/b.jsonl", rows[250:])
    assert first_ids(make("d").train_dataset) == list(range(100, 400))
    assert 100 <= sum(encoded) <= 100 + last_shard


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:1500] + b"\xff" + data[1501:]]
)
def test_a_damaged_shard_is_rebuilt(make, encoded, small_shards, damage):
    make(write_jsonl("a.jsonl", numbered(200))).prepare()
    before, victim = contents("cache/shards"), next(Path("cache").rglob("*.shard"))
    victim.write_bytes(damage(victim.read_bytes()))
    encoded.clear()
    make("a.jsonl").prepare()
    assert len(encoded) == 1 and contents("cache/shards") == before


def test_a_full_disk_is_named_and_loses_nothing(make, encoded, small_shards, monkeypatch):
    write = Path.write_bytes

    def filling(path, content):
        if len(encoded) == 3:
            write(path, content[:10])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    write_jsonl("a.jsonl", numbered(200))
    with monkeypatch.context() as patch, pytest.raises(DataError, match="No space left.*cache_dir"):
        patch.setattr(Path, "write_bytes", filling)
        make("a.jsonl", tokenized_path="saved").prepare()
    assert not list(Path().rglob("*.partial")) and not Path("saved").exists()
    assert len(make("a.jsonl").train_dataset) == sum(encoded) - encoded[2] == 200


def test_a_moved_folder_serves_without_files_or_cache(make, saved):
    keys, rows = saved
    assert datasets.load_from_disk("saved")["train"].to_list() == rows
    assert list(datasets.load_from_disk("saved")) == ["train", "validation"]
    shutil.move("saved", "moved")
    shutil.rmtree("cache")
    Path("a.jsonl").unlink()
    for data in (make(tokenized_path="moved"), make(**keys | {"tokenized_path": "moved"})):
        assert data.train_dataset.to_list() == rows
        assert "position_ids" in next(iter(data.eval_dataloader(2)))
        assert data.report.datasets["a"].rows_held_out == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max_length": 64}, "`max_length` was 128 and is now 64"),
        ({"packing": False}, "`packing`"),
        ({"chat_template": template("llama3")}, "chat template"),
        ({"datasets": [{"path": "a.jsonl", "max_samples": 5}]}, "`max_samples` of dataset 'a'"),
        ({"datasets": [{"path": "a.jsonl", "handlers": [lambda row: row]}]}, "handlers"),
        ({"datasets": ["a.jsonl", "a.jsonl"]}, "had 1 entries"),
    ],
)
def test_another_recipe_is_named_and_rebuild_replaces_the_folder(make, saved, change, named):
    with pytest.raises(DataError, match=f"{named}.*rebuild"):
        make(**saved[0] | change).prepare()
    Path("saved/validation_notes.txt").write_text("mine")
    rebuilt = make(**saved[0] | change, rebuild=True).train_dataset.to_list()
    assert make(**saved[0] | change).train_dataset.to_list() == rebuilt
    assert Path("saved/validation_notes.txt").read_text() == "mine"
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "cache", "saved"]


def test_another_file_tokenizer_or_template_is_named(make, saved, smol, gpt2):
    retemplated = copy.deepcopy(smol)
    retemplated.chat_template = template("llama3")
    for keys, named in (
        ({"tokenizer": gpt2}, "tokenizer"),
        ({"tokenizer": retemplated}, "template"),
        ({"max_length": 5}, "max_length"),
    ):
        with pytest.raises(DataError, match=named):
            make(tokenized_path="saved", **keys).prepare()
    with pytest.raises(DataError, match="'a' has given way to 'typo'"):
        make(**saved[0] | {"datasets": ["typo.jsonl"]}).prepare()
    write_jsonl("a.jsonl", chats(20, seed=1))
    with pytest.raises(DataError, match=r"a\.jsonl.*has changed"):
        make(**saved[0]).prepare()


@pytest.mark.parametrize("file", ["train/data-00000-of-00001.arrow", "validation/state.json", "tuning_data.json"])
def test_damage_is_named(make, saved, file):
    content = Path("saved", file).read_bytes()
    Path("saved", file).write_bytes(content[:-20] + b"\1" * 20)
    with pytest.raises(DataError, match=f"saved is damaged: {file}"):
        make(tokenized_path="saved").prepare()


def test_a_folder_that_is_not_ours_is_left_alone(make):
    write_jsonl("notes/keep.jsonl", [{}])
    with pytest.raises(DataError, match="left alone"):
        make(numbered(3), tokenized_path="notes", rebuild=True).prepare()
    assert list(contents("notes")) == ["keep.jsonl"]
    with pytest.raises(ConfigError, match="nothing at"):
        make(tokenized_path="missing").prepare()


def test_several_evaluation_sets_are_saved_by_name(make):
    entries = [{"path": numbered(4, first=first), "name": name} for name, first in (("a", 100), ("../b", 200))]
    make(datasets=entries, eval_size=1, tokenized_path="saved").prepare()
    assert list(datasets.load_from_disk("saved")) == ["train", "validation_a", "validation_.._b"]
    assert list(make(tokenized_path="saved").eval_dataset) == ["a", "../b"]


def test_version_1_of_the_folder_opens(make, smol):
    data = make(tokenized_path=ROOT / "tests" / "formats" / "v1" / "tokenized")
    assert [trained(smol, row) for row in data.train_dataset] == [["one<|im_end|>", "three<|im_end|>"]]
    assert trained(smol, data.eval_dataset[0]) == ["two<|im_end|>"]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the sample holds a digest of Python 3.11's byte code")
def test_version_1_of_the_folder_knows_its_handlers(make):
    def opened(shortest):
        entry = {"path": "a.jsonl", "handlers": [{"name": "filter_length", "min": shortest}]}
        return make(entry, tokenized_path=ROOT / "tests" / "formats" / "v1" / "handled").train_dataset

    assert len(opened(4)) == 1
    with pytest.raises(DataError, match="handlers"):
        opened(3)


def test_a_rebuild_that_fails_at_the_last_step_keeps_the_folder(make, saved, monkeypatch):
    before, rename = contents("saved"), Path.rename

    def failing(source, target):
        if target.name == "saved" and contents(source) != before:
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(DataError, match="Input/output"):
        make(**saved[0] | {"max_length": 64}, rebuild=True).prepare()
    assert contents("saved") == before


KILLED_WHILE_SAVING = """
import os, signal, sys
from transformers import AutoTokenizer
from tuning_data import DataModule
from tuning_data.store import saved

saved.file_digest = lambda file: os.kill(os.getpid(), signal.SIGKILL)
keys = {"datasets": ["a.jsonl"], "tokenized_path": "saved", "cache_dir": "cache"}
DataModule(keys, AutoTokenizer.from_pretrained(sys.argv[1])).prepare()
"""


def test_a_kill_while_saving_leaves_no_folder_and_the_next_run_tidies_up(make):
    write_jsonl("a.jsonl", chats(20))
    assert python("-c", KILLED_WHILE_SAVING, SMOL).returncode == -signal.SIGKILL
    assert not Path("saved").exists() and list(Path().glob(".saved.*.partial/train/*.arrow"))
    assert len(make("a.jsonl", tokenized_path="saved").train_dataset) == 20
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "cache", "saved"]


def test_a_later_version_is_refused(make, saved):
    Path("saved/tuning_data.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(DataError, match="version 99.*Upgrade"):
        make(**saved[0], rebuild=True).prepare()


def test_the_dataset_behaves_as_any_other(make):
    dataset = make(numbered(9, 3), packing=True, max_length=6).train_dataset
    rows = list(dataset)
    dataset.save_to_disk("copy")
    same = [
        pickle.loads(pickle.dumps(dataset)),
        datasets.load_from_disk("copy"),
        dataset.map(dict),
        dataset.flatten_indices(),
    ]
    assert isinstance(dataset, datasets.Dataset) and all(each.to_list() == rows for each in same)
    assert dataset.select([3, 1]).to_list() == [rows[3], rows[1]] and dataset[-1] == rows[-1]
    assert dataset.with_format("torch")[0]["labels"].tolist() == rows[0]["labels"]
    assert len(dataset.filter(lambda row: len(row["seq_lengths"]) == 2)) == 4
    assert dataset.rename_column("labels", "x").remove_columns("input_ids")[0].keys() == {"x", "seq_lengths"}
    assert datasets.concatenate_datasets([dataset, dataset]).to_list() == rows * 2


@pytest.mark.parametrize("paths", [["b.jsonl", "a.jsonl"], ["a.jsonl"]])
def test_files_that_were_reordered_or_taken_out_are_a_difference(make, paths):
    both = [write_jsonl("a.jsonl", numbered(2)), write_jsonl("b.jsonl", numbered(3))]
    make({"path": both, "name": "d"}, tokenized_path="saved").prepare()
    with pytest.raises(DataError, match="files of dataset 'd' are fewer than they were, or in another order"):
        make({"path": paths, "name": "d"}, tokenized_path="saved").prepare()


def test_a_missing_file_is_named(make, saved):
    Path("saved/train/state.json").unlink()
    with pytest.raises(DataError, match="saved is damaged: train/state.json is missing"):
        make(tokenized_path="saved").prepare()


def test_a_cache_that_is_pruned_under_a_run_says_so(make):
    sent_to_a_worker = pickle.dumps(make(numbered(3)).train_dataset)
    shutil.rmtree("cache")
    with pytest.raises(DataError, match="The cache lost .* Start again"):
        pickle.loads(sent_to_a_worker)[0]


def test_a_loader_serves_a_dataset_that_was_reordered_or_formatted(make):
    dataset = make(numbered(4)).train_dataset

    def batch(dataset):
        return next(iter(DataLoader(dataset, 4, collate_fn=list)))

    assert first_ids(batch(dataset.select([3, 1]))) == [103, 101]
    assert isinstance(batch(dataset.with_format("torch"))[0]["labels"], torch.Tensor)
    assert batch(dataset.remove_columns("labels"))[0].keys() == {"input_ids"}


def test_looking_at_a_dataset_reads_no_rows(make):
    dataset = pickle.loads(pickle.dumps(make(numbered(4)).train_dataset))
    shutil.rmtree("cache")
    assert repr(dataset.remove_columns("labels").data) == "LazyTable(['input_ids'], 4 rows)"
    assert dataset[:0] == {"input_ids": [], "labels": []}
