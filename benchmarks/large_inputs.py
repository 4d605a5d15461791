"""Costs that must not grow with the wrong thing: one fault in a long document, and the size of a Megatron `.bin`."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

from benchmarks.common import tokenizer_with
from tuning_data import DataModule
from tuning_data.store.megatron import Index


def control_characters(
    file: str, tokenizer: str, stage: str = "pt", count: int = 1, characters: int = 8_000_000
) -> dict[str, float]:
    """Prepare one document, made of the `text`s of a file: as it is, and with `count` control characters.

    The tokenizer should be one whose vocabulary lacks them, such as SmolLM2's. Each time is the best of three.
    """
    own, clean = tokenizer_with(tokenizer), _document(file, characters)
    step = len(clean) // (count + 1) + 1
    faulty = "\x04".join(clean[start : start + step] for start in range(0, len(clean), step))
    times = [[_seconds_to_prepare(text, own, stage) for text in (clean, faulty)] for _ in range(3)]
    clean_seconds, seconds = map(min, zip(*times))
    return {"seconds": seconds, "clean_seconds": clean_seconds, "ratio": seconds / clean_seconds}


def _document(file: str, characters: int) -> str:
    texts, size = [], 0
    with Path(file).open() as lines:
        while size < characters:
            texts.append(json.loads(next(lines))["text"])
            size += len(texts[-1])
    return "".join(texts)[:characters].translate({code: " " for code in range(32) if chr(code) not in "\n\t"})


def _seconds_to_prepare(text: str, tokenizer: Any, stage: str) -> float:
    row = {"text": text} if stage == "pt" else {"prompt": "Recite the manual.\n", "completion": text}
    with TemporaryDirectory(dir=".") as folder:
        Path(folder, "a.jsonl").write_text(json.dumps(row))
        config = {"datasets": [f"{folder}/a.jsonl"], "stage": stage, "cache_dir": f"{folder}/cache", "num_workers": 1}
        started = time.perf_counter()
        DataModule(config, tokenizer).prepare()
        return time.perf_counter() - started


def large_bin(tokenizer: str, gibibytes: int = 256) -> dict[str, float]:
    """Prepare a sparse `.bin` and serve rows from all over it. `address_space` counts in sizes of the file."""
    own, tokens, prefix = tokenizer_with(tokenizer), 1 << 20, Path("large").absolute()
    documents, tokens_file = (gibibytes << 30) // (2 * tokens), prefix.with_suffix(".bin")
    with prefix.with_suffix(".idx").open("wb") as index, tokens_file.open("wb") as ids:
        Index(np.dtype("<u2"), np.full(documents, tokens, np.int32), np.arange(documents + 1)).write(index)
        ids.truncate(gibibytes << 30)
    try:
        config = {"datasets": [str(prefix)], "stage": "pt", "cache_dir": "cache", "max_length": tokens}
        started = time.perf_counter()
        rows = DataModule(config | {"packing": False}, own).train_dataset
        seconds = time.perf_counter() - started
        for row in range(0, len(rows), len(rows) // 16):
            rows[row]
        mapped = [each.size for each in psutil.Process().memory_maps(grouped=False) if each.path == str(tokens_file)]
    finally:
        tokens_file.unlink()
    return {"seconds": seconds, "mappings": float(len(mapped)), "address_space": sum(mapped) / (gibibytes << 30)}
