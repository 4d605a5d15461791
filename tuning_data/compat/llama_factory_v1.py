"""The YAML of LLaMA-Factory's v1 trainers, and the lists of datasets that it names."""

import os
import re
from pathlib import Path
from typing import Any

from tuning_data.compat.draft import BY_THE_LAUNCHER, OWN_TRUNCATION, Draft, column, optional, rendered
from tuning_data.compat.keys import NUMBER, Keys, carry, items
from tuning_data.compat.llama_factory_training import (
    carry_adapters,
    carry_bits,
    carry_loss_and_trainer_keys,
    carry_trust,
    lora_targets,
)
from tuning_data.compat.registry import downloaded
from tuning_data.compat.trainer_keys import carry_model_keys
from tuning_data.config.recipe import read_keys

NAME = "LLaMA-Factory v1"

_LAYOUTS: dict[str, dict[str, Any]] = {
    "alpaca": {  # unlike their older trainers, it puts nothing between the two
        "format": "alpaca",
        "handlers": [rendered("instruction", f"{{{{ {column('instruction')} }}}}{{{{ {optional('input')} or '' }}}}")],
        "columns": {"input": None},
    },
    "sharegpt": {"format": "sharegpt"},
    "pair": {"format": "preference", "columns": {"prompt": None}},  # both sides are whole conversations
}
# Whether a batch is filled up to a number of tokens.
_BATCHINGS = {"normal": False, "padding_free": False, "dynamic_batching": True, "dynamic_padding_free": True}
_DEFAULTS = {"learning_rate": 1e-4, "lr_scheduler_type": "constant", "weight_decay": 0.01, "logging_steps": 1}
_RENAMED = {"enable_activation_checkpointing": "activation_checkpointing", "dist_timeout": "ddp_timeout"}


def recognises(keys: dict[str, Any]) -> bool:
    has_own_key = bool(keys.keys() & {"model", "model_class", "cutoff_len"})
    return has_own_key and ("train_dataset" in keys or {"model_class", "eval_dataset"} <= keys.keys())


def translate_data(theirs: Keys, draft: Draft) -> None:
    data = draft.data
    for key, ours in (("train_dataset", "datasets"), ("eval_dataset", "eval_datasets")):
        data[ours] = [_entry(name, each, draft) for name, each in _listed(theirs, key).items()]
    for entry in data["eval_datasets"]:
        if any(entry["name"] and entry["name"] == other["name"] for other in data["datasets"]):
            entry["name"] += "_eval"
    data["stage"] = _stage(theirs, data["datasets"] + data["eval_datasets"])
    draft.notes.append(
        f"A v1 config does not name its stage, so {data['stage']} is assumed. To choose another, add an override such "
        "as stage=dpo."
    )
    data["max_length"] = theirs.take("cutoff_len", int, 2048)
    template, named = theirs.take("custom_chat_template", str), theirs.take("template", str)
    data["chat_template"] = template or (named and draft.template_named(named, f"`template: {named}`")) or None
    if theirs.choose("batching_strategy", _BATCHINGS):
        size = theirs.peek("micro_batch_size")
        data["batch_tokens"] = data["max_length"] * (size if isinstance(size, int) else 1)
    theirs.drop("batching_workers")
    draft.notes.append(OWN_TRUNCATION)


def _listed(theirs: Keys, key: str) -> dict[str | None, Keys]:
    """A YAML file lists datasets by name. Anything else is one dataset."""
    path = theirs.take(key, str)
    if not path or not path.endswith((".yaml", ".yml")):
        return {None: Keys({"path": path, "source": "local"}, key)} if path else {}
    file, (repository, _, name) = Path(path), path.rpartition("/")
    if re.fullmatch(r"\w[^/]*/[^/]+", repository) and not os.path.lexists(path):
        file = downloaded(repository, name, f"{key}: {path} is no file here, and the Hub does not give it")
    return {name: Keys(entry, f"{path}, {name}") for name, entry in read_keys(file).items()}


