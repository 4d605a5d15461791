"""Whole optimizer steps in the stock trainers, with `share_prefixes` and without.

Each function leaves its first gradient and its whole update in `update.pt`, so that the two sides can be compared.
"""

import json
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import trl
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification, TrainerCallback

from benchmarks.common import arguments, tokenizer_with
from tuning_data import DataModule

_STEPS_OF_PAIRS = 9


def replies(file: str, tokenizer: str, template: str | None, max_length: int, shares: bool) -> dict[str, float]:
    """Our packs. Every step is the whole file, so that it does not matter which rows share a pack."""
    own = tokenizer_with(tokenizer, template)
    keys = {"packing": True, "max_length": max_length, "share_prefixes": shares}
    data = DataModule({"datasets": [file], "cache_dir": "cache", **keys}, own)
    return _timed(trl.SFTTrainer(**data.trainer_kwargs(_model(own), _whole_file(len(data.train_dataset)))))


def row_for_each_reply(file: str, tokenizer: str) -> dict[str, float]:
    """One row at a time, which has neither padding nor a mask."""
    own, rows = tokenizer_with(tokenizer, "qwen3"), []
    for trace in map(json.loads, Path(file).read_text().splitlines()):
        for at, message in enumerate(trace["messages"]):
            if message["role"] == "assistant":
                prompt, ids = (
                    own.apply_chat_template(trace["messages"][:stop], trace["tools"], add_generation_prompt=stop == at)[
                        "input_ids"
                    ]
                    for stop in (at, at + 1)
                )
                # The line break after the end token is the template's, and not the model's.
                rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]})
    config, dataset = _whole_file(len(rows), max_length=None), datasets.Dataset.from_list(rows)
    distinct = {hash(tuple(row["input_ids"][:stop])) for row in rows for stop in range(1, len(row["labels"]) + 1)}
    result = _timed(trl.SFTTrainer(_model(own), config, train_dataset=dataset, processing_class=own))
    return result | {"distinct": len(distinct)}


def patched_template(file: str, tokenizer: str) -> dict[str, float]:
    """TRL swaps in a template that keeps all reasoning in the history, so a conversation is one row."""
    own = tokenizer_with(tokenizer, "qwen3")
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    config = _whole_file(len(rows), max_length=None, assistant_only_loss=True)
    return _timed(trl.SFTTrainer(_model(own), config, train_dataset=dataset, processing_class=own))


def pairs(file: str, tokenizer: str, stage: str, shares: bool) -> dict[str, float]:
    """Without sharing, the trainer is given the same rows as a plain dataset, and nothing else of ours."""
    own = tokenizer_with(tokenizer)
    keys = {"stage": stage, "max_length": 1024, "share_prefixes": shares}
    data = DataModule({"datasets": [file], "cache_dir": "cache", **keys}, own)
    if stage == "dpo":
        trainer, kind, model, more = trl.DPOTrainer, trl.DPOConfig, _model(own), {"ref_model": _model(own)}
    else:
        trainer, kind, model, more = (
            trl.RewardTrainer,
            trl.RewardConfig,
            _model(own, LlamaForSequenceClassification),
            {},
        )
    config = arguments(kind, per_device_train_batch_size=4, max_steps=_STEPS_OF_PAIRS, max_length=1024)
    if shares:
        return _timed(trainer(**data.trainer_kwargs(model, config), **more))
    dataset = datasets.Dataset.from_list(data.train_dataset.to_list())
    return _timed(trainer(model, args=config, train_dataset=dataset, processing_class=own, **more))


def _model(tokenizer: Any, kind: Any = LlamaForCausalLM) -> Any:
    """Its output layer has about the share of the work that a large model's has."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 6}
    return kind(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=8192, num_labels=1, **sizes))


def _whole_file(rows: int, **keys: Any) -> Any:
    return arguments(per_device_train_batch_size=1, gradient_accumulation_steps=rows, max_steps=3, **keys)


def _timed(trainer: Any) -> dict[str, float]:
    """The mean time of a step, from the end of the first. So it includes making the batches."""
    before, watch = _flat(trainer.model.parameters()), _StepWatch()
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: watch.tokens.append(ids[0].numel()))
    trainer.add_callback(watch)
    trainer.train()
    torch.save({"gradient": watch.gradient, "update": _flat(trainer.model.parameters()) - before}, "update.pt")
    steps = len(watch.ends)
    return {"seconds": (watch.ends[-1] - watch.ends[0]) / (steps - 1), "tokens": sum(watch.tokens) / steps}


class _StepWatch(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.tokens: list[int] = []
        self.gradient = None

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self.gradient is None:
            self.gradient = _flat(each.grad for each in model.parameters())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def _flat(tensors: Any) -> torch.Tensor:
    return torch.cat([each.detach().flatten() for each in tensors])
