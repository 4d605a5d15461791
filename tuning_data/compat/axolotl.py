"""The data keys of axolotl's YAML."""

import re
from typing import Any

from tuning_data.compat.axolotl_types import layout
from tuning_data.compat.draft import NUMBER, OWN_PACKING, OWN_SPLIT, Draft, Keys, carry, spread
from tuning_data.read.files import FILE_TYPES

NAME = "axolotl"

_STAGES = {"dpo": "dpo", "ipo": "dpo", "orpo": "dpo", "simpo": "dpo", "kto": "kto", "grpo": "prompt"}
_OVERFLOWS = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_OWN_KEYS = {
    "base_model",
    "sequence_len",
    "pretraining_dataset",
    "test_datasets",
    "val_set_size",
    "sample_packing",
    "rl",
}
_WITHOUT_EFFECT = (
    *("eval_sample_packing", "sample_packing_group_size", "sample_packing_bin_size", "pad_to_sequence_len"),
    *("pad_to_multiple_of", "batch_flattening", "skip_prepare_dataset", "dataset_keep_in_memory"),
)


def recognises(keys: dict[str, Any]) -> bool:
    entries = keys.get("datasets")
    has_types = isinstance(entries, list) and any(isinstance(entry, dict) and "type" in entry for entry in entries)
    return has_types or bool(keys.keys() & _OWN_KEYS)


def translate(theirs: Keys, draft: Draft) -> None:
    if (tokenizer := theirs.take("tokenizer_config", str)) != theirs.unread().get("base_model"):
        draft.tokenizer["name_or_path"] = tokenizer
    method = theirs.unread().get("rl")
    translate_data(theirs, draft)
    model = draft.model
    carry(
        theirs,
        model,
        base_model="model_name_or_path",
        lora_model_dir="adapter_name_or_path",
        revision_of_model="model_revision",
        trust_remote_code="trust_remote_code",
    )
    model |= {key: True for key in ("load_in_4bit", "load_in_8bit") if theirs.take(key, bool)}
    if theirs.choose("adapter", {"lora": True, "qlora": True, "": False}):
        model["use_peft"] = True
        carry(
            theirs,
            model,
            **{
                key: key
                for key in ("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save")
            },
        )
        carry(theirs, model, peft_use_dora="use_dora", peft_use_rslora="use_rslora")
        if theirs.take("lora_target_linear", bool):
            model["lora_target_modules"] = "all-linear"
    renamed = {
        "micro_batch_size": "per_device_train_batch_size",
        "eval_batch_size": "per_device_eval_batch_size",
        "num_epochs": "num_train_epochs",
        "lr_scheduler": "lr_scheduler_type",
        "optimizer": "optim",
    }
    if draft.data["stage"] in ("dpo", "kto"):
        renamed["rl_beta"] = "beta"
    draft.carry_trainer_keys(theirs, **renamed)
    draft.data["seed"] = draft.training.get("seed")
    if method in ("ipo", "simpo"):
        draft.training["loss_type"] = method
    if method == "orpo":
        draft.trainer = "orpo"
        carry(theirs, draft.training, orpo_alpha="beta")
    elif method == "simpo":
        draft.trainer = "cpo"
        carry(theirs, draft.training, cpo_alpha="cpo_alpha", simpo_gamma="simpo_gamma")
    if theirs.take("group_by_length", bool):
        draft.training["train_sampling_strategy"] = "group_by_length"
    if "eval_steps" in draft.training:
        draft.training.setdefault("eval_strategy", "steps")


