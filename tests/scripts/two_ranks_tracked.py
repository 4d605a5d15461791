"""Tracked runs on two ranks. Each writes what its model was given to `rank<N>.json`."""

import json
import os
import sys
from pathlib import Path

from transformers import AutoTokenizer, Trainer
from trl import SFTConfig, SFTTrainer

from tests.samples import arguments, tiny
from tests.tracked import Witness
from tuning_data import DataModule
from tuning_data.adapters.distributed import end_process_group

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
steps = {"max_steps": 4, "logging_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
saves = {"save_strategy": "steps", "save_steps": 2}


def run(kind, args, **keys):
    recipe = {"datasets": ["a.jsonl", "b.jsonl"], "cache_dir": "cache", "track": True, "max_length": 16, **keys}
    trainer = kind(**DataModule(recipe, tokenizer).trainer_kwargs(tiny("llama"), args))
    witness = Witness(trainer)
    if kind is SFTTrainer and not trainer.is_world_process_zero():  # as a subclass may log on one rank only
        trainer.log = lambda *_: None
    trainer.train()
    places = {step: witness.places(step) for step in witness.inputs}
    return {"places": places, "losses": witness.losses, "history": trainer.state.log_history}


dispatched = {"accelerator_config": {"dispatch_batches": True}, "ddp_find_unused_parameters": True}
results = {
    "indexed": run(Trainer, arguments(output_dir="indexed", **steps, **dispatched)),
    "stream": run(
        SFTTrainer, arguments(SFTConfig, output_dir="stream", **steps, **saves), streaming=True, packing=True
    ),
}
Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
end_process_group()
