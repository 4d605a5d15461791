"""qlora-pipe's TOML."""

from itertools import count
from pathlib import Path
from typing import Any

from tuning_data.compat import axolotl
from tuning_data.compat.draft import OWN_SPLIT, Draft, spread
from tuning_data.compat.keys import NUMBER, Keys, carry
from tuning_data.compat.trainer_keys import carry_model_keys, carry_trainer_keys
from tuning_data.config.recipe import read_keys

NAME = "qlora-pipe"

_PER_DATASET = (
    "overflow",
    "train_on",
    "chat_template",
    "chat_template_kwargs",
    "default_system",
    "deduplicate",
    "min_length",
)


def recognises(keys: dict[str, Any]) -> bool:
    entries = keys.get("datasets")
    return isinstance(entries, list) and any(isinstance(entry, dict) and "dataset_type" in entry for entry in entries)


def translate_data(theirs: Keys, draft: Draft) -> None:
    data, numbers, stages = draft.data, count(), set[str]()
    interleaves = theirs.choose("dataset_combination_mode", {"concatenate": False, "interleave": True})
    stop = theirs.take("dataset_interleave_stopping_strategy", str, "first_exhausted")
    data["stage"] = None
    for key in ("datasets", "eval_datasets"):
        data[key] = []
        for each in theirs.sections(key):
            name = each.take("name", str) or f"dataset{next(numbers)}"
            stage, entries = _entries(each, draft)
            stages.add(stage)
            _sample(each, entries, draft, is_weighted=bool(interleaves) and key == "datasets")
            data[key] += [
                {"name": name if len(entries) == 1 else f"{name}_{at}"} | entry for at, entry in enumerate(entries, 1)
            ]
            each.finish()
    if len(stages - {"pt"}) > 1 or ("pt" in stages and stages - {"pt", "sft"}):
        theirs.refuse("datasets", f"One run has one stage, but these datasets are for {', '.join(sorted(stages))}.")
    data["stage"] = next(iter(stages - {"pt"}), "pt")
    if data["stage"] == "pt":
        data |= {"bos_every_row": True, "isolate_documents": False}
    if "pt" in stages:
        draft.notes.append("No token of a text is lost: even its last, short row is kept.")
    data["batch_tokens"] = theirs.take("batch_size_tokens", int)
    if interleaves:
        data |= {"mix": "interleave", "stop": stop, "mix_by": "tokens" if data["batch_tokens"] else None}
    if theirs.take("group_by_length", bool) and not data["batch_tokens"]:
        draft.training["train_sampling_strategy"] = "group_by_length"


def _entries(theirs: Keys, draft: Draft) -> tuple[str, list[dict[str, Any]]]:
    kind = theirs.choose(
        "dataset_type", {kind: kind for kind in ("textfile", "doclist", "axolotl", "pretokenized")}, ""
    )
    path, length = theirs.need("dataset_path", str), {"max_length": theirs.need("sequence_len", int)}
    if kind == "pretokenized":
        return "sft", [{"path": path, "format": "pretokenized", "overflow": "drop", **length}]
    if kind != "axolotl":
        return "pt", [{"path": path, "format": "text", "document": "file", **length}]
    beside = draft.folder / Path(path).name
    inner = Draft(draft.folder, tokenizer=draft.tokenizer, notes=draft.notes)
    keys = Keys(read_keys(beside if not Path(path).exists() and beside.exists() else path), path)
    axolotl.translate_datasets(keys, inner)
    keys.only(curriculum_sampling=False)
    if inner.data["eval_datasets"]:
        theirs.refuse("test_datasets", f"Move them from {path} to `eval_datasets`.")
    shared = {key: inner.data.get(key) for key in _PER_DATASET}
    return inner.data["stage"], [
        shared | {key: value for key, value in entry.items() if value is not None} | length
        for entry in inner.data["datasets"]
    ]


def _sample(theirs: Keys, entries: list[dict[str, Any]], draft: Draft, *, is_weighted: bool) -> None:
    size, weight = theirs.take("eval_size", NUMBER, 0), theirs.take("sample_weight", NUMBER, 1)
    if not any(entry.get("eval_size") for entry in entries):
        spread(size, entries)
    if size:
        draft.notes.append(f"{OWN_SPLIT} `eval_size` counts documents, whose pieces stay together.")
    subsample, repeats = theirs.take("subsample", NUMBER), theirs.take("num_repeats", NUMBER)
    for entry in entries:
        entry |= {"repeats": repeats, "weight": weight / len(entries) if is_weighted else None}
        entry |= {"subsample": subsample, "subsample_by": "rows"} if subsample else {}


def translate_training(theirs: Keys, draft: Draft) -> None:
    model, training = draft.model, draft.training
    carry(theirs, model, model="model_name_or_path", model_weight_dtype="dtype")
    if not theirs.take("full_fine_tune", bool) and "lora_rank" in theirs.unread():
        model |= {"use_peft": True, "lora_target_modules": theirs.take("target_modules", (list, str), "all-linear")}
        carry(theirs, model, lora_rank="lora_r", lora_alpha="lora_alpha", lora_dropout="lora_dropout")
    quantization, optimizer = theirs.section("quantization"), theirs.section("optimizer")
    bits = quantization.section("bnb")
    carry(
        bits,
        model,
        load_in_4bit="load_in_4bit",
        load_in_8bit="load_in_8bit",
        bnb_4bit_use_double_quant="use_bnb_nested_quant",
    )
    carry(optimizer, training, lr="learning_rate", beta1="adam_beta1", beta2="adam_beta2", weight_decay="weight_decay")
    renamed = {"epochs": "num_train_epochs", "lr_scheduler": "lr_scheduler_type", "gradient_clipping": "max_grad_norm"}
    renamed |= {"micro_batch_size_per_gpu": "per_device_train_batch_size", "eval_before_first_step": "eval_on_start"}
    training["activation_checkpointing"] = bool(theirs.take("activation_checkpointing", (bool, str)))
    carry_model_keys(theirs, draft)
    carry_trainer_keys(theirs, draft, **renamed)
    if not draft.evaluates:
        training |= dict.fromkeys(("eval_steps", "eval_on_start"))
    elif "eval_steps" in training:
        training["eval_strategy"] = "steps"