def translate_data(theirs: Keys, draft: Draft) -> None:
    data = draft.data
    data["stage"] = "rm" if theirs.take("reward_model", bool) else theirs.choose("rl", _STAGES) or "sft"
    data["max_length"] = theirs.take("sequence_len", int, 512)
    data["overflow"] = theirs.choose("excess_length_strategy", _OVERFLOWS, "drop")
    data["train_on"] = "all" if theirs.take("train_on_inputs", bool) else None
    data["packing"] = (theirs.take("sample_packing", bool) and data["stage"] == "sft") or None
    data["chat_template"] = _chat_template(theirs, draft)
    carry(
        theirs,
        data,
        chat_template_kwargs="chat_template_kwargs",
        default_system_message="default_system",
        streaming="streaming",
    )
    carry(theirs, data, dataset_exact_deduplication="deduplicate", streaming_multipack_buffer_size="buffer_size")
    carry(theirs, data, dataset_processes="num_workers", dataset_num_proc="num_workers")
    data["datasets"] = [entry for each in theirs.sections("datasets") for entry in _entries(each, draft)]
    data["eval_datasets"] = [entry for each in theirs.sections("test_datasets") for entry in _entries(each, draft)]
    isolates = theirs.take("pretrain_multipack_attn", bool, True)
    if isinstance(theirs.unread().get("pretraining_dataset"), str):
        theirs.put("pretraining_dataset", {"path": theirs.take("pretraining_dataset", str)})
    if pretraining := theirs.sections("pretraining_dataset"):
        for each in pretraining:
            each.only(skip=0, type="pretrain")
            each.put("type", "completion")
            each.put("field", each.take("text_column", str, "text"))
        data |= {"stage": "pt", "streaming": True, "isolate_documents": isolates, "overflow": None}
        data["datasets"] = [entry for each in pretraining for entry in _entries(each, draft)]
        draft.notes.append("Every entry of `pretraining_dataset` is read, not only the first.")
    if length := theirs.take("eval_sequence_len", int):
        data["eval_datasets"] = [entry | {"max_length": length} for entry in data["eval_datasets"]]
    if size := theirs.take("val_set_size", NUMBER):
        spread(size, data["datasets"])
        draft.notes.append(OWN_SPLIT)
    if len(data["eval_datasets"]) + len(data["datasets"]) * bool(size) > 1:
        data["merge_eval"] = True
    if data["packing"]:
        draft.notes.append(OWN_PACKING)
    if theirs.take("eot_tokens", list):
        draft.notes.append("`eot_tokens` is not needed: the template shows which token ends a turn.")
    _tokens(theirs, draft)
    theirs.only(min_sample_len=2, curriculum_sampling=False, sample_packing_sequentially=False, dataset_shard_num=None)
    theirs.only(dataset_shard_idx=None, push_dataset_to_hub=None, added_tokens_overrides=None)
    theirs.only(roles_to_train=["assistant"], train_on_eos="turn", train_on_eot="turn")
    theirs.drop(*_WITHOUT_EFFECT)


def _tokens(theirs: Keys, draft: Draft) -> None:
    special = theirs.section("special_tokens")
    draft.add_tokens(theirs.take("tokens", list, []) + special.take("additional_special_tokens", list, []))
    carry(special, draft.tokenizer, bos_token="bos_token", eos_token="eos_token", pad_token="pad_token")
    if unknown := special.take("unk_token", str):
        draft.notes.append(f"The tokenizer keeps its own unknown token. Check that it is {unknown!r}.")
    special.finish()


def _chat_template(theirs: Keys, draft: Draft) -> str | None:
    name, jinja = theirs.take("chat_template", str, "tokenizer_default"), theirs.take("chat_template_jinja", str)
    return jinja if jinja or name == "tokenizer_default" else draft.template_named(name, f"`chat_template: {name}`")


def _entries(theirs: Keys, draft: Draft) -> list[dict[str, Any]]:
    """One for each Hub config that `name` lists."""
    entry: dict[str, Any] = {"path": theirs.need("path", str), "chat_template": _chat_template(theirs, draft)}
    carry(
        theirs,
        entry,
        split="split",
        revision="revision",
        data_files="data_files",
        trust_remote_code="trust_remote_code",
    )
    carry(theirs, entry, chat_template_kwargs="chat_template_kwargs")
    entry["file_type"] = theirs.choose("ds_type", FILE_TYPES)
    if entry["path"] in FILE_TYPES and "data_files" in entry:  # the name of a loader of `datasets`
        entry |= {"file_type": FILE_TYPES[entry["path"]], "path": entry.pop("data_files")}
    if first_rows := re.fullmatch(r"(\w+)\[0?:(\d{1,18})\]", str(entry.get("split"))):
        entry |= {"split": first_rows[1], "max_samples": int(first_rows[2])}
    if (shards := theirs.take("shards", int, 1)) > 1:
        entry["subsample"] = 1 / shards
    theirs.only(shards_idx=0)
    theirs.drop("preprocess_shards")
    subsets = theirs.take("name", (str, list))
    own = layout(theirs, draft)
    entry |= own | {"chat_template": entry["chat_template"] or own.get("chat_template")}
    theirs.finish()
    return [entry | {"subset": subset} for subset in (subsets if isinstance(subsets, list) else [subsets])]
