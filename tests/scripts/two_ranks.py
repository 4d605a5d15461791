"""Run by `accelerate launch` on two processes. Each rank writes what it saw to `rank<N>.json`."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from transformers import AutoTokenizer, Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer
from trl import SFTConfig, SFTTrainer

from tests.samples import arguments, numbered, tiny_llama, tiny_t5
from tuning_data import DataModule

RANK = int(os.environ["RANK"])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


def logged(row):
    with open(f"encoded{os.environ['RANK']}", "a") as log:
        log.write(".")
    return row


def train(kind, data, args, resume=None):
    model, seen = tiny_llama(tokenizer, attention_dropout=0.3), []
    model.model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["input_ids"].tolist()), with_kwargs=True
    )
    kind(**data.trainer_kwargs(model, args)).train(resume)
    return {"batches": seen, "weights": [each.flatten()[:200].tolist() for each in model.parameters()]}


def module(rows, own_tokenizer=tokenizer, **keys):
    return DataModule({"datasets": [rows], "cache_dir": "cache", **keys}, own_tokenizer)


args = arguments(SFTConfig, num_train_epochs=1, per_device_train_batch_size=2, activation_checkpointing=False)
results = {"world_size": args.world_size}
results["indexed"] = train(
    SFTTrainer, module({"path": numbered(20), "handlers": [logged]}, tokenized_path="saved"), args
)

uneven = [{"input_ids": [number] * (3 + number % 6)} for number in range(10, 58)]
budget = arguments(num_train_epochs=1)
results["budget"] = train(Trainer, module(uneven, max_length=8, batch_tokens=40), budget)

for workers in (0, 2):
    keys = {"max_steps": 8, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3, "save_steps": 3}
    keys |= {"save_strategy": "steps", "dataloader_num_workers": workers, "output_dir": f"out{workers}"}
    for resume in (None, f"out{workers}/checkpoint-3"):
        stream = module(uneven, streaming=True, buffer_size=8)
        results[f"stream {workers} {bool(resume)}"] = train(Trainer, stream, arguments(**keys), resume)

t5 = AutoTokenizer.from_pretrained("google-t5/t5-small")
for streaming in (False, True):
    data = module(numbered(16, 30), t5, stage="ul2", max_length=32, ul2={"denoisers": "t5"}, streaming=streaming)
    keys = {"max_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = Seq2SeqTrainer(**data.trainer_kwargs(tiny_t5(t5), arguments(Seq2SeqTrainingArguments, **keys)))
    with torch.no_grad():
        alone = float(trainer.model(**data.collator(list(data.train_dataset)[:8])).loss)
    results[f"ul2 {streaming}"] = [trainer.train().training_loss, alone]

accelerator = Accelerator(cpu=True)
for name, keys in (("loop", {}), ("stream loop", {"streaming": True})):
    model, loader = accelerator.prepare(
        tiny_llama(tokenizer), module(numbered(7 + (not keys)), **keys).train_dataloader(1)
    )
    results[name] = []
    for batch in loader:
        accelerator.backward(loss := model(**batch).loss)
        results[name].append([int(batch["input_ids"][0, 0]), loss.item()])

Path(f"rank{RANK}.json").write_text(json.dumps(results))
