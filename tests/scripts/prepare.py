"""Prepare `a.jsonl` and print its first ids. Variables steer it: BEHAVIOUR of the handler, CACHE, and GROUP_TIMEOUT."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
from transformers import AutoTokenizer

from tuning_data import DataError, DataModule


def handler(row):
    behaviour = os.environ.get("BEHAVIOUR")
    if row["input_ids"][0] == 100:
        print("building", flush=True)
        time.sleep(6 if behaviour == "slow" else 1.5 if behaviour else 0)
        if behaviour == "fail":
            raise ValueError("the builder's own words")
    if behaviour == "die" and row["input_ids"][0] == int(os.environ.get("DIE_AT", 100)):
        os.kill(int(os.environ["MAIN_PID"]), signal.SIGKILL)
        time.sleep(60)  # or this worker could finish its shard before it notices that it is an orphan
    return row


os.environ["MAIN_PID"] = str(os.getpid())
config = {"datasets": [{"path": "a.jsonl", "handlers": [handler]}], "cache_dir": os.environ.get("CACHE", "cache")}
data = DataModule(config | {"tokenized_path": os.environ.get("SAVED")}, AutoTokenizer.from_pretrained(sys.argv[1]))
if timeout := os.environ.get("GROUP_TIMEOUT"):
    torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=120))
    group = torch.distributed.new_group(timeout=timedelta(seconds=int(timeout)))
try:
    data.prepare()
except DataError as error:
    sys.exit(f"DataError: {error}")
if timeout:
    torch.distributed.barrier(group)
print("rows", len(data.train_dataset), data.train_dataset[0]["input_ids"][0])
