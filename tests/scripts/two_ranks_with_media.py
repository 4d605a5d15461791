"""Two ranks take a step in which only one has media. Rank 0 writes how far the gradients are from one process's."""

import json
import os
from pathlib import Path

import trl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.media.families import family
from tests.media.rows import gradient_of, summed_loss
from tests.samples import arguments, user
from tuning_data import ConfigError, DataModule
from tuning_data.adapters.distributed import end_process_group

RANK = int(os.environ["RANK"])
ROWS = json.loads(Path("rows.json").read_text())


def module(name, rows, **keys):
    processor = family(name).processor
    return DataModule({"datasets": [rows], "cache_dir": "cache", **keys}, processor.tokenizer, processor)


def sharded(name):
    """Each layer of each tower is gathered when it is run, as under FSDP2."""
    model, mesh = family(name).model(), init_device_mesh("cpu", (2,))
    for layer in [each for each in model.modules() if type(each).__name__.endswith(("Layer", "Block"))]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def error_of_a_step(name, **keys):
    """Row 0 is text, and row 1 has media."""
    rows = ROWS[name]
    model, whole = sharded(name), family(name).model()
    kwargs = module(name, rows, **keys).trainer_kwargs(model, arguments())
    served = sorted(kwargs["train_dataset"], key=lambda row: len(row.get("images", ())) + len(row.get("audios", ())))
    assert len(served) == 2
    summed_loss(model, [kwargs["data_collator"]([served[RANK]])])
    gradient = 2 * gradient_of(model)  # FSDP takes the mean over the ranks
    plain = module(name, rows)
    plain.collator.stand_ins = ()
    summed_loss(whole, [plain.collator([row]) for row in plain.train_dataset])
    expected = gradient_of(whole)
    return float((gradient - expected).norm() / expected.norm())


def loss_of_pairs(kind, stage):
    """Plain data parallelism needs every weight's gradient on every rank too, unless it is told to look."""
    sides = {"chosen": "a", "rejected": "b"}
    rows = [
        {"prompt": [user("<image>")], "images": ROWS["qwen3_vl"][1]["images"], **sides},
        {"prompt": [user("c")], **sides},
    ]
    options = {"per_device_train_batch_size": 1 if stage == "dpo" else 2, "train_sampling_strategy": "sequential"}
    args = arguments(
        getattr(trl, f"{kind}Config"), max_steps=2, learning_rate=0, ddp_find_unused_parameters=False, **options
    )
    kwargs = module("qwen3_vl", rows, stage=stage).trainer_kwargs(family("qwen3_vl").model(), args)
    return getattr(trl, f"{kind}Trainer")(**kwargs, ref_model=family("qwen3_vl").model()).train().training_loss


def refusal_of_prompts():
    rows = [{"prompt": [user("<image>")], "images": ROWS["qwen3_vl"][1]["images"]}, {"prompt": [user("c")]}]
    args = arguments(trl.GRPOConfig, num_generations=2)
    module("llava", rows, stage="prompt").trainer_kwargs(family("llava").model(), args)
    try:
        module("llava", rows, stage="prompt").trainer_kwargs(sharded("llava"), args)
    except ConfigError as error:
        return str(error)


arguments()  # which starts the process group
results = {
    "errors": [
        error_of_a_step("llava"),
        error_of_a_step("qwen2_audio"),
        error_of_a_step("qwen3_vl", packing=True, max_length=int(Path("longest.txt").read_text())),
    ],
    "losses": [loss_of_pairs("DPO", "dpo"), loss_of_pairs("KTO", "kto")],
    "refusal": refusal_of_prompts(),
}
if RANK == 0:
    Path("results.json").write_text(json.dumps(results))
end_process_group()
