import copy
import errno
import json
import shutil
import signal
import sys
from pathlib import Path

import datasets
import pytest

from tests.processes import Fork
from tests.samples import ROOT, chats, numbered, template, trained, write_jsonl
from tuning_data import ConfigError, DataError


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
    with pytest.raises(DataError, match="'a' has been replaced by 'typo'"):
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
from tuning_data.store import tokenized_path

tokenized_path.file_digest = lambda file: os.kill(os.getpid(), signal.SIGKILL)
keys = {"datasets": ["a.jsonl"], "tokenized_path": "saved", "cache_dir": "cache"}
DataModule(keys, AutoTokenizer.from_pretrained(sys.argv[1])).prepare()
"""


def test_a_kill_while_saving_leaves_no_folder_and_the_next_run_tidies_up(make, smol_folder):
    write_jsonl("a.jsonl", chats(20))
    Path("killed.py").write_text(KILLED_WHILE_SAVING)
    output = (killed := Fork("killed.py", smol_folder)).output()
    assert killed.returncode == -signal.SIGKILL, output
    Path("killed.py").unlink()
    assert not Path("saved").exists() and list(Path().glob(".saved.*.partial/train/*.arrow"))
    assert len(make("a.jsonl", tokenized_path="saved").train_dataset) == 20
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "cache", "saved"]


def test_a_later_version_is_refused(make, saved):
    Path("saved/tuning_data.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(DataError, match="version 99.*Upgrade"):
        make(**saved[0], rebuild=True).prepare()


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


def test_a_manifest_without_its_stage_is_refused(make):
    make([{"text": "a"}], tokenized_path="saved").prepare()
    file = Path("saved/tuning_data.json")
    file.write_text(file.read_text().replace('"stage"', '"other"'))
    with pytest.raises(DataError, match="names no stage"):
        make(tokenized_path="saved").prepare()