def _entry(name: str | None, theirs: Keys, draft: Draft) -> dict[str, Any]:
    entry = {"name": name, "path": theirs.need("path", str), "split": theirs.take("split", str)}
    if theirs.choose("source", {"hf_hub": True, "local": False}, "hf_hub") and not os.path.lexists(entry["path"]):
        entry["hub"] = "huggingface"
    entry |= theirs.choose("converter", _LAYOUTS) or {}
    size, weight = theirs.take("size", int), theirs.take("weight", NUMBER)
    entry |= {"num_samples": size * (weight or 1) // 1} if size else {"repeats": weight}
    if size or weight:
        draft.notes.append("`size` and `weight` count conversations, and none is drawn twice before all are drawn.")
    if theirs.take("streaming", bool):
        draft.data["streaming"] = True
    theirs.finish()
    return entry


def _stage(theirs: Keys, entries: list[dict[str, Any]]) -> str:
    has_pairs = any(entry.get("format") == "preference" for entry in entries)
    has_loss = any(key.startswith(("pref_", "simpo_", "dpo_")) for key in theirs.rest())
    likely = "rm" if theirs.peek("model_class") == "cls" else "dpo" if has_pairs or has_loss else "sft"
    return theirs.choose("stage", {stage: stage for stage in ("sft", "dpo", "rm")}, likely)


def translate_training(theirs: Keys, draft: Draft) -> None:
    _model(theirs, draft)
    training = draft.training
    training |= _DEFAULTS
    if theirs.peek("resume_from_checkpoint") == "auto":
        theirs.put("resume_from_checkpoint", True)
    carry_loss_and_trainer_keys(theirs, draft, **_RENAMED)
    if theirs.peek("save_epochs") == 1:
        theirs.drop("save_epochs")
        training["save_strategy"] = "epoch"
    _batch_sizes(theirs, draft)
    theirs.only(optim_config=None, lr_scheduler_config=None)
    backend = theirs.section("dist_config")
    if (name := backend.take("name", str)) == "deepspeed":
        carry(backend, training, config_file="deepspeed")
    elif name:
        draft.notes.append(BY_THE_LAUNCHER.format("`dist_config`"))


def _batch_sizes(theirs: Keys, draft: Draft) -> None:
    size = draft.training["per_device_train_batch_size"] = theirs.take("micro_batch_size", int) or 1
    if not (total := theirs.take("global_batch_size", int)):
        return
    ranks = int(os.environ.get("WORLD_SIZE", theirs.take("dp_size", int) or 1))
    steps, rest = divmod(total, size * ranks)
    if rest:
        problem = f"`global_batch_size` must be a multiple of {size * ranks}, which is a batch for each process."
        theirs.object_to(problem, "global_batch_size", str((steps + 1) * size * ranks))
    else:
        draft.training["gradient_accumulation_steps"] = steps
        draft.notes.append(f"`global_batch_size` becomes {steps} accumulated batches, for a world size of {ranks}.")


def _model(theirs: Keys, draft: Draft) -> None:
    model = draft.model
    carry(theirs, model, model="model_name_or_path", flash_attn="attn_implementation")
    theirs.choose("model_class", dict.fromkeys(("llm", "cls")))  # the stage decides the model's head
    carry_trust(theirs, draft)
    peft = theirs.section("peft_config")
    if peft.peek("name") == "freeze":
        draft.trains_every_layer("peft_config.name: freeze")
    if peft.choose("name", {"lora": True, "freeze": False}):
        model |= {"use_peft": True, "lora_r": peft.take("r", int, 8), "lora_alpha": 16, "lora_dropout": 0.05}
        model["lora_target_modules"] = lora_targets(peft, "target_modules")
        model["lora_modules_to_save"] = items(peft.take("modules_to_save", (str, list), []))
        carry_adapters(peft, draft)
        carry_model_keys(peft, draft)
    quantization = theirs.section("quant_config")
    if quantization.choose("name", {"bnb": True, "auto": True}):
        carry_bits(quantization, draft)
        model["use_bnb_nested_quant"] = quantization.take("double_quantization", bool, True)
        carry(quantization, model, quantization_type="bnb_4bit_quant_type")
    carry_model_keys(theirs, draft)
