"""Costs that must follow the work, and not the size or number of the sources."""

import gzip
import io
import json
import os
import resource
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.json
import pyarrow.parquet
import transformers
from PIL import Image

from benchmarks.common import tokenizer_with
from benchmarks.measure import peak_megabytes, restart_peak
from tests.servers import TOKEN, FileServer
from tuning_data import DataModule


def _lines(file: str, count: int) -> list[bytes]:
    with Path(file).open("rb") as lines:
        return list(islice(lines, count))


def _saved_as(suffix: str, lines: list[bytes], group_rows: int) -> bytes:
    content = b"".join(lines)
    if suffix == "parquet":
        table, file = pyarrow.json.read_json(pyarrow.BufferReader(content)), io.BytesIO()
        pyarrow.parquet.write_table(table, file, row_group_size=group_rows)
        return file.getvalue()
    return gzip.compress(content, 1) if suffix.endswith("gz") else content


def _seconds(tokenizer: Any, processor: Any = None, **keys: Any) -> float:
    started = time.perf_counter()
    DataModule({"cache_dir": "cache"} | keys, tokenizer, processor).prepare()
    return time.perf_counter() - started


def warm_start(file: str, tokenizer: str, saved: bool) -> dict[str, float]:
    own, keys = tokenizer_with(tokenizer), {"datasets": [file], "tokenized_path": "saved" if saved else None}
    cold, before = _seconds(own, **keys), psutil.Process().io_counters().read_chars
    seconds = _seconds(own, **keys)
    read = psutil.Process().io_counters().read_chars - before
    return {"cold": cold, "seconds": seconds, "read": read / 1e6, "size": Path(file).stat().st_size / 1e6}


def warm_start_with_images(tokenizer: str, rows: int, missing: int) -> dict[str, float]:
    own = tokenizer_with(tokenizer, "llava_next")
    own.add_special_tokens({"additional_special_tokens": ["<image>"]})
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    images = transformers.CLIPImageProcessorPil()
    processor = transformers.LlavaProcessor(images, own, chat_template=own.chat_template, **options)
    messages = [{"role": "user", "content": "<image>What is this?"}, {"role": "assistant", "content": "Noise."}]
    with Path("rows.jsonl").open("w") as file:
        for row in range(rows):
            print(json.dumps({"messages": messages, "images": [f"{row}.jpg"]}), file=file)
            if row >= missing:
                Image.fromarray(np.random.default_rng(row).integers(0, 255, (96, 96, 3), np.uint8)).save(f"{row}.jpg")
    cold, seconds = (_seconds(own, processor, datasets=["rows.jsonl"], on_bad_row="skip") for _ in range(2))
    return {"cold": cold, "seconds": seconds}


def many_files(file: str, tokenizer: str, rows: int, files: int, streaming: bool = False) -> dict[str, float]:
    own, lines = tokenizer_with(tokenizer), _lines(file, rows)
    Path("rows").mkdir()
    for number in range(files):
        Path(f"rows/{number:05}.jsonl").write_bytes(b"".join(lines[number::files]))
    time.sleep(0.1)
    if not streaming:
        return {"seconds": _seconds(own, datasets=["rows"]), "warm": _seconds(own, datasets=["rows"])}
    started = time.perf_counter()
    served = sum(1 for _ in DataModule({"datasets": ["rows"], "streaming": True}, own).train_dataset)
    return {"seconds": time.perf_counter() - started, "rows": served}


_STREAM_FROM_THE_HUB = """
import sys, transformers, tuning_data
keys = {"datasets": [{"path": "team/set", "token": sys.argv[2]}], "streaming": True}
data = tuning_data.DataModule(keys, transformers.AutoTokenizer.from_pretrained(sys.argv[1]))
print(sum(1 for _ in data.train_dataset))
"""


def hub_stream(file: str, tokenizer: str, rows: int, suffix: str) -> dict[str, float]:
    """One pass, from a server on loopback that answers as the Hub does."""
    tokenizer_with(tokenizer).save_pretrained("tokenizer")
    content = _saved_as(suffix, _lines(file, rows), group_rows=1000)
    with FileServer() as server:
        server.commit({f"train.{suffix}": content})
        variables = os.environ | server.variables(Path("home").absolute()) | {"HF_HUB_OFFLINE": "0"}
        served = subprocess.check_output(
            [sys.executable, "-c", _STREAM_FROM_THE_HUB, "tokenizer", TOKEN], env=variables
        )
    if int(served) < 0.99 * rows:
        raise SystemExit(f"Only {int(served)} of {rows} rows were served.")
    return {"downloaded": server.bytes_sent / 1e6, "size": len(content) / 1e6, "requests": float(server.gets)}


def many_datasets(file: str, tokenizer: str, datasets: int, suffix: str) -> dict[str, float]:
    """Each has eight files of 4 MB. The memory is what the first 30,000 rows add to the process."""
    own = tokenizer_with(tokenizer)
    Path("rows").write_bytes(_saved_as(suffix, _lines(file, 3500), group_rows=3500))
    for dataset in range(datasets):
        Path(str(dataset)).mkdir()
        for number in range(8):
            Path(f"{dataset}/{number}.{suffix}").hardlink_to("rows")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    before, started = restart_peak(), time.perf_counter()
    data = DataModule({"datasets": list(map(str, range(datasets))), "streaming": True}, own)
    for _ in islice(data.train_dataset, 30_000):
        pass
    return {"seconds": time.perf_counter() - started, "added": peak_megabytes() - before}


def skipped_rows(file: str, tokenizer: str, megabytes: int) -> dict[str, float]:
    """After some good rows come that many megabytes of rows that lack their last bracket."""
    own, lines = tokenizer_with(tokenizer), _lines(file, 1000)
    with Path("rows.jsonl").open("wb") as rows:
        rows.writelines(lines)
        for line in cycle(lines):
            if rows.write(line[:-2] + b"\n") and rows.tell() > megabytes * 1e6:
                break
    before = restart_peak()
    return {"seconds": _seconds(own, datasets=["rows.jsonl"], on_bad_row="skip"), "added": peak_megabytes() - before}
