"""Our side of each comparison."""

import json
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trl import SFTTrainer

from benchmarks.common import (
    arguments,
    digest_of,
    loader_rate,
    synthetic_lengths,
    tiny_model,
    tokenizer_with,
    training_rate,
)
from tuning_data import DataConfig, DataModule, DatasetConfig
from tuning_data.collators import UL2Collator
from tuning_data.indexed.megatron_export import DocumentTokenizer, write_pairs
from tuning_data.plan.ledger import RowLedger
from tuning_data.plan.planner import CutRule, RowPlanner
from tuning_data.plan.run import plan_run
from tuning_data.read.sources import Source
from tuning_data.report import CONTAMINATED
from tuning_data.store.block import EncodedShard, RowFlag, TokenBlock, whole_spans
from tuning_data.store.cache import serialize
from tuning_data.store.origins import ShardStart, SourceFile
from tuning_data.store.ragged import Ragged, offsets_of
from tuning_data.store.token_store import CachedShard, TokenStore


def _timed(tokenizer: Any, **keys: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    data = DataModule({"cache_dir": "cache", "packing": True} | keys, tokenizer).prepare()
    return time.perf_counter() - started, data


def prepare(
    file: str, tokenizer: str, template: str | None = None, stage: str = "sft", check: bool = True
) -> dict[str, Any]:
    own = tokenizer_with(tokenizer, template)
    seconds, data = _timed(own, datasets=[file], stage=stage, tokenized_path="saved", packing=stage == "sft")
    result = {"seconds": seconds, "fill": data.report.pack_fill}
    if not check:
        return result
    result["saved"] = _timed(own, datasets=[file], stage=stage, tokenized_path="saved", packing=stage == "sft")[0]
    result["cached"] = _timed(own, datasets=[file], stage=stage)[0]
    result["replanned"] = _timed(own, datasets=[file], stage=stage, max_length=1024)[0]
    twice = [{"path": file, "name": name, "weight": weight} for name, weight in (("a", 3), ("b", 1))]
    result["reweighted"] = _timed(own, datasets=twice, stage=stage)[0]
    served = _timed(own, datasets=[file], stage=stage, packing=False, max_length=2**30)[1].train_dataset
    with Path(file).open() as lines:
        for number, line in islice(enumerate(lines), 0, None, 97):
            row = json.loads(line)
            tools = json.loads(row.get("tools", "null"))
            expected = own(row["text"]) if stage == "pt" else own.apply_chat_template(row["messages"], tools)
            has_control_text = own.eos_token in line
            if served[number]["input_ids"] != expected["input_ids"] and not has_control_text:
                raise SystemExit(f"Row {number + 1} differs from the tokenizer's own ids.")
    return result


def prepare_whole(file: str, tokenizer: str, template: str) -> dict[str, Any]:
    """No row is cut, so that all of them can be compared."""
    keys = {"datasets": [file], "tokenized_path": "saved", "packing": False, "max_length": 2**30}
    seconds, data = _timed(tokenizer_with(tokenizer, template), **keys)
    return {"seconds": seconds, "ids": digest_of(data.train_dataset["input_ids"])}


def decontaminate(file: str, tokenizer: str, stage: str, benchmarks: list[str]) -> dict[str, Any]:
    own, keys = tokenizer_with(tokenizer), {"datasets": [file], "stage": stage, "decontaminate": benchmarks}
    seconds, data = _timed(own, **keys, tokenized_path="saved")
    (report,) = data.report.datasets.values()
    return {"seconds": seconds, "cached": _timed(own, **keys)[0], "dropped": report.dropped.get(CONTAMINATED, 0)}


def _trainer(file: str, tokenizer: Any, data: dict[str, Any], **options: Any) -> Any:
    module = DataModule({"datasets": [file], "cache_dir": "cache", **data}, tokenizer)
    return SFTTrainer(**module.trainer_kwargs(tiny_model(tokenizer), arguments(**options)))


def load(file: str, tokenizer: str, streaming: bool) -> dict[str, float]:
    own = tokenizer_with(tokenizer)
    trainer = _trainer(file, own, {"packing": True, "streaming": streaming}, dataloader_num_workers=1, max_steps=10**6)
    return loader_rate(trainer.get_train_dataloader(), own.pad_token_id, 24_000_000)


def train(file: str, tokenizer: str, packing: bool) -> dict[str, float]:
    own = tokenizer_with(tokenizer, "mistral")
    own.pad_token = own.unk_token
    trainer = _trainer(file, own, {"packing": packing, "max_length": 1024}, per_device_train_batch_size=4, max_steps=4)
    return training_rate(trainer, own.pad_token_id)


def train_by_token_budget(file: str, tokenizer: str, tokens: int) -> dict[str, float]:
    own = tokenizer_with(tokenizer, "mistral")
    own.pad_token = own.unk_token
    trainer = _trainer(file, own, {"batch_tokens": tokens, "max_length": 1024}, num_train_epochs=1)
    return training_rate(trainer, own.pad_token_id)


def plan(rows: int) -> dict[str, float]:
    """Mix three datasets by tokens and pack them. That never looks at ids, so there are none."""

    def shard(seed: int, count: int = rows // 30) -> CachedShard:
        lengths, empty, path = synthetic_lengths(count, seed), np.zeros(0, np.uint8), Path(f"{seed}.shard")
        block = TokenBlock(Ragged(empty, offsets_of(lengths)), whole_spans(lengths))
        numbers, keys, flags = (
            np.arange(count, dtype=np.int32),
            np.arange(count, dtype=np.uint64),
            np.zeros(count, RowFlag.DTYPE),
        )
        path.write_bytes(serialize(EncodedShard(block, numbers, Ragged(empty, np.zeros(1, int)), numbers, keys, flags)))
        return CachedShard(path)

    entries = [{"path": name, "weight": weight} for name, weight in zip("abc", (3, 2, 1))]
    config = DataConfig(datasets=entries, mix_by="tokens", stop="all_exhausted_without_replacement", packing=True)
    store = TokenStore([(shard(seed), ShardStart(SourceFile("", ""))) for seed in range(30)], 1)
    ledgers = [RowLedger(entry, store, range(10 * at, 10 * at + 10)) for at, entry in enumerate(config.resolved()[0])]
    started = time.perf_counter()
    report = plan_run(RowPlanner(config, CutRule("whole replies", first_trained=1), "best_fit"), ledgers, []).report
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "rate": rows / seconds, "fill": report.pack_fill}


def denoise(tokenizer: str) -> dict[str, float]:
    torch.set_num_threads(1)
    collator = UL2Collator(tokenizer_with(tokenizer), max_length=512, denoisers="t5")
    rows = [
        {"input_ids": ids, "noise_key": key}
        for key, ids in enumerate(np.random.default_rng(0).integers(3, 32000, (64, 568)))
    ]
    started = time.perf_counter()
    for _ in range(300):
        batch = collator(rows)
    seconds = time.perf_counter() - started
    return {"rate": 300 * 64 * 568 / seconds, "shape": [batch["input_ids"].shape[1], batch["labels"].shape[1]]}


def megatron(file: str, tokenizer: str) -> dict[str, float]:
    """What the command does once it has the tokenizer."""
    own, started = tokenizer_with(tokenizer), time.perf_counter()
    parts, prefixes = Source.find(DatasetConfig(path=file)).parts(), {"text": "o_text_document"}
    write_pairs(
        parts,
        DocumentTokenizer.of_tokenizer(own),
        prefixes,
        append_eod=True,
        max_documents=None,
        workers=2,
        progress=int,
    )
    return {"seconds": time.perf_counter() - started}
