"""TRL, `datasets` and plain NumPy at the same work, each used as its manual suggests."""

import json
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from trl import SFTTrainer, pack_dataset

from benchmarks.common import (
    arguments,
    digest_of,
    loader_rate,
    synthetic_lengths,
    tiny_model,
    tokenizer_with,
    training_rate,
)


def _trainer(
    file: str, tokenizer: Any, model: Any, streaming: bool = False, max_length: int = 2048, **options: Any
) -> Any:
    dataset = datasets.load_dataset("json", data_files=file, split="train", streaming=streaming)
    config = arguments(
        assistant_only_loss=True, dataset_num_proc=2, max_length=max_length, **{"packing": True} | options
    )
    return SFTTrainer(model, config, train_dataset=dataset, processing_class=tokenizer)


def prepare(file: str, tokenizer: str, template: str | None = None) -> dict[str, float]:
    own = tokenizer_with(tokenizer, template)
    model, started = tiny_model(own), time.perf_counter()
    datasets.DatasetDict(train=_trainer(file, own, model).train_dataset).save_to_disk("saved")
    return {"seconds": time.perf_counter() - started}


def apply_template(file: str, tokenizer: str, template: str) -> dict[str, Any]:
    """A plain loop. It gives ids alone, with no mask, and saves nothing."""
    own, started, ids = tokenizer_with(tokenizer, template), time.perf_counter(), []
    with Path(file).open() as rows:
        for row in map(json.loads, rows):
            for call in (call for message in row["messages"] for call in message.get("tool_calls", ())):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            ids.append(own.apply_chat_template(row["messages"], row["tools"])["input_ids"])
    return {"seconds": time.perf_counter() - started, "ids": digest_of(ids)}


def tokenize_text(file: str, tokenizer: str) -> dict[str, float]:
    own, started = tokenizer_with(tokenizer), time.perf_counter()
    dataset = datasets.load_dataset("json", data_files=file)
    tokenized = dataset.map(
        lambda rows: own(rows["text"], return_attention_mask=False), batched=True, num_proc=2, remove_columns="text"
    )
    tokenized.save_to_disk("saved")
    return {"seconds": time.perf_counter() - started}


def load(file: str, tokenizer: str, streaming: bool) -> dict[str, float]:
    own = tokenizer_with(tokenizer)
    trainer = _trainer(file, own, tiny_model(own), streaming, dataloader_num_workers=1, max_steps=10**6)
    return loader_rate(trainer.get_train_dataloader(), own.pad_token_id, 1_500_000)


def train(file: str, tokenizer: str) -> dict[str, float]:
    own = tokenizer_with(tokenizer, "mistral")
    own.pad_token = own.unk_token
    trainer = _trainer(file, own, tiny_model(own), max_length=1024, per_device_train_batch_size=4, max_steps=4)
    return training_rate(trainer, own.pad_token_id)


def train_by_length(file: str, tokenizer: str, tokens: int) -> dict[str, float]:
    """Padded batches of rows of like length, which hold `tokens` on average."""
    own = tokenizer_with(tokenizer, "mistral")
    own.pad_token = own.unk_token
    keys = {"max_length": 1024, "packing": False, "train_sampling_strategy": "group_by_length", "num_train_epochs": 1}
    lengths = list(map(len, _trainer(file, own, tiny_model(own), **keys).train_dataset["input_ids"]))
    trainer = _trainer(file, own, tiny_model(own), per_device_train_batch_size=round(tokens / np.mean(lengths)), **keys)
    return training_rate(trainer, own.pad_token_id)


def plan(rows: int) -> dict[str, float]:
    offsets = np.concatenate([[0], np.cumsum(synthetic_lengths(rows, 0))])
    ids = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), np.ones(offsets[-1], np.int32))
    dataset, started = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="lengths"), time.perf_counter()
    pack_dataset(dataset, 2048, "bfd")
    return {"rate": rows / (time.perf_counter() - started)}


def denoise() -> dict[str, Any]:
    """T5's span corruption, a row at a time."""
    rng = np.random.default_rng(0)
    rows = rng.integers(3, 32000, (64, 568))

    def parts(total: int, count: int) -> np.ndarray:
        return np.diff([0, *np.sort(rng.choice(np.arange(1, total), count - 1, replace=False)), total])

    def corrupt(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        masked = round(len(ids) * 0.15)
        count = round(masked / 3)
        pieces = np.split(
            ids, np.cumsum(np.stack([parts(len(ids) - masked, count), parts(masked, count)], axis=1))[:-1]
        )
        source = [each for at, kept in enumerate(pieces[::2]) for each in (kept, [32099 - at])]
        target = [each for at, span in enumerate(pieces[1::2]) for each in ([32099 - at], span)]
        return np.concatenate([*source, [1]]), np.concatenate([*target, [1]])

    started = time.perf_counter()
    for _ in range(60):
        batch = [torch.from_numpy(np.stack(side)) for side in zip(*map(corrupt, rows))]
    return {"rate": 60 * rows.size / (time.perf_counter() - started), "shape": [side.shape[1] for side in batch]}
