"""Two ranks take a step with `share_prefixes` and without. Rank 0 writes how far the gradients differ."""

import json
from pathlib import Path

import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.adapters.test_sharing import SFT, FirstStep, one_step, pairs
from tests.traces import traces
from tuning_data import DataModule
from tuning_data.adapters.distributed import end_process_group


def gradient(name, rows, batch_size, **keys):
    data = DataModule({"datasets": [rows], "cache_dir": "cache", **SFT, **keys}, AutoTokenizer.from_pretrained("model"))
    options = {"per_device_train_batch_size": batch_size, "activation_checkpointing": True}
    model = AutoModelForCausalLM.from_pretrained("model")
    kwargs = data.trainer_kwargs(model, one_step(getattr(trl, f"{name}Config"), **options))
    assert kwargs["args"].world_size == 2
    return FirstStep(getattr(trl, f"{name}Trainer")(**kwargs)).gradient


def error(shared, plain):
    return float((shared - plain).norm() / plain.norm())


plain = gradient("SFT", traces(4), 6)  # each trace is three rows
errors = {
    "sft": error(gradient("SFT", traces(4), 2, share_prefixes=True), plain),
    "stream": error(gradient("SFT", traces(4), 2, share_prefixes=True, streaming=True), plain),
    "dpo": error(*(gradient("DPO", pairs(4), 2, stage="dpo", share_prefixes=on) for on in (True, False))),
}
Path("errors.json").write_text(json.dumps(errors))
end_process_group()
