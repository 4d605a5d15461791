"""Whole runs of `tuning-data train` that end after one step, so that their time is that of starting."""

import json
import subprocess
import sys
import time
from pathlib import Path


def dpo(file: str, model: str, workers: int | None = None) -> dict[str, float]:
    data = {"stage": "dpo", "datasets": [file], "cache_dir": "cache", "max_length": 512, "num_workers": workers}
    training = {"max_steps": 1, "per_device_train_batch_size": 1, "save_strategy": "no", "report_to": []}
    Path("recipe.yaml").write_text(json.dumps({"model": model, "data": data, "training": training}))

    def seconds(*overrides: str) -> float:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "tuning_data", "train", "recipe.yaml", *overrides], check=True)
        return time.perf_counter() - started

    result = {"seconds": seconds(), "loss": json.loads(Path("out/train_results.json").read_text())["train_loss"]}
    if workers is None:
        result |= {"again": seconds(), "changed": seconds("training.learning_rate=1e-5", "training.output_dir=other")}
    return result
