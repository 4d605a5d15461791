"""The data keys of axolotl's YAML."""

import re
from typing import Any

from tuning_data.compat.axolotl_types import layout
from tuning_data.compat.draft import OTHER_DATA, OWN_PACKING, OWN_SPLIT, Draft, spread
from tuning_data.compat.keys import NUMBER, Keys, carry
from tuning_data.read.files import FILE_TYPES

NAME = "axolotl"

_STAGES = {**dict.fromkeys(("dpo", "ipo", "orpo", "simpo"), "dpo"), "kto": "kto", "grpo": "prompt", "gdpo": "prompt"}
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
_NOT_APPLIED = (
    *("image_size", "image_resize_algorithm", "processor_kwargs", "role_boundaries", "use_pose", "max_prompt_len"),
    *("tokenizer_use_mistral_common", "tokenizer_legacy"),
)
_WITHOUT_EFFECT = (
    *("eval_sample_packing", "sample_packing_group_size", "sample_packing_bin_size", "pad_to_sequence_len"),
    *("pad_to_multiple_of", "batch_flattening", "skip_prepare_dataset", "dataset_keep_in_memory"),
)


def recognises(keys: dict[str, Any]) -> bool:
    entries = keys.get("datasets")
    has_types = isinstance(entries, list) and any(isinstance(entry, dict) and "type" in entry for entry in entries)
    return has_types or bool(keys.keys() & _OWN_KEYS)


def translate_data(theirs: Keys, draft: Draft) -> None:
    if (tokenizer := theirs.take("tokenizer_config", str)) != theirs.peek("base_model"):
        draft.tokenizer["name_or_path"] = tokenizer
    translate_datasets(theirs, draft)
    _order(theirs, draft)


def translate_datasets(theirs: Keys, draft: Draft) -> None:
    """All that counts in a file which qlora-pipe names as a dataset."""
    data, method = draft.data, theirs.peek("rl")
    data["stage"] = theirs.choose("rl", _STAGES) or "sft"
    if theirs.take("reward_model", bool):
        data["stage"] = "rm"
    else:
        theirs.put("rl", method)  # it chooses the trainer too
    if (shortest := theirs.take("min_sample_len", int, 2)) > 2:  # a row of one token trains nothing anyway
        data["min_length"] = shortest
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
    if isinstance(theirs.peek("pretraining_dataset"), str):
        theirs.put("pretraining_dataset", {"path": theirs.take("pretraining_dataset", str)})
    if pretraining := theirs.sections("pretraining_dataset"):
        for each in pretraining:
            each.only(skip=0)
            each.choose("type", dict.fromkeys(("pretrain", "completion")))
            each.put("type", "completion")
            each.put("field", each.take("text_column", str) or each.peek("field"))
        data |= {"stage": "pt", "streaming": True, "isolate_documents": isolates, "overflow": None}
        data["datasets"] = [entry for each in pretraining for entry in _entries(each, draft)]
        draft.notes.append("Every entry of `pretraining_dataset` is read, not only the first.")
    if length := theirs.take("eval_sequence_len", int):
        data["eval_datasets"] = [entry | {"max_length": length} for entry in data["eval_datasets"]]
        if theirs.peek("val_set_size") or not data["eval_datasets"]:
            draft.notes.append(
                "`eval_sequence_len` has an effect on `test_datasets` only, as in axolotl. "
                f"Rows that `val_set_size` holds out have the `sequence_len` of {data['max_length']}."
            )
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
    theirs.only(sample_packing_sequentially=False, dataset_shard_num=None)
    theirs.only(dataset_shard_idx=None, push_dataset_to_hub=None, added_tokens_overrides=None)
    theirs.only(roles_to_train=["assistant"], train_on_eos="turn", train_on_eot="turn")
    draft.note_keys(theirs, _NOT_APPLIED, OTHER_DATA)
    theirs.drop(*_WITHOUT_EFFECT)


def _order(theirs: Keys, draft: Draft) -> None:
    """Their trainer draws rows at random, shuffled or not, unless they are streamed or make a curriculum."""
    data, is_curriculum = draft.data, theirs.take("curriculum_sampling", bool)
    shuffles = theirs.take("shuffle_merged_datasets", bool, True)
    shuffles_each = theirs.take("shuffle_before_merging_datasets", bool)
    is_shuffled = len(data["datasets"]) > 1 and (shuffles or shuffles_each)
    if is_curriculum and (is_shuffled or data["packing"] or data.get("streaming") or data["stage"] == "prompt"):
        theirs.object_to(
            "`curriculum_sampling` is not supported where packing, a stream, GRPO or the shuffling of several datasets "
            "changes the order. Remove it, or set `sample_packing` and `shuffle_merged_datasets` to false.",
            "curriculum_sampling",
        )
    elif is_curriculum:
        draft.training["train_sampling_strategy"] = "sequential"
    elif not shuffles and data.get("streaming"):
        draft.notes.append("`shuffle_merged_datasets: false` has no effect: a stream is always shuffled.")
    elif not shuffles:
        data["mix"] = "concat" if len(data["datasets"]) > 1 else None
        draft.notes.append(
            "With `shuffle_merged_datasets: false` the trainer still draws rows at random, as axolotl's does. "
            "To train them in their order, set `curriculum_sampling: true` and no `sample_packing`."
        )


def _tokens(theirs: Keys, draft: Draft) -> None:
    special = theirs.section("special_tokens")
    if isinstance(theirs.peek("tokens"), dict):
        theirs.object_to("`tokens` takes a list. Move roles such as `eos_token` to `special_tokens`.", "tokens")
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
