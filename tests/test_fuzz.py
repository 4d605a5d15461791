"""Mutated inputs to the parsers that we wrote: only our own errors may come out. FUZZ_ROUNDS sets how many."""

import copy
import json
import os
import random
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

from tests.phased import PHASED
from tests.read.test_providers import SPELLINGS
from tests.samples import ROOT, chat, numbered, reply, template, user, write_jsonl
from tuning_data import ConfigError, DataError, DataModule, DatasetConfig
from tuning_data.compat import recipe_text
from tuning_data.errors import BadRow
from tuning_data.read.sources import Source
from tuning_data.store.mapped_shards import MappedShard
from tuning_data.store.megatron import dtype_for, writer
from tuning_data.store.ragged import Ragged

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
ODD = [
    *(None, True, 0, -1, 3, 2**70, 0.5, float("nan")),
    *("", "x", "{{", "a\0b", "1 2", "\ud83d"),
    *([], [[]], [1], ["x"], {}, {"a": {}}),
]
SYNTAX = [*"\"'[]{},:;&*!|>#%-?=\t\r\n\\\0 ", "\ufeff", "<<: ", "!!int ", "1e999", "null"]


@pytest.fixture
def no_waits(monkeypatch):
    """A fresh file is waited for, until an edit would show in its times."""
    monkeypatch.setattr("tuning_data.store.stamps._TICK_SECONDS", 0)


def garbled(text, rng):
    """As bytes, with a few stretches replaced by syntax, or by other stretches."""
    content = text.encode()
    for _ in range(rng.randint(1, 3)):
        at, other = (rng.randrange(len(content) + 1) for _ in range(2))
        new = rng.choice([rng.choice(SYNTAX).encode(), content[other : other + 9], b"", b"\xff"])
        content = content[:at] + new + content[at + rng.choice([0, 0, 1, 5]) :]
    return content


def mutated(value, rng):
    """With a value or more, anywhere, replaced, removed or put under another key."""
    value = root = copy.deepcopy(value)
    while True:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if not (isinstance(value[key], dict | list) and value[key]) or rng.random() < 0.15:
            break
        value = value[key]
    if rng.random() < 0.15:
        removed = value.pop(key)
        if isinstance(value, dict) and rng.random() < 0.5:
            value[rng.choice([None, 1, "", "x"])] = removed
    else:
        value[key] = copy.deepcopy(rng.choice(ODD))
    return mutated(root, rng) if root and rng.random() < 0.3 else root


def fuzz(samples, attempt, rounds=ROUNDS, change=mutated):
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        sample = change(rng.choice(samples), rng)
        try:
            attempt(sample)
        except (ConfigError, DataError):
            refused += 1
        except Exception as error:
            error.add_note(ascii(sample))
            raise
    assert 0 < refused < rounds


