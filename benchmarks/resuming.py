"""How long a resumed stream keeps a trainer waiting, from `train` to its first step. The model's work is left out."""

import time
from typing import Any

import datasets
import torch
from trl import SFTTrainer

from benchmarks.common import arguments, tiny_model, tokenizer_with
from tuning_data import DataModule

_FIRST_LAYOUT = {"dataloader_num_workers": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
_LAYOUTS = {
    "same": _FIRST_LAYOUT,
    "fewer": {"dataloader_num_workers": 0, "per_device_train_batch_size": 8},
    "uneven": {"dataloader_num_workers": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
}


def ours(file: str, tokenizer: str, steps: int) -> dict[str, float]:
    own = tokenizer_with(tokenizer)

    def trainer(**options: Any) -> Any:
        data = DataModule({"datasets": [file], "streaming": True, "packing": True}, own)
        return SFTTrainer(**data.trainer_kwargs(tiny_model(own), arguments(**options)))

    whole = _batches_of_last_step(trainer(**_FIRST_LAYOUT, max_steps=steps + 1), save_steps=steps)[1]
    results = {}
    for name, layout in _LAYOUTS.items():
        resumed = trainer(**layout, max_steps=steps + 1)
        results[name], batches = _batches_of_last_step(resumed, f"out/checkpoint-{steps}")
        if batches != whole:
            raise SystemExit(f"The step after resuming on the {name} layout holds other tokens.")
    return results


def trl(file: str, tokenizer: str, steps: int) -> dict[str, float]:
    own = tokenizer_with(tokenizer)

    def trainer() -> Any:
        dataset = datasets.load_dataset("json", data_files=file, split="train", streaming=True)
        layout = _FIRST_LAYOUT | {"dataloader_num_workers": 1}  # it cannot split one file
        config = arguments(assistant_only_loss=True, packing=True, max_length=2048, max_steps=steps + 1, **layout)
        return SFTTrainer(tiny_model(own), config, train_dataset=dataset, processing_class=own)

    _batches_of_last_step(trainer(), save_steps=steps)
    return {"seconds": _batches_of_last_step(trainer(), f"out/checkpoint-{steps}")[0]}


def _batches_of_last_step(trainer: Any, resume: str | None = None, save_steps: int = 0) -> tuple[float, list[int]]:
    """When the step had its batches, and their trained tokens."""
    tokens: list[int] = []
    started, times = time.perf_counter(), []

    def note(model: Any, batch: dict[str, Any], *_: Any) -> torch.Tensor:
        if trainer.state.global_step == trainer.args.max_steps - 1:
            times.append(time.perf_counter() - started)
            tokens.extend(batch["labels"][batch["labels"] >= 0].tolist())
        return torch.zeros(())

    if save_steps:
        trainer.args.save_strategy, trainer.args.save_steps = "steps", save_steps
    trainer.training_step = note
    trainer.train(resume)
    return times[0], tokens
