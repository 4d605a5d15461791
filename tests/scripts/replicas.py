"""Run on several ranks, with a job and its arguments. Each rank writes what it was served to `<job>-<rank>.json`."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs, ParallelismConfig
from accelerate.data_loader import prepare_data_loader
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, Trainer, TrainingArguments

from tests.phased import KINDS_OF_DATA, PHASED
from tests.samples import arguments, numbered, tiny_llama
from tests.stream.steps import MIX, hardware, rows_of, steps_of
from tuning_data import DataModule

KINDS = Trainer, TrainingArguments


def data_of(tokenizer):
    keys = {"streaming": True, "buffer_size": 40, "packing": True, "max_length": 12, "cache_dir": "cache"}
    return DataModule({"datasets": MIX, "stop": "all_exhausted_without_replacement", **keys}, tokenizer)


def trained(tokenizer, layout, resume=None, kinds=KINDS, **options):
    return steps_of(kinds, data_of(tokenizer), tiny_llama(tokenizer), resume, **hardware(*layout), **options)


def looped(accelerator, tokenizer, workers, batch_size, state=None, **given):
    """Each batch's rows, and the position after it."""
    loader = accelerator.prepare(data_of(tokenizer).train_dataloader(batch_size, num_workers=workers, **given))
    if state:
        loader.load_state_dict(state)
    return [(rows_of(batch), loader.state_dict()) for batch in loader]


def first_start(tokenizer):
    steps, accelerator = trained(tokenizer, (2, 3, 1)), Accelerator(cpu=True)
    loop = looped(accelerator, tokenizer, 2, 3)
    results = {"trainer": steps, "loop": loop}
    results["loop's last steps"] = [looped(accelerator, tokenizer, 2, 3, state) for _, state in loop[-4:-1]]
    results["loop's last steps, changed"] = looped(accelerator, tokenizer, 0, 2, loop[-4][1])
    results["own rank"] = looped(accelerator, tokenizer, 0, 3, rank=0, world_size=1)
    indexed = DataModule({"datasets": [numbered(8)], "cache_dir": "cache"}, tokenizer)
    given = {"rank": accelerator.process_index, "world_size": 2}
    loaders = accelerator.prepare(indexed.train_dataloader(2), indexed.train_dataloader(2, **given))
    results["indexed"] = [list(map(rows_of, accelerator.skip_first_batches(loader, 1))) for loader in loaders]
    # Accelerate refuses to build a mesh on CPUs, but uses one that it has.
    for name in ("tp", "cp"):
        results[name] = one_replica(tokenizer, init_device_mesh("cpu", (2,), mesh_dim_names=(name,)))
    return results


def one_replica(tokenizer, mesh):
    def with_mesh(**keys):
        trainer = Trainer(**keys)
        trainer.accelerator.state.device_mesh = mesh
        return trainer

    def with_mesh_in_its_loader(**keys):
        trainer = Trainer(**keys)
        loader = DataLoader(trainer.train_dataset, 3, collate_fn=trainer.data_collator)
        trainer.get_train_dataloader = lambda: prepare_data_loader(loader, torch_device_mesh=mesh)
        return trainer

    keys = {"kinds": (with_mesh, TrainingArguments), "output_dir": "replica"}
    results = {"trainer": trained(tokenizer, (0, 3, 1), **keys)}
    keys |= {"kinds": (with_mesh_in_its_loader, TrainingArguments), "save_strategy": "steps"}
    results["resumed"] = trained(tokenizer, (0, 3, 1), "replica/checkpoint-3", **keys)
    results["resumed again"] = trained(tokenizer, (0, 3, 1), "replica/checkpoint-6", **keys)
    accelerator = Accelerator(cpu=True)
    accelerator.state.device_mesh = mesh
    return results | {"loop": looped(accelerator, tokenizer, 0, 3)}


def resumed(tokenizer, state):
    steps = trained(tokenizer, (1, 2, 1), "out/checkpoint-3")
    return {"trainer": steps, "loop": looped(Accelerator(cpu=True), tokenizer, 1, 2, json.loads(state))}


def phases(tokenizer):
    results = {}
    for name, keys in KINDS_OF_DATA.items():
        data = DataModule(PHASED | keys | {"cache_dir": "cache"}, tokenizer)
        results[name] = steps_of(
            KINDS, data, tiny_llama(tokenizer), **hardware(2, 4, 1), max_steps=25, save_strategy="no"
        )
        results[f"{name}, in a loop"] = list(map(rows_of, Accelerator(cpu=True).prepare(data.train_dataloader(4))))
    return results


def on_gpus(tokenizer):
    gloo = InitProcessGroupKwargs(backend="gloo")  # with which both ranks can use one GPU
    accelerator = Accelerator(parallelism_config=ParallelismConfig(tp_size=2), kwargs_handlers=[gloo])
    batches = list(islice(data_of(tokenizer).train_dataloader(3), 8))
    assert all(batch["input_ids"].device == accelerator.device for batch in batches)
    keys = {"use_cpu": False, "ddp_backend": "gloo", "parallelism_config": accelerator.parallelism_config}
    args = arguments(max_steps=8, per_device_train_batch_size=3, **keys)
    loader = Trainer(**data_of(tokenizer).trainer_kwargs(tiny_llama(tokenizer), args)).get_train_dataloader()
    return {"loop": list(map(rows_of, batches)), "trainer": list(map(rows_of, islice(loader, 8)))}


if __name__ == "__main__":
    job, folder, *rest = sys.argv[1:]
    results = globals()[job](AutoTokenizer.from_pretrained(folder), *rest)
    Path(f"{job}-{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