OURS = {
    "path": "a.jsonl",
    "name": "a",
    "weight": 2,
    "columns": {"text": "t"},
    "roles": {"a": "user"},
    "encoding": "utf-8",
}
REGISTRY = {
    "a": {
        "file_name": "a",
        "formatting": "sharegpt",
        "columns": {"messages": "m"},
        "tags": {"user_tag": "u"},
        "num_samples": 3,
    }
}
HANDLER = {
    "name": "apply_custom_jinja_template",
    "arguments": {"fn_kwargs": {"formatted_text_column_name": "t", "template": "{{x}}"}},
}
CONFIGS = [
    {
        "model": "m",
        "data": {
            "datasets": [OURS | {"handlers": [{"name": "template", "template": "x"}]}, "b"],
            "chat_template": "{{ 1 }}",
            "stage": "sft",
            "phases": [{"size": 2, "weights": {"a": 1}}, {"weights": {"a": 1, "b": 2}}],
        },
    },
    {
        "stage": "ul2",
        "datasets": ["a"],
        "max_length": 64,
        "ul2": {"sentinel": "<extra_id_{}>", "denoisers": [{"rate": 0.2, "max_span": 9, "spans": "normal"}]},
    },
    {
        "dataset": "a",
        "dataset_dir": REGISTRY,
        "val_size": 3,
        "max_samples": 2,
        "mix_strategy": "interleave_over",
        "interleave_probs": "1",
    }
    | {
        "model_name_or_path": "m",
        "lora_rank": 4,
        "lora_target": "all",
        "quantization_bit": 4,
        "seed": 1,
        "media_dir": "m",
    },
    REGISTRY,
    {
        "dataprocessor": {"chat_template_base64": "e3t9fQ=="},
        "datasets": [
            {"data_paths": ["a"], "sampling": 1, "split": {"train": 0.5, "validation": 0.5}, "data_handlers": [HANDLER]}
        ],
    },
    {"training_data_path": "a", "response_template": "x", "data_formatter_template": "{{a}}", "data_config_path": None},
    {
        "base_model": "m",
        "val_set_size": 2,
        "special_tokens": {},
        "datasets": [{"path": "a", "type": {"format": "{input}"}, "name": ["x"], "shards": 2, "split": "train[:2]"}],
    },
    {
        "rl": "dpo",
        "datasets": [
            {
                "path": "json",
                "data_files": "a",
                "type": "chat_template",
                "roles": {"user": ["u"]},
                "roles_to_train": ["assistant"],
            }
        ],
    },
    {
        "batch_size_tokens": 99,
        "optimizer": {"lr": 1},
        "datasets": [{"dataset_type": "textfile", "dataset_path": "a", "sequence_len": 9, "eval_size": 2}],
    },
]


def test_recipes_and_importers(t5, caplog):
    caplog.set_level("ERROR")  # the importers' notes would run to megabytes

    def attempt(keys):
        recipe_text(keys)
        DataModule(keys, t5)

    fuzz(CONFIGS, attempt, 4 * ROUNDS)


def test_recipe_files():
    def attempt(content):
        Path("r.yaml").write_bytes(content)
        recipe_text("r.yaml")

    fuzz([path.read_text() for path in sorted((ROOT / "recipes").glob("*.yaml"))], attempt, change=garbled)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([{"text": 'a "b"', "n": [1.5, None]}, {"text": "é"}], indent=1)),
        ("a.csv", 'Title\nid,text\n1,"a, ""b""\nc"\n2,é\n'),
    ],
    ids=["json", "csv"],
)
def test_data_files(no_waits, name, text):
    def attempt(content):
        Path(name).write_bytes(content)
        shards = [shard for part in Source.find(DatasetConfig(path=name)).parts() for shard in part.shards()]
        with suppress(BadRow):
            assert all(type(shard.codec.parse(raw)) is dict for shard in shards for _, raw in shard.rows)

    fuzz([text], attempt, 4 * ROUNDS, garbled)


CALL = {"id": "1", "function": {"name": "f", "arguments": {"a": 1}}}
ROWS = [
    {
        "messages": [
            user([{"type": "text", "text": "a"}], name="n"),
            reply("b", tool_calls=[CALL], reasoning_content="r", weight=1),
        ],
        "tools": [{"name": "f"}],
    },
    {
        "instruction": "a",
        "input": "b",
        "output": "c",
        "history": [["d", "e"]],
        "system": "s",
        "chat_template_kwargs": {"x": 1},
        "label": 1,
    },
    {"input_ids": [1, 2], "labels": [1, 2], "attention_mask": [1, 1], "seq_lengths": [2], "position_ids": [0, 1]},
    {"prompt": [user("q")], "chosen": [reply("a")], "rejected": {"from": "gpt", "value": "b"}, "margin": 1},
    {"chosen": chat("q", "a")["messages"], "rejected": chat("q", "b")["messages"]},
    {"segments": [{"text": "a b", "label": True}], "text": "t", "images": []},
    {"prompt": "a", "completion": "b", "chosen": "c", "rejected": "d", "label": True},
    {"input": {"messages": [user("q")]}, "preferred_output": [reply("a")], "non_preferred_output": [reply("b")]},
    chat("q", "a"),
    {"messages": [user("q"), reply("", tool_calls=[CALL]), {"role": "tool", "tool_call_id": "1", "content": "t"}]},
    {"question": "q", "answer": "a", "rejected_response": "b"},
    *SPELLINGS.values(),
]


