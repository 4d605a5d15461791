"""The shard cache."""

import copy
import errno
import os
import pickle
import shutil
from pathlib import Path

import pytest

from tests.samples import chat, chats, first_ids, numbered, template, trained, write_jsonl
from tuning_data import DataError
from tuning_data.tasks.shard_encoder import ShardEncoder


@pytest.fixture
def encoded(monkeypatch):
    """The number of rows in each shard that gets encoded."""
    sizes, encode = [], ShardEncoder.encode

    def counting(self, shards, **options):
        sizes.append(sum(len(shard.rows) for shard in shards))
        return encode(self, shards, **options)

    monkeypatch.setattr(ShardEncoder, "encode", counting)
    return sizes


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


def test_a_cache_that_is_pruned_under_a_run_says_so(make):
    sent_to_a_worker = pickle.dumps(make(numbered(3)).train_dataset)
    shutil.rmtree("cache")
    with pytest.raises(DataError, match="The cache lost .* Start again"):
        pickle.loads(sent_to_a_worker)[0]
