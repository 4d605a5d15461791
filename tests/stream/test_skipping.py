"""Readers that resume by skipping rows must get them in the order that their run began with."""

import gzip
import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from trl import GRPOConfig, GRPOTrainer

from tests.released.positions import STATE_KEY
from tests.samples import arguments, first_ids, numbered, tiny_llama
from tuning_data import ConfigError


def write_gzip(rows):
    Path("a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode(), mtime=0))
    return "a.jsonl.gz"


def test_a_datasets_own_state_keeps_its_edition(stream):
    data = stream(write_gzip(numbered(80)), buffer_size=8)
    rows = iter(dataset := data.train_dataset.shard(1, 0))
    list(islice(rows, 24))
    state, rest = dataset.state_dict(), first_ids(rows)
    dataset.load_state_dict(state)
    assert first_ids(dataset) == rest and sorted(rest) != list(range(124, 180))
    del state["examples_iterable"]["edition"]  # as the first release saved it, which read this file in its order
    dataset.load_state_dict(state)
    assert sorted(first_ids(dataset)) == list(range(124, 180))


def test_grpo_keeps_its_edition_and_refuses_other_data(stream, llama2):
    path = write_gzip([{"prompt": f"{number}"} for number in range(80)])

    def prompts(resume=None, **keys):
        data, seen = stream(path, stage="prompt", buffer_size=8, **keys), []
        sizes = {"per_device_train_batch_size": 16, "num_generations": 2, "max_steps": 3, "shuffle_dataset": False}
        args = arguments(GRPOConfig, save_strategy="no" if resume else "steps", save_steps=2, **sizes)
        trainer = GRPOTrainer(reward_funcs=len, **data.trainer_kwargs(tiny_llama(llama2), args))
        trainer.training_step = lambda _, rows, *__: (
            seen.append({int(row["prompt"]) for row in rows}) or torch.zeros(())
        )
        trainer.train(resume)
        return seen

    whole = prompts()
    assert prompts("out/checkpoint-2", lanes=3) == whole[2:] != [set(range(16, 24))]
    with pytest.raises(ConfigError, match="`seed` was 42"):
        prompts("out/checkpoint-2", seed=1)
    state = json.loads((file := Path("out/checkpoint-2/trainer_state.json")).read_text())
    del state["stateful_callbacks"][STATE_KEY]
    file.write_text(json.dumps(state))
    assert prompts("out/checkpoint-2") == [set(range(16, 24))]