@pytest.mark.parametrize("stage", ["sft", "split", "rm", "kto", "prompt", "encoder-decoder"])
def test_rows(make, llama2, stage):
    rng = random.Random(0)
    path = write_jsonl("a.jsonl", [mutated(rng.choice(ROWS), rng) for _ in range(8 * ROUNDS)])
    split = {"overflow": "split", "reasoning": "context", "max_length": 700}
    keys = {"encoder-decoder": {"encoder_decoder": True}, "split": split}.get(stage, {"stage": stage})
    # Where the trainer tokenizes, text and conversations cannot be served together, so those rows come one at a time.
    keys |= {"streaming": True, "buffer_size": 1} if stage in ("kto", "prompt") else {}
    data = make(path, llama2, chat_template=template("qwen3"), on_bad_row="skip", **keys)
    served, report = list(data.train_dataset), data.report.datasets["a"]
    assert report.rows_read == report.rows_kept + sum(report.dropped.values()) == 8 * ROUNDS
    assert 0 < report.rows_kept <= len(served)
    assert len(Path(report.rejected_file).read_bytes().splitlines()) == report.dropped["bad row"]


@pytest.mark.parametrize("folder", ["v1/tokenized", "v1/dpo", "v2/packed"])
def test_manifests(make, folder):
    shutil.copytree(ROOT / "tests" / "formats" / folder, "saved")

    def attempt(manifest):
        Path("saved/tuning_data.json").write_text(json.dumps(manifest))
        data = make(tokenized_path="saved")
        str(data.report), data.train_dataset[0], data.eval_dataset, data.collator

    fuzz([json.loads(Path("saved/tuning_data.json").read_text())], attempt)


def test_stream_positions(make):
    data = make(write_jsonl("a.jsonl", numbered(20)), streaming=True, buffer_size=8)

    def attempt(position):
        loader = data.train_dataloader(2)
        loader.load_state_dict(position)
        list(islice(loader, 30))

    samples = (ROOT / "tests" / "formats" / version / "stream.json" for version in ("v1", "v2"))
    fuzz([json.loads(sample.read_text())["position"] for sample in samples], attempt, 2 * ROUNDS)


def test_stream_positions_with_phases(make):
    data = make(**PHASED, streaming=True, buffer_size=8, stop="all_exhausted")
    begun = data.train_dataloader(8)
    assert len(list(islice(begun, 19))) == 19

    def attempt(state):
        position, loader = begun.state_dict(), data.train_dataloader(8)
        position["marks"]["0"]["buffer"]["state"]["phases"] = state
        loader.load_state_dict(position)
        list(islice(loader, 8))

    fuzz([begun.state_dict()["marks"]["0"]["buffer"]["state"]["phases"]], attempt)


def test_a_position_that_is_not_json_is_refused(make):
    position = json.loads((ROOT / "tests" / "formats" / "v1" / "stream.json").read_text())["position"]
    position["lanes"]["0"]["mark"]["state"]["feeds"][0]["report"]["rejected_file"] = "\ud83d"
    loader = make(write_jsonl("a.jsonl", numbered(20)), streaming=True, buffer_size=8).train_dataloader(2)
    with pytest.raises(DataError, match="no usable position"):
        loader.load_state_dict(position)


def test_megatron_indexes(no_waits):
    with writer("a", dtype_for(9)) as appender:
        appender.add(Ragged.of([[1, 2], [3], [4, 5, 6]]))
    original, rng, opened = Path("a.idx").read_bytes(), random.Random(0), 0
    for _ in range(4 * ROUNDS):
        content = bytearray(original)
        for _ in range(rng.randint(1, 2)):
            content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 3, 127, 128, 255])
        Path("a.idx").unlink()
        Path("a.idx").write_bytes(content[: rng.choice([len(content)] * 9 + [rng.randrange(len(content))])])
        with suppress(DataError):
            assert sum(mapped.open().tokens.ids.lengths.sum() for mapped in MappedShard.all_of("a")) == 6
            opened += 1
    assert 0 < opened < 4 * ROUNDS
