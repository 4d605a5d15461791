"""Forks after this process has started the thread pools of torch and of the tokenizer. Prints the rows that came."""

import multiprocessing
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.samples import sentences, write_jsonl
from tuning_data import DataModule
from tuning_data.encode.tokenizer import fast
from tuning_data.read import shards


def uses_torch(row):
    torch.ones(1_000_000).sum()
    if multiprocessing.parent_process():
        Path("handler_ran_in_a_fork").touch()
    return row


torch.set_num_threads(2)
uses_torch({})
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer(sentences(200))

shards.SHARD_BYTES = 4096
rows = write_jsonl("a.jsonl", [{"prompt": text, "completion": " yes"} for text in sentences(400)])
# Workers are started only after the first half megabyte.
long_rows = write_jsonl("b.jsonl", [{"prompt": text, "completion": " yes" * 500} for text in sentences(400)])
for fast.WORTH_LOADING_CHARS in (10**9, 0):  # with the user's tokenizer, and with a fast encoder
    keys = {"cache_dir": f"cache{fast.WORTH_LOADING_CHARS}", "num_workers": 2}
    stream = DataModule({"datasets": [rows], "streaming": True, "eval_size": 100, **keys}, tokenizer)
    loader = stream.train_dataloader(10, num_workers=2, multiprocessing_context="fork")
    print(sum(len(batch["input_ids"]) for batch in loader))
    print(
        len(DataModule({"datasets": [{"path": long_rows, "handlers": [uses_torch]}], **keys}, tokenizer).train_dataset)
    )
