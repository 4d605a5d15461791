"""Seeing which rows a stream serves in each step, here and on real ranks."""

import torch

from tests.samples import arguments, numbered

UNEVEN = [{"input_ids": [number] * (2 + number % 7)} for number in range(10, 250)]
MIX = [{"path": UNEVEN, "weight": 2, "repeats": 1.5}, {"path": numbered(90, first=300), "weight": 1}]


def rows_of(batch):
    """Without the padding, which depends on the other rows of a batch."""
    return [tuple(index for index in line if index > 2) for line in batch["labels"].tolist()]


def steps_of(kinds, data, model, resume=None, column="labels", **options):
    """The rows of each optimizer step."""
    keys = {"max_steps": 8, "save_strategy": "no" if resume else "steps", "save_steps": 3}
    trainer, steps = kinds[0](**data.trainer_kwargs(model, arguments(kinds[1], **keys | options))), {}

    def note(_, inputs, *__):
        steps.setdefault(trainer.state.global_step, []).extend(rows_of({"labels": inputs[column]}))
        return torch.zeros(())

    trainer.training_step = note
    trainer.train(resume)
    return list(steps.values())


def hardware(workers, batch_size, accumulation):
    keys = "dataloader_num_workers", "per_device_train_batch_size", "gradient_accumulation_steps"
    return dict(zip(keys, (workers, batch_size, accumulation)))
