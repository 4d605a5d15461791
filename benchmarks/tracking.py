"""What `track` adds to a step. That is less than runs differ by, so two trainers take turns at the same steps."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore
from typing import Any

import numpy as np
import torch
import transformers
import trl

from benchmarks.common import arguments, tiny_model, tokenizer_with
from tuning_data import DataModule

_STEPS = 30
_TRAINERS = {
    "SFTTrainer": (trl.SFTTrainer, trl.SFTConfig),
    "Trainer": (transformers.Trainer, transformers.TrainingArguments),
}


def step(files: list[str], tokenizer: str, trainer: str) -> dict[str, float]:
    """The processor's time for a step and its log entry, on one thread, and the bytes that it writes."""
    torch.set_num_threads(1)
    own, (kind, config) = tokenizer_with(tokenizer), _TRAINERS[trainer]
    first, second = Semaphore(0), Semaphore(0)
    clocks, runs = {False: _Clock(first, second), True: _Clock(second, first)}, []
    for track, clock in clocks.items():
        keys = {"datasets": files, "cache_dir": "cache", "packing": True, "max_length": 512, "track": track}
        args = arguments(config, per_device_train_batch_size=1, max_steps=_STEPS, logging_steps=1)
        args.train_sampling_strategy = "sequential"
        runs.append(kind(**DataModule(keys, own).trainer_kwargs(tiny_model(own), args)))
        runs[-1].add_callback(clock)
    with ThreadPoolExecutor() as pool:
        first.release()
        list(pool.map(lambda run: run.train(), runs))
    untracked, tracked = (np.diff(clock.starts)[2:] for clock in clocks.values())
    result = {"seconds": np.median(untracked) * np.median(tracked / untracked), "untracked": np.median(untracked)}
    for name in ("rows", "text"):
        result[name] = sum(file.stat().st_size for file in Path("out/_track").glob(f"*/{name}-*")) / _STEPS
    return result


class _Clock(transformers.TrainerCallback):
    """Waits for its turn before each step, and then gives the other trainer one."""

    def __init__(self, own: Semaphore, other: Semaphore) -> None:
        self._own, self._other = own, other
        self.starts: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._own.acquire(timeout=60)  # the other may have failed
        self.starts.append(time.thread_time())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._other.release()
